"""The datasets that a recipe names, or the generated scenes that stand in for them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.config import Config
from pipeline.data.scenes import is_generated
from pipeline.data.scenes.layouts import generate, scenes_root
from pipeline.data.shards.intake import ShardOptions
from pipeline.data.shards.manifest import DatasetFolder, Split, all_datasets
from pipeline.data.shards.mixture import parse_shares
from pipeline.data.sources.coco import coco_splits
from pipeline.data.sources.listing import SourceSplit
from pipeline.data.sources.recognise import caption_splits
from pipeline.digests import fingerprint
from pipeline.errors import UsageError
from pipeline.stages.compute import Compute, LocalCompute
from pipeline.stages.shard import shard
from pipeline.storage import Location

log = logging.getLogger(__name__)

# Each task's key under `datasets`, and the layout of its generated stand-in.
_DATASETS = {
    "voc07": ("voc", "voc"),
    "imagenet": ("imagenet", "imagenet"),
    "inaturalist": ("inaturalist", "inaturalist"),
    "coco": ("coco", "coco"),
    "lvis": ("lvis", "coco"),
    "voc-det": ("voc", "voc"),
}


@dataclass(frozen=True)
class Captions:
    """What pretraining reads, or the first dataset of a mixture. It need not be sharded yet."""

    dataset: DatasetFolder
    identities: dict[str, str]
    sources: Sequence[SourceSplit] = ()
    generated: bool = False

    def is_sharded(self) -> bool:
        return set(self.identities) <= set(self.dataset.splits())

    def shard(self, compute: Compute) -> dict[str, Any]:
        quickest = LocalCompute() if self.generated else compute
        return shard(self.dataset, self.sources, ShardOptions(), quickest, wait=True)


def is_on_scenes(config: Config) -> bool:
    named = config.data.dataset or config.datasets.captions
    return not named and config.data.generated_scenes > 0


def find_captions(config: Config, storage: Location, *, dry: bool = False) -> Captions:
    """`dry` writes nothing to the storage."""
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
        return Captions(dataset, _identities(dataset.require_splits()))
    if is_on_scenes(config):
        log.info("No dataset was given, so this is on generated scenes.")
        root = _scenes(storage, "coco", config.data.generated_scenes, dry)
        scenes = coco_splits(root)
        return Captions(DatasetFolder(storage, root.name), _planned(scenes), scenes, generated=True)
    if not config.datasets.captions:
        raise UsageError(
            "This recipe needs a dataset. Make one with `virtex shard SOURCE --name DATASET` and "
            "set data.dataset=DATASET (or --data), or set datasets.captions to that SOURCE."
        )
    sources = caption_splits([config.datasets.captions])
    identities = _planned(sources)
    # Named by its content, so that changed annotations make a new dataset beside the old one.
    alike = (each for each in all_datasets(storage) if _identities(each.splits()) == identities)
    dataset = next(alike, DatasetFolder(storage, f"captions-{fingerprint(identities)[:8]}"))
    return Captions(dataset, identities, sources)


def root_of(task: str, config: Config, storage: Location, *, dry: bool = False) -> Location | None:
    """None if the recipe gives the task no data."""
    key, layout = _DATASETS[task]
    if given := getattr(config.datasets, key):
        return Location.parse(given)
    count = config.datasets.generated_scenes
    return _scenes(storage, layout, count, dry) if count and is_on_scenes(config) else None


def dataset_key(task: str) -> str:
    return f"datasets.{_DATASETS[task][0]}"


def _planned(sources: Sequence[SourceSplit]) -> dict[str, str]:
    return {source.name: ShardOptions().identity_of(source) for source in sources}


def _identities(splits: dict[str, Split]) -> dict[str, str]:
    return {name: split.identity for name, split in splits.items()}


def _scenes(storage: Location, layout: str, count: int, dry: bool) -> Location:
    in_memory = dry and not is_generated(scenes_root(storage, layout, count))
    return generate(Location("memory://plan") if in_memory else storage, layout, count)
