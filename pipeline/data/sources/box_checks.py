"""Refuses boxes that cannot be what their format says, and names what they are instead."""

from typing import Literal

import numpy as np

from pipeline.data.image_set import ImageSet, Thing
from pipeline.errors import UsageError

Convention = Literal["size", "corners", "centre"]

MOST_CHECKED_IMAGES = 2000
TOLERANCE = 0.05
"""The share of an image's side by which a box may pass its edge."""

_MEANINGS: dict[Convention, str] = {
    "size": "left, top, width and height",
    "corners": "two corners (left, top, right, bottom)",
    "centre": "a centre, a width and a height",
}
_TO_CORNERS: dict[Convention, np.ndarray] = {
    "size": np.kron([[1, 1], [0, 1]], np.eye(2)),
    "corners": np.eye(4),
    "centre": np.kron([[1, 1], [-0.5, 0.5]], np.eye(2)),
}
"""The matrix that turns a row of four numbers into left, top, right and bottom."""


def require_plausible_boxes(images: ImageSet, convention: Convention) -> None:
    """Raises UsageError if many of a set's boxes do not fit the convention that its format has.

    A few bad boxes are usual, and pass. So do boxes that fit several conventions.
    """
    samples = images.samples()
    samples = samples[:: len(samples) // MOST_CHECKED_IMAGES + 1]
    found = [(sample, thing) for sample in samples for thing in sample.boxes.things]
    if not found:
        return
    in_fractions = samples[0].boxes.frame == "fractions"
    unknown = (1, 1) if in_fractions else (np.inf, np.inf)
    sizes = np.array([sample.boxes.size or unknown for sample, _ in found])  # (boxes, 2)
    corners = np.array([thing.box for _, thing in found]) @ _TO_CORNERS["size"]  # (boxes, 4)
    numbers = corners @ np.linalg.inv(_TO_CORNERS[convention])  # as the file has them

    def refuse(wrong: np.ndarray, cause: str) -> UsageError:
        return UsageError(
            f"{images.origin}: the boxes must be {_MEANINGS[convention]}, in "
            f"{'fractions of the image' if in_fractions else 'pixels'}. However, {cause}, such as "
            f"one of {found[wrong.argmax()][0].source}. Convert the boxes, or export them again."
        )

    tiny = (corners[:, 2:] > np.maximum(corners[:, :2], 0)).all(1) & (corners <= 2).all(1)
    if not in_fractions and tiny.mean() > 0.25:
        raise refuse(tiny, "many end before pixel 2, so they are fractions of the image")
    misfits = {name: _misfits(numbers @ matrix, sizes) for name, matrix in _TO_CORNERS.items()}
    bad = misfits.pop(convention)
    if convention == "size":
        rows = zip(found, numbers.tolist(), strict=True)
        proven = np.array([_is_corners(thing, *row) for (_, thing), row in rows])
        if proven.mean() > 0.5:
            raise refuse(proven, f"their areas or polygons show them to be {_MEANINGS['corners']}")
    if bad.sum() >= max(2, 0.1 * len(bad)):
        share = f"{bad.mean():.0%} of them leave their image or have a negative size"
        if fitting := [_MEANINGS[name] for name, own in misfits.items() if own.mean() <= 0.01]:
            raise refuse(bad, f"they fit as {', or as '.join(fitting)}, and otherwise {share}")
        if bad.mean() > 0.5:
            raise refuse(bad, share)


def _misfits(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:  # (boxes,), bool
    """Marks the boxes that have a negative size, or reach well beyond their image."""
    starts, ends, slack = corners[:, :2], corners[:, 2:], TOLERANCE * sizes
    return np.asarray(((ends < starts) | (starts < -slack) | (ends > sizes + slack)).any(1))


def _is_corners(thing: Thing, left: float, top: float, right: float, bottom: float) -> bool:
    """True if an object's polygons or its area fit these corners, and could not fit a size."""
    if not (TOLERANCE * right < left < right and TOLERANCE * bottom < top < bottom):
        return False
    if isinstance(thing.mask, list):
        ends = np.concatenate(thing.mask).reshape(-1, 2).max(0)
        return bool(np.allclose(ends, (right, bottom), rtol=0.01))
    return abs(thing.area / ((right - left) * (bottom - top)) - 1) < 0.001
