"""The interface of a transfer task, and opening one by its name in the task table."""

import logging
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.config import Config
from pipeline.data.content import Hasher, ImageFiles
from pipeline.data.images.preprocessing import Preprocessing
from pipeline.errors import UsageError
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location, access_errors
from pipeline.model.backbone import Backbone
from pipeline.runs.run import Run
from pipeline.runtime.compute import Compute, Placement
from pipeline.task_table import TRANSFER_TASKS
from pipeline.train.task import Outcome
from pipeline.train.world import World

log = logging.getLogger(__name__)

Measure = Callable[[Backbone, Config, Run, World], Outcome]
"""Scores a backbone, on every rank. A task that trains it leaves the new weights in it.

The backbone's `preprocessing` is that of the run.
"""


@dataclass(frozen=True)
class DatasetSummary:
    """The identity and size of a task's dataset, known before the run starts."""

    identity: str
    """A fingerprint of the annotation files, or of the file list. It ignores the images."""
    train_images: int
    eval_images: int
    eval_names: Sequence[str] = ()
    """The file names of the evaluation images, if pretraining on COCO may have seen them."""
    train_files: Sequence[Location] = ()
    eval_files: Sequence[Location] = ()
    """The image files, whose bytes are part of a run's identity."""

    def without_copies(self, images: ImageFiles) -> "DatasetSummary":
        """Returns the summary without the evaluation images that training has too."""
        if not images.copies:
            return self
        val = images.without_copies(self.eval_files)
        return replace(
            self,
            identity=fingerprint([self.identity, images.copies]),
            eval_images=len(val),
            eval_names=images.without_copies(self.eval_names),
            eval_files=val,
        )


@dataclass(frozen=True)
class RunContext:
    """The settings and the resources of the run that a task is prepared for."""

    config: Config
    storage: Location
    compute: Compute
    placement: Placement
    supervised: bool
    """True if the backbone is the ImageNet baseline."""
    scaling: Preprocessing
    """How the run turns an image file into the backbone's input."""


@dataclass(frozen=True)
class PreparedTask:
    """The function that a task's workers run, and its number of training steps."""

    measure: Measure
    steps: int = 0
    about: dict[str, Any] = field(default_factory=dict)
    """Further fields of `result.json`."""
    lists: dict[str, list[tuple[str, ...]]] = field(default_factory=dict)
    """Tables to store as `NAME.csv`, header first. The result has each path as `NAME_file`."""


class TransferTask(ABC):
    """A way to score a backbone, bound to one dataset."""

    def __init__(self, name: str, root: Location, config: Config, hasher: Hasher) -> None:
        self.name, self.root, self.hasher = name, root, hasher
        self.summary = self.read_dataset(config)
        self.images = self.hash_images()

    @property
    def content(self) -> str:
        """A fingerprint of the labels and of the images' bytes."""
        return content_of(self.summary.identity, self.images)

    def hash_images(self) -> ImageFiles:
        """Hashes the summary's files. A task that has done so already returns its own result."""
        train, val = self.summary.train_files, self.summary.eval_files
        if not train:
            log.warning("%s lists no image files, so a run will not notice changes.", self.name)
        return ImageFiles.read(self.root, train, val, self.hasher)

    def with_schedule(self, config: Config) -> Config:
        """Returns the config with a value, fitted to the dataset, for each key in `config.auto`."""
        return config

    @abstractmethod
    def read_dataset(self, config: Config) -> DatasetSummary:
        """Reads and checks the dataset at `self.root`. Raises UsageError if it is unusable."""

    @abstractmethod
    def prepare(self, context: RunContext) -> PreparedTask:
        """Returns what the workers run. The driver calls it, unless the run has finished."""


def content_of(identity: str, images: ImageFiles) -> str:
    """Returns the fingerprint of a dataset's labels and images, which is a run's `data` input."""
    return fingerprint([identity, images.survey.digest])


def open_task(name: str, root: Location, config: Config, hasher: Hasher) -> TransferTask:
    """Returns the named task, bound to the dataset at `root`."""
    task_class: type[TransferTask] = pkgutil.resolve_name(TRANSFER_TASKS[name].implementation)
    with access_errors(root, "read"):
        absent = "" if root.is_folder() or root.is_file() else f"There is no folder {root}. "
    try:
        return task_class(name, root, config, hasher)
    except UsageError as error:  # the task's message says which files it expects
        raise UsageError(f"{absent}{error}") from error
