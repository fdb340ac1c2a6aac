"""Translates a torchvision ResNet into detectron2's tensor names and settings."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from pipeline.data.images.preprocessing import IMAGENET_MEAN, IMAGENET_STD

_ARCHITECTURE = re.compile(r"[a-z_]+(?P<depth>\d+)(_(?P<groups>\d+)x(?P<width>\d+)d|(?P<wide>_2))?")
BASIC_BLOCKS_IN_RES5 = {18: 2, 34: 3}
"""By depth. Deeper ResNets have bottleneck blocks."""


def detectron2_name(name: str) -> str:
    """Returns detectron2's name for a tensor: `layer1.0.bn2.bias` is `res2.0.conv2.norm.bias`."""
    name = re.sub(r"\bbn(\d)", r"conv\1.norm", name)
    name = name.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
    if layer := re.match(r"layer(\d)", name):
        return f"res{int(layer[1]) + 1}{name[layer.end() :]}"
    return f"stem.{name}"


def detectron2_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors under detectron2's names, without BatchNorm's batch counters."""
    return {
        detectron2_name(name): tensor
        for name, tensor in tensors.items()
        if not name.endswith("num_batches_tracked")
    }


def input_settings(mean: Sequence[float], std: Sequence[float]) -> dict[str, Any]:
    """Returns the detectron2 settings for RGB input with this normalisation of values in 0 to 1."""
    return {
        "INPUT.FORMAT": "RGB",
        "MODEL.PIXEL_MEAN": [round(255 * each, 3) for each in mean],
        "MODEL.PIXEL_STD": [round(255 * each, 3) for each in std],
    }


def backbone_settings(architecture: str) -> dict[str, Any]:
    """Returns the detectron2 settings under which it computes torchvision's features.

    Its defaults are BGR and a stride in the 1×1 convolution. The same weights load under those
    without complaint, and give wrong features.
    """
    shape = _ARCHITECTURE.fullmatch(architecture)
    assert shape, architecture
    depth = int(shape["depth"])
    return {
        **input_settings(IMAGENET_MEAN, IMAGENET_STD),
        "MODEL.RESNETS.DEPTH": depth,
        "MODEL.RESNETS.STRIDE_IN_1X1": False,
        "MODEL.RESNETS.NUM_GROUPS": int(shape["groups"] or 1),
        "MODEL.RESNETS.WIDTH_PER_GROUP": int(shape["width"] or (128 if shape["wide"] else 64)),
        "MODEL.RESNETS.RES2_OUT_CHANNELS": 64 if depth in BASIC_BLOCKS_IN_RES5 else 256,
    }
