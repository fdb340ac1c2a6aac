"""Writing a dataset: shuffle each split, have its shards written, and finish with the manifest."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass

from pipeline.data.order import share
from pipeline.data.scenes import is_generated
from pipeline.data.shards.manifest import DatasetFolder, Split
from pipeline.data.shards.tars import Receipt, ShardPlan, write_shard
from pipeline.data.sources.listing import Listing, Reject, SourceSplit
from pipeline.errors import UsageError
from pipeline.progress import progress_bar
from pipeline.storage import fingerprint, json_lines, require_plain_name

ALWAYS_TOLERATED = 20

ParallelMap = Callable[[Callable[[ShardPlan], Receipt], Sequence[ShardPlan]], Iterable[Receipt]]


@dataclass(frozen=True)
class ShardOptions:
    shard_size: int = 1000
    short_side: int | None = None
    max_rejected: float = 0.05

    def identity_of(self, source: SourceSplit) -> str:
        return fingerprint([source.identity, self.shard_size, self.short_side])


def unwritten(
    dataset: DatasetFolder, sources: Sequence[SourceSplit], options: ShardOptions
) -> list[SourceSplit]:
    """Splits may be added to a dataset, but never changed: runs refer to them."""
    stored = dataset.splits()
    for source in sources:
        require_plain_name(source.name, "a split's name")
        if source.name in stored and stored[source.name].identity != options.identity_of(source):
            raise UsageError(
                f'Dataset "{dataset.name}" already has a split "{source.name}", made from '
                f"{stored[source.name].origin} with other content or options. Use another --name "
                f"or --split, or delete {dataset.location}."
            )
    return [source for source in sources if source.name not in stored]


def write_dataset(
    dataset: DatasetFolder,
    listings: Sequence[tuple[SourceSplit, Listing]],
    options: ShardOptions,
    parallel_map: ParallelMap,
) -> None:
    """Call it while holding the dataset's lease."""
    dataset.location.discard_partial_writes()
    splits = dataset.splits()
    rejected = [row for row in dataset.rejected_rows() if row["split"] in splits]
    rejects: dict[str, list[Reject]] = {}
    for source, listing in listings:
        splits[source.name], rejects[source.name] = _write_split(
            dataset, source, listing, options, parallel_map
        )
        rejected += [{"split": source.name} | asdict(reject) for reject in rejects[source.name]]
    dataset.rejected.write_bytes(json_lines(rejected))
    for name, own in rejects.items():
        _require_few_rejects(dataset, splits[name], own, options.max_rejected)

    # An interrupted start with other options may have left shards that nothing lists.
    listed = {shard.name for split in splits.values() for shard in split.shards}
    for stem in (receipt.removesuffix(".json") for receipt in dataset.receipts.names()):
        if f"{stem}.tar" not in listed:
            (dataset.location / f"{stem}.tar").delete()
            (dataset.location / f"{stem}.index.jsonl").delete()
    dataset.write_manifest(splits)
    dataset.receipts.delete_folder()


def _write_split(
    dataset: DatasetFolder,
    source: SourceSplit,
    listing: Listing,
    options: ShardOptions,
    parallel_map: ParallelMap,
) -> tuple[Split, list[Reject]]:
    identity = options.identity_of(source)
    samples = sorted(listing.samples, key=lambda sample: fingerprint(sample.source))
    count = math.ceil(len(samples) / options.shard_size)
    plans = [
        ShardPlan(
            dataset,
            f"{source.name}-{number:06d}",
            identity,
            listing.images,
            samples[span.start : span.stop],
            span.start,
            options.short_side,
        )
        for number, span in enumerate(share(len(samples), count, n) for n in range(count))
    ]
    shards, rejects = [], list(listing.rejects)
    with progress_bar(f"Sharding {source.name}", len(samples)) as advance:
        for receipt in parallel_map(write_shard, plans):
            shards += [receipt.shard] if receipt.shard else []
            rejects += receipt.rejects
            advance(receipt.given)
    kinds = Counter(reject.kind for reject in rejects)
    split = Split(
        identity=identity,
        origin=str(source.origin),
        generated=is_generated(listing.images),
        images=sum(shard.images for shard in shards),
        captions=sum(shard.captions for shard in shards),
        rejected=kinds["image"],
        rejected_captions=kinds["caption"],
        classes=list(listing.classes),
        shards=sorted(shards, key=lambda shard: shard.name),
    )
    return split, sorted(rejects, key=lambda reject: reject.source)


def _require_few_rejects(
    dataset: DatasetFolder, split: Split, rejects: list[Reject], limit: float
) -> None:
    given = split.images + split.rejected
    if split.images and (split.rejected <= ALWAYS_TOLERATED or split.rejected <= limit * given):
        return
    reason, times = Counter(r.reason for r in rejects if r.kind == "image").most_common(1)[0]
    example = next(reject.source for reject in rejects if reject.reason == reason)
    way_out = f", or raise --max-rejected from {limit:.0%}" if split.images else ""
    raise UsageError(
        f"{split.origin}: {split.rejected} of {given} images ({split.rejected / given:.1%}) were "
        f'rejected. For {times}, such as "{example}": {reason}. {dataset.rejected} lists them all. '
        f"Mend them or check --images{way_out}, and repeat the command."
    )
