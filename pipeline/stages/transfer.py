"""`virtex transfer`."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pipeline.config import Config
from pipeline.data.scenes import is_generated
from pipeline.model.backbone_sources import BackboneSource, find_backbone
from pipeline.model.weight_files import BackboneWeights
from pipeline.model.weights import save_backbone
from pipeline.runs.folder import Result, RunFolder, named_run
from pipeline.stages.compute import Compute, Placement
from pipeline.stages.conduct import conduct
from pipeline.stages.experiment import Experiment, about_backbone
from pipeline.stages.overlap import seen_in_pretraining
from pipeline.stages.starts import Work
from pipeline.stages.task_data import Measure, TaskData, open_task_data
from pipeline.storage import Location, require_writable
from pipeline.train.task import Outcome
from pipeline.train.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TransferPlan:
    """A checked request. The run behind its backbone need not have started."""

    experiment: Experiment
    backbone: BackboneSource
    data: TaskData


def transfer(
    task: str,
    recipe: str,
    config: Config,
    backbone: str,
    root: Location,
    storage: Location,
    compute: Compute,
    name: str | None = None,
) -> Result:
    named = named_run(storage, name) if name else None
    require_writable(storage)
    source = find_backbone(backbone, storage, config)
    plan = plan_transfer(recipe, config, source, open_task_data(task, root, config))
    return run_transfer(plan, named or RunFolder(storage, plan.experiment.default_name), compute)


def plan_transfer(
    recipe: str, config: Config, backbone: BackboneSource, data: TaskData
) -> TransferPlan:
    hub = config.model.imagenet_weights if backbone.kind == "imagenet" else None
    architecture: Any = backbone.architecture
    config = replace(
        config, model=replace(config.model, backbone=architecture, imagenet_weights=hub)
    )
    inputs = {"backbone": backbone.identity, "data": data.survey.identity}
    return TransferPlan(Experiment(data.task, recipe, config, inputs), backbone, data)


def run_transfer(
    plan: TransferPlan, run: RunFolder, compute: Compute, about: Mapping[str, Any] | None = None
) -> Result:
    config, data, backbone = plan.experiment.config, plan.data, plan.backbone

    def prepare(placement: Placement) -> Work:
        ready = data.prepare(config, run.storage, compute, placement, backbone.kind == "imagenet")
        facts = {
            **about_backbone(backbone),
            "data": str(data.root),
            "train_images": data.survey.train_images,
            "eval_images": data.survey.eval_images,
            "generated": is_generated(data.root),
            **ready.about,
        }
        if data.survey.eval_names:
            facts["eval_images_seen_in_pretraining"] = _seen(plan, run.storage, facts["generated"])
        work = partial(_work, ready.measure, _portable(backbone), config, run)
        return Work(ready.steps, {**facts, **(about or {})}, work)

    return conduct(plan.experiment, run, compute, prepare, data.root)


def _seen(plan: TransferPlan, storage: Location, generated: bool) -> int | None:
    names = plan.data.survey.eval_names
    if plan.backbone.kind != "run":
        return None if plan.backbone.kind == "file" else 0
    seen = seen_in_pretraining(RunFolder(storage, plan.backbone.label), names, generated)
    if seen:
        log.warning("Pretraining saw %d of the %d evaluation images.", seen, len(names))
    return seen


def _portable(backbone: BackboneSource) -> Callable[[], BackboneWeights]:
    """A file or a download may exist on the driver's node alone, so its tensors travel."""
    if backbone.kind in ("run", "random"):
        return backbone.load
    weights = backbone.load()
    return lambda: weights


def _work(
    measure: Measure,
    load: Callable[[], BackboneWeights],
    config: Config,
    run: RunFolder,
    world: World,
) -> Outcome:
    backbone = load().module()
    outcome = measure(backbone, config, run, world)
    if world.leads:
        save_backbone(backbone.state_dict(), backbone.architecture, run.backbone)
    return outcome
