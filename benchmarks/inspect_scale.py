"""`virtex inspect` on a million and on a hundred million images, side by side.

    python -m benchmarks.inspect_scale

Both datasets are generated: a manifest lists one real shard of 10,000 images many times, so the
files are in the page cache. Each call is in a fresh process, and its time leaves out the imports.
"""

import argparse
import io
import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.large_manifest import IMAGES_A_SHARD, peak_megabytes
from pipeline import api
from pipeline.data.shards.manifest import DatasetFolder
from pipeline.io.storage import Location

SHARDS = (100, 10_000)


def write_datasets(folder: Path) -> None:
    """Writes a dataset for each number of shards. They share the files of one shard."""
    random, image = np.random.default_rng(0), io.BytesIO()
    Image.fromarray(random.integers(0, 256, (64, 64, 3), "uint8")).save(image, "JPEG")
    words = ["".join(random.choice(list("abcdefghilmnoprstu"), 6)) for _ in range(5000)]
    (folder / "source").mkdir()
    for n in range(IMAGES_A_SHARD):
        (folder / f"source/{n}.jpg").write_bytes(image.getvalue())
        (folder / f"source/{n}.txt").write_text(
            " ".join(words[k % 5000] for k in random.zipf(1.3, 12))
        )
    api.shard(folder / "source", name="one", shard_size=IMAGES_A_SHARD, local=True, storage=folder)
    one = DatasetFolder(Location.parse(folder), "one")
    split = one.splits()["train"]
    (shard,) = split.shards
    for count in SHARDS:
        dataset, images = DatasetFolder(one.storage, str(count)), count * IMAGES_A_SHARD
        dataset.write_manifest(
            {"train": replace(split, shards=[shard] * count, images=images, captions=images)}
        )
        for name in (shard.name, shard.index.name):
            Path((dataset.location / name).path).symlink_to((one.location / name).path)


def bytes_read() -> int:
    """Returns how many bytes this process has read."""
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def inspect(folder: Path, name: str) -> dict[str, float]:
    """Inspects one dataset, and returns what that cost."""
    import_module("pipeline.inspection")
    size, started = bytes_read(), time.perf_counter()
    api.inspect(name, recipe="adapt", out=folder / "pages", storage=folder)
    return {
        "seconds": time.perf_counter() - started,
        "MB read": (bytes_read() - size) / 1e6,
        "peak MB": peak_megabytes(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh,
    ):
        write_datasets(folder := Path(scratch))
        found = [
            [fresh.submit(inspect, folder, str(count)).result() for count in SHARDS]
            for _ in range(rounds)
        ]
    for key in found[0][0]:
        small, large = (statistics.median(each[n][key] for each in found) for n in (0, 1))
        ratios = sorted(each[1][key] / each[0][key] for each in found)
        print(
            f"{key}: {small:.1f} for {SHARDS[0] * IMAGES_A_SHARD:,} images, {large:.1f} for "
            f"{SHARDS[1] * IMAGES_A_SHARD:,}; ratio {statistics.median(ratios):.2f} "
            f"({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


if __name__ == "__main__":
    main()
