"""Sorting and grouping more values than memory should hold."""

import errno
import os
import pickle
import sqlite3
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from typing import Generic, TypeVar

Value = TypeVar("Value")

ROWS_AT_ONCE = 1000


class ExternalSorter(Generic[Value]):
    """Sorts values by key in a temporary file, which is deleted when the process ends.

    Values with equal keys keep their order.
    """

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.executescript("PRAGMA journal_mode=OFF; CREATE TABLE rows (key, value)")
        self._buffer: list[tuple[bytes, bytes]] = []
        self._count = 0

    def add(self, key: str, value: Value) -> None:
        """Adds a value under a sort key."""
        self._buffer.append((_encode_key(key), pickle.dumps(value)))
        self._count += 1
        if len(self._buffer) >= ROWS_AT_ONCE:
            self._flush()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Value]:
        return (pickle.loads(value) for _, value in self._select("ORDER BY key, rowid"))

    def groups(self) -> Iterator[Iterator[Value]]:
        """Yields the values of each key, in key order."""
        for _, rows in groupby(self._select("ORDER BY key, rowid"), itemgetter(0)):
            yield (pickle.loads(value) for _, value in rows)

    def values_of(self, key: str) -> list[Value]:
        """Returns the values that were added under this key."""
        with _sqlite_full_as_os_error():
            self._database.execute("CREATE INDEX IF NOT EXISTS by_key ON rows (key)")
        rows = self._select("WHERE key = ? ORDER BY rowid", _encode_key(key))
        return [pickle.loads(value) for _, value in rows]

    def _select(self, clause: str, *parameters: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yields the (key, pickled value) rows that an SQL clause selects."""
        self._flush()
        with _sqlite_full_as_os_error():
            cursor = self._database.execute(f"SELECT key, value FROM rows {clause}", parameters)
            # Closing this generator must not close the cursor: its database may be closed by then.
            yield from iter(cursor.fetchone, None)

    def _flush(self) -> None:
        """Writes the buffered rows to the database."""
        with _sqlite_full_as_os_error(), self._database:
            self._database.executemany("INSERT INTO rows VALUES (?, ?)", self._buffer)
        self._buffer.clear()


def _encode_key(key: str) -> bytes:
    """Returns the key as bytes, which SQLite can sort."""
    return key.encode(errors="surrogatepass")  # a file's name need not be valid text


@contextmanager
def _sqlite_full_as_os_error() -> Iterator[None]:
    """Turns SQLite's disk-full error into the usual OSError."""
    try:
        yield
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
            raise
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), tempfile.gettempdir()) from error
