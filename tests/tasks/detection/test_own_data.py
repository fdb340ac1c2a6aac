"""The layouts follow the documentation and the exporters' source of each tool."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from pycocotools import mask as run_lengths

from pipeline.data.image_set import Boxes, Thing
from pipeline.data.images.preprocessing import Preprocessing
from pipeline.errors import UsageError
from pipeline.tasks.detection.batches import TrainingBatches
from pipeline.tasks.detection.rotation import read_annotated
from pipeline.tasks.detection.scoring import own_precisions
from pipeline.tasks.detection.task import with_image_size, with_length
from tests.support.sources import encoded, write_files
from tests.tasks.detection.conftest import read_dataset

BOX = [10, 5, 20, 10]
OUTLINE = [[10, 5, 30, 5, 30, 15, 10, 15]]


def coco_file(names, categories=((1, "dog"),), size=(64, 40), info=None, **thing):
    """One object of the last category in each image."""
    plain = {"category_id": categories[-1][0], "bbox": BOX, "segmentation": []}
    width, height = size
    images = [{"file_name": name, "width": width, "height": height} for name in names]
    return json.dumps(
        {
            "info": info or {},
            "images": [image | {"id": n} for n, image in enumerate(images)],
            "categories": [{"id": key, "name": name} for key, name in categories],
            "annotations": [plain | {"image_id": n} | thing for n in range(len(names))],
        }
    )


def xml(name="Dog", size=(64, 40)):
    box = "<xmin>11</xmin><ymin>6</ymin><xmax>30</xmax><ymax>15</ymax>"
    return (
        f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>"
        f"<object><name>{name}</name><bndbox>{box}</bndbox></object></annotation>"
    )


def images(*paths):
    return {path: f"never decoded: {path}" for path in paths}


def read(root, files=None):
    return read_dataset("detect", write_files(root, files or {}))


def paths(split, root):
    return [record.file.path.removeprefix(f"{root}/") for record in split.samples()]


ROBOFLOW = ((0, "dog"), (1, "dog"))  # the project's name comes first, and may be a class's
LAYOUTS = {
    "roboflow": (
        {
            f"{s}/_annotations.coco.json": coco_file(["a.jpg"], ROBOFLOW)
            for s in ("train", "valid", "test")
        }
        | images("test/a.jpg"),
        "train/a.jpg",
        "valid/a.jpg",
    ),
    "cvat project": (
        {
            f"x/annotations/instances_{s}.json": coco_file(["a.jpg"])
            for s in ("Train", "Validation")
        },
        "x/images/Train/a.jpg",
        "x/images/Validation/a.jpg",
    ),
    "coco": (
        {f"annotations/instances_{s}2017.json": coco_file(["a.jpg"]) for s in ("train", "val")}
        | {"annotations/captions_train2017.json": "not read"},
        "train2017/a.jpg",
        "val2017/a.jpg",
    ),
    "label studio": (
        {
            "train/result.json": coco_file(["..\\..\\media\\upload\\4\\a.jpg"]),
            "val/result.json": coco_file(["/data/local-files/?d=dogs/my%20b.jpg"]),
        },
        "train/images/a.jpg",
        "val/images/my b.jpg",
    ),
    "any names": (
        {
            "Training set.json": coco_file(["a.jpg"], ((7, "dog"),)),
            "test.json": "\ufeff" + coco_file(["b.JPG"]),
            "predictions.json": "[]",
        },
        "photos/a.jpg",
        "photos/b.jpg",
    ),
    "voc": (
        {f"Annotations/{key}.xml": xml("dog") for key in "ab"}
        | {"ImageSets/Main/trainval.txt": "a\r\n\r\nb.png\r\n", "ImageSets/Main/val.txt": "b"}
        | {"ImageSets/Main/dog_train.txt": "a 1"}
        | images("SegmentationClass/a.png"),
        "JPEGImages/a.jpg",
        "JPEGImages/b.png",
    ),
    "voc beside the images": (
        {"train/a.xml": xml("dog"), "valid/a.xml": xml("\u00a0DOG")},
        "train/a.jpg",
        "valid/a.jpg",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_tools_layout_gives_the_same_dataset(tmp_path, layout):
    files, train, val = LAYOUTS[layout]
    dataset = read(tmp_path, files | images(train, val))
    assert (paths(dataset.train, tmp_path), paths(dataset.val, tmp_path)) == ([train], [val])
    assert (dataset.classes, dataset.category_ids, dataset.masks) == (("dog",), (1,), False)
    for record in (*dataset.train.samples(), *dataset.val.samples()):
        assert [(thing.label, list(thing.box)) for thing in record.boxes.things] == [(0, BOX)]


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (images("a.jpg"), "COCO.*VOC.*YOLO"),
        ({"result.json": coco_file(["a.jpg"])}, "result.json.*a.jpg"),
        ({"result.json": coco_file(["b/1.jpg"])} | images("a/1.jpg"), "result.json.*b/1.jpg"),
        (LAYOUTS["coco"][0] | images("train2017/a.jpg", "val2017/b.jpg"), "val2017.json.*a.jpg"),
        ({"result.json": coco_file(["1.jpg"])} | images("a/1.jpg", "b/1.jpg"), "a/1.jpg.*b/1.jpg"),
        ({"result.json": coco_file(["a/1.jpg", "b/1.jpg"])} | images("1.jpg"), "b/1.jpg.*a/1.jpg"),
        ({"result.json": coco_file(["a.jpg"])} | images("a.jpg"), "validation"),
        ({"val.json": coco_file(["a.jpg"])} | images("a.jpg"), 'val.json.*"train"'),
        (
            dict.fromkeys(("1.json", "2.json"), coco_file(["a.jpg"])) | images("a.jpg"),
            "1.json.*2.json.*a.jpg",
        ),
        ({"a.xml": xml().replace("30", "nan")} | images("a.jpg"), "a.xml"),
        ({"a.xml": xml()}, "a.xml.*images"),
    ],
)
def test_what_is_missing_or_ambiguous_is_refused(tmp_path, files, named):
    with pytest.raises(UsageError, match=named):
        read(tmp_path, files)


def test_classes_are_matched_by_name_and_keep_the_validation_files_ids(tmp_path):
    files = {
        "train-1.json": coco_file(["a.jpg"], ((1, "cat"), (2, "dog"))),
        "train-2.json": coco_file(["b.jpg"], ((1, "dog"), (2, "cat"))),
        "val.json": coco_file(["c.jpg"], ((9, "dog"),)),
    }
    dataset = read(tmp_path, files | images("a.jpg", "b.jpg", "c.jpg"))
    records = (*dataset.train.samples(), *dataset.val.samples())
    assert [dataset.classes[r.boxes.things[0].label] for r in records] == ["dog", "cat", "dog"]
    assert dict(zip(dataset.classes, dataset.category_ids, strict=True)) == {"cat": 2, "dog": 9}


def test_a_hold_out_keeps_augmented_copies_together_wherever_the_folder_lies(tmp_path):
    names = [f"{n}_jpg.rf.{copy}.jpg" for n in range(20) for copy in ("aa", "bb")]
    files = {"annotations/instances_default.json": coco_file(names)}
    here = read(tmp_path / "here", files | images(*(f"images/default/{name}" for name in names)))
    train, val = ({r.file.name.split("_")[0] for r in s.samples()} for s in (here.train, here.val))
    assert (len(train), len(val), len(here.val.samples())) == (16, 4, 8) and not train & val
    there = read(shutil.copytree(tmp_path / "here", tmp_path / "train"))
    assert paths(there.val, tmp_path / "train") == paths(here.val, tmp_path / "here")
    assert there.identity == here.identity
    edited = {name: text.replace("dog", "cat") for name, text in files.items()}
    assert read(tmp_path / "train", edited).identity != here.identity


def test_a_hold_out_keeps_identical_files_together(tmp_path):
    files = {f"{copy}{n}.jpg": f"image {n}" for n in range(10) for copy in "ab"}
    dataset = read(tmp_path, files | {"result.json": coco_file(list(files))})
    train, val = ([file.read_bytes() for file in s.files()] for s in (dataset.train, dataset.val))
    assert (len(train), len(val)) == (16, 4) and not set(train) & set(val)


def test_a_hold_out_leaves_each_class_a_training_image(tmp_path):
    files = {f"{n}.xml": xml(f"Class {min(n, 28)}") for n in range(30)}
    dataset = read(tmp_path, files | images(*(f"{n}.jpg" for n in range(30))))
    assert [dataset.classes[r.boxes.things[0].label] for r in dataset.val.samples()] == ["Class 28"]


def test_cvats_painted_masks_are_objects_and_its_turned_boxes_are_enclosed(tmp_path):
    mask = {"size": [40, 64], "counts": [405, 10, 2145]}
    painted = {"segmentation": mask, "iscrowd": 1, "attributes": {"occluded": False}}
    files = {
        "train.json": coco_file(["a.jpg"], **painted),
        "val.json": coco_file(["b.jpg"], attributes={"occluded": False, "rotation": 90.0}),
    }
    dataset = read(tmp_path, files | images("a.jpg", "b.jpg"))
    assert dataset.masks and not dataset.left_out
    assert dataset.val.samples()[0].boxes.things[0].box == pytest.approx((15, 0, 10, 20))


def test_blood_cells_are_read_as_published(real_data):
    dataset = read_dataset("detect", real_data("blood_cells"))
    assert dataset.classes == ("Platelets", "RBC", "WBC")
    assert (len(dataset.train.samples()), len(dataset.val.samples())) == (205, 87)


def sideways(folder, orientation):
    """A file that stores 64×40 pixels with `BOX` in white. Gives the box in the upright image."""
    image, exif = Image.new("RGB", (64, 40)), Image.Exif()
    image.paste("white", (10, 5, 30, 15))
    exif[0x0112] = orientation
    content = encoded(image, "PNG", exif=exif)
    write_files(folder, {"a.png": content, "b.png": content + b"another file"})
    upright = ImageOps.exif_transpose(Image.open(folder / "a.png"))
    return upright.size, upright.getbbox()


@pytest.mark.parametrize("orientation", [3, 5, 6, 7, 8])
@pytest.mark.parametrize("drawn_on", ["upright", "stored", "stored, as runs", "label studio"])
def test_training_sees_the_upright_image_with_its_boxes_and_masks(
    configured, tmp_path, orientation, drawn_on
):
    size, corners = sideways(tmp_path, orientation)
    left, top, right, bottom = corners
    if drawn_on == "label studio":
        left, top, right, bottom = np.tile(np.divide((64, 40), size), 2) * corners
    elif drawn_on != "upright" and orientation != 3:  # half a turn keeps the size, and is applied
        left, top, right, bottom = 10, 5, 30, 15
    annotated = size if drawn_on == "upright" else (64, 40)
    mask = [[left, top, right, top, right, bottom, left, bottom]]
    if drawn_on.endswith("runs"):
        packed = run_lengths.frPyObjects(mask, 40, 64)[0]
        mask = packed | {"counts": packed["counts"].decode()}
    text = coco_file(
        ["a.png", "b.png"],
        size=annotated,
        info={"contributor": drawn_on.title()},
        bbox=[left, top, right - left, bottom - top],
        segmentation=mask,
    )
    record = read(tmp_path, {"result.json": text}).train.samples()[0]
    config = configured("detect", "detection.short_sides=[40]", "data.flip=0", "train.batch_size=1")
    (made,) = TrainingBatches([record], 0, config, Preprocessing())(0, range(1))["inputs"]
    rows, columns = torch.where(made["image"][0] > 127)
    assert (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) == corners
    for boxes in (made["instances"].gt_boxes, made["instances"].gt_masks.get_bounding_boxes()):
        assert boxes.tensor[0].tolist() == pytest.approx(corners)


def test_voc_boxes_of_a_larger_copy_of_the_image_are_refused(tmp_path):
    small = encoded(Image.new("RGB", (16, 10)))
    files = {"a.xml": xml(), "b.xml": xml(), "a.jpg": small, "b.jpg": small + b"more"}
    with pytest.raises(UsageError, match=r"jpg.*16×10.*64×40"):
        read_annotated(read(tmp_path, files).train.samples()[0], Preprocessing())


def test_an_object_without_a_mask_or_a_difficult_one_need_not_be_found():
    masked = Thing(0, tuple(BOX), [np.array(OUTLINE[0], float)], 200)
    bare = Thing(0, (40, 20, 10, 10), area=100)
    difficult = Thing(0, (0, 30, 9, 9), masked.mask, 81, difficult=True)
    records = [Boxes((masked, bare, difficult), (64, 40))]
    mask = run_lengths.frPyObjects(OUTLINE, 40, 64)[0]
    found = [{"image_id": 0, "category_id": 0, "score": 1.0, "bbox": BOX, "segmentation": mask}]
    assert own_precisions(records, found, True)[0].mean() == pytest.approx(1)
    assert own_precisions(records, found, False)[0].mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("recipe", ["adapt", "fast"])
@pytest.mark.parametrize(
    ("count", "expected"), [(20, (300, 4, 4)), (205, (408, 4, 4)), (10**6, (90_000, 16, 4))]
)
def test_the_schedule_follows_the_dataset(configured, recipe, count, expected):
    train = with_length(configured("detect", recipe=recipe), count).train
    assert (train.steps, train.batch_size, train.device_batch_size) == expected


def test_one_setting_scales_every_image_size(configured):
    def sizes(*settings, given=None, multiple=1):
        config = configured("detect", *settings, recipe="adapt")
        detection = with_image_size(config, given, multiple).detection
        return detection.short_sides, detection.test_short_side, detection.max_long_side

    assert sizes(given=240) == ((192, 202, 211, 221, 230, 240), 240, 400)
    assert sizes("detection.short_sides=[240]", given=240)[0] == (240,)
    assert sizes("detection.short_sides=[90]", "detection.test_short_side=99")[:2] == ((90,), 99)
    assert sizes(given=240, multiple=14)[1] == 238
