"""Tells whether a stored split may be written again, to take in images that it once rejected."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pipeline.data.content import Hasher
from pipeline.data.external_sort import ExternalSorter
from pipeline.data.shards.comparing import map_jobs
from pipeline.data.shards.duplicates import hash_images, jobs_without_duplicates
from pipeline.data.shards.manifest import Split, needed_datasets, readable_datasets
from pipeline.data.shards.packing import SplitPlan
from pipeline.data.shards.read import Subset, file_key
from pipeline.data.sources.caption_folders import stem_of
from pipeline.data.sources.files import text_lines
from pipeline.errors import PipelineError, UsageError, shortened_list
from pipeline.runs.run import Run


def is_repaired(split: Split, plan: SplitPlan, hasher: Hasher) -> bool:
    """True if the source has the split's samples unchanged, and adds only images it rejected."""
    dataset, size = plan.dataset, plan.options.short_side
    is_staged = plan.source.packs and not plan.source.tars
    if is_staged or split.short_side != size or not dataset.rejected.is_file():
        return False
    rejected: ExternalSorter[None] = ExternalSorter()
    for row in map(json.loads, text_lines(dataset.rejected)):
        if row["split"] == plan.source.name and "filter" not in row:
            rejected.add(stem_of(row["source"]), None)
    if not len(rejected):
        return False
    stored: ExternalSorter[tuple[object, object]] = ExternalSorter()
    for row in Subset.of(dataset, replace(split, inherited=[])).index_rows():
        stored.add(row["source"], (file_key(row), tuple(row["captions"])))

    run, hashes = partial(map_jobs, plan, hasher), partial(hash_images, [size] if size else [])
    unchanged, added, same_listing = 0, 0, split.identity == plan.identity
    for images in run(hashes, jobs_without_duplicates(plan, run)):
        for image in images:
            before = stored.values_of(image.name)
            if any((key, image.captions) in before for key in image.stored_as):
                unchanged += 1
            elif not before and (same_listing or rejected.values_of(stem_of(image.name))):
                added += 1
            else:
                return False
    return unchanged == len(stored) and (added > 0 or same_listing)


def require_unused(plan: SplitPlan) -> None:
    """Raises UsageError if a grown dataset or an unfinished run needs the dataset as it is."""
    if users := list(_users(plan)):
        raise UsageError(
            f'{plan.source.origin} has repaired images, but dataset "{plan.dataset.name}" must '
            f"stay as it is for {shortened_list(users)}. Use another --name."
        )


def _users(plan: SplitPlan) -> Iterator[str]:
    """Yields the grown datasets and the unfinished runs that read the plan's dataset."""
    storage, name = plan.dataset.storage, plan.dataset.name
    for dataset, splits in readable_datasets(storage):
        if name in needed_datasets(splits):
            yield f'dataset "{dataset.name}"'
    for run in Run.folders(storage):
        with suppress(PipelineError):  # a damaged run cannot resume
            record = None if run.result_file.is_file() else run.record()
            if record and name in (record.about.get("dataset"), *record.about.get("mixture", ())):
                yield f'the unfinished run "{run.name}"'
