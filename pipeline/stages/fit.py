"""Checks that a config suits the workers that it has been given."""

from pipeline.config import Config
from pipeline.data.order import micro_batches
from pipeline.data.shards.reader import require_cache_room
from pipeline.data.shards.subset import Subset
from pipeline.errors import UsageError
from pipeline.stages.compute import Placement

BACKBONE_STRIDE = 32


def require_batch_statistics(config: Config, placement: Placement) -> None:
    """BatchNorm cannot train on one value a channel."""
    train = config.train
    smallest = micro_batches(train.batch_size, train.device_batch_size, placement.workers, 0)[0]
    if len(smallest) == 1 and config.data.image_size <= BACKBONE_STRIDE:
        raise UsageError(
            f"data.image_size={config.data.image_size} and one image a forward pass leave "
            "BatchNorm a single value. Raise it, or train.batch_size and train.device_batch_size."
        )


def require_cache(subset: Subset, config: Config, placement: Placement) -> None:
    require_cache_room(subset, config, placement.per_node / placement.workers)
