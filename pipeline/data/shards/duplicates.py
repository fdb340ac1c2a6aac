"""Finds the images that repeat others: within a split, or in the dataset that it extends."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from pipeline.data.external_sort import ExternalSorter
from pipeline.data.images.decoding import BadImageError, dimensions, encode_for_shard
from pipeline.data.shards.jobs import Exclusion, ShardJob
from pipeline.data.shards.read import Subset
from pipeline.data.sources.listing import Filter
from pipeline.io.progress import progress_bar
from pipeline.io.serialization import checksum

ParallelMap = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


class StoredImages:
    """Stored images that new ones must not repeat. They are known by their size and CRC-32."""

    def __init__(self, short_sides: Iterable[int]) -> None:
        self.short_sides = sorted(set(short_sides))
        """Each `--size` that they may have been shrunk to."""
        self._reasons: ExternalSorter[Exclusion] = ExternalSorter()

    def __len__(self) -> int:
        return len(self._reasons)

    def add(self, subset: Subset, where: str, filter_name: Filter) -> None:
        """Adds a subset's images. `where` describes it in the reason for a reject."""
        for row in subset.index_rows():
            crc = row["crc32"]
            reason = f'it has the same bytes as "{row["source"]}" {where}'
            self._reasons.add(f"{row['size']} {crc}", (reason, filter_name))

    def find(self, keys: Sequence[str]) -> Exclusion | None:
        """Returns why an image with one of these keys is left out; None if it is new."""
        found = [each for key in keys for each in self._reasons.values_of(key)[:1]]
        return min(found, key=lambda each: each[1] != "validation", default=None)


class _Hashes(NamedTuple):
    """What identifies one image of a job."""

    stem: str
    position: int
    name: str
    sha256: str
    stored_as: list[str]
    """The size and CRC-32 of the image as it is, and as each `--size` would store it."""


def mark_duplicates(
    jobs: Callable[[], Iterator[ShardJob]],
    count: int,
    parallel_map: ParallelMap,
    *,
    within: bool,
    stored: StoredImages | None,
) -> Iterator[ShardJob]:
    """Returns the jobs with the images marked that are `stored` or, if `within`, repeat each other.

    Which copy is kept does not depend on the order in which the workers finish.
    """
    by_content: ExternalSorter[_Hashes] = ExternalSorter()
    excluded: ExternalSorter[tuple[int, Exclusion]] = ExternalSorter()
    hash_images = partial(_hash_images, stored.short_sides if stored else [])
    with progress_bar("Looking for duplicates", count, "shard") as advance:
        for images in parallel_map(hash_images, jobs()):
            for image in images:
                if stored and (exclusion := stored.find(image.stored_as)):
                    excluded.add(image.stem, (image.position, exclusion))
                elif within:
                    by_content.add(f"{image.sha256} {image.stem} {image.position:012d}", image)
            advance(1)
    by_job: ExternalSorter[tuple[int, str]] = ExternalSorter()
    kept = None
    for image in by_content:
        if kept and image.sha256 == kept.sha256:
            by_job.add(image.stem, (image.position, kept.name))
        else:
            kept = image
    return (
        replace(
            job,
            duplicates=dict(by_job.values_of(job.stem)),
            excluded=dict(excluded.values_of(job.stem)),
        )
        for job in jobs()
    )


def _hash_images(short_sides: Sequence[int], job: ShardJob) -> list[_Hashes]:
    """Returns the hashes of each acceptable image of a job."""
    return [
        _Hashes(
            job.stem, position, sample.source, checksum(content), _stored_as(content, short_sides)
        )
        for position, (sample, content) in enumerate(job.images())
        if isinstance(content, bytes) and not job.check_image(position, sample, content)
    ]


def _stored_as(content: bytes, short_sides: Sequence[int]) -> list[str]:
    """Returns the size and CRC-32 of an image, and of each copy that `--size` would make."""
    forms = [content]
    with suppress(BadImageError):  # it is rejected when it is written
        smaller = (side for side in short_sides if side < min(dimensions(content)))
        forms += (encode_for_shard(content, side)[0] for side in smaller)
    return [f"{len(form)} {zlib.crc32(form)}" for form in forms]
