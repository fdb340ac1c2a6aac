"""Any timm model as a backbone, through the interface that all of timm's models share.

timm is imported only when one is used, because that takes seconds.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor, nn

from pipeline.config import TIMM
from pipeline.errors import UsageError, did_you_mean
from pipeline.model.backbone import Backbone, BackboneSpec

# Either makes a model of one fixed size accept others, and keeps the shapes of its weights.
_ANY_SIZE: tuple[dict[str, Any], ...] = ({"dynamic_img_size": True}, {"strict_img_size": False})
_NOT_ARCHITECTURE = ("pretrained", "checkpoint_path", "cache_dir", "features_only", "num_classes")


class TimmBackbone(Backbone):
    """A timm model without its classifier. A Transformer's patch tokens are its grid."""

    _model: Any

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__(spec)
        model = _create_model(spec)
        # Sharing its registries, instead of holding it as a submodule, keeps timm's tensor names.
        for registry in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[registry] = getattr(model, registry)
        vars(self)["_model"] = model
        self.channels = model.num_features
        self.pooled_channels = getattr(model, "head_hidden_size", None) or model.num_features
        pool = getattr(model, "global_pool", None)
        if pool is None:
            pool = getattr(getattr(model, "head", None), "global_pool", "avg")
        self.pooling = pool if isinstance(pool, str) else getattr(pool, "pool_type", "avg")

    @property
    def timm_model(self) -> Any:
        """The timm model itself, which shares this module's weights."""
        return self._model

    def grid_and_pooled(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Returns timm's unpooled features as a grid, and its input to the classifier."""
        features = self._model.forward_features(images)
        pooled = self._model.forward_head(features, pre_logits=True)
        if features.ndim == 3:  # (batch, tokens, channels), after class and register tokens
            patches = features[:, getattr(self._model, "num_prefix_tokens", 0) :]
            rows = round(math.sqrt(patches.shape[1] * images.shape[2] / images.shape[3]))
            return patches.unflatten(1, (rows, -1)).permute(0, 3, 1, 2), pooled
        channels_last = getattr(self._model, "output_fmt", None) == "NHWC"
        if channels_last or features.shape[1] != self.channels:
            features = features.permute(0, 3, 1, 2)
        return features, pooled

    def layers(self) -> list[list[nn.Parameter]]:
        """Returns the weights of each layer, as the model's `group_matcher` groups them."""
        from timm.models import group_parameters

        if not hasattr(self._model, "group_matcher"):
            return [list(self.parameters())]
        matcher = self._model.group_matcher(coarse=False)
        return list(group_parameters(self._model, matcher, return_values=True).values())

    def checkpoint_activations(self) -> None:
        """Turns on timm's own checkpointing, or warns if the model has none."""
        try:
            self._model.set_grad_checkpointing(True)
        except (AttributeError, AssertionError, NotImplementedError):
            super().checkpoint_activations()

    def train(self, mode: bool = True) -> Self:
        """Sets the training mode, also on the timm model itself."""
        self._model.training = mode
        return super().train(mode)


def timm_config(architecture: str) -> Any:
    """Returns timm's description of `timm:NAME`: its preprocessing, and where its weights are."""
    import timm

    name = architecture.removeprefix(TIMM)
    if ":" not in name and timm.is_model(name):
        with suppress(RuntimeError):  # an unknown tag
            return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    known = timm.list_pretrained() if "." in name else timm.list_models()
    raise UsageError(
        f'timm {timm.__version__} has no model "{name}".{did_you_mean(name, known)} '
        "Use a name that timm.list_models() or timm.list_pretrained() gives."
    )


def timm_spec(
    architecture: str, config: Mapping[str, Any], arguments: Mapping[str, Any]
) -> BackboneSpec:
    """Returns the spec of a timm model from the fields of its `pretrained_cfg`."""
    size = arguments.get("img_size") or config["input_size"][1:]
    return BackboneSpec(
        architecture,
        dict(arguments),
        mean=tuple(map(float, config["mean"])),
        std=tuple(map(float, config["std"])),
        image_size=size if isinstance(size, int) else min(size),
        crop=config.get("crop_pct") or 1.0,
        interpolation=config["interpolation"],
        crop_mode=config["crop_mode"],
    )


def accepts_size(backbone: Backbone, size: int) -> bool:
    """True if the backbone, in eval mode, gives a grid and pooled features for this image size."""
    try:
        with torch.no_grad():
            grid, pooled = backbone.grid_and_pooled(torch.zeros(1, 3, size, size))
    except Exception:  # timm's models check sizes by assertions, by exceptions, or not at all
        return False
    has_grid = grid.ndim == 4 and grid.shape[1] == backbone.channels and grid.numel() > 0
    return has_grid and pooled.shape == (1, backbone.pooled_channels)


def _create_model(spec: BackboneSpec) -> Any:
    """Builds the timm model with random weights, able to take any image size if it can."""
    import timm

    name, fixed = (
        spec.architecture.removeprefix(TIMM),
        timm_config(spec.architecture).fixed_input_size,
    )
    if unwanted := [key for key in spec.arguments if key.startswith(_NOT_ARCHITECTURE)]:
        raise UsageError(f"model.backbone_args.{unwanted[0]} cannot be set. Leave it out.")
    for flexible in _ANY_SIZE if fixed else ():
        with suppress(TypeError, AssertionError):  # this model lacks that argument
            return timm.create_model(name, num_classes=0, **flexible | spec.arguments)
    try:
        return timm.create_model(name, num_classes=0, **spec.arguments)
    except (TypeError, ValueError, AssertionError) as error:
        raise UsageError(
            f"timm cannot build {name} with the arguments {spec.arguments} ({error}). Check "
            "model.backbone_args, or model_args in the folder's config.json."
        ) from error
