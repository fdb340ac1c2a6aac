"""Random access to a subset's samples, and fetching shards before they are needed."""

import functools
import json
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL import Image

from pipeline.config import Config, DataConfig
from pipeline.data.images import BadImageError, decode
from pipeline.data.order import MAX_LANES, Pick, SampleOrder
from pipeline.data.shards.cache import NodeCache, damaged
from pipeline.data.shards.subset import Subset, index_lines
from pipeline.errors import UsageError

PREFETCH_THREADS = 4


@dataclass(frozen=True)
class Stored:
    image: Image.Image
    source: str
    captions: list[str]
    labels: list[int]
    """Positions in the subset's classes."""
    replaced: bool = False
    """It stands in for a sample whose image does not decode."""


class Reader:
    def __init__(self, subset: Subset, data: DataConfig) -> None:
        self.subset, self.cache = subset, NodeCache.of(data)
        self._ends = np.cumsum(subset.sizes)
        self._labels = {name: label for label, name in enumerate(subset.classes)}
        self._index = functools.lru_cache(maxsize=3 * MAX_LANES)(self._read_index)

    def __getitem__(self, position: int) -> Stored:
        part = int(np.searchsorted(self._ends, position, side="right"))
        return self.read(part, position - int(self._ends[part - 1] if part else 0))

    def read(self, part: int, row: int) -> Stored:
        folder, shard = self.subset.folder, self.subset.parts[part].shard
        entry = json.loads(self._index(part)[self.subset.parts[part].rows[row]])
        try:
            image = decode(self.cache.read(folder, shard, entry["offset"], entry["size"]))
        except BadImageError as error:
            raise damaged(folder / shard.name, f'"{entry["source"]}": {error}') from error
        labels = [self._labels[name] for name in entry["categories"]]
        return Stored(image, entry["source"], entry["captions"], labels)

    def _read_index(self, part: int) -> list[bytes]:
        folder, shard = self.subset.folder, self.subset.parts[part].shard
        return index_lines(
            self.cache.read(folder, shard.index, 0, shard.index.bytes), shard, folder
        )


class TrainingReader(Reader):
    """A subset in the sample order of a run."""

    def __init__(self, subset: Subset, config: Config) -> None:
        super().__init__(subset, config.data)
        self.order = _order(subset, config)
        self._fetchers: list[threading.Thread] = []
        self._next_look = 0

    def samples(self, step: int, slots: range) -> Iterator[tuple[Pick, Stored]]:
        return ((pick, self.read(pick.part, pick.row)) for pick in self.order.picks(step, slots))

    def prefetch(self, step: int, slots: range) -> None:
        """Fetches the shards under these slots' windows, and under their next ones."""
        busy = any(thread.is_alive() for thread in self._fetchers)
        if self.subset.folder.is_local or step < self._next_look or busy:
            return
        reach = self.order.steps_per_window
        self._next_look = step + max(1, reach // 4)
        parts = [part for at in (step, step + reach) for part in self.order.parts_in_use(at, slots)]
        wanted = iter(list(dict.fromkeys(parts)))

        def fetch() -> None:
            for part in wanted:
                shard = self.subset.parts[part].shard
                with suppress(Exception):  # the loader tries again, and reports what fails
                    self.cache.fetch(self.subset.folder, shard.index)
                    self.cache.fetch(self.subset.folder, shard)

        self._fetchers = [
            threading.Thread(target=fetch, daemon=True) for _ in range(PREFETCH_THREADS)
        ]
        for thread in self._fetchers:
            thread.start()


def require_cache_room(subset: Subset, config: Config, node_share: float) -> None:
    """A smaller cache would fetch a whole shard for almost every sample."""
    if subset.folder.is_local:
        return
    sizes = [shard.bytes + shard.index.bytes for shard in {part.shard for part in subset.parts}]
    order = _order(subset, config)
    in_use = order.most_parts_in_use() * min(1, node_share + 1 / order.lanes)
    needed = min(sum(sizes), max(max(sizes), in_use * float(np.mean(sizes)))) / 1e9
    if config.data.cache_gb < needed:
        raise UsageError(
            f"data.cache_gb is {config.data.cache_gb:g}, and a node needs {needed * 1.01:.3g} GB "
            "for the shards that it reads at one time. Raise it, or shard with a smaller "
            "--shard-size or --size."
        )


def _order(subset: Subset, config: Config) -> SampleOrder:
    train = config.train
    return SampleOrder(subset.sizes, train.batch_size, train.seed, config.data.shuffle_window)
