"""How many workers a run gets, and whether the cluster can ever give them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pipeline.cluster.autoscaler import LIMITS_VARIABLE
from pipeline.config import Config
from pipeline.errors import UsageError
from pipeline.stages.compute import Placement, workers_wanted

MOST_DEFAULT_CPUS = 8


@dataclass(frozen=True)
class Capacity:
    nodes: Sequence[Mapping[str, float]]
    """The resources of each living node."""
    limits: Mapping[str, float] | None
    """The most that an autoscaler may provide; None if there is none."""

    def total(self, resource: str) -> int:
        return int(sum(node.get(resource, 0) for node in self.nodes))

    def room_for(self, placement: Placement) -> list[int]:
        """How many such workers each present node holds."""
        wanted = needs(placement)
        return [
            int(min(node.get(name, 0) // amount for name, amount in wanted.items()))
            for node in self.nodes
        ]


def needs(placement: Placement) -> dict[str, int]:
    """Of one worker."""
    wanted = {"GPU": int(placement.gpu), "CPU": placement.cpus}
    return {name: amount for name, amount in wanted.items() if amount}


def choose_placement(config: Config, capacity: Capacity, lone: bool = True) -> Placement:
    cluster, batch_size = config.cluster, config.train.batch_size
    allowed = workers_wanted(config)
    wanted = allowed[-1] if allowed else None if lone else cluster.stage_workers
    if capacity.total("GPU") or (capacity.limits or {}).get("GPU"):
        placement = Placement(wanted or capacity.total("GPU"), True, cluster.cpus_per_worker or 0)
    elif wanted:
        placement = Placement(wanted, False, cluster.cpus_per_worker or 1)
    else:  # threads share one model, so they are cheaper than a worker per core
        cpus = [int(node["CPU"]) for node in capacity.nodes if node.get("CPU", 0) >= 1] or [1]
        each = cluster.cpus_per_worker or min(*cpus, MOST_DEFAULT_CPUS)
        placement = Placement(len(cpus), False, each, spread=True)

    room = _room(placement, capacity, cluster.autoscaling)
    workers = max(allowed[0] if allowed else 1, int(min(placement.workers, batch_size, room)))
    if workers > room:
        each_needs = " and ".join(f"{amount} {name}" for name, amount in needs(placement).items())
        raise UsageError(
            f"cluster.workers is {cluster.workers or workers}, and the cluster has room for {room} "
            f"with {each_needs} each. Lower cluster.workers or cluster.cpus_per_worker, or add "
            f"nodes. If an autoscaler adds them, set {LIMITS_VARIABLE} to the most that it may "
            "provide, such as GPU=32,CPU=320."
        )
    per_node = min(workers, max(1, *capacity.room_for(placement)))
    return replace(placement, workers=workers, per_node=per_node, share=workers / room)


def _room(placement: Placement, capacity: Capacity, autoscaling: bool | None) -> float:
    """How many such workers the cluster can ever hold."""
    if autoscaling:
        return math.inf
    present = sum(capacity.room_for(placement))
    if autoscaling is None and (limits := capacity.limits):
        return max(present, min(int(limits.get(k, 0) // n) for k, n in needs(placement).items()))
    return present
