"""Pretraining's validation: the loss, and whether a caption picks its own image out of ten."""

import math
from functools import partial

import torch
from torch import Tensor

from pipeline.config import Config
from pipeline.data.order import share
from pipeline.data.seeds import generator
from pipeline.data.shards.read import Reader
from pipeline.data.tokenizer import Tokenizer
from pipeline.inference.map_images import map_images, stack_pixels
from pipeline.model.backbone_settings import configured_preprocessing
from pipeline.model.objectives.base import Example, Objective
from pipeline.train.loader import Batch, load_batches
from pipeline.train.task import Metrics
from pipeline.train.world import World

CHUNK = 64
"""A caption's wrong images are the next ones in its chunk, whatever the workers or the batch."""
CHOICES = 10


class Validation:
    """Scores a pretraining model on each validation image once, with its first caption."""

    def __init__(
        self, model: Objective, reader: Reader, tokenizer: Tokenizer, config: Config, world: World
    ) -> None:
        if len(reader.subset) > (most := config.data.max_val_images or math.inf):
            reader = Reader(reader.subset.shuffled().slice(0, int(most)), config.data)
        self.model, self.reader, self.tokenizer = model, reader, tokenizer
        self.config, self.world = config, world
        self.preprocessing = configured_preprocessing(config)

    def metrics(self, most: int | None = None) -> Metrics:
        """Returns `val_loss` and, where they apply, `val_loss_shuffled` and `val_retrieval`.

        Every rank calls this. With `most`, only the first so many images count.
        """
        images, config, world = most or len(self.reader.subset), self.config, self.world
        chunks = math.ceil(images / CHUNK)
        own = [share(images, chunks, chunk) for chunk in world.share_of(chunks)]
        batches = load_batches(self.batch, own, world, config.data.loader_workers)
        picks = self.model.matches_captions and images >= CHOICES
        sums = torch.zeros(4, dtype=torch.float64, device=world.device)
        for _, more in map_images(
            partial(self._sums, picks), batches, world, config.train.precision
        ):
            sums += more
        right, shuffled, picked, count = map(sum, zip(*world.gather(sums.tolist()), strict=True))
        metrics = {"val_loss": right / max(count, 1)}
        if images > 1:
            metrics["val_loss_shuffled"] = shuffled / max(count, 1)
        return metrics | ({"val_retrieval": 100 * picked / images} if picks else {})

    def batch(self, positions: range) -> Batch:
        """Returns the centre crops and the targets of the validation images at these positions."""
        crops, examples = [], []
        for position in positions:
            sample = self.reader[position]
            crops.append(self.preprocessing.centre_crop(sample.image))
            tokens = self.tokenizer.encode(sample.captions[0], self.config.data.max_tokens)
            examples.append(Example(tokens, generator("validation", position), sample.labels))
        return stack_pixels(crops) | self.model.targets(examples)

    def _sums(self, picks: bool, batch: Batch) -> Tensor:
        """Returns a chunk's loss, its loss on wrong images, its right picks and its count."""
        sums = batch["count"].new_zeros(4, dtype=torch.float64)
        (grid, pooled), scores = self._features(batch["pixels"]), []
        for shift in range(CHOICES if picks else 2):  # shift 0 is a caption's own image
            inputs = grid.roll(shift, 0), batch | {"pooled": pooled.roll(shift, 0)}
            if shift < 2:
                sums[shift] += sum(self.model.losses(*inputs).values())
            if picks:
                scores.append(self.model.match(*inputs))
        if picks:
            sums[2] += right_picks(torch.stack(scores))
        sums[3] += batch["count"]
        return sums

    def _features(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the images' grids and pooled features, computed one micro-batch at a time."""
        backbone, passes = self.model.backbone, pixels.split(self.config.train.device_batch_size)
        outputs = (
            backbone.grid_and_pooled(backbone.normalise({"pixels": each})) for each in passes
        )
        grids, pooled = zip(*outputs, strict=True)
        return torch.cat(grids), torch.cat(pooled)


def right_picks(scores: Tensor) -> Tensor:
    """Counts the captions that score highest with their own image.

    `scores` is (choices, captions), with the own image first. A tie counts as a random guess.
    """
    best = scores == scores.amax(0)
    return (best[0] / best.sum(0).clamp_min(1)).sum()
