"""Pretraining's validation: the loss, and whether a caption picks its own image out of ten."""

import math

import torch
from torch import Tensor

from pipeline.config import Config
from pipeline.data.images.augment import centre_view, stack_views
from pipeline.data.order import share
from pipeline.data.seeds import generator
from pipeline.data.shards.reader import Reader
from pipeline.data.tokenizer import Tokenizer
from pipeline.model.objectives.base import Example, Objective
from pipeline.train.device import choose_precision
from pipeline.train.loader import Batch, load_batches, to_device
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

    def metrics(self) -> Metrics:
        """Returns `val_loss` and, where they apply, `val_loss_shuffled` and `val_retrieval`."""
        images, world = len(self.reader.subset), self.world
        chunks = math.ceil(images / CHUNK)
        own = [share(images, chunks, chunk) for chunk in world.share_of(chunks)]
        picks = self.model.matches_captions and images >= CHOICES
        precision = choose_precision(self.config.train.precision, world.device)
        sums = torch.zeros(4, dtype=torch.float64, device=world.device)
        for batch in load_batches(self.batch, own, world, self.config.data.loader_workers):
            batch = to_device(batch, world.device)
            with precision.autocast():
                grid, pooled = self._features(batch["pixels"])
                scores = []
                for shift in range(CHOICES if picks else 2):  # shift 0 is a caption's own image
                    inputs = grid.roll(shift, 0), batch | {"pooled": pooled.roll(shift, 0)}
                    if shift < 2:
                        sums[shift] += sum(self.model.losses(*inputs).values())
                    if picks:
                        scores.append(self.model.match(*inputs))
                if picks:
                    sums[2] += right_picks(torch.stack(scores))
            sums[3] += batch["count"]
        right, shuffled, picked, count = map(sum, zip(*world.gather(sums.tolist()), strict=True))
        metrics = {"val_loss": right / max(count, 1)}
        if images > 1:
            metrics["val_loss_shuffled"] = shuffled / max(count, 1)
        return metrics | ({"val_retrieval": 100 * picked / images} if picks else {})

    def batch(self, positions: range) -> Batch:
        """Returns the centre crops and the targets of the validation images at these positions."""
        data, views, examples = self.config.data, [], []
        for position in positions:
            sample = self.reader[position]
            views.append(centre_view(sample.image, data))
            tokens = self.tokenizer.encode(sample.captions[0], data.max_tokens)
            examples.append(Example(tokens, generator("validation", position), sample.labels))
        return stack_views(views) | self.model.targets(examples)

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
