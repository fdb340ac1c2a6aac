"""Moved."""

from pipeline.data.shards.read import DecodedSample as DecodedSample
from pipeline.data.shards.read import Reader as Reader
