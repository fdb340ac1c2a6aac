"""The main job as users run it: submitted to two Ray nodes, with MinIO and an MLflow server."""

import json

import pytest
import safetensors.torch
from mlflow import MlflowClient

from pipeline.io.storage import Location
from pipeline.runs.run import Run
from tests.support.command import REPOSITORY, Started
from tests.support.pages import first_block
from tests.support.runs import last_checkpoint
from tests.support.servers import BIN
from tests.support.timm_models import timm_folder

pytestmark = pytest.mark.cluster


def submit(dashboard, env, job, *arguments, working_dir=None):
    runtime = {"env_vars": env} | ({"working_dir": str(working_dir)} if working_dir else {})
    command = [BIN / "ray", "job", "submit", "--address", dashboard]
    command += ["--runtime-env-json", json.dumps(runtime)]
    command += ["--", BIN / "python", REPOSITORY / "jobs" / job, *arguments]
    finished = Started(list(map(str, command)), {}).finish()
    assert finished.status == 0, finished.out + finished.err
    return finished.out


def test_a_submitted_job_trains_on_both_nodes_and_resumes_exactly(
    scenes, on_cluster, two_nodes, mlflow_url
):
    storage = Location.parse(on_cluster.storage)
    storage.fs.put(str(scenes("coco", 64)), (storage / "raw").path, recursive=True)
    sharded = on_cluster.start(
        "shard", storage / "raw", "--name", "d", "--shard-size", 20, "--json"
    )
    assert sharded.finish().json["splits"]["train"]["shards"] == 4

    env = {"VIRTEX_STORAGE": on_cluster.storage, "MLFLOW_TRACKING_URI": mlflow_url}
    arguments = ["--name", "r", "--recipe", "smoke", "--data", "d", "train.steps=20"]
    arguments += [
        "tracking.experiment=mine",
        "train.checkpoint_every=14",
        "train.keep_checkpoints=2",
    ]
    logs = submit(two_nodes[1], env, "pretrain.py", *arguments)
    assert "step 20/20" in logs and "images/s" in logs and "\r" not in logs

    run = Run(storage, "r")
    result, losses = run.result(), [row["loss"] for row in run.rows()]
    assert (result["workers"], result["nodes"]) == (2, 2)
    assert losses[-1] < 0.9 * losses[0]
    assert result["backbone"].startswith("s3://")
    assert "layer4.1.conv2.weight" in safetensors.torch.load(run.backbone.read_bytes())

    client = MlflowClient(mlflow_url)
    tracked = client.get_run(result["mlflow_run_id"])
    assert tracked.info.status == "FINISHED"
    assert client.get_experiment(tracked.info.experiment_id).name == "mine"
    curve = client.get_metric_history(tracked.info.run_id, "loss")
    assert [point.value for point in sorted(curve, key=lambda point: point.step)] == losses
    assert set(tracked.data.metrics) >= {
        *("val_loss", "lr", "backbone_lr", "grad_norm", "images_per_second", "data_wait_share")
    }
    assert tracked.data.params["train.steps"] == "20"
    assert tracked.data.params["inputs.train"] == run.record().inputs["train"]
    assert tracked.data.tags["virtex.code_version"] == run.record().code_version

    # What a kill after step 14 leaves. Going back to it saves starting the workers a third time.
    weights, early_rows = run.model.read_bytes(), run.rows()[:14]
    last = [run.checkpoints / name for name in run.checkpoints.names() if "20." in name]
    for file in (run.location / "result.json", run.model, run.backbone, *last):
        file.delete()
    assert last_checkpoint(run) == 14
    submit(two_nodes[1], env, "pretrain.py", *arguments)
    assert run.rows()[:14] == early_rows, "it started over"
    assert [row["loss"] for row in run.rows()] == losses
    assert run.model.read_bytes() == weights


def test_a_submitted_job_adapts_a_vit_with_its_own_objective(
    on_cluster, two_nodes, tmp_path, text_encoder
):
    (tmp_path / "caption_length.py").write_text(first_block("architecture.md", "python"))
    timm_folder(tmp_path / "start", "registers")
    arguments = ["--name", "r", "--recipe", "adapt", "init.backbone=start", "train.steps=3"]
    arguments += [
        "data.generated_scenes=64",
        "data.image_size=84",
        text_encoder,
        "train.checkpoint_every=2",
    ]
    arguments.append("model.objective=caption_length:CaptionLength")
    env = {"VIRTEX_STORAGE": on_cluster.storage, "VIRTEX_TRACKING": "off"}
    logs = submit(two_nodes[1], env, "pretrain.py", *arguments, working_dir=tmp_path)
    run = Run(Location.parse(on_cluster.storage), "r")
    assert run.result()["workers"] == 2 and {"loss_length", "loss_align"} <= set(run.rows()[0])
    assert run.rows()[0]["loss_distill"] > 0 and run.result()["metrics"]["search_recall"] > 0
    assert f"caption probe {run.result()['metrics']['start_caption_probe']:.1f} before" in logs

    files = run.model, run.backbone, run.search_head
    whole = [file.read_bytes() for file in files]
    last = [run.checkpoints / name for name in run.checkpoints.names() if "3." in name]
    for file in (run.location / "result.json", *files, *last):
        file.delete()
    assert last_checkpoint(run) == 2
    submit(two_nodes[1], env, "pretrain.py", *arguments, working_dir=tmp_path)
    assert [file.read_bytes() for file in files] == whole


def test_more_workers_than_the_cluster_has_are_refused(on_cluster):
    finished = on_cluster.start("pretrain", "--recipe", "smoke", "cluster.workers=3").finish()
    assert "cluster.workers is 3, and the cluster has room for 2" in finished.refusal


def test_a_folder_that_other_nodes_cannot_see_is_refused(two_nodes, tmp_path):
    private = "/proc/self/cwd/store"  # another folder in each process, as on separate machines
    command = ["env", "-C", tmp_path, BIN / "virtex", "pretrain", "--recipe", "smoke"]
    finished = Started([*command, "--storage", private], {"RAY_ADDRESS": two_nodes[0]}).finish()
    assert f"cannot see {private}" in finished.refusal
    assert not (tmp_path / "store/runs").exists()
