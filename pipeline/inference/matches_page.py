"""The HTML page of a search's matches: one file, with the pictures inside it."""

import base64
import io
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from pipeline.data.images.decoding import BadImageError
from pipeline.data.images.value_range import Scaling
from pipeline.errors import PipelineError
from pipeline.inference.inputs import Input

log = logging.getLogger(__name__)

MOST_SHOWN = 1000
THUMBNAIL_SIDE = 320


@dataclass(frozen=True)
class ShownMatch:
    """A match, with its image if that is at hand."""

    name: str
    score: float
    image: Input | None
    scaling: Scaling

    def thumbnail(self) -> str | None:
        """Returns a small JPEG of the image in base64, or None if the image cannot be read."""
        with suppress(BadImageError, PipelineError):
            if self.image:
                picture, jpeg = self.image.load(self.scaling), io.BytesIO()
                picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
                picture.info.clear()
                picture.save(jpeg, "JPEG", quality=85)
                return base64.b64encode(jpeg.getvalue()).decode()
        return None


def matches_page(result: Mapping[str, Any], matches: Sequence[ShownMatch]) -> str:
    """Returns the page for the result of a search."""
    figures = [(match, match.thumbnail()) for match in matches]
    if missing := sum(not thumbnail for _, thumbnail in figures):
        log.warning(
            "Matches shown without a picture, because the image file is not available: %d.", missing
        )
    jinja = Environment(autoescape=True, trim_blocks=True, undefined=StrictUndefined)
    template = jinja.from_string((files(__package__) / "matches_page.html").read_text("utf-8"))
    return template.render(result, figures=figures)
