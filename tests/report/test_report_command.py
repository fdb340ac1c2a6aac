import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pipeline.io.storage import Location
from pipeline.tracking import report_upload
from pipeline.tracking.client import client_class, connect
from tests.report.stored_runs import Store


def test_real_runs_are_reported_with_their_own_scores(pretrained, scenes, tmp_path):
    probe = pretrained(
        *("transfer", "voc07", "--backbone", "base", "--data", scenes("voc", 40)),
        *("--recipe", "smoke", "--name", "reported", "--local", "--json"),
    ).json
    result = pretrained("report", "--out", tmp_path, "--json").json
    store = Store(Location.parse(pretrained.storage), tmp_path)
    assert Path(result["html"]).read_text().count("<title>base</title><path") >= 2
    store.report(only=["base", "reported"])
    cell = store.cell("Backbones", "VOC07", "base (resnet18", source="measured")
    assert float(cell["value"]) == probe["metrics"]["mAP"]
    assert cell["caveats"].startswith("generated data; the smoke recipe; its backbone's run")
    assert store.value("Compute", "voc07", "CPU") == pytest.approx(probe["seconds"] / 3600)


def test_the_command_takes_estimates_and_needs_no_torch(store):
    ours = store.pretrain("ours", rows=[{"step": 1, "loss": 3.0}])
    store.measure("probe", "voc07", ours, {"mAP": 80.0})
    script = (
        "import sys, pipeline.cli as c; assert not c.main(); "
        "assert not {'torch', 'matplotlib.pyplot'} & set(sys.modules)"
    )
    arguments = ["report", "--storage", store.storage, "--out", store.out, "--json"]
    command = [sys.executable, "-c", script, *map(str, arguments), "--hours-five-captions", "77"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert result["csv"] == str(store.out / "report.csv")
    assert store.value("Outside sweeps: images and hours", source="estimate") == 77


def test_mistakes_are_explained(virtex, store, tmp_path):
    assert str(virtex.storage) in virtex("report", "--out", store.out).refusal
    assert not store.out.exists()
    store.pretrain("ours")
    (tmp_path / "file").touch()
    assert str(tmp_path / "file") in virtex("report", "--out", tmp_path / "file").refusal
    assert "file/below" in virtex("report", "--out", tmp_path / "file/below").refusal
    assert "--hours-masks" in virtex("report", "--out", store.out, "--hours-masks", "nan").refusal


def test_a_repeat_replaces_the_files_of_one_mlflow_run(virtex, store, tmp_path):
    command = ("report", "--out", store.out, "--experiment", tmp_path.name, "--json")
    store.pretrain("first")
    run_id = virtex(*command).json["mlflow_run_id"]
    store.pretrain("second")
    assert virtex(*command).json["mlflow_run_id"] == run_id
    client = connect(store.storage)
    (run,) = client.search_runs([client.get_experiment_by_name(tmp_path.name).experiment_id])
    assert run.info.status == "FINISHED"
    logged = Path(client.download_artifacts(run_id, "", str(tmp_path / "logged")))
    assert "second" in store.text("html")
    for suffix in ("html", "md", "csv"):
        assert (logged / f"report.{suffix}").read_text() == store.text(suffix)
    assert store.report(only=["first"], experiment=tmp_path.name)["mlflow_run_id"] != run_id


@pytest.mark.parametrize("silent", [False, True], ids=["refusing", "silent"])
def test_an_mlflow_outage_costs_a_warning(virtex, store, monkeypatch, silent):
    store.pretrain("ours")
    client_class()
    monkeypatch.setattr(report_upload, "SERVER_TIMEOUT", 1.0)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if silent:
            server.listen()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.getsockname()[1]}")
        started = time.monotonic()
        finished = virtex("report", "--out", store.out, "--json")
        assert time.monotonic() - started < 10
    assert finished.json["mlflow_run_id"] is None
    assert "MLflow" in finished.err
    assert "ours" in store.text("html")


@pytest.mark.cluster
def test_storage_and_report_may_be_on_s3(bucket, tmp_path):
    store = Store(Location.parse(f"{bucket}/{tmp_path.name}"), f"{bucket}/{tmp_path.name}-out")
    store.pretrain("remote", rows=[{"step": 1, "loss": 3.0}])
    page = store.report()["html"]
    assert page == f"{store.out}/report.html"
    assert b"<title>remote</title><path" in Location.parse(page).read_bytes()
