"""How far a run has come, and its way into and out of a checkpoint."""

import logging
from dataclasses import asdict, dataclass, field, fields, replace

from pipeline.errors import DamagedError
from pipeline.train.checkpoints import Checkpoint, Checkpoints
from pipeline.train.selection import Selection
from pipeline.train.step import Stepper
from pipeline.train.task import Metrics
from pipeline.train.world import World

log = logging.getLogger(__name__)


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    metrics: Metrics = field(default_factory=dict)
    """The latest loss, and the latest of each evaluation."""
    selection: Selection = field(default_factory=Selection)
    skipped_steps: int = 0
    replaced_images: int = 0
    open_row: Metrics | None = None
    """The step's row, while its evaluations are still to come."""


def checkpoint_of(stepper: Stepper, progress: Progress) -> Checkpoint:
    state = asdict(progress) | {"loss_scale": stepper.optimizer.scaler.state_dict()}
    return Checkpoint(progress.step, stepper.tensors(), state)


def resume(stepper: Stepper, checkpoints: Checkpoints, world: World) -> Progress:
    checkpoint = checkpoints.latest() if world.leads else None
    step = world.from_leader(checkpoint.step if checkpoint else None)
    if step is None:
        return Progress()
    checkpoint = checkpoint or checkpoints.load(step)
    for name, tensor in stepper.tensors().items():
        tensor.copy_(checkpoint.tensors[name])
    state = checkpoint.state
    if state["loss_scale"]:  # empty unless it was written in fp16
        stepper.optimizer.scaler.load_state_dict(state["loss_scale"])
    if world.leads:
        log.info("Resuming from the checkpoint at step %d.", step)
    stored = {each.name: state[each.name] for each in fields(Progress) if each.name in state}
    return replace(Progress(**stored), selection=Selection(**state["selection"]))


def load_chosen(
    stepper: Stepper, progress: Progress, checkpoints: Checkpoints, world: World
) -> None:
    best = world.from_leader(progress.selection.best_step)  # also waits for the leader's writes
    if best not in (None, progress.step):
        try:
            stored = checkpoints.load(best).tensors
        except DamagedError as error:
            raise DamagedError(
                f"{error} It is the one with the best probe. Restore it, or delete the checkpoints "
                f"from step {best} on and repeat the command."
            ) from error
        for name, tensor in stepper.model.state_dict().items():
            tensor.copy_(stored[f"model/{name}"])
    world.adopt_leaders_buffers(stepper.model)
    stepper.model.eval()
