"""Where a stage's work runs: in this process, or on whatever else implements `Compute`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

from pipeline.config import Config
from pipeline.errors import UsageError
from pipeline.storage import Location

if TYPE_CHECKING:
    from pipeline.train.task import Outcome
    from pipeline.train.world import World

Item = TypeVar("Item")
Done = TypeVar("Done")


class WorkerLostError(Exception):
    """A failure that a restart from the last checkpoint may cure."""


@dataclass(frozen=True)
class Placement:
    workers: int
    gpu: bool
    cpus: int = 0
    """Reserved for each worker."""
    spread: bool = False
    per_node: int = 1
    """The most workers that one node may get."""
    share: float = 1.0
    """How much of the cluster they take."""


class ResizeError(Exception):
    """The run should start again with other workers. It is no failure."""

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement)
        self.placement = placement


def hung(seconds: int) -> WorkerLostError:
    return WorkerLostError(f"It hung: no progress for {seconds} s, see cluster.timeout_seconds.")


def workers_wanted(config: Config) -> range | None:
    """The numbers of workers that `cluster.workers` and the batch allow; None if it is unset."""
    given, batch_size = config.cluster.workers, config.train.batch_size
    if given is None:
        return None
    ends = [int(end) for end in str(given).split("-")]
    if ends[0] > ends[-1]:
        raise UsageError(
            f"cluster.workers is {given}. Give the smaller number first: {ends[-1]}-{ends[0]}."
        )
    if ends[0] > batch_size:
        raise UsageError(
            f"cluster.workers is {given}, more than the {batch_size} images of "
            "train.batch_size. Lower the one or raise the other."
        )
    return range(ends[0], min(ends[-1], batch_size) + 1)


class Compute(Protocol):
    def require_shared(self, storage: Location, *inputs: Location) -> None:
        """Refuses places that some node cannot reach."""

    def map(self, function: Callable[[Item], Done], items: Iterable[Item]) -> Iterable[Done]:
        """In any order."""

    def place(self, config: Config) -> Placement:
        """Refuses a request that can never be met."""

    def train(
        self, work: Callable[[World], Outcome], placement: Placement, config: Config
    ) -> Outcome:
        """Runs `work` on every worker, and returns the leader's outcome.

        Raises WorkerLostError or ResizeError for the caller to start it again.
        """

    def submit(self, stage: Callable[[Compute], Done]) -> Future[Done]:
        """Runs a stage's driver beside this one. It holds no resources of its own."""


class LocalCompute:
    def require_shared(self, storage: Location, *inputs: Location) -> None:
        """One process sees what it sees."""

    def map(self, function: Callable[[Item], Done], items: Iterable[Item]) -> Iterable[Done]:
        return map(function, items)

    def place(self, config: Config) -> Placement:
        import torch

        if 1 not in (workers_wanted(config) or [1]):
            raise UsageError(
                f"cluster.workers is {config.cluster.workers}, and --local runs one. Drop --local "
                "or set cluster.workers=1."
            )
        return Placement(1, torch.cuda.is_available())

    def train(
        self, work: Callable[[World], Outcome], placement: Placement, config: Config
    ) -> Outcome:
        from pipeline.stages.watchdog import watchdog
        from pipeline.train.world import World

        try:
            with watchdog(config.cluster.timeout_seconds):
                return work(World.alone())
        except RuntimeError as error:
            if str(error).startswith("DataLoader worker"):  # torch has no type for its death
                raise WorkerLostError(str(error)) from error
            raise

    def submit(self, stage: Callable[[Compute], Done]) -> Future[Done]:
        future: Future[Done] = Future()
        future.set_result(stage(self))
        return future
