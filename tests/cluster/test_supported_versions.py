"""What must work on every supported Ray. Run this file on the oldest version too."""

import json
import re
import signal
import sys

import psutil
import pytest

from tests.support.command import REPOSITORY, Started
from tests.support.runs import (
    NO_ROUTINE_CHECKPOINTS,
    RUN,
    assert_stopped,
    descendants,
    folder,
    last_row,
    ray_workers,
)

UNTRACKED = {"VIRTEX_TRACKING": "off"}


def test_no_private_name_of_ray_is_used():
    sources = [file.read_text() for file in (REPOSITORY / "pipeline/cluster").glob("*.py")]
    assert sources
    assert not re.findall(r"\b(?:ray|tune)(?:\.\w+)*\.(?:_\w+|v2)", "\n".join(sources))


@pytest.mark.cluster
def test_two_workers_start_ray_and_survive_a_killed_worker_and_save_on_sigterm(virtex):
    virtex.env, run = UNTRACKED, folder(virtex, "r")
    settings = "cluster.workers=2", "train.steps=100000", NO_ROUTINE_CHECKPOINTS
    started = virtex.start(*RUN, *settings, "--name", run.name)
    started.until(lambda: last_row(run))
    assert run.record().about["workers"] == 2

    first = ray_workers(started.process.pid)
    first[0].kill()
    started.until(lambda: "Its process or its node died" in started.err)
    latest = max(row["time"] for row in run.rows())
    started.until(lambda: any(row["time"] > latest for row in run.rows()))
    assert not set(first) & set(ray_workers(started.process.pid))

    reached, processes = last_row(run), descendants(started.process.pid)
    started.process.send_signal(signal.SIGTERM)
    finished = started.finish()
    assert_stopped(finished, run, reached)
    assert "PlacementGroupCleaner" not in finished.err and "[Gloo]" not in finished.err
    alive = psutil.wait_procs(processes, timeout=30)[1]
    assert not [each.cmdline() for each in alive if each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.cluster
def test_a_job_runs_a_sweep_on_tune_and_reports_a_workers_error(tmp_path):
    (tmp_path / "rates.yaml").write_text(
        "trials: [{optim.lr: 0.001}, {optim.lr: 1.0e+12, optim.backbone_lr: 1.0e+12}]"
    )
    command = [sys.executable, "jobs/sweep.py", tmp_path / "rates.yaml", "--recipe", "smoke"]
    command += ["train.steps=4", "data.image_size=32", "caption.previews=0", "study.tasks=[]"]
    command += ["cluster.workers=1", "--json", "--storage", tmp_path / "store"]
    finished = Started(command, UNTRACKED).finish()
    assert finished.status == 1 and finished.out, finished.err
    good, diverged = json.loads(finished.out)["trials"]
    assert good["status"] == "done" and good["metrics"]["val_loss"] > 0, finished.err
    assert diverged["status"] == "failed" and "optim.lr" in diverged["error"]
    assert "Starting Ray" in finished.err and "Restarting" not in finished.err
