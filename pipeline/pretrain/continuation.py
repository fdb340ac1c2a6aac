"""`init.continue_run`: a new run that goes on from a finished run's last step."""

import logging
import math
from dataclasses import dataclass, replace

from torch import Tensor

from pipeline.config import Config
from pipeline.errors import UsageError, shortened_list
from pipeline.io.secrets import redact
from pipeline.io.storage import Location
from pipeline.recipes.keys import (
    AUTO,
    DEFAULTS,
    LENGTHS,
    PRETRAIN,
    identity_settings,
    settings_of,
)
from pipeline.runs.folder import RunFolder, RunRecord, require_record
from pipeline.train.checkpoints import Checkpoints

log = logging.getLogger(__name__)

_EXPECTED_TO_DIFFER = (*LENGTHS, "optim.earlier_steps", "data.vocab_size")


@dataclass(frozen=True)
class Continuation:
    """A finished pretraining run that a new one continues."""

    run: RunFolder
    record: RunRecord
    step: int
    """Its last step."""
    in_checkpoint: bool
    """True if its `model.safetensors` is of an earlier step, so only a checkpoint has the last."""

    @staticmethod
    def of(name: str, storage: Location) -> "Continuation":
        """Returns the run of this name. Raises UsageError if it cannot be continued."""
        run = RunFolder(storage, name)
        record = require_record(run)
        if record.task != PRETRAIN:
            raise UsageError(
                f'init.continue_run needs a pretraining run, and "{name}" is a run of '
                f"{record.task}. To start from its weights, set init.run or init.backbone."
            )
        if not (result := run.result()):
            raise UsageError(
                f'Run "{name}" has not finished, so it cannot be continued yet. Repeat its '
                "own command to finish it."
            )
        for file in (run.model, run.tokenizer):
            if not file.is_file():
                raise UsageError(
                    f"{file} is missing. Restore it, or start from the run's backbone with a new "
                    f"head: init.backbone={name}."
                )
        return Continuation(run, record, result["step"], run.early_model_step() is not None)

    def fit(self, config: Config) -> Config:
        """Returns the config with the steps before this run, and with the earlier run's start.

        That start is needed only as the teacher of `model.distill`.
        """
        before, init = DEFAULTS | self.record.settings, config.init
        if not (config.data.dataset or config.datasets.captions or self.record.about["generated"]):
            raise UsageError(
                f'"{self.run.name}" was trained on {self.record.about["dataset"]}, and this '
                f"command names no dataset. Add --recipe {self.run.config} to use its settings."
            )
        batch = before["train.batch_size"]
        images = (before["optim.earlier_steps"] + self.step) * batch
        batch = batch if "train.batch_size" in config.auto else config.train.batch_size
        if not (init.run or init.backbone):
            init = replace(init, run=before["init.run"], backbone=before["init.backbone"])
        optim = replace(config.optim, earlier_steps=math.ceil(images / batch))
        return replace(config, init=init, optim=optim)

    def warn_of_other_settings(self, config: Config) -> None:
        """Warns if the new run differs from the earlier one in more than its length."""
        settings = self.record.settings, redact(settings_of(config, PRETRAIN))
        before, now = (
            DEFAULTS | identity_settings(each) | {"data.dataset": each["data.dataset"]}
            for each in settings
        )
        changed = [
            f"{key} was {before.get(key, 'unset')} and is now {now.get(key, 'unset')}"
            for key in before | now
            if before.get(key) != now.get(key) and key not in (*_EXPECTED_TO_DIFFER, AUTO)
        ]
        if changed:
            log.warning(
                'This run continues "%s" with other settings: %s. To keep its own, use --recipe %s',
                *(self.run.name, shortened_list(changed), self.run.config),
            )

    def require_last_weights(self) -> None:
        """Raises UsageError if the weights of the last step have been deleted."""
        if self.in_checkpoint and self.step not in Checkpoints(self.run.checkpoints).steps():
            name, best = self.run.name, self.run.early_model_step()
            raise UsageError(
                f'The weights of step {self.step} of "{name}" are gone. Its checkpoint has been '
                f"deleted, and its model is of step {best}, where the probe was best. To start "
                f"from step {best}, replace init.continue_run={name} with: init.run={name} "
                f"init.backbone=null init.continue_run=null "
                f"train.seed={(self.record.settings['train.seed'] + 1) % 2**32}"
            )

    def last_checkpoint(self) -> dict[str, Tensor] | None:
        """Returns the model's tensors at the last step; None if `model.safetensors` has them."""
        if not self.in_checkpoint:
            return None
        stored = Checkpoints(self.run.checkpoints).load(self.step).tensors
        return {k.removeprefix("model/"): v for k, v in stored.items() if k.startswith("model/")}
