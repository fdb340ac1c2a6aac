"""Studies with tasks on the user's own data, and under `adapt`."""

import csv
import json
from pathlib import Path

import pytest

from pipeline.io.storage import Location
from pipeline.model.backbone import BackboneSpec, ResNet
from pipeline.model.formats.native import save_backbone

pytestmark = pytest.mark.usefixtures("untracked")

SMOKE = "run", "--recipe", "smoke", "--json", "--plan"
SMALL = (
    *("data.generated_scenes=64", "data.image_size=32", "train.steps=2", "train.batch_size=8"),
    *("caption.previews=0", "caption.beam=1", "caption.max_images=2"),
)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    file, spec = tmp_path_factory.mktemp("start") / "start.safetensors", BackboneSpec("resnet18")
    save_backbone(ResNet(spec, False).state_dict(), spec, Location.parse(file))
    return file


def names(result):
    return {stage["label"]: stage["name"] for stage in result["stages"]}


def test_one_dataset_serves_the_classifiers_and_a_task_may_have_its_own(virtex, scenes):
    plan = *SMOKE, "study.tasks=[few-shot, linear, finetune, detect]"
    finished = virtex(*plan, f"datasets.classification={scenes('imagenet', 64)}")
    shared, tasks = names(finished.json), ("few-shot", "linear", "finetune")
    assert set(shared) == {
        *("shard", "pretrain", "captioning", "report", *tasks),
        *(f"{task}, baseline random" for task in tasks),
    }
    assert "datasets.detection" in finished.err
    apart = virtex(
        *plan,
        f"datasets.classification={scenes('imagenet', 64)}",
        f"transfer.linear.datasets.root={scenes('imagenet', 48)}",
    )
    changed = {label for label, name in names(apart.json).items() if name != shared[label]}
    assert changed == {"linear", "linear, baseline random", "report"}
    assert "datasets.classification" not in apart.err


@pytest.mark.parametrize("key", ["datasets.classification", "transfer.detect.datasets.root"])
def test_a_missing_folder_is_refused_with_its_key(virtex, key):
    assert key in virtex(*SMOKE, "study.tasks=[linear, detect]", f"{key}=/nowhere").refusal


def test_a_released_recipe_gains_no_stage_even_with_a_start(virtex, start):
    finished = virtex(*SMOKE, f"init.backbone={start}", "datasets.generated_scenes=0")
    assert list(names(finished.json)) == ["shard", "pretrain", "captioning", "report"]
    assert "few-shot" not in finished.err


def test_an_adapt_study_reports_its_backbone_beside_its_start(
    virtex, scenes, start, tmp_path, text_encoder
):
    data = scenes("imagenet", 64)
    result = virtex(
        *("run", "--recipe", "adapt", "--local", "--json", "--name", "mine", *SMALL, text_encoder),
        *(f"init.backbone={start}", f"study.baselines=[{start}]", "study.tasks=few-shot"),
        *(f"datasets.classification={data}", "few_shot.shots=1", "few_shot.draws=2"),
    ).json
    stages = {stage["label"]: stage for stage in result["stages"]}
    assert [label for label in stages if "few-shot" in label] == [
        *("few-shot", f"few-shot, baseline {start}", f"few-shot, start {start}")
    ]  # the baseline keeps its own size, and the start takes the run's
    ours, theirs = stages["few-shot"], stages[f"few-shot, start {start}"]
    text = Path(result["report"]).with_suffix(".csv").read_text()
    lines = list(csv.DictReader(text.splitlines()))
    before, after, difference = (
        line
        for line in lines
        if line["table"].endswith("its starting weights") and "1 shot" in line["row"]
    )
    assert (before["runs"], after["runs"]) == (theirs["name"], ours["name"])
    assert float(difference["value"]) == ours["metrics"]["top1"] - theirs["metrics"]["top1"]
    assert not {"paper", "secondary source"} & {
        line["source"] for line in lines if line["table"] != "Compute"
    }
    stored = json.loads((virtex.storage / "runs" / ours["name"] / "result.json").read_text())
    for kind in ("Per-class", "Confusion matrix"):
        rows = {line["row"] for line in lines if kind in line["table"]}
        assert rows == set(stored["per_class"])

    chosen = virtex("report", "--out", tmp_path / "out", "--runs", "mine", "--json").json
    assert Path(chosen["csv"]).read_text() == text
