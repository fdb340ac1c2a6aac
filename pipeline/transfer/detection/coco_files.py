"""`coco`'s and `lvis`'s data: finding the two JSON files, and reading them into records."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from pipeline.data.sources.coco_json import entries, read_json
from pipeline.data.sources.files import identity_of
from pipeline.errors import UsageError, first_few
from pipeline.storage import Location, explained_access
from pipeline.transfer.detection import coco_entries
from pipeline.transfer.detection.dataset import Dataset, Record, Split, Thing, trainable

T = TypeVar("T")


@dataclass(frozen=True)
class Annotations:
    split: Split
    categories: dict[str, str]
    """Names by id, in the order of the labels."""
    frequencies: tuple[str, ...]


def read_coco(root: Location) -> Dataset:
    files = [root / f"annotations/instances_{split}2017.json" for split in ("train", "val")]
    with explained_access(root, "read"):
        missing = [str(file) for file in files if not file.is_file()]
    if missing:
        raise UsageError(
            f"{root} is not COCO 2017: there is no {' and no '.join(missing)}. Give the folder "
            "that holds annotations/, train2017/ and val2017/."
        )
    train = read_annotations(files[0], root / "train2017", lvis=False)
    return _dataset(train, read_annotations(files[1], root / "val2017", lvis=False), files)


def read_lvis(root: Location) -> Dataset:
    version, files = _newest_lvis(root)
    train, val = (read_annotations(file, root, lvis=True) for file in files)
    return replace(_dataset(train, val, files), about={"lvis_version": version})


def _newest_lvis(root: Location) -> tuple[str, list[Location]]:
    found: dict[tuple[str, str], Location] = {}
    with explained_access(root, "read"):
        for folder in (root / "annotations", root):
            for name in folder.names():
                if match := re.fullmatch(r"lvis_(.+)_(train|val)\.json", name):
                    found[match[1], match[2]] = folder / name
    whole = [version for version, split in found if split == "train" and (version, "val") in found]
    if not whole:
        only = f" It has only {first_few(file.name for file in found.values())}." if found else ""
        raise UsageError(
            f"{root} is not LVIS: expected lvis_v1_train.json and lvis_v1_val.json (or both of "
            f"v0.5) there or in {root / 'annotations'}.{only} Put them beside COCO's train2017/ "
            "and val2017/."
        )
    return max(whole), [found[max(whole), split] for split in ("train", "val")]


def _dataset(train: Annotations, val: Annotations, files: list[Location]) -> Dataset:
    if differing := sorted(train.categories.items() ^ val.categories.items()):
        raise UsageError(
            f"{files[0]} and {files[1]} differ in their categories: "
            f"{first_few((f'{key} {name}' for key, name in differing), 4)}. List the same in both."
        )
    usable, left_out = trainable(train.split, masks=True)
    uses = Counter(val.categories.values())
    classes = tuple(
        name if uses[name] == 1 else f"{name} {k}" for k, name in val.categories.items()
    )
    return Dataset(
        classes, usable, val.split, left_out, partial(identity_of, *files), val.frequencies
    )


def read_annotations(file: Location, images: Location, *, lvis: bool) -> Annotations:
    """Images and classes are numbered in the order of their ids, as the evaluators take them."""
    content = read_json(file)

    def by_id(section: str, keys: tuple[str, ...], read: Callable[[Any], T]) -> dict[str, T]:
        values: dict[str, T] = {}
        for position, entry in enumerate(entries(file, content, section, "id", *keys)):
            key = coco_entries.id_text(entry["id"])
            if key in values:
                raise UsageError(f'{file}: two of its "{section}" have the id {key}. Change one.')
            values[key] = _explained(read, entry, file, section, position)
        if not values:
            raise UsageError(f'{file} lists no "{section}". Give a file that does.')
        return {key: values[key] for key in sorted(values, key=lambda key: (len(key), key))}

    names = by_id("categories", ("name",), lambda category: str(category["name"]))
    labels = {key: label for label, key in enumerate(names)}
    frequencies: Mapping[str, str] = {}
    if lvis:
        frequencies = by_id("categories", ("frequency",), coco_entries.frequency)
        keys = "coco_url", "width", "height", "neg_category_ids", "not_exhaustive_category_ids"
        records = by_id("images", keys, partial(coco_entries.lvis_image, images, labels))
    else:
        read_image = partial(coco_entries.coco_image, images)
        records = by_id("images", ("file_name", "width", "height"), read_image)

    things: dict[str, list[Thing]] = {key: [] for key in records}
    read_thing = partial(coco_entries.thing, records, labels)
    annotations = entries(file, content, "annotations", "image_id", "category_id", "bbox")
    for position, entry in enumerate(annotations):
        key, thing = _explained(read_thing, entry, file, "annotations", position)
        things[key].append(thing)
    whole: list[Record] = [replace(each, things=tuple(things[k])) for k, each in records.items()]
    return Annotations(Split(whole, str(file)), names, tuple(frequencies.values()))


def _explained(
    read: Callable[[Any], T], entry: Any, file: Location, section: str, position: int
) -> T:
    try:
        return read(entry)
    except coco_entries.BadEntryError as error:
        raise UsageError(f"{file}: {section}[{position}] {error}. Mend it there.") from error
