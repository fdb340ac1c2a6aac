"""The options of sharding, the images and captions that they select, and the list of rejects."""

from __future__ import annotations

import json
import posixpath
import re
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from pipeline.data.external_sort import ExternalSorter
from pipeline.data.image_set import MAX_REJECTED, Entry, Filter, Reject, Sample, too_many_rejected
from pipeline.data.images.value_range import ValueRange
from pipeline.data.shards.manifest import DatasetFolder, Split
from pipeline.data.sources.files import text_lines
from pipeline.data.sources.paths import path_key
from pipeline.errors import UsageError
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location

MAX_CAPTION_CHARACTERS = 10_000
MOST_REASONS = 1000


@dataclass(frozen=True)
class Filters:
    """The user's filters on caption length, image size and duplicates."""

    min_caption_length: int | None = None
    max_caption_length: int | None = None
    min_side: int | None = None
    drop_duplicates: bool = False

    def __post_init__(self) -> None:
        if (self.min_caption_length or 0) > (self.max_caption_length or MAX_CAPTION_CHARACTERS):
            raise UsageError(
                f"--min-caption-length {self.min_caption_length} is above the longest caption "
                "allowed (--max-caption-length), so no caption would be left. Lower "
                "--min-caption-length."
            )

    @property
    def in_use(self) -> list[Filter]:
        """The names of the filters that are switched on."""
        settings: dict[Filter, object] = {
            "caption_length": self.min_caption_length or self.max_caption_length,
            "image_side": self.min_side,
            "duplicates": self.drop_duplicates,
        }
        return [name for name, setting in settings.items() if setting]


@dataclass(frozen=True)
class NameList:
    """The image names listed by `--only`. A name may omit leading folders and the extension."""

    file_name: str
    names: frozenset[str]

    @staticmethod
    def read(file: Location) -> NameList:
        """Reads a file with one image name on each line."""
        names = frozenset(path_key(line.strip()) for line in text_lines(file) if line.strip())
        if not names:
            raise UsageError(f"{file} is empty. For --only, list an image's name on each line.")
        return NameList(file.name, names)

    def matching(self, source: str) -> set[str]:
        """Returns the listed names that refer to this image."""
        parts = path_key(source).split("/")
        tails = ["/".join(parts[start:]) for start in range(len(parts))]
        forms = (*tails, *(posixpath.splitext(tail)[0] for tail in tails))
        return {form for form in forms if form in self.names}

    def rejects_for_missing(self, found: set[str]) -> Iterator[Reject]:
        """Yields a reject for each listed name that is not in `found`."""
        for name in self.names - found:
            yield Reject(name, f"it is in {self.file_name}, and not in the source")


@dataclass(frozen=True)
class ShardOptions:
    """The options of `virtex shard` that decide what is stored."""

    shard_size: int = 1000
    short_side: int | None = None
    max_rejected: float = MAX_REJECTED
    filters: Filters = Filters()
    only: NameList | None = None
    value_range: ValueRange | None = None
    """It is stored beside the shards, and does not change them."""

    def identity_of(self, source: str) -> str:
        """Returns the fingerprint of a source's fingerprint and the options that shape its shards.

        Unused filters and `only` are left out, so datasets stored before they existed keep their
        identity.
        """
        filters = [astuple(self.filters)] if self.filters.in_use else []
        only = [sorted(self.only.names)] if self.only else []
        return fingerprint([source, self.shard_size, self.short_side, *filters, *only])


def merge_and_filter(entries: Iterable[Entry], filters: Filters) -> Iterator[Entry]:
    """Merges all entries with one image name, and applies the caption filters.

    Yields one sample or reject for the image, and a reject for each dropped caption. An image that
    has lost all its captions is rejected, and one that never had any is kept.
    """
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
        kept, dropped = _filter_captions(sample.source, captions[key], filters)
        lost += dropped
        if not kept and (causes := [each for each in lost if not each.keeps_image]):
            yield replace(causes[-1], kind="image")
            lost.clear()
        else:
            yield sample if kept == sample.captions else replace(sample, captions=kept)
    yield from lost


def _filter_captions(
    source: str, captions: list[str], filters: Filters
) -> tuple[tuple[str, ...], list[Reject]]:
    """Returns an image's captions that pass the filters, and a reject for each other one."""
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


class Rejects:
    """The rejected images and captions of one split, kept on disk and counted."""

    def __init__(self) -> None:
        self.rows: ExternalSorter[Reject] = ExternalSorter()
        self._counts: Counter[tuple[str, Filter | None]] = Counter()

    def add(self, rejects: Iterable[Reject]) -> None:
        """Records the rejects."""
        for reject in rejects:
            self.rows.add(reject.source, reject)
            self._counts[reject.kind, reject.filter] += 1

    def count(self, kind: str) -> int:
        """Returns the number of rejects of a kind, "image" or "caption"."""
        return sum(count for (own, _), count in self._counts.items() if own == kind)

    def by_filter(self, filters: Iterable[Filter]) -> dict[str, dict[str, int]]:
        """Returns how many images and captions each filter removed."""
        kinds = ("image", "caption")
        return {name: {f"{k}s": self._counts[k, name] for k in kinds} for name in filters}

    def require_within_limit(self, split: Split, limit: float, dataset: DatasetFolder) -> None:
        """Raises UsageError if no image was accepted, or the rejected share exceeds `limit`.

        Images that a filter removed do not count against the limit.
        """
        accepted, origin, listed_in = split.images, split.origin, dataset.rejected
        faulty, given = self._counts["image", None], accepted + self.count("image")
        if accepted and not too_many_rejected(faulty, given, limit):
            return
        if not given:
            raise UsageError(f"{origin} holds no images. Give a source that has images.")
        rejected = faulty if accepted else given
        example, times = self._most_common_reason(with_filtered=not accepted)
        way_out = f", or raise --max-rejected from {limit:.0%}" if accepted else ""
        flag = "--caption-column" if example.reason.startswith("the caption") else "--images"
        remedy = "Loosen that filter" if example.filter else f"Fix them or check {flag}{way_out}"
        if example.filter in ("validation", "duplicates"):
            remedy = "Give a source with new images"
        raise UsageError(
            f"{origin}: {rejected} of {given} images ({rejected / given:.1%}) were rejected. For "
            f'{times}, such as "{example.source}": {example.reason}. {listed_in} lists them all. '
            f"{remedy}, and repeat the command."
        )

    def _most_common_reason(self, with_filtered: bool) -> tuple[Reject, int]:
        """Returns an example of the most common reason to reject an image, and its count."""
        examples: dict[str, Reject] = {}
        times: Counter[str] = Counter()
        for reject in self.rows:
            if reject.kind == "image" and (with_filtered or not reject.filter):
                reason = re.sub(r"\S*[\d.]\S*", "", reject.reason)  # without numbers and names
                if reason in times or len(times) < MOST_REASONS:
                    examples.setdefault(reason, reject)
                    times[reason] += 1
        reason, count = times.most_common(1)[0]
        return examples[reason], count


def write_rejects(
    dataset: DatasetFolder, kept: Collection[str], new: Mapping[str, Rejects]
) -> None:
    """Writes `rejected.jsonl` with the existing rows of the `kept` splits and the new rejects."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "rejected.jsonl"
        with path.open("w", encoding="utf-8", newline="") as file:
            if kept and dataset.rejected.is_file():
                earlier = text_lines(dataset.rejected)
                file.writelines(line for line in earlier if json.loads(line)["split"] in kept)
            for split, rejects in new.items():
                for reject in rejects.rows:
                    print(json.dumps({"split": split} | reject.to_json()), file=file)
        dataset.rejected.upload(path)
