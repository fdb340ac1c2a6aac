"""The leading rank's writes to storage, made in order on a thread beside training."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from pipeline.runs.folder import Row, RunFolder, seconds_between_visits
from pipeline.strict_json import to_json
from pipeline.train.checkpoints import Checkpoint, Checkpoints


class Journal:
    def __init__(self, run: RunFolder, logged: int, keep: int) -> None:
        self.run, self.keep = run, keep
        self.checkpoints = Checkpoints(run.checkpoints)
        run.checkpoints.discard_partial_writes()
        # Rows past the checkpoint belong to steps that are about to run again.
        self._lines = [to_json(row) for row in run.rows() if row["step"] <= logged]
        self._write_rows()
        self._writer = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._write_due = threading.Event()
        self._last_write = 0.0

    def add_row(self, row: Row) -> None:
        self._lines.append(to_json(row))
        if self._saving and self._saving.done():
            self.wait()
        waited = time.monotonic() - self._last_write
        if not self._write_due.is_set() and waited >= seconds_between_visits(len(self._lines)) - 1:
            self._write_due.set()
            self._writer.submit(self._try_writing_rows)

    def save(self, checkpoint: Checkpoint, best: int | None) -> None:
        """Copies the tensors at once. At most one checkpoint is in flight, to bound the memory."""
        self.wait()
        copies = {
            name: tensor.detach().to("cpu", copy=True).contiguous()
            for name, tensor in checkpoint.tensors.items()
        }
        snapshot = Checkpoint(checkpoint.step, copies, checkpoint.state)
        self._saving = self._writer.submit(self._store, snapshot, best)

    def wait(self) -> None:
        """Returns once the last checkpoint is stored, or raises what kept it from that."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def close(self) -> None:
        self._writer.shutdown()

    def _store(self, checkpoint: Checkpoint, best: int | None) -> None:
        self._write_rows()  # first, or a resume from this checkpoint could find rows missing
        self.checkpoints.save(checkpoint)
        self.checkpoints.prune(checkpoint.step, self.keep, best)

    def _try_writing_rows(self) -> None:
        self._write_due.clear()
        self._last_write = time.monotonic()
        with suppress(Exception):  # the next write holds these rows too, and a checkpoint insists
            self._write_rows()

    def _write_rows(self) -> None:
        self.run.metrics.write_bytes("".join(f"{line}\n" for line in self._lines[:]).encode())
