import json

import pytest
import safetensors.torch
import torch
import torchvision

from pipeline.errors import UsageError
from pipeline.runtime.compute import LocalCompute
from tests.support.command import names_all
from tests.support.runs import folder
from tests.support.sources import picture, write_files

pytestmark = pytest.mark.usefixtures("untracked")

SMOKE = "pretrain", "--recipe", "smoke", "--local", "--json"
FROZEN = "train.steps=1", "optim.lr=0", "optim.backbone_lr=0"


def weights(virtex, name, file):
    tensors = safetensors.torch.load_file(virtex.storage / "runs" / name / f"{file}.safetensors")
    return {k: v for k, v in tensors.items() if "running_" not in k and "num_batches" not in k}


def test_a_repeat_returns_the_result_and_the_stored_config_is_a_recipe(pretrained):
    stored = json.loads((pretrained.storage / "runs/base/result.json").read_text())
    assert stored["step"] == 10 and set(stored["metrics"]) >= {"loss", "val_loss"}
    assert pretrained(*SMOKE, "--name", "base", "train.log_every=3").json == stored
    recipe = pretrained.storage / "runs/base/config.yaml"
    assert pretrained("pretrain", "--recipe", recipe, "--name", "base", "--json").json == stored


def test_the_paper_recipe_trains_on_real_coco_and_torchvision_loads_it(virtex, shard, real_data):
    assert shard(real_data("coco"), "--split", "train").status == 0
    short = "train.steps=2", "train.batch_size=2", "caption.previews=0"
    finished = virtex("pretrain", "--recipe", "paper", "--data", "d", "--local", "--json", *short)
    assert (finished.json["train_images"], finished.json["eval_images"]) == (127, 3)
    assert names_all(finished.err, "Warning", "probe.data")
    tensors = safetensors.torch.load_file(finished.json["backbone"])
    misfits = torchvision.models.resnet50().load_state_dict(tensors, strict=False)
    assert (misfits.missing_keys, misfits.unexpected_keys) == (["fc.weight", "fc.bias"], [])


@pytest.mark.parametrize(("layout", "metric"), [("voc", "probe_mAP"), ("imagenet", "probe_top1")])
def test_the_best_probe_picks_the_backbone(virtex, scenes, layout, metric):
    probe = f"probe.data={scenes(layout, 40)}", "probe.every=2", "train.steps=6", "svm.costs=1"
    result = virtex(*SMOKE, "--name", "r", *probe).json
    scores = {row["step"]: row[metric] for row in folder(virtex, "r").rows() if metric in row}
    best = max(scores, key=scores.get)
    assert list(scores) == [2, 4, 6]
    assert (result["backbone_step"], result["metrics"][f"best_{metric}"]) == (best, scores[best])
    checkpoint = weights(virtex, "r", f"checkpoints/step-{best:09d}")
    for name, tensor in weights(virtex, "r", "backbone").items():
        assert torch.equal(tensor, checkpoint[f"model/backbone.{name}"])


@pytest.mark.parametrize("scored", ["valid", "test"])
def test_the_probe_reads_what_transfer_does_but_no_test_split(virtex, tmp_path, scored):
    names = (f"{split}/{n % 2}/{n}.jpg" for split in ("train", scored) for n in range(10))
    root = write_files(tmp_path / "labelled", {name: picture(n) for n, name in enumerate(names)})
    (root / scored / "0/0.jpg").write_bytes(b"no image")
    settings = f"probe.data={root}", "train.steps=1", "data.image_size=32", "caption.previews=0"
    finished = virtex(*SMOKE, *settings, "model.backbone=timm:test_resnet")
    images = {"valid": 9, "test": 2}[scored]  # those that decode, or those held out
    right = finished.json["metrics"]["probe_top1"] * images / 100
    assert right == pytest.approx(round(right))
    assert ("0/0.jpg" in finished.err) == (scored == "valid")


def test_fine_tuning_starts_from_a_runs_weights_and_tokenizer(pretrained, scenes):
    assert pretrained("shard", scenes("coco", 12), "--name", "new", "--local").status == 0
    more = "--data", "new", "init.run=base", "model.width=128"
    finished = pretrained(*SMOKE, "--name", "tuned", *more, *FROZEN)
    assert finished.json["backbone_run"] == "base" and "model.width=64" in finished.err
    runs = pretrained.storage / "runs"
    assert len({(runs / name / "tokenizer.model").read_bytes() for name in ("base", "tuned")}) == 1
    both = (weights(pretrained, name, "model") for name in ("base", "tuned"))
    torch.testing.assert_close(*both, rtol=0, atol=0)


def test_fine_tuning_starts_from_a_backbone_file(virtex, tmp_path):
    resnet = torchvision.models.resnet34()
    torch.save(resnet.state_dict(), tmp_path / "mine.pth")
    assert virtex(*SMOKE, "--name", "r", f"init.backbone={tmp_path / 'mine.pth'}", *FROZEN).json
    for name, tensor in weights(virtex, "r", "backbone").items():
        assert torch.equal(tensor, resnet.state_dict()[name])


def test_a_backbone_that_scores_below_its_start_is_not_returned(virtex, pretrained):
    def backbone_and_result(name, *settings):
        result = virtex(*SMOKE, "--name", name, *ruinous, *settings).json
        return weights(virtex, name, "backbone"), result

    start = weights(pretrained, "base", "backbone")
    ruinous = f"init.backbone={folder(pretrained, 'base').location}", "caption.previews=0"
    ruinous += "train.steps=2", "optim.backbone_lr=1"
    kept, result = backbone_and_result("kept")
    scores = result["metrics"]
    assert (
        scores["trained_cluster_probe"] < scores["start_cluster_probe"] == scores["cluster_probe"]
    )
    assert (result["kept_start"], result["backbone_step"]) == (True, 0)
    torch.testing.assert_close(kept, start, rtol=0, atol=0)
    last, result = backbone_and_result("last", "probe.keep_start=false")
    assert (result["kept_start"], result["below_start"], result["backbone_step"]) == (
        False,
        True,
        2,
    )
    assert not torch.equal(last["conv1.weight"], start["conv1.weight"])


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["train.stepz=3"], '"train.steps"'),
        (["--recipe", "smok"], '"smoke"'),
        (["--data", "nowhere"], "nowhere"),
        (["--data", "/data/coco"], "virtex shard"),
        (["--recipe", "paper"], "data.dataset"),
        (["train.batch_size=0"], "train.batch_size"),
        (["model.width=100"], "model.width"),
        (["model.objective=bicaption"], '"bicaptioning"'),
        (["optim.lr=nan"], "optim.lr"),
        (["cluster.workers=2"], "cluster.workers=1"),
        (["probe.patience=2"], "probe.data"),
        (["probe.data=/nowhere"], "VOCdevkit"),
        (["data.val_split=dev"], "data.val_split"),
        (["init.run=random"], "init.backbone"),
        (["init.backbone=bass"], '"base"'),
        (["--name", "../up"], "../up"),
        (["--name", "random"], "--name"),
        (["--name", "base", "train.seed=1"], "train.seed"),
    ],
)
def test_bad_input_is_refused_before_a_run_starts(pretrained, arguments, said):
    before = sorted((pretrained.storage / "runs").glob("*/run.json"))
    assert said in pretrained(*SMOKE, *arguments).refusal
    assert sorted((pretrained.storage / "runs").glob("*/run.json")) == before


def test_unwritable_storage_is_refused(virtex):
    virtex.storage.write_text("a file, not a folder")
    assert str(virtex.storage) in virtex(*SMOKE).refusal


@pytest.mark.cluster
def test_a_missing_bucket_is_refused(virtex, bucket):
    virtex.storage = "s3://no-such-bucket/store"
    assert "no-such-bucket" in virtex(*SMOKE).refusal


def test_an_objective_that_reads_no_caption_does_not_warn_of_cut_ones(virtex, monkeypatch):
    def stop(*arguments):
        raise UsageError("The checks before training are over.")

    monkeypatch.setattr(LocalCompute, "train", stop)
    for objective, warns in (("forward", True), ("multilabel", False)):
        settings = f"model.objective={objective}", "data.max_tokens=3"
        said = virtex("pretrain", "--recipe", "smoke", "--local", *settings).refusal
        assert (
            "checks before training" in said
            and names_all(said, "Warning", "data.max_tokens") == warns
        )
