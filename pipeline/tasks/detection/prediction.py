"""Runs the detector over the evaluation images, each rank over its share, and draws objects."""

import colorsys
import io
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import Instances
from PIL import Image, ImageDraw
from pycocotools import mask as run_lengths

from pipeline.config import Config
from pipeline.data.images.value_range import Scaling
from pipeline.io.progress import progress_bar
from pipeline.tasks.detection.batches import evaluation_input, read_annotated
from pipeline.tasks.detection.dataset import Detection, Record
from pipeline.tasks.detection.detector import Detector
from pipeline.tasks.detection.protocol import DetectionProtocol
from pipeline.tasks.detection.scoring import verified_classes
from pipeline.train.device import without_tf32
from pipeline.train.loader import load_batches
from pipeline.train.world import World

LVIS_MAX_DETECTIONS = 300

CONFIDENT = 0.5
FEWEST, MOST = 3, 20
"""Limits on the detections drawn. A detector without confident ones still shows its best."""
MIN_LONG_SIDE = 480


@torch.no_grad()
@without_tf32()
def predict(
    protocol: DetectionProtocol,
    detector: Detector,
    records: Sequence[Record],
    classes: Sequence[str],
    config: Config,
    world: World,
    scaling: Scaling = None,
) -> tuple[list[Detection], list[bytes], Sequence[Record]]:
    """Returns all ranks' detections, pictures of the first images, and the records to score by.

    Images are processed one at a time and in fp32, so that no score depends on padding or on the
    hardware.
    """
    own = world.share_of(len(records))
    inputs = load_batches(
        lambda position: evaluation_input(records[position], config.detection, scaling),
        own,
        world,
        config.data.loader_workers,
    )
    detections, pictures, upright = [], [], []
    # Rank 0's progress stands for that of all ranks.
    bar = progress_bar("Detecting", len(own)) if world.is_rank_zero else nullcontext(lambda _: None)
    with bar as advance:
        for position, each in zip(own, inputs, strict=True):
            found, record = detector.inference([each])[0]["instances"], each["record"]
            if position < config.detection.pictures:
                image, _ = read_annotated(records[position], scaling)
                pictures.append(_picture(image, found, classes))
            if record.frame != "stored":
                upright.append(record)
            detections += as_detections(protocol, found, record, position)
            advance(1)
    shares = zip(*world.gather((detections, pictures, upright)), strict=True)
    detections, pictures, upright = (list(chain(*parts)) for parts in shares)
    return detections, pictures, upright or records


def as_detections(
    protocol: DetectionProtocol, found: Instances, record: Record, position: int
) -> list[Detection]:
    """Converts one image's instances, sorted best first, to COCO's results format."""
    if protocol.federated:  # what the evaluator would ignore need not be encoded and sent
        found, judged = found[:LVIS_MAX_DETECTIONS], list(verified_classes(record))
        found = found[torch.isin(found.pred_classes, found.pred_classes.new_tensor(judged))]
    return list(instances_to_coco_json(found.to("cpu"), position))


def _picture(image: Image.Image, found: Instances, classes: Sequence[str]) -> bytes:
    """Returns a JPEG of the image with its best detections, which are sorted best first."""
    shown = min(max(int((found.scores >= CONFIDENT).sum()), FEWEST), MOST)
    file = io.BytesIO()
    draw(image, as_objects(found[:shown], classes), classes).save(file, "JPEG", quality=90)
    return file.getvalue()


def as_objects(
    found: Instances, classes: Sequence[str], category_ids: Sequence[int | str] = ()
) -> list[dict[str, Any]]:
    """Converts instances to the objects that `virtex predict` writes."""
    found, objects = found.to("cpu"), []
    for box, each in zip(
        found.pred_boxes.tensor.tolist(), instances_to_coco_json(found, 0), strict=True
    ):
        label = each["category_id"]
        objects.append(
            {"label": classes[label], "score": each["score"], "box": box}
            | ({"category_id": category_ids[label]} if category_ids else {})
            | ({"segmentation": each["segmentation"]} if "segmentation" in each else {})
        )
    return objects


def draw(
    image: Image.Image, objects: Sequence[Mapping[str, Any]], classes: Sequence[str]
) -> Image.Image:
    """Returns a copy of the image with the objects drawn on it, the first one on top."""
    scale = max(1.0, MIN_LONG_SIDE / max(image.size))  # so that the labels can be read
    picture = image.resize((round(image.width * scale), round(image.height * scale)))
    pen, size = ImageDraw.Draw(picture), max(14, max(picture.size) // 70)
    for each in reversed(objects):
        hue = classes.index(each["label"]) * 0.618 % 1
        colour = tuple(round(255 * c) for c in colorsys.hsv_to_rgb(hue, 0.7, 1))
        if "segmentation" in each:
            tint = Image.fromarray(run_lengths.decode(each["segmentation"]) * 100)
            picture.paste(colour, mask=tint.resize(picture.size))
        box = [scale * value for value in each["box"]]
        pen.rectangle(box, outline=colour, width=size // 7)
        text, corner = f"{each['label']} {each['score']:.0%}", (box[0] + 2, box[1])
        pen.rectangle(pen.textbbox(corner, text, font_size=size), fill=colour)
        pen.text(corner, text, fill="black", font_size=size)
    return picture
