"""Stopping and hang detection across processes.

One `Coordinator`, a Ray actor, serves all drivers and workers of a command. Workers send it
heartbeats and learn from it that they should stop, without touching storage.
"""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.errors import PipelineError
from pipeline.runtime import process
from pipeline.stopping import signals
from pipeline.stopping.hangs import ProgressMonitor, hang_error

POLL_SECONDS = 0.25
"""How often a driver and rank 0 call the coordinator."""
HEARTBEAT_SECONDS = 1.0
"""How often the other ranks call it."""
SECONDS_TO_START = 600
"""Added to `cluster.timeout_seconds` while workers start, for imports and runtime environments."""

_THIS_DRIVER = uuid.uuid4().hex
_TIMEOUTS = {"close_group": 10, "stop_all": 10}
"""In seconds, for the calls that must not hold up a command that is ending."""
_LOST = (
    "A process of Ray died on the driver's node, perhaps for lack of memory. Repeat the command "
    "to resume."
)


class CoordinatorLostError(PipelineError):
    """The coordinator's process has died."""


class CoordinatorUnavailableError(CoordinatorLostError):
    """The coordinator does not answer now, but may answer later."""


@dataclass
class WorkerStatus:
    """What the coordinator knows about one worker group. Each restart makes a new group."""

    joined: int = 0
    """The number of workers that have started."""
    progress: int = 0
    """The number of heartbeats that reported progress."""
    should_stop: bool = False
    """True if the workers should save and stop."""
    stop_received: bool = False
    """True if rank 0 knows that it should stop."""
    unsaved: bool = False
    """True if rank 0 is in the training loop and has not yet saved for a stop."""

    @property
    def may_be_killed(self) -> bool:
        """True if killing the workers now loses no training step."""
        return not self.joined or (self.stop_received and not self.unsaved)


class Coordinator:
    """Holds the status of every worker group of a command, and whether the command is stopping."""

    def __init__(self) -> None:
        self._stopping = False
        self._statuses: dict[str, WorkerStatus] = {}
        self._workers: dict[str, dict[bytes, str]] = {}
        self._drivers: set[str] = set()

    def open_group(self, group: str, driver: str) -> None:
        """Registers a new worker group and the driver that supervises it."""
        self._statuses[group], self._workers[group] = WorkerStatus(), {}
        self._drivers.add(driver)

    def add_worker(self, group: str, handles: bytes, node: str) -> None:
        """Records that a worker has started. `handles` are its actor and its placement group."""
        if group in self._statuses:
            self._workers[group][handles] = node
            self._statuses[group].joined += 1

    def nodes(self, group: str) -> list[str]:
        """Returns the node of each worker of an open group."""
        return list(self._workers[group].values())

    def heartbeat(
        self, group: str, made_progress: bool, rank_zero: tuple[bool, bool] | None
    ) -> WorkerStatus | None:
        """Records a worker's heartbeat. Returns the group's status, or None if it is closed.

        Only rank 0 passes `rank_zero`, which holds its `stop_received` and `unsaved`.
        """
        if group not in self._statuses:
            return None
        status = self.status(group)
        status.progress += made_progress
        if rank_zero:
            status.stop_received, status.unsaved = rank_zero
        return status

    def status(self, group: str) -> WorkerStatus:
        """Returns the status of an open group."""
        self._statuses[group].should_stop |= self._stopping
        return self._statuses[group]

    def stop_group(self, group: str) -> None:
        """Asks one group to save and stop."""
        self._statuses[group].should_stop = True

    def close_group(self, group: str) -> list[bytes]:
        """Forgets a group, and returns the handles of its workers."""
        del self._statuses[group]
        return list(self._workers.pop(group))

    def remove_driver(self, driver: str) -> None:
        """Records that a driver has no run left to save."""
        self._drivers.discard(driver)

    def stop_all(self, driver: str) -> bool:
        """Asks every group to save and stop. True if a driver other than `driver` is active."""
        self._stopping = True
        return bool(self._drivers - {driver})

    def is_stopping(self) -> bool:
        """True if `stop_all` has been called."""
        return self._stopping


@dataclass(frozen=True)
class _ActorProxy:
    """Calls the actor's methods as plain methods, and translates Ray's errors."""

    actor: Any

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_") or not hasattr(Coordinator, method):
            raise AttributeError(method)
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        """Calls one method of the actor, and returns its result."""
        try:
            pending = getattr(self.actor, method).remote(*arguments)
            return ray.get(pending, timeout=_TIMEOUTS.get(method))
        except (ray.exceptions.ActorUnavailableError, ray.exceptions.GetTimeoutError) as error:
            raise CoordinatorUnavailableError(_LOST) from error
        except ray.exceptions.RayActorError as error:
            raise CoordinatorLostError(_LOST) from error


_inherited: list[Coordinator] = []
"""In the driver of a stage or a trial: the coordinator of the command."""


@process.once_per_job
def job_coordinator() -> Coordinator:
    """Returns the current job's coordinator, and starts it on this node at the first call.

    The actor has no name, so it cannot collide with another job's. It dies with this process.
    """
    if _inherited:
        return _inherited[-1]
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor = ray.remote(num_cpus=0, scheduling_strategy=here)(Coordinator).remote()
    process.release_after_job(ray.kill, actor)
    return cast(Coordinator, _ActorProxy(actor))


@contextmanager
def worker_group(coordinator: Coordinator) -> Iterator[str]:
    """Opens a worker group and yields its name. Kills its workers at the end.

    It also gives their placement group back. Ray Train can leave that reserved, as when memory
    runs out or its controller dies, and a restart would then wait for it without end.
    """
    group = uuid.uuid4().hex
    coordinator.open_group(group, _THIS_DRIVER)
    try:
        yield group
    finally:
        with suppress(CoordinatorLostError):
            for handles in coordinator.close_group(group):
                actor, reservation = ray.cloudpickle.loads(handles)
                ray.kill(actor)
                ray.util.remove_placement_group(reservation)


def join_group(
    coordinator: Coordinator, group: str, timeout_seconds: int, *, is_rank_zero: bool
) -> None:
    """Registers this worker, and starts the thread that sends heartbeats and learns of a stop.

    The thread ends the worker's process once the group is closed or the coordinator is dead, so
    that the worker cannot write to storage beside its replacement.
    """
    context = ray.get_runtime_context()
    # As bytes, or the coordinator would import Ray Train to read them, while this worker waits.
    handles = ray.cloudpickle.dumps((context.current_actor, ray.util.get_current_placement_group()))
    coordinator.add_worker(group, handles, context.get_node_id())
    monitor = ProgressMonitor(timeout_seconds)

    def send_heartbeats() -> None:
        with suppress(CoordinatorLostError):
            while True:
                own = signals.stop_requested(), signals.is_stop_delayed()
                with suppress(CoordinatorUnavailableError):
                    status = coordinator.heartbeat(
                        group, monitor.made_progress(), own if is_rank_zero else None
                    )
                    if not status:
                        break
                    if status.should_stop and is_rank_zero:
                        signals.request_stop()
                time.sleep(POLL_SECONDS if is_rank_zero else HEARTBEAT_SECONDS)
        os._exit(1)

    threading.Thread(target=send_heartbeats, daemon=True).start()


def supervise(
    coordinator: Coordinator,
    group: str,
    workers: int,
    timeout_seconds: int,
    wait_for_end: Callable[[float], bool],
    should_resize: Callable[[], bool],
) -> bool:
    """Watches a group until it ends, or has saved for a stop or a resize. True for a resize.

    `wait_for_end(seconds)` waits that long at most, and is true once the workers have ended.
    Raises WorkerLostError if no worker makes progress for `timeout_seconds`. One worker that
    hangs soon blocks all the others, so this also finds a single hung worker.
    """
    seen, resizing = (0, 0), False
    idle = 0.0  # counted, not timed: time that the driver spends suspended is no hang
    while not wait_for_end(POLL_SECONDS):
        status = coordinator.status(group)
        if status.should_stop and coordinator.is_stopping():
            signals.request_stop()
        if signals.stop_requested() or resizing:
            coordinator.stop_group(group)
            if status.may_be_killed:
                return not signals.stop_requested()
        idle = idle + POLL_SECONDS if seen == (status.joined, status.progress) else 0.0
        seen = status.joined, status.progress
        if status.joined == workers and idle > timeout_seconds:
            raise hang_error(timeout_seconds)
        if idle > timeout_seconds + SECONDS_TO_START:
            raise PipelineError(
                f"Ray has not started the workers in {idle:.0f} s. Check the nodes with "
                "`ray status`, and repeat the command to resume."
            )
        resizing = resizing or (status.unsaved and should_resize())
    return False


@contextmanager
def forward_stop_to_stages(coordinator: Coordinator) -> Iterator[None]:
    """Passes a stop of this process on to the drivers of stages, and waits until they have saved.

    A stage is one step of a study, or one trial of a sweep.
    """

    def stages_are_saving() -> bool:
        with suppress(CoordinatorLostError):
            return signals.stop_requested() and coordinator.stop_all(_THIS_DRIVER)
        return False

    with signals.delay_stop(stages_are_saving):
        yield


@contextmanager
def stoppable_stage(coordinator: Coordinator) -> Iterator[None]:
    """Wraps the work of a stage's driver, which a stopping command waits for.

    A stop comes out as a PipelineError, because Ray would take a KeyboardInterrupt for its own
    cancellation.
    """
    _inherited.append(coordinator)
    try:
        if coordinator.is_stopping():
            raise KeyboardInterrupt
        yield
    except KeyboardInterrupt:
        raise PipelineError("It was interrupted. Repeat the command to resume.") from None
    finally:
        _inherited.pop()
        with suppress(CoordinatorLostError):
            coordinator.remove_driver(_THIS_DRIVER)
