"""Finds the backbone behind a name: a run, a file, a timm model or folder, or a baseline."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal, get_args

import torch

from pipeline.config import TIMM, Architecture, Config, ModelConfig
from pipeline.data.images.preprocessing import Preprocessing
from pipeline.data.seeds import seed_for
from pipeline.errors import UsageError, did_you_mean
from pipeline.io.hub import download_from_hub
from pipeline.io.serialization import checksum, fingerprint
from pipeline.io.storage import Location, access_errors
from pipeline.model.backbone import BackboneSpec
from pipeline.model.backbone_settings import (
    build_backbone,
    declared_spec,
    trained_spec,
    untrained_spec,
)
from pipeline.model.formats.external import (
    BackboneWeights,
    backbone_weights,
    read_backbone,
    read_tensors,
)
from pipeline.model.formats.timm import read_timm_folder
from pipeline.model.timm_backbone import timm_config, timm_spec
from pipeline.recipes.keys import SWEEP, Settings
from pipeline.runs.run import BASELINES, Run, config_of

_HUB_FILE = "model.safetensors"
_TIMM_RESNET_DEFAULTS = (("in_chans", 3), ("global_pool", "avg"), ("output_stride", 32))
"""Arguments that timm may write into a folder's config, and that change nothing."""


@dataclass(frozen=True)
class BackboneSource:
    """A backbone that has been found, but whose weights need not exist or be loaded yet."""

    kind: Literal["run", "file", "folder", "timm", "random", "imagenet"]
    label: str
    """Its name for people: the run, the path, or the published weights."""
    identity: str
    spec: BackboneSpec
    load: Callable[[], BackboneWeights]
    run: Run | None = None
    """The run that makes it, if any."""
    licence: str | None = None
    """The licence that timm's weights or a timm folder declare, if any."""

    def preprocessing(self) -> Preprocessing:
        """Returns the steps that the weights carry. Its run must have finished."""
        return validated_preprocessing(self.run, self.spec) if self.run else self.spec.preprocessing

    @property
    def architecture(self) -> str:
        """A torchvision ResNet's name, or `timm:NAME`."""
        return self.spec.architecture


def find_backbone(name: str, storage: Location, config: Config) -> BackboneSource:
    """Returns the backbone that a user's `BACKBONE` argument names.

    `config` gives the architecture of `random`, `imagenet` and another trainer's checkpoint, and
    the seed of `random`.
    """
    model = config.model
    if name == "random":
        load = partial(_random_weights, model, config.train.seed)
        return BackboneSource(
            "random", name, f"random {model.backbone}", untrained_spec(model), load
        )
    if name == "imagenet":
        return _from_timm(model.backbone) if model.backbone.startswith(TIMM) else _imagenet(model)
    if name.startswith(TIMM):
        return _from_timm(name)
    if run := Run.find(storage, name):
        source = finished_backbone(run)
        if run.storage.real_path == storage.real_path:
            return source
        return replace(source, kind="file", label=str(run.backbone))  # its name means nothing here
    path = Location.parse(name)
    with access_errors(path, "read"):
        if path.is_file():
            return _from_file(path, model, Run.find(storage, str(path.parent)))
        if path.is_folder():
            return _from_folder(path)
        known = [*BASELINES, *(each.name for each in Run.all(storage))]
    timm_name = f"{TIMM}{path.name}" if name.startswith("timm/") else f"{TIMM}NAME"
    raise UsageError(
        f'Unknown backbone "{name}": {storage} has no such run, and there is no file '
        f"{path}.{did_you_mean(path.name, known)} Give a run's name, a weights file, a timm "
        f"folder, {timm_name}, random or imagenet."
    )


def run_backbone(run: Run, identity: str, settings: Settings) -> BackboneSource:
    """Returns a run's backbone. The run need not have started, so later stages can be planned."""
    config = config_of(settings)
    spec = trained_spec(config.model, config.data)
    return BackboneSource("run", run.name, identity, spec, partial(_run_weights, run), run)


def validated_preprocessing(run: Run, spec: BackboneSpec) -> Preprocessing:
    """Returns the steps that a finished run evaluated with. `spec` is its backbone's."""
    record, _ = run.finished()
    steps = spec.preprocessing.with_settings(record.config.data)
    estimated = record.about.get("value_range")  # the settings lack it
    return steps.with_range(estimated, f'The value range of "{run.name}"')


def _run_weights(run: Run) -> BackboneWeights:
    """Returns a finished run's backbone."""
    return _as_evaluated(_read_file(run.backbone), run)


def _as_evaluated(weights: BackboneWeights, run: Run) -> BackboneWeights:
    """Returns a finished run's weights with the preprocessing that the run has recorded."""
    steps = validated_preprocessing(run, weights.spec)
    return replace(weights, spec=weights.spec.with_preprocessing(steps))


def finished_backbone(run: Run) -> BackboneSource:
    """Returns a run's backbone. Raises UsageError unless the run has finished and stored one."""
    if (record := run.record()) and record.task == SWEEP:
        raise UsageError(f'Run "{run.name}" is a sweep: name a trial. `virtex status` lists them.')
    record, _ = run.finished(run.backbone)
    return run_backbone(run, record.identity, record.settings)


def as_resnet(source: BackboneSource) -> BackboneSource | None:
    """Returns the backbone as a torchvision ResNet with ImageNet's normalisation, if it is one.

    timm's plain ResNets are: they have the same layers under the same names.
    """
    spec = source.spec
    name = spec.architecture.removeprefix(TIMM).partition(".")[0]
    resnet = replace(spec, architecture=name, arguments={})
    is_plain = all(argument in _TIMM_RESNET_DEFAULTS for argument in spec.arguments.items())
    if not (is_plain and resnet.is_usual_resnet and name in get_args(Architecture)):
        return None

    def load() -> BackboneWeights:
        weights = source.load()
        return replace(weights, spec=replace(weights.spec, architecture=name, arguments={}))

    return replace(source, spec=resnet, load=load)


def about_backbone(source: BackboneSource) -> dict[str, Any]:
    """Returns the fields of `result.json` that describe the backbone a run starts from."""
    link = {"backbone_run": source.label} if source.kind == "run" else {}
    # A run passes it on, so it is still known when the first run has been deleted.
    record = source.run.record() if source.run else None
    licence = record.about.get("backbone_license") if record else source.licence
    return {
        "backbone_kind": source.kind,
        "backbone_label": source.label,
        **link,
        **({"backbone_license": licence} if licence else {}),
    }


def about_preprocessing(steps: Preprocessing) -> dict[str, Any]:
    """Returns what a run records of its preprocessing, beyond what its settings say."""
    return {"value_range": list(steps.value_range)} if steps.value_range else {}


def published_licence(label: str) -> str | None:
    """Returns the licence that timm declares for the weights with this `BackboneSource.label`."""
    if found := re.fullmatch(rf"(?:{TIMM}|imagenet \(timm/)([^)]+)\)?", label):
        with suppress(UsageError):  # this version of timm does not know them
            return timm_config(found[1]).license or None
    return None


def _from_file(file: Location, model: ModelConfig, run: Run | None) -> BackboneSource:
    """Returns the backbone in a weights file, identified by the file's bytes.

    `run` is the run whose folder the file lies in, if any.
    """
    content = file.read_bytes()
    named = declared_spec(model) if model.backbone.startswith(TIMM) else None
    weights, identity = read_backbone(content, file, named), checksum(content)[:16]
    if run and file.name in (run.backbone.name, run.model.name) and run.result():
        weights = _as_evaluated(weights, run)
    if weights.preferred_copy:
        identity = fingerprint([identity, weights.preferred_copy])
    return BackboneSource("file", str(file), identity, weights.spec, lambda: weights)


def _from_folder(folder: Location) -> BackboneSource:
    """Returns the backbone in a timm folder, identified by its weights and its config."""
    spec, file, licence = read_timm_folder(folder)
    content = file.read_bytes()
    weights = backbone_weights(read_tensors(content, file), file, spec, only=True)
    # The rest of the spec is in the settings of each run that follows it.
    described = {k: v for k, v in asdict(spec).items() if k not in ("interpolation", "crop_mode")}
    identity = fingerprint([checksum(content), described])
    return BackboneSource("folder", str(folder), identity, spec, lambda: weights, licence=licence)


def _from_timm(name: str) -> BackboneSource:
    """Returns timm's pretrained weights for `timm:NAME`. They are downloaded when first loaded."""
    config = timm_config(name)
    if not config.hf_hub_id:
        raise UsageError(
            f"timm has no pretrained weights for {name} on huggingface.co. Give a name from "
            f"timm.list_pretrained(), or use random weights with model.backbone={name}."
        )
    label = name if "." in name or not config.tag else f"{name}.{config.tag}"
    spec = timm_spec(label, config.to_dict(), {})

    def load() -> BackboneWeights:
        file = _download(
            config.hf_hub_id, config.hf_hub_filename or _HUB_FILE, "the name", "folder"
        )
        return backbone_weights(read_tensors(file.read_bytes(), file), file, spec, only=True)

    return BackboneSource("timm", label, label, spec, load, licence=config.license)


def _imagenet(model: ModelConfig) -> BackboneSource:
    """Returns the ImageNet-supervised weights of a torchvision ResNet."""
    recipe = "a1_in1k" if model.backbone.startswith("resnet") else "tv_in1k"
    repository = model.imagenet_weights or f"timm/{model.backbone}.{recipe}"

    def load() -> BackboneWeights:
        weights = _read_file(_download(repository, _HUB_FILE, "model.imagenet_weights", "file"))
        return replace(weights, spec=as_published(weights.spec))

    def as_published(spec: BackboneSpec) -> BackboneSpec:
        with suppress(UsageError):  # not one of timm's repositories
            config = timm_config(repository.removeprefix("timm/"))
            return timm_spec(spec.architecture, config.to_dict(), {})
        return spec

    spec = load().spec if model.imagenet_weights else as_published(BackboneSpec(model.backbone))
    label = f"imagenet ({repository})"
    return BackboneSource("imagenet", label, label, spec, load)


def _download(repository: str, name: str, what_to_check: str, what_to_give: str) -> Location:
    """Returns a backbone's weights file from huggingface.co."""
    remedy = (
        f"Check {what_to_check} and the network, or download it elsewhere and give the "
        f"{what_to_give} as the backbone."
    )
    return download_from_hub(repository, name, remedy)


def _read_file(file: Location) -> BackboneWeights:
    """Returns the backbone in a weights file."""
    return read_backbone(file.read_bytes(), file)


def _random_weights(model: ModelConfig, seed: int) -> BackboneWeights:
    """Returns the weights that pretraining with this seed starts from."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed_for("weights", seed))
        fresh = build_backbone(untrained_spec(model), model.zero_init_residual)
    return BackboneWeights(fresh.spec, fresh.state_dict())
