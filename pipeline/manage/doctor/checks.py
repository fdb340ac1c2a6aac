"""The checks that `virtex doctor` runs on each node."""

import os
import platform
import shutil
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from importlib import metadata
from pathlib import Path
from typing import Literal

from pipeline.cluster.network import bind_gloo_to
from pipeline.config import DataConfig
from pipeline.data.shards.cache import NodeCache
from pipeline.errors import UsageError, without_secrets
from pipeline.io.filesystems import access_remedy
from pipeline.io.retries import fail_fast_if_unreachable
from pipeline.io.storage import Location
from pipeline.runs.identity import code_version
from pipeline.tracking.client import (
    TrackingSetupError,
    connect,
    find_experiment,
    is_server,
    require_active,
    tracking_uri,
)

SHARED_MEMORY = Path("/dev/shm")
SHARED_GB_PER_GPU = 2.0
"""Room for sixteen loader processes, each two batches of 256 images ahead, and NCCL's buffers."""

_LIBRARIES = ("torch", "torchvision", "ray", "mlflow", "detectron2")


ALL_REDUCE_MEGABYTES = 32
ALL_REDUCE_REMEDY = (
    "Let the nodes reach each other on every TCP port. Where they have several interfaces, name "
    "the right one in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO logs the "
    "details."
)


@dataclass(frozen=True)
class Finding:
    """The result of one check, with the remedy if something is wrong."""

    status: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str | None = None


def run_check(check: Callable[[], Finding], remedy: str, timeout: float) -> Finding:
    """Returns the check's finding. If it raises or times out, returns a failure with `remedy`."""
    found: list[Finding] = []

    def run() -> None:
        try:
            with fail_fast_if_unreachable():  # or a wrong endpoint would be retried for minutes
                found.append(check())
        except Exception as error:
            found.append(Finding("failed", one_line_error(error), remedy))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(timeout)
    return found[0] if found else Finding("failed", f"No answer in {timeout:g} s.", remedy)


def one_line_error(error: BaseException) -> str:
    """Returns the error's type and text, shortened to one line."""
    return " ".join(without_secrets(f"{type(error).__name__}: {error}").split())[:400]


@dataclass(frozen=True)
class DriverSetup:
    """The driver's versions and settings, which each node is checked against."""

    versions: Mapping[str, str]
    storage: Location
    marker: Location | None
    """A file that the driver left in the storage, if it could."""
    mlflow_environment: Mapping[str, str]
    experiment: str
    data: DataConfig
    timeout: float


def check_node(setup: DriverSetup, gpus: int, is_driver: bool) -> dict[str, Finding]:
    """Runs every check in this process, and returns the findings by name.

    `gpus` is the number of GPUs that the node offers to workers.
    """
    os.environ.update(setup.mlflow_environment)
    storage, data = setup.storage, setup.data
    checks: dict[str, tuple[Callable[[], Finding], str]] = {
        "versions": (
            lambda: check_versions(setup.versions),
            "Install torch and torchvision together, from one source, as `make env` does.",
        ),
        "gpus": (
            lambda: check_gpus(gpus),
            "Check that nvidia-smi works here and shows free memory, and that the driver and the "
            "GPU suit this build of PyTorch.",
        ),
        "storage": (
            lambda: check_storage(storage, setup.marker),
            f"Check that this node's user may write to {storage}, and that it has room."
            if storage.is_local
            else f"{access_remedy(storage.base)} This node needs to write, read, list and delete.",
        ),
        "mlflow": (
            lambda: check_mlflow(storage, setup.experiment, is_driver),
            "Check MLFLOW_TRACKING_URI and that the server runs. After a 401, set "
            "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN. "
            "After an invalid Host header, add that name to the server's --allowed-hosts.",
        ),
        "detectron2": (
            check_detectron2,
            "Install a detectron2 that was built for this PyTorch, as `make env` does.",
        ),
        "shared memory": (
            lambda: check_shared_memory(gpus),
            f"Mount a tmpfs that everyone may write to at {SHARED_MEMORY}.",
        ),
        "cache": (
            lambda: check_cache(NodeCache.of(data), needed=not storage.is_local),
            "Point VIRTEX_CACHE or data.cache_dir at a local folder that this user may write to.",
        ),
    }
    return {name: run_check(*check, setup.timeout) for name, check in checks.items()}


def installed_versions() -> dict[str, str]:
    """Returns the versions of this package, Python and the main libraries.

    Build labels and Python's patch level are left out, because a CPU head may drive CUDA workers.
    """
    versions = {
        "virtex": code_version().partition(".git.")[0],
        "python": ".".join(platform.python_version_tuple()[:2]),
    }
    for library in _LIBRARIES:
        try:
            versions[library] = metadata.version(library).partition("+")[0]
        except metadata.PackageNotFoundError:
            versions[library] = "absent"
    return versions


def check_versions(of_driver: Mapping[str, str]) -> Finding:
    """Checks that this node has the driver's versions, and that torchvision suits torch."""
    here = installed_versions()
    if differing := [
        f"{name} is {here.get(name)} here and {version} on the driver"
        for name, version in of_driver.items()
        if here.get(name) != version
    ]:
        remedy = "Give every node the same image or environment, and start Ray again."
        return Finding("failed", "; ".join(differing) + ".", remedy)
    import torch
    import torchvision

    torchvision.ops.nms(torch.ones(1, 4), torch.ones(1), 0.5)  # fails if built for another torch
    return Finding("ok", ", ".join(f"{name} {version}" for name, version in here.items()))


def check_gpus(offered: int) -> Finding:
    """Checks that PyTorch can compute on each of the GPUs that the node offers."""
    import torch

    visible = torch.cuda.device_count()
    cuda_build = "Use the CUDA image, or `make env TORCH=cuda`."
    if visible < offered:
        detail = f"The node offers {offered}, and PyTorch can use {visible}."
        passed_in = (
            "Check the driver with nvidia-smi, that the container is given the GPUs, and "
            "CUDA_VISIBLE_DEVICES. If the node has fewer, correct --num-gpus of `ray start`."
        )
        return Finding("failed", detail, passed_in if torch.version.cuda else cuda_build)
    if not offered:
        if not torch.version.cuda and Path("/dev/nvidiactl").exists():
            return Finding("warning", "There is a GPU, and PyTorch is a CPU build.", cuda_build)
        return Finding("ok", "none")
    names = []
    for index in range(offered):
        ones = torch.ones(1, 1, 8, 8, device=f"cuda:{index}")
        torch.conv2d(ones @ ones, ones).item()  # through cuBLAS and cuDNN
        memory = torch.cuda.get_device_properties(index).total_memory
        names.append(f"{torch.cuda.get_device_name(index)} ({memory / 1e9:.0f} GB)")
    counted = ", ".join(f"{names.count(name)} × {name}" for name in dict.fromkeys(names))
    return Finding("ok", f"{counted}, CUDA {torch.version.cuda}")


def check_storage(storage: Location, marker: Location | None) -> Finding:
    """Checks that the node sees the driver's marker, and can create, read and delete a file."""
    if marker and marker.name not in storage.names():
        return Finding(
            "failed",
            f"{storage} is not the same place here as on the driver.",
            "Put the storage on object storage (s3://...) or on a file system that all nodes "
            "mount, and give them the same AWS_ENDPOINT_URL.",
        )
    file, content = storage / f".doctor-{uuid.uuid4().hex}", os.urandom(2**16)
    file.create(content)
    try:
        file.create(b"")
    except FileExistsError:
        intact = file.read_bytes() == content
    else:
        return Finding(
            "failed",
            f"{storage} lets two writers create one file, so two processes could write one run.",
            "Use a server that honours conditional writes (If-None-Match), as S3 and MinIO do.",
        )
    finally:
        file.delete()
    if not intact or file.is_file():
        return Finding(
            "failed",
            f"{storage} " + ("still shows a deleted file." if intact else "returned other bytes."),
            "Bypass any cache between this node and the storage.",
        )
    return Finding("ok", f"wrote, read and deleted in {storage}")


def check_mlflow(storage: Location, experiment: str, is_driver: bool) -> Finding:
    """Checks that MLflow answers a query from this node, and that the experiment is not deleted."""
    uri = tracking_uri(storage)
    if not is_server(uri) and not is_driver:
        return Finding(
            "warning",
            f"There is no server, so MLflow's record stays with the driver, in {uri}.",
            "Set MLFLOW_TRACKING_URI on every node.",
        )
    try:
        client = connect(storage)
        client.search_experiments(max_results=1)  # /health would answer anyone
        if found := find_experiment(client, experiment):
            require_active(found)
    except TrackingSetupError as error:
        return Finding("failed", error.problem, error.remedy)
    return Finding("ok", uri)


def check_detectron2() -> Finding:
    """Checks that the detection libraries import. A missing one is only a warning."""
    from pipeline.tasks.detection.task import require_libraries

    try:
        require_libraries("detect")
    except UsageError as error:
        return Finding("warning", "Not every detection task can run.", str(error))
    return Finding("ok", "imports, with pycocotools")


def check_shared_memory(gpus: int) -> Finding:
    """Checks that /dev/shm has room for Ray's object store and NCCL's buffers."""
    if platform.system() != "Linux":
        return Finding("ok", f"{platform.system()} has no {SHARED_MEMORY} to fill")
    free, wanted = _free_gb(SHARED_MEMORY), SHARED_GB_PER_GPU * max(1, gpus)
    if free >= wanted:
        return Finding("ok", f"{free:.1f} GB free")
    return Finding(
        "failed" if gpus else "warning",
        f"{SHARED_MEMORY} has {free:.2f} GB free, and Ray and NCCL may need {wanted:g}.",
        "Raise --shm-size in Docker, or the size of the pod's memory volume in Kubernetes.",
    )


def check_cache(cache: NodeCache, needed: bool) -> Finding:
    """Checks that the disk has room for the shard cache, if the storage is remote."""
    if not needed:
        return Finding("ok", "not needed: shards in a local storage are read in place")
    held = sum(file.stat().st_size for file in cache.folder.glob("*"))
    room, limit = _free_gb(cache.folder) + held / 1e9, cache.limit / 1e9
    if room >= limit:
        return Finding("ok", f"room for {room:.0f} GB in {cache.folder}")
    return Finding(
        "failed",
        f"{cache.folder} has room for {room:.1f} GB, and data.cache_gb is {limit:g}.",
        "Point VIRTEX_CACHE at a larger disk, or lower data.cache_gb.",
    )


def _free_gb(folder: Path) -> float:
    """Returns the free gigabytes in a folder. Raises if the folder cannot be written to."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder):
        return shutil.disk_usage(folder).free / 1e9


def free_port() -> int:
    """Returns a TCP port that is free on this node."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def all_reduce(
    host: str, port: int, size: int, timeout: float, own_address: str, rank: int, gpu: int | None
) -> Finding:
    """Takes part in a test all-reduce as one rank, and checks the sum and reports its time."""
    import torch
    import torch.distributed as dist

    bind_gloo_to(own_address)
    backend, patience = "gloo" if gpu is None else "nccl", timedelta(seconds=timeout)
    if gpu is not None:
        torch.cuda.set_device(gpu)
    store = dist.TCPStore(host, port, size, is_master=rank == 0, timeout=patience)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=patience)
    try:
        # On GPUs too, training waits and gathers over gloo.
        dist.barrier(dist.new_group(backend="gloo", timeout=patience))
        values = torch.empty(
            ALL_REDUCE_MEGABYTES * 250_000, device="cpu" if gpu is None else "cuda"
        )
        for _ in range(2):  # the first one also makes the connections
            values.fill_(rank + 1)
            started = time.perf_counter()
            dist.all_reduce(values)
            total = values[-1].item()
            seconds = time.perf_counter() - started
    finally:
        dist.destroy_process_group()
    if (values != size * (size + 1) / 2).any():
        detail = f"The sum of 1 to {size} came out wrong (the last as {total:g})."
        return Finding("failed", detail, "Try NCCL_P2P_DISABLE=1, then NCCL_IB_DISABLE=1.")
    sent = f"{ALL_REDUCE_MEGABYTES} MB over {size} ranks with {backend}"
    return Finding("ok", f"{sent}: {seconds * 1e3:.0f} ms")
