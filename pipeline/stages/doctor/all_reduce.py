"""One rank's part in a small all-reduce, over the backends that training uses."""

import socket
import time
from datetime import timedelta

from pipeline.stages.doctor.findings import Finding

MEGABYTES = 32
REMEDY = (
    "Let the nodes reach each other on every TCP port. Where they have several interfaces, name "
    "the right one in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO says more."
)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def all_reduce(
    host: str, port: int, rank: int, size: int, gpu: int | None, timeout: float
) -> Finding:
    import torch
    import torch.distributed as dist

    backend, patience = "gloo" if gpu is None else "nccl", timedelta(seconds=timeout)
    if gpu is not None:
        torch.cuda.set_device(gpu)
    store = dist.TCPStore(host, port, size, is_master=rank == 0, timeout=patience)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=patience)
    try:
        # On GPUs too, training waits and gathers over gloo.
        dist.barrier(dist.new_group(backend="gloo", timeout=patience))
        values = torch.empty(MEGABYTES * 250_000, device="cpu" if gpu is None else "cuda")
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
    return Finding("ok", f"{MEGABYTES} MB over {size} ranks with {backend}: {seconds * 1e3:.0f} ms")
