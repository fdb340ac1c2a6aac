"""Writing a dataset: have each split's shards written or indexed, and finish with the manifest."""

from collections.abc import Sequence

from pipeline.data.scenes import is_generated
from pipeline.data.shards.duplicates import ParallelMap, with_duplicates
from pipeline.data.shards.intake import Intake, ShardOptions
from pipeline.data.shards.manifest import DatasetFolder, Split
from pipeline.data.shards.plans import carry_out
from pipeline.data.shards.rejects import write_rejects
from pipeline.data.sources.listing import SourceSplit, TarListing
from pipeline.errors import UsageError
from pipeline.plain_names import require_plain_name
from pipeline.progress import progress_bar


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
    dataset: DatasetFolder, intakes: Sequence[Intake], parallel_map: ParallelMap
) -> None:
    """Call it while holding the dataset's lease."""
    dataset.location.discard_partial_writes()
    earlier = dataset.splits()
    splits = earlier | {each.source.name: _write_split(each, parallel_map) for each in intakes}
    write_rejects(dataset, earlier, {each.source.name: each.rejects for each in intakes})
    for intake in intakes:
        split, limit = splits[intake.source.name], intake.options.max_rejected
        intake.rejects.require_few(split.images, limit, split.origin, str(dataset.rejected))
    _delete_unlisted(dataset, splits)
    dataset.write_manifest(splits)
    dataset.receipts.delete_folder()


def _write_split(intake: Intake, parallel_map: ParallelMap) -> Split:
    source, listing, options, rejects = (
        intake.source,
        intake.listing,
        intake.options,
        intake.rejects,
    )
    plans = intake.plans()
    if options.filters.drop_duplicates:
        plans = with_duplicates(intake.plans, intake.shards, parallel_map)
    foreign, shards = isinstance(listing, TarListing), []
    progress = (
        progress_bar(f"Indexing {source.name}", intake.shards, "tar")
        if foreign
        else progress_bar(f"Sharding {source.name}", len(intake.samples))
    )
    with progress as advance:
        for receipt in parallel_map(carry_out, plans):
            shards += [receipt.shard] if receipt.shard else []
            rejects.add(receipt.rejects)
            intake.listed.update(receipt.listed)
            advance(1 if foreign else receipt.given)
    if options.only:
        rejects.add(options.only.absent(intake.listed))
    return Split(
        identity=intake.identity,
        origin=str(source.origin),
        generated=not foreign and is_generated(listing.images),
        images=sum(shard.images for shard in shards),
        captions=sum(shard.captions for shard in shards),
        rejected=rejects.count("image"),
        rejected_captions=rejects.count("caption"),
        classes=list(listing.classes),
        shards=sorted(shards, key=lambda shard: shard.name),
        tars_in=str(listing.images) if foreign else None,
        filtered=rejects.by_filter(options.filters.in_use),
    )


def _delete_unlisted(dataset: DatasetFolder, splits: dict[str, Split]) -> None:
    """An interrupted start with another source or other options may have left some."""
    listed = {shard.index.name for split in splits.values() for shard in split.shards}
    listed |= {each.name for split in splits.values() if not split.tars_in for each in split.shards}
    for stem in (receipt.removesuffix(".json") for receipt in dataset.receipts.names()):
        for name in {f"{stem}.tar", f"{stem}.index.jsonl"} - listed:
            (dataset.location / name).delete()
