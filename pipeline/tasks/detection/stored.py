"""Writes and reads a finished run's detector."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from torch import Tensor

from pipeline.config import Config
from pipeline.data.content import Hasher, ImageFiles
from pipeline.errors import DamagedError, PipelineError, UsageError
from pipeline.io.storage import Location
from pipeline.model.backbone import BackboneSpec
from pipeline.model.backbone_sources import run_backbone
from pipeline.model.formats.external import find_mismatches, format_mismatches
from pipeline.model.formats.native import read_weights, write_weights
from pipeline.runs.run import Run, RunRecord
from pipeline.tasks.base import DatasetSummary, content_of
from pipeline.tasks.detection.datasets import Dataset
from pipeline.tasks.detection.detector import Detector
from pipeline.tasks.detection.protocol import PROTOCOLS
from pipeline.tasks.detection.settings import changed_settings, config_with, detector_settings
from pipeline.tasks.stored import restore_model


@dataclass(frozen=True)
class DetectorSpec:
    """How to build a detector, prepare its input and name its output. Stored with the weights."""

    backbone: BackboneSpec
    """With the normalisation, the value range, and the short side as its `image_size`."""
    settings: dict[str, Any]
    """The detectron2 settings that differ from its defaults."""
    freeze: float
    classes: tuple[str, ...]
    category_ids: tuple[int | str, ...]
    max_long_side: int

    @staticmethod
    def of(
        cfg: CfgNode, backbone: BackboneSpec, dataset: Dataset, config: Config
    ) -> "DetectorSpec":
        """Returns the spec of a run's detector."""
        return DetectorSpec(
            replace(backbone, image_size=config.detection.test_short_side, crop=None),
            changed_settings(cfg),
            config.model.freeze,
            dataset.classes,
            dataset.category_ids,
            config.detection.max_long_side,
        )

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "DetectorSpec":
        """Returns the spec that `dataclasses.asdict` and JSON have stored."""
        values: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()
        }
        values["backbone"] = BackboneSpec.from_json(stored["backbone"])
        return DetectorSpec(**values)


class StoredDetector(NamedTuple):
    """A detector with its spec."""

    detector: Detector
    spec: DetectorSpec

    def save(self, file: Location) -> None:
        """Writes the weights as safetensors, with the spec in the header."""
        write_weights(self.detector.state_dict(), {"detector": asdict(self.spec)}, file)


def load_detector(run: Run) -> StoredDetector:
    """Returns a finished run's detector, on the CPU and in eval mode."""
    if not run.model.is_file():
        return restore_model(run, partial(_from_checkpoint, run), StoredDetector.save)
    tensors, metadata = read_weights(run.model, "a detector", "detector")
    try:
        spec = DetectorSpec.from_json(metadata["detector"])
    except (AttributeError, KeyError, TypeError) as error:
        raise DamagedError(f"{run.model} is damaged. Restore or delete it.") from error
    return _build(spec, tensors, run.model)


def _build(spec: DetectorSpec, tensors: dict[str, Tensor], origin: Location) -> StoredDetector:
    """Builds a detector in eval mode with exactly these tensors."""
    with torch.random.fork_rng(devices=[]):
        detector = Detector(config_with(spec.settings), spec.backbone, spec.freeze)
    # load_state_dict would take a frozen BatchNorm for an old version's, and edit its variance.
    own = detector.state_dict()
    mismatches = find_mismatches(tensors, {name: tensor.shape for name, tensor in own.items()})
    if any(mismatches.values()):
        raise UsageError(
            f"{origin} does not fit its detector. {format_mismatches(mismatches)} Use the versions "
            "of timm and detectron2 that it was trained with."
        )
    for name, tensor in own.items():
        tensor.copy_(tensors[name])
    detector.eval()
    return StoredDetector(detector, spec)


def _from_checkpoint(run: Run, tensors: dict[str, Tensor]) -> StoredDetector:
    """Builds a finished run's detector from its settings, its data and a checkpoint's tensors."""
    record, _ = run.finished()
    config, dataset = record.config, _unchanged_dataset(run, record)
    backbone = run_backbone(run, record.identity, record.settings).spec
    backbone = replace(backbone, value_range=tuple(record.about.get("value_range", ())))
    cfg = detector_settings(
        PROTOCOLS[record.task].for_dataset(dataset),
        backbone,
        len(dataset.classes),
        config.detection.options,
        supervised=record.about.get("backbone_kind") == "imagenet",
    )
    return _build(DetectorSpec.of(cfg, backbone, dataset, config), tensors, run.checkpoints)


def _unchanged_dataset(run: Run, record: RunRecord) -> Dataset:
    """Reads a run's dataset again for its classes, or raises UsageError if it is not the same.

    The images are hashed only if the annotations alone are not the run's input.
    """
    root, hasher = Location.parse(record.about["data"]), Hasher(run.storage, dry=True)
    with suppress(PipelineError):
        dataset = PROTOCOLS[record.task].reader(root, hasher)
        if record.inputs["data"] == dataset.identity:
            return dataset
        images = ImageFiles.read(root, dataset.train.files(), dataset.val.files(), hasher)
        whole = DatasetSummary(dataset.identity, len(images.train), len(images.val))
        scored = whole, whole.without_copies(images)
        if any(record.inputs["data"] == content_of(each.identity, images) for each in scored):
            return dataset
    raise UsageError(
        f'Run "{run.name}" has no {run.model.name}, and the names of its classes are in {root}, '
        "which is gone or has changed. Restore the training data there and repeat the command. "
        "The data is needed only once."
    )
