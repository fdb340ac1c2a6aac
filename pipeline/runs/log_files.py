"""The files under `runs/NAME/logs/`: a run's log, within its size limits.

Each start of the workers has its own files, one for the driver and one for each rank. So no two
processes write to one file, and old starts can be deleted without reading them.
"""

import json
import re
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pipeline.errors import UsageError, count_with_noun
from pipeline.io.log_text import printable, shortened
from pipeline.io.storage import Location
from pipeline.runs.run import Run

FORMAT_VERSION = 1

FILE_BYTES = 256_000
"""The most that the driver or one rank keeps of one start."""
OTHER_RANKS_BYTES = 1_000_000
"""The most that all ranks but rank 0 keep of one start, together."""
EARLIER_STARTS_BYTES = 6_000_000
EARLIER_STARTS = 100
LONGEST_LINE = 16_000

_HEADER = json.dumps({"format_version": FORMAT_VERSION}).encode() + b"\n"
_NOTE_BYTES = 140
"""Room for the line that says how many lines were dropped."""
_NAME = re.compile(r"(\d+)-(?:driver|rank-(\d+))\.jsonl")
_READING_THREADS = 16

Line = dict[str, Any]


def log_file(run: Run, start: int, rank: int | None) -> Location:
    """Returns the file of one rank, or of the driver, for the start at this time in ms."""
    return run.logs / f"{start}-{'driver' if rank is None else f'rank-{rank}'}.jsonl"


def bytes_allowed(rank: int | None, workers: int) -> int:
    """Returns the size limit of the driver's file, or of a rank's."""
    return min(FILE_BYTES, OTHER_RANKS_BYTES // (workers - 1)) if rank else FILE_BYTES


class BoundedLines:
    """The content of one log file, within a size limit.

    It keeps the first lines, the last lines, and the latest warnings and errors between them.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._room = limit, limit - len(_HEADER) - _NOTE_BYTES
        self._first: list[bytes] = []
        self._warnings: deque[tuple[bytes, float]] = deque()
        self._last: deque[tuple[bytes, float, str]] = deque()
        self._first_bytes = self._warning_bytes = self._last_bytes = 0
        self._dropped, self._dropped_at = 0, 0.0

    def add(self, time: float, level: str, text: str) -> None:
        """Adds a line. One that is too long loses its middle."""
        line = encode_line(time, level, text, min(LONGEST_LINE, self._room // 2))
        if not (self._last or self._dropped) and self._first_bytes + len(line) <= self._room // 4:
            self._first.append(line)
            self._first_bytes += len(line)
            return
        self._last.append((line, time, level))
        self._last_bytes += len(line)
        while (
            self._last and self._first_bytes + self._warning_bytes + self._last_bytes > self._room
        ):
            line, time, level = self._last.popleft()
            self._last_bytes -= len(line)
            if level == "info":
                self._drop(time)
                continue
            self._warnings.append((line, time))
            self._warning_bytes += len(line)
            while self._warnings and self._warning_bytes > self._room // 4:
                line, time = self._warnings.popleft()
                self._warning_bytes -= len(line)
                self._drop(time)

    def to_bytes(self) -> bytes:
        """Returns the file's content; nothing if the limit is too small for a file."""
        note = f"[{count_with_noun(self._dropped, 'line')} dropped, to limit the log's size]"
        notes = [encode_line(self._dropped_at, "info", note, _NOTE_BYTES)] if self._dropped else []
        later = [each[0] for each in self._warnings] + [each[0] for each in self._last]
        content = b"".join([_HEADER, *self._first, *notes, *later])
        return content if len(content) <= self._limit else b""

    def _drop(self, time: float) -> None:
        """Counts a dropped line."""
        self._dropped, self._dropped_at = self._dropped + 1, max(self._dropped_at, time)


def encode_line(time: float, level: str, text: str, limit: int) -> bytes:
    """Returns a line as JSON, shortened to `limit` bytes as far as its text allows."""
    length = min(len(text), limit)
    while True:
        fields = {"time": round(time, 6), "level": level, "text": shortened(text, length)}
        line = json.dumps(fields).encode() + b"\n"
        if len(line) <= limit or length < 10:
            return line
        length = min(length - 1, length * limit // len(line))


def delete_old_starts(run: Run, current: int) -> int:
    """Deletes the files of earlier starts beyond the limits, and returns how many starts went.

    The first start and the latest ones are kept.
    """
    run.logs.discard_partial_writes()  # a write that this disturbs is repeated
    starts: dict[int, dict[str, int]] = defaultdict(dict)
    for name, size in run.logs.files().items():
        if (found := _NAME.fullmatch(name)) and int(found[1]) != current:
            starts[int(found[1])][name] = size
    in_order, total, deleted = sorted(starts), 0, 0
    for place, start in enumerate([*in_order[:1], *in_order[:0:-1]]):
        total += sum(starts[start].values())
        if total > EARLIER_STARTS_BYTES or place >= EARLIER_STARTS:
            deleted += 1
            for name in starts[start]:
                (run.logs / name).delete()
    return deleted


def read_lines(run: Run) -> list[Line]:
    """Returns all lines of a run's log in time order. Their text is safe to print.

    Each has `time`, `source`, `rank` (None for the driver), `level` and `text`.
    """
    names = [found for name in run.logs.names() if (found := _NAME.fullmatch(name))]
    with ThreadPoolExecutor(_READING_THREADS) as threads:
        files = list(threads.map(lambda name: _read_file(run.logs / name[0], name), names))
    return sorted((line for lines in files for line in lines), key=lambda line: line["time"])


def _read_file(file: Location, name: re.Match[str]) -> list[Line]:
    """Returns a file's lines. A line that says so stands in for what is damaged."""
    rank = int(name[2]) if name[2] else None
    source = {"source": "driver" if rank is None else f"rank {rank}", "rank": rank}
    lines: list[Line] = []
    try:
        header, *rest = file.read_bytes().splitlines()
        if (version := json.loads(header)["format_version"]) > FORMAT_VERSION:
            raise UsageError(
                f"{file} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade virtex-pipeline."
            )
        for stored in map(json.loads, rest):
            texts = {key: printable(stored[key]) for key in ("level", "text")}
            lines.append({"time": float(stored["time"]), **source, **texts})
    except FileNotFoundError:  # a new start has just deleted it
        pass
    except (KeyError, TypeError, ValueError):
        time = lines[-1]["time"] if lines else int(name[1]) / 1000
        text = f"[The rest of {file} is damaged]"
        lines.append({"time": time, **source, "level": "warning", "text": text})
    return lines
