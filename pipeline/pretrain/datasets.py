"""Finds or generates the datasets that a recipe names, and identifies those that a run reads."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from pipeline.config import Config, DataConfig
from pipeline.data.content import Hasher, InputChangedError
from pipeline.data.image_set import ImageSet
from pipeline.data.scenes import is_generated
from pipeline.data.scenes.layouts import generate, scenes_root
from pipeline.data.shards.batches import parse_shares
from pipeline.data.shards.comparing import dataset_for, is_sharded
from pipeline.data.shards.manifest import DatasetFolder, Split, SplitKey
from pipeline.data.shards.write import shard
from pipeline.data.sources.readers import open_images
from pipeline.errors import UsageError
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location
from pipeline.runtime.compute import Compute, LocalCompute
from pipeline.task_table import TRANSFER_TASKS
from pipeline.train.corpus import other_mixture_datasets, splits_used, training_split

log = logging.getLogger(__name__)

_ROLES = ("train", "val", "mixture", "value_range", "hold_out")
"""The inputs of a run that describe its datasets."""


@dataclass(frozen=True)
class CaptionDataset:
    """The dataset that pretraining reads, or a mixture's first. It may not be sharded yet."""

    dataset: DatasetFolder
    keys: dict[str, SplitKey]
    hasher: Hasher
    sources: Sequence[ImageSet] = ()
    generated: bool = False

    @staticmethod
    def of(sources: Sequence[ImageSet], hasher: Hasher) -> "CaptionDataset":
        """Returns the stored dataset that holds these sources, or else plans one."""
        return CaptionDataset(*dataset_for(sources, hasher), hasher, sources)

    def is_sharded(self) -> bool:
        """True if all its splits are in the storage, and read their tars from the right place."""
        return is_sharded(self.dataset, self.sources)

    def shard(self, compute: Compute) -> None:
        """Shards the source, unless that has been done."""

        def check(splits: Mapping[str, Split]) -> None:
            if any(splits[name].content != key.content for name, key in self.keys.items()):
                raise InputChangedError.of(self.sources[0].origin)

        if not self.is_sharded():
            quickest = LocalCompute() if self.generated else compute
            shard(self.dataset, self.sources, quickest, wait=True, check=check)


def uses_generated_scenes(config: Config) -> bool:
    """True if the config names no dataset and asks for generated scenes."""
    named = config.data.dataset or config.datasets.captions
    return not named and config.data.generated_scenes > 0


def find_captions(config: Config, storage: Location, hasher: Hasher) -> CaptionDataset:
    """Returns the dataset to pretrain on. With a dry hasher, nothing is written to the storage."""
    if "/" in (config.data.dataset or ""):
        raise UsageError(
            f'data.dataset (--data) is a name, and "{config.data.dataset}" is a path. Run `virtex '
            "shard SOURCE --name DATASET` on it first, or give the path as datasets.captions."
        )
    if config.data.dataset:
        dataset = DatasetFolder(storage, next(iter(parse_shares(config.data.dataset))))
        if "," in dataset.name and not dataset.location.names():
            raise UsageError(
                f'There is no dataset "{dataset.name}" in {storage}. To mix several, give each a '
                "weight: --data coco:3,web:1."
            )
        return CaptionDataset(dataset, _stored_keys(dataset), hasher)
    if uses_generated_scenes(config):
        log.info("No dataset was given, so this run uses generated scenes.")
        root = _generate_scenes(storage, "coco", config.data.generated_scenes, hasher.dry)
        scenes = open_images([root], "captions")
        found = dataset_for(scenes, replace(hasher, workers=None), root.name)
        return CaptionDataset(*found, hasher, scenes, generated=True)
    if not config.datasets.captions:
        raise UsageError(
            "This recipe needs a dataset. Make one with `virtex shard SOURCE --name DATASET` and "
            "set data.dataset=DATASET (or --data), or set datasets.captions to that SOURCE."
        )
    return CaptionDataset.of(open_images([config.datasets.captions], "captions"), hasher)


def dataset_root(
    task: str, config: Config, storage: Location, *, dry: bool = False
) -> Location | None:
    """Returns the folder of a task's data in a study, or None if the recipe gives it none."""
    entry = TRANSFER_TASKS[task]
    if given := getattr(config.datasets, entry.dataset_key):
        return Location.parse(given)
    count = config.datasets.generated_scenes
    if entry.scenes and count and uses_generated_scenes(config):
        return _generate_scenes(storage, entry.scenes, count, dry)
    return None


def _generate_scenes(storage: Location, layout: str, count: int, dry: bool) -> Location:
    """Returns a folder of generated scenes. With `dry`, new ones are made in memory."""
    in_memory = dry and not is_generated(scenes_root(storage, layout, count))
    return generate(Location("memory://plan") if in_memory else storage, layout, count)


def data_inputs(
    dataset: DatasetFolder, keys: Mapping[str, SplitKey], data: DataConfig
) -> dict[str, str]:
    """Returns the fingerprints of the splits that a run reads. `keys` are the first dataset's."""
    own = {role: keys[name] for role, name in splits_used(data, keys, dataset.name).items()}
    mixed_in = [training_split(each, data).key for each in other_mixture_datasets(dataset, data)]
    inputs = {role: key.content for role, key in own.items()}
    if "val" not in own and own["train"].in_place:  # its samples are drawn in another way
        inputs["hold_out"] = "random"
    if mixed_in:
        shares = [str(share) for share in parse_shares(data.dataset or "").values()]
        inputs["mixture"] = fingerprint([[key.content for key in mixed_in], shares])
    ranges = [key.value_range for key in (*own.values(), *mixed_in)]
    if any(ranges) and not data.value_range:  # the same files give other pixels with another range
        inputs["value_range"] = fingerprint(ranges)
    return inputs


def splits_read(dataset: DatasetFolder, data: DataConfig) -> list[tuple[DatasetFolder, Split]]:
    """Returns each stored split that a run reads, with its dataset."""
    splits = dataset.require_splits()
    own = [(dataset, splits[name]) for name in splits_used(data, splits, dataset.name).values()]
    return own + [(d, training_split(d, data)) for d in other_mixture_datasets(dataset, data)]


def require_same_datasets(
    dataset: DatasetFolder, data: DataConfig, planned: Mapping[str, str]
) -> None:
    """Raises InputChangedError if the stored datasets no longer give the `planned` inputs."""
    data = data if "val" in planned else replace(data, val_split=None)  # one may have been added
    now = None
    with suppress(UsageError):  # a dataset or a split is gone
        now = data_inputs(dataset, _stored_keys(dataset), data)
    if now != {role: planned[role] for role in _ROLES if role in planned}:
        raise InputChangedError.of(f'Dataset "{data.dataset or dataset.name}"')


def _stored_keys(dataset: DatasetFolder) -> dict[str, SplitKey]:
    """Returns the key of each of a sharded dataset's splits."""
    return {name: split.key for name, split in dataset.require_splits().items()}
