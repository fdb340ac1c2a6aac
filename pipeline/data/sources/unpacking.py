"""Fetches and unpacks gzipped tars, which have no random access."""

from __future__ import annotations

import gzip
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.io.storage import Location

MAX_UNPACKED_BYTES = 50 * 10**9


class UnpackingError(Exception):
    """A gzipped tar cannot be unpacked. The message gives the reason."""


@contextmanager
def local_copy(file: Location) -> Iterator[Path]:
    """Yields a local path of the file, downloading it to a temporary folder if it is remote."""
    if file.is_local:
        yield Path(file.path)
        return
    with tempfile.TemporaryDirectory() as scratch:
        file.download(Path(scratch) / "download")
        yield Path(scratch) / "download"


def is_gzipped(path: Path) -> bool:
    """True if the file's content is gzip. The name is ignored, as `tar -czf 0.tar` is common."""
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def unpack(packed: Path, target: Path) -> None:
    """Decompresses a gzip file, or raises UnpackingError if it is damaged or too large."""
    try:
        with gzip.open(packed) as content, target.open("wb") as unpacked:
            while piece := content.read(2**20):
                unpacked.write(piece)
                if unpacked.tell() > MAX_UNPACKED_BYTES:
                    raise UnpackingError(f"it unpacks to over {MAX_UNPACKED_BYTES:,} bytes")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UnpackingError(str(error)) from error
