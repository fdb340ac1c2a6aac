"""Writes a dataset from its source splits: the shards first, and the manifest last."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from pipeline.data.content import Hasher, InputChangedError, Survey, Workers
from pipeline.data.images.value_range import ValueRange, choose_range, format_range
from pipeline.data.scenes import is_generated
from pipeline.data.shards.duplicates import ParallelMap
from pipeline.data.shards.filtering import write_rejects
from pipeline.data.shards.growth import Base
from pipeline.data.shards.jobs import run_shard_job
from pipeline.data.shards.manifest import DatasetFolder, Split
from pipeline.data.shards.overlap import warn_of_overlap
from pipeline.data.shards.planner import ShardOptions, SplitPlanner
from pipeline.data.shards.read import Subset
from pipeline.data.shards.verification import (
    differs_only_in_rejects,
    matches_source,
    remember_same_tars,
    require_same_tars,
    survey_source,
)
from pipeline.data.shards.workload import split_workload
from pipeline.data.sources.listing import AnyListing, SourceSplit, TarListing
from pipeline.data.workload import Workload
from pipeline.errors import UsageError
from pipeline.io.progress import progress_bar
from pipeline.io.storage import require_plain_name, require_writable
from pipeline.runs.lease import lease
from pipeline.runs.needs import write_needs

log = logging.getLogger(__name__)


def shard(
    dataset: DatasetFolder,
    sources: Sequence[SourceSplit],
    options: ShardOptions,
    compute: Workers,
    *,
    wait: bool = False,
    check: Callable[[Mapping[str, Split]], None] | None = None,
    extend: str | None = None,
) -> dict[str, Any]:
    """Shards the splits that the dataset does not have yet, and returns its summary.

    With `wait`, waits for another process that is writing the same dataset, as when several runs
    ask for it at once. `check` may refuse the splits before they become final. A split of
    another tool's tars that have moved is pointed at their new place. `extend` names a dataset
    whose splits the new one inherits.
    """
    require_writable(dataset.storage)
    if options.only and len(sources) > 1:
        raise UsageError(
            f"--only lists the images of one split, and the source has "
            f"{', '.join(source.name for source in sources)}. Pick one with --split."
        )
    hasher, stored = Hasher(dataset.storage, compute), dataset.splits()
    if base := Base.open(dataset, stored, extend):
        sources = base.keeping_validation(sources, dataset.name)
        options = replace(options, value_range=base.value_range(options.value_range))
        for split in base.splits.values():
            require_same_tars(base.dataset, split, hasher)
    for source in sources:
        require_plain_name(source.name, "a split's name")
    planners = {source.name: SplitPlanner(dataset, source, options, base) for source in sources}
    _require_same_splits(dataset, stored, planners, hasher)
    new = [name for name in planners if name not in stored]
    if new:
        workloads = (split_workload(planners[name], decodes=True) for name in new)
        compute = compute.suited_to(sum(workloads, Workload()))
        inputs = (each for name in new for each in planners[name].worker_inputs)
        compute.require_shared(dataset.storage, *inputs)
    if new or _with_moved_tars(stored, planners) != stored:
        with lease(dataset.location, f'the sharding of "{dataset.name}"', wait=wait):
            if dataset.splits() != stored:  # another process wrote it while we waited
                Base.open(dataset, dataset.splits(), extend)
                _require_same_splits(dataset, dataset.splits(), planners, hasher)
            reads = [each for name in new for each in planners[name].worker_inputs]
            reads += [base.dataset.location] if base else []
            write_needs(dataset.location, dataset.storage, reads)
            _write_dataset(dataset, planners, base, compute, check)
            write_needs(dataset.location, dataset.storage, [])  # the manifest says it now
    splits = dataset.splits()
    if not wait and new and {"train", "val"} <= set(splits):
        warn_of_overlap(*(Subset.of(dataset, splits[name]) for name in ("train", "val")))
    if not wait and (same := [name for name in planners if stored.get(name) == splits[name]]):
        log.info("Sharded before, and left as it is: %s.", ", ".join(same))
    images = sum(splits[name].rejected for name in new)
    captions = sum(splits[name].rejected_captions for name in new)
    if images or captions:
        log.warning(
            "Images left out: %d. Other captions left out: %d. The reasons are in %s.",
            images,
            captions,
            dataset.rejected,
        )
    return summarise(dataset, splits)


def summarise(dataset: DatasetFolder, splits: dict[str, Split]) -> dict[str, Any]:
    """Returns the dataset's counts, as `virtex shard --json` prints them."""
    extends = next((split.extends for split in splits.values()), None)
    return {
        "name": dataset.name,
        "location": str(dataset.location),
        **({"extends": extends} if extends else {}),
        "splits": {
            name: {
                "given": split.images + split.rejected,
                "images": split.images,
                "captions": split.captions,
                "shards": len(split.shards),
                "rejected": split.rejected,
                "filtered": split.filtered,
                **({"inherited": sum(each.images for each in split.inherited)} if extends else {}),
                **({"value_range": list(split.value_range)} if split.value_range else {}),
            }
            for name, split in splits.items()
        },
        "rejected": sum(split.rejected for split in splits.values()),
        "rejected_captions": sum(split.rejected_captions for split in splits.values()),
    }


def warn_of_unverified_split(dataset: DatasetFolder, name: str) -> None:
    """Warns that a split of release 0.1.0 may differ from its source."""
    log.warning(
        'Split "%s" of dataset "%s" was stored by release 0.1.0, and it cannot be verified that '
        "the source still has the same images. To shard it again, run `virtex delete dataset %s` "
        "and repeat the command.",
        *(name, dataset.name, dataset.name),
    )


def has_moved(split: Split, listing: AnyListing) -> bool:
    """True if the source names a split's tars in another place than the manifest does."""
    return _relocate(split, listing) != split


def _require_same_splits(
    dataset: DatasetFolder,
    stored: Mapping[str, Split],
    planners: Mapping[str, SplitPlanner],
    hasher: Hasher,
) -> None:
    """Raises UsageError if a stored split has other content or options than its source.

    Splits may be added but never changed, because runs refer to them.
    """
    for name, planner in planners.items():
        given, own = planner.options.value_range, _value_range_of(stored)
        if given and given != own and (own or name in stored):
            raise UsageError(
                f'Dataset "{dataset.name}" was sharded with '
                f"{f'the value range {format_range(own)}' if own else 'no value range'}, which its "
                "splits share. Use another --name, or set data.value_range when you train."
            )
        same = name not in stored or matches_source(dataset, stored[name], planner, hasher)
        if same is None:
            warn_of_unverified_split(dataset, name)
        elif not same and differs_only_in_rejects(dataset, stored[name], planner, hasher):
            log.warning(
                'Images that split "%s" rejected have changed since, and are still left out. To '
                "include them, use another --name, or first run `virtex delete dataset %s`.",
                *(name, dataset.name),
            )
        elif not same:
            raise UsageError(
                f'Dataset "{dataset.name}" already has a split "{name}", made from '
                f"{stored[name].origin} with other images, captions or options. Use another "
                f"--name or --split, or first run `virtex delete dataset {dataset.name}`."
            )


def _value_range_of(splits: Mapping[str, Split]) -> ValueRange | None:
    """Returns the value range that a dataset's splits share, if any has one."""
    return next((split.value_range for split in splits.values() if split.value_range), None)


def _with_moved_tars(
    stored: Mapping[str, Split], planners: Mapping[str, SplitPlanner]
) -> dict[str, Split]:
    """Returns the stored splits, each pointing at the tars of its source."""
    return {
        name: _relocate(split, planners[name].listing) if name in planners else split
        for name, split in stored.items()
    }


def _relocate(split: Split, listing: AnyListing) -> Split:
    """Returns a split that reads the listing's tars, which must have the same content."""
    if not isinstance(listing, TarListing):
        return split
    shards = [replace(shard, name=listing.tars[shard.number]) for shard in split.shards]
    return replace(split, shards=shards, tars_in=str(listing.images))


def _write_dataset(
    dataset: DatasetFolder,
    planners: Mapping[str, SplitPlanner],
    base: Base | None,
    compute: Workers,
    check: Callable[[Mapping[str, Split]], None] | None,
) -> None:
    """Writes the missing splits, the list of rejects and the manifest.

    The caller must hold the dataset's lease.
    """
    dataset.location.discard_partial_writes()
    hasher, stored = Hasher(dataset.storage), dataset.splits()
    splits, sample = _with_moved_tars(stored, planners), Survey()
    for name in (name for name in stored if splits[name] != stored[name]):
        log.info("Split %s now reads its tars from %s.", name, splits[name].tars_in)
    new = {name: planner for name, planner in planners.items() if name not in stored}
    for name, planner in new.items():
        stamp = planner.stamp()
        splits[name], survey = _write_split(planner, compute.map, stamp)
        sample.merge(survey)
        if planner.stamp() == stamp:
            hasher.store(planner.cache_key, stamp, asdict(survey))
        elif survey_source(planner, replace(hasher, workers=compute)) != survey:
            raise InputChangedError.of(planner.source.origin)
    if check:
        check(splits)
    write_rejects(dataset, stored, {name: planner.rejects for name, planner in new.items()})
    for name, planner in new.items():
        planner.rejects.require_within_limit(
            splits[name].images,
            planner.options.max_rejected,
            splits[name].origin,
            str(dataset.rejected),
        )
    known = next(iter(planners.values())).options.value_range or _value_range_of(stored)
    setting = "data.value_range, or --value-range LOW HIGH of `virtex shard`"
    # A transfer task chooses the range for its labelled images itself, with its backbone.
    spans = sample.spans if any(splits[name].captions for name in new) else []
    value_range = choose_range(known, spans, f'dataset "{dataset.name}"', setting)
    if base:
        base.require_readable()
        added = (name for name in (*base.splits, *new) if name not in stored)
        splits = {n: splits[n] for n in stored} | {n: base.inherit(n, splits.get(n)) for n in added}
    splits |= {n: replace(splits[n], value_range=value_range) for n in splits if n not in stored}
    _delete_unlisted(dataset, splits)
    dataset.staging.delete_folder()
    dataset.write_manifest(splits)
    dataset.receipts.delete_folder()
    for name in planners:
        remember_same_tars(splits[name], hasher)


def _write_split(
    planner: SplitPlanner, parallel_map: ParallelMap, stamp: str | None
) -> tuple[Split, Survey]:
    """Runs all shard jobs of one split. Returns its record for the manifest, and its survey."""
    source, listing, options, rejects = (
        planner.source,
        planner.listing,
        planner.options,
        planner.rejects,
    )
    survey = planner.stage(parallel_map)
    plans = (replace(job, stamp=stamp) for job in planner.jobs(parallel_map))
    existing_tars, shards = isinstance(listing, TarListing), []
    progress = (
        progress_bar(f"Indexing {source.name}", planner.shards, "tar")
        if existing_tars
        else progress_bar(f"Sharding {source.name}", len(planner.samples))
    )
    with progress as advance:
        for receipt in parallel_map(run_shard_job, plans):
            shards += [receipt.shard] if receipt.shard else []
            rejects.add(receipt.rejects)
            survey.merge(receipt.survey)
            planner.listed.update(receipt.listed)
            advance(1 if existing_tars else receipt.given)
    if options.only:
        rejects.add(options.only.rejects_for_missing(planner.listed))
    filters = options.filters.in_use
    if planner.base:
        filters.append("validation")
    split = Split(
        identity=planner.identity,
        origin=str(source.origin),
        generated=any(map(is_generated, planner.folders)),
        images=sum(shard.images for shard in shards),
        captions=sum(shard.captions for shard in shards),
        rejected=rejects.count("image"),
        rejected_captions=rejects.count("caption"),
        classes=planner.classes,
        shards=sorted(shards, key=lambda shard: shard.name),
        tars_in=str(listing.images) if existing_tars else None,
        filtered=rejects.by_filter(filters),
        content=planner.content_hash(survey),
        short_side=options.short_side,
    )
    return split, survey


def _delete_unlisted(dataset: DatasetFolder, splits: dict[str, Split]) -> None:
    """Deletes the shards that have a receipt but are not in `splits`.

    An interrupted attempt with another source or other options may have left some.
    """
    listed = {shard.index.name for split in splits.values() for shard in split.shards}
    listed |= {each.name for split in splits.values() if not split.tars_in for each in split.shards}
    for stem in (receipt.removesuffix(".json") for receipt in dataset.receipts.names()):
        for name in {f"{stem}.tar", f"{stem}.index.jsonl"} - listed:
            (dataset.location / name).delete()
