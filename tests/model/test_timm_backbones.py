"""timm's models as backbones, held to what timm itself computes."""

import json
import shutil

import huggingface_hub
import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf

import pipeline
from pipeline.model.backbone import BackboneSpec
from pipeline.model.backbone_settings import build_backbone
from pipeline.model.objectives import OBJECTIVES
from pipeline.train.device import choose_precision
from tests.support.runs import folder
from tests.support.timm_models import MODELS, timm_folder

pytestmark = pytest.mark.usefixtures("untracked")

QUICK = "--recipe", "smoke", "--local", "--json", "train.steps=2"
RANDOM_VIT = (
    *("model.backbone=timm:vit_tiny_patch16_224", "data.image_size=32"),
    *("model.backbone_args.depth=1", "model.backbone_args.embed_dim=48"),
)


@pytest.mark.parametrize("name", MODELS)
def test_a_folder_gives_timms_features_names_and_preprocessing(tmp_path, name):
    theirs = timm_folder(tmp_path, name)
    ours = pipeline.load_backbone(tmp_path)
    choose_precision("fp32", torch.device("cpu")).place(ours)
    declared = timm.data.resolve_model_data_config(theirs)
    size = declared["input_size"][1]
    assert (ours.spec.image_size, ours.spec.crop) == (size, declared["crop_pct"])

    pixels = torch.randint(256, (1, size, size, 3), dtype=torch.uint8)
    transform = timm.data.create_transform(**declared | {"crop_pct": 1.0})
    with torch.no_grad():
        features = theirs.forward_features(transform(Image.fromarray(pixels[0].numpy()))[None])
        expected = theirs.forward_head(features, pre_logits=True)
        found = ours.pooled(ours.normalise({"pixels": pixels}))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
    assert expected.std() > 1e-3 and found.shape[1] == ours.pooled_channels
    theirs.reset_classifier(0)
    assert set(ours.state_dict()) == set(theirs.state_dict())


@pytest.mark.parametrize(("mode", "share"), [("squash", 0.9), ("border", 1.15)])
def test_timms_resize_and_crop_reach_runs_embeddings_and_exports(
    virtex, tmp_path, scenes, monkeypatch, mode, share
):
    timm_folder(start := tmp_path / "start", "vit")
    config = json.loads((start / "config.json").read_text())
    config["pretrained_cfg"] |= {"crop_mode": mode, "crop_pct": share, "interpolation": "bicubic"}
    (start / "config.json").write_text(json.dumps(config))
    noise = np.random.default_rng(0).integers(256, size=(90, 131, 3), dtype=np.uint8)
    (image := Image.fromarray(noise)).save(tmp_path / "photo.jpg", "PNG")

    def pooled(folder):
        model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return pytest.approx(model(transform(image)[None])[0].tolist(), abs=1e-4)

    def embedded(backbone, name):
        assert (
            virtex("embed", backbone, tmp_path / "photo.jpg", "--out", tmp_path / name).status == 0
        )
        return pq.read_table(tmp_path / name)["embedding"][0].as_py()

    assert embedded(start, "start.parquet") == pooled(start)
    assert virtex("pretrain", *QUICK, "--name", "r", f"init.backbone={start}").json
    spec = pipeline.load_backbone("r", virtex.storage).spec
    assert (spec.crop, spec.crop_mode, spec.interpolation) == (share, mode, "bicubic")
    assert virtex("export", "r", tmp_path / "out", "--format", "timm").status == 0
    assert (features := embedded("r", "r.parquet")) == pooled(tmp_path / "out")

    shutil.copy(tmp_path / "photo.jpg", tmp_path / "out")
    monkeypatch.chdir(tmp_path / "out")
    example = (tmp_path / "out/README.md").read_text().split("```python")[1].split("```")[0]
    exec(example, card := {})
    assert card["features"][0].tolist() == pytest.approx(features, abs=1e-4)


@pytest.mark.parametrize(
    ("task", "layout", "backbone", "expected"),
    [
        ("few-shot", "imagenet", "base", (64, 1.0, "bilinear")),
        ("voc07", "voc", "base", (224, 0.875, "bilinear")),
        ("few-shot", "imagenet", "FOLDER", (160, 0.95, "bicubic")),
        ("voc07", "voc", "FOLDER", (160, 0.875, "bilinear")),
    ],
)
def test_own_tasks_follow_the_weights_and_the_papers_follow_the_paper(
    virtex, pretrained, tmp_path, scenes, task, layout, backbone, expected
):
    save_for_hf(timm.create_model("test_vit"), tmp_path / "vit", safe_serialization=True)
    source = tmp_path / "vit" if backbone == "FOLDER" else pretrained.storage / "runs" / backbone
    data = "--backbone", source, "--data", scenes(layout, 8 if task == "voc07" else 24)
    result = virtex("transfer", task, *data, "--recipe", "fast", "--local", "--json").json
    spec = pipeline.load_backbone(result["backbone"]).spec
    assert (spec.image_size, spec.crop, spec.interpolation) == expected


@pytest.mark.parametrize("name", MODELS)
def test_the_grid_keeps_the_images_layout_at_another_size(name):
    architecture, arguments, size, cells = MODELS[name]
    backbone = build_backbone(BackboneSpec(f"timm:{architecture}", arguments)).eval()
    with torch.no_grad():
        grid = backbone(torch.zeros(2, 3, size, 2 * size))
    assert grid.shape == (2, backbone.channels, cells, 2 * cells)


def test_a_patch_lands_in_its_own_cell_after_the_class_and_register_tokens():
    architecture, arguments, size, _ = MODELS["registers"]
    backbone = build_backbone(BackboneSpec(f"timm:{architecture}", arguments)).eval()
    images = torch.zeros(2, 3, size, size)
    images[1, :, :14, 28:] = 3  # the top right patch
    with torch.no_grad():
        change = backbone(images).diff(dim=0)[0].norm(dim=0)
    assert np.unravel_index(int(change.argmax()), change.shape) == (0, 2)


@pytest.mark.parametrize("name", ["dinov2", "swin", "mobilenet"])
def test_a_run_from_a_folder_trains_captions_and_transfers_without_it(
    virtex, tmp_path, scenes, name
):
    theirs, (_, _, size, _) = timm_folder(tmp_path / "start", name), MODELS[name]
    start = f"init.backbone={tmp_path / 'start'}", f"data.image_size={size}", "model.contrast=1"
    result = virtex("pretrain", *QUICK, "--name", "r", *start, "probe.keep_start=false").json
    shutil.rmtree(tmp_path / "start")
    theirs.reset_classifier(0)
    before, after = dict(theirs.state_dict()), safetensors.torch.load_file(result["backbone"])
    assert any(not before[key].equal(after[key]) for key in before)
    theirs.load_state_dict(after)

    photo = next((scenes("imagenet", 24) / "val").rglob("*.JPEG"))
    captioned = virtex("caption", "r", photo, "--attention", tmp_path / "maps", "--json").json
    assert captioned["captions"][0]["caption"] and (tmp_path / "maps/index.html").is_file()
    for source in ("r", folder(virtex, "r").model.path):
        assert pipeline.load_backbone(source, virtex.storage).spec.image_size == size

    task = "inaturalist" if name == "mobilenet" else "imagenet"
    data = "--backbone", "r", "--data", scenes("imagenet", 24), "train.steps=1"
    arguments = "--recipe", "fast", "--name", "t", "--local", "--json", "train.batch_size=4"
    assert virtex("transfer", task, *data, *arguments).json["metrics"]["val_loss"] > 0
    assert folder(virtex, "t").record().settings["data.image_size"] == size


def test_every_objective_trains_a_vit_from_random_weights_in_a_sweep(virtex, tmp_path):
    (sweep := tmp_path / "all.yaml").write_text(f"grid: {{model.objective: {list(OBJECTIVES)}}}")
    settings = *RANDOM_VIT, "study.tasks=[]", "caption.previews=0"
    trials = virtex("sweep", sweep, *QUICK, *settings).json["trials"]
    assert [trial["metrics"]["val_loss"] > 0 for trial in trials] == [True] * len(OBJECTIVES)


def test_a_study_scores_a_timm_baseline_and_leaves_out_detection(virtex, tmp_path):
    timm_folder(tmp_path / "baseline", "convnext")
    settings = "study.tasks=[voc07,voc-det]", f"study.baselines=[{tmp_path / 'baseline'}]"
    finished = virtex("run", *QUICK, *RANDOM_VIT, *settings)
    scored = [stage["label"] for stage in finished.json["stages"] if "mAP" in stage["metrics"]]
    assert scored == ["voc07", f"voc07, baseline {tmp_path / 'baseline'}"]
    assert "voc-det" in finished.err


def test_the_hub_is_asked_once_and_a_finished_run_needs_it_no_more(virtex, tmp_path, monkeypatch):
    save_for_hf(timm.create_model("test_vit"), tmp_path / "hub", safe_serialization=True)
    asked = []

    def download(repository, name):
        asked.append(repository)
        return str(tmp_path / "hub" / name)

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    command = "pretrain", *QUICK, "init.backbone=timm:test_vit"
    result = virtex(*command).json
    shutil.rmtree(tmp_path / "hub")
    assert virtex(*command).json == result and pipeline.load_backbone(
        result["name"], virtex.storage
    )
    assert virtex("pretrain", *QUICK, f"init.run={result['name']}").json["step"] == 2
    assert asked == ["timm/test_vit.r160_in1k"]


def test_timms_plain_resnet_exports_as_torchvisions(virtex, tmp_path):
    save_for_hf(theirs := timm.create_model("resnet18").eval(), tmp_path, safe_serialization=True)
    assert virtex("export", tmp_path, tmp_path / "out.pth", "--format", "torchvision").status == 0
    ours, images = pipeline.load_backbone(tmp_path / "out.pth"), torch.randn(1, 3, 64, 64)
    assert ours.architecture == "resnet18"
    torch.testing.assert_close(ours(images), theirs.forward_features(images))
    timm_folder(tmp_path / "vit", "vit")
    refused = virtex("export", tmp_path / "vit", tmp_path / "v.pth", "--format", "torchvision")
    assert "vit_tiny_patch16_224" in refused.refusal


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.backbone=timm:vit_tiny_patch16_22"], '"vit_tiny_patch16_224"'),
        (["init.backbone=timm:resnet18.a1_in1"], '"resnet18.a1_in1k"'),
        (["init.backbone=timm/resnet18.a1_in1k"], "timm:resnet18.a1_in1k"),
        (["model.backbone=convnext_atto"], "timm:NAME"),
        ([*RANDOM_VIT, "data.image_size=70"], "48, 64, 80, 96, 224"),
        ([*RANDOM_VIT, "data.image_size=80", "data.early_scale=0.5"], "data.early_scale=0.5"),
        ([*RANDOM_VIT, "model.backbone_args.colour=1"], "colour"),
        (
            [*RANDOM_VIT, "model.backbone_args.checkpoint_path=x"],
            "model.backbone_args.checkpoint_path",
        ),
    ],
)
def test_mistakes_are_refused(virtex, settings, message):
    assert message in virtex("pretrain", *QUICK, *settings).refusal


def test_a_folder_that_does_not_fit_its_config_is_refused(virtex, tmp_path):
    timm_folder(tmp_path / "vit", "vit")
    config = json.loads((file := tmp_path / "vit/config.json").read_text())
    command = "pretrain", *QUICK, f"init.backbone={tmp_path / 'vit'}"
    config["model_args"]["depth"] = 3
    file.write_text(json.dumps(config))
    assert "blocks.2." in virtex(*command).refusal
    file.write_text('{"model_type": "dinov2"}')
    assert str(file) in virtex(*command).refusal
