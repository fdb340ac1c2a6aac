"""Random access to a subset's samples, and fetching shards before they are needed."""

import functools
import json
import logging
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from pipeline.config import Config, DataConfig
from pipeline.data.images import BadImageError, decode
from pipeline.data.order import MAX_LANES, Pick, SampleOrder
from pipeline.data.shards.cache import NodeCache, damaged
from pipeline.data.shards.mixture import Mixture, Turns
from pipeline.data.shards.subset import Subset, checked_index
from pipeline.errors import PipelineError, UsageError

log = logging.getLogger(__name__)

PREFETCH_THREADS = 4
MOST_WARNINGS = 20
REPLACEMENT_DISTANCES = (*range(1, 8), *(2**power for power in range(3, 20)))
"""Neighbours first, as their shard is at hand; then far enough to leave a damaged stretch."""


@dataclass(frozen=True)
class Stored:
    image: Image.Image
    source: str
    captions: list[str]
    labels: list[int]
    """Positions in the subset's classes."""
    replaced: bool = False
    """It stands in for a sample whose image does not decode."""


class UndecodableError(BadImageError):
    def __init__(self, reason: str, source: str) -> None:
        super().__init__(reason)
        self.source = source


class Reader:
    def __init__(self, subset: Subset, data: DataConfig) -> None:
        self.subset, self.cache = subset, NodeCache.of(data)
        self._starts = np.cumsum([0, *subset.sizes])
        self._labels = {name: label for label, name in enumerate(subset.classes)}
        self._line_starts = functools.lru_cache(maxsize=4 * MAX_LANES)(self._read_line_starts)
        self._warned_of: set[str] = set()

    def __getitem__(self, position: int) -> Stored:
        return self.read(*self._locate(position))

    def image(self, position: int) -> Image.Image:
        """This very image, or BadImageError."""
        return self._load(*self._locate(position)).image

    def read(self, part: int, row: int) -> Stored:
        try:
            return self._load(part, row)
        except UndecodableError as error:
            if self.subset.tars_in:
                return self._replacement(int(self._starts[part]) + row, error)
            # Ours decoded when they were written.
            tar = self.subset.folder / self.subset.parts[part].shard.name
            raise damaged(tar, f'"{error.source}": {error}') from error

    def fetch(self, part: int) -> None:
        shard = self.subset.parts[part].shard
        for folder, file in ((self.subset.folder, shard.index), (self.subset.home(shard), shard)):
            if not folder.is_local:
                self.cache.fetch(folder, file)

    def _replacement(self, position: int, error: UndecodableError) -> Stored:
        """A function of the position alone, so that ranks and resumes agree on it."""
        bad = f"{self.subset.tars_in}/{error.source}"
        for distance in REPLACEMENT_DISTANCES:
            with suppress(UndecodableError):
                other = self._load(*self._locate((position + distance) % int(self._starts[-1])))
                if bad not in self._warned_of and len(self._warned_of) < MOST_WARNINGS:
                    self._warned_of.add(bad)
                    log.warning("%s is replaced by %s: %s.", bad, other.source, error)
                return replace(other, replaced=True)
        raise PipelineError(
            f"{bad}: {error}. None of the {len(REPLACEMENT_DISTANCES)} images tried in its place "
            "decodes either. Mend the tars, and shard them again under another name."
        )

    def _locate(self, position: int) -> tuple[int, int]:
        part = int(np.searchsorted(self._starts, position, side="right")) - 1
        return part, position - int(self._starts[part])

    def _load(self, part: int, row: int) -> Stored:
        shard, line = self.subset.parts[part].shard, self.subset.parts[part].rows[row]
        start, end = self._line_starts(part)[line : line + 2].tolist()
        entry = json.loads(self.cache.read(self.subset.folder, shard.index, start, end - start))
        content = self.cache.read(self.subset.home(shard), shard, entry["offset"], entry["size"])
        try:
            if "crc32" in entry and zlib.crc32(content) != entry["crc32"]:
                raise BadImageError("it fails its checksum, so it has changed since it was indexed")
            image = decode(content)
        except BadImageError as error:
            raise UndecodableError(str(error), entry["source"]) from error
        labels = [self._labels[name] for name in entry["categories"]]
        return Stored(image, entry["source"], entry["captions"], labels)

    def _read_line_starts(self, part: int) -> np.ndarray:
        """The rows stay on disk: every loader process would hold an index for each lane."""
        folder, shard = self.subset.folder, self.subset.parts[part].shard
        content = self.cache.read(folder, shard.index, 0, shard.index.bytes)
        characters = np.frombuffer(checked_index(content, shard, folder), np.uint8)
        return np.concatenate([[0], np.flatnonzero(characters == ord("\n")) + 1])


class TrainingReader:
    """A subset, or a mixture of them, in the sample order of a run."""

    def __init__(self, data: Subset | Mixture, config: Config) -> None:
        mixture = Mixture.of(data)
        self.readers = [Reader(subset, config.data) for subset in mixture.subsets]
        self.orders = [_order(subset, config) for subset in mixture.subsets]
        self.turns = Turns(mixture.shares)
        self._first_samples = np.cumsum([0, *(order.samples for order in self.orders)]).tolist()
        self._cached = [n for n, subset in enumerate(mixture.subsets) if subset.is_cached]
        self._fetchers: list[threading.Thread] = []
        self._next_look = 0

    def picks(self, step: int, slots: range) -> Iterator[tuple[int, Pick]]:
        """Each with its dataset. `Pick.sample` counts on through all of them."""
        for slot in slots:
            dataset = self.turns.dataset_at(step, slot)
            own_step = self.turns.steps_taken(step, slot)[dataset]
            (pick,) = self.orders[dataset].picks(own_step, range(slot, slot + 1))
            yield dataset, pick._replace(sample=self._first_samples[dataset] + pick.sample)

    def samples(self, step: int, slots: range) -> Iterator[tuple[Pick, Stored]]:
        for dataset, pick in self.picks(step, slots):
            yield pick, self.readers[dataset].read(pick.part, pick.row)

    def prefetch(self, step: int, slots: range) -> None:
        """Fetches the shards under these slots' windows, and under their next ones."""
        busy = any(thread.is_alive() for thread in self._fetchers)
        if not self._cached or step < self._next_look or busy:
            return
        self._next_look = step + max(1, min(order.steps_per_window for order in self.orders) // 4)
        taken = self.turns.steps_taken(step, slots[0])
        parts = [
            (dataset, part)
            for windows in (0, 1)
            for dataset in self._cached
            for order in [self.orders[dataset]]
            for part in order.parts_in_use(taken[dataset] + windows * order.steps_per_window, slots)
        ]
        wanted = iter(list(dict.fromkeys(parts)))

        def fetch() -> None:
            for dataset, part in wanted:
                with suppress(Exception):  # the loader tries again, and reports what fails
                    self.readers[dataset].fetch(part)

        self._fetchers = [
            threading.Thread(target=fetch, daemon=True) for _ in range(PREFETCH_THREADS)
        ]
        for thread in self._fetchers:
            thread.start()


def require_cache_room(data: Subset | Mixture, config: Config, node_share: float) -> None:
    """A smaller cache would fetch a whole shard for almost every sample."""
    needed = 0.0
    for subset in Mixture.of(data).subsets:
        if subset.is_cached:
            sizes, order = subset.cached_sizes(), _order(subset, config)
            in_use = order.most_parts_in_use() * min(1, node_share + 1 / order.lanes)
            needed += min(sum(sizes), max(max(sizes), in_use * float(np.mean(sizes)))) / 1e9
    if config.data.cache_gb < needed:
        raise UsageError(
            f"data.cache_gb is {config.data.cache_gb:g}, and a node needs {needed * 1.01:.3g} GB "
            "for the shards that it reads at one time. Raise it, or shard with a smaller "
            "--shard-size or --size."
        )


def _order(subset: Subset, config: Config) -> SampleOrder:
    train = config.train
    return SampleOrder(subset.sizes, train.batch_size, train.seed, config.data.shuffle_window)
