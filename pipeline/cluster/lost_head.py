"""Ends a driver whose cluster's head has died. Ray's own calls would wait for many minutes."""

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.cluster import head_probe
from pipeline.errors import PipelineError
from pipeline.stopping import signals

log = logging.getLogger(__name__)

SECONDS_WITHOUT_HEAD = 25.0
SECONDS_TO_CLEAN_UP = 10.0


@contextmanager
def watching_head(host: str, port: int, patience: float, *, may_exit: bool) -> Iterator[None]:
    """Ends the block with a PipelineError once the head has not answered for `patience` seconds.

    With `may_exit`, the process ends soon after that even if it is stuck in native code.
    """
    message = (
        f"Ray's head at {host}:{port} has not answered for {patience:.0f} s. Start it again, and "
        "repeat the command to resume."
    )
    kill_after = 1.5 * SECONDS_TO_CLEAN_UP if may_exit else 0
    arguments = map(str, (host, port, patience, kill_after, message))
    with signals.block_signals_in_children():
        probe = subprocess.Popen(
            [sys.executable, "-I", "-S", head_probe.__file__, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
    driver, lost = threading.current_thread(), threading.Event()

    def interrupt_when_lost() -> None:
        assert probe.stdout
        if not os.read(probe.stdout.fileno(), 1):
            return
        lost.set()
        # Ray's retries swallow other errors. With a message, it marks the run as failed.
        signals.raise_in_thread(driver, KeyboardInterrupt(message))
        if may_exit:
            time.sleep(SECONDS_TO_CLEAN_UP)
            log.critical(message)
            os._exit(1)

    listener = threading.Thread(target=interrupt_when_lost, daemon=True)
    listener.start()
    try:
        yield
    except (KeyboardInterrupt, Exception):
        if lost.is_set():
            raise PipelineError(message) from None
        raise
    finally:
        if not (may_exit and lost.is_set()):  # or else Ray's shutdown at exit may still hang
            with probe:
                probe.kill()
                listener.join()
