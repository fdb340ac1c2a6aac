"""The report's tables as one long CSV: a line for each cell."""

import csv
import io
from collections.abc import Iterator

from pipeline.tracking.report.document import Document, Table, one_line

FIELDS = (
    *("table", "row", "column", "source", "value", "spread", "detail"),
    *("runs", "values_by_run", "comparable", "caveats"),
)


def as_csv(document: Document) -> str:
    text = io.StringIO()
    # Text is quoted, so that a spreadsheet which splits at semicolons finds no field within it.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(FIELDS)
    for part in (part for section in document.sections for part in section.parts):
        if isinstance(part, Table):
            writer.writerows(map(_inert, line) for line in _lines(part))
    return text.getvalue()


def _lines(table: Table) -> Iterator[list[str | float]]:
    for row in table.rows:
        pairs = list(zip(table.columns, row, strict=True))
        labels = [_whole(cell.text, cell.detail) for c, cell in pairs if c.source == "label"]
        for column, cell in pairs:
            if column.source != "label" and cell.text:
                yield [
                    *(table.title, " / ".join(labels), _whole(column.title, column.detail)),
                    "" if column.source == "text" else column.source,
                    cell.text if cell.value is None else cell.value,
                    "" if cell.spread is None else cell.spread,
                    cell.detail,
                    " ".join(name for name, _ in cell.by_run),
                    " ".join(str(score) for _, score in cell.by_run),
                    ("no" if cell.caveats else "yes") if cell.by_run else "",
                    "; ".join(cell.caveats),
                ]


def _whole(text: str, detail: str) -> str:
    return f"{text} ({detail})" if detail else text


def _inert(field: str | float) -> str | float:
    """A spreadsheet evaluates a field that starts with one of these signs, even a quoted one."""
    if not isinstance(field, str):
        return field
    text = one_line(field)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
