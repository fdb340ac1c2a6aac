import shutil
import subprocess
import sys

import pytest

from pipeline.data.content import Hasher
from pipeline.errors import UsageError
from pipeline.io.storage import Location
from pipeline.tasks.base import open_task
from tests.support.command import REPOSITORY
from tests.tasks.detection.conftest import read_dataset


@pytest.fixture
def summarise_dataset(configured):
    def of(task, root, *settings):
        config = configured(task, "detection.options=[]", *settings)
        return open_task(task, Location.parse(root), config, Hasher()).summary

    return of


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("coco", "annotations/instances_train2017.json"),
        ("lvis", "lvis_v1_train.json"),
        ("voc-det", "VOC2007"),
    ],
)
def test_a_wrong_root_says_what_was_expected_and_starts_no_run(virtex, tmp_path, task, expected):
    root = tmp_path / "nothing"
    refusal = virtex("transfer", task, "--backbone", "random", "--data", root, "--local").refusal
    assert expected in refusal and str(root) in refusal
    assert not (virtex.storage / "runs").exists()


@pytest.mark.parametrize("task", ["coco", "lvis"])
def test_a_missing_image_is_named_before_training(summarise_dataset, coco, task):
    names = summarise_dataset(task, coco).eval_names
    assert list(names) == sorted(file.name for file in (coco / "val2017").iterdir())
    (coco / "val2017" / names[1]).unlink()
    with pytest.raises(UsageError, match=f"val2017 .* {names[1]}"):
        summarise_dataset(task, coco)


def test_the_identity_follows_the_annotations_and_not_their_place(
    summarise_dataset, scenes, coco, edit
):
    before = summarise_dataset("coco", scenes("coco", 8)).identity
    assert summarise_dataset("coco", coco).identity == before
    edit(lambda content: content["annotations"].pop(), "instances_val2017")
    assert summarise_dataset("coco", coco).identity != before


def test_a_copy_of_a_training_image_is_not_scored(summarise_dataset, coco):
    first, *others = sorted((coco / "val2017").iterdir())
    shutil.copy(coco / "train2017/000000000001.jpg", first)
    summary = summarise_dataset("coco", coco)
    assert (summary.eval_images, summary.eval_names) == (3, [file.name for file in others])
    for file in others:
        shutil.copy(first, file)
    with pytest.raises(UsageError, match="detect"):
        summarise_dataset("coco", coco)


def test_voc2012_is_added_when_present(summarise_dataset, voc):
    alone = summarise_dataset("voc-det", voc)
    shutil.copytree(voc / "VOC2007", voc / "VOC2012")
    (voc / "VOC2012/ImageSets/Main/test.txt").unlink()
    for root in (voc, voc / "VOC2007", voc.parent):
        both = summarise_dataset("voc-det", root)
        assert (both.train_images, both.eval_images) == (2 * alone.train_images, alone.eval_images)
        assert both.identity != alone.identity
    assert read_dataset("voc-det", voc).about == {"trained_on": ["VOC2007", "VOC2012"]}


def test_voc_boxes_count_from_one_and_include_their_last_pixel(voc):
    corners = "<xmin>1</xmin><ymin>11</ymin><xmax>96</xmax><ymax>11</ymax>"
    (voc / "VOC2007/Annotations/000000.xml").write_text(
        f"<annotation><object><name>red-cross</name><bndbox>{corners}</bndbox></object></annotation>"
    )
    assert read_dataset("voc-det", voc).train.samples()[0].boxes.things[0].box == (0, 10, 96, 1)


def test_lvis_takes_the_newest_version_that_has_both_files(coco):
    for split in ("train", "val"):
        shutil.copy(coco / f"annotations/lvis_v1_{split}.json", coco / f"lvis_v0.5_{split}.json")
    assert read_dataset("lvis", coco).about == {"lvis_version": "v1"}
    (coco / "annotations/lvis_v1_train.json").unlink()
    assert read_dataset("lvis", coco).about == {"lvis_version": "v0.5"}
    (coco / "lvis_v0.5_val.json").unlink()
    with pytest.raises(UsageError, match=r"lvis_v1_val\.json, lvis_v0\.5_train\.json"):
        read_dataset("lvis", coco)


def test_lvis_evaluation_images_may_lie_in_cocos_training_folder(summarise_dataset, coco, edit):
    url = "http://images.cocodataset.org/train2017/000000000001.jpg"
    edit(lambda content: content["images"][0].update(coco_url=url), "lvis_v1_val")
    edit(lambda content: content["images"][0].update(coco_url=url[:-5] + "2.jpg"), "lvis_v1_train")
    assert summarise_dataset("lvis", coco).eval_names[0] == "000000000001.jpg"
    assert read_dataset("lvis", coco).val.samples()[0].file.path == str(
        coco / "train2017/000000000001.jpg"
    )


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("annotations", "bbox", [1, 2, 3]),
        ("annotations", "bbox", [1, 2, 3, float("nan")]),
        ("annotations", "bbox", "1234"),
        ("annotations", "image_id", 999),
        ("annotations", "category_id", 999),
        ("annotations", "iscrowd", "maybe"),
        ("annotations", "segmentation", [1, 2, 3, 4, 5, 6]),
        ("annotations", "segmentation", [[1, 2, 3, 4, 5, 6, 7]]),
        ("annotations", "segmentation", [[1, 2, 3, 4, 5, None]]),
        ("annotations", "segmentation", {"size": [5, 5], "counts": [25]}),
        ("annotations", "segmentation", {"size": [96, 96], "counts": [10**6]}),
        ("images", "width", 0),
        ("images", "height", None),
        ("images", "coco_url", "a.jpg"),
        ("images", "neg_category_ids", [999]),
        ("categories", "frequency", "often"),
    ],
)
def test_a_bad_entry_is_named(coco, edit, section, key, value):
    edit(lambda content: content[section][2].update({key: value}), "lvis_v1_val")
    with pytest.raises(UsageError, match=rf'lvis_v1_val.json: {section}\[2\].*"{key}"'):
        read_dataset("lvis", coco)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda c: c["images"][1].update(id=1), '"images".* 1'),
        (lambda c: c["images"].clear(), '"images"'),
        (lambda c: c["annotations"].clear(), "objects: 8"),
        (lambda c: [a.pop("segmentation") for a in c["annotations"]], "segmentation"),
        (lambda c: c["categories"][0].update(name="dog"), "instances_val2017.json.*1 dog"),
        (lambda c: c["annotations"][0].pop("bbox"), r'annotations\[0\].*"bbox"'),
    ],
)
def test_an_unusable_file_is_refused(coco, edit, change, named):
    edit(change)
    with pytest.raises(UsageError, match=f"instances_train2017.json.*{named}"):
        read_dataset("coco", coco)


def test_numbers_written_as_text_and_another_order_read_the_same(coco, edit):
    def summary():
        dataset = read_dataset("coco", coco)
        things = [(s.file, s.boxes.things) for s in dataset.train.samples()]
        things = [(file, [(t.label, t.box) for t in own]) for file, own in things]
        return dataset.classes, things

    def respell(content):
        content["images"].reverse(), content["categories"].reverse()
        for each in content["annotations"]:
            each.update(image_id=str(each["image_id"]), category_id=float(each["category_id"]))
            each.update(bbox=list(map(str, each["bbox"])), iscrowd="0")

    before = summary()
    edit(respell)
    assert summary() == before


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ("MODEL.RPN.NMS_TRESH=0.5", "MODEL.RPN.NMS_THRESH"),
        ("MODEL.RPN.NMS_THRESH", "KEY=VALUE"),
        ("MODEL.RPN.NMS_THRESH=high", "high.*0.7"),
        ("SOLVER.BASE_LR=0.1", "optim[.]"),
        ("MODEL.RESNETS.DEPTH=101", "--backbone"),
        ("MODEL.RESNETS.NORM=GN", "SyncBN.*FrozenBN"),
        ("MODEL.ROI_HEADS.NUM_CLASSES=3", "NUM_CLASSES"),
        ("MODEL.FPN.NORM=Batch", "detection.options"),
        ("MODEL.RPN.IN_FEATURES=[p9]", "detection.options"),
    ],
)
def test_a_bad_option_is_refused_before_training(summarise_dataset, small, coco, option, named):
    with pytest.raises(UsageError, match=named):
        summarise_dataset("coco", coco, small(option))


def test_images_too_small_for_batch_norm_are_refused(summarise_dataset, coco):
    with pytest.raises(UsageError, match=r"detection\.short_sides"):
        summarise_dataset("coco", coco, "detection.short_sides=[32, 64]")


def test_without_detectron2_detection_says_how_to_install_it_and_export_works(coco, tmp_path):
    script = f"""
import sys
sys.modules.update(detectron2=None, lvis=None, pycocotools=None, fvcore=None)
from pipeline.cli import main
common = ["--storage", {str(tmp_path)!r}]
for task in ("coco", "lvis", "voc-det"):
    assert main(["transfer", task, "--backbone", "random", "--data", {str(coco)!r}, *common]) == 2
out = {str(tmp_path / "r18.pkl")!r}
sys.exit(main(["export", "random", out, "--format=detectron2", "--architecture=resnet18", *common]))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=REPOSITORY
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("micromamba install -c conda-forge detectron2") == 3
