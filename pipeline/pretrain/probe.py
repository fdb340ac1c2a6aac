"""The linear probe on `probe.data`, which picks pretraining's best checkpoint.

It never reads a test split.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from pipeline.config import TIMM, Config
from pipeline.data.content import Hasher, ImageFiles
from pipeline.data.images.value_range import Scaling
from pipeline.data.sources import voc
from pipeline.data.sources.labelled import class_folder_splits, has_class_folders
from pipeline.errors import UsageError
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location
from pipeline.model.backbone import Backbone
from pipeline.pretrain.bootstrap import (
    NO_SCORE,
    Score,
    accuracy_score,
    resample_counts,
    weighted_mean_ap,
)
from pipeline.pretrain.ridge import ridge_predictions
from pipeline.tasks import svm
from pipeline.tasks.features import features_on_device, load_own_share, require_unchanged
from pipeline.tasks.voc07 import VocLabels
from pipeline.train.task import Evaluation, Metrics
from pipeline.train.world import World

RESNET_CROP = 224 / 256
MOST_FOLDER_IMAGES = (10_000, 5_000)
"""To fit on and to score on. Their crops stay in memory between probes."""
MOST_FAST_IMAGES = (5_000, 2_500)
"""The same, with `probe.fast`."""
RIDGE_PENALTY = 0.1
VOC_RIDGE_PENALTY = 1.0


@dataclass(frozen=True)
class ProbeData:
    """The labelled images of `probe.data`, and the way to score features on them."""

    root: Location
    identity: str
    """A fingerprint of the labels, or of the file list."""
    metric: str
    images: ImageFiles
    score: Callable[[Tensor, Config, World], Score]
    """Fits a classifier to the files' features, and returns its score."""
    scaling: Scaling = None

    @property
    def content(self) -> str:
        """A fingerprint of the labels and of the images' bytes."""
        return fingerprint([self.identity, self.images.survey.digest])


class LabelledProbe:
    """Scores a backbone on `probe.data`. It keeps this rank's crops in memory."""

    def __init__(self, data: ProbeData, config: Config, world: World) -> None:
        self.data, self.metric = data, data.metric
        is_timm = config.model.backbone.startswith(TIMM)
        crop = config.data.eval_crop if is_timm else RESNET_CROP
        cropped = replace(config, data=replace(config.data, eval_crop=crop))
        # Decoded now, so that a broken image ends the run at its start.
        files = [*data.images.train, *data.images.val]
        self._batches = list(load_own_share(files, cropped, world, data.scaling))
        require_unchanged(data.images, world)
        self.images = len(files)
        self._scores: dict[int | None, Score] = {}

    def measure(self, backbone: Backbone, step: int | None, config: Config, world: World) -> Score:
        """Returns the score of a step's backbone on every rank. Each step is measured only once."""
        if step is None or step not in self._scores:
            features = self.features(backbone, config, world)
            self._scores[step] = self.score_features(features, config, world)
        return self._scores[step]

    def features(
        self, backbone: Backbone, config: Config, world: World, sample: int | None = None
    ) -> Tensor:
        """Returns the features of all images, or of about `sample`. Every rank calls this.

        The backbone must be on the device, in eval mode.
        """
        own = math.ceil(sample / config.train.device_batch_size / world.size) if sample else None
        return features_on_device(backbone, self._batches[:own], config, world)

    def score_features(self, features: Tensor, config: Config, world: World) -> Score:
        """Returns the score of all images' features, on every rank."""
        return self.data.score(features, config, world) if features.isfinite().all() else NO_SCORE

    def evaluation(self, backbone: Backbone, config: Config, world: World) -> Evaluation:
        """Returns the evaluation that picks the best checkpoint during training."""

        def run(step: int) -> Metrics:
            return {self.metric: self.measure(backbone, step, config, world).value}

        return Evaluation(run, config.probe.every, self.metric, config.probe.patience)


def open_probe(root: Location, hasher: Hasher, *, fast: bool = False) -> ProbeData:
    """Reads the labels of a VOCdevkit or of class folders, for use as a probe."""
    if voc.find_year(root, 2007):
        data = VocLabels.read(root, "train", "val")
        score = functools.partial(voc_score, data)
        images = ImageFiles.read(root, data.summary.train_files, data.summary.eval_files, hasher)
        return ProbeData(root, data.summary.identity, "probe_mAP", images, score)
    if not has_class_folders(root):
        raise UsageError(
            f"probe.data is {root}, which holds neither VOC2007/ nor train/ and val/ with class "
            "folders. Point it at a VOCdevkit or at such a folder."
        )
    splits = class_folder_splits(root)
    files, labels = [], []
    for split, most in zip(splits, MOST_FAST_IMAGES if fast else MOST_FOLDER_IMAGES, strict=True):
        listing = split.read()
        samples = sorted(listing.samples(), key=lambda sample: fingerprint(sample.source))[:most]
        files.append([listing.images / sample.source for sample in samples])
        labels.append([sample.categories[0] for sample in samples])
    identity = fingerprint([split.identity for split in splits])
    images = ImageFiles.read(root, files[0], files[1], hasher)
    return ProbeData(
        root, identity, "probe_top1", images, functools.partial(folder_score, labels[0], labels[1])
    )


def voc_score(data: VocLabels, features: Tensor, config: Config, world: World) -> Score:
    """Returns the mAP of one SVM per VOC class or, with `probe.fast`, of a ridge regression."""
    if config.probe.fast:
        return world.broadcast(_ridge_mean_ap(data, features) if world.is_rank_zero else NO_SCORE)
    train, test = data.split(features.cpu().numpy())
    values = svm.decision_values(train, test, config.svm, world)
    scored = {label: each for label, each in enumerate(values) if each is not None}
    predictions, labels = np.stack(list(scored.values()), axis=1), test[1][:, list(scored)]
    resampled = _weighted_voc_ap(predictions, labels, resample_counts(len(labels)))
    return Score(svm.mean_ap(svm.precisions_of(values, test[1])), resampled)


def _ridge_mean_ap(data: VocLabels, features: Tensor) -> Score:
    """Returns the mAP of one ridge regression for all VOC classes that can be scored."""
    edge = data.summary.train_images
    usable = [svm.can_be_scored(each[:edge], each[edge:]) for each in data.labels.T]
    fitted, scored = np.split(data.labels[:, usable], [edge])
    targets = fitted == svm.POSITIVE  # as for the SVMs, difficult images are negatives here
    predictions = ridge_predictions(features[:edge], targets, features[edge:], VOC_RIDGE_PENALTY)
    weights = np.concatenate([np.ones((1, len(scored)), np.float32), resample_counts(len(scored))])
    value, *resampled = _weighted_voc_ap(predictions, scored, weights)
    return Score(value, resampled)


def _weighted_voc_ap(
    predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> list[float]:
    """Returns the mAP without the difficult images, for each row of image weights."""
    positive, negative = labels == svm.POSITIVE, labels == svm.NEGATIVE
    return list(map(float, weighted_mean_ap(predictions, positive, negative, weights)))


def folder_score(
    fitted: list[str], scored: list[str], features: Tensor, config: Config, world: World
) -> Score:
    """Returns the accuracy of a ridge classifier, whose closed form is quick for many classes."""
    score = NO_SCORE
    if world.is_rank_zero:
        classify = _classify_on_device if config.probe.fast else _classify_on_host
        right = classify(features[: len(fitted)], fitted, features[len(fitted) :]) == scored
        score = accuracy_score(right)
    return world.broadcast(score)


def _classify_on_host(fitted: Tensor, labels: list[str], scored: Tensor) -> np.ndarray:
    """Returns the class that scikit-learn's ridge classifier gives each scored image."""
    from sklearn.linear_model import RidgeClassifier  # slow to import, and few runs need it

    model = RidgeClassifier(RIDGE_PENALTY).fit(fitted.cpu().numpy(), labels)
    return np.asarray(model.predict(scored.cpu().numpy()))


def _classify_on_device(fitted: Tensor, labels: list[str], scored: Tensor) -> np.ndarray:
    """Returns what `_classify_on_host` does, but for rounding."""
    classes, numbers = np.unique(labels, return_inverse=True)
    targets = numbers[:, None] == np.arange(len(classes))
    return np.asarray(classes[ridge_predictions(fitted, targets, scored, RIDGE_PENALTY).argmax(1)])
