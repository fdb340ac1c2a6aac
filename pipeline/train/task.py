"""What pretraining, classification and detection each give the loop."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from pipeline.train.loader import Batch

Metrics = dict[str, float]


@dataclass(frozen=True)
class Outcome:
    """What the workers of a finished run hand back."""

    step: int
    metrics: Mapping[str, float | None]
    """None: the data cannot give this score."""
    details: dict[str, Any] = field(default_factory=dict)
    """Further fields of `result.json`."""


@dataclass(frozen=True)
class Evaluation:
    run: Callable[[int], Metrics]
    """Called with the step on every rank, in eval mode and without gradients. All agree."""
    every: int
    selects_by: str | None = None
    """The metric, higher being better, that picks the best checkpoint."""
    patience: int | None = None


@dataclass(frozen=True)
class Task:
    model: nn.Module
    """Maps a batch to named losses, each a sum. Weights under `backbone.` have their own rate."""
    batch: Callable[[int, range], Batch]
    """The samples at these slots of a step's global batch. Runs in a loader process.

    Its `count` is a float tensor: the losses are divided by the global batch's total of it.
    """
    steps: int
    evaluations: Sequence[Evaluation] = ()
    undecayed: Collection[str] = ()
    """Names of the parameters without weight decay."""
    prefetch: Callable[[int, range], None] | None = None
    """Told each step and this rank's slots, to start fetching what later steps need."""
