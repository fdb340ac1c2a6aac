"""What every run goes through: its name, its lease, tracking, restarts, and its result."""

import logging
from collections.abc import Callable

from pipeline.runs.folder import Result, RunFolder
from pipeline.runs.lease import lease
from pipeline.runs.watch import watching
from pipeline.stages.compute import Compute, Placement
from pipeline.stages.experiment import Experiment, stored_result
from pipeline.stages.starts import Starts, Work
from pipeline.storage import Location
from pipeline.tracking.tracker import Tracker

log = logging.getLogger(__name__)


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
        starts = Starts(experiment, run, compute, prepare, placement)
        with watching(run, starts.work.steps, experiment.config.train.batch_size):
            tracker = Tracker(run)
            with tracker.ending_on_failure():
                outcome = starts.until_finished()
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
