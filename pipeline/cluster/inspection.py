"""Lets `virtex doctor` call functions on every node of a Ray cluster."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.cluster.connection import connect
from pipeline.errors import UsageError
from pipeline.runtime.process import release_after_job
from pipeline.runtime.sizing import LIMITS_VARIABLE

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    """One machine of the cluster, as `virtex doctor` sees it."""

    name: str
    address: str
    gpus: int
    takes_workers: bool
    is_driver: bool
    """True if the command runs on this node."""


@dataclass(frozen=True)
class Call:
    """A function to call on a given node."""

    node: Node
    function: Callable[[], Any]
    process: int = 0
    """Calls with different numbers run in different processes of the node, side by side."""


class RayCluster:
    """The nodes of a cluster. Calls on them reserve nothing, so they work on a busy cluster."""

    def __init__(self, gpus: int) -> None:
        connect()
        import ray

        if gpus:
            _wait_for_gpus(gpus)
        here = ray.get_runtime_context().get_node_id()
        self._ids = {_describe_node(n, here): n["NodeID"] for n in ray.nodes() if n["Alive"]}
        self.nodes: Sequence[Node] = sorted(self._ids, key=lambda n: (not n.is_driver, n.name))
        self._processes: dict[tuple[Node, int], Any] = {}

    def run(self, calls: Sequence[Call], timeout: float) -> list[Any]:
        """Runs each call on its node, and returns each one's result or exception."""
        import ray

        pending = [self._actor_for(call).call.remote(call.function) for call in calls]
        ray.wait(pending, num_returns=len(pending), timeout=timeout, fetch_local=True)
        return [_result_or_error(reference, timeout) for reference in pending]

    def _actor_for(self, call: Call) -> Any:
        """Returns the actor for a call. It is reused, because importing torch takes seconds."""
        import ray

        from pipeline.cluster.tasks import on_node

        class Process:  # defined here, it travels by value to a node that lacks this package
            def call(self, function: Callable[[], Any]) -> Any:
                return function()

        if (key := (call.node, call.process)) not in self._processes:
            self._processes[key] = on_node(self._ids[call.node], Process).remote()
            release_after_job(ray.kill, self._processes[key])
        return self._processes[key]


def _wait_for_gpus(gpus: int) -> None:
    """Returns once the cluster has this many GPUs. Raises UsageError if it never can.

    New GPUs stay reserved until the command ends, so that the autoscaler keeps their nodes.
    """
    import ray

    from pipeline.cluster.placement import present_capacity

    capacity = present_capacity()
    if (present := capacity.total("GPU")) >= gpus:
        return
    if (most := capacity.most("GPU")) < gpus:
        raise UsageError(
            f"--gpus is {gpus}, and the cluster can have at most {most}. Add nodes, or leave "
            "--gpus out to see what each node offers. If an autoscaler adds them, set "
            f"{LIMITS_VARIABLE} to the most that it may provide, such as GPU=32,CPU=320."
        )
    log.info("Waiting for %d GPUs; the cluster has %d now.", gpus, present)
    reservation = ray.util.placement_group([{"GPU": 1}] * gpus)
    release_after_job(ray.util.remove_placement_group, reservation)
    ray.get(reservation.ready())


def _describe_node(node: dict[str, Any], driver_node_id: str) -> Node:
    """Returns the `Node` for an entry of `ray.nodes()`."""
    return Node(
        name=f"{node['NodeManagerHostname']} ({node['NodeID'][:6]})",
        address=node["NodeManagerAddress"],
        gpus=int(node["Resources"].get("GPU", 0)),
        takes_workers=bool({"CPU", "GPU"} & set(node["Resources"])),
        is_driver=node["NodeID"] == driver_node_id,
    )


def _result_or_error(reference: Any, waited: float) -> Any:
    """Returns a call's result, its exception, or a TimeoutError if it has not ended."""
    import ray

    try:
        return ray.get(reference, timeout=0)
    except ray.exceptions.GetTimeoutError:
        return TimeoutError(f"no answer in {waited:g} s")
    except ray.exceptions.RayTaskError as error:
        return error.cause
    except ray.exceptions.RayError as error:
        return error
