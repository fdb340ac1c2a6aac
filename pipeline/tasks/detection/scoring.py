"""Scores detections by the rules of COCO, LVIS and VOC, with detectron2's and COCO's evaluators.

Each evaluator imports its library only when called.
"""

import io
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.image_set import Boxes, Thing

Detection = dict[str, Any]
"""A COCO result object. `image_id` is the image's position, and `category_id` the label."""
Precisions = dict[int, np.ndarray]
"""By label, the average precision at each IoU threshold."""
Evaluator = Callable[[Sequence[Boxes], Sequence[Detection], bool], Precisions]
"""Returns each class's average precisions: of the masks if given True, else of the boxes."""

LVIS_MAX_DETECTIONS = 300
_FREQUENCIES = {"r": "rare", "c": "common", "f": "frequent"}

IOU_THRESHOLDS = range(50, 100, 5)
"""The thresholds of intersection over union, in percent."""


@dataclass(frozen=True)
class Scores:
    """Average precisions in percent. A value is None if there was no object to find."""

    metrics: dict[str, float | None]
    by_class: dict[str, dict[str, float | None]]
    """`box_AP` and `box_AP50`, and the same of masks, for each class with an object to find."""


def score(
    evaluator: Evaluator,
    truth: Sequence[Boxes],
    detections: Sequence[Detection],
    classes: Sequence[str],
    frequencies: Sequence[str] = (),
    *,
    masks: bool,
) -> Scores:
    """Returns the reported metrics and each class's AP for the detections on these images."""
    metrics: dict[str, float | None] = {}
    by_class: dict[str, dict[str, float | None]] = {}
    for kind in ("box", "mask") if masks else ("box",):
        found = evaluator(truth, detections, kind == "mask")
        metrics[f"{kind}_AP"] = _mean_percent(found.values())
        for overlap in (50, 75):
            column = IOU_THRESHOLDS.index(overlap)
            metrics[f"{kind}_AP{overlap}"] = _mean_percent(row[column] for row in found.values())
        for letter, group in _FREQUENCIES.items() if frequencies else ():
            rows = (row for label, row in found.items() if frequencies[label] == letter)
            metrics[f"{kind}_AP_{group}"] = _mean_percent(rows)
        for label, row in found.items():
            own = {f"{kind}_AP": _mean_percent(row), f"{kind}_AP50": _mean_percent(row[:1])}
            by_class.setdefault(classes[label], {}).update(own)
    return Scores(metrics, by_class)


def _mean_percent(precisions: Iterable[np.ndarray | float]) -> float | None:
    """Returns the mean of the precisions in percent, or None if there are none."""
    values = np.array(list(precisions))
    # Rounded, or VOC's eleven elevenths would come to a hair over 100.
    return round(100 * float(values.mean()), 8) if values.size else None


def coco_precisions(
    truth: Sequence[Boxes], detections: Sequence[Detection], masks: bool
) -> Precisions:
    """Returns each class's average precisions by COCO's rules."""
    from detectron2.evaluation.fast_eval_api import COCOeval_opt

    labels = _scored_labels(truth)
    if not detections or not labels:
        return _zero_precisions(labels)
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval_opt(*_as_coco(truth, detections, labels, masks))
        evaluation.params.areaRng, evaluation.params.maxDets = [[0, np.inf]], [100]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, 0]  # (overlaps, recalls, classes)
    return dict(zip(labels, precision.mean(1).T, strict=True))


def own_precisions(
    truth: Sequence[Boxes], detections: Sequence[Detection], masks: bool
) -> Precisions:
    """Returns each class's average precisions by COCO's rules, for the user's own annotations.

    A difficult object is treated as a crowd region, so finding it is neither right nor wrong. So is
    an object with only a box when masks are scored.
    """

    def scored(thing: Thing) -> Thing:
        if masks and thing.mask is None:
            return replace(thing, crowd=True, mask=thing.outline)
        return replace(thing, crowd=True) if thing.difficult else thing

    truth = [replace(image, things=tuple(map(scored, image.things))) for image in truth]
    return coco_precisions(truth, detections, masks)


def lvis_precisions(
    truth: Sequence[Boxes], detections: Sequence[Detection], masks: bool
) -> Precisions:
    """Returns each class's average precisions by LVIS's rules, which are COCO's with two changes.

    A class is scored only on the images that were checked for it. Where only some of its objects
    are annotated, a detection that matches none is ignored.
    """
    from pycocotools.cocoeval import COCOeval

    # Like LVIS's own evaluator, this passes over objects and detections without an area.
    truth = [replace(each, things=tuple(t for t in each.things if t.area > 0)) for each in truth]
    labels = _scored_labels(truth)
    if not detections or not labels:
        return _zero_precisions(labels)
    checked_on = defaultdict(list)
    for position, image in enumerate(truth):
        for label in verified_classes(image):
            checked_on[label].append(position)
    found = {}
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(*_as_coco(truth, detections, labels, masks))
        params = evaluation.params
        params.areaRng, params.maxDets = [[1e-12, np.inf]], [LVIS_MAX_DETECTIONS]
        for label in labels:  # all at once would visit 24 million pairs of an image and a class
            params.catIds, params.imgIds = [label], checked_on[label]
            evaluation.evaluate()
            for each in filter(None, evaluation.evalImgs):
                if label in truth[each["image_id"]].partly_labelled:
                    each["dtIgnore"] |= each["dtMatches"] == 0
            evaluation.accumulate()
            found[label] = evaluation.eval["precision"][..., 0, 0, 0].mean(1)
    return found


def verified_classes(image: Boxes) -> set[int]:
    """Returns the classes known to be present in an image or absent from it.

    LVIS ignores detections of any other class, because nobody checked the image for it.
    """
    return {*image.absent, *(thing.label for thing in image.things)}


def voc_precisions(
    truth: Sequence[Boxes], detections: Sequence[Detection], masks: bool = False
) -> Precisions:
    """Returns each class's average precisions by VOC 2007's 11-point rule.

    The evaluator reads only local files, so temporary ones are written for it.
    """
    from detectron2.evaluation.pascal_voc_evaluation import parse_rec, voc_eval

    lines = defaultdict(list)
    for each in detections:
        corners = " ".join(map(str, _voc_corners(each["bbox"])))
        lines[each["category_id"]].append(f"{each['image_id']} {each['score']} {corners}\n")
    found = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "images").write_text("\n".join(map(str, range(len(truth)))))
        for position, image in enumerate(truth):
            objects = "".join(map(_voc_object, image.things))
            (folder / f"{position}.xml").write_text(f"<annotation>{objects}</annotation>")
        files = [str(folder / name) for name in ("{}.txt", "{}.xml", "images")]
        for label in _scored_labels(truth):
            (folder / f"{label}.txt").write_text("".join(lines[label]))
            found[label] = np.array(
                [
                    voc_eval(*files, str(label), n / 100, use_07_metric=True)[2]
                    for n in IOU_THRESHOLDS
                ]
            )
    parse_rec.cache_clear()
    return found


def _scored_labels(truth: Sequence[Boxes]) -> list[int]:
    """Returns the labels that have an object that is neither a crowd nor difficult."""
    things = (thing for image in truth for thing in image.things)
    return sorted({thing.label for thing in things if not thing.crowd and not thing.difficult})


def _zero_precisions(labels: Sequence[int]) -> Precisions:
    """Returns precisions of zero, since the evaluators fail on an empty list of detections."""
    return {label: np.zeros(len(IOU_THRESHOLDS)) for label in labels}


def _as_coco(
    truth: Sequence[Boxes], detections: Sequence[Detection], labels: Sequence[int], masks: bool
) -> tuple[Any, Any, str]:
    """Returns the arguments of COCO's evaluators: the annotations, the results and the IoU type."""
    from pycocotools.coco import COCO

    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for position, image in enumerate(truth):
        assert image.size
        width, height = image.size
        images.append({"id": position, "width": width, "height": height})
        empty = {"size": [height, width], "counts": [height * width]}
        for thing in image.things:
            mask = [p.tolist() for p in thing.mask] if isinstance(thing.mask, list) else thing.mask
            annotations.append(
                {
                    "id": len(annotations) + 1,  # to the evaluators, 0 means "no match"
                    "image_id": position,
                    "category_id": thing.label,
                    "bbox": list(thing.box),
                    "segmentation": mask or empty,
                    "area": thing.area,
                    "iscrowd": int(thing.crowd),
                }
            )
    coco = COCO()
    coco.dataset = {"info": {}, "images": images, "annotations": annotations}
    coco.dataset["categories"] = [{"id": label} for label in labels]
    coco.createIndex()
    unused = "bbox" if masks else "segmentation"
    copies = [{key: value for key, value in each.items() if key != unused} for each in detections]
    return coco, coco.loadRes(copies), "segm" if masks else "bbox"


def _voc_corners(box: Sequence[float]) -> tuple[float, ...]:
    """Converts a box from (left, top, width, height) to VOC's corners, which count from 1."""
    left, top, width, height = box
    return left + 1, top + 1, left + width, top + height


def _voc_object(thing: Thing) -> str:
    """Returns an object as an XML element of a VOC annotation."""
    corners = zip(("xmin", "ymin", "xmax", "ymax"), _voc_corners(thing.box), strict=True)
    box = "".join(f"<{name}>{round(value)}</{name}>" for name, value in corners)
    return (
        f"<object><name>{thing.label}</name><pose/><truncated>0</truncated>"
        f"<difficult>{int(thing.difficult)}</difficult><bndbox>{box}</bndbox></object>"
    )
