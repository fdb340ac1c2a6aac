"""Noticing that work in this very process has hung."""

import logging
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.runs import stopping
from pipeline.stages.compute import hung
from pipeline.train.pulse import Pulse

log = logging.getLogger(__name__)

TICK_SECONDS = 0.5


@contextmanager
def watchdog(timeout_seconds: int) -> Iterator[None]:
    """It counts its own ticks, so time spent suspended or asleep is no hang."""
    done, pulse, watched = threading.Event(), Pulse(timeout_seconds), threading.current_thread()

    def watch() -> None:
        still = 0.0
        while not done.wait(TICK_SECONDS):
            still = 0.0 if pulse.has_moved() else still + TICK_SECONDS
            if still > timeout_seconds:
                still = 0.0
                if not _in_a_debugger(watched):
                    log.warning("Nothing has moved for %d s.", timeout_seconds)
                    stopping.raise_in_main_thread(hung(timeout_seconds))

    if watched is threading.main_thread():
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _in_a_debugger(thread: threading.Thread) -> bool:
    innermost = sys._current_frames().get(thread.ident or 0)
    return any(frame.f_trace for frame, _ in traceback.walk_stack(innermost))
