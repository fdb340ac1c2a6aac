"""Chooses the value range with which a run reads sharded images of more than 8 bits."""

from collections.abc import Iterator

from pipeline.config import DataConfig
from pipeline.data.images.decoding import undeclared_span
from pipeline.data.images.value_range import SAMPLED_IMAGES, ValueRange, choose_range
from pipeline.data.shards.reader import Reader
from pipeline.data.shards.subset import Subset


def first_files(subset: Subset, data: DataConfig) -> Iterator[bytes]:
    """Yields a subset's first image files. They lie together, so few shards are downloaded."""
    return map(Reader(subset, data).file, range(min(len(subset), SAMPLED_IMAGES)))


def range_for(subset: Subset, data: DataConfig, given: ValueRange | None) -> ValueRange | None:
    """Returns the given range, or else the dataset's own.

    A dataset of release 0.1.0 has none, so its range is estimated here.
    """
    own = subset.scaling if isinstance(subset.scaling, tuple) else None
    if not own or given in (None, own):
        return given or own
    spans = list(filter(None, map(undeclared_span, first_files(subset, data))))
    return choose_range(given, spans, f'dataset "{subset.folder.name}"')
