"""One start of a run's workers, through Ray Train."""

import logging
import os
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
from ray.train.torch import TorchConfig, TorchTrainer

from pipeline.cluster.connection import EMBEDDED
from pipeline.cluster.resources import needs
from pipeline.config import Config
from pipeline.errors import PipelineError
from pipeline.progress import log_to_stderr
from pipeline.stages.compute import Placement, WorkerLostError
from pipeline.train.task import Outcome
from pipeline.train.world import World

log = logging.getLogger(__name__)


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        unwanted = {"DatasetsCallback"}  # it starts a process for Ray Data, which we do not use
        if EMBEDDED in os.environ:  # the cleaner would warn each second that there is no dashboard
            unwanted.add("PlacementGroupCleanerCallback")
        return [c for c in super()._create_default_callbacks() if type(c).__name__ not in unwanted]


def run_workers(work: Callable[[World], Outcome], placement: Placement, config: Config) -> Outcome:
    free = ray.available_resources()
    for name, amount in needs(placement).items():
        if (wanted := amount * placement.workers) > free.get(name, 0):
            log.info("Waiting for %d %s; %d are free now.", wanted, name, free.get(name, 0))

    def on_worker() -> Outcome:
        log_to_stderr()
        logging.root.setLevel(logging.WARNING)  # Ray Train would show every library's INFO lines
        if placement.cpus and not placement.gpu:
            torch.set_num_threads(placement.cpus)
        local_size = ray.train.get_context().get_local_world_size()
        node = ray.get_runtime_context().get_node_id()[:12]
        return work(World.joined(ray.train.torch.get_device(), local_size, node))

    with tempfile.TemporaryDirectory() as unused:  # our checkpoints are the only ones
        trainer = _Trainer(
            on_worker,
            torch_config=TorchConfig(timeout_s=config.cluster.timeout_seconds),
            scaling_config=ray.train.ScalingConfig(
                num_workers=placement.workers,
                use_gpu=placement.gpu,
                resources_per_worker={"CPU": 0} | needs(placement),
                placement_strategy="SPREAD" if placement.spread else "PACK",
            ),
            run_config=ray.train.RunConfig(
                storage_path=unused,
                failure_config=ray.train.FailureConfig(max_failures=0),
                logging_config=ray.train.LoggingConfig(log_level="CRITICAL"),
            ),
        )
        try:
            outcome: Outcome = _off_the_main_thread(trainer.fit).return_value
        except ray.train.TrainingFailedError as error:
            raise _cause_of(error) from None
    return outcome


def _off_the_main_thread(function: Callable[[], Any]) -> Any:
    """On the main thread, Ray Train would turn Ctrl-C into exit status 0."""
    future: Future[Any] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future.result()


def _cause_of(error: Exception) -> Exception:
    """One worker's clear message explains the broken connections of the others."""
    for failure in getattr(error, "worker_failures", {}).values():
        if isinstance(failure, PipelineError):
            return failure
    return WorkerLostError(str(error))
