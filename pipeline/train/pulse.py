"""Whether this process is getting on with its work.

While it goes through batches, only a new batch counts: a stuck GPU keeps a core busy. Elsewhere,
as in scoring or compiling, which take any time, using the processor counts too.
"""

import time

BUSY_SHARE = 0.1
"""Of one core. A worker that only answers Ray uses far less."""

_batches = 0
_between_batches = False


def beat(*, next_is_due: bool = True) -> None:
    global _batches, _between_batches
    _batches, _between_batches = _batches + 1, next_is_due


class Pulse:
    def __init__(self, timeout_seconds: float) -> None:
        self._enough_work = BUSY_SHARE * timeout_seconds
        self._batches, self._work = _batches, time.process_time()

    def has_moved(self) -> bool:
        """Since it last had."""
        busy = not _between_batches and time.process_time() - self._work >= self._enough_work
        if busy or _batches != self._batches:
            self._batches, self._work = _batches, time.process_time()
            return True
        return False
