"""A table's rows, whichever format they came in."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pipeline.data.sources.listing import Entry, Reject, Sample, captioned
from pipeline.errors import UsageError

_CAPTION_NUMBER = re.compile(r"(\.\w+)#\d+$")


@dataclass(slots=True)
class Row:
    where: str
    image: object
    captions: list[object]
    """One for each caption column: text, a list, or whatever else stands there."""
    flaw: str | None = None
    """Why its captions cannot be trusted."""


def entries_of(rows: Iterable[Row], folder: str = "") -> Iterator[Entry]:
    """`folder` is put before each name."""
    for row in rows:
        if not (name := _image_name(row)):
            yield Reject(folder + row.where, "it names no image")
        elif row.flaw:
            yield Reject(folder + name, f"{row.where} {row.flaw}", "caption")
            yield Sample(folder + name)
        else:
            for given in row.captions:
                yield from captioned(folder + name, given, row.where)


def _image_name(row: Row) -> str:
    if isinstance(row.image, dict | bytes | list):
        raise UsageError(
            f"{row.where} holds {row.image!r:.40} where the image's file name should be. Save the "
            "images as files, and name the column of their names with --image-column."
        )
    return name_in(str(row.image)) if isinstance(row.image, str | int) else ""


def name_in(cell: str) -> str:
    """Without Flickr's `#N`, which stays on when its file is saved as a table."""
    return _CAPTION_NUMBER.sub(r"\1", cell.strip())
