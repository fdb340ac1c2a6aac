"""The training batch of a step, with LVIS's repeat factors, from the seed and the step alone."""

from collections.abc import Sequence

import numpy as np
import torch
from detectron2.data.common import DatasetFromList
from detectron2.data.samplers import RepeatFactorTrainingSampler

from pipeline.config import Config
from pipeline.data.order import SampleOrder
from pipeline.data.seeds import generator
from pipeline.train.loader import Batch
from pipeline.transfer.detection.dataset import Record
from pipeline.transfer.detection.inputs import training_input


class TrainingBatches:
    """An epoch is a line on which each image takes as much room as its repeat factor.

    It is sampled at whole steps from a seeded start. So an image with the factor 2.3 is drawn two
    or three times, 2.3 on average, as by detectron2's sampler; but all epochs have one length,
    and any step's batch is known without the steps before it.
    """

    def __init__(self, records: Sequence[Record], repeat_threshold: float, config: Config) -> None:
        self.config = config
        # Packed into one array, which forked loader processes share instead of copying.
        self.records = DatasetFromList(list(records), copy=False, serialize=True)
        self.portrait = np.array([bool(r.size and r.size[0] < r.size[1]) for r in records])
        ends = np.cumsum(repeat_factors(records, repeat_threshold))
        length = round(ends[-1])
        self.ends = ends * (length / ends[-1])
        self.order = SampleOrder([1] * length, config.train.batch_size, config.train.seed, window=1)

    def __call__(self, step: int, slots: range) -> Batch:
        detection, flip = self.config.detection, self.config.data.flip
        inputs = [
            training_input(self.records[image], detection, flip, random)
            for image, random in self.draws(step)[slots.start : slots.stop]
        ]
        return {"inputs": inputs, "count": torch.tensor(float(len(inputs)))}

    def draws(self, step: int) -> list[tuple[int, np.random.Generator]]:
        """For each slot of the global batch, an image and the source of its augmentation."""
        seed, draws = self.config.train.seed, []
        for pick in self.order.picks(step, range(self.config.train.batch_size)):
            place = pick.sample + generator("repeats", seed, pick.epoch).random()
            image = int(np.searchsorted(self.ends[:-1], place, side="right"))
            draws.append((image, generator("sample", seed, pick.epoch, pick.sample)))
        # Images of one orientation share a forward pass, which then needs little padding.
        return sorted(draws, key=lambda draw: bool(self.portrait[draw[0]]))


def repeat_factors(records: Sequence[Record], threshold: float) -> np.ndarray:
    if threshold <= 0:
        return np.ones(len(records))
    labelled = [
        {"annotations": [{"category_id": label} for label in {t.label for t in record.things}]}
        for record in records
    ]
    factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
        labelled, threshold
    )
    return np.asarray(factors, dtype=np.float64)
