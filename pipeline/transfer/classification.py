"""`imagenet` (a linear layer on a frozen backbone) and `inaturalist` (everything trained)."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config import Config
from pipeline.data.augment import centre_view, random_view
from pipeline.data.pixels import network_input, stack_views
from pipeline.data.seeds import generator, seed_for
from pipeline.data.shards.reader import Reader
from pipeline.data.shards.training_reader import TrainingReader
from pipeline.model.backbone import Backbone
from pipeline.runs.folder import RunFolder
from pipeline.train.corpus import Corpus
from pipeline.train.loader import Batch, load_ahead, to_device
from pipeline.train.loop import train
from pipeline.train.precision import choose_precision
from pipeline.train.task import Evaluation, Metrics, Outcome, Task
from pipeline.train.world import World


class Classifier(nn.Module):
    def __init__(self, backbone: Backbone, classes: int, *, frozen: bool) -> None:
        super().__init__()
        self.backbone, self.frozen = backbone.requires_grad_(not frozen), frozen
        self.head = nn.Linear(backbone.channels, classes)
        nn.init.normal_(self.head.weight, std=0.01)
        nn.init.zeros_(self.head.bias)

    def train(self, mode: bool = True) -> Classifier:
        """A frozen backbone keeps its BatchNorm statistics too."""
        super().train(mode)
        self.backbone.train(mode and not self.frozen)
        return self

    def logits(self, batch: Mapping[str, Tensor]) -> Tensor:
        return self.head(self.backbone.pooled(network_input(batch)))

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"labels": F.cross_entropy(self.logits(batch), batch["labels"], reduction="sum")}


def classify(
    corpus: Corpus, frozen: bool, backbone: Backbone, config: Config, run: RunFolder, world: World
) -> Outcome:
    torch.manual_seed(seed_for("classifier", config.train.seed))
    model = Classifier(backbone, len(corpus.train.classes), frozen=frozen)
    images, held_out = TrainingReader(corpus.train, config), Reader(corpus.val, config.data)

    def batch(step: int, slots: range) -> Batch:
        views, labels = [], []
        for pick, sample in images.samples(step, slots):
            random = generator("sample", config.train.seed, pick.epoch, pick.sample)
            views.append(random_view(sample.image, config.data, random))
            labels += sample.labels
        targets = {"labels": torch.tensor(labels), "count": torch.tensor(float(len(labels)))}
        return stack_views(views, jitter=config.data.jitter > 0) | targets

    accuracy = Evaluation(
        lambda _: _accuracy(model, held_out, config, world), config.train.eval_every
    )
    steps = config.train.total_steps(len(corpus.train))
    progress = train(Task(model, batch, steps, [accuracy], (), images.prefetch), config, run, world)
    return Outcome(progress.step, progress.metrics, {"seconds": progress.seconds})


def _accuracy(model: Classifier, reader: Reader, config: Config, world: World) -> Metrics:
    def build(positions: range) -> Batch:
        samples = (reader[position] for position in positions)
        views, labels = zip(
            *((centre_view(s.image, config.data), s.labels[0]) for s in samples), strict=True
        )
        return stack_views(views) | {"labels": torch.tensor(labels)}

    chunks = world.batches_of(len(reader.subset), config.train.device_batch_size)
    precision = choose_precision(config.train.precision, world.device)
    sums = torch.zeros(3, dtype=torch.float64, device=world.device)
    for batch in load_ahead(build, chunks, world, config.data.loader_workers):
        batch = to_device(batch, world.device)
        with precision.autocast():
            logits = model.logits(batch)
        right = logits.topk(min(5, logits.shape[1])).indices == batch["labels"][:, None]
        loss = F.cross_entropy(logits.float(), batch["labels"], reduction="sum")
        sums += torch.stack([100 * right[:, 0].sum(), 100 * right.sum(), loss])
    means = np.sum(world.gather(sums.tolist()), axis=0) / len(reader.subset)
    return dict(zip(("top1", "top5", "val_loss"), means.tolist(), strict=True))
