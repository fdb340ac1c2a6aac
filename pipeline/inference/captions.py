"""Captions images with a finished run, for both the command and the Python function."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pipeline.config import DataConfig
from pipeline.data.images.value_range import ValueRange, choose_range, parse_value_range
from pipeline.errors import UsageError
from pipeline.inference.captioner import (
    Caption,
    Captioner,
    Search,
    load_captioner,
    require_captioner,
)
from pipeline.inference.gallery import Gallery
from pipeline.inference.inputs import (
    Input,
    Loaded,
    crops,
    ids_from_annotations,
    ids_from_names,
    report_unreadable,
    sample_spans,
    validation_view,
)
from pipeline.io.progress import progress_bar
from pipeline.io.storage import Location
from pipeline.runs.folder import RunFolder
from pipeline.train.world import World

MAX_BATCH_SIZE = 1024


@dataclass(frozen=True)
class Request:
    """The options of one captioning call."""

    search: Search
    batch_size: int
    attention: Location | None = None
    """The folder for attention pictures."""
    ids: Location | None = None
    """A COCO annotation file to take the image ids from."""
    value_range: ValueRange | None = None
    """Replaces the run's own."""

    def __post_init__(self) -> None:
        require_batch_size(self.batch_size)


def require_batch_size(size: int) -> None:
    """Raises UsageError if `--batch-size` is out of range."""
    if not 1 <= size <= MAX_BATCH_SIZE:
        raise UsageError(f"The batch size cannot be {size}. Use 1 to {MAX_BATCH_SIZE}.")


def data_config_of(run: RunFolder) -> DataConfig:
    """Returns the run's validation crop and value range, or raises if the run cannot caption."""
    require_captioner(run)
    record = run.record()
    assert record
    return validation_view(record)


def caption_inputs(
    run: RunFolder, data: DataConfig, inputs: Sequence[Input], request: Request
) -> dict[str, Any]:
    """Captions the inputs, and returns what `virtex caption --json` prints.

    Runs in fp32 on every device, so that the batch and the hardware affect the result as little as
    possible.
    """
    ids = ids_from_annotations(inputs, request.ids) if request.ids else ids_from_names(inputs)
    gallery = Gallery(request.attention, run.name) if request.attention else None
    world = World.single_process()
    captioner = load_captioner(run, world.device)
    known = request.value_range or parse_value_range(data.value_range, "data.value_range")
    value_range = choose_range(known, sample_spans(inputs), "the input", "--value-range LOW HIGH")
    positions = world.batches_of(len(inputs), request.batch_size)
    batches = crops(inputs, positions, data, world, value_range)
    rows, unreadable = [], []
    with progress_bar("Captioning", len(inputs)) as advance:
        for each in caption_each(
            captioner, inputs, batches, request.search, attention=gallery is not None
        ):
            image = inputs[each.position].label
            if isinstance(each, UnreadableImage):
                unreadable.append({"image": image, "reason": each.reason})
            else:
                caption = each.caption
                row = {"image": image, "image_id": ids[each.position]}
                if gallery:
                    row["attention"] = str(gallery.add(image, each.pixels, caption))
                rows.append(row | {"caption": caption.text, "log_prob": caption.log_prob})
            advance(1)
    if gallery:
        gallery.write_page()
    return {
        "run": run.name,
        "captions": rows,
        "unreadable": unreadable,
        **({"attention_page": str(gallery.page)} if gallery else {}),
    }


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
