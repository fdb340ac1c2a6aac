"""Image augmentation: crops and flips in the loader, then colour jitter on the device.

The loader works in uint8 and only draws the jitter's parameters. `network_input` applies them to
the whole batch and normalises it.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from pipeline.config import DataConfig
from pipeline.data.images.jpeg_crop import Box
from pipeline.data.images.preprocessing import IMAGENET_MEAN, IMAGENET_STD

BRIGHTNESS = CONTRAST = SATURATION = 0.4
HUE = 0.1
ASPECT_RATIO = 4 / 3

# Jitter applies its four changes in a random order. So that one batched program fits every order,
# it is written as three blends, the hue shift and three more blends, some of them idle.
# A blend's row weighs (the image, its grey version, its mean grey); the hue's row starts with it.
HUE_ROW = 3
NO_JITTER = np.array([[1, 0, 0]] * 3 + [[0, 0, 0]] + [[1, 0, 0]] * 3, dtype=np.float32)

_SIDES = re.compile(r"\b(?:(left)|right)\b", re.IGNORECASE)
# Left and right in widely used languages. A needless match only costs that image its flips.
_ANY_SIDE = re.compile(
    r"\b(?:left|right|link(?:s|e)|recht|gauche|droit|izquierd|derech|esquerd|direit|sinistr|destr"
    r"|vänst|höger|venstre|høj|høyre|vasen|vasem|oike|lew[aeoy]|praw[aeoy]|v?lev[aáéoý]|v?prav"
    r"|stâng|dreapt|sol(?:da|a|un)?\b|sağ|kiri|kanan|trái|phải|αριστερ|δεξ|\w{0,2}(?:лев|лів|прав))"
    r"|clockwise|左|右|왼|오른|좌측|우측|ซ้าย|ขวา|يسار|يمين|يسر|يمن|چپ|راست|שמאל|ימין"
    r"|बाए|बाई|बाय|दाए|दाई|दाय|दाहि",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class View:
    """A cropped and resized image, with whether it was flipped and the jitter still to apply."""

    pixels: np.ndarray  # (size, size, 3), uint8
    flipped: bool = False
    jitter: np.ndarray | None = None


@dataclass(frozen=True)
class Augmentation:
    """The random choices for one training view."""

    box: Box
    flipped: bool
    jitter: np.ndarray | None

    def view(self, crop: np.ndarray, data: DataConfig) -> View:
        """Returns the view, given the pixels in `box`."""
        pixels = torch.from_numpy(crop).flip(1).numpy() if self.flipped else crop
        return View(_resize(pixels, data.image_size, data.interpolation), self.flipped, self.jitter)


def draw_augmentation(
    width: int,
    height: int,
    data: DataConfig,
    random: np.random.Generator,
    captions: Sequence[str] = (),
) -> Augmentation:
    """Returns a random crop box, flip and jitter for an image of this size with these captions."""
    box = random_box(width, height, data.min_crop_area, random)
    flipped = bool(random.random() < data.flip)
    if flipped and not data.swap_sides:
        flipped = not any(map(_ANY_SIDE.search, captions))
    return Augmentation(
        box, flipped, draw_jitter(random) if random.random() < data.jitter else None
    )


def random_view(
    image: Image.Image, data: DataConfig, random: np.random.Generator, captions: Sequence[str] = ()
) -> View:
    """Returns a training view: a random resized crop, a random flip and jitter parameters."""
    drawn = draw_augmentation(image.width, image.height, data, random, captions)
    return drawn.view(np.array(image.crop(drawn.box)), data)


def random_box(width: int, height: int, min_area: float, random: np.random.Generator) -> Box:
    """Returns a random crop box as (left, top, right, bottom), or a central one after ten tries."""
    for _ in range(10):
        area = width * height * random.uniform(min_area, 1)
        ratio = ASPECT_RATIO ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left = int(random.integers(width - across + 1))
            top = int(random.integers(height - down + 1))
            return left, top, left + across, top + down
    across = min(width, round(height * ASPECT_RATIO))
    down = min(height, round(width * ASPECT_RATIO))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def _resize(pixels: np.ndarray, size: int, interpolation: str) -> np.ndarray:
    """Resizes uint8 pixels of shape (height, width, 3) to a square array.

    torch's two filters match Pillow's to within two grey levels, and are vectorised.
    """
    if interpolation not in ("bilinear", "bicubic"):
        resample = Image.Resampling[interpolation.upper()]
        return np.asarray(Image.fromarray(pixels).resize((size, size), resample))
    planes = torch.from_numpy(pixels.ravel().reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
    resized = F.interpolate(planes, (size, size), mode=interpolation, antialias=True)
    return resized.numpy()[0].transpose(1, 2, 0)


def swap_sides(caption: str) -> str:
    """Swaps "left" and "right" in the caption of a flipped image.

    Whole words only: "bright" stays. "Left" becomes "Right", and "LEFT" becomes "RIGHT".
    """

    def opposite(word: re.Match[str]) -> str:
        side = "right" if word[1] else "left"
        return side.upper() if word[0].isupper() else side.title() if word[0][0].isupper() else side

    return _SIDES.sub(opposite, caption)


def draw_jitter(random: np.random.Generator) -> np.ndarray:
    """Returns random colour jitter parameters of shape (7, 3), for `apply_jitter`."""
    brightness, contrast, saturation = 1 + random.uniform(-1, 1, 3) * (
        BRIGHTNESS,
        CONTRAST,
        SATURATION,
    )
    changes = (
        (brightness, 0, 0),
        (contrast, 0, 1 - contrast),
        (saturation, 1 - saturation, 0),
        (random.uniform(-HUE, HUE), 0, 0),
    )
    order = random.permutation(4).tolist()
    first_row = HUE_ROW - order.index(3)
    program = NO_JITTER.copy()
    program[first_row : first_row + 4] = [changes[change] for change in order]
    return program


def stack_views(views: Sequence[View], *, jitter: bool = False) -> dict[str, Tensor]:
    """Stacks views into a batch of uint8 `pixels` and, if asked, their `jitter` parameters."""
    batch = {"pixels": torch.from_numpy(np.stack([view.pixels for view in views]))}
    if jitter:
        programs = [NO_JITTER if view.jitter is None else view.jitter for view in views]
        batch["jitter"] = torch.from_numpy(np.stack(programs))
    return batch


def network_input(
    batch: Mapping[str, Tensor],
    means: Sequence[float] = IMAGENET_MEAN,
    deviations: Sequence[float] = IMAGENET_STD,
) -> Tensor:
    """Returns the jittered, normalised images of a batch from `stack_views`.

    The shape is (batch, 3, height, width), stored channels-last.
    """
    images = batch["pixels"].permute(0, 3, 1, 2).float() / 255
    if "jitter" in batch:
        images = apply_jitter(images, batch["jitter"])
    # Scalars, because a tensor of constants would be a blocking copy to the device at each step.
    channels = zip(images.unbind(1), means, deviations, strict=True)
    normalised = [(channel - mean) / std for channel, mean, std in channels]
    return torch.stack(normalised, dim=-1).permute(0, 3, 1, 2)


def apply_jitter(images: Tensor, programs: Tensor) -> Tensor:
    """Applies each image's own colour jitter.

    images: (batch, 3, height, width) in [0, 1]. programs: (batch, 7, 3) from `draw_jitter`.
    """
    for row, weights in enumerate(programs[..., None, None, None].unbind(1)):
        own, to_grey, to_mean = weights.unbind(1)
        if row == HUE_ROW:
            images = _shift_hue(images, own)
            continue
        red, green, blue = images.split(1, dim=1)
        grey = 0.299 * red + 0.587 * green + 0.114 * blue
        target = to_grey * grey + to_mean * grey.mean((2, 3), keepdim=True)
        images = torch.addcmul(target, images, own).clamp_(0, 1)
    return images


def _shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotates each image's hue by a fraction of the colour circle."""
    red, green, blue = images.split(1, dim=1)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    scaled_hue = torch.where(
        value == red,
        green - blue,
        torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    )
    sextant = scaled_hue / chroma.clamp_min(1e-8) + 6 * turns
    angle = torch.cat([sextant + 5, sextant + 3, sextant + 1], dim=1) % 6
    return value - chroma * angle.minimum(4 - angle).clamp_(0, 1)
