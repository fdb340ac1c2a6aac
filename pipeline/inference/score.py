"""`virtex score`: scores captions against references."""

import logging
from typing import Any

from pipeline.errors import UsageError, shortened_list
from pipeline.inference.caption_files import read_references, read_results
from pipeline.inference.scoring import caption_scores, require_spice
from pipeline.io.storage import Location

log = logging.getLogger(__name__)


def score(results: Location, references: Location, *, spice: bool = False) -> dict[str, Any]:
    """Returns the scores of the images that both files have, and the ids of all others."""
    if spice:
        require_spice()
    written, expected = read_results(results), read_references(references)
    matched = {key: caption for key, caption in written.items() if key in expected}
    if not matched:
        raise UsageError(
            f"{results} ({shortened_list(written, 3)}) and {references} "
            f"({shortened_list(expected, 3)}) "
            "have no image id in common. Give the references of these images, or caption them "
            f"with --ids {references}."
        )
    missing = [key for key in expected if key not in written]
    unknown = [key for key in written if key not in expected]
    if missing:
        log.warning(
            "%s is missing %d of the %d images with references, which are not scored: %s.",
            *(results, len(missing), len(expected), shortened_list(missing)),
        )
    if unknown:
        log.warning(
            "%d of the %d images in %s are unknown to the references, and not scored: %s.",
            *(len(unknown), len(written), results, shortened_list(unknown)),
        )
    return {
        "metrics": caption_scores(matched, expected, spice=spice),
        "images": len(matched),
        "missing": missing,
        "unknown": unknown,
    }
