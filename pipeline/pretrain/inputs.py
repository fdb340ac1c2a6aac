"""What pretraining's datasets add to a run's identity, and how their images are scaled."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pipeline.config import DataConfig
from pipeline.data.content import Hasher, InputChangedError
from pipeline.data.images.decoding import is_deep
from pipeline.data.images.value_range import (
    AS_IN_0_1,
    Scaling,
    ValueRange,
    format_range,
    parse_value_range,
)
from pipeline.data.shards.manifest import DatasetFolder, Split, SplitKey
from pipeline.data.shards.mixture import Corpus, Mixture, parse_shares
from pipeline.data.shards.scaling import first_files, range_for
from pipeline.data.shards.subset import Subset
from pipeline.data.shards.verification import existed_at
from pipeline.errors import DamagedError, UsageError
from pipeline.io.serialization import fingerprint
from pipeline.runs.folder import RunRecord
from pipeline.runs.legacy import Verdict
from pipeline.train.corpus import other_mixture_datasets, splits_used, training_split

log = logging.getLogger(__name__)

_ROLES = ("train", "val", "mixture", "value_range")
"""The inputs of a run that describe its datasets."""


def data_inputs(
    dataset: DatasetFolder, keys: Mapping[str, SplitKey], data: DataConfig, *, legacy: bool = False
) -> dict[str, str]:
    """Returns the fingerprints of the splits that a run reads. `keys` are the first dataset's.

    With `legacy`, returns those that release 0.1.0 would have.
    """
    own = {role: keys[name] for role, name in splits_used(data, keys, dataset.name).items()}
    mixed_in = [training_split(each, data).key for each in other_mixture_datasets(dataset, data)]
    inputs = {role: key.identity if legacy else key.content for role, key in own.items()}
    if mixed_in:
        shares = [str(share) for share in parse_shares(data.dataset or "").values()]
        others = [key.identity if legacy else key.content for key in mixed_in]
        inputs["mixture"] = fingerprint([others, shares])
    ranges = [key.value_range for key in (*own.values(), *mixed_in)]
    if any(ranges) and not (legacy or data.value_range):
        inputs["value_range"] = fingerprint(ranges)
    return inputs


def splits_read(dataset: DatasetFolder, data: DataConfig) -> list[tuple[DatasetFolder, Split]]:
    """Returns each stored split that a run reads, with its dataset."""
    splits = dataset.require_splits()
    own = [(dataset, splits[name]) for name in splits_used(data, splits, dataset.name).values()]
    return own + [(d, training_split(d, data)) for d in other_mixture_datasets(dataset, data)]


def require_same_datasets(
    dataset: DatasetFolder, data: DataConfig, planned: Mapping[str, str], *, legacy: bool = False
) -> None:
    """Raises InputChangedError if the stored datasets no longer give the `planned` inputs."""
    data = data if "val" in planned else replace(data, val_split=None)  # one may have been added
    now = None
    with suppress(UsageError):  # a dataset or a split is gone
        keys = {name: split.key for name, split in dataset.require_splits().items()}
        now = data_inputs(dataset, keys, data, legacy=legacy)
    if now != {role: planned[role] for role in _ROLES if role in planned}:
        raise InputChangedError.of(f'Dataset "{data.dataset or dataset.name}"')


def had_same_datasets(record: RunRecord, dataset: DatasetFolder, data: DataConfig) -> Verdict:
    """Returns whether a run of release 0.1.0 read shards with the checksums of this request's."""
    names = list(record.about.get("mixture") or [record.about["dataset"]])
    theirs = replace(data, dataset=",".join(f"{name}:1" for name in names))
    theirs = replace(
        theirs, val_split=record.settings["data.val_split"] if "val" in record.inputs else None
    )
    try:
        then = splits_read(DatasetFolder(dataset.storage, names[0]), theirs)
    except UsageError:  # deleted since
        return None
    if not all(existed_at(folder, split, record.started) for folder, split in then):
        return None
    if not dataset.splits():  # theirs would have been taken if it had matched the source
        return False
    return [s.checksums for _, s in then] == [s.checksums for _, s in splits_read(dataset, data)]


def has_deep_images(dataset: DatasetFolder, data: DataConfig, hasher: Hasher) -> bool:
    """True if the first images of a split that the run reads include one of more than 8 bits."""

    def look(subset: Subset) -> bool:
        return any(map(is_deep, first_files(subset, data)))

    with suppress(DamagedError, UsageError):  # a finished run does not need its dataset
        return any(
            hasher.cached(
                "deep", partial(str, split.checksums), partial(look, Subset.of(folder, split))
            )
            for folder, split in splits_read(dataset, data)
        )
    return False


def scale_corpus(
    corpus: Corpus, data: DataConfig, *, legacy: bool
) -> tuple[Corpus, ValueRange | None]:
    """Returns the corpus with a value range for each dataset, and the range for the backbone."""
    mixture, given = (
        Mixture.of(corpus.train),
        parse_value_range(data.value_range, "data.value_range"),
    )
    first, *others = mixture.subsets
    scalings: list[Scaling] = [AS_IN_0_1] * len(mixture.subsets)
    if not legacy:
        own = range_for(first, data, given) or range_for(corpus.val, data, given)
        scalings = [own, *(range_for(subset, data, given) for subset in others)]
    ranges = list(dict.fromkeys(each for each in scalings if isinstance(each, tuple)))
    if len(ranges) > 1:
        log.warning(
            "The datasets have the value ranges %s. Each keeps its own, and the backbone records "
            "the first. To use one for all, set data.value_range.",
            " and ".join(map(format_range, ranges)),
        )
    elif ranges:
        log.info("Images of more than 8 bits have the value range %s.", format_range(ranges[0]))
    subsets = tuple(
        replace(s, scaling=own) for s, own in zip(mixture.subsets, scalings, strict=True)
    )
    train = replace(mixture, subsets=subsets) if others else subsets[0]
    return Corpus(train, replace(corpus.val, scaling=scalings[0])), next(iter(ranges), None)
