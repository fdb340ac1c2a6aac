"""`virtex transfer`: scores a backbone on one task."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from pipeline.config import Config, ModelConfig
from pipeline.data.content import Hasher
from pipeline.data.images.value_range import parse_value_range
from pipeline.data.scenes import is_generated
from pipeline.data.shards.manifest import DatasetFolder
from pipeline.data.shards.overlap import warn_of_shared
from pipeline.errors import PipelineError, UsageError
from pipeline.io.storage import Location, require_writable
from pipeline.model.backbone_settings import require_image_size, trained_spec, with_backbone
from pipeline.model.backbone_sources import BackboneSource, about_backbone, as_resnet, find_backbone
from pipeline.model.formats.external import BackboneWeights
from pipeline.model.formats.native import save_backbone
from pipeline.model.objectives.custom import is_custom
from pipeline.recipes.files import read_recipe
from pipeline.recipes.keys import PRETRAIN
from pipeline.recipes.resolve import resolve
from pipeline.runs.folder import Result, RunFolder, named_run
from pipeline.runs.identity import Experiment, LegacyInputs
from pipeline.runs.legacy import all_same, had_same_start, locate_plan, start_inputs
from pipeline.runtime.compute import Compute, Placement, PreparedRun
from pipeline.runtime.execution import execute_run
from pipeline.task_table import TRANSFER_TASKS
from pipeline.tasks.base import Measure, RunContext, TransferTask, open_task
from pipeline.train.corpus import (
    file_key,
    file_keys,
    open_corpus,
    other_mixture_datasets,
)
from pipeline.train.task import Outcome
from pipeline.train.world import World

log = logging.getLogger(__name__)

MOST_COMPARED = 200_000
"""How many of a run's pretraining images are compared with the user's validation images."""


@dataclass(frozen=True)
class TransferPlan:
    """A checked transfer run. The run that makes its backbone may not have started."""

    experiment: Experiment
    backbone: BackboneSource
    data: TransferTask


def transfer(
    task: str,
    recipe: str,
    config: Config,
    backbone: str | BackboneSource,
    root: Location,
    storage: Location,
    compute: Compute,
    name: str | None = None,
) -> Result:
    """Plans and executes a transfer run, and returns its result."""
    named = named_run(storage, name) if name else None
    require_writable(storage)
    source = find_backbone(backbone, storage, config) if isinstance(backbone, str) else backbone
    data = open_task(task, root, config, Hasher(storage, compute))
    plan, run = locate_plan(plan_transfer(recipe, config, source, data), storage, named)
    return run_transfer(plan, run, compute)


def plan_transfer(
    recipe: str, config: Config, backbone: BackboneSource, data: TransferTask
) -> TransferPlan:
    """Plans a transfer run. The backbone decides the architecture, whatever the config says."""
    entry = TRANSFER_TASKS[data.name]
    if (entry.needs_resnet or entry.prefers_resnet) and (resnet := as_resnet(backbone)):
        backbone = resnet
    elif entry.needs_resnet:
        raise UsageError(
            f"{data.name} needs a ResNet with ImageNet's normalisation, and {backbone.label} "
            f"is a {backbone.architecture}. Use another backbone, or the task detect."
        )
    hub = config.model.imagenet_weights if backbone.kind == "imagenet" else None
    config = with_backbone(config, backbone.spec)
    config = replace(config, model=replace(config.model, imagenet_weights=hub))
    if "data.image_size".startswith(entry.keys):  # the paper's detection tasks have their own sizes
        require_image_size(backbone.spec, config.data.image_size, "data.image_size")
    parse_value_range(config.data.value_range, "data.value_range")
    config = data.with_schedule(config)
    inputs = {"backbone": backbone.identity, "data": data.content} | start_inputs(backbone.run)
    legacy = LegacyInputs(
        {"backbone": backbone.identity, "data": data.summary.identity},
        lambda record: all_same(
            [data.had_same_images(record), had_same_start(record, backbone.run)]
        ),
        lambda: data.images.survey.deep,
    )
    return TransferPlan(Experiment(data.name, recipe, config, inputs, legacy), backbone, data)


def run_transfer(
    plan: TransferPlan, run: RunFolder, compute: Compute, about: Mapping[str, Any] | None = None
) -> Result:
    """Executes or resumes a planned transfer run, or returns its stored result."""
    config, data, backbone = plan.experiment.config, plan.data, plan.backbone

    def prepare(placement: Placement) -> PreparedRun:
        if TRANSFER_TASKS[data.name].own_data:
            _warn_of_unfit_settings(plan)
        supervised = backbone.kind == "imagenet"
        given = parse_value_range(config.data.value_range, "data.value_range")
        known = given or backbone.stored_range()
        scaling = data.images.scaling(known, legacy=plan.experiment.is_legacy)
        value_range = scaling if isinstance(scaling, tuple) else ()
        warn_of_shared(data.images.shared, data.summary.eval_images, data.root)
        context = RunContext(config, run.storage, compute, placement, supervised, scaling)
        ready = data.prepare(context)
        facts = {
            **about_backbone(backbone),
            "data": str(data.root),
            "train_images": data.summary.train_images,
            "eval_images": data.summary.eval_images,
            "generated": is_generated(data.root),
            **({"value_range": list(value_range)} if value_range else {}),
            **ready.about,
        }
        if data.summary.eval_names:
            facts["eval_images_seen_in_pretraining"] = _count_overlap(
                plan, run.storage, facts["generated"]
            )
        elif TRANSFER_TASKS[data.name].own_data:
            facts |= _own_overlap(plan, facts["generated"])
        scaled = replace(config, data=replace(config.data, value_range=value_range))
        work = partial(
            _run_task_on_worker, ready.measure, _loader_for_workers(backbone), scaled, run
        )
        return PreparedRun(ready.steps, {**facts, **(about or {})}, work)

    return execute_run(plan.experiment, run, compute, prepare, data.root)


def _warn_of_unfit_settings(plan: TransferPlan) -> None:
    """Warns if the user's own task gets the demo's settings, or a size that a run did not use."""
    size, backbone = plan.experiment.config.data.image_size, plan.backbone
    if plan.experiment.recipe == "demo" and not is_generated(plan.data.root):
        log.warning(
            "This run has the default recipe, demo, which is tuned for small generated scenes: it "
            "uses %d px, and trains for seconds. For your own data, add --recipe adapt.",
            size,
        )
    elif backbone.run and (record := backbone.run.record()) and size == backbone.spec.image_size:
        trained = record.settings.get("data.image_size", size)
        if trained != size and "data.eval_crop" in TRANSFER_TASKS[plan.data.name].keys:
            log.warning(
                "%s declares %d px, as all of torchvision's ResNets do, and was trained at %d px. "
                "To use that size, add data.image_size=%d.",
                *(backbone.label, size, trained, trained),
            )


def _count_overlap(plan: TransferPlan, storage: Location, generated: bool) -> int | None:
    """Returns how many evaluation images the backbone was trained on; None if unknown."""
    names = plan.data.summary.eval_names
    if plan.backbone.kind != "run":
        return 0 if plan.backbone.kind in ("random", "imagenet") else None
    seen = seen_in_pretraining(RunFolder(storage, plan.backbone.label), names, generated)
    if seen:
        log.warning("Pretraining saw %d of the %d evaluation images.", seen, len(names))
    return seen


def _own_overlap(plan: TransferPlan, generated: bool) -> dict[str, int]:
    """Warns if the backbone was pretrained on the user's validation images, and counts them."""
    run, files = plan.backbone.run, plan.data.summary.eval_files
    if not (run and (seen := _copies_in_pretraining(run, files, generated))):
        return {}
    log.warning(
        "%s was pretrained on %d of the %d validation images, so its score will be too good. Give "
        "the data a validation split of images that pretraining did not use.",
        *(run.name, seen, len(files)),
    )
    return {"eval_images_seen_in_pretraining": seen}


def _loader_for_workers(backbone: BackboneSource) -> Callable[[], BackboneWeights]:
    """Returns a function that loads the backbone's weights on any worker.

    A file or a download may exist on the driver's node alone, so its tensors are sent along.
    """
    if backbone.kind in ("run", "random"):
        return backbone.load
    weights = backbone.load()
    return lambda: weights


def _run_task_on_worker(
    measure: Measure,
    load: Callable[[], BackboneWeights],
    config: Config,
    run: RunFolder,
    world: World,
) -> Outcome:
    """Scores, and perhaps fine-tunes, the backbone on one worker. Rank 0 then stores it."""
    backbone = load().module()
    outcome = measure(backbone, config, run, world)
    if world.is_rank_zero:
        save_backbone(backbone.state_dict(), trained_spec(config.model, config.data), run.backbone)
    return outcome


def seen_in_pretraining(run: RunFolder, names: Collection[str], generated: bool) -> int | None:
    """Counts the named images that a run, or a run that it started from, trained on.

    Returns None if the training images of one of those runs are not known.
    """
    wanted, seen = {_image_id(name) for name in names}, set()
    for rows in _pretraining_rows(run, generated):
        if rows is None:
            return None
        seen |= wanted.intersection(_image_id(row["source"]) for row in rows)
    return len(seen)


def _copies_in_pretraining(run: RunFolder, files: Sequence[Location], generated: bool) -> int:
    """Counts the files that have the size and CRC-32 of an image that a run was pretrained on.

    That is a lower bound: a resized image, or one past `MOST_COMPARED`, is not recognised.
    """
    stored = set()
    with suppress(PipelineError):  # a damaged dataset is not this run's concern
        for rows in filter(None, _pretraining_rows(run, generated)):
            stored |= set(map(file_key, islice(rows, MOST_COMPARED)))
    return sum(key in stored for key in file_keys(files)) if stored and files else 0


def _pretraining_rows(run: RunFolder, generated: bool) -> Iterator[Iterable[dict[str, Any]] | None]:
    """Yields the index rows that a run, and each run that it started from, was pretrained on.

    Yields None for training images that are not known.
    """
    visited = set()
    while run.name not in visited and (record := run.record()):
        visited.add(run.name)
        has_trained = record.task == PRETRAIN and not (run.result() or {}).get("kept_start")
        if has_trained and record.about["generated"] == generated:
            config = resolve(read_recipe(run.config.url), {})
            if is_custom(config.model.objective):  # its module may be absent here
                config = replace(config, model=ModelConfig())
            labels = Location.parse(url) if (url := config.data.exclude_val_of) else None
            if labels and not (labels.is_file() or labels.is_folder()):  # moved since
                config = replace(config, data=replace(config.data, exclude_val_of=None))
            dataset = DatasetFolder(run.storage, record.about["dataset"])
            datasets = dataset, *other_mixture_datasets(dataset, config.data)
            is_stored = all(each.is_readable() for each in datasets)
            yield open_corpus(dataset, config).train.index_rows() if is_stored else None
        if "backbone_run" not in record.about:
            from_scratch = "random" if record.task == PRETRAIN else None
            if record.about.get("backbone_kind", from_scratch) == "random":
                return
            break
        run = RunFolder(run.storage, record.about["backbone_run"])
    yield None


def _image_id(name: str) -> str:
    """Returns a key that is equal for COCO's 2014 and 2017 names of one photograph."""
    stem = re.split(r"[/\\]", name)[-1].rpartition(".")[0]
    return stem[-12:] if re.search(r"\d{12}$", stem) else stem
