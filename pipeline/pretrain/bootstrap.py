"""A probe's score with its standard error, from resampling the validation images."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.seeds import generator

RESAMPLES = 100


@dataclass(frozen=True)
class Score:
    """A score in percent, and the same score on each bootstrap resample of the images.

    The resamples depend only on the number of images, so two backbones' scores are paired.
    """

    value: float
    resampled: list[float]
    above_chance: bool = True
    """False if features that carry no information could have scored as much."""

    @property
    def error(self) -> float:
        """The standard error of the score."""
        return float(np.std(self.resampled, ddof=1))

    def error_of_gain(self, other: Score) -> float:
        """Returns the paired standard error of the difference from another backbone's score."""
        return float(np.std(np.subtract(self.resampled, other.resampled), ddof=1))


NO_SCORE = Score(0.0, [0.0] * RESAMPLES, above_chance=False)
"""The score of features that are not finite."""


def resample_counts(images: int) -> np.ndarray:
    """Returns how often each image is drawn in each resample, as (resamples, images)."""
    draws = generator("bootstrap").multinomial(images, np.full(images, 1 / images), RESAMPLES)
    return draws.astype(np.float32)


def accuracy_score(right: np.ndarray) -> Score:
    """Returns the score of how often each image was classified rightly, from 0 to 1."""
    resampled = 100 * (resample_counts(len(right)) @ right) / len(right)
    return Score(100 * float(right.mean()), resampled.tolist())


def mean_ap_score(predictions: np.ndarray, positive: np.ndarray, negative: np.ndarray) -> Score:
    """Returns the mean average precision. Each array is (images, classes)."""
    images = len(predictions)
    weights = np.concatenate([np.ones((1, images), np.float32), resample_counts(images)])
    value, *resampled = weighted_mean_ap(predictions, positive, negative, weights).tolist()
    return Score(value, resampled)


def weighted_mean_ap(
    predictions: np.ndarray, positive: np.ndarray, negative: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Returns the mean average precision in percent, once for each row of image weights.

    The first three are (images, classes). A class without a positive is left out of that mean.
    """
    sums, classes = np.zeros(len(weights)), np.zeros(len(weights))
    by_image = torch.from_numpy(weights.T.astype(np.float32, order="C"))
    columns = (np.ascontiguousarray(each.T) for each in (predictions, positive, negative))
    for predicted, is_positive, is_negative in zip(*columns, strict=True):
        # Images with equal predictions are retrieved together, so each value is one threshold.
        thresholds = np.unique(-predicted[is_positive])
        hits, retrieved = (
            _weights_between(thresholds, -predicted, included, by_image)
            for included in (is_positive, is_positive | is_negative)
        )
        precision = hits.cumsum(0) / np.maximum(retrieved.cumsum(0), 1)
        total = hits.sum(0)
        sums += (hits * precision).sum(0) / np.maximum(total, 1)
        classes += total > 0
    return 100 * sums / np.maximum(classes, 1)


def _weights_between(
    thresholds: np.ndarray, values: np.ndarray, included: np.ndarray, weights: Tensor
) -> np.ndarray:
    """Sums the included images' weights in each interval that a sorted threshold ends.

    `weights` is (images, resamples), and the result is (thresholds, resamples).
    """
    (images,) = np.nonzero(included)
    images = images[np.argsort(values[images])]
    starts = np.append(0, np.searchsorted(values[images], thresholds, side="right"))
    sums = F.embedding_bag(torch.from_numpy(images), weights, torch.from_numpy(starts), mode="sum")
    return sums[:-1].double().numpy()


def shuffled_mean_ap(predictions: np.ndarray, positive: np.ndarray, shuffles: int) -> list[float]:
    """Returns the mean average precision in percent, for each of so many shuffles of the labels.

    Both arrays are (images, classes), and every class has a positive.
    """
    images, random = len(predictions), generator("chance")
    # (classes, images): how many images have at least this prediction.
    retrieved = np.stack([_at_least_as_high(each) for each in predictions.T])
    classes, rows = np.nonzero(positive.T)
    counts, starts = positive.sum(0)[classes], np.searchsorted(classes, classes)
    scores = []
    for _ in range(shuffles):
        shuffled = np.argsort(random.permutation(images))[rows]
        keys = np.sort(classes * (images + 1) + retrieved[classes, shuffled])
        precision = (np.searchsorted(keys, keys, side="right") - starts) / (keys % (images + 1))
        scores.append(100 * float((precision / counts).sum()) / positive.shape[1])
    return scores


def _at_least_as_high(values: np.ndarray) -> np.ndarray:
    """Returns, for each value, how many of the values are at least as high."""
    _, places, counts = np.unique(-values, return_inverse=True, return_counts=True)
    return np.asarray(counts.cumsum()[places])
