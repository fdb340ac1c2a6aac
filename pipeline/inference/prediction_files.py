"""Turns predictions into the text of a JSON, CSV or COCO results file, one image at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pipeline.data.image_set import Sample
from pipeline.inference.coco_ids import category_ids, image_ids
from pipeline.inference.image_model import Unreadable
from pipeline.inference.predictor import Prediction, Predictor
from pipeline.io.serialization import to_json
from pipeline.io.spreadsheets import csv_text
from pipeline.io.storage import Location

FORMAT_VERSION = 1
"""Of the JSON file. The other two formats are not ours."""

Rows = Iterable[tuple[int, Prediction]]
"""Predictions with their `image`, each after that image's position."""


def as_json(rows: Rows, run_name: str, unreadable: Unreadable) -> Iterator[str]:
    """Yields one object with the `run`, its `predictions`, and the images `unreadable` by then."""
    yield f'{{"format_version": {FORMAT_VERSION}, "run": {to_json(run_name)}, "predictions": '
    yield from _json_list(row for _, row in rows)
    yield f', "unreadable": {to_json(unreadable)}}}\n'


def as_csv(rows: Rows, predictor: Predictor) -> Iterator[str]:
    """Yields a line for each label or object. An image without objects gets only its name."""
    corners = ("x0", "y0", "x1", "y1") if predictor.kind == "detector" else ()
    yield csv_text([("image", "label", "score", *corners)])
    for _, row in rows:
        cells = [(each["label"], each["score"], *each.get("box", ())) for each in findings(row)]
        yield csv_text((row["image"], *each) for each in cells or [("",) * (2 + len(corners))])


def as_coco(
    rows: Rows, predictor: Predictor, images: Sequence[Sample], annotations: Location | None
) -> Iterator[str]:
    """Yields COCO's results format, with the ids of an annotation file if one is given."""
    ids = image_ids(images, annotations)
    numbers = {name: number for number, name in enumerate(predictor.classes, 1)}
    categories = category_ids(predictor.classes, annotations) if annotations else numbers

    def result(position: int, found: dict[str, Any]) -> dict[str, Any]:
        category = categories[found["label"]]
        item = {
            "image_id": ids[position],
            "category_id": category if annotations else found.get("category_id", category),
            "score": found["score"],
        }
        if "box" in found:
            left, top, right, bottom = found["box"]
            item["bbox"] = [left, top, right - left, bottom - top]
        return item | ({"segmentation": found["segmentation"]} if "segmentation" in found else {})

    yield from _json_list(
        result(position, found)
        for position, row in rows
        for found in findings(row)
        if found["label"] in categories
    )
    yield "\n"


def findings(row: Prediction) -> list[dict[str, Any]]:
    """Returns a prediction's objects, each class of a multi-label one, or its only label."""
    if "objects" in row:
        return list(row["objects"])
    scores = row.get("scores") or {row["label"]: row["score"]}
    return [{"label": label, "score": score} for label, score in scores.items()]


def _json_list(items: Iterable[object]) -> Iterator[str]:
    """Yields a JSON list with an item on each line."""
    yield "["
    for number, item in enumerate(items):
        yield (",\n" if number else "\n") + to_json(item)
    yield "\n]"
