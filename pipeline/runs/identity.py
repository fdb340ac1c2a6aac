"""Identifies a run, and refuses to reuse its name with another config."""

import subprocess
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pipeline
from pipeline.config import Config
from pipeline.errors import UsageError
from pipeline.io.secrets import redact
from pipeline.io.serialization import file_checksum, fingerprint
from pipeline.recipes.keys import (
    AUTO,
    DEFAULTS,
    DEVICE_BATCH,
    LENGTHS,
    PRETRAIN,
    SWEEP,
    Settings,
    identity_settings,
    settings_of,
)
from pipeline.recipes.resolve import as_recipe
from pipeline.runs.longer import advice_for_longer
from pipeline.runs.run import Result, Run, RunRecord, run_identity

CHANGES = "device_batch_changes"
"""The key in a record's `about` that lists the `step`, `from` and `to` of each change."""

FirstDeviceBatch = int | str | None
"""A number, `auto`, or None for the config's own value."""


@dataclass(frozen=True)
class LegacyInputs:
    """The input fingerprints that release 0.1.0 gave a request, and the checks of its run."""

    inputs: dict[str, str]
    verify: Callable[[RunRecord], bool | None]
    """Returns whether that run had the request's images, or None if that cannot be verified."""
    has_deep_images: Callable[[], bool]


@dataclass(frozen=True)
class Experiment:
    """The task, settings and input fingerprints that define a run."""

    task: str
    recipe: str
    config: Config
    inputs: dict[str, str]
    legacy: LegacyInputs | None = None
    """Lets `locate_run` find a run of release 0.1.0."""
    is_legacy: bool = False
    """True if `inputs` are those of release 0.1.0."""

    first_device_batch: FirstDeviceBatch = None
    """The `train.device_batch_size` of the run's first start, which stays in its identity."""

    def as_legacy(self) -> "Experiment":
        """Returns the experiment as release 0.1.0 identified it."""
        inputs = self.legacy.inputs if self.legacy else self.inputs
        return replace(self, inputs=inputs, legacy=None, is_legacy=True)

    @property
    def settings(self) -> Settings:
        """The settings that the task reads, by dotted key and without secrets."""
        settings: Settings = redact(settings_of(self.config, self.task))
        if self.first_device_batch == AUTO:
            return settings | {AUTO: sorted({*settings.get(AUTO, ()), DEVICE_BATCH})}
        first = {DEVICE_BATCH: self.first_device_batch} if self.first_device_batch else {}
        return settings | first

    @property
    def identity(self) -> str:
        """The hash that tells this experiment from those with other settings or inputs."""
        return run_identity(self.task, self.settings, self.inputs)

    @property
    def default_name(self) -> str:
        """The run's name if the user gives none."""
        return f"{self.task}-{self.recipe}-{self.identity[:8]}"


def start_inputs(start: Run | None) -> dict[str, str]:
    """Returns a further input for a run that starts from one whose inputs cannot be compared.

    Two such runs on different images may have one identity, so the uid tells them apart.
    """
    record = start.record() if start else None
    return {"start_uid": record.uid} if record and not record.hashes_images else {}


def finished_result(experiment: Experiment, run: Run, *, local: bool = False) -> Result | None:
    """Returns the run's result if it has finished, else None.

    Raises UsageError if the name belongs to another experiment. `local` is for the commands that
    the message suggests.
    """
    record = run.record()
    if record and record.identity != experiment.identity:
        if not record.hashes_images:
            raise UsageError(
                f'Run "{run.name}" exists, and has no record of its images\' bytes, so it cannot '
                "be compared with this command. It still works as a backbone and in reports. Use "
                f"another --name, or first run `virtex delete run {run.name}`."
            )
        raise UsageError(
            f'Run "{run.name}" exists with another config: '
            f"{_describe_differences(record, experiment)}. "
            f"{_advice(record, experiment, run, local)}"
        )
    return run.result()


def write_run_record(
    experiment: Experiment, run: Run, steps: int, about: dict[str, Any], step: int = 0
) -> RunRecord:
    """Writes `config.yaml` and `run.json` for a start at `step`, and returns the record.

    Call it while holding the run's lease.
    """
    earlier = run.record()
    changes = _device_batch_changes(experiment, earlier, step)
    run.location.discard_partial_writes()
    run.config.write_bytes(
        as_recipe(experiment.config, experiment.task, experiment.recipe).encode()
    )
    record = RunRecord(
        uid=uuid.uuid4().hex,
        task=experiment.task,
        recipe=experiment.recipe,
        settings=experiment.settings,
        inputs=experiment.inputs,
        about=about | ({CHANGES: changes} if changes else {}),
        steps=steps,
        code_version=code_version(),
        started=time.time(),
        hashes_images=not experiment.is_legacy,
    )
    if earlier:
        record = replace(record, uid=earlier.uid, started=earlier.started)
    run.write_record(record)
    return record


def _device_batch_changes(
    experiment: Experiment, earlier: RunRecord | None, step: int
) -> list[dict[str, Any]]:
    """Returns the run's changes of `train.device_batch_size`, with that of this start if any."""
    changes = list(earlier.about.get(CHANGES, ())) if earlier else []
    if DEVICE_BATCH not in experiment.settings or DEVICE_BATCH in experiment.config.auto:
        return changes
    size = experiment.config.train.device_batch_size
    if changes:
        before = changes[-1]["to"]
    elif earlier and earlier.task != SWEEP:
        before = earlier.settings[DEVICE_BATCH]
    else:
        before = experiment.first_device_batch or size
    return changes if size == before else [*changes, {"step": step, "from": before, "to": size}]


def _advice(record: RunRecord, experiment: Experiment, run: Run, local: bool) -> str:
    """Returns what to do when an experiment differs from the stored run of its name."""
    changed = set(_changed_settings(record, experiment))
    is_same_work = (record.task, record.inputs) == (experiment.task, experiment.inputs)
    only_length = is_same_work and changed <= set(LENGTHS)
    if only_length and (advice := advice_for_longer(run, record, experiment.config, local)):
        return advice
    earlier = "get its result" if run.result() else "resume it"
    advice = f"Use another --name, or use the earlier settings to {earlier}."
    if changed & set(LENGTHS) and record.task == experiment.task == PRETRAIN:
        advice += " To continue from a run's last step, see docs/training-longer.md."
    return advice


def _changed_settings(record: RunRecord, experiment: Experiment) -> dict[str, tuple[Any, Any]]:
    """Returns the stored and the new value of each defining setting that differs."""
    before, now = (DEFAULTS | identity_settings(each.settings) for each in (record, experiment))
    return {
        key: (before.get(key, "unset"), now.get(key, "unset"))
        for key in before | now
        if before.get(key, ...) != now.get(key, ...)
    }


def _describe_differences(record: RunRecord, experiment: Experiment) -> str:
    """Lists the settings and inputs in which an experiment differs from a stored run."""
    if record.task != experiment.task:
        return f"it is a run of {record.task}"
    changed = _changed_settings(record, experiment)
    keys = [f"{key} was {before} and is now {now}" for key, (before, now) in changed.items()]
    inputs = [
        f'its input "{name}" has changed'
        for name in sorted({*record.inputs, *experiment.inputs})
        if record.inputs.get(name) != experiment.inputs.get(name)
    ]
    shares = record.about.get("mixture", {})
    if shares and record.inputs.get("mixture") != experiment.inputs.get("mixture"):
        inputs.append(f"its --data was {','.join(f'{n}:{s:.4g}' for n, s in shares.items())}")
    return "; ".join(keys + inputs)


def code_version() -> str:
    """Returns the package's version, a hash of its source and, if known, the git commit.

    The hash is needed because a Ray job's upload has no .git, and edits have no commit.
    """
    package = Path(pipeline.__file__).parent
    sources = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".yaml"))
    version = f"{pipeline.__version__}+src.{fingerprint(list(map(file_checksum, sources)))[:8]}"
    if (package.parent / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "-C", str(package), "rev-parse", "--short=10", "HEAD"]
            commit = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            version += f".git.{commit.strip()}"
    return version
