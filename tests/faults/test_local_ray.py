"""Hangs and signals where the command has started Ray itself, in its own process group."""

import os
import signal
import time
from contextlib import suppress

import psutil
import pytest

from pipeline.io.storage import Location
from pipeline.runs.run import Run
from tests.support.runs import (
    NO_ROUTINE_CHECKPOINTS,
    RUN,
    assert_same,
    assert_stopped,
    descendants,
    folder,
    last_row,
    ray_workers,
)

pytestmark = pytest.mark.slow

ON_RAY = {"RAY_ADDRESS": "local"}
ENDLESS = "--recipe", "smoke", "train.steps=100000", "data.image_size=32", NO_ROUTINE_CHECKPOINTS


def assert_all_end(processes):
    alive = psutil.wait_procs(processes, timeout=30)[1]
    assert not [each.cmdline() for each in alive if each.status() != psutil.STATUS_ZOMBIE]


def test_a_lone_worker_that_hangs_is_restarted_and_sigterm_to_the_group_saves(virtex):
    virtex.env = ON_RAY | {"OMP_NUM_THREADS": "1"}  # as many threads as the worker has
    arguments = *RUN, "train.steps=80", NO_ROUTINE_CHECKPOINTS
    on_ray = "cluster.cpus_per_worker=1", "cluster.timeout_seconds=20"
    run = folder(virtex, "r")
    started = virtex.start(*arguments, *on_ray, "--name", run.name, own_group=True)
    started.until(lambda: last_row(run))
    (frozen,) = ray_workers(started.process.pid)
    frozen.suspend()
    reached = last_row(run)
    started.until(lambda: last_row(run) > reached + 2 and "It hung" in started.err)
    assert_all_end([frozen])

    reached, processes = last_row(run), descendants(started.process.pid)
    os.killpg(started.process.pid, signal.SIGTERM)
    assert_stopped(started.finish(), run, reached)
    assert_all_end(processes)

    for name in (run.name, "whole"):
        assert virtex.start(*arguments, "--name", name, "--local").finish().json
    assert_same(run, folder(virtex, "whole"))


def test_a_run_gets_its_resources_back_when_ray_trains_controller_dies(virtex):
    virtex.env = ON_RAY | {"VIRTEX_TRACKING": "off", "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}
    run = folder(virtex, "r")
    started = virtex.start(*RUN, "train.steps=100000", "--name", run.name)
    started.until(lambda: last_row(run))
    for process in descendants(started.process.pid):
        with suppress(psutil.Error):
            if "TrainController" in "".join(process.cmdline()[:1]):
                process.kill()
    started.until(lambda: "controller died" in started.err)
    restarted = time.time()
    started.until(lambda: time.sleep(0.5) or any(row["time"] > restarted for row in run.rows()))
    started.process.terminate()
    assert "Interrupted" in started.finish().err


@pytest.mark.parametrize(
    ("command", "number"),
    [(("sweep", "depth"), signal.SIGINT), (("run", "study.tasks=[]"), signal.SIGTERM)],
    ids=["sweep", "study"],
)
def test_a_signal_reaches_the_runs_of_a_sweep_or_a_study(virtex, command, number):
    def training():
        return {run: at for run in Run.all(Location.parse(virtex.storage)) if (at := last_row(run))}

    virtex.env = ON_RAY
    started = virtex.start(*command, *ENDLESS, "cluster.workers=1-1", own_group=True)
    started.until(training)
    reached, processes = training(), descendants(started.process.pid)
    os.killpg(started.process.pid, number)
    finished = started.finish()
    for run, step in reached.items():
        assert_stopped(finished, run, step)
    assert "failed" not in finished.err
    assert_all_end(processes)
