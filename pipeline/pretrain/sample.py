"""A bounded sample of a run's images and captions, for the probes, adaptation and search."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.config import Config
from pipeline.data.images.augment import centre_view, stack_views
from pipeline.data.shards.mixture import Corpus, Mixture
from pipeline.data.shards.reader import Reader
from pipeline.data.shards.subset import Subset
from pipeline.data.words import words_in
from pipeline.model.backbone import Backbone
from pipeline.tasks.features import features_on_device
from pipeline.train.loader import Batch, load_batches
from pipeline.train.world import World

MOST_IMAGES = 2000
"""To fit on, and again to score on. With `MOST_WORDS` it bounds the time and the memory."""
MOST_ADAPTATION_IMAGES = 5000
"""To fit on, in a run that adapts or fits a search head."""
MOST_WORDS = 1500
MOST_BATCH_IMAGES = 64
"""Larger batches would be too few to keep every loader process busy."""


@dataclass(frozen=True)
class Sample:
    """Training images to fit on, followed by validation images to score on."""

    subsets: tuple[Subset, ...]
    """One for each training dataset, and then the validation images."""
    captions: list[list[str]]

    @staticmethod
    def of(corpus: Corpus, config: Config) -> Sample:
        """Returns the sample of a corpus. A small one is taken whole, in its own order."""
        mixture, adapt = Mixture.of(corpus.train), config.adapt
        most = MOST_ADAPTATION_IMAGES if adapt.align or adapt.text_encoder else MOST_IMAGES
        limits = [*(math.ceil(share * most) for share in mixture.shares), MOST_IMAGES]
        subsets = tuple(
            subset if len(subset) <= limit else subset.shuffled().slice(0, limit)
            for subset, limit in zip((*mixture.subsets, corpus.val), limits, strict=True)
        )
        rows = (row for subset in subsets for row in subset.index_rows())
        return Sample(subsets, [row["captions"][: config.data.captions_per_image] for row in rows])

    def __len__(self) -> int:
        return len(self.captions)

    @property
    def fitted(self) -> int:
        """The number of training images."""
        return len(self) - len(self.subsets[-1])

    @cached_property
    def word_counts(self) -> list[Counter[str]]:
        """How often each word occurs in each image's captions."""
        return list(map(count_words, self.captions))

    @cached_property
    def tf_idf(self) -> TfIdf:
        """The weights of the training images' words."""
        return TfIdf(self.word_counts[: self.fitted])

    def features(
        self, backbone: Backbone, config: Config, world: World, most: int | None = None
    ) -> Tensor:
        """Returns the unit features of all images, or of the first `most`. Every rank calls this.

        The backbone must be on the device, in eval mode.
        """
        crops = CentreCrops(self.subsets, config, most)
        own = world.share_of(len(crops))
        batches = load_batches(crops.batch, own, world, config.data.loader_workers)
        return features_on_device(backbone, batches, config, world)


class CentreCrops:
    """The images of some subsets, in batches that do not depend on the number of workers."""

    def __init__(self, subsets: Sequence[Subset], config: Config, most: int | None = None) -> None:
        self._data, size = config.data, batch_images(config)
        self._batches = [
            (reader, range(len(subset))[start : start + size])
            for subset in subsets
            for reader in [Reader(subset, config.data)]
            for start in range(0, len(subset), size)
        ][: most and math.ceil(most / size)]

    def __len__(self) -> int:
        return len(self._batches)

    def batch(self, number: int) -> Batch:
        """Returns a batch's `pixels`, and its `samples` without their images."""
        reader, positions = self._batches[number]
        views = [
            sample.with_image(centre_view(sample.image, self._data))
            for sample in map(reader.__getitem__, positions)
        ]
        samples = [each.with_image(None) for each in views]
        return stack_views([each.image for each in views]) | {"samples": samples}


def batch_images(config: Config) -> int:
    """Returns the number of images in a batch that is only evaluated."""
    return min(config.train.device_batch_size, MOST_BATCH_IMAGES)


def count_words(captions: Sequence[str]) -> Counter[str]:
    """Returns how often each word occurs in an image's captions."""
    return Counter(words_in(" ".join(captions)))


class TfIdf:
    """The commonest words that several images have, each with its inverse document frequency."""

    def __init__(self, images: Sequence[Counter[str]]) -> None:
        having = Counter(word for each in images for word in each)
        fewest = min(5, max(2, math.ceil(len(images) / 100)))
        common = [word for word, count in having.most_common(MOST_WORDS) if count >= fewest]
        self.words = common or [""]
        self.images_with = torch.tensor([having[word] for word in self.words])
        self._columns = {word: column for column, word in enumerate(self.words)}
        self._weights = 1 + ((1 + len(images)) / (1 + self.images_with)).log()

    def vectors(self, images: Sequence[Counter[str]]) -> Tensor:
        """Returns each image's vector (images, words), of length 1 unless it has no such word."""
        table = torch.zeros(len(images), len(self.words))
        for row, counts in zip(table.numpy(), images, strict=True):
            for word in counts.keys() & self._columns.keys():
                row[self._columns[word]] = 1 + math.log(counts[word])
        return F.normalize(table * self._weights)
