"""`virtex run`: plans a study's stages from one recipe, and runs them."""

import logging
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pipeline.config import Config, StudyConfig
from pipeline.data.content import Hasher
from pipeline.errors import UsageError
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location, access_errors, require_writable
from pipeline.manage.disk.needs import places_read_with
from pipeline.model.backbone_settings import with_backbone
from pipeline.model.backbone_sources import BackboneSource, as_resnet, find_backbone, run_backbone
from pipeline.model.objectives import objective_class
from pipeline.pretrain.command import plan_pretraining, run_pretraining
from pipeline.pretrain.datasets import CaptionDataset, dataset_root, find_captions
from pipeline.recipes.files import Recipe
from pipeline.recipes.resolve import resolve
from pipeline.report.command import report
from pipeline.runs.lease import lease
from pipeline.runs.locate import locate_plan, log_device_batch_changes
from pipeline.runs.needs import write_needs
from pipeline.runs.run import Result, Run, StudyFolder
from pipeline.runtime.compute import Compute, Placement
from pipeline.studies.captioning import can_caption, plan_captioning, run_captioning
from pipeline.studies.graph import (
    CACHED,
    DONE,
    FAILED,
    PENDING,
    Stage,
    StageState,
    initial_states,
    run_stages,
    stage_of_run,
)
from pipeline.task_table import TRANSFER_TASKS
from pipeline.tasks.base import TransferTask, open_task
from pipeline.tasks.command import plan_transfer, run_transfer

log = logging.getLogger(__name__)

REPORT_FORMAT_VERSION = 1


def study(
    recipe: Recipe, storage: Location, compute: Compute, name: str | None, *, plan_only: bool
) -> dict[str, Any]:
    """Runs the stages that have not finished, and returns the status and scores of all."""
    folder = StudyFolder(storage, name or f"study-{recipe.built_in}")
    if plan_only:
        with access_errors(storage, "read the storage"):
            storage.names()
    else:
        require_writable(storage)
    plan = plan_study(recipe, storage, Hasher(storage, compute, dry=plan_only))
    states = initial_states(plan.stages)
    if not plan_only:
        pending = [stage for stage in plan.stages if states[stage.name].status == PENDING]
        shares = _cluster_shares(pending, compute)
        if any(stage.config for stage in pending):
            compute.require_shared(storage, *plan.roots)
        with lease(folder.location, f'study "{folder.name}"'):
            write_needs(folder.location, storage, places_read_with(storage, resolve(recipe, {})))
            states = run_stages(
                plan.stages,
                shares,
                compute,
                lambda now: folder.write_stages(_stage_rows(plan.stages, now)),
            )
    finished = [each for each in plan.stages if states[each.name].status in (DONE, CACHED)]
    for stage in finished:
        if stage.config and states[stage.name].status == CACHED:
            log_device_batch_changes(Run(storage, stage.name))
    results = {stage.name: stage.stored() or {} for stage in finished}
    stages = [
        row | {"metrics": results.get(row["name"], {}).get("metrics", {})}
        for row in _stage_rows(plan.stages, states)
    ]
    return {
        "name": folder.name,
        "stages": stages,
        "report": results.get(plan.stages[-1].name, {}).get("html"),
        "failed": sum(state.status == FAILED for state in states.values()),
    }


def _cluster_shares(stages: Sequence[Stage], compute: Compute) -> dict[str, float]:
    """Returns the share of the cluster that each stage takes. Refuses one that can never fit."""
    placements: dict[str, Placement] = {}
    for stage in stages:
        try:
            if stage.config:
                placements[stage.name] = compute.place(stage.config, stage.task)
        except UsageError as error:
            raise UsageError(f"{stage.label}: {error}") from error
    # Sharding wants the CPUs, which training leaves free only where it has GPUs.
    others = 0.0 if any(each.gpu for each in placements.values()) else 1.0
    return {s.name: placements[s.name].share if s.config else others for s in stages}


def _stage_rows(stages: Sequence[Stage], states: Mapping[str, StageState]) -> list[dict[str, Any]]:
    """Returns each stage's name, dependencies and status, as JSON rows."""
    return [
        {
            "name": stage.name,
            "label": stage.label,
            "needs": list(stage.needs),
            "status": states[stage.name].status,
            "error": states[stage.name].error,
        }
        for stage in stages
    ]


@dataclass(frozen=True)
class StudyPlan:
    """A study's stages in order, and the folders that their workers read."""

    stages: list[Stage]
    roots: list[Location]
    """What the workers read, beside the storage."""


def plan_study(recipe: Recipe, storage: Location, hasher: Hasher) -> StudyPlan:
    """Lists a study's stages, after every check that needs no training.

    With a dry hasher, nothing is written to the storage.
    """
    config = resolve(recipe, {})
    configs = {task: resolve(recipe, {}, task) for task in TRANSFER_TASKS}
    if config.datasets.root:
        log.warning(
            "datasets.root has no effect on a study. Set datasets.classification, "
            "datasets.detection or transfer.TASK.datasets.root."
        )
    captions = find_captions(config, storage, hasher)
    pretraining, run = locate_plan(plan_pretraining(recipe.built_in, config, captions), storage)
    tasks = [
        data
        for task in TRANSFER_TASKS
        if (data := open_study_task(task, config, configs[task], storage, hasher))
    ]
    sharding = _sharding_stage(captions, config)

    experiment = pretraining.experiment
    start = partial(run_pretraining, pretraining)
    stages = [stage_of_run(experiment, run, "pretrain", [sharding.name], start)]

    def transfer(data: TransferTask, backbone: BackboneSource, role: str = "") -> Stage:
        """Returns the stage that scores a backbone: the study's own, or one with a `role`."""
        own = configs[data.name]
        if role == "start":  # at the adapted backbone's image size and crop, so the two compare
            own = with_backbone(own, ours.spec)
        plan, folder = locate_plan(plan_transfer(recipe.built_in, own, backbone, data), storage)
        label = f"{data.name}, {role} {backbone.label}" if role else data.name
        needs = [] if role else [run.name]
        return stage_of_run(plan.experiment, folder, label, needs, partial(run_transfer, plan))

    ours = run_backbone(run, experiment.identity, experiment.settings)
    our_tasks = _tasks_for(ours, tasks)
    stages += [transfer(data, ours) for data in our_tasks]
    if can_caption(experiment.config):
        plan = plan_captioning(
            recipe.built_in, experiment.config, experiment, run, captions.dataset
        )
        folder = Run(storage, plan.experiment.default_name)
        captioning = partial(run_captioning, plan)
        stages.append(stage_of_run(plan.experiment, folder, "captioning", [run.name], captioning))
    for name in config.study.baselines:
        for data in tasks:
            baseline = find_backbone(name, storage, configs[data.name])
            stages += [
                transfer(each, baseline, "baseline") for each in _tasks_for(baseline, [data])
            ]
    if recipe.built_in == "adapt" and pretraining.inputs.warm_start:
        stages += [
            transfer(data, pretraining.inputs.warm_start.source, "start") for data in our_tasks
        ]
    stages = list({stage.name: stage for stage in stages}.values())
    roots = [*(each.root for each in tasks), *pretraining.inputs.folders]
    return StudyPlan([sharding, *stages, _report_stage(stages, config, storage)], roots)


def open_study_task(
    task: str, config: Config, own: Config, storage: Location, hasher: Hasher
) -> TransferTask | None:
    """Opens a task on the data that the recipe gives it. Returns None if it is left out.

    `config` holds the recipe's top-level settings, and `own` the task's.
    """
    if task not in config.study.tasks:
        return None
    entry = TRANSFER_TASKS[task]
    key = f"datasets.{entry.dataset_key}"
    if entry.dataset_key == "root" or (entry.own_data and own.datasets.root):
        key = f"transfer.{task}.datasets.root"
        given: dict[str, Any] = {entry.dataset_key: own.datasets.root}
        config = replace(config, datasets=replace(config.datasets, **given))
    if not (root := dataset_root(task, config, storage, dry=hasher.dry)):
        # The tasks on the user's own data are extras, unless `study.tasks` has picked them.
        if not entry.own_data or config.study.tasks != StudyConfig.tasks:
            log.info("%s is not set, so %s is left out.", key, task)
        return None
    try:
        return open_task(task, root, own, hasher)
    except UsageError as error:
        raise UsageError(f"{task} ({key}): {error}") from error


def _tasks_for(backbone: BackboneSource, tasks: list[TransferTask]) -> list[TransferTask]:
    """Returns the tasks that can take this backbone, and warns about the others."""
    unfit = [t for t in tasks if TRANSFER_TASKS[t.name].needs_resnet and not as_resnet(backbone)]
    for task in unfit:
        log.warning(
            "%s needs a ResNet, so it is left out for %s.", task.name, backbone.architecture
        )
    return [task for task in tasks if task not in unfit]


def _sharding_stage(captions: CaptionDataset, config: Config) -> Stage:
    """Returns the stage that shards the captions."""
    needs_categories = objective_class(config.model.objective).needs_categories
    has_categories = all(source.classes for source in captions.sources)
    if needs_categories and not (has_categories or captions.is_sharded()):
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


def _report_stage(stages: list[Stage], config: Config, storage: Location) -> Stage:
    """Returns the stage that writes the report on the other stages' runs."""
    names = tuple(stage.name for stage in stages)
    folder = storage / "reports" / f"report-{fingerprint(sorted(names))[:8]}"
    marker = folder / "result.json"

    def runs() -> list[str | None]:
        """A run that was deleted and made again has another uid, and so needs another report."""
        folders = (Run(storage, name) for name in sorted(names))
        return [
            record.uid if run.result() and (record := run.record()) else None for run in folders
        ]

    def stored() -> Result | None:
        result = marker.read_versioned(REPORT_FORMAT_VERSION) if marker.is_file() else None
        if not (result and result["made_from"] == runs()):
            return None
        page = folder / posixpath.basename(result["html"])  # the storage may have moved
        return result | {"html": str(page)}

    def write(compute: Compute) -> None:
        experiment = config.tracking.experiment
        files = report(storage, folder, only=names, experiment=experiment, overwrite=True)
        marker.write_json(files | {"format_version": REPORT_FORMAT_VERSION, "made_from": runs()})

    return Stage(folder.name, "report", names, stored, write)
