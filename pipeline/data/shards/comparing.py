"""Tells whether stored splits hold a source's images, and finds the dataset for a source."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pipeline.data.content import Hasher, Survey
from pipeline.data.file_stamps import stamp_files
from pipeline.data.image_set import ImageSet
from pipeline.data.images.value_range import estimate_range
from pipeline.data.shards.duplicates import jobs_without_duplicates
from pipeline.data.shards.manifest import (
    DatasetFolder,
    MissingBaseError,
    Shard,
    Split,
    SplitKey,
    readable_datasets,
)
from pipeline.data.shards.options import ShardOptions
from pipeline.data.shards.packing import IndexJob, ShardJob, SplitPlan
from pipeline.data.sources.tars import unpacked
from pipeline.data.workload import Workload
from pipeline.errors import UsageError
from pipeline.io.serialization import file_checksum, fingerprint
from pipeline.io.storage import Location


def dataset_for(
    sources: Sequence[ImageSet], hasher: Hasher, name: str | None = None
) -> tuple[DatasetFolder, dict[str, SplitKey]]:
    """Returns the dataset that holds these sources or is to hold them, and its splits' keys.

    With a `name`, only that dataset is compared, and it is used if it is free. Otherwise a new one
    is named by its content, so that changed images or captions make a dataset beside the old one.
    """
    assert hasher.storage
    named = DatasetFolder(hasher.storage, name or "planned")
    plans = {each.name: SplitPlan(named, each, ShardOptions()) for each in sources}
    for dataset, splits in [(named, named.splits())] if name else readable_datasets(hasher.storage):
        if set(splits) == set(plans) and all(holds(splits[n], plans[n], hasher) for n in plans):
            return dataset, {n: split.key for n, split in splits.items()}
    contents, whole = {}, Survey()
    for split, plan in plans.items():
        whole.merge(survey := plan.survey(hasher))
        contents[split] = plan.content(survey)
    if not name or named.splits():
        named = DatasetFolder(hasher.storage, f"captions-{fingerprint(contents)[:8]}")
    value_range = estimate_range(whole.spans)
    return named, {s.name: SplitKey(contents[s.name], value_range, bool(s.tars)) for s in sources}


def is_sharded(dataset: DatasetFolder, sources: Sequence[ImageSet]) -> bool:
    """True if a dataset has the sources' splits, and reads any tars from where they are now."""
    splits = dataset.splits()
    return bool(splits) and all(
        each.name in splits and relocated(splits[each.name], each) == splits[each.name]
        for each in sources
    )


def relocated(split: Split, source: ImageSet) -> Split:
    """Returns a split that reads its tars from the source, which must have the same content."""
    if not (tars := source.tars):
        return split
    shards = [replace(shard, name=tars[shard.number].label) for shard in split.shards]
    return replace(split, shards=shards, tars_in=str(source.tars_in))


def holds(split: Split, plan: SplitPlan, hasher: Hasher) -> bool:
    """True if a stored split was made from the plan's source, with the plan's options."""
    if not _could_hold(split, plan):
        return False
    if split.surveyed:
        return split.content == plan.content(plan.survey(hasher))

    run = partial(map_jobs, plan, hasher)

    def gives_same_files() -> bool:
        now = set(run(_checksums_of, jobs_without_duplicates(plan, run))) - {None}
        return now == {_content_of(shard, bool(split.tars_in)) for shard in split.shards}

    key = "same files", split.content, plan.identity
    return bool(hasher.cached(key, plan.stamp, gives_same_files))


def map_jobs(
    plan: SplitPlan, hasher: Hasher, function: Callable[[Any], Any], jobs: Iterable[ShardJob]
) -> Iterable[Any]:
    """Applies a function that stores nothing to a plan's jobs, on the quickest workers."""
    suited = hasher.suited_to(plan.workload(decodes=True))
    return suited.map(function, jobs, plan.shards, *plan.inputs)


def _could_hold(split: Split, plan: SplitPlan) -> bool:
    """False if the listing, or the number and first size of tars, shows another source."""
    if not ((tars := plan.source.tars) and split.tars_in):
        return split.identity == plan.identity
    first = min(split.shards, key=lambda shard: shard.number)
    if max(shard.number for shard in split.shards) >= len(tars):
        return False
    return first.gzipped or tars[first.number].file.size() == first.bytes


def _checksums_of(job: ShardJob) -> str | None:
    """Returns the checksums of the shard that a job would store, if any."""
    shard = job.dry_run().shard
    return _content_of(shard, isinstance(job, IndexJob)) if shard else None


def _content_of(shard: Shard, in_place: bool) -> str:
    """Returns the checksums that cover a shard's samples. Our own tar holds just those."""
    return shard.sha256 + (shard.index.sha256 if in_place else "")


def require_same_tars(dataset: DatasetFolder, split: Split, hasher: Hasher) -> None:
    """Raises UsageError if another tool's tars have changed since they were indexed.

    Missing tars and datasets pass, because a finished run does not need them.
    """
    with suppress(MissingBaseError):
        for owner, own in dataset.owners(split):
            if not own.tars_in or not (Location.parse(own.tars_in) / own.shards[0].name).is_file():
                continue
            stamp, compare = partial(_stamp_tars, own), partial(_changed_tars, own, hasher)
            if changed := hasher.cached(("tars", own.content), stamp, compare):
                raise UsageError(
                    f"{Location.parse(own.tars_in) / changed[0]} has changed since it was indexed "
                    f'as dataset "{owner.name}". Restore it, or shard the tars again under another '
                    "--name."
                )


def remember_same_tars(split: Split, hasher: Hasher) -> None:
    """Saves `require_same_tars` from reading tars that have just been indexed or compared."""
    if split.tars_in:
        hasher.store(("tars", split.content), _stamp_tars(split), [])


def _stamp_tars(split: Split) -> str | None:
    """Returns the stamp of another tool's tars."""
    assert split.tars_in
    return stamp_files(Location.parse(split.tars_in), (shard.name for shard in split.shards))


def _changed_tars(split: Split, hasher: Hasher) -> list[str]:
    """Reads another tool's tars, and returns the names of those that have changed."""
    assert split.tars_in
    folder = Location.parse(split.tars_in)
    tars = [folder / shard.name for shard in split.shards]
    jobs = [(folder, shard.name, shard.sha256) for shard in split.shards]
    suited = hasher.suited_to(Workload.of_packs(tars, decodes=False))
    return sorted(filter(None, suited.map(_name_if_changed, jobs, len(jobs), tars[0])))


def _name_if_changed(job: tuple[Location, str, str]) -> str | None:
    """Returns a tar's name if the tar exists and no longer has the given checksum."""
    folder, name, sha256 = job
    if not (folder / name).is_file():
        return None
    with unpacked(folder / name) as (path, _):
        return name if file_checksum(path) != sha256 else None
