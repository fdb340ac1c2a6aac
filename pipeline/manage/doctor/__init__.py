"""`virtex doctor`: checks that every node has what a run needs."""

import os
import socket
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from pipeline.cluster.connection import is_ray_requested
from pipeline.cluster.inspection import Call, Node, RayCluster
from pipeline.config import DataConfig, TrackingConfig
from pipeline.errors import UsageError, without_secrets
from pipeline.io.storage import Location
from pipeline.manage.doctor import checks
from pipeline.manage.doctor.checks import (
    DriverSetup,
    Finding,
    check_node,
    installed_versions,
    one_line_error,
    run_check,
)
from pipeline.tracking.client import ENVIRONMENT_PREFIXES

_NO_ANSWER_REMEDY = (
    "Install the same virtex-pipeline on this node, and check whether the node is out of memory "
    "or cut off from the head. Its logs are in /tmp/ray/session_latest/logs."
)
_TIMEOUTS_PER_NODE = 8
"""One for each check, and one for the process to start."""


def doctor(
    storage: Location,
    data: DataConfig,
    cluster: RayCluster | None,
    timeout: float,
    experiment: str = TrackingConfig.experiment,
) -> dict[str, Any]:
    """Returns the findings of every check on every node, and the number that failed.

    Without a cluster, it checks this process and leaves out the all-reduce. `experiment` is the
    MLflow experiment that a run would join.
    """
    mlflow = {
        name: value for name, value in os.environ.items() if name.startswith(ENVIRONMENT_PREFIXES)
    }
    with _marker_file(storage, timeout) as marker:
        setup = DriverSetup(
            installed_versions(), storage, marker, mlflow, experiment, data, timeout
        )
        if cluster:
            found = _check_every_node(cluster, setup)
        else:
            found = {socket.gethostname(): check_node(setup, _gpus_here(), is_driver=True)}
    checks = [
        {
            "node": node,
            "check": check,
            "status": finding.status,
            "detail": without_secrets(finding.detail),
            "remedy": finding.remedy,
        }
        for node, findings in found.items()
        for check, finding in findings.items()
    ]
    return {"checks": checks, "failed": sum(check["status"] == "failed" for check in checks)}


def cluster_to_check(local: bool, gpus: int) -> RayCluster | None:
    """Returns the Ray cluster once it has `gpus` GPUs, or None to check only this process.

    Without a cluster, Ray is started only for several GPUs, whose runs would use it too.
    """
    if local and gpus:
        raise UsageError("--gpus waits for a cluster's GPUs. Remove either --gpus or --local.")
    if local or not (gpus or is_ray_requested() or _gpus_here() > 1):
        return None
    return RayCluster(gpus)


@contextmanager
def _marker_file(storage: Location, timeout: float) -> Iterator[Location | None]:
    """Yields a temporary file in the storage, which each node should see.

    Yields None if it cannot be written. The storage check on the driver's node then says why.
    """
    marker = storage / f".doctor-{uuid.uuid4().hex}"

    def write() -> Finding:
        marker.write_bytes(b"")
        return Finding("ok", str(marker))

    if run_check(write, "", timeout).status != "ok":
        yield None
        return
    try:
        yield marker
    finally:
        with suppress(Exception):
            marker.delete()


def _gpus_here() -> int:
    """Returns the number of GPUs that this process can use."""
    import torch  # not at the top: a node whose torch is broken must still run its checks

    return torch.cuda.device_count()


def _check_every_node(cluster: RayCluster, setup: DriverSetup) -> dict[str, dict[str, Finding]]:
    """Returns the findings of each node by its name, and that of an all-reduce between them."""
    calls = [Call(n, partial(check_node, setup, n.gpus, n.is_driver)) for n in cluster.nodes]
    answers = cluster.run(calls, setup.timeout * _TIMEOUTS_PER_NODE)
    found, usable = {}, []
    for node, answer in zip(cluster.nodes, answers, strict=True):
        if isinstance(answer, Exception):
            found[node.name] = {
                "node": Finding("failed", one_line_error(answer), _NO_ANSWER_REMEDY)
            }
            continue
        found[node.name] = answer
        if node.takes_workers and answer["gpus"].status != "failed":
            usable.append(node)
    found["cluster"] = {"all-reduce": _check_all_reduce(cluster, usable, setup.timeout)}
    return found


def _check_all_reduce(cluster: RayCluster, nodes: Sequence[Node], timeout: float) -> Finding:
    """Runs an all-reduce across the nodes, and returns its finding.

    There is one rank per GPU. Without GPUs there is one per node, and at least two.
    """
    if not nodes:
        remedy = "Fix or add nodes. On an autoscaling cluster, --gpus N starts nodes."
        return Finding("warning", "Not tried: no node can take a worker now.", remedy)
    on_gpus = any(node.gpus for node in nodes)
    without_gpus = 2 if len(nodes) == 1 else 1
    ranks = [(n, i) for n in nodes for i in range(n.gpus if on_gpus else without_gpus)]
    first = ranks[0][0]
    (port,) = cluster.run([Call(first, checks.free_port)], timeout)
    if isinstance(port, Exception):
        return Finding("failed", f"{first.name}: {one_line_error(port)}", _NO_ANSWER_REMEDY)
    join = partial(checks.all_reduce, first.address, port, len(ranks), timeout)
    calls = [
        Call(node, partial(join, node.address, rank, index if on_gpus else None), index)
        for rank, (node, index) in enumerate(ranks)
    ]
    findings = [
        Finding("failed", f"{call.node.name}: {one_line_error(answer)}", checks.ALL_REDUCE_REMEDY)
        if isinstance(answer, Exception)
        else answer
        for call, answer in zip(calls, cluster.run(calls, 2 * timeout), strict=True)
    ]
    failures = [finding for finding in findings if finding.status == "failed"]
    if not failures:
        return findings[0]
    # One rank's fault makes the others time out, so the rarest message is the likeliest cause.
    messages = [failure.detail.partition(": ")[2][:40] for failure in failures]
    return failures[messages.index(min(messages, key=messages.count))]
