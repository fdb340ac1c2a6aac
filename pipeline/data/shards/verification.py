"""Checks that a stored split still has the bytes of its source."""

import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from pipeline.data.content import Hasher, Survey
from pipeline.data.file_stamps import stamp_files
from pipeline.data.shards.jobs import ShardJob
from pipeline.data.shards.manifest import DatasetFolder, MissingBaseError, Split
from pipeline.data.shards.planner import SplitPlanner
from pipeline.data.shards.read import Subset
from pipeline.data.shards.staging import StageJob
from pipeline.data.shards.tar_indexer import IndexTarJob, unpacked_checksum
from pipeline.data.shards.workload import split_workload
from pipeline.data.sources.files import read_image_file, read_in_order
from pipeline.data.sources.listing import Listing, TarListing
from pipeline.data.workload import Workload
from pipeline.errors import UsageError
from pipeline.io.storage import Location


def survey_source(planner: SplitPlanner, hasher: Hasher) -> Survey:
    """Returns the survey of a source split's images, reading them only if they have changed."""

    def read() -> object:
        whole, suited = Survey(), hasher.suited_to(split_workload(planner, decodes=False))
        for part in suited.map(_survey, *planner.survey_jobs(), *planner.worker_inputs):
            whole.merge(part)
        return asdict(whole)

    return Survey.from_json(hasher.cached(planner.cache_key, planner.stamp, read))


def matches_source(
    dataset: DatasetFolder, split: Split, planner: SplitPlanner, hasher: Hasher
) -> bool | None:
    """True if the split was made from this source with these options; None if that is unknown.

    Only a split of release 0.1.0 can be unknown. It has no content hash, so it is compared by the
    checksums of its tars or its images.
    """
    in_place = isinstance(planner.listing, TarListing)
    if in_place != bool(split.tars_in) or not (in_place or split.identity == planner.identity):
        return False
    if isinstance(listing := planner.listing, TarListing) and not _could_be_tars_of(split, listing):
        return False
    if split.content:
        return split.content == planner.content_hash(survey_source(planner, hasher))
    same = _has_same_files(dataset, split, planner, hasher)
    # An image that was rejected may have been fixed since.
    return None if same and split.rejected and not in_place else same


def differs_only_in_rejects(
    dataset: DatasetFolder, split: Split, planner: SplitPlanner, hasher: Hasher
) -> bool:
    """True if every image that a changed split holds is as in the source."""
    of_files = isinstance(planner.listing, Listing) and not split.tars_in
    same_listing = split.rejected and of_files and split.identity == planner.identity
    return bool(same_listing and _has_same_files(dataset, split, planner, hasher))


def require_same_tars(dataset: DatasetFolder, split: Split, hasher: Hasher) -> None:
    """Raises UsageError if another tool's tars have changed since they were indexed.

    Missing tars and datasets pass, because a finished run does not need them.
    """
    with suppress(MissingBaseError):
        for owner in dataset.owners(split):
            _require_own_tars(*owner, hasher)


def _require_own_tars(dataset: DatasetFolder, split: Split, hasher: Hasher) -> None:
    """Raises UsageError if one of the tars that this dataset has indexed has changed."""
    if not (split.tars_in and split.content):
        return
    folder = Location.parse(split.tars_in)

    def changed_tars() -> list[str]:
        jobs = [(folder, shard.name, shard.sha256) for shard in split.shards]
        tars = [folder / shard.name for shard in split.shards]
        suited = hasher.suited_to(Workload.of_packs(tars, decodes=False))
        names = suited.map(_name_if_changed, jobs, len(jobs), tars[0])
        return sorted(filter(None, names))

    if (folder / split.shards[0].name).is_file() and (
        changed := hasher.cached(("tars", split.content), partial(_stamp_tars, split), changed_tars)
    ):
        raise UsageError(
            f'{folder / changed[0]} has changed since it was indexed as dataset "{dataset.name}". '
            "Restore it, or shard the tars again under another --name."
        )


def remember_same_tars(split: Split, hasher: Hasher) -> None:
    """Saves `require_same_tars` from reading tars that have just been indexed or compared."""
    if split.tars_in and split.content:
        hasher.store(("tars", split.content), _stamp_tars(split), [])


def _stamp_tars(split: Split) -> str | None:
    """Returns the stamp of another tool's tars."""
    assert split.tars_in
    return stamp_files(Location.parse(split.tars_in), (shard.name for shard in split.shards))


def _name_if_changed(job: tuple[Location, str, str]) -> str | None:
    """Returns a tar's name if the tar exists and no longer has the given checksum."""
    folder, name, sha256 = job
    return (
        name if (folder / name).is_file() and unpacked_checksum(folder / name) != sha256 else None
    )


def _survey(job: ShardJob | StageJob) -> Survey:
    """Returns the survey of a job's input."""
    return job.survey()


def _could_be_tars_of(split: Split, listing: TarListing) -> bool:
    """False if the number of tars, or the size of the first, rules out that they are a split's."""
    first = min(split.shards, key=lambda shard: shard.number)
    if max(shard.number for shard in split.shards) >= len(listing.tars):
        return False
    return first.gzipped or (listing.images / listing.tars[first.number]).size() == first.bytes


def _has_same_files(
    dataset: DatasetFolder, split: Split, planner: SplitPlanner, hasher: Hasher
) -> bool | None:
    """True if the split's stored checksums match the source's files; None if they cannot tell."""
    if planner.options.short_side:  # the stored images were encoded again
        return None
    key = ("matches", split.key.content, planner.identity)
    compare = partial(_has_same_tars if split.tars_in else _has_same_images, dataset, split)
    same: bool | None = hasher.cached(key, planner.stamp, partial(compare, planner, hasher))
    return same


def _has_same_tars(
    dataset: DatasetFolder, split: Split, planner: SplitPlanner, hasher: Hasher
) -> bool:
    """True if the source's tars are the split's, and the options select the same samples."""

    def run(function: Callable[[Any], Any], jobs: Iterable[ShardJob]) -> Iterable[Any]:
        return hasher.map(function, jobs, planner.shards, *planner.worker_inputs)

    now = set(filter(None, run(_tar_and_index_checksums, planner.jobs(run))))
    stored = {(shard.sha256, shard.index.sha256) for shard in split.shards}
    if split.identity == planner.identity:  # the same options, whatever this release would index
        return {tar for tar, _ in stored} <= {tar for tar, _ in now}
    return stored == now


def _tar_and_index_checksums(job: IndexTarJob) -> tuple[str, str] | None:
    """Returns the checksums that indexing a tar would store, or None if it has no sample."""
    shard = job.scan()[0].shard
    return (shard.sha256, shard.index.sha256) if shard else None


def _has_same_images(
    dataset: DatasetFolder, split: Split, planner: SplitPlanner, hasher: Hasher
) -> bool | None:
    """True if each stored image has the size and CRC-32 of its file in the source."""
    whole, folder = Subset.of(dataset, replace(split, inherited=[])), planner.listing.images
    jobs = ((folder, replace(whole, parts=(part,))) for part in whole.parts)
    verdicts = set(hasher.map(_shard_has_same_images, jobs, len(whole.parts), folder))
    return False if False in verdicts else None if None in verdicts else True


def _shard_has_same_images(job: tuple[Location, Subset]) -> bool | None:
    """Compares one shard's index with the files in a folder. None if the index has no CRCs."""
    folder, shard = job
    files = read_in_order(
        folder, lambda row: read_image_file(folder, row["source"]), shard.index_rows()
    )
    for row, content in files:
        if "crc32" not in row:
            return None
        if not isinstance(content, bytes) or (len(content), zlib.crc32(content)) != (
            row["size"],
            row["crc32"],
        ):
            return False
    return True


def existed_at(dataset: DatasetFolder, split: Split, moment: float) -> bool:
    """True if the storage shows that the split was written before this time."""
    if split.extends:  # only runs of release 0.1.0 ask, and it could not grow a dataset
        return False
    file = dataset.location / split.shards[0].index.name
    try:
        return bool(file.fs.modified(file.path).timestamp() <= moment)
    except (OSError, NotImplementedError):
        return False
