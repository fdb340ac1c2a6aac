"""Running the detector over the evaluation images, each rank over its share."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import Instances

from pipeline.config import Config
from pipeline.progress import progress_bar
from pipeline.train.loader import load_ahead
from pipeline.train.world import World
from pipeline.transfer.detection.dataset import Record
from pipeline.transfer.detection.detector import Detector
from pipeline.transfer.detection.evaluators import Detection, judged_classes
from pipeline.transfer.detection.inputs import evaluation_input, read_image
from pipeline.transfer.detection.pictures import draw

LVIS_MAX_DETECTIONS = 300


@torch.no_grad()
def predict(
    task: str,
    detector: Detector,
    records: Sequence[Record],
    classes: Sequence[str],
    config: Config,
    world: World,
) -> tuple[list[Detection], list[bytes]]:
    """The detections of all ranks, and pictures of the first images.

    One image at a time and in fp32, so that no score depends on padding or on the hardware.
    """
    own = world.share_of(len(records))
    inputs = load_ahead(
        lambda position: evaluation_input(records[position], config.detection),
        own,
        world,
        config.data.loader_workers,
    )
    detections, pictures = [], []
    # The leader's pace stands for that of all ranks.
    bar = progress_bar("Detecting", len(own)) if world.leads else nullcontext(lambda _: None)
    with bar as advance:
        for position, each in zip(own, inputs, strict=True):
            found, record = detector.inference([each])[0]["instances"], records[position]
            if position < config.detection.pictures:
                pictures.append(draw(read_image(record), found.to("cpu"), classes))
            detections += as_detections(task, found, record, position)
            advance(1)
    shares = world.gather((detections, pictures))
    return [d for some, _ in shares for d in some], [p for _, some in shares for p in some]


def as_detections(task: str, found: Instances, record: Record, position: int) -> list[Detection]:
    """`found` is best first."""
    if task == "lvis":  # what its evaluator would ignore need not be encoded and sent
        found, judged = found[:LVIS_MAX_DETECTIONS], list(judged_classes(record))
        found = found[torch.isin(found.pred_classes, found.pred_classes.new_tensor(judged))]
    return list(instances_to_coco_json(found.to("cpu"), position))
