"""Reads the captions and labels of COCO's JSON format, which iNaturalist shares.

`coco_boxes` reads the objects of such files.
"""

import json
import re
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from pipeline.data.image_set import Entry, ImageSet, Reject, Sample, Stream
from pipeline.data.sources.files import identity_of, visible_names
from pipeline.data.sources.paths import image_folder
from pipeline.data.sources.rows import caption_entries, flagged_caption
from pipeline.data.sources.source import Source
from pipeline.data.sources.split_names import SPLIT_WORDS
from pipeline.errors import UsageError
from pipeline.io.storage import Location, access_errors

T = TypeVar("T")

_CAPTIONS = re.compile(r"captions_(?P<label>(?P<split>.+?)(?P<year>\d{4})?)\.json", re.IGNORECASE)


class BadEntryError(Exception):
    """An entry of a file is invalid. The message continues a sentence that names the entry."""

    @staticmethod
    def of(entry: Mapping[str, Any], key: str, wanted: str) -> "BadEntryError":
        """Returns the error for an entry's key whose value is not what is `wanted`."""
        return BadEntryError(f'has the "{key}" {reprlib.repr(entry[key])}, which is not {wanted}')


def read_caption_root(source: Source) -> list[ImageSet]:
    """Reads the captions files of a COCO root. Of several years, the newest has the plain name."""
    files: dict[str, Location] = {}
    for folder in (source.place / "annotations", source.place):
        matches = filter(None, map(_CAPTIONS.fullmatch, sorted(visible_names(folder))))
        for match in sorted(matches, key=lambda match: match["year"] or "", reverse=True):
            name = SPLIT_WORDS.get(match["split"].lower(), match["split"].lower())
            files[match["label"].lower() if name in files else name] = folder / match[0]
        if files:
            return [_captions_set(name, source.at(files[name])) for name in source.select(files)]
    return []


def read_inaturalist(source: Source) -> list[ImageSet]:
    """Reads iNaturalist 2018. Its classes are named by their ids, as its names are anonymised."""
    root = source.place
    for folder in (root, root / "annotations"):
        train, val = (folder / f"{split}2018.json" for split in ("train", "val"))
        if train.is_file() and val.is_file():
            break
    else:
        return []
    content, identity = read_json(train), identity_of(train, val)
    ids = [id_text(category["id"]) for category in entries(train, content, "categories", "id")]
    classes, sets = dict(zip(ids, ids, strict=True)), []
    for split, file in (("train", train), ("val", val)):
        own = _label_entries(file, content if file == train else read_json(file), classes, root)
        names = [each.source for each in own if isinstance(each, Sample)]
        if not image_folder(names, [root]):
            example = f'no image "{names[0]}"' if names else "no labelled image"
            raise UsageError(f"{file}: {example} under {root}. Unpack the images there.")
        sets.append(ImageSet(split, file, f"{split} {identity}", own, tuple(classes)))
    return sets


def read_file(source: Source) -> list[ImageSet]:
    """Reads one file: its captions, the categories of each image, or just its images."""
    if source.need == "captions":
        return [_captions_set("", source)]
    file, content = source.place, read_json(source.place)
    names = file_names(file, content)
    folder = _find_images(source, list(names.values()))
    if source.need == "images":
        samples = [Sample(name, (), (), id_value(key), folder) for key, name in names.items()]
        return [ImageSet("", file, identity_of(file), samples)]
    classes = _class_names(file, content)
    own = _label_entries(file, content, classes, folder)
    return [ImageSet("", file, identity_of(file), own, tuple(dict.fromkeys(classes.values())))]


def _captions_set(name: str, source: Source) -> ImageSet:
    """Returns the set of one captions file, with the categories of a matching instances file."""
    source.uses("--images")
    file = source.place
    match = _CAPTIONS.fullmatch(file.name)
    instances = file.parent / f"instances_{match['label']}.json" if match else None
    if not (instances and instances.is_file()):
        return ImageSet(name, file, identity_of(file), Stream(partial(_captions, source, {})))
    content = read_json(instances)
    classes = _class_names(instances, content)
    own = Stream(partial(_captions, source, _classes_by_image(instances, content, classes)))
    names = tuple(dict.fromkeys(classes.values()))
    return ImageSet(name, file, identity_of(file, instances), own, names)


def _captions(source: Source, categories: Mapping[str, tuple[str, ...]]) -> list[Entry]:
    """Reads a captions file, and lists its images with their captions and these categories."""
    file, content = source.place, read_json(source.place)
    if isinstance(content, list):
        raise UsageError(
            f'{file} has no list "images", which COCO\'s format needs. If it is a list of images '
            "and captions, give that file itself."
        )
    names = file_names(file, content)
    captions: dict[str, list[str]] = defaultdict(list)
    lost: list[tuple[str, Reject]] = []
    for position, entry in enumerate(entries(file, content, "annotations", "image_id", "caption")):
        key, given = id_text(entry["image_id"]), entry["caption"]
        where, own = f"annotations[{position}] of {file.name}", captions[key]
        if flagged := flagged_caption("", entry, where, None):
            lost.append((key, flagged))
            continue
        for each in caption_entries("", given, where):
            if isinstance(each, Sample):
                own += each.captions
            else:
                lost.append((key, each))
    folder = _find_images(source, [name for key, name in names.items() if captions[key]])
    ids = {id_text(image["id"]): _whole_as_int(image["id"]) for image in content["images"]}
    found: list[Entry] = [
        Sample(name, tuple(captions[key]), categories.get(key, ()), ids[key], folder)
        for key, name in names.items()
    ]
    found += (replace(each, source=names[key], folder=folder) for key, each in lost if key in names)
    return found + _unlisted(file, captions, names, folder)


def _label_entries(
    file: Location, content: Any, classes: Mapping[str, str], folder: Location
) -> list[Entry]:
    """Lists the images of a file with their categories. `classes` has their names by id."""
    names, labels = file_names(file, content), _classes_by_image(file, content, classes)
    found: list[Entry] = [
        Sample(name, (), labels[key], folder=folder)
        if key in labels
        else Reject(name, "it has no label", folder=folder)
        for key, name in names.items()
    ]
    return found + _unlisted(file, labels, names, None)


def _unlisted(
    file: Location,
    annotated: Mapping[str, object],
    names: Mapping[str, str],
    folder: Location | None,
) -> list[Entry]:
    """Returns a reject for each annotated image id that the file's "images" lack."""
    reason = f'it is not in "images" of {file.name}'
    return [Reject(f"image id {k}", reason, folder=folder) for k in annotated if k not in names]


def _class_names(file: Location, content: Any) -> dict[str, str]:
    """Returns the categories' names by id, in the file's order."""
    listed = entries(file, content, "categories", "id", "name")
    return {id_text(category["id"]): category_name(category) for category in listed}


def _classes_by_image(
    file: Location, content: Any, classes: Mapping[str, str]
) -> dict[str, tuple[str, ...]]:
    """Returns the sorted classes of each annotated image id. `classes` has their names by id."""
    found = defaultdict(set)
    for entry in entries(file, content, "annotations", "image_id", "category_id"):
        if (key := id_text(entry["category_id"])) not in classes:
            raise UsageError(f'{file}: category {key} is not in "categories". Add it.')
        found[id_text(entry["image_id"])].add(classes[key])
    return {image: tuple(sorted(own)) for image, own in found.items()}


def _find_images(source: Source, names: list[str]) -> Location:
    """Returns the folder that holds a file's images, trying the usual places."""
    file, given = source.place, source.images
    match = _CAPTIONS.fullmatch(file.name)
    label = match["label"] if match else file.name.rpartition(".")[0].removeprefix("instances_")
    above = [given] if given else [file.parent.parent, file.parent]
    inner = (label, f"images/{label}", "images")
    places = [*filter(None, [given]), *(top / n for top in above for n in inner), *above[::-1]]
    if found := image_folder(names, places):
        return found
    # The folder exists but lacks the images that were tried. Each missing image becomes a reject.
    if places[0].is_folder() or not names:
        return places[0]
    remedy = "Pass the image folder with --images" if source.need == "captions" else "Put it there"
    raise UsageError(
        f'{file}: no image "{names[0]}" under {places[0]} or beside the file. {remedy}.'
    )


def read_json(file: Location) -> Any:
    """Parses a user's JSON file, or raises UsageError with the position of the mistake."""
    with access_errors(file, "read"):
        content = file.read_bytes()
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{file} line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
            "Fix it or, if it was cut short, fetch it again."
        ) from error
    except (UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{file} is not JSON text. Save it as UTF-8 JSON.") from error


def entries(file: Location, content: Any, section: str, *keys: str) -> Iterator[dict[str, Any]]:
    """Yields the objects of one list in a COCO-style file, checking that each has these keys."""
    if not isinstance(content, dict) or not isinstance(content.get(section), list):
        raise UsageError(f'{file} has no list "{section}". Give a file in COCO\'s format.')
    for position, entry in enumerate(content[section]):
        for key in keys:
            if not isinstance(entry, dict) or key not in entry:
                raise UsageError(
                    f'{file}: {section}[{position}] has no "{key}". Each entry of "{section}" '
                    f"needs {', '.join(keys)}."
                )
        yield entry


def parse_entries(
    file: Location, content: Any, section: str, keys: tuple[str, ...], read: Callable[[Any], T]
) -> Iterator[tuple[dict[str, Any], T]]:
    """Yields each entry of a list with `read(entry)`. A BadEntryError becomes a UsageError."""
    for position, entry in enumerate(entries(file, content, section, *keys)):
        try:
            yield entry, read(entry)
        except BadEntryError as error:
            raise UsageError(f"{file}: {section}[{position}] {error}. Fix that entry.") from error


def file_names(file: Location, content: Any) -> dict[str, str]:
    """Returns the images' file names by id, in the file's order."""
    names: dict[str, str] = {}
    for image in entries(file, content, "images", "id", "file_name"):
        key, name = id_text(image["id"]), str(image["file_name"])
        if names.setdefault(key, name) != name:
            raise UsageError(
                f'{file}: "{names[key]}" and "{name}" both have the id {key}. Give each image its '
                "own id."
            )
    if not names:
        raise UsageError(f'{file} lists no images. Fill its "images" list.')
    return names


def category_name(category: Mapping[str, Any]) -> str:
    """Returns the name of an entry in "categories", or its id if the name is null."""
    return id_text(category["id" if category["name"] is None else "name"])


def id_text(value: Any) -> str:
    """Returns an id as text. Exporters write 7 in one place, and "7" or 7.0 in another."""
    return str(_whole_as_int(value))


def id_value(text: str) -> int | str:
    """Returns an id as a number if it is one."""
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text


def _whole_as_int(value: Any) -> Any:
    """Returns 7 for 7.0, and any other value as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
