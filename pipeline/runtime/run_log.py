"""Keeps a run's log and its last error in the storage, from the driver and from each worker.

`RunLog` is a logging handler that only adds a line to memory. Its thread stores the lines, and
ignores every failure, so the log can neither slow a run nor end it.
"""

import copy
import json
import logging
import os
import select
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import asdict
from functools import partial
from typing import Any, TextIO, cast

from pipeline.config import Config
from pipeline.errors import PipelineError, UsageError, count_with_noun, disk_full_errors
from pipeline.io.log_text import SecretFilter, shortened
from pipeline.io.storage import Location
from pipeline.runs import log_files
from pipeline.runs.log_files import BoundedLines
from pipeline.runs.run import Failure, Run
from pipeline.runtime.process import owns_process
from pipeline.stopping import signals

TICK_SECONDS = 0.2
PAUSE_SECONDS = 0.5
BYTES_PER_SECOND = 100_000
"""Object storage cannot append, so a longer file is written less often."""
RETRY_SECONDS = 5.0
LAST_WRITE_SECONDS = 5.0
"""How long a process that is about to end waits for its last lines to be stored."""
LONGEST_REASON = 400

_LONGEST_PRINT = 100_000
"""A print that has not ended its line by this length is logged as it is."""
_LEVELS = {logging.WARNING: "warning", logging.ERROR: "error"}
_open_logs: "list[RunLog]" = []
"""They may be nested, as a trial is in its sweep. Only the innermost one gets the records."""


class RunLog(logging.Handler):
    """One process's part of a run's log. `rank` is None for the driver."""

    def __init__(self, run: Run, config: Config, rank: int | None, workers: int = 1) -> None:
        super().__init__(logging.INFO)
        self.run, self.rank = run, rank
        self.start = 0
        """The time of the latest start in ms, which names its files. 0 before the first."""
        self._without_secrets = SecretFilter(asdict(config) | {"storage": run.storage.url})
        self._limit = log_files.bytes_allowed(rank, workers)
        self._lines, self._changed = BoundedLines(self._limit), False
        self._due: dict[object, Callable[[], object]] = {}
        """Requests to the storage, by their subject. Each stays until it succeeds."""
        self._state = threading.RLock()
        self._owner, self._pid = threading.current_thread(), os.getpid()
        self._wake, self._ended = threading.Event(), False
        self._stored = threading.Event()
        """The event that the latest `store_now` waits for."""
        # A loader is a fork, which has no copy of the thread. It sends its lines through a pipe.
        self._from_forks, self._to_parent = os.pipe()
        os.set_blocking(self._from_forks, False)
        os.set_blocking(self._to_parent, False)
        self._thread = threading.Thread(target=self._keep_storing, daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        """Adds one of our records, or a library's warning or error.

        A critical one of ours fails the run, because the process is about to exit.
        """
        if not _is_ours(record):
            if record.levelno >= logging.WARNING:
                self.add(record.levelno, f"{record.name}: {self.format(record)}")
        elif record.levelno >= logging.CRITICAL and self.rank is None:
            self.fail(self.format(record))
            self.store_now()
        elif record.levelno >= logging.INFO:
            self.add(record.levelno, self.format(record))

    def add(self, level: int, text: str) -> None:
        """Adds a line. It reaches the storage only once a start has begun."""
        thread = threading.current_thread()
        if not (owns_process() or thread is self._owner or thread.daemon):
            return  # the user's other threads do other work; our own are daemons
        name = _LEVELS.get(min(level, logging.ERROR), "info")
        line = time.time(), name, self._without_secrets(text).rstrip()
        if os.getpid() != self._pid:
            with suppress(OSError):  # the pipe is full
                os.write(self._to_parent, log_files.encode_line(*line, select.PIPE_BUF))
            return
        with self._state:
            self._lines.add(*line)
            self._changed = True

    def begin_start(self) -> int:
        """Begins the driver's file of a new start, clears the last error, and returns the start."""
        with self._state:
            if self.start:
                self._queue_lines()
                self._lines = BoundedLines(self._limit)
            self.start = max(self.start + 1, round(1000 * time.time()))
            self._due["error"] = partial(_delete_once, self.run.failure_file)
            self._due["old starts"] = self._delete_old_starts
        return self.start

    def fail(self, message: str, reason: str | None = None) -> None:
        """Marks the run as failed. `reason` is for `status`; by default it is the first line."""
        if not self.start:
            self.begin_start()
        self.add(logging.ERROR, message)
        message, reason = map(self._without_secrets, (message, reason or message))
        failure = Failure(
            time.time(),
            shortened(reason.strip().partition("\n")[0], LONGEST_REASON),
            shortened(message.strip(), log_files.LONGEST_LINE),
        )
        with self._state:
            self._due["error"] = partial(_write_once, self.run.failure_file, failure.to_bytes())

    def store_now(self) -> None:
        """Waits a limited time for one attempt to store everything."""
        self._stored = stored = threading.Event()
        self._wake.set()
        stored.wait(LAST_WRITE_SECONDS)

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """Gets the process's records during the block. Then stores what is left, and ends."""
        try:
            with ExitStack() as undo:
                if not _open_logs:
                    _copy_records(undo)
                    _copy_warnings(undo)
                _open_logs.append(self)
                undo.callback(_open_logs.remove, self)
                yield
        finally:
            try:
                self.store_now()
            finally:
                self._ended = True
                self._wake.set()
            self._thread.join(TICK_SECONDS)

    def _keep_storing(self) -> None:
        """Stores new lines, after a pause or at once for `store_now`, until the log ends."""
        next_write, served = 0.0, self._stored
        while not self._ended:
            self._wake.wait(TICK_SECONDS)
            self._wake.clear()
            stored = self._stored
            with suppress(Exception), self._state:  # BlockingIOError if no fork has sent a line
                for line in map(json.loads, os.read(self._from_forks, 2**20).splitlines()):
                    self._lines.add(**line)
                    self._changed = True
            if stored is not served or time.monotonic() >= next_write:
                pause = self._store()
                next_write, served = time.monotonic() + pause, stored
                stored.set()
        os.close(self._from_forks)
        os.close(self._to_parent)

    def _store(self) -> float:
        """Makes the requests that are due. Returns the seconds to pause before the next ones."""
        with self._state:
            size = self._queue_lines()
            pause = PAUSE_SECONDS + size / BYTES_PER_SECOND if size else 0.0
            due = list(self._due.items())
        for subject, request in due:
            if self._ended:  # another process may have the run by now
                break
            try:
                request()
            except Exception:
                pause = RETRY_SECONDS
                continue
            with self._state:
                if self._due.get(subject) is request:
                    del self._due[subject]
        return pause

    def _queue_lines(self) -> int:
        """Queues the writing of the file if it has new lines, and returns its size."""
        if not (self.start and self._changed and (content := self._lines.to_bytes())):
            return 0
        file, self._changed = log_files.log_file(self.run, self.start, self.rank), False
        self._due[file] = partial(_write_once, file, content)
        return len(content)

    def _delete_old_starts(self) -> None:
        """Deletes the oldest logs if there are too many, and says so in this one."""
        if deleted := log_files.delete_old_starts(self.run, self.start):
            starts = count_with_noun(deleted, "earlier start")
            self.add(logging.INFO, f"[The log of {starts} dropped, to limit its size]")


@contextmanager
def driver_log(run: Run, config: Config) -> Iterator[RunLog]:
    """Keeps the driver's log during the block, and marks the run as failed if the block raises.

    Use it while holding the run's lease. A mistake in the command that is found before
    `begin_start` leaves the run as it was.
    """
    own = RunLog(run, config, None)
    own.add(logging.INFO, f"The driver is {_this_process()}.")
    with own.receiving():
        try:
            with disk_full_errors():
                yield own
        except KeyboardInterrupt as interrupt:
            if interrupt.args:  # a failure that had to interrupt the thread, such as a lost head
                own.fail(str(interrupt))
            else:
                own.add(logging.INFO, "Interrupted.")
            raise
        except Exception as error:
            if signals.stop_requested():  # the signal may have ended other processes first
                own.add(logging.WARNING, f"Interrupted, with an error: {_describe(error)}")
            elif own.start or not isinstance(error, UsageError):
                known = isinstance(error, PipelineError)
                own.fail(_describe(error), None if known else f"{type(error).__name__}: {error}")
            raise


@contextmanager
def worker_log(run: Run, config: Config, start: int, rank: int, workers: int) -> Iterator[None]:
    """Keeps one worker's log and prints during the block, with the error that ends it."""
    is_in_driver = any(each.run == run for each in _open_logs)
    own = RunLog(run, config, rank, workers)
    own.start = start
    own.add(logging.INFO, f"Rank {rank} of {workers} is {_this_process()}.")
    with own.receiving(), ExitStack() as undo:
        if owns_process():  # in the user's process, the prints may be theirs
            undo.enter_context(redirect_stdout(cast(TextIO, _CopiedStream(sys.stdout, own))))
        try:
            yield
        except Exception as error:
            if not is_in_driver:  # or else the driver logs it next
                own.add(logging.ERROR, _describe(error))
            raise


def _copy_records(undo: ExitStack) -> None:
    """Hands each logging record to the innermost log, whatever level the user has set for ours.

    It does so through the record factory. On the root logger, a handler would miss the libraries
    whose loggers do not propagate, and would stop Python from printing the others' warnings.
    """
    make_record, ours = logging.getLogRecordFactory(), logging.getLogger("pipeline")
    shown_from = ours.getEffectiveLevel()

    def make_and_copy(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        if record.name is None:  # `makeLogRecord` fills it in later
            return record
        with suppress(Exception):
            _open_logs[-1].emit(copy.copy(record))  # formatting changes a record
        if _is_ours(record) and record.levelno < shown_from:
            logger = logging.getLogger(record.name)
            if logger is ours or not logger.level:
                record.levelno = -1  # below every handler: the user's level would have dropped it
        return record

    undo.callback(logging.setLogRecordFactory, make_record)
    logging.setLogRecordFactory(make_and_copy)
    if shown_from > logging.INFO:
        undo.callback(ours.setLevel, ours.level)
        ours.setLevel(logging.INFO)


def _copy_warnings(undo: ExitStack) -> None:
    """Hands each warning that the `warnings` module shows to the innermost log."""
    show = warnings.showwarning

    def show_and_copy(
        text: Any, kind: type[Warning], file: str, line: int, *rest: Any, **more: Any
    ) -> None:
        with suppress(Exception):
            _open_logs[-1].add(logging.WARNING, f"{kind.__name__}: {text} ({file}:{line})")
        show(text, kind, file, line, *rest, **more)

    if show.__module__ != logging.__name__:  # or else each warning already becomes a record
        undo.callback(setattr, warnings, "showwarning", show)
        warnings.showwarning = cast(Any, show_and_copy)


class _CopiedStream:
    """A text stream that also adds each finished line to a log."""

    def __init__(self, stream: TextIO, log: RunLog) -> None:
        self._stream, self._log, self._unfinished = stream, log, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        """Writes the text to the real stream, and logs the lines that it ends."""
        written = self._stream.write(text)
        finished, _, self._unfinished = (self._unfinished + text).rpartition("\n")
        if len(self._unfinished) > _LONGEST_PRINT:
            finished, self._unfinished = f"{finished}\n{self._unfinished}", ""
        if finished.strip():
            self._log.add(logging.INFO, finished)
        return written


def _is_ours(record: logging.LogRecord) -> bool:
    """True if this package logged the record."""
    return record.name.partition(".")[0] == "pipeline"


def _describe(error: Exception) -> str:
    """Returns an explained error's message, and any other error's traceback."""
    known = isinstance(error, PipelineError)
    return str(error) if known else "".join(traceback.format_exception(error))


def _this_process() -> str:
    """Returns the words that name this process."""
    return f"process {os.getpid()} on {socket.gethostname()}"


def _write_once(file: Location, content: bytes) -> None:
    """Writes a file without retries, which would use up the run's patience with the storage."""
    if file.is_local:
        file.write_bytes(content)
    else:
        file.fs.pipe_file(file.path, content)


def _delete_once(file: Location) -> None:
    """Deletes a file if it exists, without retries."""
    with suppress(FileNotFoundError):
        file.fs.rm_file(file.path)
