"""Pretraining that starts from existing weights: those that an `init.` setting names."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from pipeline.config import Config, ModelConfig
from pipeline.errors import UsageError
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location
from pipeline.model.backbone_settings import takes_size, with_backbone
from pipeline.model.backbone_sources import BackboneSource, find_backbone
from pipeline.model.formats.external import BackboneWeights
from pipeline.model.formats.native import load_model, load_strictly
from pipeline.model.objectives.base import Objective
from pipeline.pretrain.continuation import Continuation
from pipeline.runs.folder import RunFolder

log = logging.getLogger(__name__)

DEFAULT_BACKBONE = "timm:vit_small_patch14_dinov2.lvd142m"
"""What `adapt.align` starts from if no weights are named."""
LARGEST_AUTO_SIZE, USUAL_SIZE = 256, 224
_HEAD_SHAPE = ("objective", "width", "depth", "pre_norm")


@dataclass(frozen=True)
class ContinuedWeights:
    """Where the workers find the weights for `init.continue_run`."""

    earlier: Continuation
    returned: BackboneSource
    """The backbone that the earlier run returned, which the new one has to beat."""
    teacher: BackboneWeights | None
    """With `model.distill`, the backbone that the earlier run started from."""


StartingWeights = BackboneWeights | Location | ContinuedWeights
"""A backbone's tensors, the file with an earlier run's whole model, or a run to continue."""


@dataclass(frozen=True)
class WarmStart:
    """The existing weights that a pretraining run starts from."""

    source: BackboneSource
    run: RunFolder | None
    """The run whose head and tokenizer are taken too, for `init.run` and `init.continue_run`."""
    continues: Continuation | None = None
    teacher: "WarmStart | None" = None
    """The start of the run that is continued, if `model.distill` needs it."""

    def weights(self) -> StartingWeights:
        """Returns the weights to send to the workers. Only the driver has the file or download."""
        if not self.continues:
            return self.run.model if self.run else self.source.load()
        self.continues.require_last_weights()
        teacher = self.teacher.weights() if self.teacher else None
        if isinstance(teacher, Location):
            tensors = load_model(teacher)[0].backbone.state_dict()
            teacher = BackboneWeights(self.source.spec, tensors)
        assert not isinstance(teacher, ContinuedWeights)
        return ContinuedWeights(self.continues, self.source, teacher)


def find_warm_start(config: Config, storage: Location) -> tuple[WarmStart | None, Config]:
    """Returns the weights that `init` names, if any, and the config changed to fit them."""
    init = config.init
    if init.run and init.backbone:
        raise UsageError("init.run and init.backbone are both set. Keep one.")
    if init.continue_run:
        return _find_continued(Continuation.of(init.continue_run, storage), config)
    if config.adapt.align and not (init.run or init.backbone):
        config = replace(config, init=(init := replace(init, backbone=DEFAULT_BACKBONE)))
    if not (name := init.run or init.backbone):
        _require_no_need_of_a_start(config)
        return None, config
    source = find_backbone(name, storage, config)
    run = None
    if init.run:
        run = RunFolder(storage, name) if source.kind == "run" else None
        if not (run and run.model.is_file() and run.tokenizer.is_file()):
            raise UsageError(
                f'init.run is "{name}", which is not a run with a textual head and a tokenizer. '
                "Set init.backbone instead, to start from its backbone alone."
            )
        if note := run.early_model_message():
            log.warning("%s To continue from its last step, see docs/training-longer.md.", note)
    return WarmStart(source, run), _fit_config(config, source, run)


def _find_continued(earlier: Continuation, config: Config) -> tuple[WarmStart, Config]:
    """Returns the start of a run that continues an earlier one, and the config to fit."""
    run, config = earlier.run, earlier.fit(config)
    source = find_backbone(run.name, run.storage, config)
    config = _fit_config(config, source, run)
    earlier.warn_of_other_settings(config)
    needs_teacher = config.model.distill or config.adapt.align
    teacher = _find_teacher(config, source, run) if needs_teacher else None
    identity = fingerprint([source.identity, earlier.step, teacher and teacher.source.identity])
    return WarmStart(replace(source, identity=identity), run, earlier, teacher), config


def _find_teacher(config: Config, source: BackboneSource, run: RunFolder) -> WarmStart | None:
    """Returns the weights that a continued run started from; None if they were random."""
    if not (name := config.init.run or config.init.backbone):
        return None
    remedy = "Give their place with init.backbone=PATH, or set model.distill=0."
    needs = f'model.distill needs the weights that "{run.name}" started from.'
    try:
        teacher = find_backbone(name, run.storage, config)
    except UsageError as error:
        raise UsageError(f"{needs} {remedy}\n{error}") from error
    if teacher.architecture != source.architecture:
        raise UsageError(f"{needs} {teacher.label} has another architecture. {remedy}")
    return WarmStart(teacher, teacher.run if config.init.run else None)


def _fit_config(config: Config, source: BackboneSource, run: RunFolder | None) -> Config:
    """Returns the config with the backbone of `source` and, if there is one, the head of `run`."""
    shape: dict[str, Any] = {"backbone": source.architecture}
    data = config.data
    if run:
        model, stored = load_model(run.model)
        shape |= {key: getattr(stored, key) for key in _HEAD_SHAPE}
        shape["options"] = stored.options | config.model.options
        data = replace(data, max_tokens=model.vocabulary.max_tokens)
    spec = source.spec
    is_large = config.adapt.align and spec.image_size > LARGEST_AUTO_SIZE
    if is_large and "data.image_size" in config.auto and takes_size(spec, USUAL_SIZE):
        spec = replace(spec, image_size=USUAL_SIZE)
    fitted = with_backbone(replace(config, model=replace(config.model, **shape), data=data), spec)
    _warn_about_replaced_settings(config.model, fitted.model, source)
    return fitted


def load_starting_weights(weights: StartingWeights, model: Objective) -> None:
    """Loads the starting weights into a new model."""
    if isinstance(weights, BackboneWeights):
        model.backbone.load_state_dict(weights.tensors)
        return
    file = weights.earlier.run.model if isinstance(weights, ContinuedWeights) else weights
    earlier, _ = load_model(file)
    if model.needs_categories and earlier.vocabulary != model.vocabulary:
        raise UsageError(
            "The run to start from was trained on other categories. Set init.backbone to it "
            "instead, to start from its backbone alone."
        )
    last = weights.earlier.last_checkpoint() if isinstance(weights, ContinuedWeights) else None
    load_strictly(model, last or earlier.state_dict(), file)


@contextmanager
def as_teacher(weights: StartingWeights, model: Objective) -> Iterator[None]:
    """Gives a loaded model, during the block, the backbone that `model.distill` stays near."""
    teacher = weights.teacher if isinstance(weights, ContinuedWeights) else None
    with _other_backbone(model, teacher):
        yield


@contextmanager
def as_baseline(weights: StartingWeights | None, model: Objective) -> Iterator[None]:
    """Gives a loaded model, during the block, the backbone that training has to beat."""
    returned = weights.returned.load() if isinstance(weights, ContinuedWeights) else None
    with _other_backbone(model, returned):
        yield


@contextmanager
def _other_backbone(model: Objective, other: BackboneWeights | None) -> Iterator[None]:
    """Replaces the weights of the model's backbone during the block, if others are given."""
    own: dict[str, Tensor] = {}
    if other:
        own = {name: tensor.clone() for name, tensor in model.backbone.state_dict().items()}
        model.backbone.load_state_dict(other.tensors)
    yield
    if other:
        model.backbone.load_state_dict(own)


def _require_no_need_of_a_start(config: Config) -> None:
    """Raises UsageError if a run from random weights has a setting that needs existing ones."""
    needing = {"probe.keep_start": config.probe.keep_start, "model.distill": config.model.distill}
    if keys := [key for key, value in needing.items() if value]:
        raise UsageError(
            f"This recipe improves existing weights ({' and '.join(keys)}), and none are given. "
            "Add init.backbone=timm:resnet50.a1_in1k, or any other backbone. To train from random "
            "weights, use --recipe fast."
        )
    if config.model.freeze or config.model.freeze_batch_norm:
        log.warning("model.freeze or model.freeze_batch_norm is set, and the weights are random.")


def _warn_about_replaced_settings(
    asked: ModelConfig, used: ModelConfig, source: BackboneSource
) -> None:
    """Warns about the `model.` settings that the starting weights have overruled."""
    keys = list(_HEAD_SHAPE)
    # These follow from a backbone as a matter of course, so they matter only where they were set.
    own = "backbone", "backbone_args", "pixel_mean", "pixel_std"
    keys += [key for key in own if getattr(asked, key) != getattr(ModelConfig(), key)]
    changed = [key for key in keys if getattr(asked, key) != getattr(used, key)]
    if changed:
        settings = " ".join(f"model.{key}={getattr(used, key)}" for key in sorted(changed))
        log.warning("Starting from %s sets %s.", source.label, settings)
