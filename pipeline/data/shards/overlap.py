"""Moved."""

from pipeline.data.image_set import warn_of_shared as warn_of_shared
from pipeline.data.shards.batches import Corpus, Mixture
from pipeline.data.shards.read import Subset


def warn_of_overlap(train: Subset | Mixture, val: Subset) -> None:
    """Moved."""
    Corpus(train, val).warn_of_overlap()
