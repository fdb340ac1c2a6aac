"""Finding a step's batch with a generated manifest of a billion samples in 100,000 shards.

    python benchmarks/large_manifest.py

A fresh process reads the manifest, takes the hold-out and finds the shard and row of each sample
of a batch, as a resumed run does. Its memory is the whole process's, imports included. The
manifest has no indexes, so the search for copies of held-out images is left out.
"""

import argparse
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from pipeline.config import Config, TrainConfig
from pipeline.data.shards.batches import TrainingReader
from pipeline.data.shards.manifest import DatasetFolder, Shard, Split, StoredFile
from pipeline.data.shards.read import Subset
from pipeline.io.serialization import checksum
from pipeline.io.storage import Location

SECONDS_TARGET, MEGABYTES_TARGET = 1.0, 200.0
IMAGES_A_SHARD = 10_000
STEPS = (0, 1, 123_456, 3_906_000, 10**9)


def write_manifest(dataset: DatasetFolder, count: int) -> None:
    def shard(n: int) -> Shard:
        index = StoredFile(f"train-{n:06d}.index.jsonl", 2_500_000 + n, checksum(b"index %d" % n))
        sha256 = checksum(b"tar %d" % n)
        return Shard(f"{n:06d}.tar", 250_000_000 + n, sha256, IMAGES_A_SHARD, IMAGES_A_SHARD, index)

    images, shards = count * IMAGES_A_SHARD, list(map(shard, range(count)))
    split = Split("0" * 16, "/web", True, images, images, 0, 0, [], shards, "1" * 16, "/web")
    dataset.write_manifest({"train": split})


def peak_megabytes() -> float:
    """Not getrusage, whose peak a process inherits from the one that started it."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def find_batches(dataset: DatasetFolder, batch_size: int) -> dict[str, float]:
    imports, started, cpu_started = peak_megabytes(), time.perf_counter(), time.process_time()
    train, _ = Subset.of(dataset, dataset.splits()["train"]).hold_out(searched=0)
    reader = TrainingReader(train, Config(train=TrainConfig(batch_size=batch_size)))
    list(reader.picks(2_000_000, range(batch_size)))
    wall, cpu = time.perf_counter() - started, time.process_time() - cpu_started
    later = []
    for step in STEPS:
        cpu_started = time.process_time()
        found = {(pick.part, pick.row) for _, pick in reader.picks(step, range(batch_size))}
        later.append(time.process_time() - cpu_started)
        assert len(found) == batch_size
    return {
        "wall": wall,
        "cpu": cpu,
        "later": max(later),
        "imports": imports,
        "peak": peak_megabytes(),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    for shards in (1000, 100_000):
        with (
            tempfile.TemporaryDirectory() as storage,
            ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh,
        ):
            dataset = DatasetFolder(Location.parse(storage), "web")
            write_manifest(dataset, shards)
            rounds = [
                fresh.submit(find_batches, dataset, args.batch_size).result()
                for _ in range(args.rounds)
            ]
        median = {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
        print(
            f"{shards:>7,} shards: first batch {median['wall']:.2f} s wall, {median['cpu']:.2f} s "
            f"CPU (target {SECONDS_TARGET:g}); any other step {median['later'] * 1000:.0f} ms CPU; "
            f"peak {median['peak']:.0f} MB (target {MEGABYTES_TARGET:g}), of which imports "
            f"{median['imports']:.0f}"
        )
    return 0 if median["cpu"] < SECONDS_TARGET and median["peak"] < MEGABYTES_TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
