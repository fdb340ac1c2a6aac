"""The interface of a transfer task, and opening one by its name in the task table."""

import logging
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.config import Config
from pipeline.data.content import Hasher, ImageFiles
from pipeline.data.images.value_range import Scaling
from pipeline.errors import UsageError
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location, access_errors
from pipeline.model.backbone import Backbone
from pipeline.runs.folder import RunFolder, RunRecord
from pipeline.runtime.compute import Compute, Placement
from pipeline.task_table import TRANSFER_TASKS
from pipeline.train.task import Outcome
from pipeline.train.world import World

log = logging.getLogger(__name__)

Measure = Callable[[Backbone, Config, RunFolder, World], Outcome]
"""Scores a backbone, on every rank. A task that trains it leaves the new weights in it."""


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


@dataclass(frozen=True)
class RunContext:
    """The settings and the resources of the run that a task is prepared for."""

    config: Config
    storage: Location
    compute: Compute
    placement: Placement
    supervised: bool
    """True if the backbone is the ImageNet baseline."""
    scaling: Scaling = None
    """What to give `decode`, for images of more than 8 bits."""


@dataclass(frozen=True)
class PreparedTask:
    """The function that a task's workers run, and its number of training steps."""

    measure: Measure
    steps: int = 0
    about: dict[str, Any] = field(default_factory=dict)
    """Further fields of `result.json`."""


class TransferTask(ABC):
    """A way to score a backbone, bound to one dataset."""

    def __init__(self, name: str, root: Location, config: Config, hasher: Hasher) -> None:
        self.name, self.root, self.hasher = name, root, hasher
        self.summary = summary = self.read_dataset(config)
        if not summary.train_files:
            log.warning("%s lists no image files, so a run will not notice changed images.", name)
        self.images = ImageFiles.read(root, summary.train_files, summary.eval_files, hasher)

    @property
    def content(self) -> str:
        """A fingerprint of the labels and of the images' bytes."""
        return fingerprint([self.summary.identity, self.images.survey.digest])

    def had_same_images(self, record: RunRecord) -> bool | None:
        """Returns whether a run of release 0.1.0 had these images; None if nothing can tell."""
        return None

    def with_schedule(self, config: Config) -> Config:
        """Returns the config with a value, fitted to the dataset, for each key in `config.auto`."""
        return config

    @abstractmethod
    def read_dataset(self, config: Config) -> DatasetSummary:
        """Reads and checks the dataset at `self.root`. Raises UsageError if it is unusable."""

    @abstractmethod
    def prepare(self, context: RunContext) -> PreparedTask:
        """Returns what the workers run. The driver calls it, unless the run has finished."""


def open_task(name: str, root: Location, config: Config, hasher: Hasher) -> TransferTask:
    """Returns the named task, bound to the dataset at `root`."""
    task_class: type[TransferTask] = pkgutil.resolve_name(TRANSFER_TASKS[name].implementation)
    with access_errors(root, "read"):
        absent = "" if root.is_folder() or root.is_file() else f"There is no folder {root}. "
    try:
        return task_class(name, root, config, hasher)
    except UsageError as error:  # the task's message says which files it expects
        raise UsageError(f"{absent}{error}") from error
