"""Indexes a tar that another tool wrote, without copying it."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from pipeline.data.content import Survey
from pipeline.data.images.decoding import BadImageError, is_deep, require_file_size
from pipeline.data.shards.filtering import NameList, merge_and_filter
from pipeline.data.shards.jobs import Receipt, ShardJob, index_row
from pipeline.data.shards.manifest import Shard
from pipeline.data.shards.unpacking import UnpackingError, is_gzipped, local_copy, unpack
from pipeline.data.sources.listing import PackedImage, Reject, Sample
from pipeline.data.sources.tar_members import Member, damaged_tar_error, tar_samples
from pipeline.errors import UsageError
from pipeline.io.serialization import checksum, file_checksum, json_lines
from pipeline.io.storage import Location


@dataclass(frozen=True)
class _OpenTar:
    """An open tar with its samples, its rejects and the `--only` names found in it."""

    path: Path
    """The unpacked tar on this node's disk."""
    gzipped: bool
    file: IO[bytes]
    samples: list[tuple[Sample, Member]]
    rejects: list[Reject]
    listed: set[str]

    def read(self, sample: Sample, image: Member) -> bytes | Reject:
        """Returns an image's bytes, or a reject if the file is too large."""
        return _read_member(self.file, sample.source, image)


@dataclass(frozen=True, kw_only=True)
class IndexTarJob(ShardJob):
    """The job that writes the index of one existing tar.

    Only the images' headers are checked: decoding them all would cost as much as an epoch.
    """

    folder: Location
    tar: str
    number: int
    """The tar's position in its split. Its name is no part of the split's content."""
    caption_fields: tuple[str, ...]
    only: NameList | None

    def images(self) -> Iterator[tuple[Sample, bytes | Reject]]:
        """Yields each sample of the tar with its image's bytes, or with why it is rejected."""
        with self._open_tar() as tar:
            yield from ((sample, tar.read(sample, image)) for sample, image in tar.samples)

    def write(self) -> Receipt:
        """Writes the tar's index, and returns the receipt."""
        return self.store(*self.scan())

    def survey(self) -> Survey:
        """Hashes the tar's images and samples their pixel values, without storing anything."""
        return self.scan()[0].survey

    def has_stored(self, shard: Shard) -> bool:
        """True if the files that the receipt names are in the storage."""
        return (self.dataset.location / shard.index.name).is_file()

    def scan(self) -> tuple[Receipt, bytes]:
        """Reads the tar, and returns the receipt and the index without storing them."""
        with self._open_tar() as tar:
            rows: list[dict[str, Any]] = []
            rejects, survey, sha256 = list(tar.rejects), Survey(), file_checksum(tar.path)
            survey.add_checksum(self.number, sha256)
            for position, (sample, image) in enumerate(tar.samples):
                content = tar.read(sample, image)
                if isinstance(content, Reject):
                    rejects.append(content)
                    continue
                if is_deep(content):
                    survey.add_deep_image(content, checksum(content))
                if reject := self.check_image(position, sample, content):
                    rejects.append(reject)
                else:
                    rows.append(index_row(sample, image.offset, content))
            index = json_lines(rows)
            shard = Shard(
                name=self.tar,
                bytes=tar.path.stat().st_size,
                sha256=sha256,
                images=len(rows),
                captions=sum(len(row["captions"]) for row in rows),
                index=self.index_entry(index),
                gzipped=tar.gzipped,
            )
            return Receipt(shard if rows else None, rejects, survey, sorted(tar.listed)), index

    @contextmanager
    def _open_tar(self) -> Iterator[_OpenTar]:
        """Opens the tar, downloading and unpacking it if needed, and lists its samples."""
        origin = self.folder / self.tar
        with _unpacked(origin) as (path, gzipped), path.open("rb") as file:
            tar = _OpenTar(path, gzipped, file, [], [], set())
            for image, entries in tar_samples(tar.file, origin, self.tar, self.caption_fields):
                if self.only:
                    if not (names := self.only.matching(entries[0].source)):
                        continue
                    tar.listed.update(names if image else ())
                for entry in merge_and_filter(entries, self.filters, needs_captions=True):
                    if isinstance(entry, Reject):
                        tar.rejects.append(entry)
                    elif image:
                        tar.samples.append((entry, image))
            yield tar


@dataclass(frozen=True)
class TarPack:
    """A tar whose images are copied into new shards, because its split has other sources too."""

    file: Location
    label: str
    caption_fields: tuple[str, ...]

    def images(self) -> Iterator[PackedImage]:
        """Yields each image of the tar with its entries."""
        with _unpacked(self.file) as (path, _), path.open("rb") as tar:
            samples = tar_samples(tar, self.file, self.label, self.caption_fields)
            for position, (image, entries) in enumerate(samples):
                content = _read_member(tar, entries[0].source, image) if image else None
                if isinstance(content, Reject):
                    yield PackedImage(position, "", None, [content])
                else:
                    yield PackedImage(position, "", content, entries)


def _read_member(tar: IO[bytes], name: str, image: Member) -> bytes | Reject:
    """Returns an image's bytes, or a reject if the file is too large."""
    try:
        require_file_size(image.size)
    except BadImageError as error:
        return Reject(name, str(error))
    return image.read(tar)


def unpacked_checksum(tar: Location) -> str:
    """Returns the checksum that the manifest records for a plain or gzipped tar."""
    with _unpacked(tar) as (path, _):
        return file_checksum(path)


@contextmanager
def _unpacked(tar: Location) -> Iterator[tuple[Path, bool]]:
    """Yields a local path of the unpacked tar, and whether the tar is gzipped."""
    with ExitStack() as stack:
        try:
            path = stack.enter_context(local_copy(tar))
            if gzipped := is_gzipped(path):
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                unpack(path, path := scratch / "unpacked.tar")
        except UnpackingError as error:
            raise damaged_tar_error(tar, str(error)) from error
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            raise UsageError(
                f"Cannot read {tar}: {error.strerror or error}. Check its permissions, or "
                "leave it out."
            ) from error
        yield path, gzipped
