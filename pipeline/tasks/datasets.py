"""Finds the datasets that a recipe names, or generates scenes in their place."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pipeline.config import Config
from pipeline.data.content import Hasher, InputChangedError, Survey
from pipeline.data.images.value_range import estimate_range
from pipeline.data.scenes import is_generated
from pipeline.data.scenes.layouts import generate, scenes_root
from pipeline.data.shards.manifest import DatasetFolder, Split, SplitKey, all_datasets
from pipeline.data.shards.mixture import parse_shares
from pipeline.data.shards.planner import ShardOptions, SplitPlanner
from pipeline.data.shards.verification import matches_source, survey_source
from pipeline.data.shards.writing import has_moved, shard, warn_of_unverified_split
from pipeline.data.sources.coco import coco_splits
from pipeline.data.sources.listing import SourceSplit
from pipeline.data.sources.recognise import open_caption_source
from pipeline.errors import UsageError
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location
from pipeline.runs.legacy import all_same
from pipeline.runtime.compute import Compute, LocalCompute
from pipeline.task_table import TRANSFER_TASKS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CaptionDataset:
    """The dataset that pretraining reads, or a mixture's first. It may not be sharded yet."""

    dataset: DatasetFolder
    keys: dict[str, SplitKey]
    hasher: Hasher
    sources: Sequence[SourceSplit] = ()
    generated: bool = False

    def is_sharded(self) -> bool:
        """True if all its splits are in the storage, and read their tars from the right place."""
        splits = self.dataset.splits()
        return bool(splits) and not any(
            source.name not in splits
            or (splits[source.name].tars_in and has_moved(splits[source.name], source.read()))
            for source in self.sources
        )

    def shard(self, compute: Compute) -> None:
        """Shards the source, unless that has been done."""

        def check(splits: Mapping[str, Split]) -> None:
            if any(splits[name].key.content != key.content for name, key in self.keys.items()):
                raise InputChangedError.of(self.sources[0].origin)

        if not self.is_sharded():
            quickest = LocalCompute() if self.generated else compute
            shard(self.dataset, self.sources, ShardOptions(), quickest, wait=True, check=check)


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
        return CaptionDataset(dataset, _stored_keys(dataset.require_splits()), hasher)
    if uses_generated_scenes(config):
        log.info("No dataset was given, so this run uses generated scenes.")
        root = _generate_scenes(storage, "coco", config.data.generated_scenes, hasher.dry)
        own, here = DatasetFolder(storage, root.name), replace(hasher, workers=None)
        found = _dataset_of(coco_splits(root), [own], own, here)
        return replace(found, hasher=hasher, generated=True)
    if not config.datasets.captions:
        raise UsageError(
            "This recipe needs a dataset. Make one with `virtex shard SOURCE --name DATASET` and "
            "set data.dataset=DATASET (or --data), or set datasets.captions to that SOURCE."
        )
    return dataset_for(open_caption_source([config.datasets.captions]), storage, hasher)


def dataset_for(
    sources: Sequence[SourceSplit], storage: Location, hasher: Hasher
) -> CaptionDataset:
    """Returns the stored dataset that holds these sources, or else plans one."""
    # Where release 0.1.0 would have sharded it, which may have been interrupted.
    identities = {each.name: ShardOptions().identity_of(each.identity) for each in sources}
    older = DatasetFolder(storage, f"captions-{fingerprint(identities)[:8]}")
    unfinished = older if older.receipts.names() else None
    return _dataset_of(sources, all_datasets(storage), unfinished, hasher)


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


def _dataset_of(
    sources: Sequence[SourceSplit],
    candidates: Sequence[DatasetFolder],
    preferred: DatasetFolder | None,
    hasher: Hasher,
) -> CaptionDataset:
    """Returns the candidate that holds these sources, or else plans a new dataset.

    That goes into `preferred` if it is free. Otherwise it is named by its content, so that changed
    images or captions make a new dataset beside the old one.
    """
    assert hasher.storage
    unnamed = DatasetFolder(hasher.storage, "planned")
    planners = {each.name: SplitPlanner(unnamed, each, ShardOptions()) for each in sources}
    unverified = None
    for dataset in candidates:
        if set(splits := dataset.splits()) == set(planners):
            same = all_same(matches_source(dataset, splits[n], planners[n], hasher) for n in splits)
            if same:
                return CaptionDataset(dataset, _stored_keys(splits), hasher, sources)
            unverified = unverified or (dataset if same is None else None)
    if unverified:
        warn_of_unverified_split(unverified, sources[0].name)
        return CaptionDataset(unverified, _stored_keys(unverified.splits()), hasher, sources)

    contents, whole = {}, Survey()
    for name, planner in planners.items():
        whole.merge(survey := survey_source(planner, hasher))
        contents[name] = planner.content_hash(survey)
    value_range = estimate_range(whole.spans)
    keys = {n: SplitKey(planners[n].identity, contents[n], value_range) for n in planners}
    if not preferred or preferred.splits():
        preferred = DatasetFolder(hasher.storage, f"captions-{fingerprint(contents)[:8]}")
    return CaptionDataset(preferred, keys, hasher, sources)


def _stored_keys(splits: dict[str, Split]) -> dict[str, SplitKey]:
    """Returns the key of each sharded split."""
    return {name: split.key for name, split in splits.items()}


def _generate_scenes(storage: Location, layout: str, count: int, dry: bool) -> Location:
    """Returns a folder of generated scenes. With `dry`, new ones are made in memory."""
    in_memory = dry and not is_generated(scenes_root(storage, layout, count))
    return generate(Location("memory://plan") if in_memory else storage, layout, count)
