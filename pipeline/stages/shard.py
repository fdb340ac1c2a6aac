"""`virtex shard`."""

import logging
from collections.abc import Sequence
from typing import Any

from pipeline.data.shards.intake import Intake, ShardOptions
from pipeline.data.shards.manifest import DatasetFolder, Split
from pipeline.data.shards.writing import unwritten, write_dataset
from pipeline.data.sources.listing import SourceSplit
from pipeline.errors import UsageError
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
    if options.only and len(sources) > 1:
        raise UsageError(
            f"--only lists the images of one split, and the source has "
            f"{', '.join(source.name for source in sources)}. Pick one with --split."
        )
    intakes = {s.name: Intake(dataset, s, options) for s in unwritten(dataset, sources, options)}
    if intakes:
        compute.require_shared(
            dataset.storage, *(each.read_by_workers for each in intakes.values())
        )
        with lease(dataset.location, f'the sharding of "{dataset.name}"', wait=wait):
            # Another process may have written them while we waited for the lease.
            if remaining := unwritten(dataset, sources, options):
                write_dataset(dataset, [intakes[source.name] for source in remaining], compute.map)
    if not wait and (earlier := [source.name for source in sources if source.name not in intakes]):
        log.warning(
            "Sharded before, and left as it is: %s. To take in images that were mended since, use "
            "another --name, or delete %s.",
            ", ".join(earlier),
            dataset.location,
        )
    splits = dataset.splits()
    images = sum(splits[name].rejected for name in intakes)
    captions = sum(splits[name].rejected_captions for name in intakes)
    if images or captions:
        log.warning(
            "Images left out: %d. Other captions left out: %d. %s says why.",
            images,
            captions,
            dataset.rejected,
        )
    return _summary(dataset, splits)


def _summary(dataset: DatasetFolder, splits: dict[str, Split]) -> dict[str, Any]:
    return {
        "name": dataset.name,
        "location": str(dataset.location),
        "splits": {
            name: {
                "given": split.images + split.rejected,
                "images": split.images,
                "captions": split.captions,
                "shards": len(split.shards),
                "rejected": split.rejected,
                "filtered": split.filtered,
            }
            for name, split in splits.items()
        },
        "rejected": sum(split.rejected for split in splits.values()),
        "rejected_captions": sum(split.rejected_captions for split in splits.values()),
    }
