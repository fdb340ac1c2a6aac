"""The device's half of augmentation: uint8 views travel there, then are jittered and normalised."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from pipeline.data.augment import HUE_ROW, NO_JITTER, View

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def stack_views(views: Sequence[View], *, jitter: bool = False) -> dict[str, Tensor]:
    batch = {"pixels": torch.from_numpy(np.stack([view.pixels for view in views]))}
    if jitter:
        programs = [NO_JITTER if view.jitter is None else view.jitter for view in views]
        batch["jitter"] = torch.from_numpy(np.stack(programs))
    return batch


def network_input(batch: Mapping[str, Tensor]) -> Tensor:
    """From what `stack_views` made to normalised (batch, 3, height, width), channels-last."""
    images = batch["pixels"].permute(0, 3, 1, 2).float() / 255
    if "jitter" in batch:
        images = apply_jitter(images, batch["jitter"])
    # Scalars, because a tensor of constants would be a blocking copy to the device at each step.
    channels = zip(images.unbind(1), IMAGENET_MEAN, IMAGENET_STD, strict=True)
    normalised = [(channel - mean) / std for channel, mean, std in channels]
    return torch.stack(normalised, dim=-1).permute(0, 3, 1, 2)


def apply_jitter(images: Tensor, programs: Tensor) -> Tensor:
    """images: (batch, 3, height, width) in [0, 1]. programs: (batch, 7, 3) from `draw_jitter`."""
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
