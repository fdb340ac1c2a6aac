"""Each transfer task's dataset: checked first, then made ready for the workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pipeline.config import Config
from pipeline.data.shards.intake import ShardOptions
from pipeline.data.shards.manifest import DatasetFolder
from pipeline.data.shards.subset import Subset
from pipeline.data.sources.class_folders import class_folder_splits
from pipeline.data.sources.inaturalist import inaturalist_splits
from pipeline.digests import fingerprint
from pipeline.errors import UsageError
from pipeline.model.backbone import Backbone
from pipeline.recipes.keys import CLASSIFICATION_TASKS
from pipeline.runs.folder import RunFolder
from pipeline.stages.compute import Compute, Placement
from pipeline.stages.fit import require_batch_statistics, require_cache
from pipeline.stages.shard import shard
from pipeline.storage import Location, explained_access
from pipeline.train.corpus import Corpus
from pipeline.train.task import Outcome
from pipeline.train.world import World
from pipeline.transfer import detection, voc07
from pipeline.transfer.classification import classify
from pipeline.transfer.survey import Survey

Measure = Callable[[Backbone, Config, RunFolder, World], Outcome]
"""Runs on every rank. A task that trains the backbone leaves the new weights in it."""


@dataclass(frozen=True)
class Ready:
    steps: int
    measure: Measure
    about: dict[str, Any] = field(default_factory=dict)


class TaskData(ABC):
    survey: Survey

    def __init__(self, task: str, root: Location) -> None:
        self.task, self.root = task, root

    @abstractmethod
    def prepare(
        self,
        config: Config,
        storage: Location,
        compute: Compute,
        placement: Placement,
        supervised: bool,
    ) -> Ready:
        """`supervised`: the backbone is the ImageNet baseline."""


class VocData(TaskData):
    def __init__(self, task: str, root: Location) -> None:
        super().__init__(task, root)
        self.labels = voc07.VocLabels.read(root)
        self.survey = self.labels.survey

    def prepare(
        self,
        config: Config,
        storage: Location,
        compute: Compute,
        placement: Placement,
        supervised: bool,
    ) -> Ready:
        return Ready(0, partial(voc07.evaluate, self.labels))


class ClassificationData(TaskData):
    def __init__(self, task: str, root: Location) -> None:
        super().__init__(task, root)
        self.splits = (class_folder_splits if task == "imagenet" else inaturalist_splits)(root)
        identity = fingerprint([split.identity for split in self.splits])
        train, val = (len(split.read().samples()) for split in self.splits)
        self.survey = Survey(identity, train, val)

    def for_task(self, task: str) -> "ClassificationData":
        """The same images, under the other classification protocol."""
        other = copy(self)
        other.task = task
        return other

    def dataset(self, storage: Location) -> DatasetFolder:
        """Named by its content, so that every run on these images shares the shards."""
        return DatasetFolder(storage, f"classes-{self.survey.identity[:8]}")

    def shard(self, storage: Location, compute: Compute) -> dict[str, Any]:
        return shard(self.dataset(storage), self.splits, ShardOptions(), compute, wait=True)

    def prepare(
        self,
        config: Config,
        storage: Location,
        compute: Compute,
        placement: Placement,
        supervised: bool,
    ) -> Ready:
        frozen, dataset = self.task == "imagenet", self.dataset(storage)
        if not frozen:
            require_batch_statistics(config, placement)
        rejected = self.shard(storage, compute)["rejected"]
        train, val = (Subset.of(dataset, dataset.splits()[name]) for name in ("train", "val"))
        train = train.fraction(config.data.fraction, config.data.fraction_seed)
        require_cache(train, config, placement)
        about = {
            "dataset": dataset.name,
            "train_images": len(train),
            "eval_images": len(val),
            "classes": len(train.classes),
            "rejected": rejected,
        }
        measure = partial(classify, Corpus(train, val), frozen)
        return Ready(config.train.total_steps(len(train)), measure, about)


class DetectionData(TaskData):
    def __init__(self, task: str, root: Location, config: Config) -> None:
        super().__init__(task, root)
        self.survey = detection.survey(task, root, config)

    def prepare(
        self,
        config: Config,
        storage: Location,
        compute: Compute,
        placement: Placement,
        supervised: bool,
    ) -> Ready:
        measure = partial(detection.finetune, self.task, self.root, supervised)
        return Ready(config.train.total_steps(self.survey.train_images), measure)


def open_task_data(task: str, root: Location, config: Config) -> TaskData:
    """Refuses a root that is not this task's dataset."""
    with explained_access(root, "read"):
        absent = "" if root.is_folder() else f"There is no folder {root}. "
    try:
        if task == "voc07":
            return VocData(task, root)
        if task in CLASSIFICATION_TASKS:
            return ClassificationData(task, root)
        return DetectionData(task, root, config)
    except UsageError as error:  # it says which files are expected
        raise UsageError(f"{absent}{error}") from error
