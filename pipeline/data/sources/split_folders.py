"""Keeps the images in `train/` and `val/` apart, where one table or listing describes them all."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from pipeline.data.image_set import Entry, ImageSet, Sample, Stream
from pipeline.data.sources.files import visible_names
from pipeline.data.sources.source import Source
from pipeline.data.sources.split_names import split_in_path, splits_of_folders
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location


def by_split_folders(
    source: Source, sets: list[ImageSet], *, is_folder: bool = True
) -> list[ImageSet]:
    """Divides a source's only set, if its images lie in `train/` and in another split's folder.

    A file that is named after a split, or given one with `--split`, stays whole.
    """
    place, whole = source.place, sets[0]
    if len(sets) > 1 or whole.name or whole.packs or source.need not in ("captions", "labels"):
        return sets
    if not is_folder and (source.split or split_in_path(place.name)):
        return sets
    depths = _split_depths(whole, place if is_folder else source.images or place.parent)
    if is_folder and any("." not in name and split_in_path(name) for name in visible_names(place)):
        depths.add(len(_parts(place)))  # the first image may lie in another folder
    return next(filter(None, (_divided(whole, depth) for depth in sorted(depths))), sets)


def _split_depths(whole: ImageSet, root: Location) -> set[int]:
    """Returns where the first image's path names a split, once it has left the root's."""
    first = next((entry for entry in whole.entries if isinstance(entry, Sample)), None)
    folders = _parts(first.file)[:-1] if first else []
    start = len(posixpath.commonprefix([folders, _parts(root)]))
    return {depth for depth in range(start, len(folders)) if split_in_path(folders[depth])}


def _divided(whole: ImageSet, depth: int) -> list[ImageSet]:
    """Returns the splits that the folders at this depth make; none if they make none."""
    folders = {_folder_at(depth, entry) for entry in whole.entries if isinstance(entry, Sample)}
    splits = splits_of_folders(folders - {""})
    found = set(splits.values())
    if "train" not in found or len(found) < 2 or set(splits) <= set(whole.classes):
        return []  # classes may have such names
    return [
        replace(
            whole,
            name=name,
            identity=fingerprint([whole.identity, name]),
            entries=Stream(partial(_entries_of_split, whole, depth, splits, name)),
        )
        for name in sorted(found, key=lambda name: (name != "train", name != "val", name))
    ]


def _parts(path: object) -> list[str]:
    """Returns the names along a path."""
    return posixpath.normpath(str(path).replace("\\", "/")).rstrip("/").split("/")


def _folder_at(depth: int, entry: Entry) -> str:
    """Returns the folder at this depth of an image's path, or "" if there is none."""
    folders = _parts(posixpath.join(str(entry.folder), entry.source))[:-1]
    return folders[depth] if depth < len(folders) else ""


def _entries_of_split(
    whole: ImageSet, depth: int, splits: dict[str, str], name: str
) -> Iterator[Entry]:
    """Yields the entries of a split. `train` takes those that lie in no split's folder."""
    return (each for each in whole.entries if splits.get(_folder_at(depth, each), "train") == name)
