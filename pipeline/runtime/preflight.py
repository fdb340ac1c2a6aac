"""Checks that a config suits the workers that it has been given."""

import logging
import math

from pipeline.config import Config
from pipeline.data.order import MAX_LANES, micro_batches
from pipeline.data.shards.batches import Mixture, require_cache_room
from pipeline.data.shards.read import Subset
from pipeline.errors import UsageError
from pipeline.runtime.compute import Placement

log = logging.getLogger(__name__)

BACKBONE_STRIDE = 32


def require_batch_statistics(config: Config, placement: Placement) -> None:
    """Raises UsageError if BatchNorm would get a single value per channel, which cannot train."""
    train = config.train
    smallest = micro_batches(train.batch_size, train.device_batch_size, placement.workers, 0)[0]
    if len(smallest) == 1 and config.data.size_at(0) <= BACKBONE_STRIDE:
        early = " with data.early_scale" if config.data.early_scale < 1 else ""
        raise UsageError(
            f"data.image_size={config.data.image_size}{early} and a micro-batch of one image "
            "leave BatchNorm a single value per channel. Raise data.image_size, or raise "
            "train.batch_size and train.device_batch_size."
        )


def require_cache(data: Subset | Mixture, config: Config, placement: Placement) -> None:
    """Raises if a node's shard cache is too small. Warns if several nodes download each shard."""
    require_cache_room(data, config, placement.per_node / placement.workers)
    nodes = math.ceil(placement.workers / placement.per_node)
    lanes = math.gcd(config.train.batch_size, MAX_LANES)
    if lanes < min(nodes, MAX_LANES) and any(each.is_cached for each in Mixture.of(data).subsets):
        log.warning(
            "With train.batch_size=%d, about %.2g nodes download each shard. With a multiple of "
            "%d, each shard is downloaded by one node only.",
            config.train.batch_size,
            nodes / lanes,
            MAX_LANES,
        )
