import json
import re
import threading
from pathlib import Path

import pytest
import torch

from pipeline.cluster.inspection import Node
from pipeline.config import DataConfig
from pipeline.io.storage import Location
from pipeline.manage.doctor import checks, doctor
from pipeline.manage.doctor.checks import run_check
from tests.support.servers import free_port

ON_EACH_NODE = ["versions", "gpus", "storage", "mlflow", "detectron2", "shared memory", "cache"]


def failures(finished):
    assert finished.status == 1 and "Traceback" not in finished.err, finished.err
    checks = json.loads(finished.out)["checks"]
    return {check["check"]: check for check in checks if check["status"] == "failed"}


def test_a_sound_machine_passes_and_the_storage_stays_empty(virtex):
    checks = virtex("doctor", "--json").json["checks"]
    assert [check["check"] for check in checks] == ON_EACH_NODE
    assert not list(virtex.storage.iterdir())


@pytest.mark.cluster
def test_both_nodes_are_checked_and_reduce_together(on_cluster, mlflow_url):
    on_cluster.env["MLFLOW_TRACKING_URI"] = mlflow_url
    checks = on_cluster.start("doctor", "--json", "data.cache_gb=0.1").finish().json["checks"]
    assert [check["check"] for check in checks] == [*ON_EACH_NODE, *ON_EACH_NODE, "all-reduce"]
    assert len({check["node"] for check in checks[:-1]}) == 2
    assert [check["detail"] for check in checks if check["check"] == "mlflow"] == [mlflow_url] * 2
    assert checks[-1]["status"] == "ok" and "2 ranks with gloo" in checks[-1]["detail"]
    assert not Location.parse(on_cluster.storage).names()


@pytest.mark.cluster
@pytest.mark.slow
def test_gpus_that_can_never_come_are_refused(on_cluster):
    assert "at most 0" in on_cluster.start("doctor", "--gpus", 1).finish().refusal


def test_each_failure_has_its_remedy_and_shows_no_password(virtex, monkeypatch):
    virtex.storage.write_text("a file, not a folder")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{free_port()}")
    finished = virtex("doctor", "--local", "--json")
    failed = failures(finished)
    assert set(failed) == {"storage", "mlflow"}
    assert failed["storage"]["remedy"]
    assert "MLFLOW_TRACKING_URI" in failed["mlflow"]["remedy"]
    assert "hunter2" not in finished.out + finished.err
    assert failed["mlflow"]["remedy"] in virtex("doctor", "--local").out


def test_a_cache_larger_than_its_disk_fails(virtex, tmp_path):
    virtex.storage = "memory://doctor"
    settings = f"data.cache_dir={tmp_path}", "data.cache_gb=1e9"
    failed = failures(virtex("doctor", "--local", "--json", *settings))
    assert set(failed) == {"cache"} and "data.cache_gb" in failed["cache"]["remedy"]


def test_another_version_than_the_drivers_is_named():
    finding = checks.check_versions(checks.installed_versions() | {"ray": "2.0.0"})
    assert finding.status == "failed" and "ray" in finding.detail and "2.0.0" in finding.detail


def test_gpus_that_pytorch_cannot_use_fail():
    assert not torch.cuda.is_available()  # the tests hide any GPU
    finding = checks.check_gpus(offered=2)
    assert (finding.status, re.findall(r"\d+", finding.detail)) == ("failed", ["2", "0"])


@pytest.mark.skipif(not Path("/dev/shm").exists(), reason="there is no /dev/shm")
def test_too_little_shared_memory_for_the_gpus_fails():
    finding = checks.check_shared_memory(gpus=10**6)
    assert finding.status == "failed" and "--shm-size" in finding.remedy


def test_a_folder_that_is_not_the_drivers_fails(tmp_path):
    finding = checks.check_storage(Location.parse(tmp_path), Location.parse("/other/marker"))
    assert finding.status == "failed"


def test_a_storage_without_conditional_writes_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(Location, "create", Location.write_bytes)
    assert checks.check_storage(Location.parse(tmp_path), None).status == "failed"
    assert not list(tmp_path.iterdir())


def test_a_check_that_hangs_fails():
    released = threading.Event()
    finding = run_check(released.wait, "Look at the network.", timeout=0.01)
    released.set()
    assert (finding.status, finding.remedy) == ("failed", "Look at the network.")


class HalfLostCluster:
    """Runs calls here, where the all-reduce lacks its second rank; one node is dead."""

    nodes = (Node("alive", "127.0.0.1", 0, True, True), Node("dead", "127.0.0.1", 0, True, False))

    def run(self, calls, timeout):
        return [
            ConnectionError("lost") if call.node.name == "dead" or call.process else self._run(call)
            for call in calls
        ]

    def _run(self, call):
        try:
            return call.function()
        except Exception as error:
            return error


def test_a_dead_node_and_a_missing_rank_are_reported(tmp_path):
    checks = doctor(Location.parse(tmp_path), DataConfig(), HalfLostCluster(), timeout=2)["checks"]
    dead, reduced = checks[-2:]
    assert (dead["node"], dead["status"]) == ("dead", "failed") and "lost" in dead["detail"]
    assert reduced["status"] == "failed" and "GLOO_SOCKET_IFNAME" in reduced["remedy"]
