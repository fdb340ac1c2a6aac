"""Reads and checks the objects in an annotation file of COCO's format, or of LVIS's."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np

from pipeline.data.image_set import Boxes, ImageSet, Mask, Sample, Thing
from pipeline.data.sources.box_checks import require_plausible_boxes
from pipeline.data.sources.coco import (
    BadEntryError,
    category_name,
    id_text,
    parse_entries,
    read_json,
)
from pipeline.data.sources.files import checksum_of
from pipeline.errors import UsageError
from pipeline.io.storage import Location

T = TypeVar("T")


def read_instances(name: str, file: Location, images: Location) -> ImageSet:
    """Reads one split of COCO, whose images lie in this folder."""
    keys = "file_name", "width", "height"
    return objects_set(name, file, read_json(file), keys, partial(_coco_image, images))


def read_lvis_split(name: str, file: Location, root: Location) -> tuple[ImageSet, tuple[str, ...]]:
    """Reads one split of LVIS in a COCO root, and each class's frequency: "r", "c" or "f"."""
    content = read_json(file)
    frequencies = _by_id(file, content, "categories", ("frequency",), _parse_frequency)
    labels = {key: label for label, key in enumerate(frequencies)}
    keys = "coco_url", "width", "height", "neg_category_ids", "not_exhaustive_category_ids"
    own = objects_set(name, file, content, keys, partial(_lvis_image, root, labels))
    return own, tuple(frequencies.values())


def objects_set(
    name: str,
    file: Location,
    content: Any,
    keys: tuple[str, ...],
    read_image: Callable[[Any], Sample],
    adjust: Callable[[Any, Thing], Thing] = lambda _, thing: thing,
) -> ImageSet:
    """Returns a file's images with their objects. Its identity is the file's checksum.

    Images and classes are in the order of their ids, as the evaluators take them. `read_image`
    reads an entry of "images", which must have the `keys`. `adjust` may change an entry's object.
    """
    classes = _by_id(file, content, "categories", ("name",), category_name)
    labels = {key: label for label, key in enumerate(classes)}
    samples = _by_id(file, content, "images", keys, read_image)
    things: dict[str, list[Thing]] = {key: [] for key in samples}
    read_thing, needed = partial(_parse_thing, samples, labels), ("image_id", "category_id", "bbox")
    for entry, thing in parse_entries(file, content, "annotations", needed, read_thing):
        things[id_text(entry["image_id"])].append(adjust(entry, thing))
    own = [sample.with_things(things[key]) for key, sample in samples.items()]
    names = tuple(classes.values())
    images = ImageSet(name, file, checksum_of(file), own, names, class_ids=tuple(classes))
    require_plausible_boxes(images, "size")
    return images


def parse_size(image: Mapping[str, Any]) -> tuple[int, int]:
    """Returns an image entry's width and height."""
    for key in ("width", "height"):
        if not (_float_or_nan(image[key]).is_integer() and _float_or_nan(image[key]) >= 1):
            raise BadEntryError.of(image, key, "a number of pixels")
    return int(_float_or_nan(image["width"])), int(_float_or_nan(image["height"]))


def _by_id(
    file: Location, content: Any, section: str, keys: tuple[str, ...], read: Callable[[Any], T]
) -> dict[str, T]:
    """Returns `read(entry)` for each entry of a section, by id and in the order of the ids."""
    values: dict[str, T] = {}
    for entry, value in parse_entries(file, content, section, ("id", *keys), read):
        if (key := id_text(entry["id"])) in values:
            raise UsageError(f'{file}: two of its "{section}" have the id {key}. Change one.')
        values[key] = value
    if not values:
        raise UsageError(f'{file} lists no "{section}". Give a file that has some.')
    return {key: values[key] for key in sorted(values, key=lambda key: (len(key), key))}


def _parse_frequency(category: Mapping[str, Any]) -> str:
    """Returns an LVIS category's frequency group: "r", "c" or "f"."""
    if category["frequency"] not in ("r", "c", "f"):
        raise BadEntryError.of(category, "frequency", '"r", "c" or "f"')
    return str(category["frequency"])


def _coco_image(folder: Location, image: Mapping[str, Any]) -> Sample:
    """Returns the sample, still without objects, of an entry in COCO's "images"."""
    name = str(image["file_name"]).replace("\\", "/").lstrip("/")
    return Sample(name, folder=folder, boxes=Boxes(size=parse_size(image)))


def _lvis_image(root: Location, labels: Mapping[str, int], image: Mapping[str, Any]) -> Sample:
    """Returns the sample, still without objects, of an entry in LVIS's "images".

    Only the URL says which of COCO's folders has the file. The `file_name` of v0.5 is that of COCO
    2014.
    """
    path = str(image["coco_url"]).split("/")[-2:]
    if len(path) < 2 or not all(path):
        raise BadEntryError.of(image, "coco_url", "a URL that ends in a folder and a file")

    def classes(key: str) -> tuple[int, ...]:
        if not isinstance(image[key], list) or any(id_text(i) not in labels for i in image[key]):
            raise BadEntryError.of(image, key, 'a list of ids from "categories"')
        return tuple(labels[id_text(each)] for each in image[key])

    absent, partly = classes("neg_category_ids"), classes("not_exhaustive_category_ids")
    return Sample("/".join(path), folder=root, boxes=Boxes((), parse_size(image), absent, partly))


def _parse_thing(
    samples: Mapping[str, Sample], labels: Mapping[str, int], annotation: Mapping[str, Any]
) -> Thing:
    """Returns the object of an entry in "annotations"."""
    image, category = id_text(annotation["image_id"]), id_text(annotation["category_id"])
    if image not in samples:
        raise BadEntryError.of(annotation, "image_id", 'an id from "images"')
    if category not in labels:
        raise BadEntryError.of(annotation, "category_id", 'an id from "categories"')
    listed = annotation["bbox"]
    box = [_float_or_nan(value) for value in listed] if isinstance(listed, list) else []
    if len(box) != 4 or not all(map(math.isfinite, box)):
        raise BadEntryError.of(annotation, "bbox", "four numbers: left, top, width, height")
    left, top, width, height = box
    crowd = _float_or_nan(annotation.get("iscrowd") or 0)
    if crowd not in (0, 1):
        raise BadEntryError.of(annotation, "iscrowd", "0 or 1")
    area = _float_or_nan(annotation.get("area"))
    if not area >= 0:  # absent, too
        area = max(width, 0) * max(height, 0)
    mask = _parse_mask(annotation, samples[image].boxes.size)
    return Thing(labels[category], (left, top, width, height), mask, area, bool(crowd))


def _parse_mask(annotation: Mapping[str, Any], size: tuple[int, int] | None) -> Mask | None:
    """Returns an annotation's polygons or run-length mask, or None if it has neither."""
    given = annotation.get("segmentation")
    if not given:
        return None
    if isinstance(given, dict):
        return _parse_run_lengths(annotation, size)
    try:
        polygons = [np.asarray(polygon, dtype=np.float64) for polygon in given]
        if all(p.ndim == 1 and p.size % 2 == 0 and math.isfinite(p.sum()) for p in polygons):
            return [polygon for polygon in polygons if polygon.size >= 6] or None
    except (TypeError, ValueError):
        pass
    raise BadEntryError.of(annotation, "segmentation", "a list of polygons, each [x, y, x, y, ...]")


def _parse_run_lengths(annotation: Mapping[str, Any], size: tuple[int, int] | None) -> Mask:
    """Returns an annotation's run-length mask in compressed form."""
    from pycocotools.mask import frPyObjects

    if not size:
        raise BadEntryError('has run lengths, and its image has no "width" and "height"')
    width, height = size
    given, counts = annotation["segmentation"], annotation["segmentation"].get("counts")
    if given.get("size") == [height, width]:
        if isinstance(counts, str):
            return {"size": [height, width], "counts": counts}
        plain = isinstance(counts, list) and all(isinstance(n, int) and n >= 0 for n in counts)
        if plain and sum(counts) == width * height:
            return dict(frPyObjects(given, height, width))
    raise BadEntryError.of(
        annotation, "segmentation", f"run lengths that cover the size [{height}, {width}]"
    )


def _float_or_nan(value: Any) -> float:
    """Returns the value as a float, or NaN if it is not a number."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
