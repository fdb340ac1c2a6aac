"""Tells whether a cluster's head still accepts connections.

As a script it watches the head for its parent process, in which Ray may be blocking every thread.
It imports only the standard library, so it starts in milliseconds.
"""

import os
import select
import signal
import socket
import sys
import time

PROBE_SECONDS = 2.0
MIN_FAILURES = 3
"""Time alone is no proof, because this process may have been suspended."""


def answers_within(host: str, port: int, seconds: float) -> bool:
    """True once the address accepts a connection; False if it has accepted none for so long."""
    deadline, failures = time.monotonic() + seconds, 0
    while True:
        try:
            socket.create_connection((host, port), PROBE_SECONDS).close()
            return True
        except OSError:
            failures += 1
        if failures >= MIN_FAILURES and time.monotonic() > deadline:
            return False
        time.sleep(min(PROBE_SECONDS, seconds / 10))


def watch(host: str, port: int, patience: float, kill_after: float, message: str) -> None:
    """Prints a line once the head is lost. Ends when standard input is closed.

    Unless `kill_after` is 0, a parent that still runs so many seconds later is killed.
    """
    parent = os.getppid()
    while answers_within(host, port, patience):
        if select.select([sys.stdin], [], [], PROBE_SECONDS)[0]:
            return
    if os.getppid() != parent:
        return
    print("lost", flush=True)
    if kill_after and not select.select([sys.stdin], [], [], kill_after)[0]:
        print(message, file=sys.stderr, flush=True)
        if os.getppid() == parent:
            os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    watch(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), float(sys.argv[4]), sys.argv[5])
