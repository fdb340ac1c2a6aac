"""Tables whose rows are records: JSON Lines and Parquet."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from pipeline.data.sources.columns import Columns
from pipeline.data.sources.files import text_lines
from pipeline.data.sources.rows import Row
from pipeline.errors import UsageError
from pipeline.storage import Location, explained_access

FIELDS_WITHIN_ROWS = 100
ROWS_AT_ONCE = 1024


def json_rows(file: Location, columns: Columns) -> Iterator[Row]:
    top = islice(_objects(file), FIELDS_WITHIN_ROWS)  # exporters leave out an empty field
    header = list(dict.fromkeys(field for _, record in top for field in record))
    if not header:
        raise UsageError(f"{file} is empty. Give it a line for each image.")
    image, captions = columns.positions(header, str(file))
    fields = [header[position] for position in captions]
    lacks_them = "has no field " + " or ".join(f'"{field}"' for field in fields)
    for number, record in _objects(file):
        given = [record[field] for field in fields if field in record]
        flaw = None if given else lacks_them
        yield Row(f"{file.name} line {number}", record.get(header[image]), given, flaw)


def _objects(file: Location) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(text_lines(file), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line.lstrip("\ufeff"))  # joined files have several such marks
            flaw = None if isinstance(record, dict) else "it is no object"
        except (ValueError, RecursionError) as error:
            flaw = getattr(error, "msg", "it is too large or too deeply nested")
        if flaw:
            raise UsageError(
                f"{file} line {number} is not a row of JSON Lines ({flaw}). Each line should be "
                'like {"image": "a.jpg", "caption": "A dog."}'
            )
        yield number, record


def parquet_rows(file: Location, columns: Columns) -> Iterator[Row]:
    import pyarrow.parquet  # slow to import, and only this format needs it

    with explained_access(file, "read"), file.open() as content:
        try:
            table = pyarrow.parquet.ParquetFile(content, buffer_size=2**20, pre_buffer=False)
            header = table.schema_arrow.names
            image, captions = columns.positions(header, str(file))
            wanted = [header[position] for position in (image, *captions)]
            batches = table.iter_batches(ROWS_AT_ONCE, columns=wanted, use_threads=False)
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                name, *given = (record[column] for column in wanted)
                yield Row(f"{file.name} row {number}", name, given)
        except pyarrow.ArrowException as error:
            raise UsageError(
                f"{file} is not a whole Parquet file ({str(error).rstrip('.')}). Fetch or write "
                "it again."
            ) from error
