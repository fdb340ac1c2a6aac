"""The files under `datasets/NAME/`."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from pipeline.errors import UsageError, did_you_mean, first_few
from pipeline.storage import Location, is_plain_name, require_plain_name

FORMAT_VERSION = 2
_SINCE_VERSION_2 = ("tars_in", "filtered", "gzipped")
"""A manifest that has no use for these is written without them, as version 1."""


@dataclass(frozen=True, slots=True)
class StoredFile:
    name: str
    bytes: int
    sha256: str


@dataclass(frozen=True, slots=True)
class Shard(StoredFile):
    images: int
    captions: int
    index: StoredFile
    """JSON Lines, a row per sample: its image's `offset` and `size` in the tar, and its JSON."""
    gzipped: bool = False
    """The size, the checksum and the offsets are then those of the unpacked tar."""

    @staticmethod
    def from_json(stored: dict[str, Any]) -> Shard:
        fields: dict[str, Any] = stored | {"index": StoredFile(**stored["index"])}
        return Shard(**fields)


@dataclass(frozen=True)
class Split:
    identity: str
    """A fingerprint of the source and of the options that shape the shards."""
    origin: str
    generated: bool
    images: int
    captions: int
    rejected: int
    rejected_captions: int
    classes: list[str]
    shards: list[Shard]
    tars_in: str | None = None
    """The folder of another tool's tars. Ours lie in the dataset's."""
    filtered: dict[str, dict[str, int]] = field(default_factory=dict)
    """By filter, how many of the rejected `images` and `captions` it took."""


@dataclass(frozen=True)
class DatasetFolder:
    storage: Location
    name: str

    def __post_init__(self) -> None:
        require_plain_name(self.name, "a dataset's name")

    @property
    def location(self) -> Location:
        return self.storage / "datasets" / self.name

    @property
    def rejected(self) -> Location:
        return self.location / "rejected.jsonl"

    @property
    def receipts(self) -> Location:
        """One for each finished shard, until the manifest is written."""
        return self.location / "receipts"

    def splits(self) -> dict[str, Split]:
        """Empty until the dataset is finished."""
        try:
            stored = (self.location / "manifest.json").read_versioned(FORMAT_VERSION)
        except FileNotFoundError:
            return {}
        return {
            name: Split(**split | {"shards": [Shard.from_json(s) for s in split["shards"]]})
            for name, split in stored["splits"].items()
        }

    def require_splits(self) -> dict[str, Split]:
        if splits := self.splits():
            return splits
        if self.location.names():
            raise UsageError(f'Dataset "{self.name}" is unfinished. Repeat its `virtex shard`.')
        known = [dataset.name for dataset in all_datasets(self.storage)]
        others = f" It holds {first_few(known)}." if known else ""
        raise UsageError(
            f'There is no dataset "{self.name}" in {self.storage}.'
            f"{did_you_mean(self.name, known) or others} "
            f"Make it with `virtex shard SOURCE --name {self.name}`, or check --storage."
        )

    def write_manifest(self, splits: dict[str, Split]) -> None:
        content = {name: asdict(split, dict_factory=_in_use) for name, split in splits.items()}
        version = 2 if any(split.tars_in or split.filtered for split in splits.values()) else 1
        manifest = {"format_version": version, "splits": content}
        (self.location / "manifest.json").write_json(manifest)


def _in_use(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if value or name not in _SINCE_VERSION_2}


def all_datasets(storage: Location) -> list[DatasetFolder]:
    datasets = storage / "datasets"
    return [
        DatasetFolder(storage, name)
        for name in datasets.names()
        if is_plain_name(name) and (datasets / name).is_folder()
    ]
