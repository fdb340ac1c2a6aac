"""The limit of open files, Gloo's interface and a head that dies, each without a cluster."""

import os
import resource
import socket
import sys
import time

import psutil
import pytest
import torch

from pipeline.cluster.lost_head import watching_head
from pipeline.cluster.network import GLOO_INTERFACE, bind_gloo_to
from pipeline.errors import PipelineError
from pipeline.runtime.process import preserve_process_state, raised_file_limit
from pipeline.stopping.signals import handle_signals
from tests.support.command import Started
from tests.support.tiny import execute_tiny, tiny_batch, tiny_config

FILES = resource.RLIMIT_NOFILE

STUCK_DRIVER = """
import ctypes, sys, time
from pipeline.cluster import lost_head
lost_head.SECONDS_TO_CLEAN_UP = 1
with lost_head.watching_head("127.0.0.1", int(sys.argv[1]), 0.1, may_exit=True):
    getattr(ctypes, sys.argv[2])(None).sleep(100)
"""


@pytest.fixture
def usual_limit():
    before = resource.getrlimit(FILES)
    if 0 <= before[1] < 4096:
        pytest.skip("the hard limit of open files is below 4,096")
    resource.setrlimit(FILES, (1024, before[1]))
    yield 1024, before[1]
    resource.setrlimit(FILES, before)


def test_a_run_may_hold_more_than_1024_files_and_restores_the_limit(run, untracked, usual_limit):
    def batch(step, slots):
        if step == 3:  # as sixteen loader processes hand over detection's batches
            held = [torch.zeros(1).share_memory_() for _ in range(1100)]
            assert psutil.Process().num_fds() > len(held)
        return tiny_batch(step, slots)

    assert execute_tiny(run, batch, tiny_config("cluster", max_restarts=0))["step"] == 24
    assert resource.getrlimit(FILES) == usual_limit


def test_a_call_of_the_api_restores_the_limit_that_ray_raises(usual_limit):
    with preserve_process_state():
        resource.setrlimit(FILES, (4096, usual_limit[1]))
    assert resource.getrlimit(FILES) == usual_limit


@pytest.mark.parametrize(("loaders", "warns"), [(64, True), (32, False)])
def test_a_low_hard_limit_is_named_with_a_setting_that_fits(monkeypatch, caplog, loaders, warns):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))  # it could not be undone
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)
    with raised_file_limit(loaders):
        assert ("data.loader_workers=32" in caplog.text) == warns


@pytest.mark.parametrize(
    ("given", "address", "chosen"),
    [("", "127.0.0.1", ("lo", "lo0")), ("ib0", "127.0.0.1", ("ib0",)), ("", "127.9.9.9", ("",))],
)
def test_gloo_gets_the_nodes_interface_unless_one_is_named(monkeypatch, given, address, chosen):
    monkeypatch.setenv(GLOO_INTERFACE, given)
    bind_gloo_to(address)
    assert os.environ[GLOO_INTERFACE] in chosen


def test_a_call_goes_on_while_its_head_answers_and_fails_once_it_is_gone():
    children, head = psutil.Process().children(), socket.create_server(("127.0.0.1", 0))
    with (
        handle_signals(),  # as in every call; a shell's background job would ignore the interrupt
        pytest.raises(PipelineError, match="has not answered"),
        watching_head(*head.getsockname(), 0.1, may_exit=False),
    ):
        with head:
            for _ in range(2):
                head.accept()[0].close()
            survived = True
        for _ in range(6000):
            time.sleep(0.01)
    assert survived and set(psutil.Process().children()) <= set(children)


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"], ids=["without the GIL", "holding the GIL"])
def test_a_command_that_is_stuck_in_native_code_ends_too(library):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        command = [sys.executable, "-c", STUCK_DRIVER, str(closed.getsockname()[1]), library]
        finished = Started(command, {}).finish(60)
    assert finished.status and "has not answered" in finished.err
