"""`virtex predict`: runs a finished run's classifier or detector on images."""

import io
import logging
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from PIL import Image

from pipeline.data.sources.paths import is_image_name
from pipeline.data.sources.readers import Given, list_images
from pipeline.data.sources.tables import read_labels
from pipeline.errors import UsageError
from pipeline.inference.image_model import Unreadable, require_readable
from pipeline.inference.prediction_files import as_coco, as_csv, as_json, findings
from pipeline.inference.predictor import Prediction, load_predictor
from pipeline.io.overwriting import (
    is_same_place,
    require_no_input,
    require_writable_file,
    staged_file,
)
from pipeline.io.storage import Location, access_errors
from pipeline.runs.run import Run

log = logging.getLogger(__name__)

BATCH_SIZES = {"classifier": 32, "detector": 8}
SHOWN_SCORE = 0.5
"""Without `--min-score`, pictures and printed lines show the objects that score this or more."""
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
    value_range: Sequence[float] | None = None,
) -> dict[str, Any]:
    """Predicts on the images, and writes the predictions to `out` and pictures to `draw`."""
    if not images:
        order = " Put them before --labels, which takes every argument after it." if labels else ""
        raise UsageError(f"Name the images or folders to predict on.{order}")
    file_format = _choose_format(out, file_format, ids)
    for file in filter(None, (out, draw and draw / "picture.jpg")):
        require_writable_file(file)
    if out:
        require_no_input(out, [*images, *labels, ids])
    if draw:
        _warn_of_pictures_among_images(draw, images)
    run = Run.open(storage, run_name)
    predictor = load_predictor(run, _label_names(labels) if labels else ())
    if min_score is not None and predictor.kind != "detector":
        raise UsageError("--min-score is for a detector's objects. Leave it out.")
    samples = list_images(images)
    predictor = predictor.fitted_to(samples, value_range)
    size = batch_size or BATCH_SIZES[predictor.kind]
    returned: list[Prediction] | None = []
    unreadable: Unreadable = []

    def rows() -> Iterator[tuple[int, Prediction]]:
        nonlocal returned
        count = 0
        for position, found in predictor.map(samples, size, unreadable, progress="Predicting"):
            image = samples[position]
            row = {"image": image.path, **_with_min_score(found, min_score or 0)}
            if draw:
                shown = _with_min_score(found, SHOWN_SCORE if min_score is None else min_score)
                picture = predictor.draw(predictor.preprocessing.decode(image.read()), shown)
                row["picture"] = _save_picture(picture, draw, position + 1, image.path)
            count += len(findings(row)) or 1
            if out and count > MOST_RETURNED:
                returned = None
            if returned is not None:
                returned.append(row)
            yield position, row
        require_readable(len(samples) - len(unreadable))

    if out:
        text = {
            "json": as_json(rows(), run.name, unreadable),
            "csv": as_csv(rows(), predictor),
            "coco": as_coco(rows(), predictor, samples, ids),
        }[file_format]
        with (
            staged_file(out, "predictions") as path,
            path.open("w", encoding="utf-8", errors="replace", newline="") as written,
        ):
            written.writelines(text)
    else:
        deque(rows(), maxlen=0)
    if draw:
        log.info("Pictures: %s", draw)
    return {
        "run": run.name,
        "kind": predictor.kind,
        "images": len(samples) - len(unreadable),
        "predictions": returned,
        "unreadable": unreadable,
        **({"out": str(out)} if out else {}),
    }


def _save_picture(picture: Image.Image, folder: Location, number: int, name: str) -> str:
    """Writes the picture of an image's prediction, and returns its path."""
    picture.convert("RGB").save(content := io.BytesIO(), "JPEG", quality=90)
    stem = re.sub(r"[^\w-]+", "_", PurePosixPath(name).stem)[:50]
    # The number keeps a picture from overwriting the image, or another picture of that name.
    file = folder / f"{number:05d}-{stem}.jpg"
    with access_errors(folder, "write to"):
        file.write_bytes(content.getvalue())
    return str(file)


def _warn_of_pictures_among_images(draw: Location, images: Sequence[Given]) -> None:
    """Warns if the pictures go into a folder of the images, where they pass for images."""
    for folder in (Location.parse(each) for each in images if isinstance(each, str | os.PathLike)):
        if is_same_place(draw, folder) or str(draw).startswith(f"{str(folder).rstrip('/')}/"):
            log.warning(
                "--draw %s is inside %s, so later commands will read the drawn pictures as input "
                "images.",
                *(draw, folder),
            )


def _with_min_score(prediction: Prediction, least: float) -> Prediction:
    """Returns a detector's prediction without the objects that score lower."""
    if "objects" not in prediction:
        return prediction
    return prediction | {"objects": [o for o in prediction["objects"] if o["score"] >= least]}


def _choose_format(out: Location | None, chosen: str | None, ids: Location | None) -> str:
    """Returns the format of `out`: the given one, COCO's if there are ids, or its suffix's."""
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
