"""Moved."""

from pipeline.data.shards.read import MOST_HELD_OUT as MOST_HELD_OUT
from pipeline.data.shards.read import IndexRow as IndexRow
from pipeline.data.shards.read import Part as Part
from pipeline.data.shards.read import Subset as Subset
