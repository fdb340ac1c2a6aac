"""Chooses the number of a run's workers, from its config and the resources that there are."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pipeline.config import Config
from pipeline.data.order import micro_batches
from pipeline.errors import UsageError
from pipeline.recipes.keys import DEVICE_BATCH, PRETRAIN
from pipeline.runtime.compute import Placement, allowed_worker_counts
from pipeline.task_table import TRANSFER_TASKS

log = logging.getLogger(__name__)

LIMITS_VARIABLE = "VIRTEX_AUTOSCALER_LIMITS"
MAX_DEFAULT_CPUS = 8
SMALL_MICRO_BATCH = 32
"""Up to this size a pass takes about as long as launching its kernels, so less is no faster."""


def parse_limits(text: str) -> dict[str, int]:
    """Returns the limits in a text such as "GPU=32,CPU=320"."""
    parts = [part for part in re.split(r"[,;]|(?<=\d)\s", text.upper()) if part.strip()]
    matches = [re.fullmatch(r"\s*([CG]PU)S?\s*[=:]\s*(\d{1,9})\s*", part) for part in parts]
    limits = {match[1]: int(match[2]) for match in matches if match}
    if not limits or len(limits) != len(parts):
        raise UsageError(
            f'{LIMITS_VARIABLE} is "{text}". Give the totals of the cluster at its largest, each '
            "once, such as GPU=32,CPU=320."
        )
    return limits


@dataclass(frozen=True)
class Capacity:
    """The resources that a cluster has now, and those that it can grow to."""

    nodes: Sequence[Mapping[str, float]]
    """The resources of each living node."""
    limits: Mapping[str, float] | None
    """The most that an autoscaler may provide; None if there is none."""

    def total(self, resource: str) -> int:
        """Returns the amount of a resource on all present nodes."""
        return int(sum(node.get(resource, 0) for node in self.nodes))

    def most(self, resource: str) -> int:
        """Returns the amount of a resource on the cluster at its largest."""
        return max(self.total(resource), int((self.limits or {}).get(resource, 0)))

    def workers_per_node(self, placement: Placement) -> list[int]:
        """Returns how many workers of this placement each present node can hold."""
        wanted = worker_resources(placement)
        return [
            int(min(node.get(name, 0) // amount for name, amount in wanted.items()))
            for node in self.nodes
        ]


def worker_resources(placement: Placement) -> dict[str, int]:
    """Returns the Ray resources that one worker reserves."""
    wanted = {"GPU": int(placement.gpu), "CPU": placement.cpus}
    return {name: amount for name, amount in wanted.items() if amount}


def choose_placement(
    config: Config, capacity: Capacity, lone: bool = True, task: str | None = None
) -> Placement:
    """Returns the placement for a run. Raises UsageError if its workers can never fit.

    `lone` is true if the run has the cluster to itself.
    """
    cluster, batch_size = config.cluster, config.train.batch_size
    allowed = allowed_worker_counts(config)
    wanted = allowed[-1] if allowed else None if lone else cluster.stage_workers
    if gpus := capacity.most("GPU"):
        placement = Placement(wanted or gpus, True, cluster.cpus_per_worker or 0)
    elif wanted:
        placement = Placement(wanted, False, cluster.cpus_per_worker or 1)
    else:  # threads share one model, so they are cheaper than a worker per core
        cpus = [int(node["CPU"]) for node in capacity.nodes if node.get("CPU", 0) >= 1] or [1]
        each = cluster.cpus_per_worker or min(*cpus, MAX_DEFAULT_CPUS)
        placement = Placement(len(cpus), False, each, spread=True)

    room = _max_workers(placement, capacity, cluster.autoscaling)
    workers = max(allowed[0] if allowed else 1, int(min(placement.workers, batch_size, room)))
    if workers > room:
        each_needs = " and ".join(
            f"{amount} {name}" for name, amount in worker_resources(placement).items()
        )
        raise UsageError(
            f"cluster.workers is {cluster.workers or workers}, and the cluster has room for {room} "
            f"with {each_needs} each. Lower cluster.workers or cluster.cpus_per_worker, or add "
            f"nodes. If an autoscaler adds them, set {LIMITS_VARIABLE} to the most that it may "
            "provide, such as GPU=32,CPU=320."
        )
    if placement.gpu and not allowed:
        workers = useful_gpus(config, task, workers)
    per_node = min(workers, max(1, *capacity.workers_per_node(placement)))
    return replace(placement, workers=workers, per_node=per_node, share=workers / room, task=task)


def _max_workers(placement: Placement, capacity: Capacity, autoscaling: bool | None) -> float:
    """Returns how many workers of this placement the cluster can hold at its largest."""
    if autoscaling:
        return math.inf
    present = sum(capacity.workers_per_node(placement))
    if autoscaling is None and (limits := capacity.limits):
        return max(
            present, min(int(limits.get(k, 0) // n) for k, n in worker_resources(placement).items())
        )
    return present


def useful_gpus(config: Config, task: str | None, available: int) -> int:
    """Returns how many of the available GPUs a run of this task should take.

    Work that takes no training steps, such as extracting features, can use them all.
    """
    entry, train = TRANSFER_TASKS.get(task or ""), config.train
    neutral = entry.neutral_keys if entry else ()
    if available <= 1 or not (task == PRETRAIN or entry) or "train.batch_size" in neutral:
        return available
    pieces = math.ceil(train.batch_size / train.device_batch_size)
    if DEVICE_BATCH in (*config.auto, *neutral):  # then it is only a bound on memory
        pieces = max(pieces, train.batch_size // SMALL_MICRO_BATCH)
    if train.batch_size / pieces > SMALL_MICRO_BATCH:
        return min(pieces, available)
    passes = math.ceil(pieces / available)
    return math.ceil(pieces / passes)  # the fewest GPUs that need no further pass


def warn_of_smaller_batch_norm(config: Config, placement: Placement) -> None:
    """Warns if `cluster.workers` gives BatchNorm fewer images than the default number would."""
    entry, train = TRANSFER_TASKS.get(placement.task or ""), config.train
    # A frozen backbone keeps its statistics, and a detector pools them over all workers.
    if not placement.gpu or (entry and (entry.neutral_keys or "detection." in entry.keys)):
        return
    useful = useful_gpus(config, placement.task, placement.workers)
    got, could = (
        len(micro_batches(train.batch_size, train.device_batch_size, workers, 0)[0])
        for workers in (placement.workers, useful)
    )
    if got < could:
        log.warning(
            "On %d GPUs, the micro-batch, which is also BatchNorm's batch, has %d images instead "
            "of %d. That changes the result, and below %d images it is rarely faster. Set "
            "cluster.workers=%d, or raise train.batch_size.",
            *(placement.workers, got, could, SMALL_MICRO_BATCH, useful),
        )
