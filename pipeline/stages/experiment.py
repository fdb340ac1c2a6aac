"""A run's identity, and the record by which its name is held to it."""

import time
import uuid
from dataclasses import dataclass, replace
from typing import Any

from pipeline.config import Config
from pipeline.errors import UsageError
from pipeline.model.backbone_sources import BackboneSource
from pipeline.recipes.keys import DEFAULTS, Settings, defining, settings_of
from pipeline.recipes.resolve import as_recipe
from pipeline.runs.code_version import code_version
from pipeline.runs.folder import Result, RunFolder, RunRecord, run_identity


@dataclass(frozen=True)
class Experiment:
    """What a run is, known before anything is read in bulk."""

    task: str
    recipe: str
    config: Config
    inputs: dict[str, str]

    @property
    def settings(self) -> Settings:
        return settings_of(self.config, self.task)

    @property
    def identity(self) -> str:
        return run_identity(self.task, self.settings, self.inputs)

    @property
    def default_name(self) -> str:
        return f"{self.task}-{self.recipe}-{self.identity[:8]}"


def stored_result(experiment: Experiment, run: RunFolder) -> Result | None:
    """Refuses a name that belongs to another experiment."""
    record = run.record()
    if record and record.identity != experiment.identity:
        raise UsageError(
            f'Run "{run.name}" exists with another config: {_differences(record, experiment)}. '
            "Use another --name, or the earlier settings to resume it."
        )
    return run.result()


def open_run(experiment: Experiment, run: RunFolder, steps: int, about: dict[str, Any]) -> None:
    """Call it while holding the run's lease."""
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
        about=about,
        steps=steps,
        code_version=code_version(),
        started=time.time(),
    )
    if earlier := run.record():
        record = replace(record, uid=earlier.uid, started=earlier.started)
    run.write_record(record)


def about_backbone(source: BackboneSource) -> dict[str, Any]:
    """Of the backbone that a run starts from."""
    link = {"backbone_run": source.label} if source.kind == "run" else {}
    return {"backbone_kind": source.kind, "backbone_label": source.label, **link}


def _differences(record: RunRecord, experiment: Experiment) -> str:
    if record.task != experiment.task:
        return f"it is a run of {record.task}"
    before, now = (DEFAULTS | defining(each.settings) for each in (record, experiment))
    keys = [
        f"{key} was {before[key]} and is now {now[key]}"
        for key in DEFAULTS
        if before[key] != now[key]
    ]
    inputs = [
        f'its input "{name}" has changed'
        for name in sorted({*record.inputs, *experiment.inputs})
        if record.inputs.get(name) != experiment.inputs.get(name)
    ]
    shares = record.about.get("mixture", {})
    if shares and record.inputs.get("mixture") != experiment.inputs.get("mixture"):
        inputs.append(f"its --data was {','.join(f'{n}:{s:.4g}' for n, s in shares.items())}")
    return "; ".join(keys + inputs)
