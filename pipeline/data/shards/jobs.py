"""The job that makes one shard, and the receipt that lets a rerun skip it."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline.data.content import Survey
from pipeline.data.images.decoding import BadImageError, dimensions
from pipeline.data.shards.filtering import Filters
from pipeline.data.shards.manifest import FORMAT_VERSION, DatasetFolder, Shard, StoredFile
from pipeline.data.sources.listing import Filter, Reject, Sample
from pipeline.io.serialization import checksum, fingerprint

Exclusion = tuple[str, Filter]
"""Why an image is left out, and the filter that counts it."""


@dataclass(frozen=True)
class Receipt:
    """The stored result of a finished shard job."""

    shard: Shard | None
    """None if every image was rejected."""
    rejects: list[Reject]
    survey: Survey
    listed: list[str] = field(default_factory=list)
    """The names of `--only` that were found here."""

    @property
    def given(self) -> int:
        """The number of images that the job processed, accepted or rejected."""
        rejected = sum(reject.kind == "image" for reject in self.rejects)
        return (self.shard.images if self.shard else 0) + rejected


@dataclass(frozen=True, kw_only=True)
class ShardJob(ABC):
    """The work of making one shard, which is sent to a worker."""

    dataset: DatasetFolder
    stem: str
    identity: str
    filters: Filters
    stamp: str | None = None
    """The stamp of the whole split's files. While it stays, no receipt needs a closer look."""
    duplicates: dict[int, str] = field(default_factory=dict)
    """Maps a duplicate's position in `images()` to the name of the copy that is kept."""
    excluded: dict[int, Exclusion] = field(default_factory=dict)
    """The images that the extended dataset already has, by their positions."""
    earlier: Shard | None = None
    """What an earlier attempt stored, if its receipt cannot be trusted."""

    @abstractmethod
    def images(self) -> Iterator[tuple[Sample, bytes | Reject]]:
        """Yields each sample that passed the caption filters, with its bytes or a reject."""

    @abstractmethod
    def write(self) -> Receipt:
        """Writes the shard's files to the dataset, and returns the receipt."""

    @abstractmethod
    def survey(self) -> Survey:
        """Reads the job's input, and returns the survey that `write` would. It writes nothing."""

    @abstractmethod
    def has_stored(self, shard: Shard) -> bool:
        """True if the files that the job wrote for this shard are still there."""

    def check_image(self, position: int, sample: Sample, content: bytes) -> Reject | None:
        """Returns a reject if the image's header is bad or a filter removes it, else None."""
        try:
            width, height = dimensions(content)
        except BadImageError as error:
            return Reject(sample.source, str(error))
        if min(width, height) < (self.filters.min_side or 0):
            reason = f"{width}×{height} is smaller than --min-side"
            return Reject(sample.source, reason, filter="image_side")
        if position in self.excluded:
            reason, filter_name = self.excluded[position]
            return Reject(sample.source, reason, filter=filter_name)
        if position in self.duplicates:
            reason = f'it has the same bytes as "{self.duplicates[position]}"'
            return Reject(sample.source, reason, filter="duplicates")
        return None

    def index_entry(self, index: bytes) -> StoredFile:
        """Returns the manifest entry of the shard's index file."""
        return StoredFile(f"{self.stem}.index.jsonl", len(index), checksum(index))

    def store(self, receipt: Receipt, index: bytes, tar: Path | None = None) -> Receipt:
        """Stores a shard's index and own tar, unless an earlier attempt stored the same ones."""
        shard = receipt.shard
        if shard and not (shard == self.earlier and self.has_stored(shard)):
            if tar:
                (self.dataset.location / shard.name).upload(tar)
            (self.dataset.location / shard.index.name).write_bytes(index)
        return receipt


def index_row(sample: Sample, offset: int, image: bytes) -> dict[str, Any]:
    """Returns a sample's row in the shard's index.

    A local tar is never checked as a whole, so each image has a checksum of its own.
    """
    return {"offset": offset, "size": len(image), "crc32": zlib.crc32(image)} | asdict(sample)


def run_shard_job(job: ShardJob) -> Receipt:
    """Runs a job and stores its receipt, or returns an earlier receipt that is still valid."""
    file = job.dataset.receipts / f"{job.stem}.json"
    identity = fingerprint(
        [job.identity, sorted(job.duplicates.items()), *sorted(job.excluded.items())]
    )
    if file.is_file():
        stored = file.read_versioned(FORMAT_VERSION)
        shard = stored["shard"] and Shard.from_json(stored["shard"])
        # A receipt of release 0.1.0 has no survey.
        if stored["identity"] == identity and "survey" in stored:
            survey = Survey.from_json(stored["survey"])
            same = (job.stamp and stored["stamp"] == job.stamp) or job.survey() == survey
            if same and (not shard or job.has_stored(shard)):
                rejects = [Reject(**reject) for reject in stored["rejects"]]
                return Receipt(shard, rejects, survey, stored["listed"])
        file.delete()
        job = replace(job, earlier=shard)
    receipt = job.write()
    about = {"format_version": FORMAT_VERSION, "identity": identity, "stamp": job.stamp}
    file.write_json(about | asdict(receipt))
    return receipt
