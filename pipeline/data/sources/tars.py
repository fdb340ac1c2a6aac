"""Reads the WebDataset tars that another tool wrote."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO

from pipeline.data.image_set import ImageSet, PackedImage, Reject
from pipeline.data.images.decoding import BadImageError, require_file_size
from pipeline.data.sources.files import read_in_order
from pipeline.data.sources.paths import is_tar_name
from pipeline.data.sources.patterns import shared_folder
from pipeline.data.sources.source import Source
from pipeline.data.sources.tar_members import Member, TarSample, damaged_tar_error, tar_samples
from pipeline.data.sources.unpacking import UnpackingError, is_gzipped, local_copy, unpack
from pipeline.errors import UsageError, without_secrets
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location, access_errors


def read_tars(source: Source) -> list[ImageSet]:
    """Reads a source's tars, whose paths name their splits. Only the workers open them."""
    if by_split := source.files_by_split(is_tar_name):
        source.uses("--caption-column", "--caption-template")
    named: tuple[str, ...] = source.columns.template or source.columns.captions
    fields = named if source.need == "captions" else None
    return [_tar_set(name, source.place, tars, fields) for name, tars in by_split.items()]


def join_tars(sets: Sequence[ImageSet]) -> ImageSet:
    """Returns the one set of the tars of several, so that they are still indexed where they lie."""
    tars = [tar for each in sets for tar in each.tars]
    folder, files = shared_folder([tar.file for tar in tars])
    return _tar_set(sets[0].name, folder, files, tars[0].caption_fields)


def _tar_set(
    name: str, folder: Location, files: Mapping[str, Location], fields: tuple[str, ...] | None
) -> ImageSet:
    """Returns the set of these tars, which are given by their paths below a folder."""
    if any(without_secrets(base) != base for base in {file.base for file in files.values()}):
        raise UsageError(
            "The dataset stores the tars' URL, so that URL cannot hold credentials or a query. "
            "Give the credentials in the environment."
        )
    if any(str(folder / path) != str(file) for path, file in files.items()):
        raise UsageError(
            "The tars are in different buckets or storages. Make one dataset for each."
        )
    tars = [Tar(folder / path, path, fields) for path in sorted(files)]
    versions = [each for _, each in read_in_order(folder, lambda t: _file_version(t.file), tars)]
    identity = fingerprint([str(folder), sorted(files), versions, fields])
    return ImageSet(name, folder, identity, packs=tars, tars_in=folder)


def _file_version(tar: Location) -> list[object]:
    """Returns a tar's size with its ETag or modification time, to detect changes.

    Tars are padded to 10 kB, so the size alone would miss many changes.
    """
    with access_errors(tar, "read"):
        try:
            about = tar.info()
        except FileNotFoundError as error:
            raise UsageError(f"There is no {tar}. Check the path or the range.") from error
    etag = about.get("ETag") or about.get("etag")  # S3 has the first; GCS and Azure, the second
    modified = about.get("mtime") or about.get("last_modified") or 0
    seconds = modified.timestamp() if isinstance(modified, datetime) else modified
    return [about["size"], etag or int(seconds)]


@dataclass(frozen=True)
class OpenTar:
    """A tar on this node's disk, with its samples."""

    path: Path
    """The unpacked tar."""
    gzipped: bool
    file: IO[bytes]
    samples: list[TarSample]

    def read(self, image: Member, name: str) -> bytes | Reject:
        """Returns an image's bytes, or a reject of that name if the file is too large."""
        try:
            require_file_size(image.size)
        except BadImageError as error:
            return Reject(name, str(error))
        return image.read(self.file)


@dataclass(frozen=True)
class Tar:
    """A WebDataset tar that another tool wrote."""

    file: Location
    label: str
    """The tar's name in its source. The samples' names start with it."""
    caption_fields: tuple[str, ...] | None
    """The fields that `--caption-column` names, or a `Template`. With None, none are read."""

    @contextmanager
    def open(self) -> Iterator[OpenTar]:
        """Opens the tar, downloading and unpacking it if needed, and lists its samples."""
        with unpacked(self.file) as (path, gzipped), path.open("rb") as file:
            samples = tar_samples(file, self.file, self.label, self.caption_fields)
            yield OpenTar(path, gzipped, file, samples)

    def images(self) -> Iterator[PackedImage]:
        """Yields each image of the tar with its entries."""
        with self.open() as tar:
            for position, (image, entries) in enumerate(tar.samples):
                content = tar.read(image, entries[0].source) if image else None
                if isinstance(content, Reject):
                    yield PackedImage(position, "", None, [content])
                else:
                    yield PackedImage(position, "", content, entries)


@contextmanager
def unpacked(tar: Location) -> Iterator[tuple[Path, bool]]:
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
