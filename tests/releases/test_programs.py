"""The Python that the manuals of past releases show still works."""

import re
import shutil
import sys

import torch

import pipeline
from tests.releases.conftest import only
from tests.support.command import REPOSITORY, Started


def examples(release):
    return re.findall(r"```python\n(.*?)```", (release.root / "architecture.md").read_text(), re.S)


def test_load_backbone_and_caption_images(release):
    from pipeline.captioning import caption_images

    backbone, images = pipeline.load_backbone("whole", storage="store"), torch.rand(1, 3, 224, 224)
    assert backbone(images).shape == (1, backbone.channels, 7, 7)
    assert torch.equal(backbone.pooled(images), backbone(images).mean((2, 3)))
    assert backbone.spec.mean == (0.485, 0.456, 0.406) and backbone.value_range is None

    options = {"beam": 2, "length_penalty": 0.5, "batch_size": 4, "attention": "maps"}
    (row,) = caption_images("whole", ["old/000.bmp"], storage="store", **options)["captions"]
    assert row["image"] == "old/000.bmp" and row["caption"] and row["log_prob"] < 0
    assert (release.root / "maps/index.html").is_file()


def test_the_example_objective(release, monkeypatch):
    name = f"length_{release.commit}"
    (release.root / f"{name}.py").write_text(examples(release)[0])
    monkeypatch.syspath_prepend(release.root)
    arguments = "--recipe", "smoke", "--name", "r", "--json", "train.steps=2"
    result = release.virtex("pretrain", *arguments, f"model.objective={name}:CaptionLength").json
    assert result["metrics"]["val_loss"] > 0
    assert "loss_length" in (release.root / "store/runs/r/metrics.jsonl").read_text()


@only("caed34c")
def test_the_example_task(release, scenes):
    package = shutil.copytree(REPOSITORY / "pipeline", release.root / "pipeline")
    _, entry, module = examples(release)
    with (package / "task_table.py").open("a") as table:
        table.write(entry)
    (package / "tasks/centroid.py").write_text(module)
    command = [sys.executable, "-P", "-m", "pipeline.cli", "transfer", "centroid", "--json"]
    command += ["--backbone", "adapted", "--data", scenes("imagenet", 64), "data.image_size=32"]
    env = {"PYTHONPATH": str(release.root), "VIRTEX_STORAGE": str(release.virtex.storage)}
    assert Started(command, env).finish().json["metrics"]["top1"] > 0
