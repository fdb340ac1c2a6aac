"""Tries the detector's settings on one small image, so that a bad one fails before a run does."""

import torch
from detectron2.structures import Boxes, Instances, PolygonMasks

from pipeline.config import DetectionConfig
from pipeline.errors import UsageError, first_few
from pipeline.transfer.detection.detector import Detector
from pipeline.transfer.detection.settings import detector_settings

_SIDE = 64
_RES5_STRIDE = 32


def require_workable(task: str, detection: DetectionConfig) -> None:
    if task != "voc-det" and min(*detection.short_sides, detection.max_long_side) <= _RES5_STRIDE:
        raise UsageError(
            f"An image of {_RES5_STRIDE} pixels leaves BatchNorm a single value in res5. Raise "
            "detection.short_sides and detection.max_long_side above that."
        )
    if not detection.options:
        return
    cfg = detector_settings(task, "resnet18", 2, detection.options)
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.manual_seed(0)
            unused = _train_and_detect(Detector(cfg))
    except Exception as error:  # detectron2 checks its settings with assertions, or not at all
        reason = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(": ")
        raise UsageError(
            f"detectron2 cannot run with detection.options {', '.join(detection.options)} "
            f"({reason}). Mend or remove the option at fault."
        ) from error
    if unused:  # several workers would wait for their gradients
        raise UsageError(
            f"With detection.options {', '.join(detection.options)}, no loss depends on "
            f"{first_few(unused, 3)}. Mend or remove the option at fault."
        )


def _train_and_detect(detector: Detector) -> list[str]:
    """Returns the names of the weights that got no gradient."""
    square = Instances(
        (_SIDE, _SIDE),
        gt_boxes=Boxes(torch.tensor([[8.0, 8.0, 40.0, 40.0]])),
        gt_classes=torch.tensor([0]),
        gt_masks=PolygonMasks([[[8, 8, 40, 8, 40, 40, 8, 40]]]),
    )
    inputs = [{"image": torch.randint(256, (3, _SIDE, _SIDE)), "instances": square}]
    torch.stack(list(detector({"inputs": inputs}).values())).sum().backward()
    with torch.no_grad():
        detector.eval().inference(inputs)
    return [name for name, p in detector.named_parameters() if p.requires_grad and p.grad is None]
