import json
import os
import threading
import uuid

import pytest

from pipeline.errors import PipelineError, UsageError
from pipeline.io.storage import Location
from pipeline.runs import lease as leases
from pipeline.stopping.signals import handle_signals


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.cluster)])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "BEAT_SECONDS", 0.1)
    root = tmp_path if request.param == "disk" else request.getfixturevalue("bucket")
    return Location.parse(root) / uuid.uuid4().hex


def test_only_one_process_can_create_a_file(folder):
    (folder / "file").create(b"first")
    with pytest.raises(FileExistsError):
        (folder / "file").create(b"second")
    assert (folder / "file").read_bytes() == b"first"


def test_a_second_start_is_refused_until_the_first_ends(folder):
    with leases.lease(folder, "it"):
        assert leases.is_lease_held(folder)
        with pytest.raises(UsageError, match=str(os.getpid())), leases.lease(folder, "it"):
            pass
    assert not folder.names()


def test_the_lease_of_a_dead_process_on_another_node_is_taken_over(folder, monkeypatch):
    monkeypatch.setattr(leases, "STALE_SECONDS", 0.5)
    (folder / "lease-4.json").write_bytes(json.dumps({"host": "gone", "pid": 1}).encode())
    with leases.lease(folder, "it"):
        assert "lease-5.json" in folder.names()


def test_a_refused_run_leaves_no_folder(tmp_path):
    with pytest.raises(UsageError), leases.lease(Location.parse(tmp_path / "run"), "it"):
        raise UsageError("refused")
    assert not list(tmp_path.iterdir())


def test_a_holder_that_was_taken_for_dead_stops(folder):
    held = leases.lease(folder, "it")
    with pytest.raises(PipelineError), handle_signals(), held:
        (folder / "lease-2.json").write_bytes(b"{}")
        threading.Event().wait(60)
    assert folder.names() == ["lease-2.json"]
