"""What each past release stored opens whole, and gives the answers that the release gave."""

import json
import math
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import pipeline
from tests.releases.conftest import FIRST, only
from tests.support.disk import names, stored
from tests.support.sources import (
    Sharding,
    assert_ramp,
    noise_classes,
    noise_pairs,
    pairs,
    write_files,
)

EARLIER_SMOKE = (
    *("data.max_tokens=30", "data.keep_text=false", "data.swap_sides=true", "data.flip=0.5"),
    *("data.jitter=0.8", "data.min_crop_area=0.2", "probe.keep_start=false"),
    *("data.eval_crop=1", "data.crop_mode=center", "data.interpolation=bilinear"),
)
"""The pretraining settings in which that recipe has changed since caed34c."""


def assert_close(found, expected, tolerance=1e-4):
    """`found` has all that `expected` has. Numbers may differ as they do between processors."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_close(found[key], value, tolerance)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair, tolerance)
    else:
        assert found == (
            pytest.approx(expected, tolerance, tolerance) if type(expected) is float else expected
        )


def test_datasets_have_their_images_and_captions(release):
    shard = Sharding(release.virtex)
    for name, numbers in (("plain", range(12)), ("filtered", (10, 11)), ("tars", range(12))):
        assert shard.captions(name) == {number: [f"picture {number}"] for number in numbers}
        assert_close(release.repeat(name).json, release.results[name])
    assert_ramp(shard.samples("deep")["0.tif"].image)
    assert release.virtex("inspect", "plain", "--json").json


def test_runs_give_the_same_status_features_and_answers_and_stay_unchanged(release):
    before = stored(release.root / "store/runs")
    status = release.virtex("status", "--json").json
    for kind in ("runs", "studies"):  # the fixture has changed the paths, and so the sizes
        expected = [{k: v for k, v in e.items() if k != "bytes"} for e in release.status[kind]]
        assert_close(status[kind], expected)
    pixels = torch.linspace(-2, 2, 3 * 64 * 64).view(1, 3, 64, 64)
    for name, expected in release.features.items():
        backbone = pipeline.load_backbone(name, "store")
        assert_close(backbone.pooled(pixels)[0, :8].tolist(), expected)
        run = release.root / "store/runs" / name
        size = json.loads((run / "run.json").read_text())["settings"].get("data.image_size", 224)
        by_file = pipeline.load_backbone(run / "backbone.safetensors")
        assert backbone.spec.image_size == by_file.spec.image_size == size
    for name, (command, *_) in release.commands.items():
        if command in ("caption", "predict", "search"):
            assert_close(release.repeat(name).json, release.results[name])
    report = release.virtex("report", "--out", "report", "--json").json
    assert (report["runs"], report["left_out"]) == (len(status["runs"]), {})
    assert release.virtex("export", "whole", "whole.pth", "--format", "torchvision").status == 0
    assert stored(release.root / "store/runs") == before


def test_a_classifier_and_a_detector_predict_and_then_need_no_checkpoint(release):
    classify = "predict", "classes", "classes/val", "--json"
    detect = "predict", "detector", "coco/val2017", "--json"
    found = [release.virtex(*each).json["predictions"] for each in (classify, detect)]
    truths = [(row["label"] == Path(row["image"]).parent.name, row["score"]) for row in found[0]]
    loss = -sum(math.log(score if right else 1 - score) for right, score in truths) / 12
    assert loss == pytest.approx(release.results["classes"]["metrics"]["val_loss"], abs=1e-5)
    assert len(found[1]) == 12
    assert {"classes", "detector"} <= set(
        names(release.virtex("clean", "--yes", "--json").json, "checkpoints")
    )
    assert [release.virtex(*each).json["predictions"] for each in (classify, detect)] == found


def test_everything_can_be_cleaned_and_deleted(release):
    virtex, unfinished = release.virtex, stored(release.root / "store/runs/interrupted")
    assert "on-deep" in names(virtex("clean", "--yes", "--json").json, "checkpoints")
    assert stored(release.root / "store/runs/interrupted") == unfinished
    assert virtex("predict", "classes", "classes/val", "--json").json["images"] == 12
    status = virtex("status", "--json").json
    for kind in ("run", "dataset"):
        for each in sorted(status[f"{kind}s"], key=lambda e: ("needs" in e, e["name"]))[::-1]:
            assert virtex("delete", kind, each["name"], "--yes", "--json").json["removed"]
        assert not stored(virtex.storage / f"{kind}s")


def test_a_run_starts_and_continues_others(release):
    small = "pretrain", "--recipe", "smoke", "--json", "data.image_size=32", "--data", "plain"
    for start in ("init.run", "init.backbone", "init.continue_run"):
        assert release.virtex(*small, "train.steps=1", f"{start}=whole").json["step"] == 1


def test_a_dataset_grows_and_keeps_its_hold_out(release):
    shard, new = Sharding(release.virtex), write_files(release.root / "more", pairs(range(20, 90)))
    for name in ("plain", "tars", "deep"):
        grown = shard(new, "--extend", name, name=f"{name}-2").json
        assert grown["splits"]["train"]["images"] == len(shard.samples(grown["name"])) == 82
        old, now = (shard.subset(each).hold_out()[1] for each in (name, grown["name"]))
        assert list(old.index_rows()) == list(now.index_rows())
    assert_ramp(shard.samples("deep-2")["0.tif"].image)


def test_a_dataset_is_compared_with_its_sources_bytes(release):
    write_files(release.root / "old", noise_pairs(2))
    assert "old" in release.repeat("old").refusal


def test_runs_are_sent_to_mlflow(release, monkeypatch):
    monkeypatch.delenv("VIRTEX_TRACKING")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    synced = release.virtex("sync", "--json").json
    assert {e["name"] for e in synced["runs"]} == {e["name"] for e in release.status["runs"]}


@only("caed34c")
def test_a_repeated_command_returns_what_is_stored(release):
    before = stored(release.root / "store/runs")
    for name, (command, *_) in release.commands.items():
        if command in ("pretrain", "transfer") and name not in ("adapted", "interrupted", "mixed"):
            recipe = ["--recipe=demo"] * ("--recipe" not in release.commands[name])
            earlier = EARLIER_SMOKE * (command == "pretrain")
            assert release.repeat(name, *recipe, *earlier).json == release.results[name]
    for name, parts in (("sweep", "trials"), ("study", "stages")):
        found = release.repeat(name, *EARLIER_SMOKE).json[parts]
        assert [e["name"] for e in found] == [e["name"] for e in release.results[name][parts]]
        assert {each["status"] for each in found if each.get("label") != "report"} == {"cached"}
    recipe = "--recipe", release.run("adapted") / "config.yaml"  # the built-in one has changed
    again = release.virtex("pretrain", *recipe, "--name", "adapted", "--json")
    assert again.json == release.results["adapted"]
    assert stored(release.root / "store/runs") == before


@only("caed34c")
def test_a_score_on_copies_of_training_images_is_not_returned(release):
    run = release.run("mixed")  # its two datasets have the same images
    again = "pretrain", "--recipe", run / "config.yaml", "--name", run.name
    assert f"virtex delete run {run.name}" in release.virtex(*again).refusal


def test_a_stored_config_keeps_its_meaning(release):
    longer = release.virtex("pretrain", "init.continue_run=whole", "train.steps=1", "--json").json
    files = (release.virtex.storage / "runs" / n / "run.json" for n in ("whole", longer["name"]))
    old, new = (json.loads(file.read_text())["settings"] for file in files)
    earlier = {"data.keep_text": False, "data.swap_sides": True, "probe.keep_start": False} | old
    changed = {key for key in earlier if new[key] != earlier[key]}
    assert changed - {"init.continue_run", "optim.earlier_steps"} == {"train.steps"}


@only("caed34c")
def test_a_grown_dataset_has_its_hold_out_in_the_runs_identity(release):
    shard, new = Sharding(release.virtex), write_files(release.root / "more", pairs([20, 21]))
    for base in ("plain", "tars"):
        assert shard(new, "--extend", base, name=f"{base}-2").json
        tiny = "--recipe=smoke", "data.image_size=32", "train.steps=1", "caption.previews=0"
        assert release.virtex("pretrain", *tiny, f"--data={base}-2", f"--name={base}").status == 0
        record = json.loads((release.virtex.storage / "runs" / base / "run.json").read_text())
        assert "hold_out" in record["inputs"]


@only("caed34c")
def test_an_interrupted_run_resumes_and_a_finished_one_trains_for_longer(release):
    rows = release.root / "store/runs/interrupted/metrics.jsonl"
    first = rows.read_text().splitlines()[0]
    assert release.repeat("interrupted", *EARLIER_SMOKE).json["step"] == 30
    assert rows.read_text().splitlines()[0] == first  # with its times, so it did not start again

    refusal = release.repeat("whole", "train.steps=3", *EARLIER_SMOKE).refusal
    (command,) = (line for line in refusal.splitlines() if line.startswith("  virtex "))
    longer = release.virtex(*shlex.split(command)[1:], "--json").json
    assert (longer["name"], longer["step"]) == ("whole-to-3", 1)


@only(FIRST)
def test_a_result_that_ignored_the_images_bytes_is_not_returned(release):
    assert release.repeat("on old").json["name"] != release.results["on old"]["name"]
    noise_classes(release.root / "classes", 1)  # the same names and sizes
    assert "virtex delete run classes" in release.repeat("classes").refusal


@only(FIRST)
def test_a_run_whose_model_is_lost_is_refused(release):
    shutil.rmtree(release.run("classes") / "checkpoints")
    for name in ("classes", "voc07"):
        assert name in release.virtex("predict", name, "old").refusal
