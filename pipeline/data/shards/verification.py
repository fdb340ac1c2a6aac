"""Moved."""

from typing import Any

from pipeline.data.shards.comparing import holds
from pipeline.data.shards.comparing import require_same_tars as require_same_tars


def survey_source(planner: Any, hasher: Any) -> Any:
    """Moved."""
    return planner.survey(hasher)


def matches_source(dataset: Any, split: Any, planner: Any, hasher: Any) -> bool | None:
    """Moved."""
    return holds(split, planner, hasher)


def existed_at(dataset: Any, split: Any, moment: float) -> bool:
    """Moved."""
    return False
