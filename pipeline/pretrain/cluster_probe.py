"""The cluster probe: a backbone's 1-shot accuracy on classes that are found without labels.

The classes are k-means clusters of the starting features and the captions together. Where the
starting weights already separate the images, their clusters win, and merging them costs points.
Where they do not, the captions decide. Captions alone would approve of any backbone that has
learnt them, whatever it has lost.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.seeds import generator
from pipeline.model.alignment import centred, visible_directions
from pipeline.pretrain.bootstrap import Score, accuracy_score
from pipeline.pretrain.sample import Sample

CAPTION_WEIGHTS = (0.6, 0.7, 0.8) * 2
"""How much the captions count in each clustering, where the features count 1."""
IMAGES_PER_CLUSTER = 40
FEWEST_CLUSTERS = 8
ITERATIONS = 15
DRAWS = 10


@dataclass(frozen=True)
class ClusterProbe:
    """Several clusterings of a sample's images."""

    clusterings: list[np.ndarray]
    """Each has the cluster of every image."""

    @staticmethod
    def of(sample: Sample, start: Tensor) -> ClusterProbe:
        """Returns the probe for a sample with these starting features."""
        fitted = sample.fitted
        features = centred(start, fitted)
        words = centred(sample.tf_idf.vectors(sample.word_counts), fitted).to(start)
        captions = F.normalize(words @ visible_directions(features[:fitted], words[:fitted]))
        clusters = min(fitted, max(FEWEST_CLUSTERS, fitted // IMAGES_PER_CLUSTER))
        joined = (torch.cat([features, weight * captions], 1) for weight in CAPTION_WEIGHTS)
        return ClusterProbe([_k_means(each, fitted, clusters, n) for n, each in enumerate(joined)])

    def score(self, train: Tensor, val: Tensor) -> Score:
        """Returns how often a validation image is nearest to its own cluster's one example."""
        features, right = centred(torch.cat([train, val]), len(train)), []
        random = generator("cluster probe")
        for clusters in self.clusterings:
            for _ in range(DRAWS):
                order = random.permutation(len(train))
                drawn, first = np.unique(clusters[order], return_index=True)
                nearest = (features[len(train) :] @ features[order[first]].T).argmax(1)
                right.append(drawn[nearest.cpu().numpy()] == clusters[len(train) :])
        return accuracy_score(np.mean(right, 0))


def _k_means(rows: Tensor, fitted: int, clusters: int, seed: int) -> np.ndarray:
    """Returns every row's cluster by cosine similarity. The first `fitted` place the centres."""
    centres = F.normalize(rows[generator("k-means", seed).permutation(fitted)[:clusters]])
    for _ in range(ITERATIONS):
        members = F.one_hot((rows[:fitted] @ centres.T).argmax(1), clusters).to(rows)
        centres = F.normalize(members.T @ rows[:fitted])
    return (rows @ centres.T).argmax(1).cpu().numpy()
