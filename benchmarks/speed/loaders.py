"""The loader alone, on one core, against the baseline's and against only decoding and cropping."""

import io
import random
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from PIL import Image

from benchmarks.speed.sides import Workload
from benchmarks.speed.timing import in_turns, print_table, rate
from pipeline.data.images.augment import random_box

BATCH, BATCHES_PER_ROUND = 32, 3


def compare_loaders(workload: Workload, rounds: int) -> None:
    workload = workload.with_train(batch_size=BATCH)
    data, dataset = workload.config.data, workload.plain_dataset()
    boxes = np.random.default_rng(0)

    def bare() -> None:
        for jpeg in random.choices(dataset.jpegs, k=BATCH):
            image = Image.open(io.BytesIO(jpeg))
            box = random_box(*image.size, data.min_crop_area, boxes)
            np.asarray(image.resize((data.image_size,) * 2, Image.Resampling.BILINEAR, box))

    loaders: dict[str, Callable[[], object]] = {
        "ours": partial(next, workload.our_batches(workload.pretraining())(0)),
        "decode and crop only": bare,
        "baseline": partial(next, dataset.batches(BATCH)),
    }
    for load in loaders.values():
        load()
    cpu = torch.device("cpu")
    sides = {n: partial(rate, load, BATCH, BATCHES_PER_ROUND, cpu) for n, load in loaders.items()}
    size = np.mean([len(jpeg) for jpeg in dataset.jpegs]) / 1000
    title = f"Loader, {workload.dataset.name} ({size:.0f} kB)"
    print_table(title, in_turns(sides, rounds), "ours")
