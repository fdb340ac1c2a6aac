"""What Ray Train, MLflow and checkpoints cost: `virtex pretrain` against the bare loop, in turns.

    python -m benchmarks.overhead

Both sides have one worker with one thread, and the clock is the wall's, so leave the machine idle.
The start is not counted. The model is small, so that what each step adds weighs more than it would.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.speed.photos import SMALL, make_datasets
from benchmarks.speed.sides import Workload
from benchmarks.speed.timing import in_turns, print_table
from pipeline.data.shards.manifest import DatasetFolder
from pipeline.io.storage import Location
from pipeline.pretrain.vocabulary import train_tokenizer
from pipeline.recipes.files import read_recipe
from pipeline.recipes.resolve import parse_overrides, resolve
from pipeline.runs.run import Run
from pipeline.train.corpus import open_corpus
from pipeline.train.device import disable_malloc_trim
from pipeline.train.world import World

WARM_STEPS = 10
SETTINGS = [
    *("model.backbone=resnet18", "model.width=128", "data.image_size=64", f"data.dataset={SMALL}"),
    *("train.batch_size=16", f"train.log_every={WARM_STEPS}", "caption.previews=0"),
    *("cluster.workers=1", "cluster.cpus_per_worker=1"),
]


def bare_loop(workload: Workload, steps: int) -> float:
    side, batch_size = workload.ours(), workload.config.train.batch_size
    batches, start = side.batches(workload.world.loader_workers(None)), 0.0
    for step in range(WARM_STEPS + steps):
        side.step(next(batches))
        if step + 1 in (WARM_STEPS, WARM_STEPS + steps) and torch.cuda.is_available():
            torch.cuda.synchronize()
        start = time.perf_counter() if step + 1 == WARM_STEPS else start
    return steps * batch_size / (time.perf_counter() - start)


def through_ray(storage: Location, settings: list[str], batch_size: int) -> float:
    run = Run(storage, f"run-{len(Run.all(storage))}")
    command = [sys.executable, "-m", "pipeline.cli", "pretrain", "--recipe", "paper", *settings]
    ours = {"MLFLOW_TRACKING_URI": "", "RAY_ADDRESS": "local", "VIRTEX_STORAGE": str(storage)}
    finished = subprocess.run(
        [*command, "--name", run.name], env=os.environ | ours, capture_output=True, text=True
    )
    if finished.returncode or not (run.result() or {}).get("mlflow_run_id"):
        sys.exit(finished.stderr)
    first, *_, last = run.rows()
    seconds = last["train_seconds"] - first["train_seconds"]
    return float((last["step"] - first["step"]) * batch_size / seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description="`virtex pretrain` against the bare loop.")
    parser.add_argument("--steps", type=int, default=100, help="timed; they hold one checkpoint")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.steps < 2 * WARM_STEPS or args.rounds < 1:
        parser.error(f"Use at least {2 * WARM_STEPS} steps and 1 round.")
    total = WARM_STEPS + args.steps
    settings = [*SETTINGS, f"train.steps={total}", f"train.checkpoint_every={total // 2 + 1}"]
    config = resolve(read_recipe("paper"), parse_overrides(settings))
    torch.set_num_threads(1)
    disable_malloc_trim()
    with tempfile.TemporaryDirectory() as scratch:
        dataset = DatasetFolder(make_datasets(Path(scratch), 128), SMALL)
        tokenizer = train_tokenizer(open_corpus(dataset, config).train, config.data)
        workload = Workload(dataset, tokenizer, config, World.single_process())
        sides = {
            "virtex pretrain": partial(
                through_ray, dataset.storage, settings, config.train.batch_size
            ),
            "bare loop": partial(bare_loop, workload, args.steps),
        }
        print_table("ResNet-18, H 128, 64 px", in_turns(sides, args.rounds), "virtex pretrain")


if __name__ == "__main__":
    main()
