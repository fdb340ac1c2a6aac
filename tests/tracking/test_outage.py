import pytest
from mlflow import MlflowClient

from pipeline.io.storage import Location
from pipeline.runs.run import Run
from tests.support.command import wait_until
from tests.support.proxy import proxy_for
from tests.support.servers import free_port
from tests.support.tiny import execute_tiny, tiny_batch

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


def test_metrics_arrive_once_after_outages_in_the_middle_and_at_the_end(
    virtex, mlflow_url, monkeypatch
):
    run, client = Run(Location.parse(virtex.storage), "twice-down"), MlflowClient(mlflow_url)

    def sent():
        experiments = [each.experiment_id for each in client.search_experiments()]
        found = client.search_runs(experiments, f"run_name = '{run.name}'")
        curves = (client.get_metric_history(each.info.run_id, "loss") for each in found)
        return sorted(point.step for curve in curves for point in curve)

    def batch(step, slots):
        if step == 7:
            wait_until(lambda: 7 in sent())
            proxy.fail("down")
        if step == 14:
            wait_until(lambda: proxy.injected)
            proxy.fail("unanswered", times=1, only=lambda method, path: "log-batch" in path)
            wait_until(lambda: 14 in sent())
            proxy.fail("busy")
        return tiny_batch(step, slots)

    with proxy_for(mlflow_url) as proxy:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url)
        assert execute_tiny(run, batch)["step"] == 24
        assert sent() == list(range(1, 15))
        proxy.recover()
        (synced,) = virtex("sync", "--json").json["runs"]
    assert sent() == list(range(1, 25))
    assert client.get_run(synced["mlflow_run_id"]).info.status == "FINISHED"


def test_a_run_without_tracking_is_sent_by_sync(virtex, monkeypatch):
    monkeypatch.setenv("VIRTEX_TRACKING", "off")
    result = virtex("pretrain", "--recipe", "smoke", "--local", "--json", "train.steps=2").json
    assert result["mlflow_run_id"] is None
    (synced,) = virtex("sync", "--json").json["runs"]
    assert MlflowClient().get_run(synced["mlflow_run_id"]).data.metrics["step"] == 2
