"""Writing one shard of image files: a WebDataset tar and its index."""

import io
import json
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pipeline.data.content import Survey
from pipeline.data.images.decoding import BadImageError, encode_for_shard
from pipeline.data.shards.jobs import Receipt, ShardJob, index_row
from pipeline.data.shards.manifest import Shard
from pipeline.data.shards.staging import Staged
from pipeline.data.sources.files import read_image_file, read_in_order
from pipeline.data.sources.listing import Reject, Sample
from pipeline.io.serialization import file_checksum, json_lines
from pipeline.io.storage import Location

EncodedImage = tuple[bytes, str]
"""An image's bytes, and the extension of their type."""
Place = int | Staged
"""Where a sample's image lies: in the source's image folder of this number, or staged."""


@dataclass(frozen=True, kw_only=True)
class WriteShardJob(ShardJob):
    """The job that packs images into one new tar."""

    folders: Mapping[int, Location]
    samples: list[Sample]
    places: list[Place]
    first_key: int
    short_side: int | None

    def images(self) -> Iterator[tuple[Sample, bytes | Reject]]:
        """Yields each sample of the shard with its image's bytes, or with why it is rejected."""
        return ((self.samples[n], content) for n, content in self._read(range(len(self.samples))))

    def _read(self, positions: Iterable[int]) -> Iterator[tuple[int, bytes | Reject]]:
        """Yields each position with its image's bytes, or with why the image is rejected."""

        def read(position: int) -> bytes | Reject:
            if isinstance(place := self.places[position], Staged):
                return place.read(self.dataset.staging)
            return read_image_file(self.folders[place], self.samples[position].source)

        staged = any(isinstance(place, Staged) for place in self.places)
        folders = [*self.folders.values(), *([self.dataset.staging] if staged else [])]
        return read_in_order(min(folders, key=lambda each: each.is_local), read, positions)

    def add_to_survey(self, survey: Survey, position: int, content: bytes | Reject) -> None:
        """Adds an image file to the survey. A staged image is in that of the job that staged it."""
        if isinstance(place := self.places[position], int):
            name = self.samples[position].source
            survey.add_file((place, name) if place else name, content)

    def write(self) -> Receipt:
        """Writes the tar and its index, and returns the receipt."""
        with tempfile.TemporaryDirectory() as scratch:
            return _write(self, Path(scratch) / "shard.tar")

    def survey(self) -> Survey:
        """Hashes the shard's images and samples their pixel values, without storing anything."""
        survey = Survey()
        files = (n for n, place in enumerate(self.places) if isinstance(place, int))
        for position, content in self._read(files):
            self.add_to_survey(survey, position, content)
        return survey

    def has_stored(self, shard: Shard) -> bool:
        """True if the files that the receipt names are in the storage."""
        return (self.dataset.location / shard.name).is_file()

    def encode(
        self, position: int, sample: Sample, content: bytes | Reject
    ) -> EncodedImage | Reject:
        """Returns the bytes and extension to store for an image file, or a reject."""
        if isinstance(content, Reject):
            return content
        try:
            reject = self.check_image(position, sample, content)
            return reject or encode_for_shard(content, self.short_side)
        except BadImageError as error:
            return Reject(sample.source, str(error))


def _write(job: WriteShardJob, path: Path) -> Receipt:
    """Writes a job's tar at a local path, uploads it with its index, and returns the receipt."""
    rows: list[dict[str, Any]] = []
    rejects, survey = [], Survey()
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for position, (sample, file) in enumerate(job.images()):
            job.add_to_survey(survey, position, file)
            if isinstance(image := job.encode(position, sample, file), Reject):
                rejects.append(image)
                continue
            key, (content, extension) = f"{job.first_key + position:09d}", image
            offset = _add_member(tar, f"{key}.{extension}", content)
            _add_member(tar, f"{key}.json", json.dumps(asdict(sample)).encode())
            if sample.captions:
                _add_member(tar, f"{key}.txt", sample.captions[0].encode(errors="replace"))
            rows.append(index_row(sample, offset, content))
    if not rows:
        return Receipt(None, rejects, survey)

    index = json_lines(rows)
    shard = Shard(
        name=f"{job.stem}.tar",
        bytes=path.stat().st_size,
        sha256=file_checksum(path),
        images=len(rows),
        captions=sum(len(row["captions"]) for row in rows),
        index=job.index_entry(index),
    )
    return job.store(Receipt(shard, rejects, survey), index, path)


def _add_member(tar: tarfile.TarFile, name: str, content: bytes) -> int:
    """Appends a file to the tar, and returns the offset of its content."""
    member, start = tarfile.TarInfo(name), tar.offset + tarfile.BLOCKSIZE
    member.size = len(content)
    tar.addfile(member, io.BytesIO(content))
    return start
