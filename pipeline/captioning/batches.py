"""Captioning many images, batch by batch. One that cannot be read does not stop the rest."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pipeline.captioning.captioner import Caption, Captioner, Search
from pipeline.captioning.inputs import Input, Loaded

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Captioned:
    position: int
    pixels: np.ndarray
    caption: Caption


@dataclass(frozen=True)
class Unreadable:
    position: int
    reason: str


def caption_each(
    captioner: Captioner,
    inputs: Sequence[Input],
    batches: Iterable[list[Loaded]],
    search: Search,
    *,
    attention: bool = False,
) -> Iterator[Captioned | Unreadable]:
    for batch in batches:
        crops = {}
        for position, crop in batch:
            if isinstance(crop, str):
                log.warning("%s is left out: %s.", inputs[position].label, crop.rstrip("."))
                yield Unreadable(position, crop)
            else:
                crops[position] = np.asarray(crop)
        if crops:
            pixels = torch.from_numpy(np.stack(list(crops.values())))
            captions = captioner.caption(pixels, search, attention=attention)
            yield from map(Captioned, crops, crops.values(), captions)
