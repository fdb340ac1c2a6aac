"""Selects the images and captions that pretraining trains and validates on."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from pipeline.config import Config, DataConfig, LabelsConfig
from pipeline.data.content import Hasher, contents_of
from pipeline.data.images.value_range import ValueRange, parse_value_range
from pipeline.data.shards.batches import Corpus, Mixture, parse_shares
from pipeline.data.shards.manifest import DatasetFolder, Split
from pipeline.data.shards.read import MOST_COMPARED, FileKey, Subset, file_key
from pipeline.data.sources.labelled import LabelledDataset
from pipeline.errors import UsageError
from pipeline.io.storage import Location
from pipeline.model.objectives import objective_class


def splits_used(data: DataConfig, present: Collection[str], dataset: str) -> dict[str, str]:
    """Maps `train` and `val` to the dataset's splits. Without `val`, a hold-out is needed."""
    used = {"train": data.train_split}
    if data.val_split and (data.val_split != DataConfig.val_split or data.val_split in present):
        used["val"] = data.val_split
    for role, split in used.items():
        if split not in present:
            hold_out = ", or to null for a hold-out" if role == "val" else ""
            raise UsageError(
                f'Dataset "{dataset}" has no split "{split}". Set data.{role}_split to one of '
                f"{', '.join(present)}{hold_out}."
            )
    if used.get("val") == used["train"]:  # validating on the training images would say nothing
        del used["val"]
    return used


def other_mixture_datasets(first: DatasetFolder, data: DataConfig) -> list[DatasetFolder]:
    """Returns the datasets of a mixture after the first; none if there is no mixture."""
    _, *others = parse_shares(data.dataset or first.name)
    return [DatasetFolder(first.storage, name) for name in others]


def training_split(dataset: DatasetFolder, data: DataConfig) -> Split:
    """Returns the dataset's split that `data.train_split` names."""
    return dataset.require_split(data.train_split, "data.train_split")


def open_corpus(dataset: DatasetFolder, config: Config, searched: int = MOST_COMPARED) -> Corpus:
    """Returns the training and validation images. For a mixture, pass its first dataset.

    Each dataset is decoded with its own value range, unless `data.value_range` gives one for all.
    Up to `searched` training images of each are searched for copies of validation images.
    """
    data, splits = config.data, dataset.require_splits()
    used = splits_used(data, splits, dataset.name)
    given = parse_value_range(data.value_range, "data.value_range")
    train, uncaptioned = _by_captions(dataset, splits[used["train"]], given)
    others = {
        d.name: _by_captions(d, training_split(d, data), given)[0]
        for d in other_mixture_datasets(dataset, data)
    }
    val, unscored = replace(train, parts=()), 0
    if "val" in used:
        val, _ = Subset.of(dataset, splits[used["val"]], train.value_range).by_captions()
        train, uncaptioned = (replace(s, value_range=val.value_range) for s in (train, uncaptioned))
        val, unscored = _unseen(val, [train, *others.values()], searched)
    if held_out := not val.parts:
        train, val = train.hold_out(data.min_held_out, searched)
    if not train.parts:
        raise UsageError(
            f'Dataset "{dataset.name}" has one captioned image, which is needed for validation. '
            "Shard two or more."
        )
    trains = {dataset.name: train} | others
    if held_out:  # a dataset of nothing but copies cannot do without them
        trains = {name: _without(own, val, searched) or own for name, own in trains.items()}
    uncaptioned = _without(uncaptioned, val, searched)
    trains = {name: own.fraction(data.fraction, data.fraction_seed) for name, own in trains.items()}
    if data.exclude_val_of:
        scored = scored_files(Location.parse(data.exclude_val_of), Hasher(), config.labels)
        trains = {
            name: own.where(lambda row: file_key(row) not in scored) for name, own in trains.items()
        }
        uncaptioned = uncaptioned.where(lambda row: file_key(row) not in scored)
        if not all(own.parts for own in trains.values()):
            raise UsageError(
                f"Every training image is a validation image of {data.exclude_val_of} "
                "(data.exclude_val_of). Give labels for other images, or add training images."
            )
    if objective_class(config.model.objective).needs_categories:
        val = _labelled_subset(dataset.name, val, train.classes, config)
        trains = {
            name: _labelled_subset(name, own, val.classes, config) for name, own in trains.items()
        }
    shares = parse_shares(data.dataset or "").values()
    mixed = Mixture(tuple(trains.values()), tuple(shares)) if others else trains[dataset.name]
    return Corpus(mixed, val, uncaptioned, held_out, unscored)


def _unseen(val: Subset, trains: Sequence[Subset], searched: int) -> tuple[Subset, int]:
    """Returns the validation images that no training set has, and the number of the others."""
    if not (searched and val.parts):
        return val, 0
    keys = val.file_keys()
    seen = {key for own in trains for _, both in own.copies_of(keys, searched) for key in both}
    shared = [n for n, both in enumerate(keys.tolist()) if not seen.isdisjoint(both)]
    return val.divide(shared)[0], len(shared)


def _without(train: Subset, val: Subset, searched: int) -> Subset:
    """Returns the training images that are no copies of validation images."""
    if not (searched and train.parts):
        return train
    return train.divide(n for n, _ in train.copies_of(val.file_keys(), searched))[0]


def file_keys(files: Sequence[Location]) -> list[FileKey]:
    """Returns the `file_key` that each readable file would have in a dataset."""
    return [file_key(each) for each in contents_of(files) if isinstance(each, bytes)]


def scored_files(root: Location, hasher: Hasher, labels: LabelsConfig) -> set[FileKey]:
    """Returns the keys of a labelled dataset's validation images."""
    return set(file_keys(LabelledDataset.read(root, hasher, labels).val.files()))


def _by_captions(
    dataset: DatasetFolder, split: Split, given: ValueRange | None
) -> tuple[Subset, Subset]:
    """Returns a split's images with captions, and the others. Raises UsageError if none has any."""
    if not split.captions:
        raise UsageError(
            f'Dataset "{dataset.name}" has no captions. Pretrain on a dataset with captions.'
        )
    return Subset.of(dataset, split, given).by_captions()


def _labelled_subset(name: str, subset: Subset, classes: tuple[str, ...], config: Config) -> Subset:
    """Returns the images that have object categories. Raises UsageError if none have."""
    if classes and subset.classes == classes:
        subset = subset.where(lambda row: row["categories"])
        if subset.parts:
            return subset
    raise UsageError(
        f"model.objective={config.model.objective} needs the same object categories in training "
        f'and validation, which dataset "{name}" lacks. Shard a COCO root that has '
        "annotations/instances_*.json."
    )
