"""Counting what a split leaves out, and listing it in `rejected.jsonl`."""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path

from pipeline.data.shards.manifest import DatasetFolder
from pipeline.data.sources.files import text_lines
from pipeline.data.sources.listing import Filter, Reject
from pipeline.data.spill import Spill
from pipeline.errors import UsageError

ALWAYS_TOLERATED = 20
MOST_REASONS = 1000


class Rejects:
    def __init__(self) -> None:
        self.rows: Spill[Reject] = Spill()
        self._counts: Counter[tuple[str, Filter | None]] = Counter()

    def add(self, rejects: Iterable[Reject]) -> None:
        for reject in rejects:
            self.rows.add(reject.source, reject)
            self._counts[reject.kind, reject.filter] += 1

    def count(self, kind: str) -> int:
        return sum(count for (own, _), count in self._counts.items() if own == kind)

    def by_filter(self, filters: Iterable[Filter]) -> dict[str, dict[str, int]]:
        kinds = ("image", "caption")
        return {name: {f"{k}s": self._counts[k, name] for k in kinds} for name in filters}

    def require_few(self, accepted: int, limit: float, origin: str, listed_in: str) -> None:
        """What a filter took does not count against the limit."""
        faulty, given = self._counts["image", None], accepted + self.count("image")
        if accepted and (faulty <= ALWAYS_TOLERATED or faulty <= limit * given):
            return
        if not given:
            raise UsageError(f"{origin} holds no images. Give a source that does.")
        rejected = faulty if accepted else given
        example, times = self._commonest(with_filtered=not accepted)
        way_out = f", or raise --max-rejected from {limit:.0%}" if accepted else ""
        flag = "--caption-column" if example.reason.startswith("the caption") else "--images"
        remedy = "Loosen that filter" if example.filter else f"Mend them or check {flag}{way_out}"
        raise UsageError(
            f"{origin}: {rejected} of {given} images ({rejected / given:.1%}) were rejected. For "
            f'{times}, such as "{example.source}": {example.reason}. {listed_in} lists them all. '
            f"{remedy}, and repeat the command."
        )

    def _commonest(self, with_filtered: bool) -> tuple[Reject, int]:
        examples: dict[str, Reject] = {}
        times: Counter[str] = Counter()
        for reject in self.rows:
            if reject.kind == "image" and (with_filtered or not reject.filter):
                reason = re.sub(r"\S*[\d.]\S*", "", reject.reason)  # without numbers and names
                if reason in times or len(times) < MOST_REASONS:
                    examples.setdefault(reason, reject)
                    times[reason] += 1
        reason, count = times.most_common(1)[0]
        return examples[reason], count


def write_rejects(
    dataset: DatasetFolder, kept: Collection[str], new: Mapping[str, Rejects]
) -> None:
    """`kept`: the splits whose rows stay."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "rejected.jsonl"
        with path.open("w", encoding="utf-8", newline="") as file:
            if kept and dataset.rejected.is_file():
                earlier = text_lines(dataset.rejected)
                file.writelines(line for line in earlier if json.loads(line)["split"] in kept)
            for split, rejects in new.items():
                for reject in rejects.rows:
                    row = {key: value for key, value in asdict(reject).items() if value is not None}
                    print(json.dumps({"split": split} | row), file=file)
        dataset.rejected.upload(path)
