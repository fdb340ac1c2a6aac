"""Loads what a finished run has trained: its backbone, or its whole model with the tokenizer."""

import logging
from dataclasses import dataclass, replace

from pipeline.config import ModelConfig
from pipeline.data.images.preprocessing import Preprocessing
from pipeline.data.tokenizer import Tokenizer
from pipeline.errors import UsageError
from pipeline.model.backbone import Backbone, BackboneSpec
from pipeline.model.backbone_sources import finished_backbone
from pipeline.model.formats.native import load_model
from pipeline.model.objectives.base import Objective
from pipeline.recipes.keys import IMPORT, PRETRAIN
from pipeline.runs.folder import RunFolder, require_record

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedModel:
    """A pretraining run's backbone and head, on the CPU and in eval mode, with its tokenizer."""

    model: Objective
    config: ModelConfig
    tokenizer: Tokenizer
    preprocessing: Preprocessing


def validated_preprocessing(run: RunFolder, spec: BackboneSpec) -> Preprocessing:
    """Returns the steps that a run validated its head with. `spec` is its backbone's."""
    record = require_record(run)
    size, crop = record.settings["data.image_size"], record.settings["data.eval_crop"]
    steps = replace(spec.preprocessing, image_size=size, crop=crop)
    return steps.with_range(record.about.get("value_range"))


def load_run_backbone(run: RunFolder) -> Backbone:
    """Returns the backbone that a finished run hands back, on the CPU and in eval mode."""
    return finished_backbone(run).load().module().eval()


def require_run_model(run: RunFolder, remedy: str = "Use another run.") -> None:
    """Raises UsageError unless the run has finished with a head and a tokenizer.

    No large file is read. `remedy` is for a run that can never have them, or has lost them.
    """
    record = require_record(run)
    if record.task not in (PRETRAIN, IMPORT):
        problem = f"is a run of {record.task}, which has no textual head. {remedy}"
    elif not run.result():
        problem = "has not finished. Repeat its command, or wait for it."
    elif record.task == IMPORT and "tokenizer" not in record.inputs:
        problem = f"was imported without --tokenizer FILE, so it is a backbone only. {remedy}"
    elif missing := [str(file) for file in (run.model, run.tokenizer) if not file.is_file()]:
        problem = f"is missing {' and '.join(missing)}, which must be restored first. {remedy}"
    else:
        return
    raise UsageError(f'Run "{run.name}" {problem}')


def load_run_model(run: RunFolder) -> TrainedModel:
    """Returns a finished pretraining or imported run's model. Warns if it is of an early step."""
    require_run_model(run)
    model, config = load_model(run.model)
    if note := run.early_model_message():
        log.warning(note)
    preprocessing = validated_preprocessing(run, model.backbone.spec)
    return TrainedModel(model, config, Tokenizer(run.tokenizer.read_bytes()), preprocessing)
