"""Local databases, and stand-ins for the hosted MLflow services."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tomllib
import uuid
from contextlib import closing
from pathlib import Path

import pytest
from mlflow import MlflowClient
from PIL import Image

from pipeline.config import Config, TrackingConfig
from pipeline.io.storage import Location
from pipeline.manage.doctor.checks import check_mlflow
from pipeline.runs.identity import Experiment, write_run_record
from pipeline.runs.run import Run
from pipeline.tracking.client import connect, how_to_open_mlflow, is_server
from pipeline.tracking.writer import MlflowWriter
from tests.support import clouds
from tests.support.command import REPOSITORY, Virtex
from tests.support.proxy import proxy_for

SAGEMAKER = "arn:aws:sagemaker:us-east-1:000000000000:mlflow-tracking-server/tests"
AZURE_ML = "azureml://127.0.0.1/mlflow/v1.0/subscriptions/0/workspaces/tests"


def stored_run(storage, name, experiment="virtex", **about):
    run = Run(Location.parse(storage), name)
    config = Config(tracking=TrackingConfig(experiment))
    write_run_record(Experiment("pretrain", "smoke", config, {}), run, 1, about)
    run.write_result({"step": 1, "metrics": {"loss": 1.0}})
    return run


def synced(virtex):
    return {run["name"]: run["mlflow_run_id"] for run in virtex("sync", "--json").json["runs"]}


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def own_database(virtex, monkeypatch):
    """A database in the storage. It is a copy of the tests' shared one, which saves seconds."""
    shared = connect(Location.parse(virtex.storage)).tracking_uri.removeprefix("sqlite:///")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    virtex.storage.mkdir(exist_ok=True)
    return Path(shutil.copy(shared, virtex.storage / "mlflow.db"))


def test_runs_are_found_among_more_than_a_page_of_experiments(virtex, own_database):
    stored_run(virtex.storage, "stays")
    stored_run(virtex.storage, "resumed", "earlier")
    first = synced(virtex)
    with closing(sqlite3.connect(own_database)) as database, database:
        database.executemany(
            "INSERT INTO experiments (name, lifecycle_stage, creation_time) VALUES (?, ?, ?)",
            [(f"newer {number}", "active", 2**42) for number in range(1100)],
        )
    stored_run(virtex.storage, "resumed", "later")
    assert synced(virtex) == first


def test_a_deleted_experiment_is_named_with_the_command_that_restores_it(virtex, own_database):
    stored_run(virtex.storage, "first", "deleted")
    first = synced(virtex)
    later = stored_run(virtex.storage, "later", "another")
    client = connect(Location.parse(virtex.storage))
    client.delete_experiment(deleted := client.get_experiment_by_name("deleted").experiment_id)
    failed = virtex("sync")
    advice = f"experiments restore --experiment-id {deleted}"
    assert failed.status == 1 and advice in failed.err and later.result()["mlflow_run_id"]
    assert advice in check_mlflow(later.storage, "deleted", is_driver=True).remedy
    client.restore_experiment(deleted)
    assert synced(virtex)["first"] == first["first"]
    assert check_mlflow(later.storage, "deleted", is_driver=True).status == "ok"


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_runs_keep_their_ids_and_nothing_is_written_to_where_the_storage_was(
    virtex, own_database, tmp_path, relocate
):
    stored_run(virtex.storage, "before", experiment := uuid.uuid4().hex)
    first = synced(virtex)
    moved = Virtex(Path(relocate(virtex.storage, tmp_path / "100% moved?")))
    left_behind = files_in(virtex.storage)
    (stored_run(moved.storage, "before", experiment).pictures / "a.png").write_bytes(b"new")
    stored_run(moved.storage, "after", experiment)
    ids = synced(moved)
    assert ids["before"] == first["before"]
    artifacts = moved.storage / "mlflow-artifacts"
    assert (artifacts / ids["before"] / "artifacts/pictures/a.png").read_bytes() == b"new"
    assert (artifacts / ids["after"] / "artifacts/config.yaml").is_file()
    assert moved("delete", "run", "before", "--yes").status == 0
    assert [file.parts[-3] for file in artifacts.rglob("config.yaml")] == [ids["after"]]
    assert files_in(virtex.storage) == left_behind


@pytest.fixture
def with_plugin(tmp_path):
    """The environment of a process whose MLflow finds the entry points in pyproject.toml."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    (folder := tmp_path / "site/virtex_pipeline-0.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text("Name: virtex-pipeline\nVersion: 0\n")
    lines = [
        f"[{group}]\n{name} = {target}\n"
        for group, points in project["entry-points"].items()
        for name, target in points.items()
    ]
    (folder / "entry_points.txt").write_text("".join(lines))
    return {"PYTHONPATH": f"{folder.parent}{os.pathsep}{REPOSITORY}"}


READ_WITH_MLFLOW = """
import json, pathlib, sys, mlflow
folders = [pathlib.Path(mlflow.artifacts.download_artifacts(uri)) for uri in sys.argv[1:]]
print(json.dumps([next(folder.iterdir()).read_text() for folder in folders]))
"""


def test_mlflow_finds_models_and_artifacts_after_a_move_and_a_copy(
    virtex, own_database, tmp_path, with_plugin
):
    stored_run(virtex.storage, "run", name := uuid.uuid4().hex)
    run_id, client = synced(virtex)["run"], connect(Location.parse(virtex.storage))
    model = client.create_logged_model(client.get_run(run_id).info.experiment_id, "model", run_id)
    (file := tmp_path / "weights.txt").write_text("original")
    client.log_model_artifact(model.model_id, str(file))
    client.create_registered_model(name)
    client.create_model_version(name, model.artifact_location)
    client.set_registered_model_alias(name, "best", "1")
    (other := tmp_path / "other/mlflow-artifacts" / uuid.uuid4().hex).mkdir(parents=True)
    (other / "note.txt").write_text("of another database")

    def read(storage, *uris):
        env = os.environ | with_plugin | {"MLFLOW_TRACKING_URI": f"sqlite:///{storage}/mlflow.db"}
        command = [sys.executable, "-c", READ_WITH_MLFLOW, *uris]
        return json.loads(subprocess.check_output(command, env=env | {"TMPDIR": str(tmp_path)}))

    models = [f"models:/{each}" for each in (model.model_id, f"{name}/1", f"{name}@best")]
    copied = shutil.copytree(virtex.storage, tmp_path / "copied")
    next(copied.rglob("weights.txt")).write_text("copy")
    assert read(copied, *models) == ["copy"] * 3
    moved = shutil.move(virtex.storage, tmp_path / "moved")
    *weights, settings, note = read(moved, *models, f"runs:/{run_id}/", other.as_uri())
    assert weights == ["original"] * 3 and name in settings and note == "of another database"


def test_a_trial_that_reaches_mlflow_before_its_sweep_gets_its_parent(virtex, tmp_path):
    own, others = (
        stored_run(storage, "trial", parent_run="sweep") for storage in (virtex.storage, tmp_path)
    )
    sweep = stored_run(virtex.storage, "sweep")
    trials = [MlflowWriter(trial) for trial in (own, others)]
    for trial in trials:
        trial.finish(trial.run.result())
    parent = MlflowWriter(sweep).id
    tags = [MlflowClient().get_run(trial.id).data.tags for trial in trials]
    assert [each.get("mlflow.parentRunId") for each in tags] == [parent, None]


def test_a_storage_that_is_named_through_a_link_has_not_moved(virtex, own_database, tmp_path):
    stored_run(virtex.storage, "run", uuid.uuid4().hex)
    (tmp_path / "link").symlink_to(virtex.storage)
    assert synced(virtex) == synced(Virtex(tmp_path / "link"))


def test_training_and_inference_need_no_mlflow(virtex, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    small = "train.steps=1", "data.image_size=32", "caption.previews=0"
    trained = virtex("pretrain", "--recipe", "smoke", "--local", "--name", "r", "--json", *small)
    assert trained.json["mlflow_run_id"] is None and "MLflow" not in trained.err
    Image.new("RGB", (32, 32)).save(tmp_path / "a.png")
    assert len(virtex("caption", "r", tmp_path / "a.png", "--json").json["captions"]) == 1
    refused = virtex("sync")
    assert refused.status == 1 and "pip install mlflow" in refused.err


def test_a_database_is_created_in_a_storage_whose_path_looks_like_a_url(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.chdir(tmp_path)
    virtex = Virtex(tmp_path / "a%41?b=c #d")
    stored_run(virtex.storage, "run")
    run_id = synced(virtex)["run"]
    assert list(tmp_path.iterdir()) == [virtex.storage]
    assert (virtex.storage / "mlflow-artifacts" / run_id / "artifacts/config.yaml").is_file()
    advised = how_to_open_mlflow(Location.parse(virtex.storage)).split("'")[1]
    assert MlflowClient(advised).get_run(run_id).data.metrics == {"loss": 1.0}


def test_hosted_services_are_servers_and_databases_are_not():
    assert all(map(is_server, ["databricks", "databricks://me", SAGEMAKER, AZURE_ML, "HTTPS://a"]))
    local = ["databricks-runs", "/a:b", "file:///a", "sqlite:///a", "postgresql+psycopg2://a/b"]
    assert not any(map(is_server, local))


@pytest.mark.parametrize(("uri", "plugin"), [(SAGEMAKER, "sagemaker"), (AZURE_ML, "azureml")])
def test_a_hosted_service_asks_for_its_plugin_and_keeps_the_artifacts(
    virtex, tmp_path, monkeypatch, uri, plugin
):
    from mlflow.tracking._tracking_service.utils import _tracking_store_registry as registry

    stand_in = connect(Location.parse(tmp_path))._tracking_client.store
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.delitem(registry._registry, scheme := uri.partition(":")[0], raising=False)
    stored_run(virtex.storage, "run", uuid.uuid4().hex)
    assert f"pip install {plugin}-mlflow" in virtex("sync").err

    monkeypatch.setitem(registry._registry, scheme, lambda **_: stand_in)
    monkeypatch.setattr(stand_in, "artifact_root_uri", (tmp_path / "hosted").as_uri())
    assert uri in virtex("sync").out
    assert list((tmp_path / "hosted").rglob("config.yaml"))
    assert not (virtex.storage / "mlflow-artifacts").exists()


@pytest.mark.cluster
def test_databricks_gets_a_path_as_the_name_and_few_experiments_per_search(mlflow_url, tmp_path):
    def refuse(method, path, body):
        sent = json.loads(body or "{}")
        relative = path.endswith("experiments/create") and not sent["name"].startswith("/")
        if relative or len(sent.get("experiment_ids", ())) > 100:
            return 400, b'{"error_code": "INVALID_PARAMETER_VALUE"}'

    client = MlflowClient(mlflow_url)
    for _ in range(101):
        client.create_experiment(uuid.uuid4().hex)
    with (
        proxy_for(mlflow_url) as proxy,
        clouds.only_loopback(),
        clouds.environment(
            MLFLOW_TRACKING_URI="databricks", DATABRICKS_HOST=proxy.url, DATABRICKS_TOKEN="tests"
        ),
    ):
        proxy.reply = refuse
        for given, name in [("virtex", "/Shared/virtex"), ("/Users/me/mine", "/Users/me/mine")]:
            run = stored_run(tmp_path, uuid.uuid4().hex, given)
            assert (run_id := MlflowWriter(run).id) == MlflowWriter(run).id
            assert client.get_experiment(client.get_run(run_id).info.experiment_id).name == name
