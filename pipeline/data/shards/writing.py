"""Moved."""

from typing import Any

from pipeline.data.shards import write
from pipeline.data.shards.planner import converted


def shard(dataset: Any, sources: Any, options: Any, compute: Any, **more: Any) -> dict[str, Any]:
    """Moved."""
    return write.shard(dataset, list(map(converted, sources)), compute, options, **more)


def has_moved(split: Any, listing: Any) -> bool:
    """Moved."""
    return bool(split.tars_in != str(listing.images))


def warn_of_unverified_split(dataset: Any, name: str) -> None:
    """Moved."""
