"""Reads an annotated image, so that its objects meet its pixels whatever its EXIF rotation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
from PIL import Image
from pycocotools import mask as run_lengths

from pipeline.data.image_set import Boxes, Sample, Thing
from pipeline.data.images.decoding import BadImageError
from pipeline.data.images.metadata import orientation_of, remove_metadata, turn_upright
from pipeline.data.images.preprocessing import Preprocessing
from pipeline.errors import UsageError
from pipeline.io.storage import Location

QUARTER_TURNS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}
"""By EXIF orientation: whether x and y run backwards, once the two have been swapped."""

_REPLACE_IMAGE = (
    "Replace the image, and repeat the command. Changed images make a new run, so if you gave "
    "--name, give another."
)


def read_image(sample: Sample, preprocessing: Preprocessing) -> Image.Image:
    """Decodes a sample's image in the orientation that its annotations refer to.

    That is the stored orientation, unless the annotated size shows that the EXIF rotation was
    applied first.
    """
    boxes = sample.boxes
    with _unreadable_errors(sample.file):
        image = preprocessing.decode(content := sample.read(), upright=False)
    annotated = boxes.size or boxes.seen_as
    if image.size != annotated and image.size[::-1] == annotated:
        with suppress(BadImageError):
            if (upright := preprocessing.decode(content)).size == annotated:
                return upright
    if boxes.size is None or image.size == boxes.size:
        return image
    raise _wrong_size_error(sample.file, image, boxes.size)


def read_annotated(sample: Sample, preprocessing: Preprocessing) -> tuple[Image.Image, Sample]:
    """Returns a sample's image, and the sample with its objects in that image's pixels."""
    if (boxes := sample.boxes).frame == "stored":
        return read_image(sample, preprocessing), sample
    annotated, things = boxes.size or boxes.seen_as, boxes.things
    with _unreadable_errors(sample.file):
        content = sample.read()
        assert isinstance(content, bytes)
        image = preprocessing.decode(content)
        if boxes.frame == "fractions":
            things = tuple(_moved(t, lambda points: points * image.size) for t in things)
        elif annotated and annotated != image.size:
            stored = preprocessing.decode(content, upright=False)
            if stored.size == annotated:
                orientation = remove_metadata(content)[1] or orientation_of(stored)
                if orientation not in QUARTER_TURNS:
                    raise _wrong_size_error(sample.file, image, annotated)
                things = _upright_things(boxes, annotated, orientation)
            elif boxes.size or not all(_lies_within(thing, image.size) for thing in things):
                raise _wrong_size_error(sample.file, image, annotated)
    return image, replace(sample, boxes=replace(boxes, things=things, size=image.size))


def _lies_within(thing: Thing, size: tuple[int, int]) -> bool:
    """True if a box ends at most a tenth of the image's side past its edge."""
    left, top, width, height = thing.box
    return left + width <= 1.1 * size[0] and top + height <= 1.1 * size[1]


def _wrong_size_error(file: Location, image: Image.Image, annotated: tuple[int, int]) -> UsageError:
    """Returns the error for an image whose annotations were made at another size."""
    return UsageError(
        f"{file} is {image.width}×{image.height}, and its annotations are for "
        f"{annotated[0]}×{annotated[1]}. {_REPLACE_IMAGE}"
    )


@contextmanager
def _unreadable_errors(file: Location) -> Iterator[None]:
    """Turns a failure to open or decode the image inside the block into a UsageError."""
    try:
        yield
    except BadImageError as error:
        raise UsageError(f"{file}: {error}. {_REPLACE_IMAGE}") from error


def _upright_things(boxes: Boxes, stored: tuple[int, int], orientation: int) -> tuple[Thing, ...]:
    """Returns the objects, annotated for the `stored` size, in the upright image."""
    upright, stretched = stored[::-1], boxes.frame == "stretched"

    def move(points: np.ndarray) -> np.ndarray:  # (points, 2)
        if stretched:
            return points * np.divide(upright, stored)
        return np.where(QUARTER_TURNS[orientation], upright - points[:, ::-1], points[:, ::-1])

    def move_pixels(mask: Image.Image) -> Image.Image:
        if stretched:
            return mask.resize(upright, Image.Resampling.NEAREST)
        return turn_upright(mask, orientation)

    return tuple(_moved(thing, move, move_pixels) for thing in boxes.things)


def _moved(
    thing: Thing,
    move: Callable[[np.ndarray], np.ndarray],
    move_pixels: Callable[[Image.Image], Image.Image] = lambda mask: mask,
) -> Thing:
    """Returns an object with its box and polygons moved as points, or its mask as pixels."""
    corners, mask = move(thing.outline[0].reshape(-1, 2)), thing.mask
    (left, top), (width, height) = corners.min(0).tolist(), np.ptp(corners, axis=0).tolist()
    if isinstance(mask, list):
        mask = [move(polygon.reshape(-1, 2)).reshape(-1) for polygon in mask]
    elif mask:
        pixels = move_pixels(Image.fromarray(run_lengths.decode(mask)))
        mask = dict(run_lengths.encode(np.asfortranarray(pixels)))
    return replace(thing, box=(left, top, width, height), mask=mask)
