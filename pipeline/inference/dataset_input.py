"""`--data` and `--split`, with which a command takes a sharded dataset in place of images."""

import logging

from pipeline.data.shards.manifest import DatasetFolder, Split
from pipeline.errors import UsageError

log = logging.getLogger(__name__)


def require_images_or_dataset(has_images: bool, dataset: str | None, split: str | None) -> None:
    """Raises UsageError unless the user named either images or a dataset."""
    if has_images == bool(dataset):
        raise UsageError("Name either images and folders, or a sharded dataset with --data.")
    if split and not dataset:
        raise UsageError("--split is for a sharded dataset. Name one with --data.")


def choose_split(dataset: DatasetFolder, given: str | None, default: str) -> tuple[str, Split]:
    """Returns a split after its name: the given one, the only one, or else the default."""
    splits = dataset.require_splits()
    name = given or (next(iter(splits)) if len(splits) == 1 else default)
    split = dataset.require_split(name)
    if len(splits) > 1 and not given:
        log.info('Using the split "%s". --split chooses among %s.', name, ", ".join(splits))
    return name, split
