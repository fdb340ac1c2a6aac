"""Reads a part of a subset with a bounded number of requests and bytes, and caches nothing."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.data.seeds import generator
from pipeline.data.shards.manifest import Split, damaged_file_error
from pipeline.data.shards.read import IndexRow, Part, Subset, read_images
from pipeline.data.sources.files import read_in_order


@dataclass(frozen=True)
class Limits:
    """The most that one excerpt reads."""

    shards: int = 64
    index_bytes: int = 8 * 2**20
    images: int = 256
    image_bytes: int = 128 * 2**20

    def covers(self, split: Split) -> bool:
        """True if the indexes of all a split's own shards are within the limits."""
        sizes = (shard.index.bytes for shard in split.shards)
        return len(split.shards) <= self.shards and sum(sizes) <= self.index_bytes

    def shared_by(self, count: int) -> Limits:
        """Returns the limits for each of `count` excerpts that together keep to these."""
        return Limits(*(max(1, limit // count) for limit in vars(self).values()))


@dataclass(frozen=True)
class Excerpt:
    """Index rows from random shards of a subset. A subset within the limits is read whole."""

    whole: Subset
    limits: Limits
    rows: list[IndexRow]
    parts: list[Part]
    """The part that each row is in."""
    positions: list[int]
    """Each row's position in the whole subset."""

    @staticmethod
    def of(whole: Subset, limits: Limits) -> Excerpt:
        """Reads index rows of a subset. The same subset always gives the same rows."""
        chosen = sorted(generator("excerpt").permutation(len(whole.parts))[: limits.shards])
        fits = sum(whole.parts[n].shard.index.bytes for n in chosen) <= limits.index_bytes
        allowance = limits.index_bytes // (1 if fits else len(chosen))
        excerpt = Excerpt(whole, limits, [], [], [])
        read = read_in_order(whole.folder, lambda n: _read_rows(whole.parts[n], allowance), chosen)
        for number, (first, rows) in read:
            for position, row in enumerate(whole.parts[number].rows, whole.starts[number]):
                if first <= row < first + len(rows):
                    excerpt.rows.append(rows[row - first])
                    excerpt.parts.append(whole.parts[number])
                    excerpt.positions.append(position)
        return excerpt

    @property
    def is_whole(self) -> bool:
        """True if every row of the subset was read."""
        return len(self.rows) == len(self.whole)

    def images(self, wanted: Sequence[int]) -> dict[int, bytes]:
        """Returns the image files of the `wanted` rows, in that order, until a limit is reached."""
        taken = self._within_limits(wanted)
        files = read_images([(self.parts[row], self.rows[row]) for row in taken])
        return dict(zip(taken, files, strict=True))

    def _within_limits(self, wanted: Sequence[int]) -> list[int]:
        """Returns the wanted rows whose images fit the limits, and at least one.

        An image in a gzipped tar costs all the bytes before it that have not been unpacked yet.
        """
        taken: list[int] = []
        unpacked: dict[str, int] = {}
        left = self.limits.image_bytes
        for row in wanted:
            shard, entry = self.parts[row].shard, self.rows[row]
            end, done = entry["offset"] + entry["size"], unpacked.get(shard.sha256, 0)
            cost = max(entry["size"], end - done) if shard.gzipped else entry["size"]
            # Skipping a large file would bias the sample towards small ones.
            if len(taken) == self.limits.images or entry["size"] > left:
                break
            if cost <= max(entry["size"], left // 4):
                taken.append(row)
                unpacked[shard.sha256], left = max(end, done), left - cost
        return taken or [min(wanted, key=lambda row: self.rows[row]["offset"])]


def _read_rows(part: Part, allowance: int) -> tuple[int, list[IndexRow]]:
    """Reads about `allowance` bytes of a part's rows, at least one, and numbers the first of them.

    Lines can be numbered only from an end of the file. So a part in the middle of its shard needs
    the whole index. The rows in a part's gaps are returned too.
    """
    shard, first, stop = part.shard, part.rows[0], part.rows[-1] + 1
    file, size = part.folder / shard.index.name, shard.index.bytes
    try:
        if allowance >= size or (first > 0 and stop < shard.images):
            kept = max(1, allowance * shard.images // size)
            lines = part.index_lines(file.read_bytes())[first:stop][:kept]
        elif file.size() != size:
            raise damaged_file_error(file, "it has another size")
        elif first == 0:
            lines = file.read_range(0, allowance).split(b"\n")[:-1][:stop]
        else:
            lines = file.read_range(size - allowance, allowance).splitlines()[1:][first - stop :]
            first = stop - len(lines)
        rows = list(map(json.loads, lines))  # a part of the file has no checksum
    except FileNotFoundError as error:
        raise damaged_file_error(file, "it is missing") from error
    except ValueError as error:
        raise damaged_file_error(file, "a row is not JSON") from error
    return (first, rows) if rows else _read_rows(part, 4 * allowance + 1)
