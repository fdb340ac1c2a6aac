"""Builds a detector's training batches and evaluation inputs.

A step's batch, with LVIS's repeat factors, depends only on the seed and the step.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.data import detection_utils, transforms
from detectron2.data.common import DatasetFromList
from detectron2.data.samplers import RepeatFactorTrainingSampler
from detectron2.structures import BoxMode, Instances
from PIL import Image

from pipeline.config import Config
from pipeline.data.image_set import Sample, Thing
from pipeline.data.images.preprocessing import Preprocessing
from pipeline.data.order import SampleOrder
from pipeline.data.seeds import generator
from pipeline.tasks.detection.rotation import read_annotated
from pipeline.train.loader import Batch

Input = dict[str, Any]
"""One image in detectron2's format."""


class TrainingBatches:
    """Builds the training batch of any step, drawing images by their repeat factors.

    An epoch is a line on which each image takes as much room as its repeat factor. The line is
    sampled at unit intervals from a seeded start. An image with the factor 2.3 is therefore drawn
    two or three times, 2.3 on average, as by detectron2's sampler. However, all epochs have the
    same length, and any step's batch is known without the steps before it.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        repeat_threshold: float,
        config: Config,
        preprocessing: Preprocessing,
        fill_masks: bool = False,
    ) -> None:
        """With `fill_masks`, an object without a mask gets its box as one, marked as such."""
        self.config, self.preprocessing, self.fill_masks = config, preprocessing, fill_masks
        # Packed into one array, which forked loader processes share instead of copying.
        self.samples = DatasetFromList(list(samples), copy=False, serialize=True)
        sizes = (sample.boxes.size for sample in samples)
        self.portrait = np.array([bool(size and size[0] < size[1]) for size in sizes])
        ends = np.cumsum(repeat_factors(samples, repeat_threshold))
        length = round(ends[-1])
        self.ends = ends * (length / ends[-1])
        self.order = SampleOrder([1] * length, config.train.batch_size, config.train.seed, window=1)

    def __call__(self, step: int, slots: range) -> Batch:
        draws = self.draws(step)[slots.start : slots.stop]
        inputs = [self._input(self.samples[image], random) for image, random in draws]
        return {"inputs": inputs, "count": torch.tensor(float(len(inputs)))}

    def draws(self, step: int) -> list[tuple[int, np.random.Generator]]:
        """Returns an image index and a random generator for each slot of the global batch."""
        seed, draws = self.config.train.seed, []
        for pick in self.order.picks(step, range(self.config.train.batch_size)):
            place = pick.sample + generator("repeats", seed, pick.epoch).random()
            image = int(np.searchsorted(self.ends[:-1], place, side="right"))
            draws.append((image, generator("sample", seed, pick.epoch, pick.sample)))
        # Images of one orientation share a forward pass, which then needs little padding.
        return sorted(draws, key=lambda draw: bool(self.portrait[draw[0]]))

    def _input(self, sample: Sample, random: np.random.Generator) -> Input:
        """Returns a randomly resized and flipped image with its targets."""
        image, sample = read_annotated(sample, self.preprocessing)
        sizes, flip = self.config.detection, self.config.data.flip
        resize = _resize(image, int(random.choice(sizes.short_sides)), sizes.max_long_side)
        flips = [transforms.HFlipTransform(resize.new_w)] if random.random() < flip else []
        transform, shape = transforms.TransformList([resize, *flips]), (resize.new_h, resize.new_w)
        targets = _targets(sample.boxes.things, transform, shape, self.fill_masks)
        return {"image": _image_tensor(image, transform), "instances": targets}


def repeat_factors(samples: Sequence[Sample], threshold: float) -> np.ndarray:
    """Returns how often each image is drawn per epoch: more often if it has a rare class."""
    if threshold <= 0:
        return np.ones(len(samples))
    labels = ({thing.label for thing in sample.boxes.things} for sample in samples)
    labelled = [{"annotations": [{"category_id": label} for label in own]} for own in labels]
    factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
        labelled, threshold
    )
    return np.asarray(factors, dtype=np.float64)


def resized_input(image: Image.Image, short_side: int, max_long_side: int) -> Input:
    """Returns an image at the size of evaluation.

    Detections come back in the coordinates of `height` and `width`.
    """
    resize = _resize(image, short_side, max_long_side)
    return {"image": _image_tensor(image, resize), "height": image.height, "width": image.width}


def _resize(image: Image.Image, short_side: int, max_long_side: int) -> Any:
    """Returns the transform that scales the short side, with a limit on the long side."""
    height, width = transforms.ResizeShortestEdge.get_output_shape(
        image.height, image.width, short_side, max_long_side
    )
    return transforms.ResizeTransform(image.height, image.width, max(height, 1), max(width, 1))


def _image_tensor(image: Image.Image, transform: Any) -> torch.Tensor:  # (3, height, width), uint8
    """Returns the transformed image as a tensor."""
    return torch.from_numpy(transform.apply_image(np.asarray(image)).transpose(2, 0, 1).copy())


def _targets(
    things: Sequence[Thing], transform: Any, shape: tuple[int, int], fill_masks: bool
) -> Instances:
    """Returns the transformed boxes, masks and labels, without those that became empty."""
    annotations = []
    for thing in things:
        plain: dict[str, Any] = {
            "bbox": list(thing.box),
            "bbox_mode": BoxMode.XYWH_ABS,
            "category_id": thing.label,
        }
        if isinstance(thing.mask, list):  # copied, as transforms change polygons in place
            plain["segmentation"] = [polygon.copy() for polygon in thing.mask]
        elif thing.mask:
            plain["segmentation"] = thing.mask
        elif fill_masks:
            plain["segmentation"] = thing.outline
        moved = detection_utils.transform_instance_annotations(plain, transform, shape)
        if isinstance(thing.mask, dict):  # torch warns of Pillow's read-only array
            moved["segmentation"] = moved["segmentation"].copy()
        annotations.append(moved)
    as_pixels = any(isinstance(thing.mask, dict) for thing in things)
    targets = detection_utils.annotations_to_instances(
        annotations, shape, "bitmask" if as_pixels else "polygon"
    )
    if fill_masks:
        targets.gt_has_mask = torch.tensor([thing.mask is not None for thing in things])
    return detection_utils.filter_empty_instances(targets)
