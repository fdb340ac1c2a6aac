"""Random access to a subset's samples."""

import functools
import json
import logging
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
from PIL import Image

from pipeline.config import DataConfig
from pipeline.data.content import InputChangedError
from pipeline.data.images.decoding import BadImageError, decode
from pipeline.data.order import MAX_LANES
from pipeline.data.shards.cache import NodeCache, changed_tar_error, damaged_file_error
from pipeline.data.shards.manifest import Shard
from pipeline.data.shards.subset import IndexRow, Owner, Subset, verify_index
from pipeline.errors import DamagedError, PipelineError
from pipeline.io.storage import Location

log = logging.getLogger(__name__)

MOST_WARNINGS = 20
REPLACEMENT_DISTANCES = (*range(1, 8), *(2**power for power in range(3, 20)))
"""Offsets at which to look for a replacement: in the same shard, then past a damaged range."""

Form = TypeVar("Form")
OtherForm = TypeVar("OtherForm")


@dataclass(frozen=True)
class DecodedSample(Generic[Form]):
    """An image with its name, captions and labels. The image is a file, its pixels or a view."""

    image: Form
    source: str
    captions: list[str]
    labels: list[int]
    """Positions in the subset's classes."""
    replaced: bool = False
    """True if this sample replaces one whose image does not decode."""

    def with_image(self, image: OtherForm) -> "DecodedSample[OtherForm]":
        """Returns this sample with another form of its image."""
        return DecodedSample(image, self.source, self.captions, self.labels, self.replaced)


class UndecodableError(BadImageError):
    """A stored image fails to decode. `source` is its name."""

    def __init__(self, reason: str, source: str) -> None:
        super().__init__(reason)
        self.source = source


class Reader:
    """Reads and decodes any sample of a subset, through the node's cache."""

    def __init__(self, subset: Subset, data: DataConfig) -> None:
        self.subset, self.cache = subset, NodeCache.of(data)
        self._starts = np.cumsum([0, *subset.sizes])
        self._labels = {name: label for label, name in enumerate(subset.classes)}
        self._lines = functools.lru_cache(maxsize=4 * MAX_LANES)(self._read_lines)
        self._warned_of: set[str] = set()

    def __getitem__(self, position: int) -> DecodedSample[Image.Image]:
        return self.read(*self._locate(position))

    def file(self, position: int) -> bytes:
        """Returns the image file at this position, undecoded. It is never replaced."""
        return self._load(*self._locate(position))[1]

    def read(self, part: int, row: int) -> DecodedSample[Image.Image]:
        """Returns a sample. In another tool's tars, an undecodable one is replaced by another."""
        return self.decode_file(self.read_file(part, row), part, row)

    def decode_file(
        self, file: DecodedSample[bytes], part: int, row: int
    ) -> DecodedSample[Image.Image]:
        """Decodes a sample from `read_file`, or replaces it as `read` does."""
        try:
            return self._decode(file)
        except UndecodableError as error:
            shard, owner = self._shard(part)
            if owner.tars_in:
                return self._replacement(int(self._starts[part]) + row, error, owner.tars_in)
            # Our own shards were checked when written, so this one is damaged.
            tar = owner.folder / shard.name
            raise damaged_file_error(tar, f'"{error.source}": {error}') from error

    def read_file(self, part: int, row: int) -> DecodedSample[bytes]:
        """Returns a sample with its image file undecoded. It is never replaced."""
        entry, content = self._load(part, row)
        labels = [self._labels[name] for name in entry["categories"]]
        return DecodedSample(content, entry["source"], entry["captions"], labels)

    def fetch(self, part: int) -> None:
        """Downloads the index and the tar of shard number `part` into the cache, unless local."""
        shard, owner = self._shard(part)
        for folder, file in ((owner.folder, shard.index), (owner.home(shard), shard)):
            if not folder.is_local:
                self.cache.fetch(folder, file)

    def _shard(self, part: int) -> tuple[Shard, Owner]:
        """Returns the shard of a part, and the dataset that holds it."""
        return self.subset.parts[part].shard, self.subset.owner_of(self.subset.parts[part])

    def _replacement(
        self, position: int, error: UndecodableError, tars: Location
    ) -> DecodedSample[Image.Image]:
        """Returns the sample to use in place of an undecodable one.

        The choice depends only on the position, so all ranks and resumed runs agree on it.
        """
        bad = f"{tars}/{error.source}"
        for distance in REPLACEMENT_DISTANCES:
            with suppress(UndecodableError):
                place = self._locate((position + distance) % int(self._starts[-1]))
                other = self._decode(self.read_file(*place))
                if bad not in self._warned_of and len(self._warned_of) < MOST_WARNINGS:
                    self._warned_of.add(bad)
                    log.warning("%s is replaced by %s: %s.", bad, other.source, error)
                return replace(other, replaced=True)
        raise PipelineError(
            f"{bad}: {error}. None of the {len(REPLACEMENT_DISTANCES)} images tried in its place "
            "decodes either. Fix the tars, and shard them again under another name."
        )

    def _locate(self, position: int) -> tuple[int, int]:
        """Returns the part and row at a position in the subset."""
        part = int(np.searchsorted(self._starts, position, side="right")) - 1
        return part, position - int(self._starts[part])

    def _decode(self, file: DecodedSample[bytes]) -> DecodedSample[Image.Image]:
        """Decodes one sample, or raises UndecodableError."""
        try:
            return file.with_image(decode(file.image, self.subset.scaling))
        except BadImageError as error:
            raise UndecodableError(str(error), file.source) from error

    def _load(self, part: int, row: int) -> tuple[IndexRow, bytes]:
        """Returns a sample's index row and its image file. Raises if either has changed."""
        (shard, owner), line = self._shard(part), self.subset.parts[part].rows[row]
        starts, crcs = self._lines(part)
        start, end = starts[line : line + 2].tolist()
        text = self.cache.read(owner.folder, shard.index, start, end - start)
        if zlib.crc32(text) != crcs[line]:
            raise InputChangedError.of(owner.folder)
        entry = json.loads(text)
        try:
            content = self.cache.read(owner.home(shard), shard, entry["offset"], entry["size"])
            if "crc32" in entry and _fastest_crc32()(content) != entry["crc32"]:
                why = f'"{entry["source"]}" fails its checksum'
                raise damaged_file_error(owner.home(shard) / shard.name, why)
        except DamagedError as error:
            if not owner.tars_in:
                raise
            raise changed_tar_error(owner.tars_in / shard.name, owner.folder.name) from error
        return entry, content

    def _read_lines(self, part: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the byte offsets of the rows in a part's index and of its end, and their CRCs.

        The rows stay on disk, because every loader process would otherwise hold an index for each
        lane. The CRCs show if that file is replaced.
        """
        shard, owner = self._shard(part)
        content = self.cache.read(owner.folder, shard.index, 0, shard.index.bytes)
        lines = verify_index(content, shard, owner.folder).splitlines(keepends=True)
        return np.cumsum([0, *map(len, lines)]), np.fromiter(map(zlib.crc32, lines), np.uint32)


@functools.cache
def _fastest_crc32() -> Callable[[bytes], int]:
    """Returns libdeflate's CRC-32, which is several times as fast as zlib's, or else zlib's."""
    with suppress(ImportError):
        import imagecodecs

        if imagecodecs.DEFLATE.available:
            return imagecodecs.deflate_crc32
    return zlib.crc32
