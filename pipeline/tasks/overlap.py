"""Counts a task's evaluation images that its backbone was pretrained on."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from pipeline.config import ModelConfig
from pipeline.data.image_set import count_shared
from pipeline.data.scenes import is_generated
from pipeline.data.shards.batches import Mixture
from pipeline.data.shards.manifest import DatasetFolder
from pipeline.data.shards.read import Subset, file_key
from pipeline.errors import PipelineError
from pipeline.io.storage import Location
from pipeline.model.backbone_sources import BackboneSource
from pipeline.model.objectives.custom import is_custom
from pipeline.recipes.keys import PRETRAIN
from pipeline.runs.run import Run, RunRecord
from pipeline.task_table import TRANSFER_TASKS
from pipeline.tasks.base import TransferTask
from pipeline.train.corpus import file_keys, open_corpus, other_mixture_datasets

log = logging.getLogger(__name__)

MOST_COMPARED = 200_000
"""How many of a run's pretraining images are compared with the user's validation images."""


def overlap_with_pretraining(backbone: BackboneSource, task: TransferTask) -> dict[str, int | None]:
    """Warns of evaluation images that pretraining saw, and returns the result's field on them.

    COCO's images are compared by name, and their count is None if it cannot be known. The user's
    own are compared by their bytes, which gives a lower bound, so a count of 0 is left out.
    """
    if task.summary.eval_names:
        seen = _count_by_name(backbone, task)
    elif not (TRANSFER_TASKS[task.name].own_data and (seen := _count_copies(backbone, task))):
        return {}
    if seen:
        log.warning(
            "%s was pretrained on %d of the %d validation images, so its score will be too good. "
            "To avoid that, validate on images that pretraining did not use.",
            *(backbone.label, seen, task.summary.eval_images),
        )
    return {"eval_images_seen_in_pretraining": seen}


def _count_by_name(backbone: BackboneSource, task: TransferTask) -> int | None:
    """Counts the evaluation images with a pretraining image's name. None if some are unknown."""
    if not backbone.run:
        return 0 if backbone.kind in ("random", "imagenet") else None
    known = []
    for images in _pretraining_images(backbone.run, is_generated(task.root)):
        if images is None:
            return None
        known.append(images)
    trained_on = (_image_id(row["source"]) for images in known for row in images.index_rows())
    return count_shared(trained_on, map(_image_id, task.summary.eval_names))


def _count_copies(backbone: BackboneSource, task: TransferTask) -> int:
    """Counts the evaluation files that have the size and CRC-32 of a pretraining image."""
    stored = set()
    with suppress(PipelineError):  # a damaged dataset is not this run's concern
        known = _pretraining_images(backbone.run, is_generated(task.root)) if backbone.run else ()
        for images in filter(None, known):
            stored |= set(map(file_key, islice(images.index_rows(), MOST_COMPARED)))
    files = task.summary.eval_files
    return count_shared(stored, file_keys(files)) if stored and files else 0


def _pretraining_images(run: Run, generated: bool) -> Iterator[Subset | Mixture | None]:
    """Yields the images that a run, and each run that it started from, was pretrained on.

    Yields None for training images that are not known. Generated scenes and real images never
    overlap, although their names may, so only one kind is yielded.
    """
    visited = set()
    while run.name not in visited and (record := run.record()):
        visited.add(run.name)
        has_trained = record.task == PRETRAIN and not (run.result() or {}).get("kept_start")
        if has_trained and record.about["generated"] == generated:
            yield _training_images(run.storage, record)
        if "backbone_run" not in record.about:
            from_scratch = "random" if record.task == PRETRAIN else None
            if record.about.get("backbone_kind", from_scratch) == "random":
                return
            break
        run = Run(run.storage, record.about["backbone_run"])
    yield None


def _training_images(storage: Location, record: RunRecord) -> Subset | Mixture | None:
    """Returns the images of a pretraining run, or None if one of its datasets is gone."""
    config = record.config
    if is_custom(config.model.objective):  # its module may be absent here
        config = replace(config, model=ModelConfig())
    labels = Location.parse(url) if (url := config.data.exclude_val_of) else None
    if labels and not (labels.is_file() or labels.is_folder()):  # moved since
        config = replace(config, data=replace(config.data, exclude_val_of=None))
    dataset = DatasetFolder(storage, record.about["dataset"])
    datasets = dataset, *other_mixture_datasets(dataset, config.data)
    is_stored = all(each.is_readable() for each in datasets)
    return open_corpus(dataset, config).train if is_stored else None


def _image_id(name: str) -> str:
    """Returns a key that is equal for COCO's 2014 and 2017 names of one photograph."""
    stem = re.split(r"[/\\]", name)[-1].rpartition(".")[0]
    return stem[-12:] if re.search(r"\d{12}$", stem) else stem
