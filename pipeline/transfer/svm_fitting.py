"""One class's linear SVM, with its cost picked by cross-validation."""

import numpy as np
from sklearn.metrics import average_precision_score
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import LinearSVC

from pipeline.config import SvmConfig


def average_precision(
    train: tuple[np.ndarray, np.ndarray], test: tuple[np.ndarray, np.ndarray], svm: SvmConfig
) -> float:
    """In percent. Each split is features, and whether each image is a positive."""
    model = _fit(*train, _best_cost(*train, svm))
    return 100 * float(average_precision_score(test[1], model.decision_function(test[0])))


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
