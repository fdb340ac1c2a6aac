"""What nodes download and keep, with generated tars in fsspec's in-memory object store.

    python benchmarks/node_cache.py [cluster] [training]

`cluster`: 64 simulated nodes, each with the real reader, prefetcher and a cache of its own, read
their slices of every batch from 1,000 shards. Shards and window are a fiftieth of the defaults.
`training`: `virtex pretrain` runs for two epochs on a dataset of five times the cache's size.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from filelock import FileLock
from sharding import write_tars

from pipeline import cli
from pipeline.config import Config, DataConfig, TrainConfig
from pipeline.data.order import share
from pipeline.data.shards.batches import TrainingReader, require_cache_room
from pipeline.data.shards.manifest import DatasetFolder
from pipeline.data.shards.read import Subset
from pipeline.io.storage import Location

TARGET = 1.5
NODES, SHARDS, IMAGES_A_SHARD, WINDOW, SHARDS_A_CACHE = 64, 1000, 20, 10, 8


@dataclass
class Traffic:
    downloads: list[int] = field(default_factory=list)
    fullest_cache: int = 0


@contextmanager
def watched_downloads() -> Iterator[Traffic]:
    """A cache grows only by a download, so it is measured after each."""
    traffic, download = Traffic(), Location.download

    def watched(source: Location, target: Path) -> None:
        download(source, target)
        with FileLock(target.parent / "locks" / "room"):  # no eviction while we add up
            traffic.downloads.append(target.stat().st_size)
            held = 0
            for file in list(target.parent.glob("[0-9]*")):
                with suppress(FileNotFoundError):
                    held += file.stat().st_size
            traffic.fullest_cache = max(traffic.fullest_cache, held)

    with mock.patch.object(Location, "download", watched):
        yield traffic


def virtex(*arguments: object) -> None:
    with redirect_stdout(sys.stderr):
        if status := cli.main([*map(str, arguments), "--local"]):
            sys.exit(status)


def remote_dataset(scratch: Path, shards: int) -> tuple[Subset, int]:
    """With the bytes of its tars."""
    remote = Location.parse(f"memory://{scratch.name}")
    for tar in write_tars(scratch, shards * IMAGES_A_SHARD, IMAGES_A_SHARD).glob("*.tar"):
        (remote / tar.name).upload(tar)
    virtex("shard", remote, "--name", "d", "--storage", scratch / "store")
    dataset = DatasetFolder(Location.parse(scratch / "store"), "d")
    subset = Subset.of(dataset, dataset.splits()["train"])
    return subset, sum(part.shard.bytes for part in subset.parts)


def cluster(scratch: Path, batch_size: int) -> bool:
    subset, size = remote_dataset(scratch, SHARDS)
    limit, readers = SHARDS_A_CACHE * size / SHARDS, []
    for node in range(NODES):
        data = DataConfig(
            shuffle_window=WINDOW, cache_dir=f"{scratch}/{node}", cache_gb=limit / 1e9
        )
        config = Config(data=data, train=TrainConfig(batch_size=batch_size))
        require_cache_room(subset, config, 1 / NODES)
        readers.append(TrainingReader(subset, config))
    steps, met = len(subset) // batch_size, True
    for epoch in range(2):
        seen = set()
        with watched_downloads() as traffic:
            for step in range(epoch * steps, (epoch + 1) * steps):
                for node, reader in enumerate(readers):
                    slots = share(batch_size, NODES, node)
                    reader.prefetch(step, slots)
                    seen |= {sample.source for _, sample in reader.samples(step, slots)}
        assert len(seen) == steps * batch_size
        ratio = sum(traffic.downloads) / size
        print(
            f"cluster, epoch {epoch + 1}: downloaded {ratio:.2f}× the dataset (target {TARGET:g}); "
            f"the fullest cache held {traffic.fullest_cache / limit:.2f}× its limit"
        )
        met &= ratio < TARGET and traffic.fullest_cache <= limit
    return met


def training(scratch: Path) -> bool:
    _, size = remote_dataset(scratch, 40)
    limit = size / 5
    with watched_downloads() as traffic:
        virtex(
            *("pretrain", "--recipe", "smoke", "--data", "d", "--storage", scratch / "store"),
            *("train.epochs=2", "train.batch_size=30", "train.log_every=20", "data.image_size=32"),
            *(f"data.shuffle_window={WINDOW}", "data.loader_workers=0"),
            *(f"data.cache_dir={scratch / 'cache'}", f"data.cache_gb={limit / 1e9:.9f}"),
        )
    print(
        f"training: the dataset is {size / limit:.0f}× the cache, which at its fullest held "
        f"{traffic.fullest_cache / limit:.2f}× its limit; downloaded "
        f"{sum(traffic.downloads) / size / 2:.2f}× the dataset an epoch"
    )
    return 0 < traffic.fullest_cache <= limit


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["cluster", "training"])
    parser.add_argument("--batch-size", type=int, default=256, help="of the simulated cluster")
    args = parser.parse_args()
    if set(args.parts) - {"cluster", "training"}:
        parser.error("The parts are cluster and training.")
    met = True
    for part in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            in_cluster = part == "cluster"
            met &= (
                cluster(Path(scratch), args.batch_size) if in_cluster else training(Path(scratch))
            )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
