"""Counts of what went wrong without ending the run, and the limits on them."""

import math
from collections.abc import Sequence

import torch

from pipeline.config import Config
from pipeline.errors import PipelineError
from pipeline.train.loader import Batch
from pipeline.train.progress import Progress
from pipeline.train.step import Stepper
from pipeline.train.world import World

# Well above the 16 halvings that fp16's loss scale may need at the start.
MAX_SKIPPED_IN_A_ROW = 25
ALWAYS_TOLERATED_IMAGES = 20
_REMEDY = (
    "The checkpoints are intact. Try a lower optim.lr or optim.backbone_lr, or "
    "train.precision=fp32."
)


class Tally:
    """Counting waits neither for the device nor for the other ranks to reach the same step."""

    def __init__(self, progress: Progress, stepper: Stepper, config: Config, world: World) -> None:
        self.progress, self.stepper, self.config, self.world = progress, stepper, config, world
        self._skipped = torch.tensor(progress.skipped_steps, device=world.device)
        self._replaced_lately = lambda: 0

    def count(self, micro_batches: Sequence[Batch]) -> None:
        """Every rank calls this after each step."""
        self._skipped += self.stepper.skipped_in_a_row > 0
        self._add_replaced()
        own = sum(batch.get("replaced", 0) for batch in micro_batches)
        self._replaced_lately = self.world.sum_later(own)

    def settle(self) -> None:
        """Brings the counts in `progress` up to date. It waits for the device."""
        self._add_replaced()
        self.progress.skipped_steps = int(self._skipped.item())

    def require_within_limits(self) -> None:
        self.settle()
        step, replaced = self.progress.step, self.progress.replaced_images
        if (skipped := self.skipped_in_a_row()) >= MAX_SKIPPED_IN_A_ROW:
            raise PipelineError(
                f"The loss or its gradient has not been finite for {skipped} steps, up to step "
                f"{step}. {_REMEDY}"
            )
        seen, share = step * self.config.train.batch_size, self.config.data.max_replaced
        if replaced > max(ALWAYS_TOLERATED_IMAGES, share * seen):
            raise PipelineError(
                f"{replaced} of the {seen} images seen up to step {step} did not decode and were "
                f"replaced, more than data.max_replaced ({share:g}) allows. Repair the tars, or "
                "raise data.max_replaced."
            )

    def skipped_in_a_row(self) -> int:
        return int(self.stepper.skipped_in_a_row.item())

    def _add_replaced(self) -> None:
        self.progress.replaced_images += self._replaced_lately()
        self._replaced_lately = lambda: 0


def require_usable(progress: Progress) -> None:
    """Of a run at its end. Weights can be finite and still give outputs that are not."""
    selection, metrics = progress.selection, progress.metrics
    keeps_an_earlier_step = selection.best_score and selection.best_step != progress.step
    if not keeps_an_earlier_step and not math.isfinite(metrics.get("val_loss", 0)):
        raise PipelineError(
            f"The validation loss at step {progress.step} is not finite: training has diverged. "
            f"{_REMEDY}"
        )
    loss = metrics["loss"]  # a checkpoint holds null for a number that is not finite
    if progress.skipped_steps == progress.step and (loss is None or not math.isfinite(loss)):
        raise PipelineError(f"The loss was not finite in any of the steps. {_REMEDY}")
