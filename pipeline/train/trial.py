"""Times a step in each mode on one real batch, and checks its results against the eager step's.

The passes use neither DDP nor any other communication, so a rank that fails blocks no other.
"""

import logging
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.config import Config
from pipeline.data.order import micro_batches
from pipeline.errors import WorkerLostError, is_out_of_memory
from pipeline.model.objectives.contrastive import without_other_workers
from pipeline.stopping import hangs
from pipeline.train.compiled import Mode
from pipeline.train.loader import Batch, load_batches, to_device
from pipeline.train.step import TrainStep
from pipeline.train.task import Task

log = logging.getLogger(__name__)

MOST_PASSES = 2
"""Micro-batches in a trial step. Two cover accumulation."""
WARM_UP_STEPS = 3
"""CUDA graphs compile in the first step, record in the second and replay in the third."""
ROUNDS, STEPS_PER_ROUND = 5, 4

ROUNDING = {"bf16": 2**-8, "fp16": 2**-11, "fp32": 2**-14}
"""The relative error of one rounding. That of fp32 stands for the error of its long sums."""
NOISE_DRAWS = 3
NOISE_FACTOR = 4
"""A result may differ from the eager one by so many times what rounding the weights does to it."""
NORM_SHARE = 0.5
"""A gradient's norm may differ by this share. It is stable even where the direction is noise."""
NEGLIGIBLE = 1e-5
"""A difference of this share of the whole gradient's norm is always allowed."""
_FEW_NUMBERS = 16
_FP16_SCALES = (2.0**16, 2.0**12, 2.0**8, 2.0**4, 1.0)
_LONGEST_MESSAGE = 300

Results = dict[str, Tensor]
"""A step's losses and gradients on the host, each under the words that name it in a message."""


@dataclass(frozen=True)
class Attempt:
    """The outcome of one mode's trial, over all ranks."""

    seconds: float | None = None
    """The time of one micro-batch's forward and backward pass on the slowest rank."""
    problem: str | None = None
    """Why the mode cannot be used."""


class _RejectedError(Exception):
    """A check of the trial has failed. The message says which."""


class Trial:
    """Tries the modes of a train step. Every rank makes the same calls, and gets the same answers.

    `attempt("eager")` comes first, because it measures what the others are compared with.
    """

    def __init__(self, train_step: TrainStep, task: Task, config: Config, step: int) -> None:
        self.train_step, self.step = train_step, step
        self.model, self.world = train_step.model, train_step.world
        with _unused_dropouts(self.model) as self._dropouts:
            self._plain, self._bucketed = _load_trial_batches(train_step, task, config, step)
        self._loss_scale = 1.0
        self._expected: Results = {}
        self._allowed: dict[str, float] = {}

    def attempt(self, mode: Mode) -> Attempt:
        """Checks and times one mode. It leaves the model and torch's generators as they were."""
        hangs.heartbeat(expect_next_batch=False)
        with _unchanged(self.model, self.world.device), without_other_workers():
            try:
                self.train_step.forward.use(mode)
                _fill_zero_weights(self.model)
                for dropout in self._dropouts:
                    dropout.p = 0.0
                own = Attempt(self._measure_eager() if mode == "eager" else self._measure())
            except WorkerLostError:
                raise
            except Exception as error:
                log.debug("The trial of mode %s failed.", mode, exc_info=True)
                own = Attempt(problem=_describe(error))
        attempts = self.world.gather(own)
        for rank, each in enumerate(attempts):
            if each.problem:
                where = f"on rank {rank} " if self.world.size > 1 else ""
                return Attempt(problem=where + each.problem)
        return max(attempts, key=lambda each: each.seconds or 0)

    def _measure_eager(self) -> float:
        """Records the eager results and how far rounding moves them. Returns the time of a pass."""
        if self.world.size > 1:
            with _RefuseCommunication():
                self._results()
        if self.train_step.precision.name == "fp16":
            finite = (scale for scale in _FP16_SCALES if self._is_finite_at(scale))
            self._loss_scale = next(finite, 1.0) / 4  # so that no other mode just overflows
        self._expected = self._results()
        if not _is_finite(self._expected):
            raise _RejectedError("its loss or gradient is not finite")

        rounding = ROUNDING[self.train_step.precision.name]
        noise = [self._distances(self._results(rounding, draw)) for draw in range(NOISE_DRAWS)]
        self._allowed = _allowed_distances(self._expected, noise, rounding)
        return self._time(self._plain)

    def _measure(self) -> float:
        """Returns the time of a pass in the current mode. Raises if its results disagree."""
        with _unchanged(self.model, self.world.device):
            seconds = self._time(self._bucketed)  # first, so that CUDA graphs are checked in replay
        for name, distance in self._distances(self._results()).items():
            if not distance <= self._allowed[name]:
                raise _RejectedError(
                    f"its {name} differs from the eager one by {distance:.3g}, where rounding "
                    f"explains {self._allowed[name]:.3g}"
                )
        return seconds

    def _is_finite_at(self, loss_scale: float) -> bool:
        """True if the eager gradient does not overflow under this loss scale."""
        self._loss_scale = loss_scale
        return _is_finite(self._results())

    def _results(self, rounding: float = 0.0, seed: int = 0) -> Results:
        """Returns a step's losses and gradients, each weight being off by up to `rounding`."""
        with _unchanged(self.model, self.world.device):
            torch.manual_seed(seed)
            with torch.no_grad():
                for weight in self.model.parameters() if rounding else ():
                    if weight.is_floating_point():
                        weight.mul_(torch.empty_like(weight).uniform_(1 - rounding, 1 + rounding))
            results = {
                f"loss {name}": loss.cpu() for name, loss in self._run(self._bucketed).items()
            }
            for name, weight in self.model.named_parameters():
                if weight.requires_grad:
                    gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
                    gradient = gradient.cpu() / self._loss_scale
                    results[f"gradient of {name}"] = gradient
                    results[f"norm of the gradient of {name}"] = gradient.norm()
            return results

    def _distances(self, results: Results) -> dict[str, float]:
        """Returns each result's Euclidean distance from the eager one."""
        return {name: float((results[name] - each).norm()) for name, each in self._expected.items()}

    def _run(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        """Computes this rank's gradient afresh, and returns the losses."""
        self.train_step.optimizer.inner.zero_grad()
        return self.train_step.accumulate_alone(self.step, batches, self._loss_scale)

    def _time(self, batches: Sequence[Batch]) -> float:
        """Returns the median time of one micro-batch, once the step is warmed up."""

        def seconds_of(steps: int) -> float:
            began = time.perf_counter()
            for _ in range(steps):
                self._run(batches)
            if self.world.device.type == "cuda":
                torch.cuda.synchronize(self.world.device)
            hangs.heartbeat(expect_next_batch=False)
            return (time.perf_counter() - began) / (steps * len(batches))

        seconds_of(WARM_UP_STEPS)
        return statistics.median(seconds_of(STEPS_PER_ROUND) for _ in range(ROUNDS))


def _load_trial_batches(
    train_step: TrainStep, task: Task, config: Config, step: int
) -> tuple[list[Batch], list[Batch]]:
    """Returns a step's first micro-batches on the device, for an eager and for a compiled run.

    The images have the run's largest size, which needs the most memory.
    """
    settings, world = config.train, train_step.world
    passes = micro_batches(settings.batch_size, settings.device_batch_size, world.size, world.rank)

    def build(bucketed: bool) -> list[Batch]:
        needed = passes if bucketed and task.first_pass else passes[:MOST_PASSES]
        batch = task.batch_builder(bucketed=bucketed, full_size=True)
        return [batch(step, slots) for slots in needed]

    with closing(load_batches(build, [False, True], world, config.data.loader_workers)) as loaded:
        plain, bucketed = loaded
    with _unchanged(train_step.model, world.device):
        bucketed = train_step.prepare(step, bucketed)[:MOST_PASSES]
    pairs = zip(bucketed, plain, strict=True)
    return [prepared | to_device(own, world.device) for prepared, own in pairs], bucketed


@contextmanager
def _unchanged(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Undoes the block's changes to a model's tensors and attributes, and to torch's generators.

    The copies are on the host. Each tensor keeps its address, which CUDA graphs need.
    """
    tables: list[dict[str, Any]] = [
        table for each in model.modules() for table in (vars(each), each._parameters, each._buffers)
    ]
    entries = [dict(table) for table in tables]
    tensors = {value for table in tables for value in table.values() if isinstance(value, Tensor)}
    copies = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for table, own in zip(tables, entries, strict=True):
            table.update(own)
        for tensor, copy in copies:
            if not torch.equal(tensor.cpu(), copy):  # an expanded constant cannot be written
                tensor.detach().copy_(copy)
        model.zero_grad()


@contextmanager
def _unused_dropouts(model: nn.Module) -> Iterator[set[nn.Dropout]]:
    """Yields the model's dropouts, and removes those that run in the block from that set.

    The trial turns the others off: Inductor may reorder dropouts, which gives other masks that are
    just as good. Only those of a task's first pass must be the same in both passes.
    """
    unused = {each for each in model.modules() if isinstance(each, nn.Dropout)}
    with ExitStack() as hooks:
        for each in unused:
            hooks.enter_context(each.register_forward_pre_hook(lambda ran, _: unused.discard(ran)))
        yield unused


@torch.no_grad()
def _fill_zero_weights(model: nn.Module) -> None:
    """Gives values to weights that are all zero, which would hide the gradients of their branch."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("weight") and weight.is_floating_point() and not weight.any():
            weight.normal_(std=0.1)


class _RefuseCommunication(TorchDispatchMode):
    """Raises in place of any collective operation, such as one in a user's objective."""

    def __torch_dispatch__(
        self, operator: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if "c10d" in str(operator):
            raise _RejectedError(f"the model itself communicates with other workers ({operator})")
        return operator(*args, **kwargs or {})


def _allowed_distances(
    expected: Results, noise: Sequence[dict[str, float]], rounding: float
) -> dict[str, float]:
    """Returns how far each result may be from the eager one, given each noise draw's distances."""
    losses, gradients = _norm_of(expected, "loss"), _norm_of(expected, "gradient")
    allowed = {}
    for name, result in expected.items():
        moved, norm = max(each[name] for each in noise), float(result.norm())
        whole = losses if name.startswith("loss") else gradients
        # The noise of a few numbers may be small by chance.
        floor = whole * (rounding if result.numel() < _FEW_NUMBERS else NEGLIGIBLE)
        if name.startswith("norm"):
            allowed[name] = 2 * moved + NORM_SHARE * norm + floor
        else:
            allowed[name] = NOISE_FACTOR * (moved + rounding * norm) + floor
    return allowed


def _is_finite(results: Results) -> bool:
    """True if every loss and gradient is finite."""
    return all(each.isfinite().all() for each in results.values())


def _norm_of(results: Results, kind: str) -> float:
    """Returns the norm of all losses, or of all gradients."""
    return float(nn.utils.get_total_norm([v for k, v in results.items() if k.startswith(kind)]))


def _describe(error: Exception) -> str:
    """Returns why a mode cannot be used, as the end of a sentence."""
    if isinstance(error, _RejectedError):
        return str(error)
    if is_out_of_memory(error):
        return "it ran out of memory"
    cause = getattr(error, "inner_exception", error)  # the compiler wraps its backend's errors
    message = " ".join(str(cause).split())[:_LONGEST_MESSAGE]
    return f"it failed ({type(cause).__name__}: {message})"
