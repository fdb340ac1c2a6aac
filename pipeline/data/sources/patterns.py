"""Expands a quoted pattern, such as `s3://bucket/data/{000..331}.tar` or `data/*.parquet`."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice, takewhile

from braceexpand import braceexpand
from fsspec.utils import glob_translate

from pipeline.data.sources.files import visible_files, visible_names
from pipeline.errors import UsageError, shortened_list, without_secrets
from pipeline.io.storage import Location, access_errors

MAX_FILES = 1_000_000
MAX_BRACE_DEPTH = 50

_NUMBER_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\n?\}")
_LETTER_RANGE = re.compile(r"\{[A-Za-z]\.\.[A-Za-z](?:\.\.-?\d+)?\n?\}")


def matching_places(given: Sequence[str | Location]) -> list[Location]:
    """Returns what patterns with braces, `*` or `**` match. Any other path matches itself."""
    patterns = [each for each in given if isinstance(each, str) and _is_pattern(each)]
    shown = shortened_list(map(without_secrets, patterns), 3)
    too_many = UsageError(f"{shown} is past the limit of {MAX_FILES:,} files. Narrow its range.")
    if sum(map(count_expansions, patterns)) > MAX_FILES:
        raise too_many
    places = list(islice(chain.from_iterable(map(_matches, given)), MAX_FILES + 1))
    if len(places) > MAX_FILES:  # a `*` can match many
        raise too_many
    return list(dict.fromkeys(places))


def shared_folder(files: Sequence[Location]) -> tuple[Location, dict[str, Location]]:
    """Returns the deepest folder that the files share, and the files by their paths below it."""
    parts = [str(file).split("/") for file in files]
    levels = zip(*(each[:-1] for each in parts), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    folder = files[0]
    for _ in parts[0][shared:]:
        folder = folder.parent
    return folder, {"/".join(own[shared:]): file for own, file in zip(parts, files, strict=True)}


def _is_pattern(path: str) -> bool:
    """True if a path has braces or a star, and is not the name of a local file or folder."""
    place = Location.parse(path)
    exists = place.is_local and os.path.exists(place.path)
    return bool(re.search(r"[*{}]", str(place))) and not exists


def _matches(given: str | Location) -> Iterator[Location]:
    """Yields what one path or pattern matches."""
    if isinstance(given, Location):
        yield given
    elif not _is_pattern(given):
        yield Location.parse(given)
    else:
        for url in braceexpand(given, escape=False):
            yield from _with_stars(url)


def _with_stars(url: str) -> Iterator[Location]:
    """Yields what a pattern without braces matches, in the order of the names."""
    folder, below = Location.parse(url), list[str]()
    while "*" in str(folder) and folder.parent != folder:
        folder, below = folder.parent, [folder.name, *below]
    if not below:
        yield folder
        return
    pattern = "/".join(below)
    with access_errors(folder, "read"):
        deep = "/" in pattern or "**" in pattern
        paths = (visible_files if deep else visible_names)(folder) if folder.is_folder() else ()
        literal = re.sub(r"(?<=[^/])\*\*+|\*\*+(?=[^/])", "*", re.sub(r"([?\[])", r"[\1]", pattern))
        matching = sorted(filter(re.compile(glob_translate(literal)).match, paths))
    if not matching:
        raise UsageError(f"No file matches {folder / pattern}. Check the pattern.")
    yield from (folder / path for path in matching)


def count_expansions(pattern: str) -> int:
    """Returns how many names a brace pattern stands for, without expanding it.

    braceexpand itself builds every range in memory before it yields the first name.
    Raises UsageError if the braces do not pair up.
    """
    shown = without_secrets(pattern)
    starts: list[int] = []
    levels = [[1]]  # for each open brace, the count of each of its alternatives so far
    for position, character in enumerate(pattern):
        if character == "{":
            starts.append(position)
            levels.append([1])
            if len(starts) > MAX_BRACE_DEPTH:
                raise UsageError(f"{shown} nests over {MAX_BRACE_DEPTH} braces. Simplify it.")
        elif character == "," and starts:
            levels[-1].append(1)
        elif character == "}":
            if not starts:
                break
            alternatives = sum(levels.pop())
            levels[-1][-1] *= _range_length(pattern[starts.pop() : position + 1]) or alternatives
    else:
        if not starts:
            return levels[0][0]
    raise UsageError(f"{shown} has an unmatched brace. Add or remove one.")


def _range_length(braces: str) -> int | None:
    """Returns the length of a range such as `{00..99..3}` or `{a..f}`, or None for other braces."""
    if numbers := _NUMBER_RANGE.fullmatch(braces):
        first, last, step = (int(number or 1) for number in numbers.groups())
        return abs(last - first) // (step or 1) + 1
    return len(list(braceexpand(braces))) if _LETTER_RANGE.fullmatch(braces) else None
