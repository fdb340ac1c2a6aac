"""Turns a step's outputs and the time since the last row into a row of `metrics.jsonl`."""

import time
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor

from pipeline.train.task import Metrics
from pipeline.train.world import World

T = TypeVar("T")


class Meter:
    def __init__(self, batch_size: int, step: int, seconds: float, world: World) -> None:
        self.batch_size, self.world = batch_size, world
        self.seconds = seconds
        """Wall time that the kept steps took, over all starts of the run."""
        self._step, self._since, self._waited = step, time.perf_counter(), 0.0

    def timed(self, batches: Iterator[T]) -> Iterator[T]:
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def seconds_so_far(self) -> float:
        return self.seconds + time.perf_counter() - self._since

    def row(self, step: int, losses: dict[str, Tensor], norm: Tensor) -> Metrics:
        """Every rank calls this. It waits for the device."""
        waited = torch.tensor(self._waited, device=self.world.device)
        *parts, all_waited = self.world.sum(torch.stack([*losses.values(), waited])).tolist()
        now = time.perf_counter()
        elapsed, images = now - self._since, (step - self._step) * self.batch_size
        self.seconds += elapsed
        self._step, self._since, self._waited = step, now, 0.0
        return {
            "loss": sum(parts),
            **{f"loss_{name}": part for name, part in zip(losses, parts, strict=True)},
            "grad_norm": norm.item(),
            "images_per_second": images / elapsed,
            "data_wait_share": all_waited / self.world.size / elapsed,
            "train_seconds": self.seconds,
        }
