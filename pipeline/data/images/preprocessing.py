"""How an image becomes a model's input. Exported MLflow models hold a copy of this module."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image

from pipeline.data.images.decoding import as_rgb, decode, undeclared_span
from pipeline.data.images.value_range import ValueRange, choose_range, parse_value_range

if TYPE_CHECKING:
    from pipeline.config import DataConfig

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

MAX_RESIZED_PIXELS = 2**26
"""A very thin image would be larger than this if it were resized whole."""


@dataclass(frozen=True)
class Preprocessing:
    """The steps from an image file to a model's input. They belong to the model's weights."""

    image_size: int = 224
    crop: float = 1.0
    """The share of the short side that the centre crop covers."""
    interpolation: str = "bilinear"
    """The name of a Pillow filter."""
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    value_range: ValueRange | None = None
    """Black and white in an image of more than 8 bits that declares no range of its own.

    None: the range of the image's number type.
    """

    def with_settings(self, data: DataConfig) -> Self:
        """Returns a copy with the size and crop of these settings, and their value range if set."""
        sized = replace(self, image_size=data.image_size, crop=data.eval_crop)
        return sized.with_range(data.value_range)

    def with_range(self, values: Sequence[float] | None, setting: str = "data.value_range") -> Self:
        """Returns a copy with this value range, if one is given. `setting` names it in errors."""
        return replace(self, value_range=parse_value_range(values, setting) or self.value_range)

    def fitted_to(
        self,
        sample: Iterable[bytes | Image.Image],
        where: object,
        setting: str = "data.value_range",
    ) -> Self:
        """Returns a copy whose value range, if there is none yet, is estimated from a sample.

        Warns of an estimate, and of sampled images that the range would leave nearly blank.
        """
        return self.fitted_to_spans(
            list(filter(None, map(undeclared_span, sample))), where, setting
        )

    def fitted_to_spans(
        self, spans: Sequence[ValueRange], where: object, setting: str = "data.value_range"
    ) -> Self:
        """Does what `fitted_to` does, given the lowest and highest value of each sampled image."""
        return replace(self, value_range=choose_range(self.value_range, spans, where, setting))

    def decode(self, image: bytes | Image.Image, *, upright: bool = True) -> Image.Image:
        """Returns a file's bytes or a Pillow image as 8-bit RGB, or raises BadImageError.

        `upright` applies a file's EXIF orientation.
        """
        if isinstance(image, Image.Image):
            return as_rgb(image, self.value_range)
        return decode(image, self.value_range, upright=upright)

    def centre_crop(self, image: Image.Image) -> np.ndarray:
        """Returns the evaluation view of a decoded image: uint8 of shape (size, size, 3).

        As in torchvision and timm, the image is resized and then cropped to whole pixels.
        """
        size, resample = self.image_size, Image.Resampling[self.interpolation.upper()]
        short_side = math.floor(size / self.crop)
        width, height = (short_side * side // min(image.size) for side in image.size)
        left, top = round((width - size) / 2), round((height - size) / 2)
        right, bottom = left + size, top + size
        if width * height <= MAX_RESIZED_PIXELS:
            resized = image.resize((width, height), resample)
            return np.asarray(resized.crop((left, top, right, bottom)))
        across, down = image.width / width, image.height / height
        box = left * across, top * down, right * across, bottom * down
        return np.asarray(image.resize((size, size), resample, box))

    def pixels(self, image: bytes | Image.Image) -> np.ndarray:
        """Decodes an image and returns its centre crop, or raises BadImageError."""
        return self.centre_crop(self.decode(image))

    def to_json(self) -> dict[str, Any]:
        """Returns the steps as exports describe them."""
        return {
            "image_size": self.image_size,
            "crop": self.crop,
            "whole_pixels": True,
            "interpolation": self.interpolation,
            "mean": list(self.mean),
            "std": list(self.std),
            "value_range": list(self.value_range) if self.value_range else None,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Returns the steps that `to_json` has described."""
        mean, std = tuple(stored["mean"]), tuple(stored["std"])
        steps = cls(stored["image_size"], stored["crop"], stored["interpolation"], mean, std)
        return steps.with_range(stored["value_range"])
