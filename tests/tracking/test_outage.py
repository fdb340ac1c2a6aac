import pytest
from mlflow import MlflowClient

from tests.support.servers import free_port

pytestmark = pytest.mark.cluster


def test_a_run_ends_without_mlflow_and_sync_sends_it_once(virtex, mlflow_url, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://user:hunter2@127.0.0.1:{free_port()}")
    finished = virtex("pretrain", "--recipe", "smoke", "--local", "train.steps=4")
    assert finished.status == 0 and "virtex sync" in finished.err
    refused = virtex("sync")
    assert refused.status == 1 and "MLFLOW_TRACKING_URI" in refused.err
    stored = [f.read_text() for end in ("json", "yaml") for f in virtex.storage.rglob(f"*.{end}")]
    assert "hunter2" not in "".join([finished.out, finished.err, refused.err, *stored])

    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_url)
    (first,), (second,) = (virtex("sync", "--json").json["runs"] for _ in range(2))
    assert first == second
    client = MlflowClient(mlflow_url)
    curve = client.get_metric_history(first["mlflow_run_id"], "loss")
    assert sorted(point.step for point in curve) == [1, 2, 3, 4]
    assert client.get_run(first["mlflow_run_id"]).info.status == "FINISHED"
