"""`few-shot`: ridge regression on frozen features, from random draws of a few images per class."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.config import Config
from pipeline.data.content import ImageFiles
from pipeline.data.seeds import generator
from pipeline.errors import UsageError, shortened_list
from pipeline.io.storage import Location
from pipeline.model.backbone import Backbone
from pipeline.model.classifier import Classifier, best_classes
from pipeline.model.formats.native import save_classifier
from pipeline.model.ridge import one_hot, ridge_with_bias
from pipeline.runs.run import Run
from pipeline.tasks.base import PreparedTask, RunContext
from pipeline.tasks.features import features_of, require_unchanged
from pipeline.tasks.labelled import LabelledTask, class_scores, mean_class_top1
from pipeline.train.device import choose_precision
from pipeline.train.task import Outcome
from pipeline.train.world import World

log = logging.getLogger(__name__)

RIDGE = 1.0
"""The penalty, as a multiple of the mean squared length of the centred features."""
LOGIT_SCALE = 10.0
"""Turns the regression's outputs, which lie near 0 and 1, into logits."""


@dataclass(frozen=True)
class Draws:
    """The images that the draws use, followed by the validation images."""

    classes: tuple[str, ...]
    files: list[Location]
    labels: np.ndarray  # (files,)
    picks: list[np.ndarray]
    """Each draw's positions in `files`."""
    first_val: int


class FewShot(LabelledTask):
    """Scores a frozen backbone by classifiers that see a few images of each class."""

    def prepare(self, context: RunContext) -> PreparedTask:
        """Draws the images, and returns the evaluation, which runs no training loop."""
        data, settings = self.labelled, context.config.few_shot
        train = data.train.samples()
        number_of = {name: number for number, name in enumerate(data.classes)}
        by_class: dict[str, list[int]] = {name: [] for name in data.classes}
        for position, image in enumerate(train):
            by_class[image.label].append(position)
        if short := [name for name, own in by_class.items() if len(own) < settings.shots]:
            log.warning(
                "These classes have fewer than %d training images, so each draw uses all their "
                "images: %s.",
                *(settings.shots, shortened_list(short)),
            )
        differ = any(len(own) > settings.shots for own in by_class.values())
        picks = [
            _draw(list(by_class.values()), settings.shots, context.config.train.seed, number)
            for number in range(settings.draws if differ else 1)
        ]
        used = np.unique(np.concatenate(picks))
        images = [*(train[position] for position in used), *data.val.samples()]
        draws = Draws(
            data.classes,
            [image.file for image in images],
            np.array([number_of[image.label] for image in images]),
            [np.searchsorted(used, each) for each in picks],
            len(used),
        )
        about = {"shots": settings.shots, "draws": len(picks), "train_images": len(picks[0])}
        return self.prepared(partial(_evaluate, draws, self.images), 0, about)


def _evaluate(
    draws: Draws, images: ImageFiles, backbone: Backbone, config: Config, run: Run, world: World
) -> Outcome:
    """Fits and scores a classifier for each draw, and stores the one nearest to the mean score."""
    flaws: dict[int, str] = {}
    extracted = features_of(draws.files, backbone, config, world, flaws)
    require_unchanged(images, world)
    readable = np.ones(len(draws.files), bool)
    readable[list(flaws)] = False
    features = torch.zeros(len(readable), extracted.shape[1])
    features[readable] = torch.from_numpy(extracted)
    val = draws.first_val + np.flatnonzero(readable[draws.first_val :])
    picks = [each[readable[each]] for each in draws.picks]
    if not all(map(len, (val, *picks))):
        raise UsageError("Too few images can be read, for the reasons above. Fix or replace them.")

    def fit(own: np.ndarray) -> tuple[Tensor, Tensor]:
        return fit_ridge(features[own], torch.from_numpy(draws.labels[own]), len(draws.classes))

    val_features = features[val]
    shared = (F.linear(val_features, *fit(picks[n])) for n in world.share_of(len(picks)))
    own = [best_classes(logits)[:, 0].numpy() for logits in shared]
    predicted = np.stack([each for part in world.gather(own) for each in part])
    scores = 100 * (predicted == draws.labels[val]).mean(1)
    stored = int(np.abs(scores - scores.mean()).argmin())
    if world.is_rank_zero:
        precision = choose_precision(config.train.precision, world.device).name
        head = fit(picks[stored])
        model = Classifier.on_unit_features(backbone, draws.classes, *head, precision=precision)
        save_classifier(model, run.model)

    details = class_scores(draws.classes, draws.labels[val], predicted)
    metrics = {
        "top1": float(scores.mean()),
        "top1_std": float(scores.std(ddof=1)) if len(scores) > 1 else None,
        "stored_top1": float(scores[stored]),
        "mean_class_top1": mean_class_top1(details["per_class"]),
    }
    unreadable = [{"image": str(draws.files[n]), "reason": flaws[n]} for n in sorted(flaws)]
    facts = {"top1_by_draw": scores.tolist(), "stored_draw": stored, "unreadable": unreadable}
    return Outcome(0, metrics, details | facts | {"eval_images": len(val)})


def fit_ridge(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Returns the weight (classes, channels) and the bias that regress on one-hot labels."""
    inputs = features.double()
    penalty = RIDGE * float(inputs.var(0, correction=0).sum()) + 1e-12
    weight, bias = ridge_with_bias(inputs, one_hot(labels, classes), penalty)
    return (LOGIT_SCALE * weight).float(), (LOGIT_SCALE * bias).float()


def _draw(by_class: Sequence[Sequence[int]], shots: int, seed: int, number: int) -> np.ndarray:
    """Returns the positions of one draw's images. A draw of fewer shots lies within it."""
    random = generator("few-shot", seed, number)
    return np.concatenate([random.permutation(own)[:shots] for own in by_class])
