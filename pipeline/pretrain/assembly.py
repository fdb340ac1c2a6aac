"""Puts a worker's model, batches and evaluations together, for a run or for timing one."""

from dataclasses import dataclass
from functools import partial

from pipeline.config import Config
from pipeline.data.content import ImageFiles
from pipeline.data.shards.mixture import Corpus
from pipeline.data.tokenizer import Tokenizer
from pipeline.pretrain.comparison import Baseline
from pipeline.pretrain.previews import previews
from pipeline.pretrain.probe import LabelledProbe, ProbeData
from pipeline.pretrain.sample import Sample
from pipeline.pretrain.task import Pretraining
from pipeline.pretrain.warm_start import (
    StartingWeights,
    as_baseline,
    as_teacher,
    load_starting_weights,
)
from pipeline.runs.folder import RunFolder
from pipeline.train.device import choose_precision
from pipeline.train.task import Evaluation, Task
from pipeline.train.world import World


@dataclass(frozen=True)
class WorkerInputs:
    """The checked inputs that the driver sends to a pretraining run's workers."""

    corpus: Corpus
    probe: ProbeData | None
    start: StartingWeights | None
    config: Config
    kept: ImageFiles | None = None
    """The images of `adapt.keep_images`."""


@dataclass(frozen=True)
class Assembly:
    """The parts of a pretraining run on one worker, before any step or score."""

    pretraining: Pretraining
    task: Task
    probe: LabelledProbe | None
    preview: Evaluation | None
    baseline: Baseline | None
    """None unless the run starts from existing weights."""
    sample: Sample | None
    """None unless the run has a baseline or a text encoder."""


def assemble(inputs: WorkerInputs, tokenizer: Tokenizer, run: RunFolder, world: World) -> Assembly:
    """Builds the model with its starting weights, and its evaluations. Every rank calls this."""
    config = inputs.config
    pretraining = Pretraining(inputs.corpus, tokenizer, config, world)
    model, baseline = pretraining.model, None
    probe = LabelledProbe(inputs.probe, config, world) if inputs.probe else None
    probes = [probe.evaluation(model.backbone, config, world)] if probe else []
    preview = previews(model, tokenizer, pretraining.val, config, run, world)
    needs_sample = inputs.start or config.adapt.text_encoder
    sample = Sample.of(inputs.corpus, config) if needs_sample else None
    if inputs.start:
        assert sample
        load_starting_weights(inputs.start, model)
        choose_precision(config.train.precision, world.device).place(model)
        if config.adapt.align or config.model.distill:
            with as_teacher(inputs.start, model):
                teacher = pretraining.copy_of_backbone()
            if config.adapt.align:
                pretraining.adapt(teacher, sample, inputs.kept)
            else:
                model.distill_from(teacher, config.model.distill)
        adaptation = pretraining.adaptation
        from_pixels = partial(sample.features, model.backbone, config, world)
        extract = adaptation.sample_features if adaptation else from_pixels
        with as_baseline(inputs.start, model):
            baseline = Baseline(model.backbone, sample, extract, probe, config, world)
    task = pretraining.task(probes + preview)
    return Assembly(pretraining, task, probe, next(iter(preview), None), baseline, sample)
