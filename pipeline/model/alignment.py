"""Adaptation's losses: where an image's pooled features should move, given its captions.

Images that are alike in both their starting features and their captions are neighbours. What
varies among neighbours is taken for noise: the targets shrink those directions, and move each
image towards its neighbours. So the targets keep what the starting weights already tell apart.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.model.ridge import relative_penalty, ridge

CAPTION_DIMENSIONS = 128
CAPTION_WEIGHT = 2.0
"""How much the captions count in finding neighbours, where the features count 1."""
NEIGHBOURS = 16
WHITENING_ROUNDS = 2
FEATURE_SMOOTHING, CAPTION_SMOOTHING = 0.4, 0.3
"""The share of its neighbours' mean in an image's target, and in its caption's."""
TEMPERATURE = 0.16
TARGET_WEIGHT = 2.0


def centred(rows: Tensor, fitted: int | None = None) -> Tensor:
    """Returns the rows at length 1, after subtracting the mean of the first `fitted`, or of all."""
    return F.normalize(rows - rows[:fitted].mean(0))


def visible_directions(features: Tensor, words: Tensor) -> Tensor:
    """Returns the matrix (words, dimensions) that keeps of a caption what the features predict.

    These are the directions of canonical correlation analysis, each weighted by its correlation.
    """
    of_features, of_words = _whitening(features, 2), _whitening(words, 2)
    _, correlations, directions = torch.linalg.svd(
        of_features @ (features.T @ words) @ of_words, full_matrices=False
    )
    return (of_words @ directions.T * correlations)[:, :CAPTION_DIMENSIONS]


class Alignment(nn.Module):
    """Holds a sample of the training images, and computes any image's targets and losses from it.

    It has no trained weights.
    """

    feature_mean: Tensor
    word_mean: Tensor
    to_captions: Tensor
    whitening: Tensor
    features: Tensor
    captions: Tensor
    to_features: Tensor
    candidates: Tensor

    def __init__(self, pooled: Tensor, words: Tensor) -> None:
        """Takes the sample's starting features, and its captions' TF-IDF vectors."""
        super().__init__()
        self.neighbours = max(1, min(NEIGHBOURS, len(pooled) // 20))
        self.feature_mean, self.word_mean = nn.Buffer(pooled.mean(0)), nn.Buffer(words.mean(0))
        start = centred(pooled)
        self.to_captions = nn.Buffer(visible_directions(start, centred(words)))
        self.captions = nn.Buffer(F.normalize(centred(words) @ self.to_captions))
        self.features = nn.Buffer(start)
        for _ in range(WHITENING_ROUNDS):
            noise = start - _mean_of(start, self._nearest(self.features, self.captions))
            self.whitening = nn.Buffer(_whitening(noise, 0.1))
            self.features = nn.Buffer(F.normalize(start @ self.whitening))
        targets, captions = self._smoothed(pooled, words)
        self.to_features = nn.Buffer(ridge(captions, targets, relative_penalty(captions, 0.1)))
        self.candidates = nn.Buffer(F.normalize(captions @ self.to_features))

    def forward(self, pooled: Tensor, start: Tensor, words: Tensor) -> Tensor:
        """Returns the mean loss of trained features, given the images' starting ones and words.

        One part picks the image's own caption among the sample's. The other is the cosine
        distance from its target.
        """
        targets, captions = self._smoothed(start, words)
        trained = F.normalize(pooled - self.feature_mean)
        own = (trained * F.normalize(captions @ self.to_features)).sum(1, keepdim=True)
        logits = torch.cat([own, trained @ self.candidates.T], 1) / TEMPERATURE
        distances = 1 - (trained * targets).sum(1)
        return (TARGET_WEIGHT * distances - logits.log_softmax(1)[:, 0]).mean()

    def _smoothed(self, start: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the images' targets and caption vectors, each moved towards its neighbours'."""
        features = F.normalize((start - self.feature_mean) @ self.whitening)
        captions = F.normalize((words - self.word_mean) @ self.to_captions)
        nearest = self._nearest(features, captions)
        around = (F.normalize(_mean_of(each, nearest)) for each in (self.features, self.captions))
        return (
            F.normalize(features.lerp(next(around), FEATURE_SMOOTHING)),
            F.normalize(captions.lerp(next(around), CAPTION_SMOOTHING)),
        )

    def _nearest(self, features: Tensor, captions: Tensor) -> Tensor:
        """Returns each image's neighbours, as positions in the sample."""
        alike = features @ self.features.T + CAPTION_WEIGHT**2 * captions @ self.captions.T
        return alike.topk(self.neighbours).indices


def _mean_of(rows: Tensor, positions: Tensor) -> Tensor:
    """Returns the mean of the rows at each row of positions."""
    return F.embedding_bag(positions, rows, mode="mean")


def _whitening(rows: Tensor, penalty: float) -> Tensor:
    """Returns the symmetric matrix that gives the rows about equal variance in every direction."""
    gram = rows.T @ rows
    gram.diagonal().add_(relative_penalty(rows, penalty))
    variances, directions = torch.linalg.eigh(gram)
    return directions * variances.rsqrt() @ directions.T
