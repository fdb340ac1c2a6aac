"""A run's workers, started again after each failure or change in their number."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from pipeline.config import Config
from pipeline.data.order import micro_batches
from pipeline.errors import PipelineError, UsageError, counted, explained_exhaustion
from pipeline.runs import stopping
from pipeline.runs.folder import RunFolder
from pipeline.stages.compute import Compute, Placement, ResizeError, WorkerLostError
from pipeline.stages.experiment import Experiment, open_run
from pipeline.train.checkpoints import Checkpoints
from pipeline.train.heap import keep_freed_memory
from pipeline.train.precision import choose_precision
from pipeline.train.task import Outcome
from pipeline.train.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Work:
    steps: int
    about: dict[str, Any]
    on_each_worker: Callable[[World], Outcome]


def workers_in_words(placement: Placement) -> str:
    return counted(placement.workers, "GPU" if placement.gpu else "CPU worker")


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


class Starts:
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
