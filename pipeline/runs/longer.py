"""Words the advice for a command that asks an existing run for more steps."""

import re
import shlex
from dataclasses import replace

from pipeline.config import Config
from pipeline.io.storage import storage_root
from pipeline.recipes.keys import PRETRAIN
from pipeline.runs.run import Run, RunRecord
from pipeline.task_table import TRANSFER_TASKS

_LONGEST_STEM = 100
"""In bytes. It leaves room in a run's name for the number of steps."""


def advice_for_longer(run: Run, record: RunRecord, asked: Config, local: bool) -> str | None:
    """Returns what to do about a request that differs from the run only in its length.

    Returns None if there is nothing special to say, as for a request for fewer steps.
    """
    if record.task in TRANSFER_TASKS:
        return (
            "A transfer run cannot change its length, because its learning rate schedule depends "
            "on it. Use another --name, or none, to train with the new length from step 0."
        )
    if record.task != PRETRAIN or "train.steps" in asked.auto:
        return None
    train = replace(asked.train, batch_size=record.settings["train.batch_size"])
    steps, result = train.total_steps(record.about["train_images"]), run.result()
    if steps <= record.steps:
        return None
    if not result and run.failure():
        return (
            f"It has failed, and `virtex logs {run.name}` says why. To train with the new length "
            "from step 0, use another --name. To keep its steps, first finish it with its earlier "
            "settings, and then see docs/training-longer.md."
        )
    done = result["step"] if result else record.steps
    total = record.settings.get("optim.earlier_steps", 0) + steps
    more = f"init.continue_run={run.name}", f"train.steps={steps - done}"
    go_on = _command(run, _longer_name(run, total), local, *more)
    if result:
        advice = f"It ran {done} steps. To train {steps - done} more, in a new run:\n\n{go_on}"
    else:
        advice = (
            f"It has not finished, and its learning rate schedule is set for {done} steps. "
            f"Finish it, and then train {steps - done} more in a new run:\n\n"
            f"{_command(run, run.name, local)}\n{go_on}"
        )
    has_secret = run.storage.url != str(run.storage)
    password = "Add the storage's password to both of its URLs. " * has_secret
    return (
        f"{advice}\n\n{password}To train from step 0 instead, use another --name. "
        "See docs/training-longer.md."
    )


def _command(run: Run, name: str, local: bool, *settings: str) -> str:
    """Returns an indented command that pretrains with the run's own recipe."""
    storage = [] if run.storage == storage_root() else ["--storage", str(run.storage)]
    flags = ["--recipe", str(run.config), "--name", name, *storage, *["--local"] * local]
    return f"  virtex pretrain {shlex.join([*flags, *settings])}"


def _longer_name(run: Run, total_steps: int) -> str:
    """Returns a name for the run that continues this one, such as "base-to-2000"."""
    stem = re.sub(r"-to-\d+$", "", run.name).encode()[:_LONGEST_STEM].decode(errors="ignore")
    return f"{stem}-to-{total_steps}"
