"""One entry of a COCO or LVIS file, checked and turned into a record."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.storage import Location
from pipeline.transfer.detection.dataset import Mask, Record, Thing


class BadEntryError(Exception):
    """The message continues a sentence that names the entry."""


def id_text(value: Any) -> str:
    """Exporters write 7 in one place, and "7" or 7.0 in another."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def frequency(category: Mapping[str, Any]) -> str:
    if category["frequency"] not in ("r", "c", "f"):
        raise _bad(category, "frequency", '"r", "c" or "f"')
    return str(category["frequency"])


def coco_image(folder: Location, image: Mapping[str, Any]) -> Record:
    return Record(folder / str(image["file_name"]).replace("\\", "/"), (), _size(image))


def lvis_image(root: Location, labels: Mapping[str, int], image: Mapping[str, Any]) -> Record:
    """Only the URL says which of COCO's folders has it. v0.5's `file_name` is the one of 2014."""
    path = str(image["coco_url"]).split("/")[-2:]
    if len(path) < 2 or not all(path):
        raise _bad(image, "coco_url", "a URL that ends in a folder and a file")

    def classes(key: str) -> tuple[int, ...]:
        if not isinstance(image[key], list) or any(id_text(i) not in labels for i in image[key]):
            raise _bad(image, key, 'a list of ids from "categories"')
        return tuple(labels[id_text(each)] for each in image[key])

    absent, partly = classes("neg_category_ids"), classes("not_exhaustive_category_ids")
    return Record(root / "/".join(path), (), _size(image), absent, partly)


def thing(
    records: Mapping[str, Record], labels: Mapping[str, int], annotation: Mapping[str, Any]
) -> tuple[str, Thing]:
    """With its image's id."""
    image, category = id_text(annotation["image_id"]), id_text(annotation["category_id"])
    if image not in records:
        raise _bad(annotation, "image_id", 'an id from "images"')
    if category not in labels:
        raise _bad(annotation, "category_id", 'an id from "categories"')
    listed = annotation["bbox"]
    box = [_number(value) for value in listed] if isinstance(listed, list) else []
    if len(box) != 4 or not all(map(math.isfinite, box)):
        raise _bad(annotation, "bbox", "four numbers: left, top, width, height")
    left, top, width, height = box
    crowd = _number(annotation.get("iscrowd") or 0)
    if crowd not in (0, 1):
        raise _bad(annotation, "iscrowd", "0 or 1")
    area = _number(annotation.get("area"))
    if not area >= 0:  # absent, too
        area = max(width, 0) * max(height, 0)
    mask = _mask(annotation, records[image])
    return image, Thing(labels[category], (left, top, width, height), mask, area, bool(crowd))


def _size(image: Mapping[str, Any]) -> tuple[int, int]:
    for key in ("width", "height"):
        if not (_number(image[key]).is_integer() and _number(image[key]) >= 1):
            raise _bad(image, key, "a number of pixels")
    return int(_number(image["width"])), int(_number(image["height"]))


def _mask(annotation: Mapping[str, Any], record: Record) -> Mask | None:
    given = annotation.get("segmentation")
    if not given:
        return None
    if isinstance(given, dict):
        return _run_lengths(annotation, record)
    try:
        polygons = [np.asarray(polygon, dtype=np.float64) for polygon in given]
        if all(p.ndim == 1 and p.size % 2 == 0 and math.isfinite(p.sum()) for p in polygons):
            return [polygon for polygon in polygons if polygon.size >= 6] or None
    except (TypeError, ValueError):
        pass
    raise _bad(annotation, "segmentation", "a list of polygons, each [x, y, x, y, ...]")


def _run_lengths(annotation: Mapping[str, Any], record: Record) -> Mask:
    from pycocotools.mask import frPyObjects

    assert record.size
    width, height = record.size
    given, counts = annotation["segmentation"], annotation["segmentation"].get("counts")
    if given.get("size") == [height, width]:
        if isinstance(counts, str):
            return {"size": [height, width], "counts": counts}
        plain = isinstance(counts, list) and all(isinstance(n, int) and n >= 0 for n in counts)
        if plain and sum(counts) == width * height:
            return dict(frPyObjects(given, height, width))
    raise _bad(annotation, "segmentation", f"run lengths that cover the size [{height}, {width}]")


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _bad(entry: Mapping[str, Any], key: str, wanted: str) -> BadEntryError:
    return BadEntryError(f'has the "{key}" {reprlib.repr(entry[key])}, which is not {wanted}')
