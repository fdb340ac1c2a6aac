"""Reads a folder of labelled images: class folders or tables, with or without split folders."""

import logging
import posixpath
import re
from collections.abc import Iterable
from dataclasses import replace

from pipeline.data.image_set import Entry, ImageSet, Reject, Sample
from pipeline.data.sources.caption_folders import stem_of
from pipeline.data.sources.files import file_sizes, image_files, without_repeats
from pipeline.data.sources.label_rows import NO_LABEL
from pipeline.data.sources.parquet import embedded_column, is_parquet_name
from pipeline.data.sources.paths import normalise_path
from pipeline.data.sources.rows import class_name
from pipeline.data.sources.source import Source
from pipeline.data.sources.split_names import SPLIT_WORDS, split_in_path, splits_of_folders
from pipeline.data.sources.tables import is_table_name, read_table_folder, table_rows
from pipeline.errors import UsageError, shortened_list
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location

log = logging.getLogger(__name__)

LABEL_LAYOUTS = (
    "Give a folder with a folder of images for each class, also under train/ and val/, or a table "
    'with the columns "image" and "label". iNaturalist needs train2018.json and val2018.json.'
)
_DOCUMENT_SUFFIXES = (".json", ".xml", ".yaml", ".yml", ".txt", ".md", ".py", ".ipynb")

Files = dict[str, bool]
"""The paths below a folder in order, and whether each is an image."""


def read_labelled_folder(source: Source) -> list[ImageSet]:
    """Reads the labels of a folder. Its tables come before its class folders."""
    paths = sorted(source.paths())
    parquet = next(filter(is_parquet_name, paths), None)
    if parquet and embedded_column(source.place / parquet, source.columns):
        return []  # it is laid out as on the Hugging Face hub, which another reader knows
    images = set(image_files(source.place, paths))
    return _read_folder(source, {path: path in images for path in paths}, "", ())


def _read_folder(
    source: Source, paths: Files, split: str, classes: tuple[str, ...]
) -> list[ImageSet]:
    """Reads a folder with these files. `split` is the one that it holds, if that is known.

    `classes` are those of the training split, if that has been read.
    """
    folder, inside = source.place, _image_folders(paths)
    tables = read_table_folder(source, list(paths))
    if tables and (own_sets := tables if split == "test" else _covering(tables, folder, paths)):
        return [replace(each, name=split or each.name) for each in own_sets]

    has_classes = len(inside) > 1 and not all(map(split_in_path, inside))
    is_flat = not has_classes and not any(
        "/" in path or is_table_name(path) for own in inside.values() for path in own
    )
    if is_flat and not tables and split in ("", "train"):
        for name in filter(is_table_name, paths):  # the error names the table's columns
            next(table_rows(folder / name, source.columns), None)

    is_bare = not any("/" not in path for path in _images(paths))
    if len(inside) == 1 and is_bare and _is_wrapper(*next(iter(inside.items())), split):
        ((name, own),) = inside.items()
        return _read_folder(source.at(folder / name), own, split, classes)
    if not split and (splits := _split_folders(folder, inside)):
        if others := [name for name in inside if name not in splits]:
            log.warning(
                "These folders are not used, because they are not named like a split: %s.",
                _listed(folder, others),
            )
        first, *rest = sorted(splits, key=lambda name: splits[name] != "train")
        sets = _read_folder(source.at(folder / first), inside[first], "train", ())
        for name in rest:
            below = source.at(folder / name)
            sets += _read_folder(below, inside[name], splits[name], sets[0].classes)
        return sets

    paths = {path: paths[path] for path in without_repeats(folder, paths)}
    inside = _image_folders(paths)
    if (
        inside
        and not (split or tables)
        and (unread := [p for p in paths if "/" not in p and is_table_name(p)])
    ):
        log.warning(
            "The classes are the names of the folders, and not labels in %s. To use a column "
            "of that table, give it as --data, with --label-column.",
            _listed(folder, unread),
        )
    if split in ("", "train"):
        _warn_of_shared_subfolders(folder, inside)
    classes = classes or tuple(sorted(set(filter(None, map(_class_of, inside)))))
    identity = fingerprint([classes, file_sizes(folder, paths)])
    return [ImageSet(split, folder, identity, _class_entries(folder, paths), classes)]


def _images(paths: Files) -> list[str]:
    """Returns the paths of the images."""
    return [path for path, is_image in paths.items() if is_image]


def _image_folders(paths: Files) -> dict[str, Files]:
    """Returns the files below each folder that holds an image, by the folder's name."""
    inside: dict[str, Files] = {}
    for name, _, below in (path.partition("/") for path in paths if "/" in path):
        inside.setdefault(name, {})[below] = paths[f"{name}/{below}"]
    return {name: own for name, own in sorted(inside.items()) if any(own.values())}


def _class_of(folder: str) -> str:
    """Returns the class that a folder's name stands for; none for one of unlabelled images."""
    return "" if folder.lower() in NO_LABEL else class_name(normalise_path(folder))


def _class_entries(folder: Location, paths: Files) -> list[Entry]:
    """Lists the images in class folders as samples, and what else could be an image as rejects."""
    labels = {name: (own,) for name in _image_folders(paths) if (own := _class_of(name))}
    images = [] if all(paths.values()) else _images(paths)
    stems = {stem_of(path) for path in images}
    names = set(map(posixpath.basename, stems))
    samples, rejects = list[Entry](), list[Entry]()
    for path, is_image in paths.items():
        label = labels.get(path.partition("/")[0])
        if is_image and label:
            samples.append(Sample(path, categories=label, folder=folder))
        elif is_image:
            rejects.append(Reject(path, "it is in no class folder", folder=folder))
        elif "/" in path and not (stem_of(path) in stems if label else _is_document(path, names)):
            rejects.append(Reject(path, "it is not named like an image", folder=folder))
    return samples + rejects


def _is_document(path: str, images: set[str]) -> bool:
    """True for a text or a table, and for an annotation that is named after one of the images."""
    is_text = is_table_name(path) or path.lower().endswith(_DOCUMENT_SUFFIXES)
    return is_text or posixpath.basename(stem_of(path)) in images


def _is_wrapper(name: str, paths: Files, split: str) -> bool:
    """True if a folder's only folder is what an archive unpacks to, as in `train/train/owl/`."""
    is_nested = all("/" in path for path in _images(paths))
    return not split or (is_nested and split_in_path(name) == split)


def _split_folders(root: Location, inside: dict[str, Files]) -> dict[str, str]:
    """Returns the split of each folder that is named after one; none if they are classes.

    A class may be called "train", but then its images lie directly in its folder.
    """
    splits = splits_of_folders(inside)
    nested = [n for n in splits if any("/" in path or is_table_name(path) for path in inside[n])]
    if any(splits[name] == "train" for name in nested):
        return splits
    plain = [name for name in splits if name.lower() in SPLIT_WORDS]
    if set(plain) & set(nested) or (plain and len(plain) == len(inside)):
        raise UsageError(
            f"{root} has {shortened_list(f'{name}/' for name in plain)}, but no train/ with a "
            f"folder for each class. {LABEL_LAYOUTS}"
        )
    return {}


def _covering(tables: list[ImageSet], folder: Location, paths: Files) -> list[ImageSet]:
    """Returns a folder's tables, with the images that they omit as rejects.

    Returns none if they list only a few of its images, labelled as by their folders.
    """
    labels = {sample.file: sample.categories for table in tables for sample in table.samples()}
    classes = {label for own in labels.values() for label in own} - set(SPLIT_WORDS)
    omitted, relabelled, agreeing = [], [], 0
    for path in _images(paths):
        parent = _class_of(posixpath.basename(posixpath.dirname(path)))
        if (own := labels.get(folder / path)) is None:
            omitted += [path] if split_in_path(posixpath.dirname(path)) != "test" else []
        elif any(parent in (cell, *re.split("[|;, ]+", cell)) for cell in own):
            agreeing += 1
        elif parent in classes:
            relabelled.append(path)
    files = shortened_list(dict.fromkeys(str(table.origin) for table in tables), 3)
    if len(omitted) > len(labels) == agreeing > 0:
        log.warning(
            "The classes are the names of the folders, because %s lists only %d of the %d images. "
            "To use just those, give the table in place of the folder.",
            *(files, len(labels), len(labels) + len(omitted)),
        )
        return []
    if len(omitted) > len(labels) and len(set(map(posixpath.dirname, omitted))) > 1:
        raise UsageError(
            f"{files} labels only {len(labels):,} of the {len(labels) + len(omitted):,} images of "
            f"{folder}. To use just those, give the table in place of the folder. To take the "
            "folders' names as the classes, move the table elsewhere."
        )
    if relabelled:
        raise UsageError(
            f"{files} and the class folders of {folder} disagree on the labels of "
            f"{_listed(folder, relabelled)}. To use the table, give it in place of the folder. To "
            "use the folders, move the table elsewhere."
        )
    names = {each.source for table in tables for each in table.rejects()}
    unlisted = [
        Reject(path, "no table gives it a label", folder=folder)
        for path in omitted
        if names.isdisjoint([path, posixpath.basename(path)])
    ]
    at = next((n for n, each in enumerate(tables) if each.name != "test"), 0)
    extended = replace(tables[at], entries=[*tables[at].entries, *unlisted])
    return [*tables[:at], extended, *tables[at + 1 :]]


def _warn_of_shared_subfolders(folder: Location, inside: dict[str, Files]) -> None:
    """Warns if the class folders all have the same folders inside, which may be the classes."""
    inner = [{p.partition("/")[0] for p in own if "/" in p} for own in inside.values()]
    shared = set.intersection(*inner) if len(inner) > 1 else set()
    if len(shared) > 1 and len(splits_of_folders(shared)) < len(shared):
        log.warning(
            "The classes are %s, and each has the folders %s. If those are the classes or the "
            "splits, arrange %s as train/CLASS/ and val/CLASS/.",
            *(shortened_list(inside), shortened_list(sorted(shared)), folder),
        )


def _listed(folder: Location, names: Iterable[str]) -> str:
    """Returns the first few of a folder's entries, for a message."""
    return shortened_list((str(folder / name) for name in names), 3)
