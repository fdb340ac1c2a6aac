"""Streams the user's files and folder listings, so that their size does not matter."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from pipeline.data.images.decoding import BadImageError, require_file_size
from pipeline.data.sources.listing import Reject
from pipeline.data.sources.paths import candidate_paths, is_junk_file
from pipeline.errors import UsageError
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location, access_errors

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
    checksums = []
    for file in files:
        digest = hashlib.sha256()
        with access_errors(file, "read"), file.open() as content:
            while piece := content.read(2**20):
                digest.update(piece)
        checksums.append(digest.hexdigest())
    return fingerprint(checksums)


def read_image_file(folder: Location, name: str) -> bytes | Reject:
    """Returns the bytes of an image file under any spelling, or a reject if it cannot be read."""
    for file in candidate_paths(folder, name):
        try:
            if file.is_local:
                require_file_size(file.size())
            return file.read_bytes()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError):
            continue
        except BadImageError as error:
            return Reject(name, str(error))
        except OSError as error:
            if not file.is_local:  # an outage is not the image's fault
                raise
            return Reject(name, f"it cannot be read: {error.strerror}")
    return Reject(name, f"there is no such file under {folder}")


def visible_names(folder: Location) -> Iterator[str]:
    """Yields the names directly in a folder, in any order, without hidden and junk files.

    A missing folder yields nothing.
    """
    if not folder.is_local:
        yield from (name for name in folder.names() if not is_junk_file(name))
    elif folder.is_folder():
        with os.scandir(folder.path) as entries:
            yield from (entry.name for entry in entries if not is_junk_file(entry.name))


def visible_files(folder: Location) -> Iterator[str]:
    """Yields the relative paths below a folder, in any order, without hidden and junk files."""
    with access_errors(folder, "read"):
        if folder.is_local:
            yield from _walk(folder.path, "", ())
        else:
            yield from (path for path in folder.files() if not is_junk_file(path))


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
    """Yields the visible files below a local folder, following links but not cycles."""
    if (real := os.path.realpath(folder)) in above:  # a link to one of its own parent folders
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_junk_file(entry.name):
                continue
            if entry.is_dir():
                yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
            else:
                yield prefix + entry.name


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
