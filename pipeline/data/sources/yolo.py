"""Reads YOLO's labels: a text file for each image, in the layout of Ultralytics or of Darknet.

The paths in a `data.yaml` or a list of images are often those of another machine. So each is looked
up by its end among the folder's files.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np

from pipeline.data.image_set import Boxes, ImageSet, Sample, Thing
from pipeline.data.sources.box_checks import require_plausible_boxes
from pipeline.data.sources.exports import MOST_UNKNOWN_FILES, ImageIndex, missing_images_error
from pipeline.data.sources.files import read_in_order, text_lines, visible_files
from pipeline.data.sources.paths import is_image_name, normalise_path, path_key
from pipeline.data.sources.rows import class_name
from pipeline.data.sources.source import Source
from pipeline.data.sources.split_names import SPLIT_WORDS, split_in_path
from pipeline.errors import UsageError, shortened_list
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location

YAML_SUFFIXES = (".yaml", ".yml")

_USUAL_YAML = re.compile(r"(.*/)?data(set)?\.ya?ml")
_NAMES_FILE = re.compile(r"(.*/)?(.*\.names|_darknet\.labels|(classes|labels)\.txt)", re.IGNORECASE)
_KIND_WORDS = re.compile(
    r"[-_ ]?((jpeg)?images?|imgs?|labels?|annotations?|yolo)[-_ ]?", re.IGNORECASE
)

Part = tuple[str, str]
"""A split's name, and the path of the folder or list that holds some of its images."""


@dataclass(frozen=True)
class _Settings:
    """What a `data.yaml`, or Darknet's `obj.data`, says."""

    path: str = ""
    values: Mapping[str, Any] = field(default_factory=dict)


def read_yolo_export(source: Source) -> list[ImageSet]:
    """Reads a folder with YOLO's label files, or the folder of a given `data.yaml`."""
    root, paths = source.place, sorted(visible_files(source.place))
    index = ImageIndex(root, paths)
    texts = [p for p in paths if p.lower().endswith(".txt") and not _NAMES_FILE.fullmatch(p)]
    label_of = _pair(index.paths, texts)
    if not label_of:
        if labels := [path for path in texts if "labels" in path.split("/")]:
            raise missing_images_error(root, labels, len(labels), "these YOLO labels describe")
        return []

    settings = _read_settings(root, list(source.listed) or paths)
    parts, notes = _listed_parts(root, settings, set(paths) - set(label_of.values()), index)
    listed, named = {p for own in parts.values() for p in own}, {split for split, _ in parts}
    folders = set(map(posixpath.dirname, label_of))
    for image in (path for path in index.paths if path not in listed):
        if (folder := posixpath.dirname(image)) in folders:
            split = split_in_path(folder)
            parts["unlisted" if (split or "train") in named else split, folder].append(image)
    used = {image for own in parts.values() for image in own}
    for what, own in (
        ("Images without a label file count as having no objects", used - set(label_of)),
        ("Images in folders without labels are not used", set(index.paths) - used),
        ("Label files without an image are not used", _orphans(root, texts, label_of)),
    ):
        notes += [f"{what}: {shortened_list(sorted(own), 3)}."] if own else []

    names_files = list(filter(_NAMES_FILE.fullmatch, paths))
    names_in, sets = cache(partial(_class_names, root, settings, names_files)), []
    has_keypoints = "kpt_shape" in settings.values
    for (split, origin), images in parts.items():
        files = {image: label_of.get(image) for image in images}
        if split != "test" or any(files.values()):
            sets.append(_read_part(root, split, origin, files, names_in, has_keypoints))
    return [replace(each, notes=tuple(notes)) for each in sets]


def _pair(images: Iterable[str], texts: Iterable[str]) -> dict[str, str]:
    """Returns the label file of each image that has one: in `labels/`, or else beside it."""
    by_key, label_of = defaultdict(list), {}
    for path in texts:
        by_key[_pairing_key(path)].append(path)
    for image in images:
        folder = posixpath.dirname(image)
        if own := by_key.get(_pairing_key(image)):
            label_of[image] = max(("labels/" in p, posixpath.dirname(p) == folder, p) for p in own)[
                2
            ]
    return label_of


def _pairing_key(path: str) -> tuple[str, ...]:
    """Returns what `images/train/a.jpg` shares with `labels/train/a.txt` and `train/a.txt`."""
    *folders, name = normalise_path(path).split("/")
    stem = posixpath.splitext(name)[0] if is_image_name(name) else re.sub(r"(?i)\.txt$", "", name)
    return (*filter(None, (_KIND_WORDS.sub("", each) for each in folders)), stem)


def _orphans(root: Location, texts: Iterable[str], label_of: Mapping[str, str]) -> set[str]:
    """Returns the label files without an image. Raises UsageError if they are the majority."""
    paired = set(label_of.values())
    keys = set(map(_pairing_key, paired))
    folders = set(map(posixpath.dirname, paired)) - {""}
    orphans = {
        path
        for path in texts
        if (posixpath.dirname(path) in folders or "labels" in path.split("/"))
        and _pairing_key(path) not in keys
    }
    if len(orphans) > len(paired):
        total = len(orphans) + len(paired)
        raise missing_images_error(root, sorted(orphans), total, "these YOLO labels describe")
    return orphans


def _read_settings(root: Location, paths: list[str]) -> _Settings:
    """Returns the one settings file among these paths, or raises UsageError if several are."""
    import yaml  # the GPU benchmarks run without it

    files = [path for path in paths if path.lower().endswith(YAML_SUFFIXES)]
    found = []
    for path in list(filter(_USUAL_YAML.fullmatch, files)) or files[:MOST_UNKNOWN_FILES]:
        try:  # the base loader keeps a class called "no" or "01" as text
            values = yaml.load((root / path).read_bytes(), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise UsageError(f"{root / path} is not valid YAML: {error}") from error
        if isinstance(values, dict) and ("names" in values or {"nc", "train"} <= set(values)):
            found.append(_Settings(path, values))
    for path in () if found else (path for path in paths if path.endswith(".data")):
        lines = (line.partition("=") for line in text_lines(root / path))
        found.append(_Settings(path, {key.strip(): value.strip() for key, _, value in lines}))
    if len(found) > 1:
        raise UsageError(
            f"{root} has several datasets: {shortened_list(each.path for each in found)}. Give "
            "one's YAML file or folder as --data."
        )
    return found[0] if found else _Settings()


def _listed_parts(
    root: Location, settings: _Settings, paths: set[str], index: ImageIndex
) -> tuple[dict[Part, list[str]], list[str]]:
    """Returns the images that the settings or lists like `train.txt` put into splits, and notes."""
    present = {"/".join(p.split("/")[:n]) for p in paths for n in range(1, p.count("/") + 2)}
    places, notes = list[Part](), []
    for key, given in settings.values.items():
        split = SPLIT_WORDS.get(key.lower())
        for name in (given if isinstance(given, list) else [given]) if split else ():
            if name in ("", "null", "~"):
                continue
            if found := next(_places_of(str(name), settings, present), None):
                places.append((str(split), found))
            elif split != "test":
                notes.append(f'{root / settings.path} has "{key}: {name}", which is not there.')
    for path in sorted(paths):
        found_list = re.fullmatch(r"(?:[^/]*/)?(?:autosplit_)?(\w+)\.txt", path)
        split = SPLIT_WORDS.get(found_list[1].lower()) if found_list else None
        if split and split not in dict(places):
            places.append((split, path))

    parts = defaultdict[Part, list[str]](list)
    for split, place in places:
        if place in paths:
            parts[split, place] = _listed_images(root, place, split, index)
        else:
            parts[split, place] = [path for path in index.paths if path.startswith(f"{place}/")]
    return parts, notes


def _places_of(name: str, settings: _Settings, present: Container[str]) -> Iterator[str]:
    """Yields the files and folders that a path in the settings could mean, the likeliest first."""
    beside = posixpath.dirname(settings.path)
    parts = normalise_path(posixpath.join(str(settings.values.get("path", "")), name)).split("/")
    for cut in range(len(parts)):
        for folder in (beside, ""):
            path = posixpath.normpath(posixpath.join(folder, *parts[cut:]))
            if path in present and split_in_path(name) in ("", split_in_path(path)):
                yield path


def _listed_images(root: Location, path: str, split: str, index: ImageIndex) -> list[str]:
    """Returns the images that a list names, or raises UsageError if one is missing."""
    names = [line.strip() for line in text_lines(root / path) if line.strip()]
    found = {name: index.find(path_key(name), path, split) for name in names}
    if missing := [name for name, own in found.items() if len(own) != 1]:
        raise missing_images_error(root, missing, len(found), f"{root / path} lists")
    return sorted({own[0] for own in found.values()})


def _class_names(
    root: Location, settings: _Settings, files: list[str], folder: str
) -> dict[str, str] | None:
    """Returns the names by number for a folder of labels, or None if nothing gives any.

    They are those of the settings, or else of the nearest of the `files` that list names.
    """
    names = settings.values.get("names")
    if not isinstance(names, list | dict):
        if not files:
            return None

        def nearness(path: str) -> tuple[int, bool, int]:
            shared = posixpath.commonprefix([posixpath.dirname(path).split("/"), folder.split("/")])
            return len(shared), str(names).endswith(posixpath.basename(path)), -path.count("/")

        names = "".join(text_lines(root / max(files, key=nearness))).rstrip().splitlines()
    numbered = names.items() if isinstance(names, dict) else enumerate(names)
    return {str(key): class_name(str(name)) or str(key) for key, name in numbered}


def _read_part(
    root: Location,
    split: str,
    origin: str,
    files: Mapping[str, str | None],
    names_in: Callable[[str], dict[str, str] | None],
    has_keypoints: bool,
) -> ImageSet:
    """Reads these images' label files. `names_in` returns the class names for a folder of them."""

    def lines_of(image: str) -> list[str]:
        return list(text_lines(root / path)) if (path := files[image]) else []

    labels, samples, contents = dict[tuple[str, str], int](), [], []
    for image, lines in read_in_order(root, lines_of, files):
        path, things = files[image] or "", dict[tuple[str, ...], Thing]()
        names = names_in(posixpath.dirname(path))
        for number, words in enumerate((tuple(line.split()) for line in lines), 1):
            if not words or words[0].startswith("#"):
                continue
            try:
                thing = _parse_line(words[:5] if has_keypoints else words)
                if names is not None and str(thing.label) not in names:
                    raise ValueError(f"the {len(names)} class names, from 0, lack {thing.label}")
            except ValueError as error:
                raise UsageError(
                    f"{root / path} line {number} is not a YOLO label: {error}. A line has a "
                    "class's number, and then a box's centre, width and height, or a polygon's "
                    "points, as fractions of the image."
                ) from error
            key = str(thing.label)
            label = labels.setdefault((key, names[key] if names else key), len(labels))
            things[words] = replace(thing, label=label)  # a repeated line is one object
        boxes = Boxes(tuple(things.values()), frame="fractions")
        samples.append(Sample(image, folder=root, boxes=boxes))
        contents.append(fingerprint(list(things)))
    identity, place = fingerprint([list(labels), contents]), root / origin if origin else root
    classes, ids = tuple(name for _, name in labels), tuple(key for key, _ in labels)
    own = ImageSet(split, place, identity, samples, classes, class_ids=ids)
    require_plausible_boxes(own, "centre")
    return own


def _parse_line(words: tuple[str, ...]) -> Thing:
    """Returns a line's object, with its class's number as the label. Raises ValueError."""
    key, *values = map(float, words)
    if not (key.is_integer() and key >= 0):
        raise ValueError(f"it starts with {words[0]}")
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"it has {len(words)} numbers")
    if outside := [value for value in values if not -0.5 <= value <= 1.5]:
        raise ValueError(f"{outside[0]:g} is not a fraction, and may be in pixels or percent")
    if len(values) > 4:
        return Thing.of_polygons(int(key), [np.array(values)])
    x, y, width, height = values
    return Thing(int(key), (x - width / 2, y - height / 2, width, height))
