"""From one recipe to the stages of a study, with every check that needs no training."""

import logging
from dataclasses import dataclass
from functools import partial

from pipeline.config import Config
from pipeline.digests import fingerprint
from pipeline.errors import UsageError
from pipeline.model.backbone_sources import BackboneSource, find_backbone, run_backbone
from pipeline.model.objectives import objective_named
from pipeline.recipes.files import Recipe
from pipeline.recipes.keys import TRANSFER_TASKS
from pipeline.recipes.resolve import resolve
from pipeline.runs.folder import FORMAT_VERSION, Result, RunFolder
from pipeline.stages.captioning import can_caption, plan_captioning, run_captioning
from pipeline.stages.compute import Compute
from pipeline.stages.graph import Stage, stage_of_run
from pipeline.stages.inputs import Captions, dataset_key, find_captions, root_of
from pipeline.stages.pretrain import plan_pretraining, run_pretraining
from pipeline.stages.report import report
from pipeline.stages.task_data import TaskData, open_task_data
from pipeline.stages.transfer import plan_transfer, run_transfer
from pipeline.storage import Location

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StudyPlan:
    stages: list[Stage]
    roots: list[Location]
    """What the workers read, beside the storage."""


def plan_study(recipe: Recipe, storage: Location, *, dry: bool) -> StudyPlan:
    config = resolve(recipe, {})
    configs = {task: resolve(recipe, {}, task) for task in TRANSFER_TASKS}
    captions = find_captions(config, storage, dry=dry)
    pretraining = plan_pretraining(recipe.built_in, config, captions.dataset, captions.identities)
    tasks = [
        data
        for task in TRANSFER_TASKS
        if (data := open_task(task, config, configs[task], storage, dry=dry))
    ]
    sharding = _sharding(captions, config)

    experiment = pretraining.experiment
    run = RunFolder(storage, experiment.default_name)
    start = partial(run_pretraining, pretraining)
    stages = [stage_of_run(experiment, run, "pretrain", [sharding.name], start)]

    def transfer(data: TaskData, backbone: BackboneSource, needs: list[str]) -> Stage:
        plan = plan_transfer(recipe.built_in, configs[data.task], backbone, data)
        folder = RunFolder(storage, plan.experiment.default_name)
        label = data.task if needs else f"{data.task}, baseline {backbone.label}"
        return stage_of_run(plan.experiment, folder, label, needs, partial(run_transfer, plan))

    ours = run_backbone(run, experiment.identity, experiment.config.model.backbone)
    stages += [transfer(data, ours, [run.name]) for data in tasks]
    if can_caption(experiment.config):
        plan = plan_captioning(
            recipe.built_in, experiment.config, experiment, run, captions.dataset
        )
        folder = RunFolder(storage, plan.experiment.default_name)
        captioning = partial(run_captioning, plan)
        stages.append(stage_of_run(plan.experiment, folder, "captioning", [run.name], captioning))
    for name in config.study.baselines:
        stages += [transfer(d, find_backbone(name, storage, configs[d.task]), []) for d in tasks]
    stages = list({stage.name: stage for stage in stages}.values())
    roots = [data.root for data in tasks] + ([pretraining.probe.root] if pretraining.probe else [])
    return StudyPlan([sharding, *stages, _report(stages, config, storage)], roots)


def open_task(
    task: str, config: Config, own: Config, storage: Location, *, dry: bool = False
) -> TaskData | None:
    """`config` is the recipe's top level, and `own` the task's."""
    if task not in config.study.tasks:
        return None
    if not (root := root_of(task, config, storage, dry=dry)):
        log.info("%s is not set, so %s is left out.", dataset_key(task), task)
        return None
    try:
        return open_task_data(task, root, own)
    except UsageError as error:
        raise UsageError(f"{task} ({dataset_key(task)}): {error}") from error


def _sharding(captions: Captions, config: Config) -> Stage:
    if not captions.is_sharded():
        classes = [source.read().classes for source in captions.sources]
        if objective_named(config.model.objective).needs_categories and not all(classes):
            raise UsageError(
                f"model.objective={config.model.objective} needs object categories. Point "
                "datasets.captions at a COCO root that has annotations/instances_*.json."
            )

    def stored() -> Result | None:
        if not captions.is_sharded():
            return None
        splits = captions.dataset.splits()
        return {"metrics": {f"{name}_images": split.images for name, split in splits.items()}}

    return Stage(f"shard-{captions.dataset.name}", "shard", (), stored, captions.shard)


def _report(stages: list[Stage], config: Config, storage: Location) -> Stage:
    names = tuple(stage.name for stage in stages)
    folder = storage / "reports" / f"report-{fingerprint(sorted(names))[:8]}"
    marker = folder / "result.json"

    def runs() -> list[str | None]:
        """A run that was deleted and made again has another uid, and so needs another report."""
        folders = (RunFolder(storage, name) for name in sorted(names))
        return [
            record.uid if run.result() and (record := run.record()) else None for run in folders
        ]

    def stored() -> Result | None:
        result = marker.read_versioned(FORMAT_VERSION) if marker.is_file() else None
        return result if result and result["made_from"] == runs() else None

    def write(compute: Compute) -> None:
        files = report(storage, folder, only=names, experiment=config.tracking.experiment)
        marker.write_json(files | {"format_version": FORMAT_VERSION, "made_from": runs()})

    return Stage(folder.name, "report", names, stored, write)
