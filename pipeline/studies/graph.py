"""Runs a study's stages in the order of their dependencies, in parallel where there is room."""

import logging
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial

from pipeline.config import Config
from pipeline.errors import PipelineError, disk_full_errors, without_secrets
from pipeline.runs.identity import Experiment, finished_result
from pipeline.runs.run import Result, Run
from pipeline.runtime.compute import Compute
from pipeline.stopping import signals

log = logging.getLogger(__name__)

PENDING, RUNNING, DONE, CACHED = "pending", "running", "done", "cached"
FAILED, SKIPPED = "failed", "skipped"


@dataclass(frozen=True)
class Stage:
    """One step of a study, such as sharding or a run, and the stages that it depends on."""

    name: str
    label: str
    needs: tuple[str, ...]
    stored: Callable[[], Result | None]
    """Returns the stage's result, or None if it has not finished."""
    run: Callable[[Compute], object]
    config: Config | None = None
    """Set if the stage needs workers."""
    task: str | None = None
    """The task of the stage's run, which the number of workers depends on."""


@dataclass(frozen=True)
class StageState:
    """A stage's status and, if it failed, its error message."""

    status: str
    error: str | None = None


def stage_of_run(
    experiment: Experiment,
    run: Run,
    label: str,
    needs: Sequence[str],
    start: Callable[[Run, Compute], object],
) -> Stage:
    """Returns the stage that executes one run."""
    stored = partial(finished_result, experiment, run)
    config, task = experiment.config, experiment.task
    return Stage(run.name, label, tuple(needs), stored, partial(start, run), config, task)


def run_stage(stage: Stage, compute: Compute) -> str | None:
    """Runs a stage. If it fails, logs the error message and returns it."""
    try:
        with disk_full_errors():
            stage.run(compute)
    except PipelineError as error:
        return _log_failure(stage, str(error))
    except Exception:
        return _log_failure(stage, traceback.format_exc())
    return None


def _log_failure(stage: Stage, message: str) -> str:
    """Logs why a stage has failed, and returns that message without secrets."""
    log.error("%s failed: %s", stage.name, without_secrets(message))
    return without_secrets(message)


def initial_states(stages: Sequence[Stage]) -> dict[str, StageState]:
    """Marks each stage as cached if it has finished before, and otherwise as pending."""
    return {stage.name: StageState(CACHED if stage.stored() else PENDING) for stage in stages}


def run_stages(
    stages: Sequence[Stage],
    shares: Mapping[str, float],
    compute: Compute,
    on_change: Callable[[dict[str, StageState]], None],
) -> dict[str, StageState]:
    """Runs the pending stages, and returns every stage's final state.

    A stage starts after its dependencies, and earlier stages go first. `shares` is how much of the
    cluster each pending stage takes. A waiting stage holds nothing, so none can deadlock.
    """
    states = initial_states(stages)
    running: dict[Future[str | None], Stage] = {}
    while True:
        for stage in (stage for stage in stages if states[stage.name].status == PENDING):
            needs = {states[name].status for name in stage.needs}
            taken = sum(shares[each.name] for each in running.values())
            if needs & {FAILED, SKIPPED}:
                states[stage.name] = StageState(SKIPPED)
            elif needs <= {DONE, CACHED} and (not taken or taken + shares[stage.name] < 1.0001):
                log.info("Starting %s (%s).", stage.name, stage.label)
                states[stage.name] = StageState(RUNNING)
                on_change(states)
                running[compute.submit(partial(run_stage, stage))] = stage
        on_change(states)
        if not running:
            return states
        ended = wait(running, return_when=FIRST_COMPLETED).done
        signals.raise_if_stop_requested()  # a stage that was stopped has not failed
        for future in ended:
            stage = running.pop(future)
            lost = future.exception()
            error = (
                _log_failure(stage, f"Its process was lost: {lost}") if lost else future.result()
            )
            states[stage.name] = StageState(FAILED if error else DONE, error)
