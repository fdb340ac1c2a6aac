import shutil

import pytest
import safetensors.torch
import torch

from pipeline.io.storage import Location

pytestmark = pytest.mark.usefixtures("untracked")

SMOKE = "--recipe", "smoke", "--local", "--json"


def changed(virtex, result):
    before = safetensors.torch.load_file(virtex.storage / "runs/base/backbone.safetensors")
    after = safetensors.torch.load_file(result["backbone"])
    return sum(not torch.equal(before[name], after[name]) for name in before) / len(before)


def test_the_linear_probe_changes_no_weight_or_statistic(pretrained, real_data):
    data = "--data", real_data("imagenet")
    result = pretrained("transfer", "imagenet", "--backbone", "base", *data, *SMOKE).json
    assert (result["train_images"], result["eval_images"], result["classes"]) == (40, 10, 10)
    assert result["metrics"]["top1"] % 10 == 0 and changed(pretrained, result) == 0
    assert (pretrained.storage / "datasets" / result["dataset"] / "train-000000.tar").exists()


def test_fine_tuning_changes_everything_and_its_run_is_a_backbone(pretrained, scenes):
    task = "transfer", "inaturalist", "--data", scenes("inaturalist", 40), *SMOKE
    tuned = pretrained(*task, "--backbone", "base").json
    assert changed(pretrained, tuned) == 1
    again = pretrained(*task, "--backbone", tuned["name"], "data.fraction=0.5").json
    assert (again["backbone_run"], again["train_images"]) == (tuned["name"], 20)


def test_a_lost_model_is_the_last_checkpoints(virtex, scenes):
    root, run = scenes("imagenet", 40), virtex.storage / "runs/r"
    assert virtex(
        "transfer", "imagenet", "--backbone=random", "--data", root, "--name=r", *SMOKE
    ).json
    predict, model = ("predict", "r", root / "val", "--json"), run / "model.safetensors"
    expected, stored = virtex(*predict).json["predictions"], model.read_bytes()
    model.unlink()
    assert virtex(*predict).json["predictions"] == expected and model.read_bytes() == stored
    model.unlink()
    shutil.rmtree(run / "checkpoints")
    assert "model.safetensors" in virtex(*predict).refusal


def test_the_rate_follows_the_batch_by_the_linear_rule(virtex, scenes):
    data = "--data", scenes("imagenet", 40), "train.batch_size=16", "train.steps=2", "--name", "r"
    assert virtex("transfer", "inaturalist", "--backbone", "random", *data, *SMOKE).json
    first_row = (virtex.storage / "runs/r/metrics.jsonl").read_text().splitlines()[0]
    assert f'"lr": {0.025 * 16 / 256}, "backbone_lr": {0.025 * 16 / 256}' in first_row


@pytest.mark.parametrize(
    ("task", "said"), [("imagenet", "train/"), ("inaturalist", "train2018.json")]
)
def test_a_wrong_root_says_what_was_expected(virtex, tmp_path, task, said):
    assert said in virtex("transfer", task, "--backbone", "random", "--data", tmp_path).refusal


def test_a_validation_class_that_training_lacks_is_named(virtex, scenes, tmp_path):
    root = shutil.copytree(scenes("imagenet", 40), tmp_path / "classes")
    shutil.rmtree(root / "train/red_cross")
    finished = virtex("transfer", "imagenet", "--backbone", "random", "--data", root)
    assert "red_cross" in finished.refusal


@pytest.mark.cluster
def test_two_workers_probe_from_s3_as_one_does_from_disk(on_cluster, virtex, scenes):
    root = Location.parse(on_cluster.storage) / "classes"
    root.fs.put(str(scenes("imagenet", 40)), root.path, recursive=True)
    task = "transfer", "imagenet", "--backbone", "random", "train.precision=fp32", "--json"
    two = on_cluster.start(*task, "--recipe", "smoke", "--data", root).finish().json
    one = virtex(*task, "--data", scenes("imagenet", 40), *SMOKE).json
    assert (two["workers"], two["name"]) == (2, one["name"])
    assert two["metrics"] == pytest.approx(one["metrics"], rel=1e-3)
