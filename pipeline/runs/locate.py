"""Finds the run that a command starts, resumes or returns.

That is the run of its `--name`, or else the one that is named after its identity. An unfinished run
may also resume with a lower `train.device_batch_size`, after it ran out of memory. It keeps the
identity of its first start, so its name and the stages that depend on it stay the same.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Protocol, TypeVar

from pipeline.errors import PipelineError
from pipeline.io.storage import Location
from pipeline.recipes.keys import AUTO, DEVICE_BATCH, SWEEP, as_given
from pipeline.runs.identity import CHANGES, Experiment, FirstDeviceBatch
from pipeline.runs.lease import is_lease_held
from pipeline.runs.run import Run, RunRecord

log = logging.getLogger(__name__)

_HASH_LENGTH = 8
"""Of the identity at the end of a default name."""


class _Plan(Protocol):
    """A dataclass that holds an experiment."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def experiment(self) -> Experiment:
        """The experiment to run."""


Plan = TypeVar("Plan", bound=_Plan)


def locate_plan(plan: Plan, storage: Location, named: Run | None = None) -> tuple[Plan, Run]:
    """Returns the plan with the identity that its run has, and that run."""
    experiment, run = locate_run(plan.experiment, storage, named)
    return replace(plan, experiment=experiment), run


def locate_run(
    experiment: Experiment, storage: Location, named: Run | None = None
) -> tuple[Experiment, Run]:
    """Returns the experiment with the identity that its run has, and that run."""

    def identify(first: FirstDeviceBatch) -> tuple[Experiment, Run]:
        own = replace(experiment, first_device_batch=first or experiment.first_device_batch)
        return own, named or Run(storage, own.default_name)

    return identify(find_first_device_batch(identify, is_named=bool(named)))


def find_first_device_batch(
    identify: Callable[[FirstDeviceBatch], tuple[Experiment, Run]], *, is_named: bool
) -> FirstDeviceBatch:
    """Returns the first device batch size of the run that a request lowers it for, or None.

    `identify` returns the request's experiment and run, had it started with the given size.
    """
    experiment, asked = identify(None)
    size = as_given(experiment.settings).get(DEVICE_BATCH, AUTO)
    if size == AUTO or ((own := asked.record()) and own.identity == experiment.identity):
        return None

    found = []
    for run, record in _records([asked] if is_named else _runs_named_like(asked)):
        first: FirstDeviceBatch = as_given(record.settings).get(DEVICE_BATCH)
        has_used = any(change["to"] == size for change in record.about.get(CHANGES, ()))
        if (
            first
            and (has_used or (_is_lower(size, record) and not run.result()))
            and identify(first)[0].identity == record.identity
            # Beside a run that is training, another size is another experiment.
            and (has_used or is_named or not is_lease_held(run.location))
        ):
            found.append((has_used, record.started, run.name, first))
    if not found:
        return None
    has_used, _, name, first = max(found)
    if not has_used:
        log.warning(
            'The unfinished run "%s" differs only in %s=%s, so it resumes with %s. For a separate '
            "run, use another --name.",
            *(name, DEVICE_BATCH, first, size),
        )
    return first


def log_device_batch_changes(run: Run) -> None:
    """Logs each change of the run's device batch size."""
    for change in record.about.get(CHANGES, ()) if (record := run.record()) else ():
        log.info(
            "%s changed %s from %s to %s at step %d.",
            *(run.name, DEVICE_BATCH, change["from"], change["to"], change["step"]),
        )


def _is_lower(size: int, record: RunRecord) -> bool:
    """True if the size is at most that of the run's first start."""
    changes = record.about.get(CHANGES)
    settings = as_given(record.settings) if record.task == SWEEP else record.settings
    first = changes[0]["from"] if changes else settings[DEVICE_BATCH]
    return bool(first == AUTO or size <= first)  # in a sweep, `auto` is no single number


def _runs_named_like(run: Run) -> list[Run]:
    """Returns the runs whose default name differs from this one only in the hash."""
    start = run.name[:-_HASH_LENGTH]
    return [other for other in Run.folders(run.storage) if other.name[:-_HASH_LENGTH] == start]


def _records(runs: list[Run]) -> Iterator[tuple[Run, RunRecord]]:
    """Yields each run with its record. A damaged run must not keep another from starting."""
    for run in runs:
        with suppress(PipelineError):
            if record := run.record():
                yield run, record
