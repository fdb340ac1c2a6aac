"""The images that a model runs on, from files, folders or a dataset, as batches of centre crops."""

import json
import logging
import math
import os
import posixpath
import re
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipeline.config import DataConfig
from pipeline.data.external_sort import ExternalSorter
from pipeline.data.images.augment import centre_view
from pipeline.data.images.decoding import (
    IMAGE_SUFFIXES,
    BadImageError,
    as_rgb,
    decode,
    require_file_size,
    undeclared_span,
)
from pipeline.data.images.value_range import SAMPLED_IMAGES, Scaling, ValueRange
from pipeline.data.shards.reader import Reader
from pipeline.data.shards.subset import Subset
from pipeline.data.sources.coco import entries, read_json
from pipeline.data.sources.paths import find_file, is_junk_file, path_key
from pipeline.errors import PipelineError, UsageError, shortened_list, without_secrets
from pipeline.io.storage import Location, access_errors
from pipeline.runs.folder import RunRecord
from pipeline.train.device import without_tf32
from pipeline.train.loader import load_batches
from pipeline.train.world import World

log = logging.getLogger(__name__)

READS_AT_ONCE = 4

Given = str | os.PathLike[str] | Image.Image

ImageId = int | str

_COCO_NAME = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{1,15})", re.ASCII)


@dataclass(frozen=True)
class Input:
    """One image, which is loaded on demand."""

    label: str
    """The path as the user wrote it, for output."""
    name: str
    """The path within the folder or the dataset, as annotation files write it."""
    read: Callable[[], bytes | Image.Image]
    """Returns the file's bytes or a copy of the caller's image, or raises BadImageError."""
    image_id: int | str | None = None
    """The id from a dataset's annotations, if any."""

    def load(self, scaling: Scaling = None) -> Image.Image:
        """Returns the image as 8-bit RGB, or raises BadImageError."""
        image = self.read()
        return decode(image, scaling) if isinstance(image, bytes) else as_rgb(image, scaling)


Loaded = tuple[int, np.ndarray | str]
"""An input's position, with its crop or the reason why it cannot be read."""


@dataclass(frozen=True)
class BatchOutput:
    """A model's output for one batch of inputs."""

    positions: list[int]
    """The inputs that could be read."""
    rows: np.ndarray
    """One row of float32 for each of those."""
    unreadable: dict[int, str]
    """The other inputs, each with the reason."""

    def __len__(self) -> int:
        return len(self.positions) + len(self.unreadable)


def validation_view(record: RunRecord) -> DataConfig:
    """Returns the image size, crop and value range that a run's head was validated with."""
    return DataConfig(
        image_size=record.settings["data.image_size"],
        eval_crop=record.settings["data.eval_crop"],
        value_range=tuple(record.about.get("value_range", ())),
    )


class ListedInputs(Sequence[Input]):
    """An input for each file, each image below a folder, and each Pillow image.

    The names are kept in a temporary file, so that millions of images take little memory.
    """

    def __init__(self, given: Iterable[Given]) -> None:
        self._roots: list[Input | tuple[Location, str]] = []
        self._offsets = array("q", [0])
        self._rows = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._rows.close)
        for number, each in enumerate(given):
            if isinstance(each, Image.Image):
                self._roots.append(Input(f"image-{number}", f"image-{number}", each.copy))
                self._add_row("", None)
            else:
                self._add_path(os.fspath(each))
        self._rows.flush()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: int) -> Input: ...

    @overload
    def __getitem__(self, index: slice) -> list[Input]: ...

    def __getitem__(self, index: int | slice) -> Input | list[Input]:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[each] for each in position]
        start, end = self._offsets[position : position + 2]
        number, name, size = json.loads(os.pread(self._rows.fileno(), end - start, start))
        if isinstance(root := self._roots[number], Input):
            return root
        folder, label = root
        return _file_input(folder / name, posixpath.join(label, name), name, size)

    def _add_path(self, path: str) -> None:
        """Adds one file, or all images below a folder."""
        place = Location.parse(path)
        with access_errors(place, "read"):
            if place.relative and not (place.is_file() or place.is_folder()):
                place = find_file(Location(place.base), place.relative) or place
            if place.is_file():
                self._roots.append(_file_input(place, path, place.name, place.size()))
                self._add_row("", None)
            elif place.is_folder():
                self._roots.append((place, without_secrets(path)))
                for name, size in images_below(place):
                    self._add_row(name, size)
            else:
                raise UsageError(f"There is no file or folder {place}. Check the path.")

    def _add_row(self, name: str, size: int | None) -> None:
        """Adds an input that belongs to the latest root."""
        row = json.dumps([len(self._roots) - 1, name, size]).encode()
        self._offsets.append(self._offsets[-1] + self._rows.write(row))


def inputs_from_paths(given: Iterable[Given]) -> list[Input]:
    """Returns `ListedInputs` as a list, which takes about a kilobyte of memory for each image."""
    return list(ListedInputs(given))


def inputs_from_subset(subset: Subset, data: DataConfig) -> list[Input]:
    """Returns an input for each sample of a sharded dataset."""
    reader = Reader(subset, data)
    return [
        Input(row["source"], row["source"], partial(reader.file, place), row["image_id"])
        for place, row in enumerate(subset.index_rows())
    ]


def sample_spans(inputs: Sequence[Input]) -> list[ValueRange]:
    """Returns the spans of the images that need a value range, in an even sample of the inputs."""
    jpeg = (each.name.lower().endswith((".jpg", ".jpeg")) for each in inputs)
    candidates, spans = np.flatnonzero(~np.fromiter(jpeg, bool)), []
    for position in candidates[:: math.ceil(len(candidates) / SAMPLED_IMAGES) or 1].tolist():
        with suppress(BadImageError):  # it is reported when its turn comes
            spans.append(undeclared_span(inputs[position].read()))
    return list(filter(None, spans))


def crops(
    inputs: Sequence[Input],
    batches: Sequence[range],
    data: DataConfig,
    world: World,
    scaling: Scaling = None,
    whole_pixels: bool = False,
) -> Iterator[list[Loaded]]:
    """Yields each batch's centre crops, with the reason in place of an unreadable image."""

    def crop(position: int) -> Loaded:
        try:
            return position, centre_view(inputs[position].load(scaling), data, whole_pixels).pixels
        except BadImageError as error:
            return position, str(error)

    def build(positions: range) -> list[Loaded]:
        with ThreadPoolExecutor(READS_AT_ONCE) as readers:
            return list(readers.map(crop, positions))

    return load_batches(build, batches, world, data.loader_workers)


def batch_outputs(
    model: Callable[[Tensor], Tensor],
    inputs: Sequence[Input],
    batch_size: int,
    data: DataConfig,
    world: World,
    scaling: Scaling = None,
    whole_pixels: bool = False,
) -> Iterator[BatchOutput]:
    """Runs a model on the inputs' centre crops, and yields each batch's output.

    `model` maps uint8 pixels (images, height, width, 3) on the device to (images, outputs).
    """
    batches = world.batches_of(len(inputs), batch_size)
    for batch in crops(inputs, batches, data, world, scaling, whole_pixels):
        unreadable = {position: crop for position, crop in batch if isinstance(crop, str)}
        read = {position: crop for position, crop in batch if not isinstance(crop, str)}
        rows = np.zeros((0, 0), np.float32)
        if read:
            pixels = torch.from_numpy(np.stack(list(read.values()))).to(world.device)
            try:
                with torch.no_grad(), without_tf32():
                    rows = model(pixels).float().cpu().numpy()
            except torch.OutOfMemoryError as error:
                raise PipelineError(
                    f"The GPU ran out of memory with a batch of {len(read)} images. Lower "
                    "--batch-size."
                ) from error
        if not np.isfinite(rows).all():
            raise UsageError(
                "The model's output is not finite: its training has diverged, or it overflows in "
                "fp16. Use other weights, or train.precision=fp32."
            )
        yield BatchOutput(list(read), rows, unreadable)


def report_unreadable(image: Input, reason: str) -> dict[str, str]:
    """Warns that an image is left out, and returns its entry for a result's `unreadable`."""
    log.warning("%s is left out: %s.", image.label, reason.rstrip("."))
    return {"image": image.label, "reason": reason}


def images_below(folder: Location) -> Iterable[tuple[str, int | None]]:
    """Returns the sorted paths of a folder's images, with their sizes on remote storage."""
    images, others = ExternalSorter[tuple[str, int | None]](), []
    for name, size in _local_files(folder.path) if folder.is_local else folder.files().items():
        if is_junk_file(name):
            continue
        if name.lower().endswith(IMAGE_SUFFIXES):
            images.add(name, (name, size))
        else:
            others.append(name)
    if not len(images):
        raise UsageError(
            f"{folder} holds no images ({', '.join(IMAGE_SUFFIXES)}). Name another folder. "
            "`virtex embed` and `virtex caption` also take a sharded dataset's name as --data."
        )
    if others:
        listed = shortened_list(sorted(others), 3)
        log.warning("Left out of %s, because they have no image suffix: %s.", folder, listed)
    return images


def _local_files(root: str) -> Iterator[tuple[str, None]]:
    """Yields the paths below a local folder. Follows links, but not one to a folder above it."""

    def warn(error: OSError) -> None:
        log.warning("%s is left out: %s.", error.filename, error.strerror)

    for folder, inner, names in os.walk(root, onerror=warn, followlinks=True):
        here, prefix = Path(folder).resolve(), os.path.join(folder, "")[len(root.rstrip("/")) + 1 :]
        inner[:] = [each for each in inner if not here.is_relative_to((here / each).resolve())]
        yield from ((prefix + name, None) for name in names)


def _file_input(file: Location, label: str, name: str, size: int | None) -> Input:
    """Returns the input for an image file, with a label that is safe to print."""
    # A file's name need not be valid text, and what is printed must.
    label, name = (text.encode(errors="replace").decode() for text in (label, name))
    return Input(without_secrets(label), name, partial(_read_file, file, size))


def _read_file(file: Location, size: int | None) -> bytes:
    """Returns an image file's bytes, or raises BadImageError."""
    try:
        require_file_size(file.size() if size is None else size)
        return file.read_bytes()
    except OSError as error:
        raise BadImageError(f"cannot be read: {error.strerror or error}") from error


def ids_from_names(inputs: Sequence[Input]) -> list[ImageId]:
    """Returns a unique id for each input.

    The id is the dataset's own, the number in a name like COCO's, or else the name.
    """
    ids: list[ImageId] = []
    for each in inputs:
        numbered = _COCO_NAME.fullmatch(PurePosixPath(each.name).stem)
        from_name = int(numbered[1]) if numbered else each.name
        ids.append(from_name if each.image_id is None else each.image_id)
    ids = _replace_duplicates(ids, [each.label for each in inputs])
    return _replace_duplicates(ids, [f"{each.label}#{n}" for n, each in enumerate(inputs)])


def ids_from_annotations(inputs: Sequence[Input], file: Location) -> list[ImageId]:
    """Returns each input's id in a COCO annotation file.

    An input is matched by the whole `file_name`, or else by its last part if only one image has
    that.
    """
    whole: dict[str, list[ImageId]] = {}
    last: dict[str, list[ImageId]] = {}
    for image in entries(file, read_json(file), "images", "id", "file_name"):
        path = _comparable_path(str(image["file_name"]))
        whole.setdefault(str(path), []).append(image["id"])
        last.setdefault(path.name, []).append(image["id"])
    paths = [_comparable_path(each.name) for each in inputs]
    found = [whole.get(str(path)) or last.get(path.name, []) for path in paths]
    uses = Counter(str(key) for own in found for key in own)
    if unmatched := [
        each.label
        for each, own in zip(inputs, found, strict=True)
        if len(own) != 1 or uses[str(own[0])] > 1
    ]:
        raise UsageError(
            f'{file} has no entry of its own in "images" for {shortened_list(unmatched)}. '
            "Give the annotation file of these images, or leave them out."
        )
    return [own[0] for own in found]


def _comparable_path(name: str) -> PurePosixPath:
    """Returns a file name as a normalised path, for matching."""
    return PurePosixPath(path_key(name))


def _replace_duplicates(ids: list[ImageId], instead: list[str]) -> list[ImageId]:
    """Replaces each id that occurs more than once by the corresponding item of `instead`."""
    counts = Counter(map(str, ids))
    return [
        key if counts[str(key)] == 1 else other for key, other in zip(ids, instead, strict=True)
    ]
