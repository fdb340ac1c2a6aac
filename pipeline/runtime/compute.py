"""The `Compute` interface, which says where work runs, and its implementation in this process."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from pipeline.config import Config
from pipeline.errors import UsageError, WorkerLostError
from pipeline.io.storage import Location
from pipeline.stopping import signals
from pipeline.stopping.hangs import watchdog

if TYPE_CHECKING:  # some import torch, which sharding does not need
    from pipeline.data.workload import Workload
    from pipeline.train.task import Outcome
    from pipeline.train.world import World

Item = TypeVar("Item")
Done = TypeVar("Done")


@dataclass(frozen=True)
class Placement:
    """The number of workers of a run, and the resources that each one gets."""

    workers: int
    gpu: bool
    cpus: int = 0
    """The number of CPUs that each worker reserves."""
    spread: bool = False
    """True if the workers go to different nodes where possible."""
    per_node: int = 1
    """The most workers that one node may get."""
    share: float = 1.0
    """The fraction of the cluster that the workers take."""
    task: str | None = None
    """The task that the number of workers was chosen for."""
    local: bool = False
    """True if the one worker is the command's own process."""


class ResizeError(Exception):
    """Asks for the run to be restarted with another placement. It does not count as a failure."""

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement)
        self.placement = placement


def allowed_worker_counts(config: Config) -> range | None:
    """Returns the worker counts that `cluster.workers` and the batch size allow; None if unset."""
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
    """A place to run work: this process, or Ray. `cluster.compute.choose_compute` picks one."""

    def is_parallel(self) -> bool:
        """True if several runs can train side by side."""

    def require_shared(self, storage: Location, *inputs: Location) -> None:
        """Raises UsageError if some node cannot read the storage or one of the inputs."""

    def check_nodes(self, check: Callable[[str], None]) -> None:
        """Calls `check(node_name)` in a worker process of each node, and raises what it raises."""

    def map(
        self, function: Callable[[Item], Done], items: Iterable[Item], *, gpu: bool = False
    ) -> Iterable[Done]:
        """Returns `function(item)` for each item, in any order. `gpu` gives each a GPU."""

    def suited_to(self, workload: Workload) -> Compute:
        """Returns the quickest workers for reading these images, which may be this process."""

    def place(self, config: Config, task: str | None = None) -> Placement:
        """Returns the placement for a run. Raises UsageError if its workers can never fit.

        A `task` that trains gets, by default, no more GPUs than its micro-batches can use.
        """

    def train(
        self, work: Callable[[World], Outcome], placement: Placement, config: Config
    ) -> Outcome:
        """Runs `work` on every worker, and returns the outcome of rank 0.

        Raises WorkerLostError or ResizeError if the caller should restart the run.
        """

    def submit(self, stage: Callable[[Compute], Done]) -> Future[Done]:
        """Starts a stage of a study, and returns its future. Its driver reserves no resources."""


@dataclass(frozen=True)
class LocalCompute:
    """Runs all work in this process."""

    threads: int = 1
    """The number of items that `map` works on at once."""

    def is_parallel(self) -> bool:
        """False: runs take turns in this process."""
        return False

    def require_shared(self, storage: Location, *inputs: Location) -> None:
        """Does nothing: a local run has no other node to check."""

    def check_nodes(self, check: Callable[[str], None]) -> None:
        """Does nothing: a local run has no other process to check."""

    def map(
        self, function: Callable[[Item], Done], items: Iterable[Item], *, gpu: bool = False
    ) -> Iterable[Done]:
        """Applies the function to each item, and yields the results as they come."""
        if self.threads == 1:
            return map(function, items)
        return _map_on_threads(function, items, self.threads)

    def suited_to(self, workload: Workload) -> Compute:
        """Returns this process, whatever the workload."""
        return self

    def place(self, config: Config, task: str | None = None) -> Placement:
        """Returns one worker, on a GPU if there is one. Refuses a request for more."""
        if 1 not in (allowed_worker_counts(config) or [1]):
            raise UsageError(
                f"cluster.workers is {config.cluster.workers}, and --local runs one. Drop --local "
                "or set cluster.workers=1."
            )
        import torch

        return Placement(1, torch.cuda.is_available(), task=task, local=True)

    def train(
        self, work: Callable[[World], Outcome], placement: Placement, config: Config
    ) -> Outcome:
        """Calls the worker function in this process, and watches it for hangs."""
        import torch

        from pipeline.train.world import World

        if placement.cpus and not placement.gpu:
            torch.set_num_threads(placement.cpus)
        try:
            with watchdog(config.cluster.timeout_seconds):
                return work(World.single_process())
        except RuntimeError as error:
            # Torch's SIGCHLD handler raises this wherever the main thread is, without its own type.
            if str(error).startswith("DataLoader worker"):
                raise WorkerLostError(str(error)) from error
            raise

    def submit(self, stage: Callable[[Compute], Done]) -> Future[Done]:
        """Runs the stage at once, and returns its result as a finished future."""
        future: Future[Done] = Future()
        future.set_result(stage(self))
        return future


def _map_on_threads(
    function: Callable[[Item], Done], items: Iterable[Item], threads: int
) -> Iterator[Done]:
    """Yields `function(item)` for each item, in any order.

    After an error or a stop it interrupts the other calls, so that none writes any later.
    """
    lock, busy, ended = threading.Lock(), set[threading.Thread](), threading.Event()

    def call(item: Item) -> Done:
        with lock:
            if ended.is_set():
                raise KeyboardInterrupt
            busy.add(threading.current_thread())
        try:
            return function(item)
        finally:
            with lock:
                busy.discard(threading.current_thread())

    unsent, running = iter(items), set[Future[Done]]()
    with ThreadPoolExecutor(threads) as pool:
        try:
            while True:
                for item in islice(unsent, threads - len(running)):
                    running.add(pool.submit(call, item))
                if not running:
                    return
                done, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (each.result() for each in done)
        finally:
            with lock:
                ended.set()
                for thread in busy:
                    signals.raise_in_thread(thread, KeyboardInterrupt())


@dataclass(frozen=True)
class PreparedRun:
    """A run that is ready to start: its length, its description and the workers' function."""

    steps: int
    about: dict[str, Any]
    """Facts for the run's record and result, such as the number of images."""
    worker_function: Callable[[World], Outcome]
    check_inputs: Callable[[], None] | None = None
    """Raises if an input is no longer the one that the run was planned with."""
