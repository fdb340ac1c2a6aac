"""Waits for a run's workers on Ray, and changes their number as nodes come and go."""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import ray

from pipeline.config import Config
from pipeline.errors import PipelineError, UsageError
from pipeline.runtime.compute import Placement, ResizeError, allowed_worker_counts
from pipeline.runtime.sizing import (
    LIMITS_VARIABLE,
    Capacity,
    choose_placement,
    parse_limits,
    worker_resources,
)

log = logging.getLogger(__name__)

CHECK_SECONDS = 2.0
SECONDS_FOR_BUSY_NODES = 20.0
SECONDS_FOR_NEW_NODES = 180.0
SECONDS_BEFORE_GROWING = 30.0


def present_capacity() -> Capacity:
    """Returns the cluster's resources, and the autoscaler's limits that the user has stated."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    stated = os.environ.get(LIMITS_VARIABLE, "").strip()
    return Capacity(nodes, parse_limits(stated) if stated else None)


def _unreserved_resources() -> dict[str, Counter[str]]:
    """Returns what placement groups have left of each node, by the node's id."""
    free = {node["NodeID"]: Counter(node["Resources"]) for node in ray.nodes() if node["Alive"]}
    for group in ray.util.placement_group_table().values():
        for bundle, node in group["bundles_to_node_id"].items():
            if group["state"] != "REMOVED" and node in free:
                free[node] -= Counter(group["bundles"][bundle])
    return free


def _workers_that_fit(placement: Placement, most: int, own_nodes: Sequence[str] = ()) -> int:
    """Returns how many workers, up to `most`, could start now. Any that fit one node must share it.

    `own_nodes` has the node of each worker that would give its resources back first.
    """
    free = _unreserved_resources()
    spare = Capacity(list(free.values()), None).workers_per_node(placement)
    room = [count + own_nodes.count(node) for node, count in zip(free, spare, strict=True)]
    # Ray tells only the total that plain tasks and actors hold. Assume it is on the freest nodes.
    (in_total,) = Capacity([ray.available_resources()], None).workers_per_node(placement)
    for _ in range(sum(spare) - in_total):
        room[room.index(max(room))] -= 1
    workers = min(most, sum(room))
    if workers > max(present_capacity().workers_per_node(placement), default=0):
        return workers
    return min(workers, max(room, default=0))


@dataclass
class ElasticPlacement:
    """A run's placement, with the rules for waiting, growing and shrinking."""

    placement: Placement
    config: Config
    lone: bool
    _spare_since: float | None = None
    _checked_at: float = field(default_factory=time.monotonic)

    @property
    def strategy(self) -> str:
        """Ray's placement group strategy. "PACK" would split a run on a busy cluster."""
        if self.placement.spread:
            return "SPREAD"
        return "STRICT_PACK" if self.placement.per_node == self.placement.workers else "PACK"

    def wait_for_resources(self) -> None:
        """Returns once the workers fit. Raises ResizeError if the run needs another placement."""
        placement = self.placement
        bundles = [{name: float(amount) for name, amount in worker_resources(placement).items()}]
        # Only a real request makes an autoscaler add nodes, and a dead node cannot grant one.
        request = ray.util.placement_group(bundles * placement.workers, self.strategy)
        began, logged = time.monotonic(), False
        try:
            while not request.wait(CHECK_SECONDS):
                if not logged:
                    logged, free = True, _workers_that_fit(placement, placement.workers)
                    log.info(
                        "Waiting for room for %d workers. There is room for %d now.",
                        placement.workers,
                        free,
                    )
                if fewer := self._smaller_placement(time.monotonic() - began):
                    raise ResizeError(fewer)
        finally:
            ray.util.remove_placement_group(request)

    def fits_now(self) -> bool:
        """True if the cluster has room for the workers at this moment."""
        return _workers_that_fit(self.placement, self.placement.workers) == self.placement.workers

    def larger_placement(self, own_nodes: Callable[[], Sequence[str]]) -> Placement | None:
        """Returns a larger placement once resources have been free for a while, or else None.

        Only a run that has the cluster to itself and a range in `cluster.workers` grows.
        `own_nodes` returns the node of each of its workers.
        """
        allowed, workers = allowed_worker_counts(self.config), self.placement.workers
        if not (self.lone and allowed and workers < allowed[-1]):
            return None
        if time.monotonic() - self._checked_at < CHECK_SECONDS:
            return None
        self._checked_at = time.monotonic()
        if (fitting := _workers_that_fit(self.placement, allowed[-1], own_nodes())) <= workers:
            self._spare_since = None
            return None
        self._spare_since = self._spare_since or time.monotonic()
        if time.monotonic() - self._spare_since < SECONDS_BEFORE_GROWING:
            return None
        return self._with_workers(fitting)

    def _smaller_placement(self, waited: float) -> Placement | None:
        """Returns another placement to use after waiting this long, or None to keep waiting.

        Raises PipelineError if lost nodes have left no room for `cluster.timeout_seconds`.
        """
        placement, capacity = self.placement, present_capacity()
        try:
            again = choose_placement(self.config, capacity, self.lone, placement.task)
        except UsageError:
            again = None
        if not again or again.gpu != placement.gpu:
            if waited > self.config.cluster.timeout_seconds:
                raise PipelineError(
                    f"The cluster has lost nodes, and has had no room for the run's workers for "
                    f"{waited:.0f} s (cluster.timeout_seconds). Add nodes or lower "
                    "cluster.workers, and repeat the command to resume."
                )
            return None
        if again.workers < placement.workers:
            return again
        same = self._with_workers(placement.workers)
        if replace(self, placement=same).strategy != self.strategy:
            return same  # a node that can hold all workers has come or gone
        allowed = allowed_worker_counts(self.config)
        free = _workers_that_fit(placement, placement.workers)
        present = sum(capacity.workers_per_node(placement)) >= placement.workers
        patience = SECONDS_FOR_BUSY_NODES if present else SECONDS_FOR_NEW_NODES
        if allowed and allowed[0] <= free < placement.workers and waited > patience:
            return self._with_workers(free)
        return None

    def _with_workers(self, workers: int) -> Placement:
        """Returns the placement with another number of workers."""
        per_node = min(workers, max(1, *present_capacity().workers_per_node(self.placement)))
        return replace(self.placement, workers=workers, per_node=per_node)
