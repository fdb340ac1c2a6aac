"""Waiting for a run's workers to fit, and changing their number as the cluster changes."""

import logging
import time
from dataclasses import dataclass, replace

import ray

from pipeline.cluster.autoscaler import autoscaler_limits
from pipeline.cluster.resources import Capacity, choose_placement, needs
from pipeline.config import Config
from pipeline.errors import PipelineError, UsageError
from pipeline.stages.compute import Placement, ResizeError, workers_wanted

log = logging.getLogger(__name__)

LOOK_SECONDS = 2.0
SECONDS_FOR_BUSY_NODES = 20.0
SECONDS_FOR_NEW_NODES = 180.0
SECONDS_BEFORE_GROWING = 30.0


def present_capacity() -> Capacity:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return Capacity(nodes, autoscaler_limits())


def _free_room(placement: Placement) -> int:
    free = ray._private.state.available_resources_per_node().values()
    return sum(Capacity(list(free), None).room_for(placement))


@dataclass
class Room:
    placement: Placement
    config: Config
    lone: bool
    _spare_since: float | None = None

    @property
    def strategy(self) -> str:
        return "SPREAD" if self.placement.spread else "PACK"

    def wait(self) -> None:
        """Returns once the workers fit. Raises ResizeError if the run should do with fewer."""
        placement = self.placement
        bundles = [{name: float(amount) for name, amount in needs(placement).items()}]
        # Asking is what moves an autoscaler, and a node that has just died cannot say yes.
        request = ray.util.placement_group(bundles * placement.workers, self.strategy)
        began, said = time.monotonic(), False
        try:
            while not request.wait(LOOK_SECONDS):
                if not said:
                    said, free = True, _free_room(placement)
                    log.info("Waiting for room for %d workers; %d fit.", placement.workers, free)
                if fewer := self._fewer(time.monotonic() - began):
                    raise ResizeError(fewer)
        finally:
            ray.util.remove_placement_group(request)

    def more(self) -> Placement | None:
        """A larger placement, once a lone run with a range has had room to spare for a while."""
        allowed, workers = workers_wanted(self.config), self.placement.workers
        if not (self.lone and allowed and workers < allowed[-1]):
            return None
        if not (spare := _free_room(self.placement)):
            self._spare_since = None
            return None
        self._spare_since = self._spare_since or time.monotonic()
        if time.monotonic() - self._spare_since < SECONDS_BEFORE_GROWING:
            return None
        return self._with(min(allowed[-1], workers + spare))

    def _fewer(self, waited: float) -> Placement | None:
        placement, capacity = self.placement, present_capacity()
        try:
            again = choose_placement(self.config, capacity, self.lone)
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
        allowed, free = workers_wanted(self.config), _free_room(placement)
        present = sum(capacity.room_for(placement)) >= placement.workers
        patience = SECONDS_FOR_BUSY_NODES if present else SECONDS_FOR_NEW_NODES
        if allowed and allowed[0] <= free < placement.workers and waited > patience:
            return self._with(free)
        return None

    def _with(self, workers: int) -> Placement:
        per_node = min(workers, max(1, *present_capacity().room_for(self.placement)))
        return replace(self.placement, workers=workers, per_node=per_node)
