"""Runs a sweep's trials side by side with Ray Tune. Storage, not Tune, records what is done."""

import io
import logging
import math
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import redirect_stdout
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.util.placement_group import PlacementGroup

from pipeline.cluster.compute import RayCompute
from pipeline.cluster.tasks import stage_context
from pipeline.config import Config
from pipeline.errors import PipelineError
from pipeline.recipes.sweeps import Asha
from pipeline.runs.run import Run, metrics_poll_seconds
from pipeline.runtime.compute import Compute
from pipeline.runtime.process import release_after_job
from pipeline.stopping import signals

log = logging.getLogger(__name__)

MAX_CONCURRENT_TRIALS = 64
_MAX_PROBES = 10**6


class Trial(Protocol):
    """What Ray Tune needs to know of a sweep's trial."""

    @property
    def run(self) -> Run:
        """The trial's training run."""

    @property
    def probe_metric(self) -> str | None:
        """The metric of the probe that runs during training."""

    def configs(self) -> list[tuple[Config, str | None]]:
        """Returns the config and the task of each of the trial's runs."""

    def is_finished(self) -> bool:
        """True if all of the trial's runs have finished."""

    def attempt(self, compute: Compute) -> str | None:
        """Runs what is left of the trial. Returns the error message if it fails."""


class _GracefulAsha(ASHAScheduler):
    """An ASHA scheduler that asks a losing trial to end itself instead of killing it.

    The trial then still leaves a backbone and a result.
    """

    def __init__(self, trials: Sequence[Trial], asha: Asha) -> None:
        super().__init__(
            time_attr="probes",
            metric="score",
            mode="max",
            max_t=_MAX_PROBES,
            grace_period=asha.grace,
            reduction_factor=asha.reduction_factor,
        )
        self.runs = [trial.run for trial in trials]

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> Any:
        """Writes a losing trial's stop file, and tells Tune to let the trial go on."""
        run = self.runs[trial.config["trial"]]
        decision = super().on_trial_result(tune_controller, trial, result)
        if decision == self.STOP and not (run.result() or run.stop_request.is_file()):
            log.info("ASHA stops %s at its next probe.", run.name)
            run.stop_request.write_bytes(b"")
        return self.CONTINUE


def run_trials_with_tune(trials: Sequence[Trial], asha: Asha | None) -> dict[str, str | None]:
    """Runs as many trials at once as fit. Returns each trial's error or None, by its name."""
    compute = RayCompute(lone=False)
    share = max(compute.place(*each).share for trial in trials for each in trial.configs())
    at_once = max(
        1, min(MAX_CONCURRENT_TRIALS, math.floor(1.0001 / max(share, 1 / MAX_CONCURRENT_TRIALS)))
    )
    context = stage_context()
    stored = ray.put(trials)  # once, because their probes' data is shared

    def drive(config: dict[str, int], references: list[Any]) -> None:
        try:
            with context.activate():
                _run_trial(
                    ray.get(references[0])[config["trial"]], compute, report_probes=bool(asha)
                )
        except PipelineError as error:
            tune.report({"error": str(error)})

    # A trial's driver takes no CPU, or the drivers could leave none for their workers.
    bundle = {_node_resource(): 0.001}
    beside_this_driver = tune.PlacementGroupFactory([bundle])
    release_after_job(_end_trial_drivers, bundle, set(ray.util.placement_group_table()))
    os.environ.update(
        TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1",
        TUNE_DISABLE_SIGINT_HANDLER="1",
        TUNE_DISABLE_STRICT_METRIC_CHECKING="1",
    )
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    log.info("Running %d trials, up to %d at once.", len(trials), at_once)
    # Tune's banner would send the user to that folder.
    with tempfile.TemporaryDirectory() as unused, redirect_stdout(io.StringIO()):
        results = tune.Tuner(
            tune.with_resources(
                tune.with_parameters(drive, references=[stored]), beside_this_driver
            ),
            param_space={"trial": tune.grid_search(list(range(len(trials))))},
            tune_config=tune.TuneConfig(
                max_concurrent_trials=at_once,
                reuse_actors=True,
                scheduler=_GracefulAsha(trials, asha) if asha else None,
            ),
            run_config=tune.RunConfig(name="sweep", storage_path=unused, verbose=0),
        ).fit()
        signals.raise_if_stop_requested()
        ended = {each.config["trial"]: each.metrics.get("error") for each in results if each.config}
    lost = "The trial's driver process died. Repeat the command to resume."
    return {
        trial.run.name: None if trial.is_finished() else ended.get(number) or lost
        for number, trial in enumerate(trials)
    }


def _run_trial(trial: Trial, compute: RayCompute, *, report_probes: bool) -> None:
    """Runs one trial, and reports its probe scores and its error to Tune."""
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(trial.attempt, compute)
        reported, rows, ended = 0, 0, not (report_probes and trial.probe_metric)
        while not ended:
            ended = bool(wait([running], metrics_poll_seconds(rows) / 2).done)
            logged = trial.run.rows()
            scores = [row[trial.probe_metric] for row in logged if trial.probe_metric in row]
            for probes, score in enumerate(scores[reported:], reported + 1):
                tune.report({"probes": probes, "score": score})
            reported, rows = max(reported, len(scores)), len(logged)
        tune.report({"error": running.result()})


def _end_trial_drivers(bundle: dict[str, float], earlier_groups: set[str]) -> None:
    """Ends the trial drivers that an interrupted Tune leaves, by removing their reservations."""
    here = ray.get_runtime_context().get_job_id()
    for key, group in ray.util.placement_group_table().items():
        ours = key.endswith(here) and key not in earlier_groups  # an id ends with its job's id
        if ours and group["state"] != "REMOVED" and list(group["bundles"].values()) == [bundle]:
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(key)))


def _node_resource() -> str:
    """Returns the name of the Ray resource that only the driver's node has."""
    here = ray.get_runtime_context().get_node_id()
    (node,) = (node for node in ray.nodes() if node["NodeID"] == here)
    return str(max(name for name in node["Resources"] if name.startswith("node:")))
