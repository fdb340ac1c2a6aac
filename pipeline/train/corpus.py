"""The images and captions that a pretraining run trains and validates on, and its tokenizer."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

from pipeline.config import Config, DataConfig
from pipeline.data.shards.manifest import DatasetFolder
from pipeline.data.shards.subset import Subset
from pipeline.data.tokenizer import UNKNOWN, Tokenizer
from pipeline.errors import UsageError
from pipeline.model.objectives import objective_named

log = logging.getLogger(__name__)

TOKENIZER_CAPTIONS = 1_000_000
CHECKED_CAPTIONS = 2000


@dataclass(frozen=True)
class Corpus:
    train: Subset
    val: Subset


def splits_used(data: DataConfig, present: Collection[str], dataset: str) -> dict[str, str]:
    """The split for `train` and, unless a hold-out is needed, the one for `val`."""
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


def open_corpus(dataset: DatasetFolder, config: Config) -> Corpus:
    splits = dataset.require_splits()
    used = splits_used(config.data, splits, dataset.name)
    if not all(splits[name].captions for name in used.values()):
        raise UsageError(f'Dataset "{dataset.name}" has no captions. Pretrain on one that has.')
    train, *rest = (Subset.of(dataset, splits[name]) for name in used.values())
    train, val = (train, rest[0]) if rest else train.hold_out()
    if not train.parts:
        raise UsageError(
            f'Dataset "{dataset.name}" has one image, which validation takes. Shard two or more.'
        )
    train = train.fraction(config.data.fraction, config.data.fraction_seed)
    if objective_named(config.model.objective).needs_categories:
        train, val = (each.where(lambda row: row["categories"]) for each in (train, val))
        if not (train.parts and val.parts and train.classes == val.classes):
            raise UsageError(
                f"model.objective={config.model.objective} needs the same object categories in "
                f'training and validation, which dataset "{dataset.name}" lacks. Shard a COCO '
                "root that has annotations/instances_*.json."
            )
    return Corpus(train, val)


def train_tokenizer(subset: Subset, data: DataConfig) -> Tokenizer:
    return Tokenizer.train(islice(_captions(subset, data), TOKENIZER_CAPTIONS), data.vocab_size)


def warn_of_lost_text(tokenizer: Tokenizer, subset: Subset, data: DataConfig) -> None:
    sample = islice(_captions(subset, data), CHECKED_CAPTIONS)
    encoded = [tokenizer.encode(caption, data.max_tokens + 1) for caption in sample]
    cut = sum(len(tokens) > data.max_tokens for tokens in encoded) / len(encoded)
    unknown = sum(UNKNOWN in tokens for tokens in encoded) / len(encoded)
    if cut > 0.05:
        log.warning("%.0f%% of the captions are cut to data.max_tokens tokens.", 100 * cut)
    if unknown > 0.05:
        log.warning(
            "%.0f%% of the captions have characters that the tokenizer lacks. init.backbone, in "
            "place of init.run, trains a new one.",
            100 * unknown,
        )


def _captions(subset: Subset, data: DataConfig) -> Iterator[str]:
    for row in subset.index_rows():
        yield from row["captions"][: data.captions_per_image]
