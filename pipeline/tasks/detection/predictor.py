"""Runs a stored detector on any images, for `virtex predict`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import torch
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Instances
from PIL import Image

from pipeline.config import DataConfig, DetectionConfig
from pipeline.data.images.decoding import BadImageError
from pipeline.data.images.value_range import Scaling
from pipeline.inference.inputs import READS_AT_ONCE, Input
from pipeline.inference.predictor import Prediction
from pipeline.tasks.detection import batches
from pipeline.tasks.detection.detector import Detector
from pipeline.tasks.detection.prediction import as_objects, draw
from pipeline.tasks.detection.stored import DetectorSpec
from pipeline.train.device import without_tf32
from pipeline.train.loader import load_batches
from pipeline.train.world import World

MOST_IMAGES_AT_ONCE = 32
PIXELS_PER_PASS = {"cuda": 8 * 800 * 1344, "cpu": 800 * 1344}
MASK_PIXELS_AT_ONCE = 2**27
"""Masks have the size of the original image until they are encoded."""


class DetectorPredictor:
    """A finished run's detector with its preprocessing, on a GPU if there is one."""

    kind: Literal["classifier", "detector"] = "detector"

    def __init__(self, detector: Detector, spec: DetectorSpec) -> None:
        self.world, self.spec = World.single_process(), spec
        self.detector = detector.to(self.world.device, memory_format=torch.channels_last)
        self.classes: Sequence[str] = spec.classes
        size = spec.backbone.image_size
        self.data = DataConfig(image_size=size, value_range=spec.backbone.value_range)
        self.sizes = DetectionConfig(test_short_side=size, max_long_side=spec.max_long_side)

    def predict(
        self, inputs: Sequence[Input], batch_size: int, scaling: Scaling
    ) -> Iterator[Prediction | str]:
        """Yields, in order, each upright image's objects or the reason why it cannot be read."""

        def load(each: Input) -> batches.Input | str:
            try:
                return batches.resized_input(each.load(scaling), self.sizes)
            except BadImageError as error:
                return str(error)

        def build(positions: range) -> list[batches.Input | str]:
            with ThreadPoolExecutor(READS_AT_ONCE) as readers:
                return list(readers.map(load, (inputs[place] for place in positions)))

        groups = self.world.batches_of(len(inputs), min(batch_size, MOST_IMAGES_AT_ONCE))
        for loaded in load_batches(build, groups, self.world, self.data.loader_workers):
            found = self._detect({n: x for n, x in enumerate(loaded) if not isinstance(x, str)})
            for place, each in enumerate(loaded):
                yield each if isinstance(each, str) else {"objects": found[place]}

    def draw(self, image: Image.Image, prediction: Prediction) -> Image.Image:
        """Returns the upright image with the prediction's objects drawn on it."""
        return draw(image, prediction["objects"], self.classes)

    @torch.no_grad()
    @without_tf32()
    def _detect(self, images: dict[int, batches.Input]) -> dict[int, list[dict[str, Any]]]:
        """Returns the objects in each image, computed in fp32 as in the run's evaluation.

        Only images that are padded to the same size share a pass, since padding changes the result.
        """
        multiple = self.detector.backbone.size_divisibility or 1
        by_size = defaultdict(list)
        for place, each in images.items():
            height, width = (side + -side % multiple for side in each["image"].shape[1:])
            by_size[height, width].append(place)
        objects = {}
        for (height, width), places in by_size.items():
            most = max(1, PIXELS_PER_PASS[self.world.device.type] // (height * width))
            for start in range(0, len(places), most):
                together = places[start : start + most]
                found = self.detector.inference([images[n] for n in together], do_postprocess=False)
                for place, instances in zip(together, found, strict=True):
                    objects[place] = self._objects(instances, images[place])
        return objects

    def _objects(self, found: Instances, image: batches.Input) -> list[dict[str, Any]]:
        """Returns one image's objects in its original pixels, best first."""
        height, width, objects = image["height"], image["width"], []
        most = max(1, MASK_PIXELS_AT_ONCE // (height * width))
        for start in range(0, len(found), most):
            some = detector_postprocess(found[start : start + most], height, width)
            objects += as_objects(some, self.classes, self.spec.category_ids)
        return objects
