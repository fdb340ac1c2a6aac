"""Writing one shard: a WebDataset tar, its index, and a receipt that lets a repeat skip it."""

import json
import tarfile
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pipeline.data.images import BadImageError, for_storage
from pipeline.data.shards.manifest import FORMAT_VERSION, DatasetFolder, Shard, StoredFile
from pipeline.data.sources.listing import Reject, Sample
from pipeline.storage import Location, checksum, file_checksum, json_lines

READS_AT_ONCE = 32


@dataclass(frozen=True)
class ShardPlan:
    dataset: DatasetFolder
    stem: str
    identity: str
    images: Location
    samples: list[Sample]
    first_key: int
    short_side: int | None


@dataclass(frozen=True)
class Receipt:
    shard: Shard | None
    """None if every image was rejected."""
    rejects: list[Reject]

    @property
    def given(self) -> int:
        return (self.shard.images if self.shard else 0) + len(self.rejects)


def write_shard(plan: ShardPlan) -> Receipt:
    file = plan.dataset.receipts / f"{plan.stem}.json"
    if file.is_file():
        stored = file.read_versioned(FORMAT_VERSION)
        shard = stored["shard"] and Shard.from_json(stored["shard"])
        earlier = Receipt(shard, [Reject(**reject) for reject in stored["rejects"]])
        if stored["identity"] == plan.identity and _still_holds(earlier, plan):
            return earlier
        file.delete()
    with tempfile.TemporaryDirectory() as scratch:
        receipt = _write(plan, Path(scratch) / "shard.tar")
    file.write_json({"format_version": FORMAT_VERSION, "identity": plan.identity} | asdict(receipt))
    return receipt


def _still_holds(receipt: Receipt, plan: ShardPlan) -> bool:
    """A user who was told of rejects mends them and repeats the command."""
    if receipt.shard and not (plan.dataset.location / receipt.shard.name).is_file():
        return False
    rejected = {reject.source for reject in receipt.rejects}
    again = _loaded(plan, [sample for sample in plan.samples if sample.source in rejected])
    return all(image in receipt.rejects for _, image in again)


def _write(plan: ShardPlan, path: Path) -> Receipt:
    from webdataset import TarWriter  # it imports torch, which a repeat need not wait for

    rows: dict[str, dict[str, Any]] = {}
    rejects = []
    with path.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as tar:
        for position, (sample, image) in enumerate(_loaded(plan, plan.samples), plan.first_key):
            if isinstance(image, Reject):
                rejects.append(image)
                continue
            key, (content, extension) = f"{position:09d}", image
            members = {extension: content, "json": json.dumps(asdict(sample)).encode()}
            if sample.captions:
                members["txt"] = sample.captions[0].encode(errors="replace")
            tar.write({"__key__": key, **members})
            rows[f"{key}.{extension}"] = asdict(sample)
    if not rows:
        return Receipt(None, rejects)

    with tarfile.open(path) as written:
        index = json_lines(
            {"offset": member.offset_data, "size": member.size} | rows[member.name]
            for member in written
            if member.name in rows
        )
    shard = Shard(
        name=f"{plan.stem}.tar",
        bytes=path.stat().st_size,
        sha256=file_checksum(path),
        images=len(rows),
        captions=sum(len(row["captions"]) for row in rows.values()),
        index=StoredFile(f"{plan.stem}.index.jsonl", len(index), checksum(index)),
    )
    (plan.dataset.location / shard.name).upload(path)
    (plan.dataset.location / shard.index.name).write_bytes(index)
    return Receipt(shard, rejects)


def _loaded(
    plan: ShardPlan, samples: list[Sample]
) -> Iterator[tuple[Sample, tuple[bytes, str] | Reject]]:
    """Reads overlap, for object storage. Decoding does not, which bounds the memory."""

    def read(sample: Sample) -> bytes | str:
        try:
            return (plan.images / sample.path).read_bytes()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError):
            return f"there is no such file under {plan.images}"
        except OSError as error:
            if not plan.images.is_local:  # an outage is not the image's fault
                raise
            return f"it cannot be read: {error.strerror}"

    with ThreadPoolExecutor(1 if plan.images.is_local else READS_AT_ONCE) as readers:
        for start in range(0, len(samples), READS_AT_ONCE):
            group = samples[start : start + READS_AT_ONCE]
            for sample, content in zip(group, readers.map(read, group), strict=True):
                try:
                    if isinstance(content, str):
                        raise BadImageError(content)
                    yield sample, for_storage(content, plan.short_side)
                except BadImageError as error:
                    yield sample, Reject(sample.source, str(error))
