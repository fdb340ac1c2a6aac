"""The `image_id` that an image gets in COCO's results format."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

from pipeline.captioning.inputs import Input
from pipeline.data.sources.coco_json import entries, read_json
from pipeline.data.sources.names import loose
from pipeline.errors import UsageError, first_few
from pipeline.storage import Location

ImageId = int | str

_COCO_NAME = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{1,15})", re.ASCII)


def ids_from_names(inputs: Sequence[Input]) -> list[ImageId]:
    """A dataset's own id, the number in a name like COCO's, or else the name. All differ."""
    ids: list[ImageId] = []
    for each in inputs:
        numbered = _COCO_NAME.fullmatch(PurePosixPath(each.name).stem)
        from_name = int(numbered[1]) if numbered else each.name
        ids.append(from_name if each.image_id is None else each.image_id)
    ids = _where_shared(ids, [each.label for each in inputs])
    return _where_shared(ids, [f"{each.label}#{n}" for n, each in enumerate(inputs)])


def ids_from_annotations(inputs: Sequence[Input], file: Location) -> list[ImageId]:
    """By the whole `file_name`, or else by its last part where only one image has that."""
    whole: dict[str, list[ImageId]] = {}
    last: dict[str, list[ImageId]] = {}
    for image in entries(file, read_json(file), "images", "id", "file_name"):
        path = _path(str(image["file_name"]))
        whole.setdefault(str(path), []).append(image["id"])
        last.setdefault(path.name, []).append(image["id"])
    paths = [_path(each.name) for each in inputs]
    found = [whole.get(str(path)) or last.get(path.name, []) for path in paths]
    uses = Counter(str(key) for own in found for key in own)
    if unmatched := [
        each.label
        for each, own in zip(inputs, found, strict=True)
        if len(own) != 1 or uses[str(own[0])] > 1
    ]:
        raise UsageError(
            f'{file} has no entry of its own in "images" for {first_few(unmatched)}. '
            "Give the annotation file of these images, or leave them out."
        )
    return [own[0] for own in found]


def _path(name: str) -> PurePosixPath:
    return PurePosixPath(loose(name))


def _where_shared(ids: list[ImageId], instead: list[str]) -> list[ImageId]:
    counts = Counter(map(str, ids))
    return [
        key if counts[str(key)] == 1 else other for key, other in zip(ids, instead, strict=True)
    ]
