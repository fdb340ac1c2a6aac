"""A bounded sample of a run's images and captions, for the probes, adaptation and search."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.config import Config
from pipeline.data.shards.batches import Corpus, Mixture
from pipeline.data.shards.read import DecodedSample, Reader, Subset
from pipeline.data.words import words_in
from pipeline.inference.map_images import image_batches, stack_pixels
from pipeline.model.backbone import Backbone
from pipeline.model.backbone_settings import (
    configured_preprocessing,
)
from pipeline.tasks.features import (
    features_on_device,
)
from pipeline.train.loader import Batch
from pipeline.train.world import World

MOST_IMAGES = 2000
"""To fit on, and again to score on. With `MOST_WORDS` it bounds the time and the memory."""
MOST_ADAPTATION_IMAGES = 5000
"""To fit on, in a run that adapts or fits a search head."""
MOST_WORDS = 1500
MOST_BATCH_IMAGES = 64
"""Larger batches would be too few to keep every loader process busy."""


@dataclass(frozen=True)
class CorpusSample:
    """Training images to fit on, followed by validation images to score on."""

    subsets: tuple[Subset, ...]
    """One for each training dataset, and then the validation images."""
    captions: list[list[str]]

    @staticmethod
    def of(corpus: Corpus, config: Config) -> CorpusSample:
        """Returns the sample of a corpus. A small one is taken whole, in its own order."""
        mixture, adapt = Mixture.of(corpus.train), config.adapt
        most = MOST_ADAPTATION_IMAGES if adapt.align or adapt.text_encoder else MOST_IMAGES
        limits = [*(math.ceil(share * most) for share in mixture.shares), MOST_IMAGES]
        subsets = tuple(
            subset if len(subset) <= limit else subset.shuffled().slice(0, limit)
            for subset, limit in zip((*mixture.subsets, corpus.val), limits, strict=True)
        )
        rows = (row for subset in subsets for row in subset.index_rows())
        return CorpusSample(
            subsets, [row["captions"][: config.data.captions_per_image] for row in rows]
        )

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
        batches = centre_crops(self.subsets, config, world, most=most)
        return features_on_device(backbone, batches, config, world)


def centre_crops(
    subsets: Sequence[Subset],
    config: Config,
    world: World,
    *,
    most: int | None = None,
    progress: str | None = None,
) -> Iterator[Batch]:
    """Yields this rank's share of the subsets' images, with their `samples` beside the `pixels`."""
    readers, steps = (
        [Reader(each, config.data) for each in subsets],
        configured_preprocessing(config),
    )
    places = [(reader, n) for reader in readers for n in range(len(reader.subset))][:most]

    def load(place: tuple[Reader, int]) -> DecodedSample[np.ndarray]:
        sample = place[0][place[1]]
        return sample.with_image(steps.centre_crop(sample.image))

    def collate(crops: list[DecodedSample[np.ndarray]]) -> Batch:
        samples = [each.with_image(None) for each in crops]
        return stack_pixels([each.image for each in crops]) | {"samples": samples}

    return image_batches(
        places,
        load,
        batch_images(config),
        world,
        workers=config.data.loader_workers,
        threads=1,
        collate=collate,
        progress=progress,
    )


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
