"""From each class's average precisions to the scores that are reported."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.transfer.detection.dataset import Record
from pipeline.transfer.detection.evaluators import (
    OVERLAPS,
    Detection,
    coco_precisions,
    lvis_precisions,
    voc_precisions,
)

_EVALUATORS = {"coco": coco_precisions, "lvis": lvis_precisions, "voc-det": voc_precisions}
_FREQUENCIES = {"r": "rare", "c": "common", "f": "frequent"}


@dataclass(frozen=True)
class Scores:
    """In percent. None where the evaluation images have no object to find."""

    metrics: dict[str, float | None]
    per_class: dict[str, float | None]
    """Of the masks where there are any, else of the boxes."""


def score(
    task: str,
    records: Sequence[Record],
    detections: Sequence[Detection],
    classes: Sequence[str],
    frequencies: Sequence[str] = (),
) -> Scores:
    metrics: dict[str, float | None] = {}
    for kind in ("box",) if task == "voc-det" else ("box", "mask"):
        found: Mapping[int, np.ndarray] = _EVALUATORS[task](records, detections, kind == "mask")
        metrics[f"{kind}_AP"] = _percent(found.values())
        for overlap in (50, 75):
            column = OVERLAPS.index(overlap)
            metrics[f"{kind}_AP{overlap}"] = _percent(row[column] for row in found.values())
        for letter, group in _FREQUENCIES.items() if frequencies else ():
            rows = (row for label, row in found.items() if frequencies[label] == letter)
            metrics[f"{kind}_AP_{group}"] = _percent(rows)
    per_class = {name: _percent(found.get(label, ())) for label, name in enumerate(classes)}
    return Scores(metrics, per_class)


def _percent(precisions: Iterable[np.ndarray | float]) -> float | None:
    values = np.array(list(precisions))
    # Rounded, or VOC's eleven elevenths would come to a hair over 100.
    return round(100 * float(values.mean()), 8) if values.size else None
