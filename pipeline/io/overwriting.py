"""Checks a command's output file before the work starts, and writes it whole or not at all."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.errors import UsageError, disk_full_errors, writing
from pipeline.io.storage import Location, access_errors


def is_same_place(first: Location, second: Location) -> bool:
    """True if both name one file or folder. Local ones may do so through a link."""
    if first.is_local and second.is_local:
        with suppress(OSError, ValueError):  # one of them does not exist
            return os.path.samefile(first.path, second.path)
    return str(first).rstrip("/") == str(second).rstrip("/")


def require_no_input(out: Location, inputs: Iterable[object]) -> None:
    """Raises UsageError if `out` is one of the locations or paths among the inputs."""
    for each in inputs:
        place = Location.parse(each) if isinstance(each, str | os.PathLike) else each
        if isinstance(place, Location) and is_same_place(out, place):
            raise UsageError(
                f"--out {out} is also an input, and would be overwritten. Name another file."
            )


def require_writable_file(out: Location) -> None:
    """Raises UsageError if `out` cannot be written. This comes first: the work may take hours."""
    with access_errors(out, "write"):
        if out.is_folder():
            raise UsageError(f"--out {out} is a folder. Name a file.")
        probe = out.parent / f".{out.name}.write-check"
        probe.write_bytes(b"")
        probe.delete()


@contextmanager
def staged_file(out: Location, name: str) -> Iterator[Path]:
    """Yields a temporary path of this name. Its file becomes `out` only if the block succeeds."""
    beside = Path(out.parent.path) if out.is_local else None
    if beside:
        beside.mkdir(parents=True, exist_ok=True)
    folder = tempfile.TemporaryDirectory(".partial", ".", beside)
    with folder, disk_full_errors(), writing(out):
        yield (path := Path(folder.name) / name)
        with access_errors(out, "write"):
            if beside:
                path.replace(out.path)
            else:
                out.upload(path)
