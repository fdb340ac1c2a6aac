"""`virtex shard`."""

import logging
from collections.abc import Sequence
from typing import Any

from pipeline.data.shards.manifest import DatasetFolder
from pipeline.data.shards.writing import ShardOptions, unwritten, write_dataset
from pipeline.data.sources.listing import SourceSplit
from pipeline.runs.lease import lease
from pipeline.stages.compute import Compute
from pipeline.storage import require_writable

log = logging.getLogger(__name__)


def shard(
    dataset: DatasetFolder,
    sources: Sequence[SourceSplit],
    options: ShardOptions,
    compute: Compute,
    *,
    wait: bool = False,
) -> dict[str, Any]:
    """`wait` is for a dataset that several runs may ask for at once."""
    require_writable(dataset.storage)
    if listings := {each.name: each.read() for each in unwritten(dataset, sources, options)}:
        compute.require_shared(dataset.storage, *(each.images for each in listings.values()))
        with lease(dataset.location, f'the sharding of "{dataset.name}"', wait=wait):
            # Another process may have written them while we waited for the lease.
            if remaining := unwritten(dataset, sources, options):
                pairs = [(source, listings[source.name]) for source in remaining]
                write_dataset(dataset, pairs, options, compute.map)
    splits = dataset.splits()
    rejected = sum(split.rejected for split in splits.values())
    captions = sum(split.rejected_captions for split in splits.values())
    if listings and (rejected or captions):
        log.warning(
            "Images left out: %d. Empty captions of other images: %d. %s says why.",
            rejected,
            captions,
            dataset.rejected,
        )
    return {
        "name": dataset.name,
        "location": str(dataset.location),
        "splits": {
            name: {
                "images": split.images,
                "captions": split.captions,
                "shards": len(split.shards),
                "rejected": split.rejected,
            }
            for name, split in splits.items()
        },
        "rejected": rejected,
        "rejected_captions": captions,
    }
