"""Flickr8k's and Flickr30k's caption file: lines of `NAME.jpg#N`, a tab and the caption."""

import re
from collections.abc import Iterator

from pipeline.data.sources.files import text_lines
from pipeline.data.sources.rows import Row
from pipeline.storage import Location

_LINE = re.compile(r"([^\t]+?\.\w+)#\d+(?: ?[\t ](.*))?", re.DOTALL)


def is_flickr_line(line: str) -> bool:
    return bool(_LINE.fullmatch(line.rstrip("\r\n")))


def flickr_rows(file: Location, first_line: int) -> Iterator[Row]:
    """Quotes are part of the caption here."""
    for number, line in enumerate(text_lines(file), 1):
        if number >= first_line and line.strip():
            match = _LINE.fullmatch(line.rstrip("\t\r\n"))
            name, caption = match.groups() if match else (None, None)
            yield Row(f"{file.name} line {number}", name, [caption])
