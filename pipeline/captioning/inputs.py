"""The images to caption, from files, folders or a dataset, as batches of centre crops."""

import logging
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from pipeline.config import DataConfig
from pipeline.data.augment import centre_view
from pipeline.data.images import IMAGE_SUFFIXES, BadImageError, as_rgb, decode, require_file_size
from pipeline.data.shards.reader import Reader
from pipeline.data.shards.subset import Subset
from pipeline.data.sources.names import find_file, is_litter
from pipeline.errors import UsageError, first_few, without_secrets
from pipeline.storage import Location, explained_access
from pipeline.train.loader import load_ahead
from pipeline.train.world import World

log = logging.getLogger(__name__)

READS_AT_ONCE = 4

Given = str | os.PathLike[str] | Image.Image


@dataclass(frozen=True)
class Input:
    label: str
    """For people: the path as they wrote it."""
    name: str
    """Within the folder or the dataset, as annotation files write it."""
    load: Callable[[], Image.Image]
    """Raises BadImageError."""
    image_id: int | str | None = None
    """Where a dataset's annotations gave it one."""


Loaded = tuple[int, np.ndarray | str]
"""An input's position, with its crop or with why it has none."""


def given_inputs(given: Iterable[Given]) -> list[Input]:
    inputs = []
    for number, each in enumerate(given):
        if isinstance(each, Image.Image):
            inputs.append(Input(f"image-{number}", f"image-{number}", partial(_from_memory, each)))
        else:
            inputs += _at(os.fspath(each))
    return inputs


def subset_inputs(subset: Subset, data: DataConfig) -> list[Input]:
    reader = Reader(subset, data)
    return [
        Input(row["source"], row["source"], partial(reader.image, place), row["image_id"])
        for place, row in enumerate(subset.index_rows())
    ]


def crops(
    inputs: Sequence[Input], batches: Sequence[range], data: DataConfig, world: World
) -> Iterator[list[Loaded]]:
    def crop(position: int) -> Loaded:
        try:
            return position, centre_view(inputs[position].load(), data).pixels
        except BadImageError as error:
            return position, str(error)

    def build(positions: range) -> list[Loaded]:
        with ThreadPoolExecutor(READS_AT_ONCE) as readers:
            return list(readers.map(crop, positions))

    return load_ahead(build, batches, world, data.loader_workers)


def _at(path: str) -> list[Input]:
    place = Location.parse(path)
    with explained_access(place, "read"):
        if place.relative and not (place.is_file() or place.is_folder()):
            place = find_file(Location(place.base), place.relative) or place
        if place.is_file():
            return [_file_input(place, path, place.name, place.size())]
        if not place.is_folder():
            raise UsageError(f"There is no file or folder {place}. Check the path.")
        sizes = place.files()
    visible = [name for name in sizes if not is_litter(name)]
    images = [name for name in visible if name.lower().endswith(IMAGE_SUFFIXES)]
    if not images:
        raise UsageError(
            f"{place} holds no images ({', '.join(IMAGE_SUFFIXES)}). Name another folder, or a "
            "sharded dataset with --data."
        )
    if others := [name for name in visible if not name.lower().endswith(IMAGE_SUFFIXES)]:
        log.warning("Left out of %s, as not named like images: %s.", place, first_few(others, 3))
    return [
        _file_input(place / name, posixpath.join(without_secrets(path), name), name, sizes[name])
        for name in images
    ]


def _file_input(file: Location, label: str, name: str, size: int) -> Input:
    # A file's name need not be valid text, and what is printed must.
    label, name = (text.encode(errors="replace").decode() for text in (label, name))
    return Input(without_secrets(label), name, partial(_from_file, file, size))


def _from_file(file: Location, size: int) -> Image.Image:
    require_file_size(size)
    try:
        content = file.read_bytes()
    except OSError as error:
        raise BadImageError(f"cannot be read: {error.strerror or error}") from error
    return decode(content)


def _from_memory(image: Image.Image) -> Image.Image:
    return as_rgb(image.copy())
