"""`linear` and `finetune` on the user's own labels, and what they share with `few-shot`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from pipeline.config import Config
from pipeline.data.labelled_dataset import LabelledDataset
from pipeline.data.sources.label_layouts import LabelledImage, dataset_name
from pipeline.data.sources.listing import FileSplit, Listing, Sample
from pipeline.errors import UsageError, count_with_noun
from pipeline.io.spreadsheets import csv_text
from pipeline.io.storage import Location
from pipeline.model.backbone import Backbone
from pipeline.runs.folder import RunFolder
from pipeline.tasks.base import DatasetSummary, Measure, PreparedTask, RunContext, TransferTask
from pipeline.tasks.classification import LinearClassification
from pipeline.train.automatic import with_automatic_values
from pipeline.train.task import Outcome
from pipeline.train.world import World

log = logging.getLogger(__name__)

EPOCHS = 20
STEPS = (300, 20_000)
"""With `train.steps=auto` a run takes so many epochs, but a number of steps within this range."""


class OwnLabelsTask(TransferTask):
    """A classification task on class folders or a table, which need no validation set."""

    def read_dataset(self, config: Config) -> DatasetSummary:
        """Reads the labels, and holds out a validation set if there is none."""
        self.labelled = data = LabelledDataset.read(self.root, self.hasher)
        train, val = ([image.file for image in part] for part in (data.train, data.val))
        return DatasetSummary(data.identity, len(train), len(val), (), train, val)

    def with_schedule(self, config: Config) -> Config:
        """Returns the config with the batch and the length fitted to the training images."""
        images = max(1, round(config.data.fraction * self.summary.train_images))
        config = with_automatic_values(config, images)
        if "train.steps" not in config.auto:
            return config
        steps = min(max(EPOCHS * (images // config.train.batch_size), STEPS[0]), STEPS[1])
        return replace(config, train=replace(config.train, steps=steps))

    def with_lists(self, ready: PreparedTask) -> PreparedTask:
        """Adds the dataset's description to a run, and the lists of its images as files."""
        data = self.labelled
        if data.held_out:
            log.info(
                "%s has no validation set, so %s are held out: see the run's validation.csv.",
                *(self.root, count_with_noun(len(data.val), "image")),
            )
        listed = sorted((str(image.file), image.label) for image in data.val)
        files = {"validation": csv_text([("image", "label"), *listed])}
        if data.left_out:
            rows = ((each.source, each.reason) for each in data.left_out)
            files["left_out"] = csv_text([("image", "reason"), *rows])
        about = {
            "dataset_name": dataset_name(self.root),
            "classes": len(data.classes),
            "held_out": data.held_out,
            "eval_images_also_in_training": self.images.shared,
            "rejected": ready.about.get("rejected", 0) + len(data.left_out),
        }
        measure = partial(_measure_with_files, ready.measure, files)
        return PreparedTask(measure, ready.steps, ready.about | about)


class Linear(OwnLabelsTask, LinearClassification):
    """Trains a linear classifier on a frozen backbone."""

    detailed = True

    def prepare(self, context: RunContext) -> PreparedTask:
        """Shards the images if need be, and returns the classifier's training."""
        data = self.labelled
        self.splits = [self._split("train", data.train), self._split("val", data.val)]
        return self.with_lists(super().prepare(context))

    def _split(self, name: str, images: Sequence[LabelledImage]) -> FileSplit:
        """Returns images as a split to shard. Their names start from the dataset's folder."""
        folder = self.root if self.root.is_folder() else self.root.parent
        samples = [Sample(_name_in(folder, each.file), (), (each.label,)) for each in images]
        read = partial(Listing, folder, samples, self.labelled.classes, needs_captions=False)
        return FileSplit(name, self.root, f"{name} {self.summary.identity}", read)


class FineTune(Linear):
    """Trains the backbone and a linear classifier."""

    frozen = False


def _name_in(folder: Location, file: Location) -> str:
    """Returns a file's path from a folder or, for a local file elsewhere, its absolute path."""
    start = f"{str(folder).rstrip('/')}/"
    if not (str(file).startswith(start) or (file.is_local and folder.is_local)):
        raise UsageError(f"{file} is not under {folder}. Put the table in a folder above it.")
    return str(file).removeprefix(start)


def _measure_with_files(
    measure: Measure,
    files: Mapping[str, str],
    backbone: Backbone,
    config: Config,
    run: RunFolder,
    world: World,
) -> Outcome:
    """Writes CSV files into the run's folder, measures, and adds their paths to the result."""
    places = {name: run.location / f"{name}.csv" for name in files}
    for name, text in files.items() if world.is_rank_zero else ():
        places[name].write_bytes(text.encode(errors="replace"))
    outcome = measure(backbone, config, run, world)
    paths = {f"{name}_file": str(place) for name, place in places.items()}
    return replace(outcome, details=outcome.details | paths)
