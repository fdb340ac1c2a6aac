"""The state of training beside its tensors, and saving and restoring it with a checkpoint."""

import logging
import math
from dataclasses import asdict, dataclass, field, fields, replace

from torch import nn

from pipeline.errors import DamagedError
from pipeline.train.checkpoints import Checkpoint, Checkpoints
from pipeline.train.step import TrainStep
from pipeline.train.task import Metrics
from pipeline.train.world import World

log = logging.getLogger(__name__)


@dataclass
class EarlyStopping:
    """Tracks which step scored best, and whether the patience has run out."""

    best_step: int | None = None
    best_score: float | None = None
    misses: int = 0
    """The number of scores since the best."""
    exhausted: bool = False
    """True once the run should stop early."""

    def observe(self, step: int, score: float, patience: int | None) -> None:
        """Records a step's score. Higher is better."""
        if math.isfinite(score) and (self.best_score is None or score > self.best_score):
            self.best_step, self.best_score, self.misses = step, score, 0
        else:
            self.misses += 1
        self.exhausted = patience is not None and self.misses >= patience


@dataclass
class TrainState:
    """A run's step, metrics and counters. The field names are stored in checkpoints."""

    step: int = 0
    seconds: float = 0.0
    metrics: Metrics = field(default_factory=dict)
    """The latest loss, and the latest of each evaluation."""
    selection: EarlyStopping = field(default_factory=EarlyStopping)
    skipped_steps: int = 0
    replaced_images: int = 0
    open_row: Metrics | None = None
    """The step's row of metrics, until its evaluations have run and it is logged."""


def make_checkpoint(train_step: TrainStep, state: TrainState) -> Checkpoint:
    """Returns a checkpoint that refers to the live tensors, without copying them."""
    saved = asdict(state) | {"loss_scale": train_step.optimizer.scaler.state_dict()}
    return Checkpoint(state.step, train_step.tensors(), saved)


def resume(train_step: TrainStep, checkpoints: Checkpoints, world: World) -> TrainState:
    """Loads the newest checkpoint into the model and the optimiser, and returns its state.

    Without a checkpoint it returns the state before the first step.
    """
    checkpoint = checkpoints.latest() if world.is_rank_zero else None
    step = world.broadcast(checkpoint.step if checkpoint else None)
    if step is None:
        return TrainState()
    checkpoint = checkpoint or checkpoints.load(step)
    for name, tensor in train_step.tensors().items():
        tensor.copy_(checkpoint.tensors[name])
    saved = checkpoint.state
    if saved["loss_scale"]:  # empty unless it was written in fp16
        train_step.optimizer.scaler.load_state_dict(saved["loss_scale"])
    if world.is_rank_zero:
        log.info("Resuming from the checkpoint at step %d.", step)
    stored = {each.name: saved[each.name] for each in fields(TrainState)}
    return replace(TrainState(**stored), selection=EarlyStopping(**saved["selection"]))


def load_best(model: nn.Module, state: TrainState, checkpoints: Checkpoints) -> None:
    """Loads the checkpoint with the best score into a trained model, if that is an earlier one."""
    best = state.selection.best_step
    if best is None or best == state.step:
        return
    try:
        stored = checkpoints.load(best).tensors
    except DamagedError as error:
        raise DamagedError(
            f"{error} It is the one with the best probe. Restore it, or delete the checkpoints "
            f"from step {best} on and repeat the command."
        ) from error
    for name, tensor in model.state_dict().items():
        tensor.copy_(stored[f"model/{name}"])
