"""`virtex pretrain --plan`: checks a run, and predicts its time, memory and storage."""

import logging
import shutil
import time
from functools import partial
from typing import Any

from pipeline.config import Config
from pipeline.data.shards.batches import Mixture
from pipeline.errors import UsageError
from pipeline.io.storage import Location
from pipeline.pretrain.command import (
    PretrainPlan,
    check_inputs,
    find_run,
    shard_after_checks,
    shared_inputs,
    with_chosen_values,
)
from pipeline.pretrain.forecast import forecast
from pipeline.runs.identity import finished_result
from pipeline.runs.lease import is_lease_held
from pipeline.runs.run import Result, Run
from pipeline.runtime.compute import Compute, LocalCompute, Placement, ResizeError
from pipeline.runtime.execution import describe_placement, format_workers
from pipeline.runtime.sizing import warn_of_smaller_batch_norm

log = logging.getLogger(__name__)


def estimate_pretraining(
    recipe: str, config: Config, storage: Location, compute: Compute, name: str | None, began: float
) -> Result:
    """Returns what the same command without `--plan` would still take. It stores no run.

    `began` is the `time.monotonic()` at which the command started, as its imports take seconds too.
    """
    plan, run, captions = find_run(recipe, config, storage, compute, name, dry=True)
    if result := finished_result(plan.experiment, run, local=isinstance(compute, LocalCompute)):
        return _finished(run, result)
    if is_lease_held(run.location):
        raise UsageError(
            f'Run "{run.name}" is running now. `virtex status` shows its progress, and its log '
            "shows the time left."
        )
    sharding, sharded = time.monotonic(), not captions.is_sharded()
    if sharded:
        log.info("Sharding the data first, to time the loader. The run will reuse these shards.")
        shard_after_checks(captions, plan.inputs, compute)
    began += time.monotonic() - sharding

    plan = with_chosen_values(plan, run)
    placement = compute.place(plan.experiment.config, plan.experiment.task)
    compute.require_shared(storage, *shared_inputs(plan))
    while True:
        try:
            estimate = _estimate(plan, run, compute, placement, began)
        except ResizeError as resize:  # the cluster has changed meanwhile
            placement = resize.placement
        else:
            _warn_of_full_disk(storage, estimate["peak_storage_bytes"] - estimate["stored_bytes"])
            return estimate | {"sharded": sharded}


def _estimate(
    plan: PretrainPlan, run: Run, compute: Compute, placement: Placement, began: float
) -> Result:
    """Makes the run's last checks, and has its workers time it."""
    inputs = check_inputs(plan, run, compute, placement)
    config, train = inputs.config, inputs.corpus.train
    log.info("Timing a few steps of %s on %s.", run.name, format_workers(placement))
    warn_of_smaller_batch_norm(config, placement)
    encoder = plan.inputs.text_encoder.load() if plan.inputs.text_encoder else None
    outcome = compute.train(partial(forecast, inputs, encoder, run), placement, config)
    details = dict(outcome.details)
    start_up = time.monotonic() - began - details.pop("timing_seconds")
    parts = {"start_up": start_up} | details.pop("seconds_by_part")
    cached = sum(sum(each.cached_sizes()) for each in Mixture.of(train).subsets if each.is_cached)
    return {
        "name": run.name,
        "status": "interrupted" if run.record() else "new",
        "steps": config.train.total_steps(len(train)),
        "step": outcome.step,
        "batch_size": config.train.batch_size,
        "dataset": plan.dataset.name,
        "train_images": len(train),
        "seconds": sum(parts.values()),
        "seconds_by_part": parts,
        **describe_placement(placement, config),
        **details,
        "cache_bytes": min(cached, round(config.data.cache_gb * 1e9)),
    }


def _finished(run: Run, result: dict[str, Any]) -> Result:
    """Returns the plan of a run that has nothing left to do, with the speed that it had."""
    speeds = [row["images_per_second"] for row in run.rows()]
    size = sum(run.location.files().values())
    return {
        "name": run.name,
        "status": "finished",
        "steps": result["step"],
        "step": result["step"],
        "steps_left": 0,
        "seconds": 0.0,
        "images_per_second": len(speeds) / sum(1 / each for each in speeds) if speeds else None,
        "stored_bytes": size,
        "storage_bytes": size,
        "peak_storage_bytes": size,
    }


def _warn_of_full_disk(storage: Location, needed: int) -> None:
    """Warns if a local storage has less room than the run still needs."""
    if storage.is_local and (free := shutil.disk_usage(storage.path).free) < needed:
        log.warning(
            "The run needs %.3g GB more in %s, and only %.3g GB are free. Free some space, or "
            "lower train.keep_checkpoints.",
            *(needed / 1e9, storage, free / 1e9),
        )
