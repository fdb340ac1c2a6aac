"""The user's own datasets, and an adapted backbone beside its start."""

import csv
import re

import numpy as np
import pytest

from pipeline.report.datasets import MAX_CLASSES
from pipeline.tasks.labelled import class_scores

pytestmark = pytest.mark.usefixtures("untracked")

BIRDS = "Dataset birds"
BY_CLASS = f"{BIRDS} by class, Linear classification"


def by_class(classes, matrix):
    """The fields that a classifier with this confusion matrix adds to its result."""
    pairs = [
        (true, predicted)
        for true, row in enumerate(matrix)
        for predicted, count in enumerate(row)
        for _ in range(count)
    ]
    labels, predicted = np.array(pairs).T
    return class_scores(classes, labels, predicted[None])


def tables(store):
    return {line["table"] for line in csv.DictReader(store.text("csv").splitlines())}


def test_own_tasks_are_under_the_datasets_name_and_never_beside_the_paper(store):
    ours = store.pretrain("ours")
    store.measure("paper", "imagenet", ours, {"top1": 50.0})
    store.own("weak", "linear", "random", {"top1": 20.0})
    store.own("strong", "linear", ours, {"top1": 90.0})
    boxes = {"per_class": {"red": 20.0, "white": 40.0}}
    store.own("boxes", "detect", ours, {"box_AP": 30.0, "box_AP50": 60.0}, "cells", result=boxes)
    store.report()
    birds = store.cells(BIRDS)
    assert [(cell["runs"], cell["value"]) for cell in birds] == [
        ("strong", "90.0"),
        ("weak", "20.0"),
    ]
    assert {(cell["source"], cell["comparable"]) for cell in birds} == {("measured", "no")}
    assert [cell["column"] for cell in store.cells("Dataset cells")] == ["box AP", "box AP50"]
    assert store.value("Dataset cells by class, Detection: Per-class box AP", "white") == 40
    assert {cell["runs"] for cell in store.cells("Backbones")} == {"paper", ""}
    assert "mask AP" not in store.text("html") and "†" not in store.text("html") + store.text("md")


def test_datasets_are_told_apart_by_content_and_not_by_name(store):
    store.own("a", "linear", "random", {"top1": 10.0}, content="11111111")
    store.own("b", "linear", "random", {"top1": 30.0}, content="22222222")
    store.own("copy", "finetune", "random", {"top1": 50.0}, "renamed", content="22222222")
    store.report()
    assert [cell["runs"] for cell in store.cells(f"{BIRDS} (11111111)")] == ["a"]
    assert [cell["runs"] for cell in store.cells(f"{BIRDS} (22222222)")] == ["b", "copy"]
    assert "birds (11111111)" in store.cell("Runs", "a (", "Results")["detail"]


@pytest.mark.parametrize(
    ("task", "setting", "said"),
    [
        ("few-shot", {"few_shot.shots": 1}, "1 shot per class"),
        ("finetune", {"model.freeze": 0.5}, "model.freeze=0.5"),
        ("linear", {"data.image_size": 64}, "data.image_size=64"),
        ("linear", {"data.eval_crop": 0.5}, "data.eval_crop=0.5"),
    ],
)
def test_only_seeds_are_averaged(store, task, setting, said):
    store.own("a", task, "random", {"top1": 10.0})
    store.own("b", task, "random", {"top1": 20.0}, settings={"train.seed": 1})
    store.own("other", task, "random", {"top1": 60.0}, settings=setting)
    store.report()
    assert store.value(BIRDS, runs="a b") == 15
    assert store.value(BIRDS, said, runs="other") == 60


def test_the_spread_over_draws_is_not_given_as_the_spread_over_runs(store):
    store.own("few", "few-shot", "random", {"top1": 70.0, "top1_std": 2.5}, shots=5, draws=10)
    store.report()
    cell = store.cell(BIRDS, "5 shots per class")
    assert (cell["spread"], cell["detail"]) == ("", "± 2.5 over 10 draws")
    assert "\n20 validation images from" in store.text("md"), "a draw is not the training set"


def test_scores_by_class_and_the_best_backbones_confusions_are_shown(store):
    classes = ["crow", "owl", "wren"]
    for name, backbone, matrix in (
        ("a", "good.pt", [[4, 0, 0], [1, 3, 0], [0, 0, 8]]),
        ("b", "good.pt", [[4, 0, 0], [3, 1, 0], [0, 2, 6]]),
        ("c", "bad.pt", [[1, 3, 0], [0, 4, 0], [0, 8, 0]]),
    ):
        top1 = sum(matrix[i][i] for i in range(3)) / 0.16
        more = {"result": by_class(classes, matrix), "settings": {"train.seed": ord(name)}}
        store.own(name, "linear", backbone, {"top1": top1}, **more)
    store.report()
    good = store.cells(f"{BY_CLASS}: Per-class top-1", column="good.pt")
    assert [(c["row"], float(c["value"])) for c in good] == [
        ("owl", 50),
        ("wren", 87.5),
        ("crow", 100),
    ]
    assert store.value(f"{BY_CLASS}: Per-class top-1", "crow", "bad.pt") == 25
    assert store.value(f"{BY_CLASS}: Per-class top-1", "wren", "Images") == 8
    matrix = store.cells(f"{BY_CLASS}: Confusion matrix of good.pt")
    assert {(cell["row"], cell["column"]): float(cell["value"]) for cell in matrix} == {
        ("crow", "crow"): 100,
        ("owl", "crow"): 50,
        ("owl", "owl"): 50,
        ("wren", "owl"): 12.5,
        ("wren", "wren"): 87.5,
    }
    assert "| owl | 50 | 50 |  |" in store.text("md")
    assert 'title="owl, predicted as crow: 50%"' in store.text("html")


def test_many_classes_give_the_weakest_ones_and_the_most_frequent_confusions(store):
    size = 200
    matrix = [[0] * size for _ in range(size)]
    for index in range(size):
        matrix[index][index], matrix[index][index - 1] = size - index, index
    matrix[199][0] = 50  # outside the part of the matrix that the result keeps
    result = by_class([f"c{index}" for index in range(size)], matrix)
    store.own("many", "linear", "random", {"top1": 50.0}, result=result)
    store.report()
    weakest = [f"c{size - 1 - rank}" for rank in range(MAX_CLASSES)]
    assert [
        cell["row"] for cell in store.cells(f"{BY_CLASS}: Per-class top-1", column="random")
    ] == weakest
    confusions = store.cells(f"{BY_CLASS}: Most frequent confusions of random")
    assert (confusions[0]["row"], float(confusions[0]["value"])) == ("c199 / c198", 79.6)
    assert len(confusions) == MAX_CLASSES and len(store.text("html")) < 40_000


@pytest.mark.parametrize(
    "damage",
    [
        {"per_class": [1]},
        {"per_class": {"a": {"top1": None}, "b": "3"}, "confusion": {"classes": ["a"]}},
        {"per_class": {"a": {"top1": 1}}, "confusion": {"classes": ["a"], "matrix": [[1, 2], [3]]}},
    ],
)
def test_odd_scores_by_class_and_unfinished_runs_leave_the_rest_of_the_report(store, damage):
    store.own("odd", "linear", "random", {"top1": 5.0}, result=damage)
    store.own("cut", "linear", "other.pt", None)
    store.report()
    assert [cell["value"] for cell in store.cells(BIRDS)] == ["5.0", "unfinished"]
    assert "onfusion" not in store.text("md")


def test_names_of_datasets_and_classes_stay_text(store):
    names = ['"><script>alert(1)</script>', "=1+1", "a | *b* [c](d)\n# e", "@猫"]
    result = by_class(names, [[1] * 4] * 4)
    rows = [{"step": 1, "loss": 2.0}]
    store.own("odd", "linear", "random", {"top1": 25.0}, "".join(names), result=result, rows=rows)
    store.report()
    assert "<script" not in store.text("html") and store.text("html").count("&lt;script") > 8
    active = re.sub(r"\\.", "", store.text("md"))
    assert not re.search(r"<|\*b\*|\[c\]|\n# e|@", active) and "猫" in active
    for table in re.findall(r"(?m)(?:^\|.*\n)+", active):
        assert len({line.count("|") for line in table.splitlines()}) == 1
    fields = [field for line in csv.reader(store.text("csv").splitlines()) for field in line]
    assert "'=1+1" in fields and not [field for field in fields if field.startswith(("=", "@"))]


def test_an_adapted_backbone_stands_beside_its_start_with_the_difference(store):
    mine = store.adapt("mine", 60.0, 68.5)
    for name, backbone, shots, top1 in (
        ("after", mine, 5, 88.0),
        ("before", "start.pt", 5, 80.0),
        ("unrelated", "other.pt", 5, 1.0),
        ("start-alone", "start.pt", 1, 50.0),
        ("ours-alone", mine, 20, 95.0),
    ):
        store.own(name, "few-shot", backbone, {"top1": top1}, settings={"few_shot.shots": shots})
    store.measure("lost", "voc07", mine, {"mAP": 70.0})
    store.measure("had", "voc07", "start.pt", {"mAP": 72.0})
    store.report()

    def row(words):
        return [cell["value"] for cell in store.cells("Run mine and its starting weights", words)]

    assert row("Caption probe") == ["60.0", "68.5", "8.5"]
    assert row("birds, 5 shots") == ["80.0", "88.0", "8.0"]
    assert row("VOC07") == ["72.0", "70.0", "-2.0"]
    assert (row("20 shots"), row("1 shot")) == (["not run", "95.0"], [])
    assert "| +8.5 |" in store.text("md") and "was kept" not in store.text("md")


def test_a_missing_score_of_the_start_says_which_image_size_to_give_it(store):
    mine = store.adapt("mine", 60.0, 68.5)
    for name, backbone, size in (("after", mine, 64), ("before", "start.pt", 224)):
        store.own(name, "linear", backbone, {"top1": 8.0}, settings={"data.image_size": size})
    store.report()
    assert "with data.image_size=64" in store.text("md")


def test_a_kept_start_is_said_and_the_rejected_score_is_not_shown_as_the_backbones(store):
    store.own("after", "linear", store.adapt("mine", 60.0, 60.4, kept_start=True), {"top1": 8.0})
    store.report()
    adapted = store.cell("Run mine and its starting weights", "Caption probe", "Adapted")
    assert (adapted["value"], adapted["detail"]) == ("60.0", "the trained weights scored 60.4")
    assert store.value("Run mine and its starting weights", "Caption probe", "Difference") == 0
    assert all("kept its starting weights" in store.text(kind) for kind in ("html", "md"))
    assert store.cell("Runs", "mine (", "Status")["detail"] == "kept the starting weights"
    assert "kept its start, start.pt" in store.cell(BIRDS)["row"]


def test_an_adapted_models_captions_are_not_beside_the_papers(store):
    mine = store.adapt("mine", 60.0, 70.0)
    store.measure("captions", "captioning", mine, {"CIDEr": 250.0}, recipe="adapt")
    store.report()
    assert store.value("Dataset coco (captions)", "Captioning", "CIDEr") == 250
    assert "Backbones" not in tables(store) and "94.0" not in store.text("md")
