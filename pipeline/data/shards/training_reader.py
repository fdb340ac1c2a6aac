"""Moved."""

from pipeline.data.shards.batches import TrainingReader as TrainingReader
from pipeline.data.shards.batches import require_cache_room as require_cache_room
