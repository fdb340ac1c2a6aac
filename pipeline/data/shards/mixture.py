"""Moved."""

from pipeline.data.shards.batches import Corpus as Corpus
from pipeline.data.shards.batches import Mixture as Mixture
from pipeline.data.shards.batches import parse_shares as parse_shares
