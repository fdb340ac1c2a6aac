"""The detection tasks: fine-tuning an R-CNN on COCO, LVIS, VOC or the user's own data.

This is the only package that imports detectron2 and lvis, and it does so only when called.
"""

import logging
import posixpath
from dataclasses import replace
from functools import partial
from typing import ClassVar

from pipeline.config import Config, DataConfig
from pipeline.data.content import ImageFiles, InputChangedError
from pipeline.data.images.value_range import Scaling
from pipeline.data.sources.label_layouts import dataset_name
from pipeline.errors import UsageError
from pipeline.inference.predictor import Predictor
from pipeline.io.spreadsheets import csv_text
from pipeline.io.storage import Location
from pipeline.model.backbone import Backbone
from pipeline.model.backbone_settings import declared_spec
from pipeline.runs.folder import RunFolder
from pipeline.task_table import TRANSFER_TASKS
from pipeline.tasks.base import DatasetSummary, PreparedTask, RunContext, TransferTask
from pipeline.tasks.detection.coco import read_coco, read_lvis
from pipeline.tasks.detection.dataset import Dataset, require_images
from pipeline.tasks.detection.libraries import require_libraries
from pipeline.tasks.detection.own_data import read_own
from pipeline.tasks.detection.protocol import (
    FASTER_RCNN_C4,
    MASK_RCNN_FPN,
    DetectionProtocol,
    protocol_of,
)
from pipeline.tasks.detection.schedule import with_image_size, with_length
from pipeline.tasks.detection.scoring import (
    coco_precisions,
    lvis_precisions,
    own_precisions,
    voc_precisions,
)
from pipeline.tasks.detection.voc import read_voc
from pipeline.tasks.features import require_unchanged
from pipeline.train.task import Outcome
from pipeline.train.world import World

log = logging.getLogger(__name__)


class DetectionTask(TransferTask):
    """Fine-tunes an R-CNN that is built on the backbone.

    To add a detection task, write a subclass that sets `protocol`, and name it in the task table.
    """

    protocol: ClassVar[DetectionProtocol]

    def read_dataset(self, config: Config) -> DatasetSummary:
        """Reads the annotations, and checks the images and detectron2's settings."""
        return summarise_dataset(self.name, self.root, config)

    def with_schedule(self, config: Config) -> Config:
        """Returns the config with the defaults of two settings that only `detect` reads.

        Raises UsageError if no pyramid fits the backbone.
        """
        _require_pyramid(config)
        data = replace(config.data, image_size=DataConfig.image_size)
        return replace(config, data=data, model=replace(config.model, freeze=0.0))

    def prepare(self, context: RunContext) -> PreparedTask:
        """Returns the detector's fine-tuning and its number of steps."""
        measure = partial(
            finetune,
            self.name,
            self.summary.identity,
            self.images,
            context.scaling,
            context.supervised,
        )
        return PreparedTask(measure, context.config.train.total_steps(self.summary.train_images))


class CocoDetection(DetectionTask):
    """Mask R-CNN with an FPN, on COCO 2017."""

    protocol = DetectionProtocol(
        reader=read_coco,
        evaluator=coco_precisions,
        settings=MASK_RCNN_FPN,
        masks=True,
        coco_images=True,
    )


class LvisDetection(DetectionTask):
    """Mask R-CNN with an FPN, on LVIS."""

    protocol = DetectionProtocol(
        reader=read_lvis,
        evaluator=lvis_precisions,
        settings={
            **MASK_RCNN_FPN,
            "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 1e-4,
            "TEST.DETECTIONS_PER_IMAGE": 300,
            "DATALOADER.REPEAT_THRESHOLD": 0.001,
        },
        masks=True,
        supervised_settings={"MODEL.RESNETS.NORM": "FrozenBN", "MODEL.FPN.NORM": ""},
        libraries=("lvis",),
        federated=True,
        coco_images=True,
    )


class VocDetection(DetectionTask):
    """Faster R-CNN with a C4 head, on VOC."""

    protocol = DetectionProtocol(
        reader=read_voc,
        evaluator=voc_precisions,
        settings=FASTER_RCNN_C4,
        masks=False,
    )


class OwnDetection(DetectionTask):
    """Faster R-CNN on the user's own boxes, or Mask R-CNN if there are masks."""

    protocol = DetectionProtocol(
        reader=read_own,
        evaluator=own_precisions,
        settings=MASK_RCNN_FPN,
        masks=False,
    )

    def read_dataset(self, config: Config) -> DatasetSummary:
        """Reads and checks the data, and notes an image size that is not left to the backbone."""
        self.image_size = None if "data.image_size" in config.auto else config.data.image_size
        sized = with_image_size(config, self.image_size)
        return super().read_dataset(sized)

    def with_schedule(self, config: Config) -> Config:
        """Returns the config with its image sizes, and a batch and a length for the dataset."""
        sized = with_image_size(config, self.image_size, _require_pyramid(config))
        return with_length(sized, self.summary.train_images)

    def prepare(self, context: RunContext) -> PreparedTask:
        """Returns the detector's fine-tuning, with the dataset's name for the report."""
        return replace(super().prepare(context), about={"dataset_name": dataset_name(self.root)})


def _require_pyramid(config: Config) -> int:
    """Returns the backbone's step in image size, or raises UsageError if no pyramid fits it."""
    from pipeline.tasks.detection.pyramids import require_pyramid

    return require_pyramid(declared_spec(config.model))


def load_predictor(run: RunFolder) -> Predictor:
    """Returns a finished detection run's model, ready for `virtex predict`."""
    record = run.record()
    if not (record and run.result()):
        raise UsageError(f'Run "{run.name}" has not finished. `virtex status` lists the runs.')
    require_libraries(record.task, scoring=False)
    from pipeline.tasks.detection.predictor import DetectorPredictor
    from pipeline.tasks.detection.stored import load_detector

    return DetectorPredictor(*load_detector(run))


def read_dataset(task: str, root: Location) -> Dataset:
    """Reads the named task's dataset from its root folder."""
    return protocol_of(task).reader(root)


def summarise_dataset(task: str, root: Location, config: Config) -> DatasetSummary:
    """Checks the libraries, data and settings before workers start, and summarises the data."""
    require_libraries(task)
    from pipeline.tasks.detection.detector import require_valid_settings

    protocol = protocol_of(task)
    dataset = protocol.reader(root)
    require_images(dataset.train, dataset.val)
    require_valid_settings(protocol.for_dataset(dataset), config.detection)
    for note in dataset.notes:
        log.warning("%s", note)
    if dataset.left_out:
        counts = (f"{why.replace('_', ' ')} {count:,}" for why, count in dataset.left_out.items())
        log.info("%s does not train on: %s.", task, ", ".join(counts))
    records = dataset.val.records if protocol.coco_images else ()
    names = [posixpath.basename(record.file.relative) for record in records]
    train, val = ([each.file for each in split.records] for split in (dataset.train, dataset.val))
    return DatasetSummary(dataset.identity(), len(train), len(val), names, train, val)


def finetune(
    task: str,
    identity: str,
    images: ImageFiles,
    scaling: Scaling,
    supervised: bool,
    backbone: Backbone,
    config: Config,
    run: RunFolder,
    world: World,
) -> Outcome:
    """Trains and scores a detector, and leaves the fine-tuned weights in `backbone`.

    Every rank calls this. `identity` is that of the annotations when the run was planned.
    """
    require_libraries(task)
    from pipeline.tasks.detection.finetuning import Finetuning

    dataset = read_dataset(task, images.root)
    if dataset.identity() != identity:
        raise InputChangedError.of(images.root)
    if TRANSFER_TASKS[task].own_data:
        file, names = run.location / "validation.csv", dict.fromkeys(map(str, images.val))
        dataset = replace(dataset, about={**dataset.about, "validation_file": str(file)})
        if world.is_rank_zero:
            file.write_bytes(csv_text([n] for n in ("image", *names)).encode(errors="replace"))
    finetuning = Finetuning(task, dataset, supervised, backbone, config, run, world, scaling)
    del dataset  # its training records would take gigabytes
    return finetuning.complete(partial(require_unchanged, images, world))
