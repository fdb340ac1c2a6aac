"""What a loader process builds is what the trainer gets, for any content and any timing."""

import os
import time
from dataclasses import dataclass

import numpy as np
import psutil
import pytest
import torch

from pipeline.errors import PipelineError
from pipeline.train import batch_transfer
from pipeline.train.loader import load_batches
from pipeline.train.world import World

CPU = World(torch.device("cpu"))


@dataclass
class Targets:
    boxes: torch.Tensor


def tensors_of_every_layout():
    grid = torch.arange(4 * 200 * 300, dtype=torch.float32).view(4, 200, 300)
    return [
        grid,
        grid.permute(2, 0, 1),
        grid[1:3, ::7, 5:],
        grid[2, 3].expand(6, 300),
        grid[:0],
        grid[3, 4, 5],
        grid[1, 1].bfloat16(),
        grid[0] % 3 == 0,
        torch.tensor([1, 2, 3], dtype=torch.uint8),
        torch.tensor([2**60]),
        torch.tensor([1 + 2j]).conj(),
        torch.ones(2, requires_grad=True),
    ]


def test_tensors_keep_their_values_and_strides():
    (received,) = load_batches(lambda _: tensors_of_every_layout(), [0], CPU, 1)
    for found, built in zip(received, tensors_of_every_layout(), strict=True):
        torch.testing.assert_close(found, built, rtol=0, atol=0, check_stride=True)
        assert found.requires_grad == built.requires_grad


def test_objects_arrays_and_sparse_tensors_arrive_too():
    def build(_):
        boxes = torch.eye(3)
        return Targets(boxes), boxes, boxes.to_sparse(), np.arange(99_999), {"text": ("é", None)}

    ((targets, boxes, sparse, array, rest),) = load_batches(build, [0], CPU, 1)
    assert targets.boxes is boxes and boxes.equal(torch.eye(3)) and sparse.to_dense().equal(boxes)
    assert np.array_equal(array, np.arange(99_999)) and rest == {"text": ("é", None)}


def numbered(key):
    """Batches grow and shrink, and some take longer than those after them."""
    time.sleep(0.01 * (key % 4 == 0))
    return torch.full((1 + key * 7919 % 50_000,), key)


@pytest.mark.parametrize("workers", [1, 3])
def test_no_batch_is_overwritten_before_or_after_it_is_read(workers, monkeypatch):
    copy = batch_transfer._copy_without_gil
    monkeypatch.setattr(
        batch_transfer, "_copy_without_gil", lambda pairs: (time.sleep(0.02), copy(pairs))
    )
    kept = list(load_batches(numbered, range(30), CPU, workers))
    assert len(kept) == 30 and all(batch.equal(numbered(key)) for key, batch in enumerate(kept))


def test_tensors_need_no_descriptor_and_nothing_stays_open():
    def open_batch_files():
        links = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
        return sum("memfd:virtex" in os.path.realpath(link) for link in links)

    before = psutil.Process().num_fds()
    loaded = load_batches(lambda _: [torch.ones(1) for _ in range(500)], range(9), CPU, 1)
    batch = next(loaded)
    assert psutil.Process().num_fds() < before + 50 and open_batch_files()
    assert not any(tensor.is_shared() for tensor in batch)
    loaded.close()
    assert not open_batch_files()


def test_a_system_without_files_in_memory_uses_temporary_ones(monkeypatch):
    monkeypatch.setattr(batch_transfer.ctypes, "CDLL", lambda _: object())
    for key, batch in enumerate(load_batches(numbered, range(5), CPU, 1)):
        assert batch.equal(numbered(key))


def test_the_batches_before_a_failure_arrive_first():
    def build(key):
        if key == 2:
            raise PipelineError("no third batch")
        return key

    loaded = load_batches(build, range(9), CPU, 2)
    assert [next(loaded), next(loaded)] == [0, 1]
    with pytest.raises(PipelineError, match="no third batch"):
        next(loaded)


def test_a_batch_that_cannot_be_pickled_raises_instead_of_hanging():
    with pytest.raises(TypeError, match="cannot pickle"):
        list(load_batches(lambda _: (n for n in ()), [0], CPU, 1))
