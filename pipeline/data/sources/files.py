"""Streams the user's files and folder listings, so that their size does not matter."""

import hashlib
import io
import logging
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import groupby, islice
from typing import TypeVar

from pipeline.data.images.decoding import SIGNATURE_BYTES, has_image_signature
from pipeline.data.sources.paths import is_image_name, is_junk_file
from pipeline.errors import UsageError
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location, access_errors

log = logging.getLogger(__name__)

READS_AT_ONCE = 32
MAX_LINE_CHARACTERS = 10_000_000

Item = TypeVar("Item")
Read = TypeVar("Read")

_UNDECODED = re.compile("[\0\udc80-\udcff]")


def text_lines(file: Location) -> Iterator[str]:
    """Yields a UTF-8 file's lines with their line ends, or raises UsageError at a bad line."""
    with (
        access_errors(file, "read"),
        io.TextIOWrapper(file.open(), "utf-8-sig", "surrogateescape", newline="") as text,
    ):
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), 1):
            if _UNDECODED.search(line):
                why = ": it holds a NUL byte" if "\0" in line else ""
                raise UsageError(
                    f"{file} line {number} is not UTF-8 text{why}. Save the file as UTF-8."
                )
            if len(line) == MAX_LINE_CHARACTERS:
                raise UsageError(
                    f"{file} line {number} is past the limit of {MAX_LINE_CHARACTERS:,} "
                    "characters. Put each row on a line of its own."
                )
            yield line


def identity_of(*files: Location) -> str:
    """Returns a fingerprint of the files' contents."""
    return fingerprint(list(map(checksum_of, files)))


def checksum_of(file: Location) -> str:
    """Returns the SHA-256 of a file of any size."""
    digest = hashlib.sha256()
    with access_errors(file, "read"), file.open() as content:
        while piece := content.read(2**20):
            digest.update(piece)
    return digest.hexdigest()


def visible_names(folder: Location) -> Iterator[str]:
    """Yields the names directly in a folder, in any order, without hidden and junk files.

    A missing folder yields nothing.
    """
    if not folder.is_local:
        yield from (name for name in folder.names() if not is_junk_file(name))
    elif folder.is_folder():
        with os.scandir(folder.path) as entries:
            yield from (entry.name for entry in entries if not is_junk_file(entry.name))


def visible_files(folder: Location, *, skip_locked: bool = False) -> Iterator[str]:
    """Yields the relative paths below a folder, in any order, without hidden and junk files.

    With `skip_locked`, a local folder that may not be listed gives a warning and not an error.
    """
    with access_errors(folder, "read"):
        if folder.is_local:
            yield from _walk(folder.path, "", (), skip_locked)
        else:
            yield from (path for path in folder.files() if not is_junk_file(path))


def without_repeats(folder: Location, paths: Iterable[str]) -> Iterator[str]:
    """Yields the paths below a folder, without those that links to folders make appear again.

    A file keeps its own path. One that lies outside the folder keeps the first that reaches it.
    """
    if not folder.is_local:
        yield from paths
        return
    top, first_paths = os.path.realpath(folder.path), dict[str, str]()
    for inner, own in groupby(paths, lambda path: path.rpartition("/")[0]):
        real = os.path.relpath(os.path.realpath(f"{top}/{inner}"), top)
        is_elsewhere = inner and is_junk_file(real)  # hidden, or starting with ".."
        if not inner or inner == (first_paths.setdefault(real, inner) if is_elsewhere else real):
            yield from own


def is_image_file(folder: Location, path: str) -> bool:
    """True if a file has an image suffix, or has no suffix of letters and starts like an image.

    DICOM files often have names such as `IM0001` and `1.2.840.17`.
    """
    if (is_named := is_image_name(path)) or posixpath.splitext(path)[1][1:].isalpha():
        return is_named
    file = folder / path
    if folder.is_local and not (os.path.isfile(file.path) and os.access(file.path, os.R_OK)):
        return False
    with access_errors(file, "read"):
        return bool(file.size()) and has_image_signature(file.read_range(0, SIGNATURE_BYTES))


def image_files(folder: Location, paths: Iterable[str]) -> Iterator[str]:
    """Yields those of the paths below a folder that are images."""
    checked = read_in_order(folder, partial(is_image_file, folder), paths)
    return (path for path, is_image in checked if is_image)


def file_sizes(folder: Location, paths: Iterable[str]) -> dict[str, int]:
    """Returns the size of each of these files below a folder. A broken link has the size 0."""
    with access_errors(folder, "read"):
        if not folder.is_local:
            listed = folder.files()
            return {path: listed.get(path, 0) for path in paths}
        top, sizes = folder.path, dict.fromkeys(paths, 0)
        for path in sizes:
            with suppress(FileNotFoundError):
                sizes[path] = os.path.getsize(f"{top}/{path}")
        return sizes


def _walk(folder: str, prefix: str, above: tuple[str, ...], skip_locked: bool) -> Iterator[str]:
    """Yields the visible files below a local folder. Links are followed, unless they lead up."""
    real = os.path.join(os.path.realpath(folder), "")
    if any(each.startswith(real) for each in above):
        return
    try:
        entries = os.scandir(folder)
    except PermissionError as error:
        if not skip_locked:
            raise
        log.warning("%s is left out: %s.", folder, error.strerror)
        return
    folders = []
    with entries:
        for entry in entries:
            if is_junk_file(entry.name):
                continue
            if entry.is_dir():
                folders.append(entry.name)
            else:
                yield prefix + entry.name
    for name in sorted(folders):
        yield from _walk(f"{folder}/{name}", f"{prefix}{name}/", (*above, real), skip_locked)


def read_in_order(
    folder: Location, read: Callable[[Item], Read], items: Iterable[Item]
) -> Iterator[tuple[Item, Read]]:
    """Yields each item with `read(item)`, in order.

    On object storage, a limited number of reads run in parallel.
    """
    unread = iter(items)
    if folder.is_local:
        yield from ((item, read(item)) for item in unread)
        return
    with ThreadPoolExecutor(READS_AT_ONCE) as readers:
        while group := list(islice(unread, READS_AT_ONCE)):
            yield from zip(group, readers.map(read, group), strict=True)
