"""The ids that images and classes get in COCO's results format."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

from pipeline.data.image_set import Sample
from pipeline.data.sources.coco import entries, read_json
from pipeline.data.sources.paths import path_key
from pipeline.errors import UsageError, shortened_list
from pipeline.io.storage import Location

log = logging.getLogger(__name__)

ImageId = int | str

_COCO_NAME = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{1,15})", re.ASCII)


def image_ids(images: Sequence[Sample], annotations: Location | None = None) -> list[ImageId]:
    """Returns a unique id for each image: from a COCO annotation file, if one is given."""
    return _ids_from_annotations(images, annotations) if annotations else _ids_from_names(images)


def _ids_from_names(images: Sequence[Sample]) -> list[ImageId]:
    """Returns a unique id for each image.

    The id is the dataset's own, the number in a name like COCO's, or else the name.
    """
    ids: list[ImageId] = []
    for each in images:
        numbered = _COCO_NAME.fullmatch(PurePosixPath(each.source).stem)
        from_name = int(numbered[1]) if numbered else each.source.encode(errors="replace").decode()
        ids.append(from_name if each.image_id is None else each.image_id)
    ids = _replace_duplicates(ids, [each.path for each in images])
    return _replace_duplicates(ids, [f"{each.path}#{n}" for n, each in enumerate(images)])


def _ids_from_annotations(images: Sequence[Sample], file: Location) -> list[ImageId]:
    """Returns each image's id in a COCO annotation file.

    An image is matched by the whole `file_name`, or else by its last part if only one image has
    that.
    """
    whole: dict[str, list[ImageId]] = {}
    last: dict[str, list[ImageId]] = {}
    for image in entries(file, read_json(file), "images", "id", "file_name"):
        path = _comparable_path(str(image["file_name"]))
        whole.setdefault(str(path), []).append(image["id"])
        last.setdefault(path.name, []).append(image["id"])
    paths = [_comparable_path(each.source) for each in images]
    found = [whole.get(str(path)) or last.get(path.name, []) for path in paths]
    uses = Counter(str(key) for own in found for key in own)
    if unmatched := [
        each.path
        for each, own in zip(images, found, strict=True)
        if len(own) != 1 or uses[str(own[0])] > 1
    ]:
        raise UsageError(
            f'{file} has no entry of its own in "images" for {shortened_list(unmatched)}. '
            "Give the annotation file of these images, or leave them out."
        )
    return [own[0] for own in found]


def _comparable_path(name: str) -> PurePosixPath:
    """Returns a file name as a normalised path, for matching."""
    return PurePosixPath(path_key(name))


def _replace_duplicates(ids: list[ImageId], instead: list[str]) -> list[ImageId]:
    """Replaces each id that occurs more than once by the corresponding item of `instead`."""
    counts = Counter(map(str, ids))
    return [
        key if counts[str(key)] == 1 else other for key, other in zip(ids, instead, strict=True)
    ]


def _comparable_name(name: str) -> str:
    """Returns a class's name with single spaces and in one Unicode form, as training reads it."""
    return unicodedata.normalize("NFC", " ".join(name.split()))


def category_ids(classes: Sequence[str], file: Location) -> dict[str, ImageId]:
    """Returns the id of each class that a COCO annotation file has, matched by name or by id."""
    content = read_json(file)
    categories = list(entries(file, content, "categories", "id", "name"))
    annotated = entries(file, content, "annotations") if "annotations" in content else ()
    uses = Counter(str(each.get("category_id")) for each in annotated)
    # Roboflow adds an unused parent category, which may have the name of a real one.
    categories.sort(key=lambda each: uses[str(each["id"])])
    by_name = {_comparable_name(str(each["name"])): each["id"] for each in categories}
    by_name = {name: by_name[key] for name in classes if (key := _comparable_name(name)) in by_name}
    if not by_name:  # iNaturalist's classes are named by their ids
        by_name = {str(each["id"]): each["id"] for each in categories}
    # `detect` adds the id to a name that several categories share.
    with_id = {_comparable_name(f"{each['name']} {each['id']}"): each["id"] for each in categories}
    by_name = with_id | by_name
    missing = [name for name in classes if name not in by_name]
    if len(missing) == len(classes):
        raise UsageError(
            f'{file} has none of the classes {shortened_list(classes)} in "categories". Give an '
            "annotation file with these classes, or leave out --ids."
        )
    if missing:
        log.warning(
            "%s has no category %s, so those predictions are left out of the COCO results.",
            *(file, shortened_list(missing)),
        )
    return {name: by_name[name] for name in classes if name in by_name}
