"""The recipe that a command gets without `--recipe`."""

import pytest

from tests.support.runs import folder
from tests.support.sources import noise, pairs, write_files

pytestmark = pytest.mark.usefixtures("untracked")

QUICK = "--local", "--json", "data.image_size=32"
RESNET = "model.backbone=resnet18"


@pytest.fixture
def photos(shard, tmp_path):
    source = write_files(tmp_path / "photos", pairs(range(12)))
    assert shard(source).json
    return source


def recipe_of_study(virtex, *settings):
    planned = virtex("run", "--plan", "study.tasks=[]", *QUICK, *settings).json
    return planned["name"].removeprefix("study-")


def test_pretraining_gets_its_recipe_from_its_data_and_its_start(
    virtex, photos, scenes, pretrained
):
    base, no_encoder = folder(pretrained, "base").location, "adapt.text_encoder=null"
    few = "data.generated_scenes=8"
    for settings, recipe in (
        ((few,), "demo"),
        ((f"datasets.captions={scenes('coco', 8)}",), "demo"),
        ((f"init.run={base}", few), "demo"),
        (("data.dataset=d", RESNET), "fast"),
        ((f"datasets.captions={photos}", RESNET), "fast"),
        (("data.dataset=d", f"init.backbone={base}", no_encoder), "adapt"),
        (("data.dataset=d", f"init.run={base}", no_encoder), "adapt"),
        ((f"init.continue_run={base}",), "smoke"),
    ):
        assert recipe_of_study(virtex, *settings) == recipe, settings


def test_every_command_follows_the_rule(virtex, photos, tmp_path):
    shown = virtex("inspect", "d", "--out", tmp_path, "--json", RESNET).json
    assert (shown["recipe"], shown["settings"]["image_size"]) == ("fast", 224)
    short = "train.steps=1", "train.batch_size=4", "model.width=64", "caption.previews=0", RESNET
    assert "-fast-" in virtex("pretrain", "--data", "d", *QUICK, *short).json["name"]
    (sweep := tmp_path / "s.yaml").write_text("fixed: {data.dataset: d}\nseeds: [1]")
    assert "-fast-" in virtex("sweep", sweep, *QUICK, *short).json["name"]
    sweep.write_text("fixed: {data.dataset: d}\ngrid: {init.backbone: [null, imagenet]}")
    assert "--recipe" in virtex("sweep", sweep, *QUICK).refusal


@pytest.mark.parametrize(
    "command",
    [
        ("pretrain", "init.backbone=imagenet"),
        ("pretrain", "--plan", "init.backbone=imagenet"),
        ("sweep", "width", "init.backbone=imagenet"),
        ("run", "init.backbone=imagenet"),
        ("run", "datasets.voc=VOCdevkit"),
    ],
)
def test_real_weights_or_tasks_do_not_get_generated_scenes(virtex, command):
    assert "data.dataset" in virtex(*command, "--local").refusal
    assert not (virtex.storage / "generated").exists()


def test_a_task_gets_its_recipe_from_its_kind_and_its_data(virtex, scenes, tmp_path):
    images = {
        f"{split}/{label}/{n}.bmp": noise([label, n])
        for split, numbers in (("train", (0, 1)), ("val", (2,)))
        for label in (0, 1)
        for n in numbers
    }
    real = write_files(tmp_path / "data", images)

    def record(task, backbone, data, *settings):
        given = "--backbone", backbone, "--data", data, RESNET, *QUICK, *settings
        return folder(virtex, virtex("transfer", task, *given).json["name"]).record()

    assert record("few-shot", "random", scenes("imagenet", 24), "--name=r").recipe == "demo"
    assert record("few-shot", "r", real).recipe == "adapt"
    paper = record("imagenet", "r", real, "train.steps=1", "train.batch_size=4")
    assert (paper.recipe, paper.settings["optim.lr"]) == ("paper", 0.3)
