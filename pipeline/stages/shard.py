"""`virtex shard`."""

import logging
from collections.abc import Sequence
from typing import Any

from pipeline.data.shards.intake import Intake, ShardOptions
from pipeline.data.shards.manifest import DatasetFolder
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
    summary = _summary(dataset)
    if intakes and (summary["rejected"] or summary["rejected_captions"]):
        log.warning(
            "Images left out: %d. Other captions left out: %d. %s says why.",
            summary["rejected"],
            summary["rejected_captions"],
            dataset.rejected,
        )
    return summary


def _summary(dataset: DatasetFolder) -> dict[str, Any]:
    splits = dataset.splits()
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
