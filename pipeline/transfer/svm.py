"""One linear SVM per class, with its cost picked by cross-validation, scored by AP."""

import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import average_precision_score
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import LinearSVC

from pipeline.config import SvmConfig
from pipeline.train.world import World

POSITIVE, NEGATIVE, DIFFICULT = 1, -1, 0

Labelled = tuple[np.ndarray, np.ndarray]
"""Features (images, channels), and labels (images, classes) or, of one class, (images,)."""


def average_precisions(
    train: Labelled, test: Labelled, svm: SvmConfig, world: World
) -> list[float | None]:
    """In percent, by class, on every rank. None where a split has no positive to go by."""

    def of_class(label: int) -> float | None:
        return _average_precision((train[0], train[1][:, label]), (test[0], test[1][:, label]), svm)

    threads = max(1, (os.cpu_count() or 1) // world.local_size)
    with warnings.catch_warnings(), ThreadPoolExecutor(threads) as fitters:
        warnings.simplefilter("ignore", ConvergenceWarning)
        own = list(fitters.map(of_class, world.share_of(train[1].shape[1])))
    return [score for scores in world.gather(own) for score in scores]


def mean_of_scored(scores: Sequence[float | None]) -> float:
    return float(np.mean([score for score in scores if score is not None]))


def can_be_scored(train_labels: np.ndarray, test_labels: np.ndarray) -> bool:
    return 0 < (train_labels == POSITIVE).sum() < len(train_labels) and POSITIVE in test_labels


def _average_precision(train: Labelled, test: Labelled, svm: SvmConfig) -> float | None:
    if not can_be_scored(train[1], test[1]):
        return None
    features, positive = train[0], train[1] == POSITIVE  # difficult images are negatives here
    counted = test[1] != DIFFICULT
    model = _fit(features, positive, _best_cost(features, positive, svm))
    scores = model.decision_function(test[0][counted])
    return 100 * float(average_precision_score(test[1][counted] == POSITIVE, scores))


def _best_cost(features: np.ndarray, positive: np.ndarray, svm: SvmConfig) -> float:
    folds = min(svm.folds, int(positive.sum()), int((~positive).sum()))
    if folds < 2 or len(svm.costs) == 1:  # a lone positive cannot be cross-validated
        return sorted(svm.costs)[len(svm.costs) // 2]
    splits = list(StratifiedKFold(folds).split(features, positive))

    def validated(cost: float) -> float:
        return sum(
            average_precision_score(
                positive[held],
                _fit(features[kept], positive[kept], cost).decision_function(features[held]),
            )
            for kept, held in splits
        )

    return max(svm.costs, key=validated)


def _fit(features: np.ndarray, positive: np.ndarray, cost: float) -> LinearSVC:
    # The primal solver draws no random numbers, which liblinear's threads would share.
    model = LinearSVC(C=cost, class_weight={True: 2, False: 1}, dual=False, max_iter=2000)
    return model.fit(features, positive)
