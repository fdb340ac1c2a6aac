"""`virtex report --runs`."""

import pytest

from pipeline.runs.run import StudyFolder

pytestmark = pytest.mark.usefixtures("untracked")


@pytest.fixture
def filled(store):
    earlier = store.pretrain("mine", inputs={"train": "replaced since"})
    store.own("stale", "linear", earlier, {"top1": 1.0})
    mine = store.adapt("mine", 60.0, 70.0)
    store.own("mine-linear", "linear", mine, {"top1": 2.0})
    store.measure("mine-captions", "captioning", mine, {"CIDEr": 3.0})
    store.own("start-linear", "linear", "start.pt", {"top1": 4.0})
    store.own("start-elsewhere", "linear", "start.pt", {"top1": 5.0}, "cats")
    store.own("random-linear", "linear", "random", {"top1": 6.0})
    store.sweep("widths", "width", trials=2)
    for width in (512, 768):
        store.trial("widths", f"w{width}", {"model.width": width}, 7.0)
    stages = {"shard-x": "shard", "mine": "pretrain", "random-linear": "linear", "r": "report"}
    rows = [{"name": name, "label": label} for name, label in stages.items()]
    StudyFolder(store.storage, "weekly").write_stages(rows)
    return store


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("mine", "mine mine-linear mine-captions start-linear"),
        ("widths", "widths w512 w512-voc07 w768 w768-voc07"),
        ("w512 mine-linear w512", "w512 w512-voc07 mine-linear"),
        ("weekly", "mine random-linear"),
    ],
)
def test_a_name_brings_what_belongs_to_it(virtex, filled, names, expected):
    result = virtex("report", "--out", filled.out, "--runs", *names.split(), "--json").json
    listed = [cell["row"].split()[0] for cell in filled.cells("Runs", column="Status")]
    assert sorted(listed) == sorted(expected.split())
    assert (result["runs"], result["left_out"]) == (len(listed), {})


def test_a_damaged_run_of_the_choice_is_listed_and_one_outside_it_is_not(filled):
    for name, file in (("mine-linear", "result.json"), ("stale", "run.json")):
        (filled.storage / "runs" / name / file).write_bytes(b"{")
    assert set(filled.report(runs=["mine"])["left_out"]) == {"mine-linear"}
    assert set(filled.report(runs=["stale"])["left_out"]) == {"stale"}


def test_an_unknown_name_is_refused_before_anything_is_written(virtex, filled):
    refusal = virtex("report", "--out", filled.out, "--runs", "mine", "weakly").refusal
    assert "weakly" in refusal and "weekly" in refusal
    assert "../mine" in virtex("report", "--out", filled.out, "--runs", "../mine").refusal
    assert not filled.out.exists()
