"""Captions images with a finished run, for both the command and the Python function."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pipeline.inference.captioner import (
    Caption,
    Captioner,
    Search,
)
from pipeline.inference.inputs import (
    Input,
    Loaded,
    report_unreadable,
)


@dataclass(frozen=True)
class CaptionedImage:
    """An input's position, crop and generated caption."""

    position: int
    pixels: np.ndarray
    caption: Caption


@dataclass(frozen=True)
class UnreadableImage:
    """The position of an input that cannot be read, with the reason."""

    position: int
    reason: str


def caption_each(
    captioner: Captioner,
    inputs: Sequence[Input],
    batches: Iterable[list[Loaded]],
    search: Search,
    *,
    attention: bool = False,
) -> Iterator[CaptionedImage | UnreadableImage]:
    """Captions batches of crops, and yields a result for each input, readable or not."""
    for batch in batches:
        crops = {}
        for position, crop in batch:
            if isinstance(crop, str):
                report_unreadable(inputs[position], crop)
                yield UnreadableImage(position, crop)
            else:
                crops[position] = np.asarray(crop)
        if crops:
            pixels = torch.from_numpy(np.stack(list(crops.values())))
            captions = captioner.caption(pixels, search, attention=attention)
            yield from map(CaptionedImage, crops, crops.values(), captions)
