"""Copies the images out of Parquet files and tars, so that shards can take them in any order.

A row group can only be read whole, and a shard is a random sample of all of them. So each row
group is read once, into a plain file in the dataset's `staging/`, where an image is a byte range.
"""

from __future__ import annotations

import io
import json
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from pipeline.data.content import Survey
from pipeline.data.file_stamps import stamp_files
from pipeline.data.image_set import Entry, Pack, PackedImage, Reject, Sample
from pipeline.data.shards.manifest import RECEIPT_VERSION
from pipeline.data.shards.options import NameList
from pipeline.errors import DamagedError
from pipeline.io.serialization import checksum, fingerprint
from pipeline.io.storage import Location


class Staged(NamedTuple):
    """Where an image lies in the staging folder."""

    file: Location
    offset: int
    size: int
    sha256: str

    def read(self) -> bytes:
        """Returns the image's bytes, or raises DamagedError if they have changed."""
        file, content = self.file, b""
        with suppress(FileNotFoundError):
            if self.size:
                content = file.read_range(self.offset, self.size)
        if checksum(content) != self.sha256:
            raise DamagedError(
                f"{file} is damaged or missing. Delete {file.parent} and repeat the command."
            )
        return content


@dataclass(frozen=True, kw_only=True)
class StageJob:
    """The job that copies the images of one pack into the staging folder, with their entries."""

    folder: Location
    stem: str
    identity: str
    """The split's."""
    pack: Pack
    number: int
    """The position of the pack's file in its split. Its name is no part of the split's content."""
    only: NameList | None

    def survey(self) -> Survey:
        """Hashes the pack's images and captions, without storing anything."""
        survey = Survey()
        for _ in self._images(survey):
            pass
        return survey

    def run(self) -> Survey:
        """Stages the pack unless an earlier attempt has, and returns its survey."""
        receipt, images, rows = (self._file(ending) for ending in ("json", "images", "jsonl"))
        stamp = stamp_files(self.pack.file.parent, [self.pack.file.name])
        identity = fingerprint([self.identity, self.number, repr(self.pack), stamp])
        if receipt.is_file():
            stored = receipt.read_versioned(RECEIPT_VERSION)
            if stamp and stored["identity"] == identity and images.is_file() and rows.is_file():
                return Survey.from_json(stored["survey"])
            receipt.delete()
        survey = Survey()
        with tempfile.TemporaryDirectory() as scratch:
            images_path, rows_path = Path(scratch) / "images", Path(scratch) / "rows"
            with images_path.open("wb") as contents, rows_path.open("w") as lines:
                for image, sha256 in self._images(survey):
                    offset, size = contents.tell(), contents.write(image.content or b"")
                    own = image.name or f"{self.number}/{image.position}"
                    entries = list(map(_as_json, image.entries))
                    print(json.dumps([own, offset, size, sha256, entries]), file=lines)
            images.upload(images_path)
            rows.upload(rows_path)
        about = {"format_version": RECEIPT_VERSION, "identity": identity}
        receipt.write_json(about | {"survey": asdict(survey)})
        return survey

    def staged_entries(self) -> Iterator[tuple[str, Entry]]:
        """Yields each entry that `run` has stored, with a key for its image."""
        images = self._file("images")
        with io.TextIOWrapper(self._file("jsonl").open(), "ascii") as lines:
            for name, offset, size, sha256, entries in map(json.loads, lines):
                key, load = f"{name}\0{sha256}", Staged(images, offset, size, sha256).read
                for entry in entries:
                    if "reason" in entry:
                        yield key, Reject(**entry)
                    else:
                        texts = tuple(entry["captions"]), tuple(entry["categories"])
                        yield key, Sample(entry["source"], *texts, entry["image_id"], load=load)

    def _images(self, survey: Survey) -> Iterator[tuple[PackedImage, str]]:
        """Yields each image that `--only` allows with its checksum, and adds it to the survey."""
        for image in self.pack.images():
            if not self.only or self.only.matching(image.entries[0].source):
                texts = [each.captions for each in image.entries if isinstance(each, Sample)]
                name = fingerprint([self.number, image.position, image.name, texts])
                yield image, survey.add_file(name, image.content)

    def _file(self, ending: str) -> Location:
        """Returns one of the job's files in the staging folder."""
        return self.folder / f"{self.stem}.{ending}"


def _as_json(entry: Entry) -> dict[str, object]:
    """Returns the fields of an entry in a pack."""
    return asdict(entry) if isinstance(entry, Reject) else entry.to_json()
