"""Builds a detector's training batches and evaluation inputs.

A step's batch, with LVIS's repeat factors, depends only on the seed and the step.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from detectron2.data import detection_utils, transforms
from detectron2.data.common import DatasetFromList
from detectron2.data.samplers import RepeatFactorTrainingSampler
from detectron2.structures import BoxMode, Instances
from PIL import Image

from pipeline.config import Config, DetectionConfig
from pipeline.data.images.decoding import BadImageError, decode
from pipeline.data.images.metadata import orientation_of, remove_metadata
from pipeline.data.images.value_range import Scaling
from pipeline.data.order import SampleOrder
from pipeline.data.seeds import generator
from pipeline.data.sources.paths import find_file
from pipeline.errors import UsageError
from pipeline.io.storage import Location
from pipeline.tasks.detection.dataset import Record, Thing
from pipeline.tasks.detection.rotation import QUARTER_TURNS, upright_things
from pipeline.train.loader import Batch

Input = dict[str, Any]

_REPLACE_IMAGE = (
    "Replace the image, and repeat the command. Changed images make a new run, so if you gave "
    "--name, give another."
)


class TrainingBatches:
    """Builds the training batch of any step, drawing images by their repeat factors.

    An epoch is a line on which each image takes as much room as its repeat factor. The line is
    sampled at unit intervals from a seeded start. An image with the factor 2.3 is therefore drawn
    two or three times, 2.3 on average, as by detectron2's sampler. However, all epochs have the
    same length, and any step's batch is known without the steps before it.
    """

    def __init__(
        self,
        records: Sequence[Record],
        repeat_threshold: float,
        config: Config,
        scaling: Scaling = None,
        fill_masks: bool = False,
    ) -> None:
        self.config, self.scaling, self.fill_masks = config, scaling, fill_masks
        # Packed into one array, which forked loader processes share instead of copying.
        self.records = DatasetFromList(list(records), copy=False, serialize=True)
        self.portrait = np.array([bool(r.size and r.size[0] < r.size[1]) for r in records])
        ends = np.cumsum(repeat_factors(records, repeat_threshold))
        length = round(ends[-1])
        self.ends = ends * (length / ends[-1])
        self.order = SampleOrder([1] * length, config.train.batch_size, config.train.seed, window=1)

    def __call__(self, step: int, slots: range) -> Batch:
        detection, flip = self.config.detection, self.config.data.flip
        inputs = [
            training_input(
                self.records[image], detection, flip, random, self.scaling, self.fill_masks
            )
            for image, random in self.draws(step)[slots.start : slots.stop]
        ]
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


def repeat_factors(records: Sequence[Record], threshold: float) -> np.ndarray:
    """Returns how often each image is drawn per epoch: more often if it has a rare class."""
    if threshold <= 0:
        return np.ones(len(records))
    labelled = [
        {"annotations": [{"category_id": label} for label in {t.label for t in record.things}]}
        for record in records
    ]
    factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
        labelled, threshold
    )
    return np.asarray(factors, dtype=np.float64)


def read_image(record: Record, scaling: Scaling = None) -> Image.Image:
    """Decodes a record's image in the orientation that its annotations refer to.

    That is the stored orientation, unless the annotated size shows that the EXIF rotation was
    applied first.
    """
    with _unreadable_errors(record.file):
        content = _read_file(record.file)
        image = decode(content, scaling, upright=False)
    annotated = record.size or record.seen_as
    if image.size != annotated and image.size[::-1] == annotated:
        with suppress(BadImageError):
            if (upright := decode(content, scaling)).size == annotated:
                return upright
    if record.size is None or image.size == record.size:
        return image
    raise _wrong_size_error(record.file, image, record.size)


def read_annotated(record: Record, scaling: Scaling = None) -> tuple[Image.Image, Record]:
    """Returns a record's image, and the record with its objects in that image's pixels."""
    if record.frame == "stored":
        return read_image(record, scaling), record
    annotated, things = record.size or record.seen_as, record.things
    with _unreadable_errors(record.file):
        content = _read_file(record.file)
        image = decode(content, scaling)
        if annotated and annotated != image.size:
            stored = decode(content, scaling, upright=False)
            if stored.size == annotated:
                orientation = remove_metadata(content)[1] or orientation_of(stored)
                if orientation not in QUARTER_TURNS:
                    raise _wrong_size_error(record.file, image, annotated)
                things = upright_things(record, annotated, orientation)
            elif record.size or not all(_lies_within(thing, image.size) for thing in things):
                raise _wrong_size_error(record.file, image, annotated)
    return image, replace(record, things=things, size=image.size)


def _lies_within(thing: Thing, size: tuple[int, int]) -> bool:
    """True if a box ends at most a tenth of the image's side past its edge."""
    left, top, width, height = thing.box
    return left + width <= 1.1 * size[0] and top + height <= 1.1 * size[1]


def _wrong_size_error(file: Location, image: Image.Image, annotated: tuple[int, int]) -> UsageError:
    """Returns the error for an image whose annotations were made at another size."""
    return UsageError(
        f"{file} is {image.width}×{image.height}, and its annotations are for "
        f"{annotated[0]}×{annotated[1]}. {_REPLACE_IMAGE}"
    )


@contextmanager
def _unreadable_errors(file: Location) -> Iterator[None]:
    """Turns a failure to open or decode the image inside the block into a UsageError."""
    try:
        yield
    except (FileNotFoundError, PermissionError, IsADirectoryError, BadImageError) as error:
        reason = error if isinstance(error, BadImageError) else "it cannot be opened"
        raise UsageError(f"{file}: {reason}. {_REPLACE_IMAGE}") from error


def _read_file(file: Location) -> bytes:
    """Returns a file's bytes. If it is missing, tries its name in other Unicode forms and cases."""
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return (find_file(Location(file.base), file.relative) or file).read_bytes()


def training_input(
    record: Record,
    detection: DetectionConfig,
    flip: float,
    random: np.random.Generator,
    scaling: Scaling = None,
    fill_masks: bool = False,
) -> Input:
    """Returns a randomly resized and flipped image with its targets, in detectron2's format.

    With `fill_masks`, an object without a mask gets its box as one, and a false `gt_has_mask`.
    """
    image, record = read_annotated(record, scaling)
    resize = _resize_transform(
        image, int(random.choice(detection.short_sides)), detection.max_long_side
    )
    flips = [transforms.HFlipTransform(resize.new_w)] if random.random() < flip else []
    transform = transforms.TransformList([resize, *flips])
    targets = _targets(record.things, transform, (resize.new_h, resize.new_w), fill_masks)
    return {"image": _image_tensor(image, transform), "instances": targets}


def evaluation_input(record: Record, detection: DetectionConfig, scaling: Scaling = None) -> Input:
    """Returns a record's resized image, and under `record` its objects in the image's pixels."""
    image, record = read_annotated(record, scaling)
    return resized_input(image, detection) | {"record": record}


def resized_input(image: Image.Image, detection: DetectionConfig) -> Input:
    """Returns an image at the size of evaluation, in detectron2's format.

    Detections come back in the coordinates of `height` and `width`.
    """
    resize = _resize_transform(image, detection.test_short_side, detection.max_long_side)
    return {"image": _image_tensor(image, resize), "height": image.height, "width": image.width}


def _resize_transform(image: Image.Image, short_side: int, max_long_side: int) -> Any:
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
