"""Running `virtex` as a user does."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

from pipeline.cli import main

REPOSITORY = Path(__file__).parents[2]


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def refusal(self):
        """The message of a user's mistake."""
        assert self.status == 2, self.err
        assert "Traceback" not in self.err
        assert not self.out
        return self.err


def wait_until(condition, timeout=300):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "It never came to that."
        time.sleep(0.05)


class Virtex:
    """Calling it runs the command in this process, which saves importing torch again."""

    def __init__(self, storage, env=None):
        self.storage, self.env = storage, env or {}

    def __call__(self, *arguments):
        out, err = StringIO(), StringIO()
        with redirect_stdout(out), redirect_stderr(err):
            try:
                status = main(self._complete(arguments))
            except SystemExit as exit:
                status = exit.code
        return Finished(status, out.getvalue(), err.getvalue())

    def start(self, *arguments, own_group=False):
        """In a process of its own, with `env`. Anything that uses Ray goes this way."""
        command = [sys.executable, "-m", "pipeline.cli", *self._complete(arguments)]
        return Started(command, self.env, own_group)

    def _complete(self, arguments):
        return [*map(str, arguments), "--storage", str(self.storage)]


class Started:
    def __init__(self, command, env, own_group=False):
        self._streams = [tempfile.TemporaryFile("w+") for _ in range(2)]  # noqa: SIM115
        out, err = self._streams
        self.process = subprocess.Popen(
            command,
            stdout=out,
            stderr=err,
            env=os.environ | env,
            cwd=REPOSITORY,
            start_new_session=own_group,
        )

    @property
    def err(self):
        """What it has written to standard error so far."""
        return os.pread(self._streams[1].fileno(), 10**7, 0).decode(errors="replace")

    def finish(self, timeout=900):
        try:
            self.process.wait(timeout)
        finally:
            self.process.kill()
        texts = []
        for stream in self._streams:
            with stream:
                stream.seek(0)
                texts.append(stream.read())
        return Finished(self.process.wait(), *texts)

    def until(self, condition, timeout=600):
        """Returns once the condition holds while the command is still running."""
        deadline = time.monotonic() + timeout
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise AssertionError(f"It never came to that:\n{self.finish(30).err}")
            time.sleep(0.02)

    def kill(self):
        self.process.kill()
        return self.finish()


def names_all(message, *values):
    """True if one line of the message has each of these keys, files or numbers as a whole word."""
    patterns = [rf"(?<![\w.]){re.escape(str(value))}(?!\.?\w)" for value in values]
    return any(all(re.search(each, line) for each in patterns) for line in message.splitlines())
