"""The checkpoint that a signal asks for."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pipeline.errors import explained_exhaustion
from pipeline.runs import stopping

log = logging.getLogger(__name__)


class Rescue:
    """Only the leading rank hears of a stop, and it needs no other rank to save.

    A thread saves while the loop waits for data or evaluates, which may take hours.
    """

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._whole = threading.Lock()
        self._over = threading.Event()

    @contextmanager
    def standing_by(self) -> Iterator[None]:
        threading.Thread(target=self._wait_for_a_stop, daemon=True).start()
        with stopping.postponed(lambda: not self._over.is_set()):
            try:
                yield
            finally:
                self._over.set()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Around whatever changes the state of training."""
        with self._whole:
            if stopping.asked():
                self._save_once()
                stopping.honour()
            try:
                yield
            except BaseException:
                self._over.set()  # half a step must never be saved
                raise

    def _wait_for_a_stop(self) -> None:
        while not self._over.wait(stopping.POLL_SECONDS):
            if stopping.asked():
                with self._whole:
                    self._save_once()

    def _save_once(self) -> None:
        try:
            if not self._over.is_set():
                with explained_exhaustion():
                    self._save()
        except Exception as error:
            log.warning("No checkpoint could be saved before stopping. %s", error)
        finally:
            self._over.set()
