import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from pipeline.report.annotation import AnnotationHours
from pipeline.report.runs import scored_tasks
from pipeline.task_table import TRANSFER_TASKS, TaskEntry
from tests.report.stored_runs import REAL_SIZES

OURS = {"source": "measured"}
PAPER_TASKS = {task: each for task, each in scored_tasks().items() if task in REAL_SIZES}


def test_every_task_and_captioning_has_its_scores_under_each_backbone(store):
    expected = {}
    for backbone, name in ((store.pretrain("ours"), "ours"), ("random", "random")):
        for task, (_, metrics) in PAPER_TASKS.items():
            scores = {metric: len(expected) + i / 4 for i, metric in enumerate(metrics)}
            store.measure(f"{task}-{name}", task, backbone, scores)
            expected[f"{task}-{name}"] = list(scores.values())
    store.report()
    assert len(expected) == 14
    for run, scores in expected.items():
        cells = store.cells("Backbones", column=run.rpartition("-")[2], runs=run)
        assert [float(cell["value"]) for cell in cells] == scores
    assert store.value("Backbones", "CIDEr", "ours") == 6
    assert len({cell["column"] for cell in store.cells("Backbones", **OURS)}) == 2
    assert store.text("html").count(">ours<small>resnet50") == 1


def test_captions_of_different_validation_sets_do_not_share_a_row(store):
    for name, val in (("a", "coco"), ("b", "coco"), ("c", "flickr")):
        model = store.pretrain(name, inputs={"train": name, "val": val})
        store.measure(f"{name}-captions", "captioning", model, {"CIDEr": 90.0})
    store.report()
    a, b, c = (cell["row"] for cell in store.cells("Backbones", "CIDEr", **OURS))
    assert a == b != c


def test_random_backbones_that_start_differently_are_not_averaged(store):
    for zero in (True, False):
        settings = {"model.zero_init_residual": zero}
        store.measure(f"zero-{zero}", "voc07", "random", {"mAP": 9.0}, settings=settings)
    store.report()
    assert store.cell("Backbones", column="no zero init")["runs"] == "zero-False"


def test_published_figures_have_their_own_labelled_columns(store):
    wide = store.pretrain("wide", settings={"model.width": 2048})
    for task, metric in (("imagenet", "top1"), ("coco", "box_AP"), ("voc07", "mAP")):
        store.measure(task, task, wide, {metric: 50.0})
    store.report()
    assert store.value("Backbones", "ImageNet", "H 2048", source="paper") == 53.8
    assert store.value("Backbones", "box AP", source="secondary source") == 40.9
    assert store.value("Backbones", "VOC07", "supervised", source="secondary source") == 87.6
    assert "| Paper: VirTex (resnet50" in store.text("md")
    assert "| Secondary sources: ImageNet-supervised |" in store.text("md")


def test_a_task_that_did_not_run_has_no_row(store):
    store.measure("probe", "voc07", "random", {"mAP": 9.0})
    store.report()
    assert {cell["row"][:5] for cell in store.cells("Backbones")} == {"VOC07"}
    assert "not run" not in store.text("html") and "COCO instance" not in store.text("html")


def test_a_supervised_baseline_is_not_named_after_the_task_that_trains_it(store):
    store.sweep("d", "data-efficiency", trials=1)
    trial = store.trial("d", "labels", {"data.fraction": 0.5}, task="inaturalist")
    store.measure("boxes", "coco", trial, {"box_AP": 30.0})
    store.report()
    assert store.value("Backbones", "box AP", "resnet50, supervised)", **OURS) == 30


def test_unlike_runs_of_one_backbone_get_a_row_each_and_seeds_share_one(store):
    ours = store.pretrain("ours")
    store.measure("a", "voc07", ours, {"mAP": 10.0})
    store.measure("b", "voc07", ours, {"mAP": 20.0}, settings={"train.seed": 1})
    store.measure("small", "voc07", ours, {"mAP": 30.0}, settings={"data.image_size": 64})
    store.measure("elsewhere", "voc07", ours, {"mAP": 40.0}, data="/other")
    store.report()
    cells = {cell["runs"]: cell for cell in store.cells("Backbones", "VOC07", **OURS)}
    assert {runs: float(cell["value"]) for runs, cell in cells.items()} == {
        "a b": 15,
        "small": 30,
        "elsewhere": 40,
    }
    assert "data.image_size=64" in cells["small"]["row"]
    assert "/other" in cells["elsewhere"]["row"]


def test_many_backbones_are_split_over_tables_and_none_is_lost(store):
    for index in range(7):
        store.measure(f"r{index}", "voc07", f"/weights/{index}.pt", {"mAP": index})
    store.report()
    parts = [store.cells(f"Backbones, part {part} of 2", **OURS) for part in (1, 2)]
    assert [float(cell["value"]) for part in parts for cell in part] == list(range(7))


def test_the_papers_protocol_on_whole_datasets_is_not_marked(store):
    ours = store.pretrain("ours", settings={"train.seed": 3, "data.captions_per_image": 5})
    for task, (_, metrics) in PAPER_TASKS.items():
        store.measure(task, task, ours, dict.fromkeys(metrics, 50.0))
    store.report()
    assert {cell["comparable"] for cell in store.cells("Backbones", **OURS)} == {"yes"}
    assert "†" not in store.text("html") + store.text("md")


@pytest.mark.parametrize(
    ("pretraining", "transfer", "reason"),
    [
        ({}, {"generated": True}, "generated data"),
        ({}, {"eval_images": 10}, "10 evaluation images in place of 5,000"),
        ({}, {"train_images": 500}, "500 training images"),
        ({}, {"recipe": "smoke"}, "the smoke recipe"),
        ({}, {"settings": {"train.steps": 90_000}}, "a shortened schedule"),
        ({}, {"settings": {"optim.lr": 0.5}}, "another setting of optim.lr"),
        ({"generated": True}, {}, "its backbone's run (generated data)"),
        ({"train_images": 11_828}, {}, "11,828 training images"),
        ({"settings": {"data.captions_per_image": 1}}, {}, "fewer than 5 captions"),
        ({"result": {"step": 1000, "stopped_early": True}}, {}, "a shortened schedule"),
        ({"settings": {"model.width": 64}}, {}, "a model that the paper does not report"),
    ],
)
def test_a_departure_from_the_paper_marks_the_score(store, pretraining, transfer, reason):
    ours = store.pretrain("ours", **pretraining)
    store.measure("detector", "coco", ours, {"box_AP": 31.0}, **transfer)
    store.report(only=["detector"])
    cell = store.cell("Backbones", "box AP", **OURS)
    assert cell["comparable"] == "no"
    assert reason in cell["caveats"]
    assert "31.0 †" in store.text("md")
    assert re.search(r"31\.0<abbr[^>]*>†", store.text("html"))


def test_a_backbone_whose_name_went_to_another_run_does_not_borrow_its_standing(store):
    store.measure("probe", "voc07", store.pretrain("ours", recipe="smoke"), {"mAP": 9.0})
    store.pretrain("ours")
    store.report()
    assert "no longer on record" in store.cell("Backbones", **OURS)["caveats"]


def test_an_ablation_has_mean_and_spread_over_seeds_beside_the_papers_figure(store):
    store.sweep("w", "width", trials=7)
    for width, scores in {1024: [80, 84], 512: [70, 72, 77]}.items():
        for seed, score in enumerate(scores):
            store.trial("w", f"w{width}-{seed}", {"model.width": width, "train.seed": seed}, score)
    store.trial("w", "failed", {"model.width": 1024, "train.seed": 2}, metrics=None)
    store.measure("baseline", "voc07", "random", {"mAP": 8.0})
    store.report()
    narrow, wide = store.cells("Sweep w", column="VOC07", **OURS)
    assert (narrow["row"], float(narrow["value"])) == ("model.width=512", 73)
    assert float(narrow["spread"]) == pytest.approx(13**0.5)
    assert (wide["values_by_run"], wide["detail"]) == ("80 84", "2 of 3 runs")
    assert store.cell("Sweep w", "=1024", "Seeds")["detail"] == "1 unfinished"
    assert store.value("Sweep w", "=512", "VOC07", source="paper") == 88.4
    assert store.value("Sweep w", "=512", "ImageNet", source="paper") == 51.8
    assert not store.cells("Sweep w", "=768"), "the paper has that width, but nothing ran"
    assert "| 73.0 ± 3.6 |" in store.text("md")
    assert "5 of 7 trials finished" in store.text("md")
    assert [cell["runs"] for cell in store.cells("Backbones", **OURS)] == ["baseline"]


def test_a_trial_is_marked_when_the_figure_beside_it_is_of_another_model(store):
    store.sweep("o", "objective", trials=1)
    store.trial("o", "narrow", {"model.objective": "bicaptioning"}, 88.0)
    store.report()
    assert store.value("Sweep o", "bicaptioning", "VOC07", source="paper") == 88.7
    assert "H 2048" in store.cell("Sweep o", column="VOC07", **OURS)["caveats"]


def test_annotation_hours_follow_images_captions_and_the_estimates(store):
    store.sweep("d", "data-efficiency", trials=7)
    for fraction in (0.5, 1.0):
        for captions in (1, 3, None):
            overrides = {"data.fraction": fraction, "data.captions_per_image": captions}
            images = 118_287 * fraction
            store.trial("d", f"t{fraction}-{captions}", overrides, 80, train_images=images)
    store.trial("d", "labels", {"data.fraction": 0.2}, 60, "inaturalist", train_images=236_574)
    store.report(hours=AnnotationHours(one_caption=100, five_captions=900, labels=2000))

    def hours(line):
        cells = store.cells("Sweep d: images and hours", line, source="estimate")
        return [float(cell["value"]) for cell in cells]

    assert hours("1 caption") == [50, 100]
    assert hours("3 captions") == [250, 500]
    assert hours("all captions") == [450, 900]
    assert hours("supervised") == [4000]
    assert store.value("Sweep d: images and hours", "supervised", "VOC07") == 60
    for axis in ("training images", r"annotation hours \(estimate\)"):
        (chart,) = re.findall(
            rf'aria-label="VOC07[^"]* against {axis}".*?</svg>', store.text("html")
        )
        lines = ElementTree.fromstring(f"<svg {chart}").findall(".//g[@class='line']")
        assert [len(line.findall(".//use")) for line in lines] == [2, 2, 2, 1]  # markers


def test_compute_is_time_by_workers_and_counts_an_unfinished_run_but_no_sweep(store):
    store.pretrain("big", device="gpu", workers=8, result={"seconds": 7200})
    store.pretrain("cut", None, device="gpu", workers=2, rows=[{"step": 5, "train_seconds": 1800}])
    store.measure("probe", "voc07", "random", {"mAP": 1}, workers=3, result={"seconds": 3600})
    store.sweep("s", "width", trials=0)
    store.report()
    assert store.value("Compute", "Total", "GPU hours") == 17
    assert store.value("Compute", "Total", "CPU worker hours") == 3
    assert store.cell("Compute", "Total", "Wall time")["value"] == "3.5 h"


def test_unfinished_unscored_and_damaged_runs_are_listed_and_the_rest_reported(store):
    store.measure("good", "voc07", "random", {"mAP": 12.0})
    store.measure("failed", "coco", "random", None)
    store.measure("unscored", "imagenet", "random", {"top1": float("nan")})
    store.pretrain("torn").metrics.write_bytes(b'{"step": 1, "lo')
    damage = {
        "cut": ("run.json", b"{"),
        "hollow": ("run.json", b'{"format_version": 1}'),
        "newer": ("run.json", b'{"format_version": 99}'),
        "odd": ("result.json", b'{"format_version": 1, "metrics": 3}'),
    }
    for name, (file, content) in damage.items():
        (store.pretrain(name).location / file).write_bytes(content)
    result = store.report()
    assert (set(result["left_out"]), result["unfinished"]) == (set(damage), ["failed"])
    assert {cell["row"] for cell in store.cells("Runs", value="left out")} == set(damage)
    assert store.value("Backbones", "VOC07", **OURS) == 12
    assert store.cell("Backbones", "mask AP", **OURS)["value"] == "unfinished"
    assert store.cell("Backbones", "top-1", **OURS)["value"] == "no score"
    assert "metrics.jsonl of torn is damaged" in store.text("html")


def test_only_the_named_runs_are_reported(store):
    store.measure("wanted", "voc07", "random", {"mAP": 12.0})
    store.measure("earlier", "voc07", "random", {"mAP": 13.0}, data="/other")
    result = store.report(only={"wanted", "skipped"})
    assert "earlier" not in store.text("html")
    assert (result["runs"], list(result["left_out"])) == (1, ["skipped"])


def test_a_task_added_to_the_table_is_reported_and_marked(store, monkeypatch):
    entry = TaskEntry("mine:Birds", "Bird species", ("F1", "recall"), (), trial_column="Birds F1")
    monkeypatch.setitem(TRANSFER_TASKS, "birds", entry)
    store.sweep("w", "width", trials=1)
    trial = store.trial("w", "narrow", {"model.width": 512})
    for backbone, parent in ((store.pretrain("ours"), None), (trial, "narrow")):
        run = store.measure(
            f"{backbone.name}-birds",
            "imagenet",
            backbone,
            {"F1": 61.0, "recall": 70.0},
            parent_run=parent,
            rows=[{"step": 1, "loss": 3.0}],
        )
        run.write_record(replace(run.record(), task="birds"))
    store.report()
    f1, recall = store.cells("Backbones", "Bird species", **OURS)
    assert (float(f1["value"]), float(recall["value"])) == (61, 70)
    assert f1["caveats"] == "a task that the paper does not report"
    assert store.value("Sweep w", "=512", "Birds F1") == 61
    assert store.cell("Runs", "ours-birds", "Comparable")["value"] == "no"
    assert "### Bird species" in store.text("md") and "Sweep w: Bird species" in store.text("md")


def test_a_neutral_key_of_the_task_table_does_not_mark_a_score(store):
    for task, metric in (("voc07", "mAP"), ("inaturalist", "top1")):
        store.measure(task, task, "random", {metric: 9.0}, settings={"train.device_batch_size": 3})
    store.report()
    assert [cell["comparable"] for cell in store.cells("Backbones", **OURS)] == ["yes", "no"]


def test_a_users_objective_with_options_is_reported_and_marked(store):
    own = {"model.objective": "mine.losses:Triplet", "model.backbone": "timm:vit_tiny"}
    store.sweep("o", "objective", trials=3)
    for index, margin in enumerate([0.5, "auto", [1, 2]]):
        store.trial("o", f"t{index}", own | {"model.options.margin": margin}, 70 + index)
    store.report()
    cell = store.cell("Sweep o", "model.options.margin=[1, 2]", "VOC07", **OURS)
    assert float(cell["value"]) == 72
    assert "model.options.margin" in cell["caveats"]
    assert "a model that the paper does not report" in cell["caveats"]


@pytest.mark.parametrize(
    ("kind", "label", "identity", "column"),
    [
        ("timm", "timm:vit_tiny", "timm:vit_tiny", "timm:vit_tiny"),
        ("folder", "/models/vit", "0123456789abcdef", "/models/vit (timm:vit_tiny, 01234567)"),
    ],
)
def test_a_backbone_from_timm_has_a_column(store, kind, label, identity, column):
    about = {"backbone_kind": kind, "backbone_label": label, "data": "/voc"}
    settings, inputs = {"model.backbone": "timm:vit_tiny"}, {"backbone": identity, "data": "voc"}
    store.add("probe", "voc07", {"mAP": 80.0}, settings=settings, inputs=inputs, **about)
    store.report()
    cell = store.cell("Backbones", "VOC07", **OURS)
    assert cell["column"] == column
    assert cell["caveats"] == "an architecture that the paper does not report"


def test_the_caption_probe_is_shown_before_and_after_a_warm_start(store):
    metrics = {"caption_probe": 76.0, "start_caption_probe": 71.9, "caption_probe_error": 0.4}
    rows = [{"step": 0, "caption_probe": 71.9}, {"step": 9, "caption_probe": 76.0}]
    run = store.trial("s", "t", {"optim.lr": 1}, metrics=metrics, rows=rows, backbone_kind="timm")
    run.write_record(replace(run.record(), recipe="adapt"))
    store.report()
    assert store.value("Sweep s", column="Starting caption probe") == 71.9
    after = store.cell("Sweep s", column="Caption probe")
    assert float(after["value"]) == 76
    assert after["caveats"] == "the adapt recipe; a start from existing weights"
    results = store.cell("Runs", "t (", "Results")["value"]
    assert results == "starting caption probe 71.9, caption probe 76"
    assert "caption probe against step" in store.text("md")
