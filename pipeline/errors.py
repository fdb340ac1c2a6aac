"""The exceptions that users see as a message without a traceback, and helpers to word them."""

from __future__ import annotations

import difflib
import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
_DISK_FULL = re.compile(
    rf"\[Errno ({errno.ENOSPC}|{errno.EDQUOT})\]|No space left on device|Disk quota exceeded"
    "|disk is full|No usable temporary directory|PytorchStreamWriter failed writing"
)
_NO_MEMORY = re.compile(
    "MemoryError|out of memory|(can't|Cannot|Unable to) allocate|bad_alloc|STATUS_ALLOC_FAILED"
)

_URL_START = re.compile(r"(?<![\w+.-])(?=[\w+.-]+://)")
# A user name and its colon. What follows the colon is not a port, and does not start a sentence.
# In github://org:repo@commit and git://folder:ref@file there is no password.
_USER = r"(?!git(?:hub)?:)[\w+.-]+://(?!\[)(?P<credentials>[^\s/:]*:(?!\d+[/?]|\s)"
CERTAIN_HOST = r"(?:(?:[\w.-]+\.[a-z]{2,}|\d+(?:\.\d+){3}|localhost)/|[\w.-]+:\d+\b|\[[\da-f:]+\])"
"""Matches the start of what can hardly be a part of a password or of a file's name."""
# A password may hold "@" and "/", and so may a path. The first pattern that fits decides.
_CREDENTIALS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_USER}.*)@(?={CERTAIN_HOST})",
        rf"{_USER}.*)@",
        r"https?://(?P<credentials>[^\s/?]+)@",  # a token in place of the user name
    )
]
_QUERY = re.compile(r"""(?:(://[^\n?]*)\?(?=[^\s"']*=)|(https?://[^\s?"']*)\?)[^\s"']+""")


class PipelineError(Exception):
    """A failure that an immediate retry will not fix. The exit status is 1.

    The message never shows a URL's password or signature.
    """

    def __init__(self, message: object = "") -> None:
        super().__init__(without_secrets(str(message)))


class UsageError(PipelineError):
    """A mistake in the user's arguments or files. The exit status is 2."""


class DamagedError(PipelineError):
    """A stored file is missing or differs from what was written."""


class WorkerLostError(Exception):
    """A worker failure that a restart from the last checkpoint may fix."""


@contextmanager
def disk_full_errors() -> Iterator[None]:
    """Turns a full disk or quota inside the block into a PipelineError with the remedy."""
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:
        if not (full := _cause_saying(_DISK_FULL, error)):
            raise
        file = getattr(full, "filename", None)
        where = f" while writing {file}" if file else ""
        raise PipelineError(
            f"The disk is full{where}. The stored files are intact. Free some space in the "
            f"storage, the cache or the temporary folder {temporary_folder()}, or point $TMPDIR at "
            "a larger disk. Then repeat the command."
        ) from error


def temporary_folder() -> str:
    """Returns the folder for temporary files. Unlike `tempfile`, this works if it is full."""
    return os.environ.get("TMPDIR") or "/tmp"


def is_out_of_memory(error: BaseException) -> bool:
    """True if an allocation failed, on the GPU or on the host."""
    return not isinstance(error, PipelineError) and bool(_cause_saying(_NO_MEMORY, error))


def _cause_saying(pattern: re.Pattern[str], error: BaseException | None) -> BaseException | None:
    """Returns the error, or the first of its causes, whose type or message fits the pattern.

    Torch, safetensors, SQLite and others report the system's errors in types of their own.
    """
    while error and not pattern.search(f"{type(error).__name__}: {error}"):
        error = error.__cause__ or error.__context__
    return error


@contextmanager
def writing(file: object) -> Iterator[None]:
    """Adds the file's name to a disk-full error inside the block, which the system omits."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_SPACE:
            error.filename = str(file)
        raise


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the nearest known name, or "" if none is near.

    The sentence starts with a space.
    """
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(typed.lower(), by_lower_case, n=1)
    return f' Did you mean "{by_lower_case[nearest[0]]}"?' if nearest else ""


def shortened_list(names: Iterable[str], limit: int = 8) -> str:
    """Joins the first `limit` names with commas, and says how many more there are."""
    listed = list(names)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def count_with_noun(count: int, thing: str) -> str:
    """Returns a count with its noun in the right number, such as "1 image" or "2,000 images"."""
    return f"{count:,} {thing}{'s' * (count != 1)}"


def without_secrets(text: str) -> str:
    """Returns the text without the credentials and query string of any URL in it."""
    return _QUERY.sub(r"\1\2", without_credentials(text)) if "://" in text else text


def without_credentials(text: str) -> str:
    """Returns the text without the `user:password@` of any URL in it."""
    return "".join(split_credentials(part)[0] for part in _URL_START.split(text))


def split_credentials(url: str) -> tuple[str, str]:
    """Returns a URL without its `user:password@`, and that `user:password` or "".

    Unlike `urlsplit`, this accepts a password whose special characters are not percent-encoded.
    """
    for pattern in _CREDENTIALS:
        if found := pattern.match(url):
            return url[: found.start("credentials")] + url[found.end() :], found["credentials"]
    return url, ""
