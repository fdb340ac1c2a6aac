"""The samples in one of another tool's WebDataset tars, such as img2dataset writes."""

import json
import os
import posixpath
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from pipeline.data.sources.columns import Columns
from pipeline.data.sources.listing import Entry, Reject, captioned
from pipeline.data.sources.names import is_image_name, is_litter
from pipeline.data.sources.sidecars import (
    MAX_TEXT_BYTES,
    belongs_to,
    is_text_name,
    stem_of,
    text_entries,
)
from pipeline.errors import UsageError, first_few
from pipeline.storage import Location


@dataclass(frozen=True, slots=True)
class Member:
    name: str
    offset: int
    size: int

    def read(self, tar: IO[bytes]) -> bytes:
        return os.pread(tar.fileno(), self.size, self.offset)


Found = tuple[Member | None, list[Entry]]
"""An image, with the entries about it. None for a caption that has no image."""


def tar_samples(
    tar: IO[bytes], origin: Location, label: str, fields: tuple[str, ...]
) -> list[Found]:
    """In the tar's order. Names start with `label`, as another tar may have the same keys."""
    members = list(_members(tar, origin))
    groups: dict[tuple[str, int], list[Member]] = defaultdict(list)
    repeats: Counter[str] = Counter()
    for member in members:
        repeats[member.name] += 1  # a key that comes again is another sample
        groups[stem_of(member.name), repeats[member.name]].append(member)

    found: list[Found] = []
    uncaptioned = 0
    for (_, repeat), group in groups.items():
        images = [member for member in group if is_image_name(member.name)]
        for image in images:
            name = f"{label}/{image.name}" + (f"#{repeat}" if repeat > 1 else "")
            beside = [member for member in group if belongs_to(member.name, image.name)]
            entries = _captions(tar, name, beside, fields)
            uncaptioned += not entries
            found.append((image, entries or [Reject(name, "it has no caption in the tar")]))
        for text in group if not images else ():
            if is_text_name(text.name):
                reason = "there is no image beside it"
                found.append((None, [Reject(f"{label}/{text.name}", reason, "caption")]))

    kinds = first_few(sorted({posixpath.splitext(m.name)[1] or m.name for m in members}))
    if members and not any(image for image, _ in found):
        raise UsageError(f"{origin} has no images, only {kinds} files. Leave it out of the source.")
    if uncaptioned and uncaptioned == sum(image is not None for image, _ in found):
        wanted = " or ".join(f'"{field}"' for field in fields or ["caption"])
        raise UsageError(
            f"{origin} has no captions: it holds {kinds} files, and no image has "
            f"{'' if fields else 'a KEY.txt, or '}a KEY.json with {wanted}. Name the JSON's field "
            "with --caption-column, or leave this tar out."
        )
    return found


def _members(file: IO[bytes], origin: Location) -> Iterator[Member]:
    files: dict[str, tarfile.TarInfo] = {}
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            for info in tar:
                name = posixpath.normpath(info.name.replace("\\", "/")).lstrip("/")
                stored = files.get(info.linkname, info) if info.islnk() else info
                files[info.name] = stored
                if not (info.isdir() or is_litter(name)):  # a link is empty, and so is rejected
                    yield Member(name, stored.offset_data, stored.size)
            end = tar.offset
    except tarfile.TarError as error:
        raise not_whole(origin, str(error)) from error
    # tarfile takes a cut or a damaged header for the end.
    file.seek(end)
    if len(rest := file.read(2**20)) < tarfile.BLOCKSIZE or any(rest):
        raise not_whole(origin, f"it does not end properly after byte {end:,}")


def not_whole(origin: Location, why: str) -> UsageError:
    return UsageError(
        f"{origin} is not one whole tar, plain or gzipped: {why}. Fetch it again, or leave it out."
    )


def _captions(
    tar: IO[bytes], name: str, beside: list[Member], fields: tuple[str, ...]
) -> list[Entry]:
    """A JSON's list of captions comes before the .txt, which then holds only the first of them."""
    small = [member for member in beside if member.size <= MAX_TEXT_BYTES]
    texts = [member for member in small if is_text_name(member.name)]
    for member in small:
        if member.name.lower().endswith(".json"):
            given = _json_captions(member.read(tar), fields)
            if given and (fields or not texts or isinstance(given[0], list)):
                return [entry for each in given for entry in captioned(name, each, member.name)]
    if fields:
        return []
    return [entry for text in texts for entry in text_entries(name, text.name, text.read(tar))]


def _json_captions(content: bytes, fields: tuple[str, ...]) -> list[object]:
    try:
        record = json.loads(content)
    except (ValueError, RecursionError):
        return []
    keys = list(record) if isinstance(record, dict) else []
    return [record[keys[n]] for n in Columns(captions=fields).caption_positions(keys)]
