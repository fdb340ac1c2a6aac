"""`voc07`: SVMs on a frozen backbone's features."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import safetensors.numpy
import torch

from pipeline.config import Config
from pipeline.data.content import ImageFiles
from pipeline.data.images.value_range import Scaling
from pipeline.data.sources import voc
from pipeline.errors import UsageError
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location
from pipeline.model.backbone import Backbone
from pipeline.model.classifier import Classifier, HeadSpec
from pipeline.model.formats.native import save_classifier
from pipeline.runs.folder import RunFolder
from pipeline.tasks import svm
from pipeline.tasks.base import DatasetSummary, PreparedTask, RunContext, TransferTask
from pipeline.tasks.features import checked_features, load_own_share
from pipeline.train.device import choose_precision
from pipeline.train.task import Outcome
from pipeline.train.world import World

log = logging.getLogger(__name__)

FEATURES_VERSION = 1


class Voc07(TransferTask):
    """Scores a frozen backbone by one linear SVM per VOC class."""

    def read_dataset(self, config: Config) -> DatasetSummary:
        """Reads the labels of VOC2007's trainval and test splits."""
        self.labels = VocLabels.read(self.root)
        return self.labels.summary

    def prepare(self, context: RunContext) -> PreparedTask:
        """Returns the SVM evaluation, which trains no weights."""
        return PreparedTask(partial(evaluate, self.labels, self.images, context.scaling))


@dataclass(frozen=True)
class VocLabels:
    """VOC's image files and class labels: first those to fit on, then those to score on."""

    summary: DatasetSummary
    classes: tuple[str, ...]
    files: list[Location]
    labels: np.ndarray  # (files, classes)

    @staticmethod
    def read(root: Location, fitted: str = "trainval", scored: str = "test") -> VocLabels:
        """Reads the two named splits of VOC2007."""
        year = voc.require_voc2007(root)
        splits = [voc.read_split(year, name) for name in (fitted, scored)]
        classes, images = voc.classes_of(splits), splits[0].images + splits[1].images
        labels = np.full((len(images), len(classes)), svm.NEGATIVE, dtype=np.int8)
        for row, image in zip(labels, images, strict=True):
            for thing in image.objects:
                place = classes.index(thing.name)
                row[place] = max(row[place], svm.DIFFICULT if thing.difficult else svm.POSITIVE)
        edge = len(splits[0].images)
        if not any(svm.can_be_scored(each[:edge], each[edge:]) for each in labels.T):
            raise UsageError(
                f"{year}: no class has positives and negatives in {fitted} and a positive in "
                f"{scored}. Give it more annotated images."
            )
        identity, files = fingerprint([s.identity for s in splits]), [each.file for each in images]
        summary = DatasetSummary(
            identity, edge, len(files) - edge, train_files=files[:edge], eval_files=files[edge:]
        )
        return VocLabels(summary, classes, files, labels)

    def split(self, features: np.ndarray) -> tuple[svm.Labelled, svm.Labelled]:
        """Returns the files' features with their labels: those to fit on, and those to score on."""
        edge = self.summary.train_images
        return (features[:edge], self.labels[:edge]), (features[edge:], self.labels[edge:])


def evaluate(
    data: VocLabels,
    images: ImageFiles,
    scaling: Scaling,
    backbone: Backbone,
    config: Config,
    run: RunFolder,
    world: World,
) -> Outcome:
    """Returns a backbone's mAP. The features are stored, so that a resume skips extracting them."""
    stored = run.location / f"features-v{FEATURES_VERSION}.safetensors"
    if world.broadcast(stored.is_file()):
        features = safetensors.numpy.load(stored.read_bytes())["features"]
    else:
        batches = load_own_share(data.files, config, world, scaling)
        features = checked_features(backbone, batches, len(data.files), images, config, world)
        if world.is_rank_zero:
            stored.write_bytes(safetensors.numpy.save({"features": features}))
    train, test = data.split(features)
    svms = svm.fit_svms(train, config.svm, world)
    if world.is_rank_zero:
        save_classifier(_as_classifier(backbone, data.classes, svms, config, world), run.model)
    precisions = svm.precisions_of(svm.outputs_of(svms, train, test), test[1])
    scores = dict(zip(data.classes, precisions, strict=True))
    unscored = [name for name, score in scores.items() if score is None]
    if unscored and world.is_rank_zero:
        log.warning(
            "Classes left out of the mean, because a split has no positive image of them: %s.",
            ", ".join(unscored),
        )
    details = {"per_class_AP": scores, "classes_without_positives": unscored}
    return Outcome(0, {"mAP": svm.mean_ap(list(scores.values()))}, details)


def _as_classifier(
    backbone: Backbone,
    classes: Sequence[str],
    svms: Sequence[svm.Svm | None],
    config: Config,
    world: World,
) -> Classifier:
    """Returns the backbone with the SVMs as its head. A class without one is left out."""
    fitted = {name: each for name, each in zip(classes, svms, strict=True) if each}
    precision = choose_precision(config.train.precision, world.device).name
    head = HeadSpec(unit_features=True, multilabel=True, precision=precision)
    model = Classifier(backbone, list(fitted), head, config.data)
    weight, bias = (torch.tensor(np.array(each)) for each in zip(*fitted.values(), strict=True))
    model.head.load_state_dict({"weight": weight, "bias": bias})
    return model
