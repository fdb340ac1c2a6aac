"""What a dataset, a split, a run or a study may be called."""

from __future__ import annotations

import re

from pipeline.errors import (
    UsageError,
)


def is_plain_name(name: str) -> bool:
    """A name becomes a folder in storage, so it must not be a path or a pattern."""
    return bool(re.fullmatch(r"\w[\w.+=,-]*", name)) and len(name.encode()) <= 128


def require_plain_name(name: str, what: str) -> str:
    if not is_plain_name(name):
        raise UsageError(
            f'"{name}" cannot be {what}. Use up to 128 letters, digits and . _ - + = , '
            "starting with a letter or digit."
        )
    return name
