"""Finding the images whose bytes an earlier one has, in a pass before any shard is written."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from pipeline.data.shards.plans import Plan
from pipeline.data.spill import Spill
from pipeline.digests import checksum
from pipeline.progress import progress_bar

ParallelMap = Callable[[Callable[[Plan], Any], Iterable[Plan]], Iterable[Any]]

Copy = tuple[str, str, int, str]
"""An image's checksum, its plan's stem, its position there, and its name."""


def with_duplicates(
    plans: Callable[[], Iterator[Plan]], count: int, parallel_map: ParallelMap
) -> Iterator[Plan]:
    """The copy that stays does not depend on the order in which the workers finish."""
    by_content: Spill[Copy] = Spill()
    with progress_bar("Looking for duplicates", count, "shard") as advance:
        for digests in parallel_map(_digests, plans()):
            for digest, stem, position, name in digests:
                by_content.add(f"{digest} {stem} {position:012d}", (digest, stem, position, name))
            advance(1)
    by_plan: Spill[tuple[int, str]] = Spill()
    kept_digest = kept_name = ""
    for digest, stem, position, name in by_content:
        if digest == kept_digest:
            by_plan.add(stem, (position, kept_name))
        else:
            kept_digest, kept_name = digest, name
    return (replace(plan, duplicates=dict(by_plan.values_of(plan.stem))) for plan in plans())


def _digests(plan: Plan) -> list[Copy]:
    return [
        (checksum(content), plan.stem, position, sample.source)
        for position, (sample, content) in enumerate(plan.images())
        if isinstance(content, bytes) and not plan.objection(position, sample, content)
    ]
