"""`Compute` on Ray. It connects at its first use, so a finished command never waits for Ray."""

from __future__ import annotations

import logging
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.cluster.autoscaler import LIMITS_VARIABLE
from pipeline.cluster.board import pass_stops_on, standing_in
from pipeline.cluster.connection import EMBEDDED, connect
from pipeline.cluster.resources import Capacity, choose_placement
from pipeline.cluster.room import Room, present_capacity
from pipeline.config import Config
from pipeline.errors import PipelineError, UsageError, explained_exhaustion
from pipeline.stages.compute import Compute, Done, Item, Placement
from pipeline.storage import Location, explained_access

if TYPE_CHECKING:
    from pipeline.train.task import Outcome
    from pipeline.train.world import World

log = logging.getLogger(__name__)

TASKS_IN_FLIGHT = 256


@dataclass(frozen=True)
class RayCompute:
    lone: bool = True
    """Whether a run has the cluster to itself, rather than being a trial or a stage."""

    def capacity(self) -> Capacity:
        connect()
        return present_capacity()

    def place(self, config: Config) -> Placement:
        capacity = self.capacity()
        if config.cluster.autoscaling and not (capacity.limits or capacity.total("GPU")):
            log.warning(
                "No node has a GPU now, so the workers will train on CPUs. If the autoscaler adds "
                "GPUs, stop the run and set %s, such as GPU=32,CPU=320.",
                LIMITS_VARIABLE,
            )
        return choose_placement(config, capacity, self.lone)

    def require_shared(self, storage: Location, *inputs: Location) -> None:
        connect()
        if EMBEDDED in os.environ:
            return
        working = [n for n in ray.nodes() if n["Alive"] and {"CPU", "GPU"} & set(n["Resources"])]
        token = storage / f".node-check-{uuid.uuid4().hex}"
        token.write_bytes(b"")
        try:
            checks = [
                on_node(node["NodeID"], _require_visible).remote(
                    node["NodeManagerHostname"], token, inputs
                )
                for node in working
            ]
            for check in checks:
                unwrapped(check)
        finally:
            token.delete()

    def map(self, function: Callable[[Item], Done], items: Iterable[Item]) -> Iterator[Done]:
        connect()
        task = ray.remote(num_cpus=1, scheduling_strategy="DEFAULT")(_guarded)
        unsent, running = iter(items), list[Any]()
        while running := running + [
            task.remote(function, item) for item in islice(unsent, TASKS_IN_FLIGHT - len(running))
        ]:
            (done,), running = ray.wait(running)
            yield unwrapped(done)

    def train(
        self, work: Callable[[World], Outcome], placement: Placement, config: Config
    ) -> Outcome:
        from pipeline.cluster.training import run_workers  # sharding need not import torch

        return run_workers(work, Room(placement, config, self.lone))

    def submit(self, stage: Callable[[Compute], Done]) -> Future[Done]:
        connect()
        pass_stops_on()
        environment = driver_environment()

        def stage_driver() -> Done:
            with standing_in(environment):
                return stage(self)

        task = on_node(ray.get_runtime_context().get_node_id(), stage_driver)
        future: Future[Done] = task.options(max_retries=0).remote().future()
        return future


def driver_environment() -> dict[str, str]:
    """For processes that stand in for the driver. Not a runtime_env, which the dashboard shows."""
    ours = ("MLFLOW_", "AWS_", "VIRTEX_", "HF_")
    return {name: value for name, value in os.environ.items() if name.startswith(ours)}


def on_node(node_id: str, function: Callable[..., Any]) -> Any:
    """A task that takes no resources."""
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=strategy)(function)


def unwrapped(reference: Any) -> Any:
    """A task's result. Our own errors come out as they were raised."""
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, PipelineError):
            raise error.cause from None
        raise


def _guarded(function: Callable[[Item], Done], item: Item) -> Done:
    with explained_exhaustion():
        return function(item)


def _require_visible(node: str, token: Location, inputs: Sequence[Location]) -> None:
    for place, shown in ((token, token.parent), *((each, each) for each in inputs)):
        with explained_access(shown, f"let node {node} read"):
            if not (place.is_file() or place.is_folder()):
                raise UsageError(
                    f"Node {node} cannot see {shown}. On several nodes, storage and data must be "
                    "on object storage (s3://...) or on a file system that all of them mount."
                )
