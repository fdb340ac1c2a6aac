"""Views of a split, which copy nothing: the whole, a hold-out, a fraction, a filter."""

from __future__ import annotations

import json
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from pipeline.data.images.value_range import Scaling
from pipeline.data.seeds import generator
from pipeline.data.shards.cache import damaged_file_error
from pipeline.data.shards.manifest import DatasetFolder, Shard, Split, gc_paused
from pipeline.data.shards.unpacking import GzippedLocation
from pipeline.data.sources.files import read_in_order
from pipeline.io.serialization import checksum
from pipeline.io.storage import Location

HOLD_OUT_SHARE = 0.02
MOST_HELD_OUT = 5000

IndexRow = dict[str, Any]


@dataclass(frozen=True)
class Owner:
    """The dataset that holds a shard."""

    folder: Location
    """The dataset's folder, which has the shard's index."""
    tars_in: Location | None = None
    """The folder of another tool's tars."""

    @staticmethod
    def of(dataset: DatasetFolder, split: Split) -> Owner:
        """Returns the owner of a split's own shards."""
        return Owner(dataset.location, Location.parse(split.tars_in) if split.tars_in else None)

    def home(self, shard: Shard) -> Location:
        """Returns the folder from which the shard's tar is read."""
        folder = self.tars_in or self.folder
        return GzippedLocation(folder.base, folder.relative) if shard.gzipped else folder


@dataclass(slots=True)
class Part:
    """The rows of one shard that belong to a subset."""

    shard: Shard
    rows: Sequence[int]
    owner: Owner | None = None
    """None unless the shard is inherited from another dataset."""


@dataclass(frozen=True)
class Subset:
    """A selection of a split's samples.

    Our shards are shuffled when written, so any stretch of them is a random sample.
    """

    folder: Location
    parts: tuple[Part, ...]
    classes: tuple[str, ...]
    tars_in: Location | None = None
    """The folder of another tool's tars, for the dataset's own shards."""
    scaling: Scaling = None
    """How images of more than 8 bits are decoded."""
    surveyed: bool = True
    """False for a split of release 0.1.0, which may have such images and no range for them."""

    @staticmethod
    def of(dataset: DatasetFolder, split: Split) -> Subset:
        """Returns the subset that holds a whole split, with the shards that it inherits."""
        parts: list[Part] = []
        with gc_paused():
            for folder, own in dataset.owners(split):
                owner = None if own is split else Owner.of(folder, own)
                parts += (Part(shard, range(shard.images), owner) for shard in own.shards)
        tars_in = Owner.of(dataset, split).tars_in
        classes, surveyed = tuple(split.classes), bool(split.content)
        return Subset(dataset.location, tuple(parts), classes, tars_in, split.value_range, surveyed)

    def owner_of(self, part: Part) -> Owner:
        """Returns the dataset that holds a part's shard."""
        return part.owner or Owner(self.folder, self.tars_in)

    @property
    def is_cached(self) -> bool:
        """True if any of the subset's files is read through a node's cache."""
        owners = {Owner(self.folder, self.tars_in), *filter(None, (p.owner for p in self.parts))}
        local = all(
            each.folder.is_local and (each.tars_in or each.folder).is_local for each in owners
        )
        return not local or any(part.shard.gzipped for part in self.parts)

    def cached_sizes(self) -> list[int]:
        """Returns the bytes that each shard takes in the cache, with its index."""
        remote_index = not self.folder.is_local
        return [
            (not owner.home(shard).is_local) * shard.bytes + remote_index * shard.index.bytes
            for shard, owner in {part.shard: self.owner_of(part) for part in self.parts}.items()
        ]

    def __len__(self) -> int:
        return sum(self.sizes)

    @cached_property
    def sizes(self) -> list[int]:
        """The number of samples in each part."""
        return [len(part.rows) for part in self.parts]

    def slice(self, start: int, stop: int) -> Subset:
        """Returns the samples from position `start` up to, but not including, `stop`."""
        edges = [0, *accumulate(self.sizes)]
        first, end = bisect_right(edges, start) - 1, bisect_left(edges, stop)
        parts = list(self.parts[first:end]) if start < stop else []
        for n in {0, len(parts) - 1} if parts else ():  # only the outer two are cut
            passed = edges[first + n]
            rows = parts[n].rows[max(0, start - passed) : stop - passed]
            parts[n] = replace(parts[n], rows=rows)
        return replace(self, parts=tuple(parts))

    def hold_out(self, at_least: int = 1) -> tuple[Subset, Subset]:
        """Splits the subset into training and validation samples, independently of any seed.

        The usual share is held out, or `at_least` samples while that is under a fifth. In a grown
        dataset only the first dataset of its chain counts, so the same images are held out.
        """
        end = sum(len(part.rows) for part in self.parts if part.owner is self.parts[0].owner)
        usual = min(MOST_HELD_OUT, max(1, round(HOLD_OUT_SHARE * end)))
        start = end - max(usual, min(at_least, end // 5))
        around = self.slice(0, start).parts + self.slice(end, len(self)).parts
        return replace(self, parts=around), self.slice(start, end)

    def fraction(self, share: float, seed: int) -> Subset:
        """Returns a random share of the samples.

        With the same seed, a smaller share is contained in a larger one.
        """
        if share == 1:
            return self
        random, total = generator("fraction", seed), len(self)
        order = random.permutation(len(self.parts))
        twice = replace(self, parts=2 * tuple(self.parts[part] for part in order))
        start = int(random.integers(total))
        return twice.slice(start, start + max(1, round(share * total)))

    def shuffled(self) -> Subset:
        """Returns the subset with its shards in a fixed random order."""
        order = generator("shards").permutation(len(self.parts))
        return replace(self, parts=tuple(self.parts[part] for part in order))

    def where(self, keeps: Callable[[IndexRow], Any]) -> Subset:
        """Returns the samples whose index row satisfies `keeps`."""
        parts = (
            replace(part, rows=[row for row in part.rows if keeps(json.loads(lines[row]))])
            for part, lines in self._indexes()
        )
        return replace(self, parts=tuple(part for part in parts if part.rows))

    def index_rows(self) -> Iterator[IndexRow]:
        """Yields every sample's name, captions and categories, without fetching a tar."""
        for part, lines in self._indexes():
            yield from (json.loads(lines[row]) for row in part.rows)

    def _indexes(self) -> Iterator[tuple[Part, list[bytes]]]:
        """Yields each part with the lines of its index file."""

        def read(part: Part) -> list[bytes]:
            folder = self.owner_of(part).folder
            file = folder / part.shard.index.name
            content = file.read_bytes() if file.is_file() else b""
            return verify_index(content, part.shard, folder).splitlines()

        return read_in_order(self.folder, read, self.parts)


def verify_index(content: bytes, shard: Shard, folder: Location) -> bytes:
    """Returns an index file's content, or raises DamagedError if it fails its checksum."""
    if checksum(content) != shard.index.sha256:
        raise damaged_file_error(folder / shard.index.name, "it is missing or fails its checksum")
    return content
