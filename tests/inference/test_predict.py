"""`virtex predict`: its inputs, its files and its refusals."""

import csv
import json
import shutil

import pytest
from PIL import Image

from pipeline import api
from pipeline.inference import predict
from pipeline.inference.coco_ids import category_ids
from pipeline.io.storage import Location
from tests.support.command import Virtex
from tests.support.sources import encoded, write_files

pytestmark = pytest.mark.usefixtures("untracked")

COLOURS = {"=1+1": (200, 20, 20), "blue": (20, 20, 200)}


def plain(label, number=0):
    return Image.new("RGB", (40 + number, 40), tuple(value + number for value in COLOURS[label]))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The command, on a storage with the run "colours", which tells red from blue."""
    root = tmp_path_factory.mktemp("predict")
    images = {f"{c}/{n}.png": encoded(plain(c, n), "PNG") for c in COLOURS for n in range(4)}
    virtex = Virtex(root / "store")
    data = "--data", write_files(root / "data", images), "data.image_size=32"
    run = "--backbone", "random", "--recipe", "smoke", "--name", "colours", "--local", "--json"
    assert virtex("transfer", "few-shot", *data, *run).json
    return virtex


@pytest.fixture
def photos(tmp_path):
    images = {"1.jpg": encoded(plain("blue")), "2.jpg": "text", "3.jpg": encoded(plain("=1+1"))}
    return write_files(tmp_path / "photos", images)


@pytest.mark.parametrize("batch_size", [1, 32])
def test_an_unreadable_image_is_listed_and_the_rest_keep_their_labels(trained, photos, batch_size):
    finished = trained("predict", "colours", photos, "--batch-size", batch_size, "--json")
    rows, (bad,) = finished.json["predictions"], finished.json["unreadable"]
    labels = {row["image"]: row["label"] for row in rows}
    assert labels == {f"{photos}/1.jpg": "blue", f"{photos}/3.jpg": "=1+1"}
    assert all(0.5 < row["score"] <= 1 for row in rows)
    assert bad["image"] == f"{photos}/2.jpg" and "2.jpg" in finished.err


def test_pillow_images_urls_and_tables_are_inputs(trained, photos):
    remote = Location.parse("memory://predict/photos")
    (remote / "a.jpg").write_bytes((photos / "3.jpg").read_bytes())
    table = write_files(photos, {"list.csv": "image\n1.jpg\ngone.jpg\n"}) / "list.csv"
    result = api.predict("colours", plain("blue"), remote.url, table, storage=trained.storage)
    assert [(row["image"], row["label"]) for row in result["predictions"]] == [
        ("image-0", "blue"),
        (f"{remote}/a.jpg", "=1+1"),
        ("1.jpg", "blue"),
    ]
    assert [row["image"] for row in result["unreadable"]] == ["gone.jpg"]


def test_a_table_in_a_folder_hides_none_of_its_images(trained, photos):
    write_files(photos, {"labels.csv": "image,label\n1.jpg,blue\n"})
    result = api.predict("colours", photos, storage=trained.storage)
    assert [row["image"] for row in result["predictions"]] == [f"{photos}/{n}.jpg" for n in (1, 3)]


def test_json_and_csv_hold_the_predictions_and_no_formula(trained, photos, tmp_path):
    for name in ("a.json", "a.CSV"):
        result = trained("predict", "colours", photos, "--out", tmp_path / name, "--json").json
    stored = json.loads((tmp_path / "a.json").read_text())
    assert all(stored[key] == result[key] for key in ("run", "predictions", "unreadable"))
    with open(tmp_path / "a.CSV") as file:
        rows = list(csv.DictReader(file))
    assert [row["label"] for row in rows] == ["blue", "'=1+1"]
    assert [float(row["score"]) for row in rows] == [r["score"] for r in result["predictions"]]


def test_our_own_csv_files_are_read_back_with_any_name_and_label(virtex, tmp_path):
    labels = dict(zip(COLOURS, ("-1", "+1"), strict=True))
    images = {
        f"{labels[c]}/a;-{n}.png": encoded(plain(c, n), "PNG") for c in COLOURS for n in (0, 1)
    }
    data = write_files(tmp_path / "data", images)
    run = "--backbone", "random", "--recipe", "smoke", "--local", "--json", "data.image_size=32"
    first = virtex("transfer", "few-shot", "--data", data, *run).json
    listed = virtex("predict", first["name"], first["validation_file"], "--json").json
    assert (listed["images"], listed["unreadable"]) == (2, [])
    out = tmp_path / "a.csv"
    assert virtex("predict", first["name"], data, "--out", out).status == 0
    with open(out) as file:
        assert {row["label"] for row in csv.DictReader(file)} == {"-1", "'+1"}
    assert virtex("transfer", "few-shot", "--data", out, *run).json["name"] == first["name"]


@pytest.mark.parametrize("flag", [(), ("--labels",), ("--format=coco", "--ids")])
def test_the_predictions_never_replace_an_input(pretrained, trained, photos, tmp_path, flag):
    (table := photos / "list.csv").write_text(before := "image,label\n1.jpg,a\n3.jpg,b\n")
    (link := tmp_path / "link").symlink_to(photos)
    virtex, run = (pretrained, "base") if "--labels" in flag else (trained, "colours")
    command = "predict", run, photos / "1.jpg", *flag, table, "--out", link / "list.csv"
    assert (
        str(link / "list.csv") in virtex(*command, "--overwrite").refusal
        and table.read_text() == before
    )


def test_category_ids_are_found_under_the_names_that_training_gives(tmp_path):
    names = {1: " red  cell", 2: "cafe\u0301", 3: "crane", 4: "crane"}
    categories = [{"id": key, "name": name} for key, name in names.items()]
    (file := Location.parse(tmp_path / "ids.json")).write_json({"categories": categories})
    classes = "red cell", "caf\u00e9", "crane 3", "crane 4"
    assert category_ids(classes, file) == dict(zip(classes, names, strict=True))


def test_many_predictions_go_to_the_file_alone(trained, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(predict, "MOST_RETURNED", 1)
    result = trained("predict", "colours", photos, "--out", tmp_path / "a.json", "--json").json
    assert (result["predictions"], result["images"]) == (None, 2)
    assert len(json.loads((tmp_path / "a.json").read_text())["predictions"]) == 2


def test_coco_results_take_their_ids_from_the_annotations(trained, photos, tmp_path):
    names = {0: "blue", 7: "blue", 9: "=1+1"}  # the first is Roboflow's unused parent
    annotations = {
        "images": [{"id": 10 * n, "file_name": f"{n}.jpg"} for n in (1, 2, 3)],
        "categories": [{"id": key, "name": names[key]} for key in (7, 0, 9)],
        "annotations": [{"category_id": 7}],
    }
    (ids := tmp_path / "ids.json").write_text(json.dumps(annotations))
    assert trained("predict", "colours", photos, "--out", tmp_path / "a.json", "--ids", ids).out
    found = json.loads((tmp_path / "a.json").read_text())
    assert [(row["image_id"], row["category_id"]) for row in found] == [(10, 7), (30, 9)]


def test_pictures_do_not_overwrite_each_other_or_the_images(trained, photos):
    before = (photos / "1.jpg").read_bytes()
    twice = photos / "1.jpg", photos / "1.jpg"
    rows = trained("predict", "colours", *twice, "--draw", photos, "--json").json["predictions"]
    assert len({row["picture"] for row in rows}) == 2 and (photos / "1.jpg").read_bytes() == before
    with Image.open(rows[0]["picture"]) as picture:
        assert picture.getpixel((128, 150)) == pytest.approx(COLOURS["blue"], abs=5)
        assert picture.convert("L").crop((0, 0, 100, 24)).getextrema()[0] < 60  # the label


def test_a_detectors_objects_agree_in_every_format(virtex, scenes, tmp_path):
    from tests.tasks.detection.conftest import SMALL_DETECTOR  # skips without detectron2

    source, root = scenes("coco", 8), tmp_path / "shapes"
    shutil.copytree(source / "train2017", root)
    shutil.copy(source / "annotations/instances_train2017.json", ids := root / "instances.json")
    run = "--backbone", "random", "--recipe", "smoke", "--name", "d", "--local", "--json"
    options = json.dumps(["MODEL.ROI_HEADS.SCORE_THRESH_TEST=0.0", *SMALL_DETECTOR])
    assert virtex("transfer", "detect", "--data", root, *run, f"detection.options={options}").json
    command = "predict", "d", virtex.storage / "runs/d/validation.csv", "--json", "--out"
    rows = virtex(*command, tmp_path / "a.json", "--ids", ids).json["predictions"]
    objects = [each for row in rows for each in row["objects"]]
    truth = json.loads(ids.read_text())
    names = {category["id"]: category["name"] for category in truth["categories"]}
    for own, coco in zip(objects, json.loads((tmp_path / "a.json").read_text()), strict=True):
        left, top, width, height = coco["bbox"]
        assert [left, top, left + width, top + height] == pytest.approx(own["box"])
        assert (names[coco["category_id"]], coco["segmentation"]) == (
            own["label"],
            own["segmentation"],
        )

    best = max(objects, key=lambda each: each["score"])
    more = "--min-score", best["score"], "--draw", tmp_path / "pictures"
    assert virtex(*command, tmp_path / "a.csv", *more).json
    with open(tmp_path / "a.csv") as file:
        table = list(csv.DictReader(file))
    assert len(table) == len(rows) == len(list((tmp_path / "pictures").iterdir())) < len(objects)
    (kept,) = (row for row in table if row["label"])
    assert [float(kept[corner]) for corner in ("x0", "y0", "x1", "y1")] == best["box"]


def test_no_readable_image_leaves_an_earlier_file_as_it_was(trained, photos, tmp_path):
    (out := tmp_path / "a.json").write_text("earlier")
    refusal = trained("predict", "colours", photos / "2.jpg", "--out", out, "--overwrite").refusal
    assert "2.jpg" in refusal and out.read_text() == "earlier"


def test_labels_as_words_and_in_a_file_give_the_same_predictions(pretrained, photos, tmp_path):
    (file := tmp_path / "labels.csv").write_text("folder,label\nr,red circle\nb,blue square\n")
    words, listed = (
        pretrained("predict", "base", photos, "--json", "--labels", *labels).json["predictions"]
        for labels in (["red circle", "blue square"], [file])
    )
    assert words == listed and {row["label"] for row in words} <= {"red circle", "blue square"}
    assert "--labels" in pretrained("predict", "base", photos).refusal
    assert "cat,dog" in pretrained("predict", "base", photos, "--labels", "cat,dog").refusal
    assert (
        str(photos) in pretrained("predict", "base", photos, "--labels", "a", "b", photos).refusal
    )
    assert "--labels" in pretrained("predict", "base", "--labels", "a", "b", photos).refusal
    late = "predict", "base", photos / "1.jpg", "--labels", "a", "b", photos / "3.jpg"
    assert "3.jpg" in pretrained(*late).refusal
    assert "timm:resnet18" in pretrained("predict", "timm:resnet18", photos).refusal


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("--labels", "a", "b"), "--labels"),
        (("--min-score", "0.5"), "--min-score"),
        (("--format", "csv"), "--out"),
        (("--out", "a.parquet"), "a.parquet"),
        (("--out", "a.csv", "--ids", "ids.json"), "--ids"),
        (("--batch-size", "5000"), "1024"),
    ],
)
def test_a_flag_without_a_use_is_refused(trained, photos, arguments, said):
    assert said in trained("predict", "colours", photos, *arguments).refusal


def test_a_missing_run_or_model_says_what_to_do(trained, virtex, photos):
    assert '"colours"' in trained("predict", "colors", photos).refusal
    model = shutil.copytree(trained.storage, virtex.storage) / "runs/colours/model.safetensors"
    model.write_bytes(model.read_bytes()[:5000])
    assert model.name in virtex("predict", "colours", photos).err
    model.unlink()
    assert model.name in virtex("predict", "colours", photos).refusal
