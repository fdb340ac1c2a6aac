"""A run that is stopped or killed, and repeated, ends as one that never was."""

import os
import signal

import psutil
import torch

from pipeline.train.checkpoints import Checkpoints
from tests.support.command import names_all
from tests.support.runs import (
    NO_ROUTINE_CHECKPOINTS,
    RUN,
    assert_same,
    assert_stopped,
    descendants,
    folder,
    kill_while_it_writes_a_checkpoint,
    last_row,
)


def test_a_run_outlasts_a_second_start_sigterm_and_a_kill(virtex, undisturbed):
    from mlflow import MlflowClient

    virtex.env = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    run = folder(virtex, "r")
    command = *RUN, "--name", run.name, "--local", "data.loader_workers=2"

    first = virtex.start(*command, NO_ROUTINE_CHECKPOINTS, own_group=True)
    first.until(lambda: last_row(run))
    loaders = [each for each in descendants(first.process.pid) if "pretrain" in each.cmdline()]
    loaders[0].suspend()  # the run now waits for data
    assert names_all(virtex(*command).refusal, first.process.pid)
    reached = last_row(run)
    os.killpg(first.process.pid, signal.SIGTERM)
    assert_stopped(first.finish(), run, reached)
    assert not any(loader.is_running() for loader in loaders)

    second = virtex.start(*command)
    kill_while_it_writes_a_checkpoint(second, run, psutil.Process(second.process.pid))
    assert second.finish().status == -signal.SIGKILL

    third = virtex(*command, "data.loader_workers=0")
    assert third.json["step"] == 24 and "Resuming from the checkpoint" in third.err
    assert_same(run, undisturbed)
    assert Checkpoints(run.checkpoints).steps() == [21, 24] and len(run.checkpoints.names()) == 4
    curve = MlflowClient().get_metric_history(third.json["mlflow_run_id"], "loss")
    assert sorted(point.step for point in curve) == list(range(1, 25))


def test_a_damaged_checkpoint_gives_way_to_the_one_before(virtex, undisturbed):
    run = folder(virtex, "damaged")
    for name in undisturbed.location.files():
        if name not in ("result.json", "model.safetensors"):
            (run.location / name).write_bytes((undisturbed.location / name).read_bytes())
    newest = run.checkpoints / "step-000000024.safetensors"
    newest.write_bytes(newest.read_bytes()[:-1] + b"!")
    finished = virtex(*RUN, "--name", run.name, "--local")
    assert names_all(finished.err, "Warning", "checksum")
    assert "at step 21" in finished.err
    assert_same(run, undisturbed)
