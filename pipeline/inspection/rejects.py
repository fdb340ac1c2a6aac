"""Counts a dataset's rejects by reason, from a bounded part of `rejected.jsonl`."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pipeline.data.shards.excerpt import read_range
from pipeline.data.shards.manifest import DatasetFolder, Split
from pipeline.io.storage import Location

MOST_BYTES = 2 * 2**20
PIECES = 16
"""A larger file is read in so many evenly spaced pieces, as it is sorted by split and name."""
COMMONEST_REASONS = 12
_PARTICULARS = re.compile(r'"[^"]*"|(?<!\S)\S*?(?:\d|/|\w\.\w)\S*')
"""Quoted text, and words that are numbers, paths or file names."""


def describe_rejects(dataset: DatasetFolder, splits: Mapping[str, Split]) -> dict[str, Any]:
    """Returns the exact numbers of rejects, and the commonest reasons among the rows read."""
    images = sum(split.rejected for split in splits.values())
    captions = sum(split.rejected_captions for split in splits.values())
    counts: Counter[tuple[str, str]] = Counter()
    examples: dict[tuple[str, str], dict[str, str]] = {}
    for line in _read_lines(dataset.rejected) if images or captions else ():
        with suppress(ValueError, KeyError, TypeError):  # people may have edited this file
            row = json.loads(line)
            if row["split"] in splits:  # or it is left from a sharding that failed
                key = row.get("kind", "image"), _PARTICULARS.sub("…", row["reason"][:300])
                examples.setdefault(key, {"source": row["source"], "reason": row["reason"]})
                counts[key] += 1
    return {
        "images": images,
        "captions": captions,
        "file": str(dataset.rejected),
        "exact": counts.total() == images + captions,
        "rows_read": counts.total(),
        "reasons": [
            {"kind": key[0], "reason": key[1], "count": count, "example": examples[key]}
            for key, count in counts.most_common(COMMONEST_REASONS)
        ],
    }


def _read_lines(file: Location) -> list[bytes]:
    """Returns the lines of a small file, or the whole lines in pieces of a large one."""
    if not file.is_file():
        return []
    if (size := file.size()) <= MOST_BYTES:
        return file.read_bytes().splitlines()
    starts = (size * piece // PIECES for piece in range(PIECES))
    pieces = (read_range(file, start, start + MOST_BYTES // PIECES) for start in starts)
    return [line for piece in pieces for line in piece.split(b"\n")[1:-1]]
