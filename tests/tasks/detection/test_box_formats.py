"""YOLO's folders, CVAT's XML, and boxes that cannot be what their format says."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as run_lengths

from pipeline.data.images.preprocessing import Preprocessing
from pipeline.errors import UsageError
from pipeline.tasks.detection.rotation import read_annotated
from tests.support.sources import encoded, write_files
from tests.tasks.detection.conftest import read_dataset

BOX = (10, 5, 20, 10)
LINE = "1 0.25 0.25 0.25 0.25\n"  # that box, in an image of 80×40
NAMES = "names: [cat, no]\n"


def images(*paths, **options):
    return {p: encoded(Image.new("RGB", (80, 40)), "PNG", **options) + p.encode() for p in paths}


def read(root, files, given=""):
    return read_dataset("detect", write_files(root, files) / given)


def things(split):
    return [t for s in split.samples() for t in read_annotated(s, Preprocessing())[1].boxes.things]


def yolo(labels, image_folders, label_folders=None):
    """`a` to train on, and `b` to score on."""
    pairs = zip(label_folders or image_folders, "ab", strict=True)
    files = {f"{folder}/{name}.txt": labels for folder, name in pairs}
    return files | images(f"{image_folders[0]}/a.png", f"{image_folders[1]}/b.png")


def ultralytics(labels=LINE, settings=NAMES):
    folders = ("images/train", "images/val"), ("labels/train", "labels/val")
    return yolo(labels, *folders) | {"data.yaml": settings}


YOLO = {
    "ultralytics": ultralytics(
        LINE * 2, "path: ../datasets/x\ntrain: images/train\nval: images/val\nnames: {1: no}"
    ),
    "roboflow": yolo(LINE, ("train/images", "valid/images"), ("train/labels", "valid/labels"))
    | {"data.yaml": f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\n{NAMES}"}
    | {"README.roboflow.txt": "Exported."},
    "folders that only the YAML file names": yolo(LINE, ("x/2023", "x/2024"))
    | {"x/pets.yml": f"train: [/content/x/2023]\nval: 'C:\\x\\2024'\ntest:\n{NAMES}"},
    "darknet": yolo("\ufeff1\t.25 .25 .25 .25 \r\n\r\n", ("obj_train_data", "obj_train_data"))
    | {"obj.data": "train = data/train.txt\nvalid = data/other.txt\nnames = data/obj.names"}
    | {"train.txt": "data/obj_train_data/a.png", "other.txt": "data/obj_train_data/b.png"}
    | {"obj.names": "cat\nno\n"},
    "labelImg": yolo(LINE, ("train", "val"))
    | {"train/classes.txt": "cat\nno", "val/classes.txt": "dog\nno"},
    "keypoints": ultralytics(f"{LINE.strip()} 0.2 0.2 2", f"kpt_shape: [1, 3]\n{NAMES}"),
    "polygons": ultralytics("1 0.125 0.125 0.375 0.125 0.375 0.375"),
}


@pytest.mark.parametrize("layout", YOLO)
def test_each_yolo_layout_gives_the_same_boxes(tmp_path, layout):
    dataset = read(tmp_path, YOLO[layout])
    assert (dataset.classes, dataset.category_ids) == (("no",), (1,))
    assert dataset.masks == (layout == "polygons")
    for split, name in ((dataset.train, "a.png"), (dataset.val, "b.png")):
        assert [file.name for file in split.files()] == [name]
        assert [thing.box for thing in things(split)] == [pytest.approx(BOX)]


def test_yolos_fractions_are_those_of_the_upright_image(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    dataset = read(tmp_path, ultralytics() | images("images/val/b.png", exif=exif))
    assert things(dataset.val)[0].box == pytest.approx((5, 10, 10, 20))


@pytest.mark.parametrize(
    "line", ["1 20 10 20 10", "2 .5 .5 .1 .1", "cat .5 .5 .1 .1", "1 .5 .5 .1 .1 .9", "1 nan 0 0 0"]
)
def test_a_bad_yolo_line_is_named(tmp_path, line):
    with pytest.raises(UsageError, match=r"labels/val/b\.txt line 2"):
        read(tmp_path, ultralytics() | {"labels/val/b.txt": LINE + line})


def test_a_yolo_run_scores_backgrounds_and_no_copy_of_a_training_image(virtex, small, tmp_path):
    files = ultralytics() | images("images/val/background.png") | {"labels/val/copy.txt": LINE}
    root = write_files(tmp_path / "d", files | {"images/val/copy.png": files["images/train/a.png"]})
    more = "--recipe", "smoke", "--backbone", "random", "--local", "--json", small()
    result = virtex("transfer", "detect", "--data", root / "data.yaml", *more).json
    assert (result["train_images"], result["eval_images"]) == (1, 2)
    assert (result["eval_images_also_in_training"], result["scored_on"]) == (1, ["images/val"])
    assert list(result["per_class"]) == ["no"]


def test_validating_on_the_training_folder_gives_a_hold_out(tmp_path):
    files = {f"labels/{n}.txt": LINE for n in range(10)} | {
        "data.yaml": f"train: images\nval: images\n{NAMES}"
    }
    dataset = read(tmp_path, files | images(*(f"images/{n}.png" for n in range(10))))
    assert (len(dataset.train.files()), len(dataset.val.files())) == (8, 2)
    assert dataset.about["held_out"] and not {*dataset.train.files()} & {*dataset.val.files()}


def cvat(shapes):
    entries = "".join(
        f'<image name="a.png" subset="{subset}" width="80" height="40">{shapes}</image>'
        for subset in ("Train", "Validation")
    )
    files = {"annotations.xml": f"<annotations><version>1.1</version>{entries}</annotations>"}
    return files | images("images/Train/a.png", "images/Validation/a.png")


@pytest.mark.parametrize(
    "shapes",
    [
        '<box label="dog" xtl="10" ytl="5" xbr="30.00" ybr="15"/><tag label="day"/>',
        '<box label="dog" xtl="15" ytl="0" xbr="25" ybr="20" rotation="90.00"/>',
        '<ellipse label="dog" cx="20" cy="10" rx="5" ry="10" rotation="90"/>',
        '<polygon label="dog" points="10,5;12,5;12,9" group_id="3"/>'
        '<polygon label="dog" points="20,9;30,9;30,15" group_id="3"/>',
        '<mask label="dog" rle="0, 20, 179, 1" left="10" top="5" width="20" height="10"/>',
    ],
    ids=["box", "turned box", "ellipse", "grouped polygons", "mask"],
)
def test_each_shape_of_cvats_xml_is_one_object(tmp_path, shapes):
    dataset = read(tmp_path, cvat(shapes))
    assert [each.source for each in dataset.val.samples()] == ["images/Validation/a.png"]
    (thing,) = things(dataset.val)
    assert (dataset.classes, thing.box) == (("dog",), pytest.approx(BOX))
    assert dataset.masks == ("<box" not in shapes)
    if "<mask" in shapes:
        painted = np.argwhere(run_lengths.decode(thing.mask)).tolist()
        assert painted == [*([5, x] for x in range(10, 30)), [14, 29]]


def test_a_bad_shape_of_cvats_xml_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"annotations\.xml.*a\.png.*ybr"):
        read(tmp_path, cvat('<box label="dog" xtl="10" ytl="5" xbr="30"/>'))


def voc(box, extra=""):
    sides = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    corners = "".join(f"<{name}>{value}</{name}>" for name, value in sides)
    thing = f"<object><name>dog</name><bndbox>{corners}</bndbox>{extra}</object>"
    text = f"<annotation>{thing}</annotation>"
    return {"a.xml": text, "b.xml": text} | images("a.png", "b.png")


def test_a_turned_box_in_cvats_voc_export_is_enclosed(tmp_path):
    turn = (
        "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    )
    assert things(read(tmp_path, voc((16, 1, 25, 20), turn)).val)[0].box == pytest.approx(BOX)


def coco(box, **more):
    listed = [{"id": n, "file_name": f"{n}.png", "width": 80, "height": 40} for n in range(2)]
    objects = [{"image_id": n, "category_id": 1, "bbox": box} | more for n in range(2)]
    content = {"images": listed, "annotations": objects, "categories": [{"id": 1, "name": "dog"}]}
    return {"result.json": json.dumps(content)} | images("0.png", "1.png")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (coco([0.1, 0.2, 0.5, 0.5]), "result.json.*are fractions"),
        (coco([50, 10, 70, 30]), "result.json.*as two corners"),
        (coco([10, 5, 30, 15], area=200), "result.json.*be two corners"),
        (coco([10, 5, 30, 15], segmentation=[[10, 5, 30, 5, 30, 15]]), "be two corners"),
        (coco([65, 30, 28, 16]), "result.json.*as a centre"),
        (coco([100, 50, 90, 45]), "result.json.*100%"),
        (voc((0.1, 0.2, 0.5, 0.5)), "are fractions"),
        (voc((50, 20, 20, 10)), "as left, top, width and height"),
        (ultralytics("1 0 0 .5 .5\n1 0 .1 .5 .5"), "images/train.*as left, top"),
    ],
    ids=range(9),
)
def test_boxes_of_another_convention_are_refused_with_the_cause(tmp_path, files, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, files)


@pytest.mark.parametrize("box", [[0, 0, 80, 40], [10, 5, 71, 36], [10, 5, 30, 15], [50, 20, 1, 1]])
def test_boxes_that_fit_their_format_are_kept(tmp_path, box):
    assert things(read(tmp_path, coco(box)).val)[0].box == tuple(box)
