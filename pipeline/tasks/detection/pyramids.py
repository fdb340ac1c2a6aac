"""Feature pyramids on timm backbones: an FPN on four stages, or a simple pyramid on one grid.

The simple feature pyramid is that of ViTDet (Li, Mao, Girshick and He, 2022). detectron2 added it
after its last release, so it is written here.
"""

import functools
import json
import math
from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
from detectron2 import modeling
from detectron2.config import CfgNode
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from torch import Tensor, nn

from pipeline.errors import UsageError
from pipeline.model.backbone import BackboneSpec
from pipeline.model.timm_backbone import TimmBackbone

STRIDES = {"res2": 4, "res3": 8, "res4": 16, "res5": 32}

_TRIAL_SIZE = (64, 96)
_MULTIPLE_OF_USUAL_PATCHES = (224, 448)


@dataclass(frozen=True)
class Layout:
    """Which feature maps an architecture has."""

    stages: tuple[int, ...] = ()
    """Which of its intermediate outputs has each of `STRIDES`, if it has them all."""
    patch: int = 0
    """Otherwise, the pixels per cell of its last grid."""


class Stages(modeling.Backbone):
    """A hierarchical timm model's feature maps, under the names of a ResNet's stages."""

    def __init__(self, model: TimmBackbone, positions: tuple[int, ...]) -> None:
        super().__init__()
        self.model, self.positions = model, positions
        self._out_features, self._out_feature_strides = list(STRIDES), STRIDES
        with torch.no_grad():
            maps = self.eval()(torch.zeros(1, 3, *_TRIAL_SIZE))
        self._out_feature_channels = {name: each.shape[1] for name, each in maps.items()}

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Returns the feature map at each stride."""
        maps = self.model.timm_model.forward_intermediates(images, intermediates_only=True)
        return {name: maps[place] for name, place in zip(STRIDES, self.positions, strict=True)}


class Grid(nn.Module):
    """A plain ViT's patch tokens, as a feature map whose stride is a power of two.

    detectron2 needs such a stride. So for a patch of 14, the image is shrunk by 14/16.
    """

    def __init__(self, model: TimmBackbone, patch: int) -> None:
        super().__init__()
        self.model, self.patch = model, patch
        self.stride: int = min(2 ** round(math.log2(patch)), STRIDES["res5"])

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Returns the grid. The image's sides are multiples of the stride."""
        if self.patch != self.stride:
            size = [side // self.stride * self.patch for side in images.shape[2:]]
            images = F.interpolate(images, size, mode="bilinear", antialias=True)
        return {"grid": self.model(images)}


class SimpleFeaturePyramid(modeling.Backbone):
    """Makes every level of a pyramid from one grid, by transposed convolutions or by pooling."""

    def __init__(self, bottom_up: Grid, channels: int) -> None:
        super().__init__()
        self.bottom_up = bottom_up
        self._out_feature_strides = {f"p{level}": 2**level for level in range(2, 7)}
        self._out_features = list(self._out_feature_strides)
        self._out_feature_channels = dict.fromkeys(self._out_features, channels)
        self.levels = nn.ModuleList(
            _level(bottom_up.model.channels, channels, bottom_up.stride / stride)
            for stride in STRIDES.values()
        )
        self.top_block = LastLevelMaxPool()

    @property
    def size_divisibility(self) -> int:
        """What the sides of a batch are padded to a multiple of."""
        return STRIDES["res5"]

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Returns the levels p2 to p6."""
        grid = self.bottom_up(images)["grid"]
        levels = [level(grid) for level in self.levels]
        return dict(zip(self._out_features, levels + self.top_block(levels[-1]), strict=True))


def _level(width: int, channels: int, scale: float) -> nn.Sequential:
    """Returns the layers that enlarge a grid by `scale`, and project it to so many channels."""
    from timm.layers import LayerNorm2d

    layers: list[nn.Module] = [nn.MaxPool2d(round(1 / scale))] if scale < 1 else []
    for doubling in range(round(math.log2(scale))):
        layers += [LayerNorm2d(width), nn.GELU()] if doubling else []
        layers.append(nn.ConvTranspose2d(width, width // 2, 2, stride=2))
        width //= 2
    return nn.Sequential(
        *layers,
        nn.Conv2d(width, channels, 1, bias=False),
        LayerNorm2d(channels),
        nn.Conv2d(channels, channels, 3, padding=1, bias=False),
        LayerNorm2d(channels),
    )


def timm_pyramid(spec: BackboneSpec, cfg: CfgNode, freeze: float) -> modeling.Backbone:
    """Returns a timm architecture with random weights under the pyramid that suits it.

    `MODEL.RESNETS.NORM` decides about its BatchNorm layers, as it does in a ResNet.
    """
    from timm.layers import convert_sync_batchnorm

    layout, fpn, norm = _layout_of(spec), cfg.MODEL.FPN, cfg.MODEL.RESNETS.NORM
    with torch.random.fork_rng(devices=[]):
        model = TimmBackbone(spec)
    if layout.stages:
        stages = Stages(model, layout.stages)
        pyramid = modeling.FPN(
            stages, fpn.IN_FEATURES, fpn.OUT_CHANNELS, fpn.NORM, LastLevelMaxPool(), fpn.FUSE_TYPE
        )
    else:
        pyramid = SimpleFeaturePyramid(Grid(model, layout.patch), fpn.OUT_CHANNELS)
    _freeze_unused(pyramid.bottom_up)
    if norm == "SyncBN":  # it stays so only on GPUs
        convert_sync_batchnorm(model.timm_model)
    for module in model.modules():
        if norm == "FrozenBN" and isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.requires_grad_(False)
    model.freeze(freeze, batch_norm=norm == "FrozenBN")
    return pyramid.train()


def require_pyramid(spec: BackboneSpec) -> int:
    """Returns the backbone's step in image size, or raises UsageError if no pyramid fits it."""
    return (_layout_of(spec).patch or STRIDES["res2"]) if spec.is_timm else 1


@torch.enable_grad()
def _freeze_unused(bottom_up: nn.Module) -> None:
    """Freezes the weights that no feature map depends on, such as a norm before the classifier.

    Several workers would wait for their gradients, and precise BN for their statistics.
    """
    maps = bottom_up.eval()(torch.zeros(1, 3, *_TRIAL_SIZE)).values()
    weights = [weight for weight in bottom_up.parameters() if weight.requires_grad]
    total = torch.stack([each.sum() for each in maps]).sum()
    gradients = torch.autograd.grad(total, weights, allow_unused=True)
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.requires_grad_(gradient is not None)


def _layout_of(spec: BackboneSpec) -> Layout:
    """Returns an architecture's feature maps, or raises UsageError if a detector cannot use it."""
    return _find_layout(json.dumps(asdict(BackboneSpec(spec.architecture, spec.arguments))))


@functools.cache
@torch.no_grad()
def _find_layout(spec_json: str) -> Layout:
    """Finds the feature maps by running the architecture, as timm's descriptions of them vary."""
    spec = BackboneSpec.from_json(json.loads(spec_json))
    with torch.random.fork_rng(devices=[]):
        model = TimmBackbone(spec).eval()
    images, (height, width) = torch.zeros(1, 3, *_TRIAL_SIZE), _TRIAL_SIZE
    try:
        maps = model.timm_model.forward_intermediates(images, intermediates_only=True)
        last = {tuple(each.shape[2:]): place for place, each in enumerate(maps)}
        return Layout(tuple(last[height // each, width // each] for each in STRIDES.values()))
    except Exception:  # it has no such method, no such maps, or a patch that does not fit
        pass
    try:
        rows = model(torch.zeros(1, 3, *_MULTIPLE_OF_USUAL_PATCHES)).shape[2]
        grid = Grid(model, _MULTIPLE_OF_USUAL_PATCHES[0] // rows)
        expected = (1, model.channels, height // grid.stride, width // grid.stride)
        if (shape := tuple(grid(images)["grid"].shape)) != expected:
            raise ValueError(f"its grid has the shape {shape}, not {expected}")
    except Exception as error:  # timm's models check sizes by assertions, by exceptions, or not
        reason = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(":. ")
        raise UsageError(
            f"{spec.architecture} cannot take images of any width and height, which a detector "
            f"needs ({reason}). Use a ResNet, a ConvNeXt, a Swin, an EfficientNet or a plain ViT."
        ) from error
    return Layout(patch=grid.patch)
