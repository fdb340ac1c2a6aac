"""The value range: the pixel values that become black and white in images of more than 8 bits.

One range serves a whole dataset. Stretching each image by itself would erase the differences in
brightness between them, so that is left for a run that has no range.
"""

import logging
import math
from collections.abc import Sequence

import numpy as np

from pipeline.errors import UsageError, count_with_noun

log = logging.getLogger(__name__)

ValueRange = tuple[float, float]

SAMPLED_IMAGES = 128
FEWEST_GREY_LEVELS = 20
"""An image that is left with fewer of the 256 counts as blank."""

_SAMPLED_PIXELS = 2**16
_OUTLIER_SHARE = 0.001
_ROUNDING = 0.1
_USUAL_TOPS = [2.0**bits - 1 for bits in (1, 8, 10, 12, 14, 16)]


def parse_value_range(values: Sequence[float] | None, setting: str) -> ValueRange | None:
    """Returns a user's range, or None if it is unset. Raises UsageError if it is not a range."""
    if not values:
        return None
    if len(values) != 2 or not (values[0] < values[1] and math.isfinite(values[1] - values[0])):
        raise UsageError(
            f"{setting} is {list(values)}. Give two numbers: the value of black, then the higher "
            "value of white, such as 0 and 4095."
        )
    return float(values[0]), float(values[1])


def format_range(value_range: ValueRange) -> str:
    """Returns a range as a setting spells it, such as `[0, 4095]`."""
    return f"[{value_range[0]:.7g}, {value_range[1]:.7g}]"


def value_span(samples: np.ndarray) -> ValueRange | None:
    """Returns an image's lowest and highest value, or None if it has no finite one.

    Values far from all the others, such as hot pixels and fill values, are left out.
    """
    stride = math.ceil(math.sqrt(samples.shape[0] * samples.shape[1] / _SAMPLED_PIXELS))
    values = samples[::stride, ::stride].astype(np.float64)
    values = values[np.isfinite(values)]
    if not values.size:
        return None
    lowest, highest = float(values.min()), float(values.max())
    inner = values[(values > lowest) & (values < highest)]
    if not (inner.size and np.ptp(inner)):
        return lowest, highest
    low, high = np.quantile(inner, (_OUTLIER_SHARE, 1 - _OUTLIER_SHARE)).tolist()
    return (
        lowest if low - lowest <= high - low else low,
        highest if highest - high <= high - low else high,
    )


def estimate_range(spans: Sequence[ValueRange]) -> ValueRange | None:
    """Returns one range that covers the spans of sampled images, or None if there are none.

    An end that is close to 0, to 1 or to the largest value of a bit depth is rounded to that.
    """
    if not spans:
        return None
    low, high = min(span[0] for span in spans), max(span[1] for span in spans)
    if low == high:
        low, high = min(low, 0), max(high, 1)
    slack = _ROUNDING * (high - low)
    return (
        0.0 if 0 <= low <= slack else low,
        next((top for top in _USUAL_TOPS if high <= top <= high + slack), high),
    )


def own_range(samples: np.ndarray) -> ValueRange:
    """Returns a range from one image's values alone: the smallest usual bit depth that holds them.

    If none does, or it would leave the image nearly blank, the range is the values' own.
    """
    span = value_span(samples) or (0.0, 1.0)
    depth = 0.0, next((top for top in _USUAL_TOPS if span[1] <= top), span[1])
    if span[0] >= 0 and not is_flattened(span, depth):
        return depth
    return estimate_range([span]) or depth


def is_flattened(span: ValueRange, value_range: ValueRange) -> bool:
    """True if the range makes an image with this span nearly blank, or cuts off most of it."""
    (low, high), (black, white) = span, value_range
    if low == high:
        return not black <= low <= white
    kept = min(high, white) - max(low, black)
    return kept < max(white - black, high - low) * FEWEST_GREY_LEVELS / 256


def choose_range(
    known: ValueRange | None,
    spans: Sequence[ValueRange],
    images: object,
    setting: str = "data.value_range",
) -> ValueRange | None:
    """Returns the known range, or else an estimate from the spans of a sample of `images`.

    Warns of an estimate, and of sampled images that the range would flatten.
    """
    chosen = known or estimate_range(spans)
    if chosen and not known:
        log.warning(
            "Images of more than 8 bits in %s declare no value range. The range %s, estimated "
            "from %s, is mapped to black and white in all of them. To choose it yourself, set %s.",
            *(images, format_range(chosen), count_with_noun(len(spans), "image"), setting),
        )
    if chosen and (flat := [span for span in spans if is_flattened(span, chosen)]):
        log.warning(
            "The value range %s leaves %d of %s sampled from %s nearly blank, such as one with "
            "values in %s. Set %s to a range that fits.",
            *(format_range(chosen), len(flat), count_with_noun(len(spans), "image"), images),
            *(format_range(flat[0]), setting),
        )
    return chosen
