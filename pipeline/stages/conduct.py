"""What every run goes through: its name, its lease, tracking, restarts, and its result."""

import logging
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from pipeline.config import Config
from pipeline.data.order import micro_batches
from pipeline.errors import PipelineError, UsageError, explained_exhaustion
from pipeline.model.backbone_sources import BackboneSource
from pipeline.recipes.keys import DEFAULTS, Settings, defining, settings_of
from pipeline.recipes.resolve import as_recipe
from pipeline.runs import stopping
from pipeline.runs.code_version import code_version
from pipeline.runs.folder import Result, RunFolder, RunRecord, run_identity
from pipeline.runs.lease import lease
from pipeline.runs.watch import watching
from pipeline.stages.compute import Compute, Placement, ResizeError, WorkerLostError
from pipeline.storage import Location
from pipeline.tracking.tracker import Tracker
from pipeline.train.checkpoints import Checkpoints
from pipeline.train.heap import keep_freed_memory
from pipeline.train.precision import choose_precision
from pipeline.train.task import Outcome
from pipeline.train.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Experiment:
    """What a run is, known before anything is read in bulk."""

    task: str
    recipe: str
    config: Config
    inputs: dict[str, str]

    @property
    def settings(self) -> Settings:
        return settings_of(self.config, self.task)

    @property
    def identity(self) -> str:
        return run_identity(self.task, self.settings, self.inputs)

    @property
    def default_name(self) -> str:
        return f"{self.task}-{self.recipe}-{self.identity[:8]}"


@dataclass(frozen=True)
class Work:
    steps: int
    about: dict[str, Any]
    on_each_worker: Callable[[World], Outcome]


def conduct(
    experiment: Experiment,
    run: RunFolder,
    compute: Compute,
    prepare: Callable[[Placement], Work],
    *reads: Location,
) -> Result:
    """Returns a finished run's result at once. Otherwise starts or resumes the run."""
    if result := stored_result(experiment, run):
        log.info("%s has finished before; this is its result.", run.name)
        return result
    placement = compute.place(experiment.config)
    compute.require_shared(run.storage, *reads)
    with lease(run.location, f'run "{run.name}"'):
        if result := stored_result(experiment, run):  # finished while we waited for the lease
            return result
        starts = _Starts(experiment, run, compute, prepare, placement)
        tracker = Tracker(run)
        try:
            with watching(run, starts.work.steps, experiment.config.train.batch_size):
                outcome = starts.until_finished()
        except BaseException as error:
            tracker.end("FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        result = {
            "name": run.name,
            "task": experiment.task,
            "step": outcome.step,
            "metrics": dict(outcome.metrics),
            "backbone": str(run.backbone),
            **starts.about,
            **outcome.details,
        }
        return run.write_result(result | {"mlflow_run_id": tracker.end("FINISHED", result)})


def stored_result(experiment: Experiment, run: RunFolder) -> Result | None:
    """Refuses a name that belongs to another experiment."""
    record = run.record()
    if record and record.identity != experiment.identity:
        raise UsageError(
            f'Run "{run.name}" exists with another config: {_differences(record, experiment)}. '
            "Use another --name, or the earlier settings to resume it."
        )
    return run.result()


def open_run(experiment: Experiment, run: RunFolder, steps: int, about: dict[str, Any]) -> None:
    """Call it while holding the run's lease."""
    run.location.discard_partial_writes()
    run.config.write_bytes(
        as_recipe(experiment.config, experiment.task, experiment.recipe).encode()
    )
    record = RunRecord(
        uid=uuid.uuid4().hex,
        task=experiment.task,
        recipe=experiment.recipe,
        settings=experiment.settings,
        inputs=experiment.inputs,
        about=about,
        steps=steps,
        code_version=code_version(),
        started=time.time(),
    )
    if earlier := run.record():
        record = replace(record, uid=earlier.uid, started=earlier.started)
    run.write_record(record)


def about_backbone(source: BackboneSource) -> dict[str, Any]:
    """Of the backbone that a run starts from."""
    link = {"backbone_run": source.label} if source.kind == "run" else {}
    return {"backbone_kind": source.kind, "backbone_label": source.label, **link}


def workers_in_words(placement: Placement) -> str:
    kind = "GPU" if placement.gpu else "CPU worker"
    return f"{placement.workers} {kind}{'s' * (placement.workers > 1)}"


def _describe(placement: Placement, config: Config) -> dict[str, Any]:
    train = config.train
    last_rank = placement.workers - 1
    passes = micro_batches(train.batch_size, train.device_batch_size, placement.workers, last_rank)
    return {
        "workers": placement.workers,
        "device": "gpu" if placement.gpu else "cpu",
        "device_batch": len(passes[-1]),
        "accumulation": len(passes),
    }


def _differences(record: RunRecord, experiment: Experiment) -> str:
    if record.task != experiment.task:
        return f"it is a run of {record.task}"
    before, now = (DEFAULTS | defining(each.settings) for each in (record, experiment))
    keys = [
        f"{key} was {before[key]} and is now {now[key]}"
        for key in DEFAULTS
        if before[key] != now[key]
    ]
    inputs = [
        f'its input "{name}" has changed'
        for name in sorted({*record.inputs, *experiment.inputs})
        if record.inputs.get(name) != experiment.inputs.get(name)
    ]
    return "; ".join(keys + inputs)


class _Starts:
    """A run's workers, started as often as it takes."""

    def __init__(
        self,
        experiment: Experiment,
        run: RunFolder,
        compute: Compute,
        prepare: Callable[[Placement], Work],
        placement: Placement,
    ) -> None:
        self.experiment, self.run, self.compute, self.prepare = experiment, run, compute, prepare
        self._move_to(placement)

    def until_finished(self) -> Outcome:
        run, config = self.run, self.experiment.config
        failures, reached = 0, self._last_checkpoint()
        while True:
            try:
                work = partial(_on_worker, self.work, run, config)
                return self.compute.train(work, self.placement, config)
            except KeyboardInterrupt:
                if step := self._last_checkpoint():
                    log.info("%s stopped. Its last checkpoint is at step %d.", run.name, step)
                raise
            except ResizeError as resize:
                if resize.placement != self.placement:
                    self._move_to(resize.placement)
            except WorkerLostError as error:
                latest = self._last_checkpoint()
                failures, reached = 1 if latest != reached else failures + 1, latest
                if failures > config.cluster.max_restarts:
                    raise PipelineError(
                        f"{run.name} failed {failures} times without a new checkpoint "
                        f"(cluster.max_restarts). Repeat the command to resume. "
                        f"The last cause:\n{error}"
                    ) from error
                cause = str(error).strip().splitlines()[-1].rstrip(".")
                log.warning("A worker failed (%s). Restarting from the last checkpoint.", cause)
            stopping.honour()

    def _move_to(self, placement: Placement) -> None:
        self.placement, self.work = placement, self.prepare(placement)
        self.about = self.work.about | _describe(placement, self.experiment.config)
        open_run(self.experiment, self.run, self.work.steps, self.about)
        log.info("Running %s on %s.", self.run.name, workers_in_words(placement))

    def _last_checkpoint(self) -> int:
        return max(Checkpoints(self.run.checkpoints).steps(), default=0)


def _on_worker(work: Work, run: RunFolder, config: Config, world: World) -> Outcome:
    if not run.config.is_file():  # a node that an autoscaler added after the check
        raise UsageError(f"Node {world.node} cannot see {run.storage}. Use shared --storage.")
    started = time.monotonic()
    if world.device.type == "cpu":
        keep_freed_memory()
    precision = choose_precision(config.train.precision, world.device)
    try:
        with explained_exhaustion():
            outcome = work.on_each_worker(world)
    except torch.OutOfMemoryError as error:
        raise PipelineError(
            f"The GPU ran out of memory with train.device_batch_size="
            f"{config.train.device_batch_size}. Lower it; gradients are then accumulated."
        ) from error
    # A resumed run has spent more than this start has.
    seconds = max(time.monotonic() - started, outcome.details.get("seconds", 0))
    facts = {"seconds": seconds, "precision": precision.name}
    nodes = len(set(world.gather(world.node)))
    return replace(outcome, details=outcome.details | facts | {"nodes": nodes})
