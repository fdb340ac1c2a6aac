"""The training loop of every task: resume, step, evaluate, log, checkpoint."""

import logging
import math
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from pipeline.config import Config
from pipeline.data.order import micro_batches
from pipeline.errors import PipelineError
from pipeline.runs.folder import RunFolder
from pipeline.train.checkpoints import Checkpoint, Checkpoints
from pipeline.train.journal import Journal
from pipeline.train.loader import load_ahead
from pipeline.train.meter import Meter
from pipeline.train.selection import Selection
from pipeline.train.step import Stepper
from pipeline.train.task import Evaluation, Metrics, Task
from pipeline.train.world import World

log = logging.getLogger(__name__)

# Well above the 16 halvings that fp16's loss scale may need at the start.
MAX_SKIPPED_IN_A_ROW = 25
_REMEDY = (
    "The checkpoints are intact. Try a lower optim.lr or optim.backbone_lr, or "
    "train.precision=fp32."
)


@dataclass
class Progress:
    """How far a run has come. It is stored with each checkpoint."""

    step: int = 0
    seconds: float = 0.0
    metrics: Metrics = field(default_factory=dict)
    """The latest loss, and the latest of each evaluation."""
    selection: Selection = field(default_factory=Selection)


def train(task: Task, config: Config, run: RunFolder, world: World) -> Progress:
    """Every rank calls this. Afterwards each one's model holds the chosen weights, in eval mode."""
    settings = config.train
    stepper = Stepper(task, settings, config.optim, world)
    progress = _resume(stepper, Checkpoints(run.checkpoints), world)
    passes = micro_batches(settings.batch_size, settings.device_batch_size, world.size, world.rank)
    remaining = range(progress.step, 0 if progress.selection.exhausted else task.steps)
    meter = Meter(settings.batch_size, progress.step, progress.seconds, world)

    with ExitStack() as cleanup:
        journal = Journal(run, progress.step, settings.keep_checkpoints) if world.leads else None
        if journal:
            cleanup.callback(journal.close)
        batches = load_ahead(
            lambda step: [task.batch(step, slots) for slots in passes],
            remaining,
            world,
            config.data.loader_workers,
        )
        own_slots = range(passes[0].start, passes[-1].stop)
        if task.prefetch and remaining:
            task.prefetch(progress.step, own_slots)
        task.model.train()
        for index, batch in zip(remaining, meter.timed(batches), strict=True):
            if task.prefetch:
                task.prefetch(index, own_slots)
            losses, norm = stepper.step(index, batch)
            step = progress.step = index + 1
            last = step == task.steps

            due = [each for each in task.evaluations if last or step % each.every == 0]
            if last or due or step % settings.log_every == 0:
                _require_finite(stepper, step)
                row = meter.row(step, losses, norm) | stepper.optimizer.rates(index)
                scores = _evaluate(task, due, progress, run, world)
                progress.metrics |= {"loss": row["loss"], **scores}
                if journal:
                    journal.add_row({"step": step, **row, **scores, "time": time.time()})

            selection = progress.selection
            decisive = last or selection.exhausted or selection.best_step == step
            if last or selection.exhausted:
                _require_usable(progress)
            if decisive or step % settings.checkpoint_every == 0:
                _require_finite(stepper, step)
                progress.seconds = meter.seconds_so_far()
                if journal:
                    journal.save(_checkpoint(stepper, progress), selection.best_step)
            if selection.exhausted:
                break
        if journal:
            journal.wait()

    _load_chosen(stepper, progress, Checkpoints(run.checkpoints), world)
    return progress


def _evaluate(
    task: Task, due: list[Evaluation], progress: Progress, run: RunFolder, world: World
) -> Metrics:
    """A run that ends early is given every evaluation, as at a last step."""
    if not due:
        return {}
    scores: Metrics = {}
    world.adopt_leaders_buffers(task.model)
    task.model.eval()
    with torch.no_grad():
        for evaluation in sorted(task.evaluations, key=lambda each: each.selects_by is None):
            if evaluation in due or progress.selection.exhausted:
                scores |= evaluation.run(progress.step)
                if evaluation.selects_by:
                    score = scores[evaluation.selects_by]
                    progress.selection.observe(progress.step, score, evaluation.patience)
                    asked = world.from_leader(world.leads and run.stop_request.is_file())
                    progress.selection.exhausted |= asked
    task.model.train()
    return scores


def _require_finite(stepper: Stepper, step: int) -> None:
    skipped = int(stepper.skipped_in_a_row.item())
    if skipped >= MAX_SKIPPED_IN_A_ROW:
        raise PipelineError(
            f"The gradient has not been finite for {skipped} steps, up to step {step}. {_REMEDY}"
        )


def _require_usable(progress: Progress) -> None:
    """Weights can be finite and still give outputs that are not."""
    selection = progress.selection
    keeps_an_earlier_step = selection.best_score and selection.best_step != progress.step
    if not keeps_an_earlier_step and not math.isfinite(progress.metrics.get("val_loss", 0)):
        raise PipelineError(
            f"The validation loss at step {progress.step} is not finite: training has diverged. "
            f"{_REMEDY}"
        )


def _checkpoint(stepper: Stepper, progress: Progress) -> Checkpoint:
    state = asdict(progress) | {"loss_scale": stepper.optimizer.scaler.state_dict()}
    return Checkpoint(progress.step, stepper.tensors(), state)


def _resume(stepper: Stepper, checkpoints: Checkpoints, world: World) -> Progress:
    checkpoint = checkpoints.latest() if world.leads else None
    step = world.from_leader(checkpoint.step if checkpoint else None)
    if step is None:
        return Progress()
    checkpoint = checkpoint or checkpoints.load(step)
    for name, tensor in stepper.tensors().items():
        tensor.copy_(checkpoint.tensors[name])
    state: dict[str, Any] = checkpoint.state
    if state["loss_scale"]:  # empty unless it was written in fp16
        stepper.optimizer.scaler.load_state_dict(state["loss_scale"])
    if world.leads:
        log.info("Resuming from the checkpoint at step %d.", step)
    return Progress(step, state["seconds"], state["metrics"], Selection(**state["selection"]))


def _load_chosen(
    stepper: Stepper, progress: Progress, checkpoints: Checkpoints, world: World
) -> None:
    best = world.from_leader(progress.selection.best_step)  # also waits for the leader's writes
    if best not in (None, progress.step):
        stored = checkpoints.load(best).tensors
        for name, tensor in stepper.model.state_dict().items():
            tensor.copy_(stored[f"model/{name}"])
    world.adopt_leaders_buffers(stepper.model)
    stepper.model.eval()
