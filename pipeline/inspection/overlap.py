"""Finds images that two splits share, among the index rows that `virtex inspect` has read."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from pipeline.data.shards.excerpt import Excerpt

EXAMPLES = 3
MOST_SPLITS_IN_PAIRS = 6
"""Of more splits, each is compared only with the training data."""


def describe_overlap(groups: Mapping[str, Sequence[Excerpt]]) -> list[dict[str, Any]]:
    """Returns, for pairs of splits, the images of the second that have the bytes of one of the
    first. The first group is the training data.

    `shared` is None unless all images of both were compared, because `found` may then be too low.
    """
    rows = {
        name: [row for excerpt in excerpts for row in excerpt.rows if "crc32" in row]
        for name, excerpts in groups.items()
    }
    sources = {
        name: {(row["size"], row["crc32"]): row["source"] for row in own}
        for name, own in rows.items()
    }
    train, *others = groups
    few = len(groups) <= MOST_SPLITS_IN_PAIRS
    pairs = []
    for first, second in combinations(groups, 2) if few else ((train, name) for name in others):
        found = [
            [sources[first][key], row["source"]]
            for row in rows[second]
            if (key := (row["size"], row["crc32"])) in sources[first]
        ]
        compared = [len(rows[first]), len(rows[second])]
        images = [sum(excerpt.total for excerpt in groups[name]) for name in (first, second)]
        pairs.append(
            {
                "splits": [first, second],
                "exact": compared == images,
                "shared": len(found) if compared == images else None,
                "found": len(found),
                "compared": compared,
                "images": images,
                "examples": found[:EXAMPLES],
            }
        )
    return pairs
