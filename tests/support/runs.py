"""A short real run, and comparing one that met faults with one that did not."""

import os

import psutil

from pipeline.io.storage import Location
from pipeline.runs.run import Run
from pipeline.train.checkpoints import Checkpoints
from tests.support.command import wait_until

# The paper's optimiser, with checkpoints that fall between Lookahead's synchronisations.
RUN = (
    *("pretrain", "--recipe", "smoke", "--json", "optim.name=sgd", "optim.lookahead_steps=5"),
    *("train.steps=24", "train.checkpoint_every=7", "train.keep_checkpoints=2"),
    *("data.image_size=32", "caption.previews=0"),
)
NO_ROUTINE_CHECKPOINTS = "train.checkpoint_every=1000000"


def folder(virtex, name):
    return Run(Location.parse(virtex.storage), name)


def last_checkpoint(run):
    return max(Checkpoints(run.checkpoints).steps(), default=0)


def last_row(run):
    return max((row["step"] for row in run.rows()), default=0)


def kill_while_it_writes_a_checkpoint(started, run, writer):
    """It is frozen first, so that the write is known to be unfinished. Storage is a folder."""

    def unfinished():
        return [name for name in run.checkpoints.names() if name.endswith(".partial")]

    def caught():
        if unfinished():
            writer.suspend()
            wait_until(lambda: writer.status() == psutil.STATUS_STOPPED)
            if unfinished():
                return True
            writer.resume()
        return False

    started.until(caught)
    writer.kill()


def assert_same(run, whole):
    assert [row["step"] for row in run.rows()] == list(range(1, whole.result()["step"] + 1))
    assert [row["loss"] for row in run.rows()] == [row["loss"] for row in whole.rows()]
    assert run.model.read_bytes() == whole.model.read_bytes()


def has_traceback(finished):
    """Ray's cleaner prints its own when the machine has another cluster."""
    lines = finished.err.splitlines()
    return any("Traceback" in line and "PlacementGroupCleaner" not in line for line in lines)


def assert_stopped(finished, run, after):
    """In good order, with a checkpoint that holds every step logged before the signal."""
    assert finished.status == 1 and not has_traceback(finished), finished.err
    assert "Interrupted. Repeat the command to resume." in finished.err
    assert last_checkpoint(run) >= max(after, last_row(run)), finished.err
    assert not run.result()
    assert not [name for name in run.location.names() if name.startswith("lease")]


def descendants(pid=None):
    return psutil.Process(pid or os.getpid()).children(recursive=True)


def ray_workers(pid=None):
    """The training processes of the Ray that this process, or that one, has started."""
    found = []
    for process in descendants(pid):
        try:
            if "RayTrainWorker" in "".join(process.cmdline()[:1]):
                found.append(process)
        except psutil.Error:
            continue
    return found
