"""`ImageModel`: a loaded model with its preprocessing, which gives one output for each image."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Generic, Self, TypeVar

from PIL import Image

from pipeline.data.image_set import Sample
from pipeline.data.images.preprocessing import Preprocessing
from pipeline.errors import PipelineError, UsageError, is_out_of_memory
from pipeline.inference.map_images import image_batches, map_images, stack_pixels
from pipeline.train.loader import Batch
from pipeline.train.world import World

Output = TypeVar("Output")

Unreadable = list[dict[str, str]]
"""The `image` and the `reason` of each image that was left out."""


class ImageModel(ABC, Generic[Output]):
    """A model on its device and in eval mode. It keeps nothing from one call to the next."""

    preprocessing: Preprocessing
    world: World
    precision: str = "fp32"
    """A value of `train.precision`."""
    most_per_batch: int | None = None
    """A limit on the batch size, for a model whose prepared images are large."""

    def prepare(self, image: Image.Image) -> Any:
        """Returns what the model takes of a decoded image. This runs in the loaders."""
        return self.preprocessing.centre_crop(image)

    def collate(self, prepared: list[Any]) -> Batch:
        """Joins prepared images into a batch."""
        return stack_pixels(prepared)

    @abstractmethod
    def predict(self, batch: Batch) -> Sequence[Output]:
        """Returns the output for each image of a batch that is on the device."""

    def with_range(self, values: Sequence[float] | None) -> Self:
        """Returns a model that shares these weights, and has the user's value range if any."""
        other = copy.copy(self)
        other.preprocessing = self.preprocessing.with_range(values, "--value-range LOW HIGH")
        return other

    def map(
        self,
        images: Sequence[Sample],
        batch_size: int,
        unreadable: Unreadable,
        *,
        progress: str | None = None,
        workers: int | None = None,
    ) -> Iterator[tuple[int, Output]]:
        """Yields the position and the output of each readable image in this rank's share.

        At the end, the others are added to `unreadable`.
        """
        batch_size = min(batch_size, self.most_per_batch or batch_size)
        reasons: dict[int, str] = {}
        batches = image_batches(
            images,
            lambda image: self.prepare(self.preprocessing.decode(image.read())),
            batch_size,
            self.world,
            workers=workers,
            collate=self.collate,
            progress=progress,
            unreadable=reasons,
        )
        try:
            for batch, outputs in map_images(self.predict, batches, self.world, self.precision):
                yield from zip(batch["positions"], outputs, strict=True)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise PipelineError(
                f"The model ran out of memory with a batch of {batch_size}. Lower --batch-size."
            ) from error
        unreadable += ({"image": images[n].path, "reason": why} for n, why in reasons.items())


def require_readable(count: int) -> None:
    """Raises UsageError if the number of images that could be read is 0."""
    if not count:
        raise UsageError("No image could be read, for the reasons above. Fix or replace them.")
