"""`virtex predict`: runs a finished run's classifier or detector on images."""

import io
import logging
import os
import pkgutil
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import starmap
from pathlib import PurePosixPath
from typing import Any

import torch

from pipeline.data.images.decoding import BadImageError
from pipeline.data.images.value_range import (
    AS_IN_0_1,
    Scaling,
    ValueRange,
    choose_range,
    parse_value_range,
)
from pipeline.data.sources.files import read_image_file
from pipeline.data.sources.label_tables import is_table_name, listed_images, read_labels
from pipeline.data.sources.paths import is_image_name
from pipeline.errors import PipelineError, UsageError, without_secrets
from pipeline.inference import zero_shot
from pipeline.inference.caption import require_writable_file
from pipeline.inference.captions import require_batch_size
from pipeline.inference.inputs import (
    Given,
    Input,
    ListedInputs,
    report_unreadable,
    sample_spans,
)
from pipeline.inference.prediction_files import (
    CocoFormat,
    CsvFormat,
    JsonFormat,
    PredictionFormat,
    staged_file,
)
from pipeline.inference.predictor import Prediction, Predictor, run_with_head
from pipeline.io.overwriting import is_same_place, require_no_input
from pipeline.io.progress import progress_bar
from pipeline.io.storage import Location, access_errors
from pipeline.recipes.keys import IMPORT, PRETRAIN
from pipeline.runs.folder import RunFolder, RunRecord, require_record
from pipeline.runtime import arguments
from pipeline.runtime.arguments import INFERENCE_BATCH_SIZE, PREDICTION_FORMATS, SHOWN_SCORE
from pipeline.task_table import TRANSFER_TASKS

log = logging.getLogger(__name__)

BATCH_SIZES = {"classifier": INFERENCE_BATCH_SIZE, "detector": 8}
MOST_RETURNED = 100_000
"""With `--out`, more labels and objects than this are in the file alone."""


def predict(
    run_name: str,
    storage: Location,
    images: Sequence[Given],
    *,
    labels: Sequence[str] = (),
    out: Location | None = None,
    file_format: str | None = None,
    draw: Location | None = None,
    min_score: float | None = None,
    ids: Location | None = None,
    batch_size: int | None = None,
    value_range: ValueRange | None = None,
) -> dict[str, Any]:
    """Predicts on the images, and writes the predictions to `out` and pictures to `draw`."""
    if not images:
        order = " Put them before --labels, which takes every argument after it." if labels else ""
        raise UsageError(f"Name the images or folders to predict on.{order}")
    require_batch_size(batch_size or 1)
    file_format = _choose_format(out, file_format, ids)
    for file in filter(None, (out, draw and draw / "picture.jpg")):
        require_writable_file(file)
    if out:
        require_no_input(out, [*images, *labels, ids])
    if draw:
        _warn_of_pictures_among_images(draw, images)
    run = run_with_head(storage, run_name)
    record = require_record(run)
    if not run.result():
        raise UsageError(f'Run "{run.name}" has not finished. Repeat its command, or wait for it.')
    inputs = _list_inputs(images)
    predictor = _open_predictor(run, record, labels)
    if min_score is not None and predictor.kind != "detector":
        raise UsageError("--min-score is for a detector's objects. Leave it out.")

    known = value_range or parse_value_range(predictor.data.value_range, "data.value_range")
    scaling = _choose_scaling(known, inputs, is_legacy=not (record.hashes_images or labels))
    size = batch_size or BATCH_SIZES[predictor.kind]
    job = _Job(predictor, inputs, size, scaling, min_score, draw)
    formats = {
        "json": lambda: JsonFormat(run.name),
        "csv": lambda: CsvFormat(predictor),
        "coco": lambda: CocoFormat(predictor, inputs, ids),
    }
    return {"run": run.name, "kind": predictor.kind} | _collect(job, out, formats[file_format]())


@dataclass(frozen=True)
class _Job:
    """A model, the images to run it on, and what to do with each prediction."""

    predictor: Predictor
    inputs: Sequence[Input]
    batch_size: int
    scaling: Scaling
    min_score: float | None
    pictures: Location | None

    def rows(self) -> Iterator[Prediction]:
        """Yields a row for each input: its prediction, or the `reason` why it cannot be read."""
        found = self.predictor.predict(self.inputs, self.batch_size, self.scaling)
        try:
            with progress_bar("Predicting", len(self.inputs)) as advance:
                for number, (image, own) in enumerate(zip(self.inputs, found, strict=True), 1):
                    if isinstance(own, str):
                        yield report_unreadable(image, own)
                    else:
                        kept = _with_min_score(own, self.min_score or 0)
                        yield {"image": image.label, **kept, **self._draw(number, image, own)}
                    advance(1)
        except torch.OutOfMemoryError as error:
            raise PipelineError(
                f"The GPU ran out of memory with a batch of {self.batch_size}. Lower --batch-size."
            ) from error

    def _draw(self, number: int, image: Input, prediction: Prediction) -> dict[str, str]:
        """Writes a prediction's picture if those were asked for, and returns its field."""
        if not self.pictures:
            return {}
        least = SHOWN_SCORE if self.min_score is None else self.min_score
        picture = self.predictor.draw(image.load(self.scaling), _with_min_score(prediction, least))
        picture.convert("RGB").save(content := io.BytesIO(), "JPEG", quality=90)
        stem = re.sub(r"[^\w-]+", "_", PurePosixPath(image.label).stem)[:50]
        # The number keeps a picture from overwriting the image, or another picture of that name.
        file = self.pictures / f"{number:05d}-{stem}.jpg"
        with access_errors(self.pictures, "write to"):
            file.write_bytes(content.getvalue())
        return {"picture": str(file)}


def _collect(job: _Job, out: Location | None, text: PredictionFormat) -> dict[str, Any]:
    """Runs the job, streams its rows to `out` if given, and returns the fields of the result."""
    kept: list[Prediction] | None = []
    unreadable, findings = [], 0
    with ExitStack() as stack:
        if file := stack.enter_context(staged_file(out)) if out else None:
            file.write(text.start())
        for position, row in enumerate(job.rows()):
            if "reason" in row:
                unreadable.append(row)
                continue
            if file:
                file.write(text.add(position, row))
                findings += len(row.get("objects") or row.get("scores") or [row])
            if kept is not None and findings <= MOST_RETURNED:
                kept.append(row)
            else:
                kept = None
        if len(unreadable) == len(job.inputs):
            raise UsageError("No image could be read, for the reasons above. Fix or replace them.")
        if file:
            file.write(text.end(unreadable))
    if job.pictures:
        log.info("Pictures: %s", job.pictures)
    images = len(job.inputs) - len(unreadable)
    written = {"out": str(out)} if out else {}
    return {"images": images, "predictions": kept, "unreadable": unreadable, **written}


def _warn_of_pictures_among_images(draw: Location, images: Sequence[Given]) -> None:
    """Warns if the pictures go into a folder of the images, where they pass for images."""
    for folder in (Location.parse(each) for each in images if isinstance(each, str | os.PathLike)):
        if is_same_place(draw, folder) or str(draw).startswith(f"{str(folder).rstrip('/')}/"):
            log.warning(
                "--draw %s is inside %s, so later commands will read the drawn pictures as input "
                "images.",
                *(draw, folder),
            )


def _choose_scaling(known: ValueRange | None, inputs: Sequence[Input], is_legacy: bool) -> Scaling:
    """Returns how to decode images of more than 8 bits: as the run did, or else by an estimate."""
    spans = sample_spans(inputs)
    if known or not is_legacy:
        return choose_range(known, spans, "the input", "--value-range LOW HIGH")
    if spans:
        log.warning(
            "The run is from release 0.1.0, which could turn images of more than 8 bits black or "
            "white. They are decoded that way here too, unless you set --value-range LOW HIGH."
        )
    return AS_IN_0_1


def _with_min_score(prediction: Prediction, least: float) -> Prediction:
    """Returns a detector's prediction without the objects that score lower."""
    if "objects" not in prediction:
        return prediction
    return prediction | {"objects": [o for o in prediction["objects"] if o["score"] >= least]}


def _choose_format(out: Location | None, given: str | None, ids: Location | None) -> str:
    """Returns the format of `out`: the given one, COCO's if there are ids, or its suffix's."""
    chosen = arguments.choice("format", given, PREDICTION_FORMATS) if given else None
    if not out:
        if ids or chosen not in (None, "json"):
            raise UsageError(f"{'--ids' if ids else '--format'} is for a file. Give --out FILE.")
        return "json"
    suffix = PurePosixPath(out.name).suffix.lower().removeprefix(".")
    if not (chosen or suffix in ("json", "csv")):
        raise UsageError(f"--out {out} ends in neither .json nor .csv. Rename it or set --format.")
    chosen = chosen or ("coco" if ids and suffix == "json" else suffix)
    if ids and chosen != "coco":
        raise UsageError("--ids is for COCO results. Leave it out, or give --format coco.")
    return chosen


def _open_predictor(run: RunFolder, record: RunRecord, labels: Sequence[str]) -> Predictor:
    """Loads a transfer run's model, or a pretraining run's for these labels."""
    if record.task in (PRETRAIN, IMPORT):
        if not labels:
            raise UsageError(
                f'"{run.name}" is a pretraining run, which knows no classes. Name them with '
                f"--labels, or train a classifier with `virtex transfer --backbone {run.name}`."
            )
        return zero_shot.load_predictor(run, _label_names(labels))
    entry = TRANSFER_TASKS.get(record.task)
    if not (entry and entry.predictor):
        raise UsageError(
            f'"{run.name}" is a run of {record.task}, which has no model to predict with. Name a '
            "classification or detection run, or a pretraining run with --labels."
        )
    if labels:
        raise UsageError(
            f'"{run.name}" is a run of {record.task}, which has its own classes. Leave out '
            "--labels, or name a pretraining run."
        )
    predictor: Predictor = pkgutil.resolve_name(entry.predictor)(run)
    return predictor


def _label_names(given: Sequence[str]) -> list[str]:
    """Returns the distinct labels that `--labels` gives: as words, or in one file."""
    names = list(dict.fromkeys(filter(None, map(str.strip, given))))
    origin = "--labels"
    if len(given) == 1:
        with access_errors(file := Location.parse(given[0]), "read"):
            if not file.is_file():
                raise UsageError(
                    f"--labels has one value, and there is no file {file}. Give two labels or "
                    "more with spaces between them, or a file with a label on each line."
                )
        names, origin = read_labels(file), str(file)
    elif paths := [n for n in names if ("/" in n or is_image_name(n)) and _is_path(n)]:
        raise UsageError(
            f'"{paths[0]}" is a path, and --labels takes every argument after it. Put the images '
            "and folders before --labels."
        )
    if len(names) < 2:
        raise UsageError(
            f"{origin} has fewer than two different labels. Give two or more; in a text file, one "
            "on each line."
        )
    return names


def _is_path(text: str) -> bool:
    """True for a URL, and for a local path that exists."""
    return "://" in text or (bool(text.strip("/")) and os.path.exists(text))


def _list_inputs(images: Sequence[Given]) -> Sequence[Input]:
    """Returns the inputs for images, folders, and tables that list images."""
    tables = list(map(_as_table, images))
    if not any(tables):
        return ListedInputs(images)
    inputs: list[Input] = []
    for each, table in zip(images, tables, strict=True):
        rows = listed_images(table).items() if table else None
        inputs += starmap(_listed_input, rows) if rows else ListedInputs([each])
    return inputs


def _as_table(given: Given) -> Location | None:
    """Returns the table that an argument names, or None if it names something else."""
    place = Location.parse(given) if isinstance(given, str | os.PathLike) else None
    if not (place and is_table_name(place.name)):
        return None
    with access_errors(place, "read"):
        return place if place.is_file() else None


def _listed_input(name: str, file: Location | None) -> Input:
    """Returns the input for a table's row, under the name that the table gives it."""

    def read() -> bytes:
        content = read_image_file(Location(file.base), file.relative) if file else None
        if isinstance(content, bytes):
            return content
        raise BadImageError(content.reason if content else "there is no such file")

    return Input(without_secrets(name), without_secrets(name), read)
