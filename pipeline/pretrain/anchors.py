"""The images on which adaptation keeps the starting features: generated ones, and the user's."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pipeline.config import Config
from pipeline.data.content import Hasher, ImageFiles
from pipeline.data.images.augment import View, centre_view, stack_views
from pipeline.data.images.dead_leaves import dead_leaves
from pipeline.data.images.decoding import BadImageError, decode
from pipeline.data.images.value_range import Scaling, parse_value_range
from pipeline.errors import UsageError
from pipeline.inference.inputs import images_below
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location, access_errors
from pipeline.pretrain.sample import batch_images
from pipeline.train.loader import Batch

IMAGES_PER_ANCHOR = 4
"""A micro-batch has one anchor for so many of its training images."""
USES = 2.5
"""There are enough generated anchors for a run to use each about so often."""
MOST_ANCHORS = 4000
"""Of each kind."""
MOST_BYTES = 1e9
"""Of each kind, at the output of the frozen layers."""


def open_kept_images(folder: Location, hasher: Hasher) -> ImageFiles:
    """Returns the images of `adapt.keep_images`, or a fixed random sample of very many."""
    with access_errors(folder, "read adapt.keep_images"):
        if not folder.is_folder():
            raise UsageError(f"adapt.keep_images is {folder}, which is no folder. Check the path.")
        names = sorted((name for name, _ in images_below(folder)), key=fingerprint)
    return ImageFiles.read(folder, [folder / name for name in names[:MOST_ANCHORS]], [], hasher)


@dataclass(frozen=True)
class Anchors:
    """Generated images, followed by the user's."""

    generated: int
    files: list[Location]
    scaling: Scaling
    config: Config

    @staticmethod
    def of(kept: ImageFiles | None, steps: int, image_bytes: int, config: Config) -> Anchors:
        """Returns the anchors for a run of so many steps."""
        most = max(1, min(MOST_ANCHORS, int(MOST_BYTES // image_bytes)))
        draws = steps * config.train.batch_size / IMAGES_PER_ANCHOR
        files = list(kept.train[:most]) if kept else []
        known = parse_value_range(config.data.value_range, "data.value_range")
        scaling = kept.scaling(known, legacy=False) if kept else None
        return Anchors(min(most, math.ceil(draws / USES)), files, scaling, config)

    @property
    def images(self) -> int:
        """The number of anchors."""
        return self.generated + len(self.files)

    def __len__(self) -> int:
        return math.ceil(self.images / batch_images(self.config))

    def batch(self, number: int) -> Batch:
        """Returns the `pixels` of one batch."""
        size = batch_images(self.config)
        return stack_views(list(map(self._view, range(self.images)[number * size :][:size])))

    def draw(self, random: np.random.Generator) -> int:
        """Returns a random anchor's position. The user's images get half of the draws."""
        if self.files and random.random() < 0.5:
            return self.generated + int(random.integers(len(self.files)))
        return int(random.integers(self.generated))

    def _view(self, position: int) -> View:
        """Returns one anchor at the run's image size."""
        data = self.config.data
        if position < self.generated:
            return View(np.asarray(dead_leaves(position, data.image_size)))
        file = self.files[position - self.generated]
        try:
            return centre_view(decode(file.read_bytes(), self.scaling), data)
        except BadImageError as error:
            raise UsageError(f"{file}: {error}. Replace it or take it out.") from error
