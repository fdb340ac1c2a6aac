"""`virtex shard`: packs captioned images into a dataset."""

from collections.abc import Sequence
from typing import Any

from pipeline.data.image_set import MAX_REJECTED
from pipeline.data.images.value_range import parse_value_range
from pipeline.data.shards import write
from pipeline.data.shards.manifest import DatasetFolder
from pipeline.data.shards.options import Filters, NameList, ShardOptions
from pipeline.data.sources.readers import open_images
from pipeline.data.sources.rows import Columns
from pipeline.errors import UsageError
from pipeline.io.storage import Location
from pipeline.runtime import arguments
from pipeline.runtime.arguments import number, optional_whole_number, whole_number
from pipeline.runtime.compute import Compute


def shard_sources(
    paths: Sequence[str],
    name: str,
    storage: Location,
    compute: Compute,
    *,
    images: Location | None = None,
    split: str | None = None,
    image_column: str | None = None,
    caption_columns: Sequence[str] = (),
    split_column: str | None = None,
    extend: str | None = None,
    shard_size: int = ShardOptions.shard_size,
    size: int | None = None,
    max_rejected: float = MAX_REJECTED,
    min_caption_length: int | None = None,
    max_caption_length: int | None = None,
    min_side: int | None = None,
    drop_duplicates: bool = False,
    only: Location | None = None,
    value_range: Sequence[float] | None = None,
) -> dict[str, Any]:
    """Shards the sources at `paths` into the dataset `name`, and returns its summary.

    With `extend`, the dataset also has the samples of the dataset of that name.
    """
    if not paths:
        raise UsageError("There is no source to shard. Name a file or a folder.")
    dataset = DatasetFolder(storage, name)
    options = ShardOptions(
        shard_size,
        size,
        max_rejected,
        Filters(min_caption_length, max_caption_length, min_side, bool(drop_duplicates)),
        NameList.read(only) if only else None,
        parse_value_range(value_range, "--value-range"),
    )
    columns = Columns(image_column, tuple(caption_columns), split_column)
    sources = open_images(paths, images=images, split=split, columns=columns)
    return write.shard(dataset, sources, compute, options, extend=extend)


def shard(
    paths: Sequence[str],
    name: str,
    storage: Location,
    options: ShardOptions,
    compute: Compute,
    *,
    images: Location | None = None,
    split: str | None = None,
    image_column: str | None = None,
    caption_columns: Sequence[str] = (),
    split_column: str | None = None,
    extend: str | None = None,
) -> dict[str, Any]:
    """Shards the sources at `paths` into the dataset `name`, and returns its summary.

    With `extend`, the dataset also has the samples of the dataset of that name.
    """
    if not paths:
        raise UsageError("There is no source to shard. Name a file or a folder.")
    dataset = DatasetFolder(storage, name)
    columns = Columns(image_column, tuple(caption_columns), split_column)
    sources = open_images(paths, images=images, split=split, columns=columns)
    return write.shard(dataset, sources, compute, options, extend=extend)


def make_filters(
    min_caption_length: int | None,
    max_caption_length: int | None,
    min_side: int | None,
    drop_duplicates: bool,
) -> Filters:
    """Returns the filters for noisy data. Raises UsageError for a number out of range."""
    return Filters(
        optional_whole_number("min_caption_length", min_caption_length, 1),
        optional_whole_number("max_caption_length", max_caption_length, 1),
        optional_whole_number("min_side", min_side, 1),
        bool(drop_duplicates),
    )


def make_options(
    shard_size: int,
    size: int | None,
    max_rejected: float,
    filters: Filters,
    only: Location | None,
    value_range: Sequence[float] | None = None,
) -> ShardOptions:
    """Returns the options of sharding. Raises UsageError for a number out of range."""
    return ShardOptions(
        whole_number("shard_size", shard_size, 1),
        optional_whole_number("size", size, 32),
        float(number("max_rejected", max_rejected, 0, 1)),
        filters,
        NameList.read(only) if only else None,
        arguments.value_range(value_range),
    )
