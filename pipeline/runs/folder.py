"""The files under `runs/NAME/` and `studies/NAME/`."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, fields
from typing import Any

from pipeline.errors import DamagedError, UsageError, did_you_mean
from pipeline.io.secrets import redact
from pipeline.io.serialization import fingerprint, to_json
from pipeline.io.storage import Location, access_errors, is_plain_name, require_plain_name
from pipeline.recipes.keys import identity_settings

FORMAT_VERSION = 1
RECORD_VERSION = 2
"""Of `run.json`."""
RESERVED_NAMES = ("random", "imagenet")
_TRAINED_TOKENIZER, _GIVEN_TOKENIZER = "tokenizer.model", "tokenizer.json"

Row = dict[str, Any]
Result = dict[str, Any]


@dataclass(frozen=True)
class RunRecord:
    """The content of `run.json`: a run's task, settings and inputs. Written before step 1."""

    uid: str
    """Tells this run from any other that has had its name."""
    task: str
    recipe: str
    settings: dict[str, Any]
    inputs: dict[str, str]
    """A fingerprint of each input: with the defining settings, the run's identity."""
    about: dict[str, Any]
    """Facts for people that are no part of the identity: where the inputs were, the workers."""
    steps: int
    code_version: str
    started: float
    hashes_images: bool = False
    """False for a run that release 0.1.0 started: its `inputs` ignore the images' bytes."""

    @property
    def identity(self) -> str:
        """The hash that tells this run from runs with other settings or inputs."""
        return run_identity(self.task, self.settings, self.inputs)


def run_identity(task: str, settings: dict[str, Any], inputs: dict[str, str]) -> str:
    """Hashes a run's task, settings and inputs.

    The hash is known before the run starts, so stages that depend on the run can be named too.
    """
    return fingerprint([task, identity_settings(settings), inputs])


@dataclass(frozen=True)
class RunFolder:
    """Locates, reads and writes the files of one run."""

    storage: Location
    name: str

    def __post_init__(self) -> None:
        require_plain_name(self.name, "a run's name")

    @property
    def location(self) -> Location:
        """The run's folder."""
        return self.storage / "runs" / self.name

    @property
    def config(self) -> Location:
        """The file with the resolved settings, as a recipe."""
        return self.location / "config.yaml"

    @property
    def tokenizer(self) -> Location:
        """The run's Hugging Face tokenizer if it has one, and otherwise its SentencePiece model."""
        given = self.location / _GIVEN_TOKENIZER
        return given if given.is_file() else self.location / _TRAINED_TOKENIZER

    def write_tokenizer(self, content: bytes, *, is_hugging_face: bool) -> None:
        """Writes the tokenizer, and deletes one of the other kind that a failed start has left."""
        own, other = _TRAINED_TOKENIZER, _GIVEN_TOKENIZER
        if is_hugging_face:
            own, other = other, own
        (self.location / own).write_bytes(content)
        if (self.location / other).is_file():
            (self.location / other).delete()

    @property
    def backbone(self) -> Location:
        """The file with the backbone that the run returns."""
        return self.location / "backbone.safetensors"

    def missing_backbone_message(self) -> str | None:
        """Returns an error message if a finished run's backbone file is gone, else None."""
        if self.backbone.is_file():
            return None
        return (
            f"{self.backbone} is missing. Restore it, or delete the result.json beside it and "
            "repeat the run's command. If the run has no checkpoints, that trains it from step 0."
        )

    @property
    def model(self) -> Location:
        """The file with a pretraining run's whole model, head included."""
        return self.location / "model.safetensors"

    def early_model_step(self) -> int | None:
        """Returns the step of a finished run's model if it is before the last step, else None.

        The last checkpoint of such a run is the only copy of its last weights.
        """
        result = self.result() or {}
        step: int | None = result.get("model_step", result.get("backbone_step"))
        return None if step == result.get("step") else step

    def early_model_message(self) -> str | None:
        """Returns a note if a finished run's model is from before its last step, else None."""
        if (step := self.early_model_step()) is None:
            return None
        last = (self.result() or {})["step"]
        return (
            f'Using the model of step {step} of {last} of "{self.name}", where its probe '
            "was best. Its head is trained only that far."
        )

    @property
    def text_encoder(self) -> Location:
        """The run's copy of `adapt.text_encoder`."""
        return self.location / "text_encoder.safetensors"

    @property
    def search_head(self) -> Location:
        """The file with the head that joins the text encoder to the run's backbone."""
        return self.location / "search.safetensors"

    @property
    def compilation(self) -> Location:
        """The file with what `train.compile=auto` has chosen, and the timings behind it."""
        return self.location / "compilation.json"

    @property
    def checkpoints(self) -> Location:
        """The folder of the checkpoints."""
        return self.location / "checkpoints"

    @property
    def pictures(self) -> Location:
        """The folder of the attention maps or detection pictures."""
        return self.location / "pictures"

    @property
    def metrics(self) -> Location:
        """The file with one row of metrics per logged step."""
        return self.location / "metrics.jsonl"

    @property
    def logs(self) -> Location:
        """The folder of the log and the last error."""
        return self.location / "logs"

    @property
    def stop_request(self) -> Location:
        """The file whose existence stops a run early, at its next probe."""
        return self.location / "stop"

    def record(self) -> RunRecord | None:
        """Returns the content of `run.json`, or None if the run has not started."""
        stored = self._read("run.json", RECORD_VERSION)
        if stored is None:
            return None
        return RunRecord(**{f.name: stored[f.name] for f in fields(RunRecord) if f.name in stored})

    def write_record(self, record: RunRecord) -> None:
        """Writes `run.json`."""
        (self.location / "run.json").write_json(
            {"format_version": RECORD_VERSION} | redact(asdict(record))
        )

    def result(self) -> Result | None:
        """Returns the content of `result.json`, or None until the run has finished.

        Its paths into the storage are those of today, even if the storage has moved.
        """
        result = self._read("result.json", FORMAT_VERSION)
        stored_in = str((result or {}).get("backbone")).rpartition("/runs/")[0]
        if not (result and stored_in):
            return result
        moved = (f"{stored_in}/runs/", f"{stored_in}/generated/")
        return {
            key: str(self.storage / value.removeprefix(stored_in))
            if isinstance(value, str) and value.startswith(moved)
            else value
            for key, value in result.items()
        }

    def write_result(self, result: Result) -> Result:
        """Writes `result.json`, which marks the run as finished, and returns its content."""
        stored: Result = json.loads(to_json({"format_version": FORMAT_VERSION} | redact(result)))
        (self.location / "result.json").write_json(stored)
        return stored

    def rows(self) -> list[Row]:
        """Returns the rows of `metrics.jsonl` so far."""
        try:
            lines = self.metrics.read_bytes().splitlines()
        except FileNotFoundError:
            return []
        rows: list[Row] = []
        try:
            for line in lines:
                rows.append(json.loads(line))
        except ValueError as error:
            raise DamagedError(
                f"{self.metrics} is damaged at line {len(rows) + 1}. Delete that line."
            ) from error
        return rows

    def _read(self, name: str, newest: int) -> dict[str, Any] | None:
        """Returns the content of one of the run's JSON files, or None if it is absent.

        Secrets are removed, because release 0.1.0 stored them.
        """
        try:
            return dict(redact((self.location / name).read_versioned(newest)))
        except FileNotFoundError:
            return None


def named_run(storage: Location, name: str) -> RunFolder:
    """Returns the folder for a run name that the user chose. Refuses reserved names."""
    if name in RESERVED_NAMES:
        raise UsageError(f'"{name}" stands for a baseline backbone. Use another --name.')
    return RunFolder(storage, name)


def all_runs(storage: Location) -> list[RunFolder]:
    """Returns every run that has started in the storage."""
    runs = storage / "runs"
    return [
        RunFolder(storage, name)
        for name in runs.names()
        if is_plain_name(name) and (runs / name / "run.json").is_file()
    ]


def require_record(run: RunFolder) -> RunRecord:
    """Returns the record of a run that the user named. Raises UsageError if there is none."""
    with access_errors(run.storage, "read the storage"):
        record = run.record()
    if not record:
        hint = did_you_mean(run.name, (each.name for each in all_runs(run.storage)))
        raise UsageError(
            f'There is no run "{run.name}" in {run.storage}.{hint} `virtex status` lists the runs.'
        )
    return record


def metrics_poll_seconds(rows: int) -> float:
    """Returns how often to write or read a metrics file with so many rows.

    Object storage cannot append, so a longer file is transferred less often.
    """
    return 1 + rows / 500


@dataclass(frozen=True)
class StudyFolder:
    """Reads and writes `study.json`: the stages of a study's latest start, with their status."""

    storage: Location
    name: str

    def __post_init__(self) -> None:
        require_plain_name(self.name, "a study's name")

    @property
    def location(self) -> Location:
        """The study's folder."""
        return self.storage / "studies" / self.name

    def stages(self) -> list[dict[str, Any]]:
        """Returns the stored stages; none if the study has not started."""
        file = self.location / "study.json"
        return redact(file.read_versioned(FORMAT_VERSION)["stages"]) if file.is_file() else []

    def write_stages(self, stages: list[dict[str, Any]]) -> None:
        """Replaces the stored stages."""
        content = {"format_version": FORMAT_VERSION, "stages": redact(stages)}
        (self.location / "study.json").write_json(content)


def all_studies(storage: Location) -> list[StudyFolder]:
    """Returns every study in the storage."""
    return [StudyFolder(storage, n) for n in (storage / "studies").names() if is_plain_name(n)]
