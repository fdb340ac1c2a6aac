"""Finds the WebDataset tars that another tool wrote, from a folder or a pattern."""

import fnmatch
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import IO

from braceexpand import braceexpand

from pipeline.data.image_set import Entry, PackedImage, Reject, Sample
from pipeline.data.images.decoding import BadImageError, require_file_size
from pipeline.data.shards.unpacking import UnpackingError, is_gzipped, local_copy, unpack
from pipeline.data.sources import listing
from pipeline.data.sources.files import read_in_order
from pipeline.data.sources.listing import TarListing, TarSplit
from pipeline.data.sources.paths import is_junk_file
from pipeline.data.sources.tar_members import Member as Member
from pipeline.data.sources.tar_members import damaged_tar_error, tar_samples
from pipeline.errors import UsageError, shortened_list, without_secrets
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location, access_errors

MAX_TARS = 1_000_000
MAX_BRACE_DEPTH = 50

_NUMBER_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\n?\}")
_LETTER_RANGE = re.compile(r"\{[A-Za-z]\.\.[A-Za-z](?:\.\.-?\d+)?\n?\}")


def is_tar_name(name: str) -> bool:
    """True if the name has the extension of a plain or gzipped tar."""
    return name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def expand_patterns(patterns: Sequence[str]) -> tuple[Location, list[str]]:
    """Expands brace and `*` patterns, and returns the tars' common folder and paths in it."""
    for pattern in patterns:
        _refuse_credentials(pattern)
    too_many = UsageError(
        f"{shortened_list(patterns, 3)} is past the limit of {MAX_TARS:,} tars. Narrow its range."
    )
    if sum(map(count_expansions, patterns)) > MAX_TARS:
        raise too_many
    matches = (str(tar) for pattern in patterns for tar in _matching_tars(pattern))
    if len(urls := list(islice(matches, MAX_TARS + 1))) > MAX_TARS:  # a `*` can match many
        raise too_many
    return common_folder(urls)


def common_folder(urls: Sequence[str]) -> tuple[Location, list[str]]:
    """Returns the deepest folder that holds all the tars, and their paths in it."""
    levels = zip(*(url.split("/")[:-1] for url in urls), strict=False)
    folder = "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
    if folder.endswith(":/") or (not folder and not all(url.startswith("/") for url in urls)):
        raise UsageError(
            "The tars are in different buckets or storages. Make one dataset for each."
        )
    return Location.parse(folder or "/"), [url[len(folder) + 1 :] for url in urls]


def tar_split(name: str, folder: Location, tars: list[str], fields: tuple[str, ...]) -> TarSplit:
    """Returns the split that consists of these tars. `fields` names the caption fields."""
    _refuse_credentials(folder.base)
    tars = sorted(set(tars))
    stamps = [
        stamp for _, stamp in read_in_order(folder, lambda tar: _file_version(folder / tar), tars)
    ]
    identity = fingerprint([str(folder), tars, stamps, fields])
    return TarSplit(name, folder, identity, partial(TarListing, folder, tars, fields))


def _refuse_credentials(url: str) -> None:
    """Raises UsageError if the URL has credentials or a query, which the manifest would store."""
    if without_secrets(url) != url:
        raise UsageError(
            "The dataset stores the tars' URL, so that URL cannot hold credentials or a query. "
            "Give the credentials in the environment."
        )


def _matching_tars(pattern: str) -> Iterator[Location]:
    """Yields the tars that one pattern matches."""
    for url in braceexpand(pattern, escape=False):
        tar = Location.parse(url)
        if "*" not in tar.name:
            yield tar
            continue
        with access_errors(tar.parent, "read"):
            names = [name for name in tar.parent.names() if not is_junk_file(name)]
        if not (matching := fnmatch.filter(names, tar.name)):
            raise UsageError(f"No file matches {tar}. Check the pattern.")
        yield from (tar.parent / name for name in matching)


def count_expansions(pattern: str) -> int:
    """Returns how many names a brace pattern stands for, without expanding it.

    braceexpand itself builds every range in memory before it yields the first name.
    Raises UsageError if the braces do not pair up.
    """
    starts: list[int] = []
    levels = [[1]]  # for each open brace, the count of each of its alternatives so far
    for position, character in enumerate(pattern):
        if character == "{":
            starts.append(position)
            levels.append([1])
            if len(starts) > MAX_BRACE_DEPTH:
                raise UsageError(f"{pattern} nests over {MAX_BRACE_DEPTH} braces. Simplify it.")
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
    raise UsageError(f"{pattern} has an unmatched brace. Add or remove one.")


def _range_length(braces: str) -> int | None:
    """Returns the length of a range such as `{00..99..3}` or `{a..f}`, or None for other braces."""
    if numbers := _NUMBER_RANGE.fullmatch(braces):
        first, last, step = (int(number or 1) for number in numbers.groups())
        return abs(last - first) // (step or 1) + 1
    return len(list(braceexpand(braces))) if _LETTER_RANGE.fullmatch(braces) else None


def _file_version(tar: Location) -> list[object]:
    """Returns a tar's size with its ETag or modification time, to detect changes.

    Tars are padded to 10 kB, so the size alone would miss many changes.
    """
    with access_errors(tar, "read"):
        try:
            about = tar.info()
        except FileNotFoundError as error:
            raise UsageError(f"There is no {tar}. Check the path or the range.") from error
    etag = about.get("ETag") or about.get("etag")  # S3 has the first; GCS and Azure, the second
    modified = about.get("mtime") or about.get("last_modified") or 0
    seconds = modified.timestamp() if isinstance(modified, datetime) else modified
    return [about["size"], etag or int(seconds)]


def converted(entries: list[listing.Entry]) -> list[Entry]:
    """Returns a listing's entries as those of an image set."""
    return [(Sample if isinstance(e, listing.Sample) else Reject)(**asdict(e)) for e in entries]


@dataclass(frozen=True)
class OpenTar:
    """A tar on this node's disk, with its samples."""

    path: Path
    """The unpacked tar."""
    gzipped: bool
    file: IO[bytes]
    samples: list[tuple[Member | None, list[Entry]]]
    """Each image with the entries about it. None stands for a caption that has no image."""

    def read(self, image: Member, name: str) -> bytes | Reject:
        """Returns an image's bytes, or a reject of that name if the file is too large."""
        try:
            require_file_size(image.size)
        except BadImageError as error:
            return Reject(name, str(error))
        return image.read(self.file)


@dataclass(frozen=True)
class Tar:
    """A WebDataset tar that another tool wrote."""

    file: Location
    label: str
    """The tar's name in its source. The samples' names start with it."""
    caption_fields: tuple[str, ...]

    @contextmanager
    def open(self) -> Iterator[OpenTar]:
        """Opens the tar, downloading and unpacking it if needed, and lists its samples."""
        with unpacked(self.file) as (path, gzipped), path.open("rb") as file:
            samples = tar_samples(file, self.file, self.label, self.caption_fields)
            yield OpenTar(path, gzipped, file, [(m, converted(e)) for m, e in samples])

    def images(self) -> Iterator[PackedImage]:
        """Yields each image of the tar with its entries."""
        with self.open() as tar:
            for position, (image, entries) in enumerate(tar.samples):
                content = tar.read(image, entries[0].source) if image else None
                if isinstance(content, Reject):
                    yield PackedImage(position, "", None, [content])
                else:
                    yield PackedImage(position, "", content, entries)


@contextmanager
def unpacked(tar: Location) -> Iterator[tuple[Path, bool]]:
    """Yields a local path of the unpacked tar, and whether the tar is gzipped."""
    with ExitStack() as stack:
        try:
            path = stack.enter_context(local_copy(tar))
            if gzipped := is_gzipped(path):
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                unpack(path, path := scratch / "unpacked.tar")
        except UnpackingError as error:
            raise damaged_tar_error(tar, str(error)) from error
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            raise UsageError(
                f"Cannot read {tar}: {error.strerror or error}. Check its permissions, or "
                "leave it out."
            ) from error
        yield path, gzipped
