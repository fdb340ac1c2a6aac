"""Moved."""

from dataclasses import replace
from typing import Any

from pipeline.data.image_set import ImageSet
from pipeline.data.shards.options import ShardOptions as ShardOptions
from pipeline.data.shards.packing import SplitPlan
from pipeline.data.sources import readers


def converted(source: Any) -> Any:
    """Moved."""
    if isinstance(source, ImageSet):
        return source
    needs = getattr(source.read(), "needs_captions", True)
    return replace(vars(readers)["_image_set"](source), needs_captions=needs)


class SplitPlanner(SplitPlan):
    """Moved."""

    content_hash = SplitPlan.content

    def __init__(self, dataset: Any, source: Any, options: Any) -> None:
        super().__init__(dataset, converted(source), options)
