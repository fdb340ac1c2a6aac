"""A table of image names and captions, in any of its formats."""

import posixpath
from collections.abc import Iterator
from dataclasses import astuple
from functools import partial
from itertools import chain, islice
from pathlib import PureWindowsPath

from pipeline.data.sources.columns import Columns
from pipeline.data.sources.delimited import delimited_rows
from pipeline.data.sources.files import identity_of
from pipeline.data.sources.image_folder import image_folder, no_images
from pipeline.data.sources.listing import FileSplit, Listing, Sample
from pipeline.data.sources.records import json_rows, parquet_rows
from pipeline.data.sources.rows import Row, entries_of
from pipeline.digests import fingerprint
from pipeline.errors import UsageError
from pipeline.storage import Location

LOOKED_UP_ENTRIES = 2000

_READERS = {".jsonl": json_rows, ".ndjson": json_rows, ".parquet": parquet_rows}
_USUAL_FOLDERS = ("images", "Images", "Flicker8k_Dataset", "flickr30k-images", "flickr30k_images")


def table_split(name: str, file: Location, images: Location | None, columns: Columns) -> FileSplit:
    identity = fingerprint([identity_of(file), astuple(columns)])
    return FileSplit(name, file, identity, partial(_read, file, images, columns))


def table_rows(file: Location, columns: Columns) -> Iterator[Row]:
    suffix = posixpath.splitext(file.name)[1].lower()
    return _READERS.get(suffix, delimited_rows)(file, columns)


def _read(file: Location, images: Location | None, columns: Columns) -> Listing:
    entries = entries_of(table_rows(file, columns))
    first = list(islice(entries, LOOKED_UP_ENTRIES))
    if not (names := [entry.source for entry in first if isinstance(entry, Sample)]):
        raise UsageError(f"{file} names no images. Give it a row for each image and caption.")
    if "://" in names[0]:
        raise UsageError(
            f"{file} holds URLs, such as {names[0]}, and nothing is downloaded here. Fetch the "
            "images with a tool such as img2dataset and shard its tars, or give names that start "
            "from --images."
        )
    top = images or file.parent
    inner = (*_USUAL_FOLDERS, posixpath.splitext(file.name)[0])
    found = image_folder(names, [top, *(top / name for name in inner)])
    if not found and PureWindowsPath(names[0]).drive:
        raise UsageError(
            f"{file} holds whole Windows paths, such as {names[0]}. Cut them down to names that "
            "start from --images."
        )
    if not (folder := found or images):  # in a folder that was named, each is rejected by name
        raise no_images(file, names[0], top / "images")
    return Listing(folder, chain(first, entries))
