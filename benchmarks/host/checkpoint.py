"""The time that training loses to a checkpoint of `paper`."""

import hashlib
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from benchmarks.host.table import Options, Row, median_ratio, ratios
from benchmarks.speed.timing import spread
from pipeline.config import Config, ModelConfig
from pipeline.io.storage import Location
from pipeline.model.objectives import objective_class
from pipeline.model.objectives.base import Vocabulary
from pipeline.runs.run import Run
from pipeline.train.checkpoints import Checkpoint, RunWriter
from pipeline.train.step import TrainStep
from pipeline.train.task import Task
from pipeline.train.world import World

TARGET = 1.1
STEP_SECONDS = 0.008
"""The device's time for one micro-batch at 4,000 images a second."""
LAUNCHES = 300
"""Operators that the host starts in a step. Each needs the GIL."""
USUAL_STEPS = 25


class Stall(NamedTuple):
    """What one checkpoint cost, in milliseconds."""

    copy: float
    background: float
    """How much longer the steps took while the file was written."""
    without_core: float
    """How long the steps waited for a free core. That part of the delay is not the GIL's."""
    longest_step: float


def measure(options: Options) -> list[Row]:
    return [compare(_tensors(options.small), Location.parse(options.scratch), options.rounds)]


def compare(tensors: dict[str, Tensor], storage: Location, rounds: int) -> Row:
    """Saves the tensors to the storage in the stock way and in ours, in turns.

    The first round is a run's first checkpoint, which has no memory to reuse.
    """
    writer = RunWriter(Run(storage, "now"), logged=0, keep=1)
    stalls: dict[str, list[Stall]] = {"before": [], "now": []}
    with ThreadPoolExecutor(1) as thread:

        def before() -> Future[None]:
            copies = {
                name: each.to("cpu", copy=True).contiguous() for name, each in tensors.items()
            }
            return thread.submit(_stock_write, copies, storage / "before.safetensors")

        def now() -> Future[None]:
            writer.save(Checkpoint(1, tensors, {}), best=None)
            return thread.submit(writer.wait)

        for turn in range(rounds):
            for save in (before, now)[:: -1 if turn % 2 else 1]:
                stalls[save.__name__].append(_stall(save))
    writer.close()

    old, new = ([each.copy + each.background for each in side] for side in stalls.values())
    stock_copy = [each.copy for each in stalls["before"]]
    parts = "; ".join(
        f"{name}, the copy takes {spread(copy)}, the write delays steps by {spread(background)}, "
        f"they wait {spread(queued)} for a core, and the longest takes {spread(longest)}"
        for name, side in stalls.items()
        for copy, background, queued, longest in [zip(*side, strict=True)]
    )
    megabytes = sum(each.nbytes for each in tensors.values()) / 1e6
    note = f"{megabytes:.0f} MB; {parts}. Now ÷ the stock copy: {spread(ratios(new, stock_copy))}."
    note += f" The first checkpoint stalls for {new[0]:,.0f}."
    met = median_ratio(new, stock_copy) <= TARGET
    return Row("Stall by a checkpoint (ms)", old, new, f"{TARGET}× the stock copy", met, note)


def _tensors(small: bool) -> dict[str, Tensor]:
    """Returns the weights and the optimiser's state, as a run holds them."""
    config = Config(ModelConfig("resnet18", width=128)) if small else Config()
    vocabulary = Vocabulary(config.data.vocab_size, config.data.max_tokens, 0)
    model = objective_class(config.model.objective)(config.model, vocabulary)
    task = Task(model, lambda step, slots: {}, steps=100)
    tensors = TrainStep(task, config.train, config.optim, World.single_process()).tensors()
    return dict(list(tensors.items())[:20]) if small else tensors


def _stock_write(copies: dict[str, Tensor], file: Location) -> None:
    content = safetensors.torch.save(copies)
    file.write_bytes(content)
    hashlib.sha256(content).hexdigest()


def _stall(save: Callable[[], Future[None]]) -> Stall:
    """Saves a checkpoint, and takes steps until it is stored."""
    step = partial(_step_seconds, torch.zeros(1))
    usual = [step() for _ in range(USUAL_STEPS)]
    began = time.perf_counter()
    writing = save()
    queued, copied, steps = _seconds_without_core(), time.perf_counter(), [step()]
    while not writing.done():
        steps.append(step())
    elapsed, queued = time.perf_counter() - copied, _seconds_without_core() - queued
    writing.result()
    usual += [step() for _ in range(USUAL_STEPS)]
    delay = max(0.0, elapsed - statistics.mean(usual) * len(steps))
    return Stall(1000 * (copied - began), 1000 * delay, 1000 * queued, 1000 * max(steps))


def _seconds_without_core() -> float:
    """Returns how long this thread has waited for a core so far, or 0 if the system cannot say."""
    counters = Path("/proc/thread-self/schedstat")
    return int(counters.read_text().split()[1]) / 1e9 if counters.exists() else 0.0


def _step_seconds(counter: Tensor) -> float:
    """Starts a step's operators, waits for the rest of the device's time, and returns the total."""
    began = time.perf_counter()
    for _ in range(LAUNCHES):
        counter.add_(1)
    time.sleep(max(0.0, began + STEP_SECONDS - time.perf_counter()))
    return time.perf_counter() - began
