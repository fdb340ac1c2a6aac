"""`--caption-template`: makes a caption from the cells of a row, or from an image's class."""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from pipeline.errors import UsageError

_PIECE = re.compile(r"(\{\{|\}\}|\{[^{}]+\}|[{}])")


class Template(NamedTuple):
    """Text with column names in braces. Nothing in it, or in a cell, is evaluated."""

    text: str

    @property
    def columns(self) -> list[str]:
        """The name in each pair of braces. Raises UsageError if the text is no template."""
        return _parse(self.text)[1]

    def fill(self, cells: Sequence[object]) -> str:
        """Returns the caption, given a cell for each of the `columns`; "" if all are empty.

        An empty cell is left out, with the text that joins it to the cell before.
        """
        start, *joins, end = _parse(self.text)[0]
        pairs = zip(["", *joins], map(_as_text, cells), strict=True)
        pieces = [piece for join, text in pairs if text for piece in (join, text)]
        return "".join([start, *pieces[1:], end]) if pieces else ""


@cache
def _parse(template: str) -> tuple[list[str], list[str]]:
    """Returns the texts around a template's column names, and the names."""
    texts, names, pieces = [""], [], _PIECE.split(template)
    for position, piece in enumerate(pieces):
        if position % 2 and len(piece) > 2:
            names.append(piece[1:-1].strip())
            texts.append("")
        else:
            texts[-1] += piece[0] if position % 2 else piece
    if not names or {"{", "}"} & set(pieces):
        raise UsageError(
            f'--caption-template is "{template}". Put the name of each column in braces, as in '
            '"{colour} {type}". To keep a brace as text, write it twice.'
        )
    return texts, names


def _as_text(cell: object) -> str:
    """Returns a cell as it is written in a caption. A list is joined by commas."""
    if isinstance(cell, list):
        return ", ".join(filter(None, map(_as_text, cell)))
    if isinstance(cell, dict | bytes):
        raise UsageError(f"--caption-template names a column that holds {cell!r:.40}. Name text.")
    if cell is None or cell != cell:
        return ""
    return f"{cell:.0f}" if isinstance(cell, float) and cell.is_integer() else str(cell).strip()
