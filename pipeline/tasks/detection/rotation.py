"""Moves the annotations of an image that is stored on its side into its upright pixels."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from PIL import Image
from pycocotools import mask as run_lengths

from pipeline.data.images.metadata import turn_upright
from pipeline.tasks.detection.dataset import Record, Thing

QUARTER_TURNS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}
"""By EXIF orientation: whether x and y run backwards, once the two have been swapped."""


def upright_things(record: Record, stored: tuple[int, int], orientation: int) -> tuple[Thing, ...]:
    """Returns a record's objects, annotated for the `stored` size, in the upright image."""
    upright, stretched = stored[::-1], record.frame == "stretched"

    def move(points: np.ndarray) -> np.ndarray:  # (points, 2)
        if stretched:
            return points * np.divide(upright, stored)
        return np.where(QUARTER_TURNS[orientation], upright - points[:, ::-1], points[:, ::-1])

    def move_pixels(mask: Image.Image) -> Image.Image:
        if stretched:
            return mask.resize(upright, Image.Resampling.NEAREST)
        return turn_upright(mask, orientation)

    return tuple(_moved(thing, move, move_pixels) for thing in record.things)


def _moved(
    thing: Thing,
    move: Callable[[np.ndarray], np.ndarray],
    move_pixels: Callable[[Image.Image], Image.Image],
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
