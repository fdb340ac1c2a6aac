"""Keeps a command's output from replacing what the command reads."""

import os
from collections.abc import Iterable
from contextlib import suppress

from pipeline.errors import UsageError
from pipeline.io.storage import Location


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
