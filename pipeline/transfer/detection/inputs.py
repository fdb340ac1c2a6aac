"""From a record to what detectron2's models take: a resized image and its targets."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from detectron2.data import detection_utils, transforms
from detectron2.structures import BoxMode, Instances
from PIL import Image

from pipeline.config import DetectionConfig
from pipeline.data.images import BadImageError, decode
from pipeline.data.sources.names import find_file
from pipeline.errors import UsageError
from pipeline.storage import Location
from pipeline.transfer.detection.dataset import Record, Thing

Input = dict[str, Any]


def read_image(record: Record) -> Image.Image:
    """The pixels as stored, unless the annotated size shows that they were turned upright first."""
    try:
        content = _content(record.file)
        image = decode(content, upright=False)
    except (FileNotFoundError, PermissionError, IsADirectoryError, BadImageError) as error:
        reason = error if isinstance(error, BadImageError) else "it cannot be opened"
        raise UsageError(
            f"{record.file}: {reason}. Replace the image, and repeat the command to resume."
        ) from error
    annotated = record.size or record.seen_as
    if image.size != annotated and image.size[::-1] == annotated:
        with suppress(BadImageError):
            if (upright := decode(content)).size == annotated:
                return upright
    if record.size is None or image.size == record.size:
        return image
    raise UsageError(
        f"{record.file} is {image.width}×{image.height}, and its annotations are for "
        f"{record.size[0]}×{record.size[1]}. Replace the image, and repeat the command to resume."
    )


def _content(file: Location) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return (find_file(Location(file.base), file.relative) or file).read_bytes()


def training_input(
    record: Record, detection: DetectionConfig, flip: float, random: np.random.Generator
) -> Input:
    image = read_image(record)
    resize = _resize(image, int(random.choice(detection.short_sides)), detection.max_long_side)
    flips = [transforms.HFlipTransform(resize.new_w)] if random.random() < flip else []
    transform = transforms.TransformList([resize, *flips])
    targets = _targets(record.things, transform, (resize.new_h, resize.new_w))
    return {"image": _pixels(image, transform), "instances": targets}


def evaluation_input(record: Record, detection: DetectionConfig) -> Input:
    """Detections come back in the coordinates of `height` and `width`."""
    image = read_image(record)
    resize = _resize(image, detection.test_short_side, detection.max_long_side)
    return {"image": _pixels(image, resize), "height": image.height, "width": image.width}


def _resize(image: Image.Image, short_side: int, max_long_side: int) -> Any:
    height, width = transforms.ResizeShortestEdge.get_output_shape(
        image.height, image.width, short_side, max_long_side
    )
    return transforms.ResizeTransform(image.height, image.width, max(height, 1), max(width, 1))


def _pixels(image: Image.Image, transform: Any) -> torch.Tensor:  # (3, height, width), uint8
    return torch.from_numpy(transform.apply_image(np.asarray(image)).transpose(2, 0, 1).copy())


def _targets(things: Sequence[Thing], transform: Any, shape: tuple[int, int]) -> Instances:
    annotations = []
    for thing in things:
        plain: dict[str, Any] = {
            "bbox": list(thing.box),
            "bbox_mode": BoxMode.XYWH_ABS,
            "category_id": thing.label,
        }
        if isinstance(thing.mask, list):  # copied, as transforms change polygons in place
            plain["segmentation"] = [polygon.copy() for polygon in thing.mask]
        elif thing.mask:
            plain["segmentation"] = thing.mask
        annotations.append(detection_utils.transform_instance_annotations(plain, transform, shape))
    as_pixels = any(isinstance(thing.mask, dict) for thing in things)
    targets = detection_utils.annotations_to_instances(
        annotations, shape, "bitmask" if as_pixels else "polygon"
    )
    return detection_utils.filter_empty_instances(targets)
