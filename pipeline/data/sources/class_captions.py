"""Reads a folder without sentences, in which the classes of the images serve as captions."""

import heapq
import logging
from contextlib import suppress
from dataclasses import replace

from pipeline.data.image_set import Entry, ImageSet, Reject, Sample
from pipeline.data.sources.class_folders import read_labelled_folder
from pipeline.data.sources.exports import MOST_UNKNOWN_FILES
from pipeline.data.sources.paths import is_image_name
from pipeline.data.sources.rows import Columns
from pipeline.data.sources.source import Source
from pipeline.data.sources.split_folders import by_split_folders
from pipeline.data.sources.tables import TABLE_FORMATS, read_table_folder, table_rows
from pipeline.data.sources.templates import Template
from pipeline.errors import UsageError, shortened_list
from pipeline.io.serialization import fingerprint

log = logging.getLogger(__name__)

_NO_CLASSES = ("images", "jpegimages")
"""The folders of this name lie beside masks or annotations."""


def read_class_captions(source: Source) -> list[ImageSet]:
    """Reads class folders, or a folder's table of labels. A template calls the class `{label}`."""
    columns = Columns(source.columns.image, kinds=("image", "label"))
    labelled = replace(source, need="labels", columns=columns, split=None)
    listing = replace(labelled, need="images", columns=replace(columns, kinds=("image", "image")))
    if not (source.columns.template or read_table_folder(labelled)):
        for table in read_table_folder(listing):  # it may have captions under another name
            raise UsageError(
                f"{table.origin} lists images, and has no column named like a caption. Pass "
                '--caption-column or --caption-template, where "{label}" is an image\'s folder.'
            )
    try:
        sets = read_labelled_folder(labelled)
    except UsageError as error:
        raise UsageError(f"{source.place} holds no captions. As for classes: {error}") from error
    classes = sets[0].classes if sets else ()
    if len(classes) < 2 or any(name.lower() in _NO_CLASSES for name in classes):
        return []
    template = source.columns.template or Template("{label}")
    if others := [name for name in template.columns if name.lower() not in ("label", "class")]:
        raise UsageError(
            f'{source.place} has no table with the column "{others[0]}" of --caption-template. '
            "Give that table in place of the folder, or write {label} for an image's class."
        )
    if not source.columns.template and (file := _file_of_captions(source)):
        raise UsageError(
            f"{source.place / file} has captions. Give it in place of the folder, or pass "
            '--caption-template "{label}" to take the classes as the captions.'
        )
    source.uses("--caption-template")
    log.info("The captions are made from the classes: %s.", shortened_list(classes))
    return [
        ImageSet(
            each.name,
            each.origin,
            fingerprint([each.identity, template]),
            [_captioned(entry, template) for entry in each.entries],
        )
        for each in by_split_folders(labelled, sets)
    ]


def _file_of_captions(source: Source) -> str | None:
    """Returns a file near the top of a folder that is named or laid out as a table of captions."""
    paths = (path for path in source.paths() if path.count("/") < 2)
    files = (path for path in paths if path.lower().endswith(tuple(TABLE_FORMATS)))
    for path in heapq.nsmallest(MOST_UNKNOWN_FILES, files, lambda path: ("/" in path, path)):
        with suppress(UsageError):
            if "caption" in path.lower() or any(table_rows(source.place / path, source.columns)):
                return path
    return None


def _captioned(entry: Entry, template: Template) -> Entry:
    """Returns an image with its classes as its caption. An image in no class gets none."""
    if isinstance(entry, Reject):
        is_image = entry.folder and is_image_name(entry.source)
        return Sample(entry.source, folder=entry.folder) if is_image else entry
    caption = template.fill([list(entry.categories)] * len(template.columns))
    return Sample(entry.source, (caption,) if caption else (), folder=entry.folder)
