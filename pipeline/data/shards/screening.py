"""What the sharder leaves out before it decodes an image: by a list of names, and by filters."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from pipeline.data.sources.files import text_lines
from pipeline.data.sources.listing import Entry, Filter, Reject, Sample
from pipeline.data.sources.names import loose
from pipeline.errors import UsageError
from pipeline.storage import Location

MAX_CAPTION_CHARACTERS = 10_000


@dataclass(frozen=True)
class Filters:
    min_caption_length: int | None = None
    max_caption_length: int | None = None
    min_side: int | None = None
    drop_duplicates: bool = False

    def __post_init__(self) -> None:
        if (self.min_caption_length or 0) > (self.max_caption_length or MAX_CAPTION_CHARACTERS):
            raise UsageError(
                f"--min-caption-length {self.min_caption_length} is more than a caption may have "
                "(--max-caption-length), so none would be left. Lower it."
            )

    @property
    def in_use(self) -> list[Filter]:
        settings: dict[Filter, object] = {
            "caption_length": self.min_caption_length or self.max_caption_length,
            "image_side": self.min_side,
            "duplicates": self.drop_duplicates,
        }
        return [name for name, setting in settings.items() if setting]


@dataclass(frozen=True)
class NameList:
    """The images to take. A name may leave out leading folders and the extension."""

    file_name: str
    names: frozenset[str]

    @staticmethod
    def read(file: Location) -> NameList:
        names = frozenset(loose(line.strip()) for line in text_lines(file) if line.strip())
        if not names:
            raise UsageError(f"{file} is empty. For --only, list an image's name on each line.")
        return NameList(file.name, names)

    def matching(self, source: str) -> set[str]:
        parts = loose(source).split("/")
        tails = ["/".join(parts[start:]) for start in range(len(parts))]
        forms = (*tails, *(posixpath.splitext(tail)[0] for tail in tails))
        return {form for form in forms if form in self.names}

    def absent(self, found: set[str]) -> Iterator[Reject]:
        for name in self.names - found:
            yield Reject(name, f"it is in {self.file_name}, and not in the source")


def screen(entries: Iterable[Entry], filters: Filters, needs_captions: bool) -> Iterator[Entry]:
    """From all entries with one name to one verdict for the image, and its lost captions."""
    first: dict[object, Sample] = {}  # a COCO file may list one file under two ids
    captions: dict[object, list[str]] = {}
    lost = []
    for entry in entries:
        if isinstance(entry, Sample):
            first.setdefault(entry.image_id, entry)
            captions.setdefault(entry.image_id, []).extend(entry.captions)
        elif entry.kind == "caption":
            lost.append(entry)
        else:
            yield entry
    for key, sample in first.items():
        kept, dropped = _screen_captions(sample.source, captions[key], filters)
        lost += dropped
        if kept or not needs_captions:
            yield sample if kept == sample.captions else replace(sample, captions=kept)
        elif lost:
            yield replace(lost[-1], kind="image")
            lost.clear()
        else:
            yield Reject(sample.source, "it has no caption")
    yield from lost


def _screen_captions(
    source: str, captions: list[str], filters: Filters
) -> tuple[tuple[str, ...], list[Reject]]:
    kept, seen, dropped = [], set(), []
    for caption in captions:
        length = len(caption.strip())
        flaw: tuple[str, Filter | None] | None = None
        if length < (filters.min_caption_length or 0):
            flaw = "is shorter than --min-caption-length", "caption_length"
        elif length > (filters.max_caption_length or length):
            flaw = "is longer than --max-caption-length", "caption_length"
        elif length > MAX_CAPTION_CHARACTERS:
            flaw = f"is past the limit of {MAX_CAPTION_CHARACTERS:,} characters", None
        elif filters.drop_duplicates and caption in seen:
            flaw = "repeats another of this image", "duplicates"
        if flaw:
            reason = f"a caption of {length:,} characters {flaw[0]}"
            dropped.append(Reject(source, reason, "caption", flaw[1]))
        else:
            kept.append(caption)
            seen.add(caption)
    return tuple(kept), dropped
