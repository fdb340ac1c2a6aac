"""The caption probe, which scores a frozen backbone without labels and without a head.

Ridge regression maps the features of training images to the TF-IDF vectors of their captions. The
score is the mean average precision, over the words, at finding the validation images that have
each word.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from pipeline.pretrain.bootstrap import (
    Score,
    resample_counts,
    shuffled_mean_ap,
    weighted_mean_ap,
)
from pipeline.pretrain.ridge import ridge_predictions
from pipeline.pretrain.sample import Sample

FEWEST_SCORED_IMAGES = 10
MOST_WORDS = 1000
RIDGE_PENALTY = 1.0
SHUFFLES = 20
"""How often the validation captions are shuffled, to learn what a score by chance looks like."""


@dataclass(frozen=True)
class CaptionProbe:
    """The words of a sample's captions."""

    targets: np.ndarray
    """(fitted images, words): TF-IDF weights."""
    present: np.ndarray
    """(scored images, words): whether an image's captions have the word."""

    @staticmethod
    def of(sample: Sample) -> CaptionProbe | None:
        """Returns the probe on a sample; None if no word tells its images apart.

        It uses the commonest words that at least half of the training images lack.
        """
        fitted, scored = np.split(
            sample.tf_idf.vectors(sample.word_counts).numpy(), [sample.fitted]
        )
        is_rare = sample.tf_idf.images_with.numpy() <= len(fitted) / 2
        words = np.flatnonzero(is_rare & scored.any(0) & ~scored.all(0))[:MOST_WORDS]
        if not len(words) or len(scored) < FEWEST_SCORED_IMAGES:
            return None
        return CaptionProbe(fitted[:, words], scored[:, words] > 0)

    def score(self, train: Tensor, val: Tensor) -> Score:
        """Returns the score of the training and validation images' L2-normalised features."""
        predictions = ridge_predictions(train.double(), self.targets, val.double(), RIDGE_PENALTY)
        weights = np.concatenate([np.ones((1, len(val)), np.float32), resample_counts(len(val))])
        value, *resampled = weighted_mean_ap(
            predictions, self.present, ~self.present, weights
        ).tolist()
        chance = shuffled_mean_ap(predictions, self.present, SHUFFLES)
        return Score(value, resampled, bool(value > np.mean(chance) + 4 * np.std(chance) + 1e-6))
