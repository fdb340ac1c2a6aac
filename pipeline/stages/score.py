"""`virtex score`."""

import logging
from typing import Any

from pipeline.captioning.caption_files import read_references, read_results
from pipeline.captioning.scores import caption_scores
from pipeline.captioning.spice import require_spice
from pipeline.errors import UsageError, first_few
from pipeline.storage import Location

log = logging.getLogger(__name__)


def score(results: Location, references: Location, *, spice: bool = False) -> dict[str, Any]:
    """Over the images that both files have. The others are named."""
    if spice:
        require_spice()
    written, expected = read_results(results), read_references(references)
    matched = {key: caption for key, caption in written.items() if key in expected}
    if not matched:
        raise UsageError(
            f"{results} ({first_few(written, 3)}) and {references} ({first_few(expected, 3)}) "
            "have no image id in common. Give the references of these images, or caption them "
            f"with --ids {references}."
        )
    missing = [key for key in expected if key not in written]
    unknown = [key for key in written if key not in expected]
    if missing:
        log.warning(
            "%s is missing %d of the %d images with references, which are not scored: %s.",
            *(results, len(missing), len(expected), first_few(missing)),
        )
    if unknown:
        log.warning(
            "%d of the %d images in %s are unknown to the references, and not scored: %s.",
            *(len(unknown), len(written), results, first_few(unknown)),
        )
    return {
        "metrics": caption_scores(matched, expected, spice=spice),
        "images": len(matched),
        "missing": missing,
        "unknown": unknown,
    }
