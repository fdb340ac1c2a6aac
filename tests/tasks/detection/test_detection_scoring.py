import json
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances, polygons_to_bitmask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from pipeline.data.image_set import Boxes as Truth
from pipeline.data.image_set import Thing
from pipeline.tasks.detection.finetuning import as_detections
from pipeline.tasks.detection.protocol import PROTOCOLS
from pipeline.tasks.detection.scoring import score
from tests.support.sources import write_files
from tests.tasks.detection.conftest import read_dataset

TASKS = ("coco", "lvis", "voc-det")


def annotated(dataset):
    return [sample.boxes for sample in dataset.val.samples()]


def scored(task, images, detections, classes, frequencies=()):
    protocol = PROTOCOLS[task]
    return score(protocol.evaluator, images, detections, classes, frequencies, masks=protocol.masks)


def as_found(record, things, scores):
    """What a detector would return."""
    boxes = torch.tensor([thing.box for thing in things]).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    labels = torch.tensor([thing.label for thing in things], dtype=torch.int64)
    found = Instances((1, 1), pred_boxes=Boxes(boxes), pred_classes=labels, scores=scores)
    if things and things[0].mask:
        masks = [polygons_to_bitmask(thing.mask, *record.size[::-1]) for thing in things]
        found.pred_masks = torch.from_numpy(np.stack(masks))
    return found


def scores_of(task, dataset, detect):
    detections = []
    for position, record in enumerate(annotated(dataset)):
        things = detect(record)
        found = as_found(record, things, torch.linspace(1, 0.5, len(things)))
        detections += as_detections(PROTOCOLS[task], found, record, position)
    return scored(task, annotated(dataset), detections, dataset.classes, dataset.frequencies)


def truth(record):
    return [thing for thing in record.things if not thing.crowd]


def generated(scenes, task):
    return read_dataset(task, scenes("voc" if task == "voc-det" else "coco", 24))


@pytest.mark.parametrize(
    ("kind", "metric", "known"), [("bbox", "box_AP", 50.5), ("segm", "mask_AP", 32.0)]
)
def test_cocos_example_detections_get_their_known_scores(real_data, tmp_path, kind, metric, known):
    folder = real_data("coco_scores")
    file = folder / "instances_val2014_100.json"
    results = folder / f"instances_val2014_fake{kind}100_results.json"
    official = COCO(file)
    loaded = official.loadRes(str(results))  # which gives boxes masks, and masks boxes
    images, labels = sorted(official.imgs), sorted(official.cats)
    detections = [
        {
            "image_id": images.index(each["image_id"]),
            "category_id": labels.index(each["category_id"]),
            "bbox": list(each["bbox"]),
            "segmentation": loaded.annToRLE(each),
            "score": each["score"],
        }
        for each in loaded.dataset["annotations"]
    ]
    annotations = {
        f"annotations/instances_{s}2017.json": file.read_text() for s in ("train", "val")
    }
    empty = {
        f"{s}2017/{each['file_name']}": b""
        for s in ("train", "val")
        for each in official.imgs.values()
    }
    dataset = read_dataset("coco", write_files(tmp_path, annotations | empty))
    ours = scored("coco", annotated(dataset), detections, dataset.classes).metrics
    assert ours[metric] == pytest.approx(known, abs=0.05)

    evaluation = COCOeval(official, loaded, kind)
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    three = [ours[metric + overlap] for overlap in ("", "50", "75")]
    assert three == pytest.approx(100 * evaluation.stats[:3], abs=1e-6)


@pytest.mark.parametrize("task", TASKS)
def test_real_ground_truth_scores_100(real_root, task):
    scores = scores_of(task, read_dataset(task, real_root(task)), truth)
    assert set(scores.metrics.values()) == {100}
    assert {ap for own in scores.by_class.values() for ap in own.values()} == {100}


@pytest.mark.parametrize("task", TASKS)
def test_generated_ground_truth_scores_100(scenes, task):
    assert set(scores_of(task, generated(scenes, task), truth).metrics.values()) == {100}


@pytest.mark.parametrize("task", TASKS)
def test_no_detections_score_0(scenes, task):
    scores = scores_of(task, generated(scenes, task), lambda record: [])
    assert set(scores.metrics.values()) == {0}


@pytest.mark.parametrize("task", TASKS)
def test_boxes_that_overlap_by_two_thirds_pass_at_50_and_fail_at_75(scenes, task):
    def shifted(record):
        return [replace(t, box=(t.box[0] + t.box[2] / 5, *t.box[1:])) for t in record.things]

    metrics = scores_of(task, generated(scenes, task), shifted).metrics
    assert (metrics["box_AP"], metrics["box_AP50"], metrics["box_AP75"]) == (40, 100, 0)


@pytest.mark.filterwarnings("ignore:The 'warn' method")
def test_lvis_scores_equal_those_of_one_evaluation_by_its_own_package(real_root, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", logging.root.handlers[:])  # lvis adds its own
    monkeypatch.setitem(vars(np), "float", float)  # which lvis uses, and NumPy has removed
    from lvis import LVISEval

    root, random = real_root("lvis"), np.random.default_rng(0)
    dataset = read_dataset("lvis", root)
    records, ours, unfiltered = annotated(dataset), [], []
    labels = [thing.label for record in records for thing in record.things]

    def roughly(thing, record):
        shift = random.normal(0, 0.08, 2) * thing.box[2:]
        label = random.choice([thing.label] * 3 + [random.choice(labels), *record.absent[:1]])
        mask = [(polygon.reshape(-1, 2) + shift).ravel() for polygon in thing.mask]
        return Thing(int(label), (*(thing.box[:2] + shift), *thing.box[2:]), mask)

    for position, record in enumerate(records):
        things = [roughly(thing, record) for thing in record.things for _ in range(2)]
        confidence = torch.from_numpy(np.sort(random.random(len(things)))[::-1].copy())
        found = as_found(record, things, confidence)
        ours += as_detections(PROTOCOLS["lvis"], found, record, position)
        unfiltered += as_detections(PROTOCOLS["coco"], found, record, position)
    assert len(ours) < len(unfiltered)
    metrics = scored("lvis", records, ours, dataset.classes, dataset.frequencies).metrics

    file = root / "lvis_v0.5_val.json"
    content = json.loads(file.read_text())
    images, classes = (sorted(e["id"] for e in content[part]) for part in ("images", "categories"))
    for kind, iou_type, field in (("box", "bbox", "bbox"), ("mask", "segm", "segmentation")):
        results = [
            {"image_id": images[d["image_id"]], "category_id": classes[d["category_id"]]}
            | {"score": d["score"], field: d[field]}
            for d in unfiltered
        ]
        evaluation = LVISEval(str(file), results, iou_type)
        evaluation.run()
        names = {"": "", "50": "50", "75": "75", "_rare": "r", "_common": "c", "_frequent": "f"}
        for own, theirs in names.items():
            assert metrics[f"{kind}_AP{own}"] == pytest.approx(
                100 * evaluation.results[f"AP{theirs}"]
            )
        assert 5 < metrics[f"{kind}_AP"] < 95


@pytest.mark.parametrize(
    ("other", "expected"),
    [({}, 100), ({"absent": (0,)}, 50), ({"partly_labelled": (0,), "absent": (0,)}, 100)],
)
def test_lvis_counts_a_false_detection_only_where_its_class_is_fully_annotated(other, expected):
    box, size = (10, 10, 20, 20), (40, 40)
    images = [Truth((Thing(0, box, area=400),), size), Truth(size=size, **other)]
    found = [{"image_id": n, "category_id": 0, "bbox": list(box), "score": n} for n in range(2)]
    precisions = PROTOCOLS["lvis"].evaluator(images, found, False)
    assert 100 * precisions[0].mean() == pytest.approx(expected)


def test_a_class_with_nothing_to_find_is_left_out_of_the_mean():
    box = 10, 10, 20, 20
    records = [Truth((Thing(0, box), Thing(1, box, difficult=True))), Truth()]
    found = [{"image_id": 0, "category_id": n, "bbox": box, "score": 1} for n in range(3)]
    scores = scored("voc-det", records, found, ("found", "difficult", "absent"))
    assert scores.by_class == {"found": {"box_AP": 100, "box_AP50": 100}}
    assert scores.metrics["box_AP"] == 100


@pytest.mark.parametrize("task", TASKS)
def test_evaluation_images_without_objects_give_no_score(scenes, task):
    dataset = generated(scenes, task)
    first = annotated(dataset)[0]
    detections = as_detections(
        PROTOCOLS[task], as_found(first, first.things[:1], torch.ones(1)), first, 0
    )
    empty = [replace(first, things=())]
    scores = scored(task, empty, detections, dataset.classes, dataset.frequencies)
    assert set(scores.metrics.values()) == {None}
