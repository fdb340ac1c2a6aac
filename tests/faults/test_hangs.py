"""Hangs and lost loader processes with `--local`."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data._utils import signal_handling

from pipeline.config import DataConfig
from pipeline.errors import WorkerLostError
from pipeline.runtime.compute import LocalCompute, Placement
from pipeline.stopping.hangs import watchdog
from pipeline.stopping.signals import handle_signals
from pipeline.train.batch_transfer import BatchFile
from pipeline.train.loader import load_batches
from pipeline.train.task import Evaluation
from pipeline.train.world import World
from tests.support.command import wait_until
from tests.support.tiny import execute_tiny, tiny_batch, tiny_config, train_tiny

pytestmark = pytest.mark.usefixtures("untracked")

TIMEOUT = 3
IMPATIENT = tiny_config("cluster", timeout_seconds=TIMEOUT)


def test_a_loader_that_freezes_and_one_that_dies_cost_a_restart(run, tiny_weights, tmp_path):
    faults = {10: signal.SIGSTOP, 17: signal.SIGKILL}

    def batch(step, slots):
        if step in faults and not (marker := tmp_path / f"met-{step}").exists():
            marker.touch()
            os.kill(os.getpid(), faults[step])
        return tiny_batch(step, slots)

    result = execute_tiny(run, batch, replace(IMPATIENT, data=DataConfig(loader_workers=1)))
    assert len(list(tmp_path.glob("met-*"))) == 2
    assert result["weights"] == tiny_weights
    wait_until(lambda: not multiprocessing.active_children(), 60)


def die_while_writing_a_batch():
    """In a loader process: it writes other values over a batch, and dies before it reports that."""
    write = BatchFile.write

    def write_and_die(self, batch):
        write(self, tree_map_only(torch.Tensor, torch.zeros_like, batch))
        os.kill(os.getpid(), signal.SIGKILL)

    BatchFile.write = write_and_die


@pytest.fixture
def no_signal_of_a_death(monkeypatch):
    """As on Ray, where training is not in the main thread, and so gets no SIGCHLD."""
    monkeypatch.setattr(signal_handling, "_error_if_any_worker_fails", lambda: None)


def test_a_loader_that_dies_while_handing_over_a_batch_costs_a_restart(
    run, tiny_weights, tmp_path, no_signal_of_a_death, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("pipeline"), "handlers", [caplog.handler])

    def batch(step, slots):
        if step == 10 and not (marker := tmp_path / "met").exists():
            marker.touch()
            die_while_writing_a_batch()
        return tiny_batch(step, slots)

    result = execute_tiny(run, batch, tiny_config("data", loader_workers=1))
    assert "A loader process died (RuntimeError" in caplog.text
    assert result["weights"] == tiny_weights


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [ConnectionResetError, EOFError, FileNotFoundError])
def test_the_same_errors_from_the_batch_builder_are_raised_as_they_are(kind, workers):
    def build(key):
        raise kind("from the builder")

    with pytest.raises(kind, match="from the builder"):
        list(load_batches(build, [0], World.single_process(), workers))


def test_a_hang_is_found_outside_the_main_thread_too():
    def wait_for_ever():
        with watchdog(1):
            while True:
                time.sleep(0.1)

    with ThreadPoolExecutor(1) as thread, pytest.raises(WorkerLostError, match="It hung"):
        thread.submit(wait_for_ever).result(120)


def evaluated_with(run, evaluation):
    def work(world):
        return train_tiny(run, evaluations=[Evaluation(evaluation, 100)], steps=2)[0]

    with handle_signals():
        return LocalCompute().train(work, Placement(1, False), IMPATIENT)


def test_an_evaluation_that_works_for_longer_than_the_timeout_is_no_hang(run):
    def busy(step):
        until = time.monotonic() + TIMEOUT + 1.5
        while time.monotonic() < until:
            pass
        return {"score": 1.0}

    assert evaluated_with(run, busy).metrics["score"] == 1


def test_an_evaluation_that_does_nothing_is_a_hang(run):
    with pytest.raises(WorkerLostError, match=r"cluster\.timeout_seconds"):
        evaluated_with(run, lambda step: threading.Event().wait())
