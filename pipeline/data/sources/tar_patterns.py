"""Which of another tool's tars a pattern, a list or a folder stands for."""

import fnmatch
import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile

from braceexpand import braceexpand

from pipeline.data.sources.files import read_each
from pipeline.data.sources.listing import SourceSplit, TarListing
from pipeline.data.sources.names import is_litter
from pipeline.digests import fingerprint
from pipeline.errors import UsageError, without_secrets
from pipeline.storage import Location, explained_access

MAX_TARS = 1_000_000


def is_tar_name(name: str) -> bool:
    return name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def expand_patterns(patterns: Sequence[str]) -> tuple[Location, list[str]]:
    """The folder that they share, and the tars' paths in it."""
    for pattern in patterns:
        _refuse_credentials(pattern)
    urls = [str(tar) for pattern in patterns for tar in _matches(pattern)]
    levels = zip(*(url.split("/")[:-1] for url in urls), strict=False)
    folder = "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
    if folder.endswith(":/") or (not folder and not all(url.startswith("/") for url in urls)):
        raise UsageError("The tars lie in different buckets or storages. Make a dataset of each.")
    return Location.parse(folder or "/"), [url[len(folder) + 1 :] for url in urls]


def tar_split(name: str, folder: Location, tars: list[str], fields: tuple[str, ...]) -> SourceSplit:
    _refuse_credentials(folder.base)
    tars = sorted(set(tars))
    stamps = [stamp for _, stamp in read_each(folder, lambda tar: _stamp(folder / tar), tars)]
    identity = fingerprint([str(folder), tars, stamps, fields])
    return SourceSplit(name, folder, identity, partial(TarListing, folder, tars, fields))


def _refuse_credentials(url: str) -> None:
    if without_secrets(url) != url:
        raise UsageError(
            "The dataset records where the tars lie, so their URL cannot hold credentials or a "
            "query. Give the credentials in the environment."
        )


def _matches(pattern: str) -> Iterator[Location]:
    for url in _expanded(pattern):
        tar = Location.parse(url)
        if "*" not in tar.name:
            yield tar
            continue
        with explained_access(tar.parent, "read"):
            names = [name for name in tar.parent.names() if not is_litter(name)]
        if not (matching := fnmatch.filter(names, tar.name)):
            raise UsageError(f"No file matches {tar}. Check the pattern.")
        yield from (tar.parent / name for name in matching)


def _expanded(pattern: str) -> Iterator[str]:
    ranges = re.findall(r"\{(\d{1,30})\.\.(\d{1,30})", pattern)
    if math.prod(abs(int(last) - int(first)) + 1 for first, last in ranges) > MAX_TARS:
        raise UsageError(f"{pattern} is past the limit of {MAX_TARS:,} tars. Narrow its range.")
    try:
        return iter(braceexpand(pattern, escape=False))
    except ValueError as error:
        raise UsageError(f"{pattern} has a brace without its partner. Mend it.") from error


def _stamp(tar: Location) -> list[object]:
    """Tars are padded to 10 kB, so the size alone would miss many a change."""
    with explained_access(tar, "read"):
        try:
            about = tar.info()
        except FileNotFoundError as error:
            raise UsageError(f"There is no {tar}. Check the path or the range.") from error
    return [about["size"], about.get("ETag") or int(about.get("mtime") or 0)]
