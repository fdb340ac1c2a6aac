"""Image classification: a linear layer on a frozen backbone, or fine-tuning the whole backbone."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config import Config
from pipeline.data.images.augment import centre_view, stack_views
from pipeline.data.images.training_views import training_views
from pipeline.data.images.value_range import AS_IN_0_1
from pipeline.data.seeds import seed_for
from pipeline.data.shards.manifest import DatasetFolder
from pipeline.data.shards.mixture import Corpus
from pipeline.data.shards.planner import ShardOptions, SplitPlanner
from pipeline.data.shards.reader import Reader
from pipeline.data.shards.subset import Subset
from pipeline.data.shards.training_reader import TrainingReader
from pipeline.data.shards.verification import existed_at, matches_source
from pipeline.data.shards.writing import shard
from pipeline.data.sources.labelled import class_folder_splits, inaturalist_splits
from pipeline.data.sources.listing import FileSplit
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location
from pipeline.model.backbone import Backbone
from pipeline.model.classifier import Classifier, HeadSpec, best_classes
from pipeline.model.formats.native import save_classifier
from pipeline.runs.folder import RunFolder, RunRecord
from pipeline.runs.legacy import all_same
from pipeline.runtime.compute import Compute
from pipeline.runtime.preflight import require_batch_statistics, require_cache
from pipeline.tasks.base import DatasetSummary, PreparedTask, RunContext, TransferTask
from pipeline.tasks.class_scores import class_scores, mean_class_top1
from pipeline.train.device import choose_precision
from pipeline.train.loader import Batch, load_batches, to_device
from pipeline.train.loop import train
from pipeline.train.task import Evaluation, Metrics, Outcome, Task
from pipeline.train.world import World


class LinearClassification(TransferTask):
    """Trains a linear classifier on a frozen backbone, from class folders."""

    frozen = True
    detailed = False
    """True if it validates in fp32, and reports each class's scores and the confusion matrix."""

    def read_splits(self) -> list[FileSplit]:
        """Returns the training split, then the validation split."""
        return class_folder_splits(self.root)

    def read_dataset(self, config: Config) -> DatasetSummary:
        """Lists the labelled images of both splits."""
        self.splits = self.read_splits()
        train, val = (split.read().files() for split in self.splits)
        identity = fingerprint([split.identity for split in self.splits])
        return DatasetSummary(identity, len(train), len(val), train_files=train, eval_files=val)

    def had_same_images(self, record: RunRecord) -> bool | None:
        """Compares the images with the shards that a run of release 0.1.0 read."""
        assert self.images.hasher.storage
        dataset = self._legacy_dataset(self.images.hasher.storage)
        splits = dataset.splits().values()
        if splits and all(existed_at(dataset, split, record.started) for split in splits):
            return self._has_same_images(dataset)
        return None

    def fine_tuned(self, name: str) -> LinearClassification:
        """Returns a task of that name that trains the whole backbone on the same images."""
        other = copy(self)
        other.name, other.frozen = name, False
        return other

    def dataset(self, storage: Location, *, legacy: bool = False) -> DatasetFolder:
        """Returns the sharded copy of the images. All runs on the same images share it.

        A copy that release 0.1.0 made serves its own runs (`legacy`), and others if it is verified.
        """
        older = self._legacy_dataset(storage)
        if older.splits() and (legacy or self._has_same_images(older)):
            return older
        return DatasetFolder(storage, f"classes-{self.content[:8]}")

    def shard(self, dataset: DatasetFolder, compute: Compute) -> dict[str, Any]:
        """Shards the images unless that has been done, and returns the dataset's summary."""
        missing = [] if dataset.splits() else self.splits
        return shard(
            dataset,
            missing,
            ShardOptions(),
            compute,
            wait=True,
            check=lambda _: self.images.require_unchanged(),
        )

    def _legacy_dataset(self, storage: Location) -> DatasetFolder:
        """Returns where release 0.1.0 sharded images with these names and sizes."""
        return DatasetFolder(storage, f"classes-{self.summary.identity[:8]}")

    def _has_same_images(self, dataset: DatasetFolder) -> bool | None:
        """Returns whether a finished dataset holds these images; None if that is unknown."""
        stored, hasher = dataset.splits(), self.images.hasher
        planners = (SplitPlanner(dataset, split, ShardOptions()) for split in self.splits)
        return all_same(matches_source(dataset, stored[p.source.name], p, hasher) for p in planners)

    def prepare(self, context: RunContext) -> PreparedTask:
        """Shards the images if need be, and returns the classifier's training."""
        config = context.config
        dataset = self.dataset(context.storage, legacy=context.scaling == AS_IN_0_1)
        if not self.frozen:
            require_batch_statistics(config, context.placement)
        rejected = self.shard(dataset, context.compute)["rejected"]
        splits = dataset.splits()
        train, val = (
            replace(Subset.of(dataset, splits[name]), scaling=context.scaling)
            for name in ("train", "val")
        )
        train = train.fraction(config.data.fraction, config.data.fraction_seed)
        require_cache(train, config, context.placement)
        about = {
            "dataset": dataset.name,
            "train_images": len(train),
            "eval_images": len(val),
            "classes": len(train.classes),
            "rejected": rejected,
            **({"validation_precision": "fp32"} if self.detailed else {}),
        }
        measure = partial(classify, Corpus(train, val), self.frozen, self.detailed)
        return PreparedTask(measure, config.train.total_steps(len(train)), about)


class FineTunedClassification(LinearClassification):
    """Trains the backbone and a linear classifier, from iNaturalist's files or class folders."""

    frozen = False

    def read_splits(self) -> list[FileSplit]:
        """Returns the training and validation splits of iNaturalist, or of class folders."""
        return inaturalist_splits(self.root)


class ClassifierLoss(nn.Module):
    """The module that the loop trains: it maps a batch to a classifier's loss."""

    def __init__(self, classifier: Classifier, *, frozen: bool) -> None:
        super().__init__()
        # Not the classifier as one submodule: checkpoints and learning rates go by these names.
        self.backbone, self.head = classifier.backbone.requires_grad_(not frozen), classifier.head
        self.frozen = frozen

    def train(self, mode: bool = True) -> ClassifierLoss:
        """Sets the training mode. A frozen backbone stays in eval mode."""
        super().train(mode)
        self.backbone.train(mode and not self.frozen)
        return self

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the cross-entropy, summed over the batch."""
        logits = self.head(self.backbone.pooled(self.backbone.normalise(batch)))
        return {"labels": F.cross_entropy(logits.float(), batch["labels"], reduction="sum")}


def classify(
    corpus: Corpus,
    frozen: bool,
    detailed: bool,
    backbone: Backbone,
    config: Config,
    run: RunFolder,
    world: World,
) -> Outcome:
    """Trains a classifier on the backbone, stores it, and returns its validation accuracy."""
    torch.manual_seed(seed_for("classifier", config.train.seed))
    precision = "fp32" if detailed else choose_precision(config.train.precision, world.device).name
    model = Classifier(backbone, corpus.train.classes, HeadSpec(precision=precision), config.data)
    loss = ClassifierLoss(model, frozen=frozen)
    if not frozen:
        backbone.freeze(config.model.freeze, config.model.freeze_batch_norm)
    images, held_out = TrainingReader(corpus.train, config), Reader(corpus.val, config.data)

    def batch(step: int, slots: range) -> Batch:
        views, labels = [], []
        for sample, _ in training_views(images, step, slots, config.data, config.train.seed):
            views.append(sample.image)
            labels += sample.labels
        targets = {"labels": torch.tensor(labels), "count": torch.tensor(float(len(labels)))}
        return stack_views(views, jitter=config.data.jitter > 0) | targets

    validate = lru_cache(maxsize=1)(lambda step: _validate(model, held_out, config, world))
    accuracy = Evaluation(lambda step: validate(step).metrics, config.train.eval_every)
    steps = config.train.total_steps(len(corpus.train))
    task = Task(loss, batch, steps, [accuracy], (), images.prefetch, backbone.spec.is_timm)
    state = train(task, config, run, world)
    if world.is_rank_zero:
        save_classifier(model, run.model)
    if not detailed:
        return Outcome(state.step, state.metrics, {"seconds": state.seconds})
    last = validate(state.step)  # computed again only if the run resumed after its last step
    details = class_scores(model.classes, last.labels, last.predicted[None])
    balanced = {"mean_class_top1": mean_class_top1(details["per_class"])}
    metrics = state.metrics | last.metrics | balanced
    return Outcome(state.step, metrics, {"seconds": state.seconds} | details)


class _Validation(NamedTuple):
    """A validation's top-1 and top-5 in percent and its loss, and the classes of its images."""

    metrics: Metrics
    labels: np.ndarray
    predicted: np.ndarray


@torch.no_grad()
def _validate(model: Classifier, reader: Reader, config: Config, world: World) -> _Validation:
    """Scores the classifier on all ranks' validation images. It must be in eval mode."""

    def build(positions: range) -> Batch:
        samples = (reader[position] for position in positions)
        views, labels = zip(
            *((centre_view(s.image, config.data), s.labels[0]) for s in samples), strict=True
        )
        return stack_views(views) | {"labels": torch.tensor(labels)}

    chunks = world.batches_of(len(reader.subset), config.train.device_batch_size)
    precision = choose_precision(model.head_spec.precision, world.device)
    sums = torch.zeros(3, dtype=torch.float64, device=world.device)
    pairs = [torch.zeros(2, 0, dtype=torch.int64, device=world.device)]
    for batch in load_batches(build, chunks, world, config.data.loader_workers):
        batch = to_device(batch, world.device)
        with precision.autocast():
            logits = model(model.backbone.normalise(batch))
        best = best_classes(logits)
        right = best == batch["labels"][:, None]
        loss = F.cross_entropy(logits.float(), batch["labels"], reduction="sum")
        sums += torch.stack([100 * right[:, 0].sum(), 100 * right.sum(), loss])
        pairs.append(torch.stack([batch["labels"], best[:, 0]]))
    means = np.sum(world.gather(sums.tolist()), axis=0) / len(reader.subset)
    labels, predicted = np.concatenate(world.gather(torch.cat(pairs, 1).cpu().numpy()), axis=1)
    metrics = dict(zip(("top1", "top5", "val_loss"), means.tolist(), strict=True))
    return _Validation(metrics, labels, predicted)
