"""`virtex pretrain`: plans a pretraining run on the driver, and trains it on the workers."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pipeline.config import Config, ModelConfig
from pipeline.data.content import Hasher, ImageFiles
from pipeline.data.images.value_range import ValueRange, parse_value_range
from pipeline.data.shards.cache import changed_tar_error
from pipeline.data.shards.manifest import DatasetFolder
from pipeline.data.shards.mixture import Corpus, parse_shares
from pipeline.data.shards.overlap import warn_of_overlap, warn_of_shared
from pipeline.data.shards.verification import require_same_tars
from pipeline.data.tokenizer import Tokenizer
from pipeline.errors import UsageError
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location, require_writable
from pipeline.model.backbone_settings import declared_spec, require_image_size, with_backbone
from pipeline.model.backbone_sources import about_backbone
from pipeline.model.formats.native import save_backbone, save_model
from pipeline.model.objectives import objective_class
from pipeline.model.objectives.base import Objective, TextualObjective
from pipeline.model.objectives.bicaptioning import Bicaptioning
from pipeline.model.objectives.custom import code_fingerprint, is_custom, require_same_code
from pipeline.model.text_encoder import TextEncoderSource
from pipeline.pretrain.anchors import open_kept_images
from pipeline.pretrain.assembly import WorkerInputs, assemble
from pipeline.pretrain.caption_probe import FEWEST_SCORED_IMAGES, CaptionProbe
from pipeline.pretrain.given_tokenizer import (
    GivenTokenizer,
    find_tokenizer,
    read_tokenizer,
)
from pipeline.pretrain.inputs import (
    data_inputs,
    had_same_datasets,
    has_deep_images,
    require_same_datasets,
    scale_corpus,
    splits_read,
)
from pipeline.pretrain.probe import ProbeData, open_probe
from pipeline.pretrain.sample import Sample
from pipeline.pretrain.search import store_search_head
from pipeline.pretrain.validation import CHOICES
from pipeline.pretrain.vocabulary import train_tokenizer, warn_about_lost_text
from pipeline.pretrain.warm_start import (
    WarmStart,
    as_baseline,
    find_warm_start,
)
from pipeline.recipes.keys import PRETRAIN, settings_of
from pipeline.runs.folder import Result, RunFolder, RunRecord, named_run
from pipeline.runs.identity import Experiment, LegacyInputs
from pipeline.runs.legacy import Verdict, all_same, had_same_start, locate_plan, start_inputs
from pipeline.runtime.compute import Compute, Placement, PreparedRun
from pipeline.runtime.execution import execute_run
from pipeline.runtime.preflight import require_batch_statistics, require_cache
from pipeline.tasks.datasets import CaptionDataset, find_captions
from pipeline.train.automatic import with_automatic_values
from pipeline.train.checkpoints import Checkpoints
from pipeline.train.corpus import open_corpus, scored_files
from pipeline.train.device import cudnn_benchmark
from pipeline.train.loop import train
from pipeline.train.state import load_best
from pipeline.train.task import Outcome
from pipeline.train.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PretrainPlan:
    """A checked pretraining run. Its dataset may not be sharded yet."""

    experiment: Experiment
    dataset: DatasetFolder
    probe: ProbeData | None
    warm_start: WarmStart | None
    data_inputs: dict[str, str]
    """The datasets' fingerprints, to notice if one is replaced."""
    tokenizer: GivenTokenizer | None = None
    """The Hugging Face tokenizer that the run uses, if any."""
    text_encoder: TextEncoderSource | None = None
    kept: ImageFiles | None = None
    """The images of `adapt.keep_images`."""


def pretrain(
    recipe: str, config: Config, storage: Location, compute: Compute, name: str | None = None
) -> Result:
    """Plans a pretraining run, shards its data if need be, executes it and returns its result."""
    plan, run, captions = find_run(recipe, config, storage, compute, name)
    captions.shard(compute)
    return run_pretraining(plan, run, compute)


def find_run(
    recipe: str,
    config: Config,
    storage: Location,
    compute: Compute,
    name: str | None,
    *,
    dry: bool = False,
) -> tuple[PretrainPlan, RunFolder, CaptionDataset]:
    """Checks a request, and returns its plan, its run's folder and its data.

    With `dry` and a dataset that is named, new checksums go to this node's cache, not the storage.
    """
    named = named_run(storage, name) if name else None
    objective_class(config.model.objective)  # a misspelt one is refused before any data is read
    require_writable(storage)
    hasher = Hasher(storage, compute, dry=dry and bool(config.data.dataset))
    captions = find_captions(config, storage, hasher)
    plan, run = locate_plan(plan_pretraining(recipe, config, captions), storage, named)
    return plan, run, captions


def plan_pretraining(recipe: str, config: Config, captions: CaptionDataset) -> PretrainPlan:
    """Checks the settings and the inputs of a pretraining run, and works out its identity."""
    dataset, hasher = captions.dataset, captions.hasher
    parse_value_range(config.data.value_range, "data.value_range")
    of_data, others = data_inputs(dataset, captions.keys, config.data), {}
    for folder, split in splits_read(dataset, config.data) if config.data.dataset else ():
        require_same_tars(folder, split, hasher)
    probe = None
    if config.probe.data:
        probe = open_probe(Location.parse(config.probe.data), hasher, fast=config.probe.fast)
        config = replace(config, probe=replace(config.probe, data=str(probe.root)))
    elif config.probe.patience:
        raise UsageError("probe.patience needs a probe. Set probe.data too.")
    warm_start, config = find_warm_start(config, dataset.storage)
    if warm_start:
        others["model" if warm_start.run else "backbone"] = warm_start.source.identity
    else:
        config = with_backbone(config, declared_spec(config.model))
    _require_image_sizes(config)
    config = _without_idle_settings(_with_checked_options(config))
    tokenizer, config = _given_tokenizer(config, warm_start)
    if tokenizer:
        others["tokenizer"] = tokenizer.identity
    if is_custom(config.model.objective):
        others["objective"] = code_fingerprint(config.model.objective)
    encoder, kept, config = _adaptation_inputs(config, hasher)
    if encoder:
        others["text_encoder"] = encoder.identity
    if kept:
        others["keep_images"] = fingerprint(kept.survey.digest)
    if labels := config.data.exclude_val_of:
        others["excluded"] = fingerprint(sorted(scored_files(Location.parse(labels), hasher)))
    start = warm_start.source.run if warm_start else None
    inputs = of_data | others | start_inputs(start) | ({"probe": probe.content} if probe else {})
    legacy = _legacy_inputs(config, captions, probe, start, others)
    experiment = Experiment(PRETRAIN, recipe, config, inputs, legacy)
    return PretrainPlan(experiment, dataset, probe, warm_start, of_data, tokenizer, encoder, kept)


def _adaptation_inputs(
    config: Config, hasher: Hasher
) -> tuple[TextEncoderSource | None, ImageFiles | None, Config]:
    """Returns what the `adapt.` settings point at, and the config with their absolute paths."""
    adapt, encoder, kept = config.adapt, None, None
    if adapt.align and config.data.early_scale != 1:
        raise UsageError("adapt.align trains at one image size. Set data.early_scale=1.")
    if adapt.text_encoder:
        encoder = TextEncoderSource.find(adapt.text_encoder)
        adapt = replace(adapt, text_encoder=encoder.name)
    if adapt.keep_images:
        if not (adapt.align and config.model.distill):
            raise UsageError(
                "adapt.keep_images needs adapt.align and model.distill above 0. Use --recipe adapt."
            )
        kept = open_kept_images(Location.parse(adapt.keep_images), hasher)
        adapt = replace(adapt, keep_images=kept.root.url)
    return encoder, kept, replace(config, adapt=adapt)


def _legacy_inputs(
    config: Config,
    captions: CaptionDataset,
    probe: ProbeData | None,
    start: RunFolder | None,
    others: dict[str, str],
) -> LegacyInputs:
    """Returns what finds and checks the run that release 0.1.0 made for the same request."""
    dataset, data = captions.dataset, config.data

    def verify(record: RunRecord) -> Verdict:
        same_probe = None if probe else True  # nothing of its images was stored
        return all_same(
            [had_same_datasets(record, dataset, data), had_same_start(record, start), same_probe]
        )

    def is_deep() -> bool:
        return bool(probe and probe.images.survey.deep) or has_deep_images(
            dataset, data, captions.hasher
        )

    inputs = data_inputs(dataset, captions.keys, data, legacy=True) | others
    return LegacyInputs(inputs | ({"probe": probe.identity} if probe else {}), verify, is_deep)


def run_pretraining(
    plan: PretrainPlan, run: RunFolder, compute: Compute, about: Mapping[str, Any] | None = None
) -> Result:
    """Executes or resumes a planned pretraining run, or returns its stored result."""
    plan = with_chosen_values(plan, run)
    reads = [] if run.result() else shared_inputs(plan)
    prepare = partial(_prepare, plan, run, compute, about or {})
    result = execute_run(plan.experiment, run, compute, prepare, *reads)
    if message := run.missing_backbone_message():
        log.warning(message)
    if result.get("below_start"):
        log.warning(
            "The backbone of %s scores below the weights that it started from. To improve "
            "existing weights use --recipe adapt, which keeps them unless it finds better ones.",
            run.name,
        )
    return result


def _prepare(
    plan: PretrainPlan,
    run: RunFolder,
    compute: Compute,
    about: Mapping[str, Any],
    placement: Placement,
) -> PreparedRun:
    """Makes the last checks, stores the tokenizer, and returns the function for the workers."""
    inputs, tokenizer = check_inputs(plan, run, compute, placement)
    config, corpus, warm_start = inputs.config, inputs.corpus, plan.warm_start
    if plan.text_encoder and not (run.record() and run.text_encoder.is_file()):
        plan.text_encoder.load().save(run.text_encoder)
    if not _has_tokenizer(run):
        run.write_tokenizer(tokenizer.model, is_hugging_face=tokenizer.is_hugging_face)
    value_range = config.data.value_range
    shares = parse_shares(config.data.dataset or plan.dataset.name)
    facts = {
        "dataset": plan.dataset.name,
        "train_images": len(corpus.train),
        "eval_images": min(len(corpus.val), config.data.max_val_images or len(corpus.val)),
        "generated": plan.dataset.splits()[config.data.train_split].generated,
        **({"mixture": {n: float(s) for n, s in shares.items()}} if len(shares) > 1 else {}),
        **(about_backbone(warm_start.source) if warm_start else {}),
        **({"value_range": list(value_range)} if value_range else {}),
    }
    return PreparedRun(
        config.train.total_steps(len(corpus.train)),
        {**facts, **about},
        partial(_train_on_worker, inputs, run),
        partial(_require_same_datasets, plan),
    )


def check_inputs(
    plan: PretrainPlan, run: RunFolder, compute: Compute, placement: Placement
) -> tuple[WorkerInputs, Tokenizer]:
    """Checks the run against its placement, and loads what its workers need. It writes nothing."""
    config, warm_start = plan.experiment.config, plan.warm_start
    if code := plan.experiment.inputs.get("objective"):
        compute.check_nodes(partial(require_same_code, config.model.objective, code))
    _require_same_datasets(plan)
    corpus = open_corpus(plan.dataset, config)
    if not (config.model.freeze_batch_norm or config.model.freeze == 1):
        require_batch_statistics(config, placement)
    require_cache(corpus.train, config, placement)
    start = warm_start.weights() if warm_start else None
    _log_advice(plan, corpus)
    if not run.record():
        warn_of_overlap(corpus.train, corpus.val)
    corpus, probe, value_range = _scale_images(plan, corpus)
    config = replace(config, data=replace(config.data, value_range=value_range or ()))

    is_stored = _has_tokenizer(run)
    tokenizer = Tokenizer(run.tokenizer.read_bytes()) if is_stored else tokenizer_for(plan, corpus)
    if not objective_class(config.model.objective).needs_categories:
        warn_about_lost_text(tokenizer, corpus.train, config.data)
    return WorkerInputs(corpus, probe, start, config, plan.kept), tokenizer


def _require_same_datasets(plan: PretrainPlan) -> None:
    """Raises if a dataset has been replaced since the run was planned."""
    require_same_datasets(plan.dataset, plan.experiment.config.data, plan.data_inputs)


def _has_tokenizer(run: RunFolder) -> bool:
    """True if an earlier start of this run has stored its tokenizer."""
    return bool(run.record() and run.tokenizer.is_file())


def tokenizer_for(plan: PretrainPlan, corpus: Corpus) -> Tokenizer:
    """Returns a new run's tokenizer: the given one, that of `init.run`, or one trained now."""
    if plan.tokenizer:
        return Tokenizer(plan.tokenizer.content)
    if plan.warm_start and plan.warm_start.run:
        return Tokenizer(plan.warm_start.run.tokenizer.read_bytes())
    return train_tokenizer(corpus.train, plan.experiment.config.data)


def _given_tokenizer(
    config: Config, warm_start: WarmStart | None
) -> tuple[GivenTokenizer | None, Config]:
    """Returns the Hugging Face tokenizer of `data.tokenizer` or `init.run`, and a config to fit."""
    given, name = find_tokenizer(config.data.tokenizer) if config.data.tokenizer else (None, None)
    if warm_start and warm_start.run:
        file = warm_start.run.tokenizer
        own = read_tokenizer(file.read_bytes(), str(file)) if file.name.endswith(".json") else None
        if given and not (own and own.identity == given.identity):
            raise UsageError(
                f'data.tokenizer is not the tokenizer that init.run "{warm_start.run.name}" was '
                "trained with. Leave it out, or set init.backbone in place of init.run."
            )
        given = own
    if not given:
        return None, config
    return given, replace(config, data=replace(config.data, tokenizer=name, vocab_size=given.size))


def _scale_images(
    plan: PretrainPlan, corpus: Corpus
) -> tuple[Corpus, ProbeData | None, ValueRange | None]:
    """Returns the corpus and the probe with their value ranges, and the backbone's range."""
    legacy, probe = plan.experiment.is_legacy, plan.probe
    corpus, value_range = scale_corpus(corpus, plan.experiment.config.data, legacy=legacy)
    if plan.warm_start:
        value_range = value_range or plan.warm_start.source.stored_range()
    if probe:
        warn_of_shared(probe.images.shared, len(probe.images.val), probe.root)
        probe = replace(probe, scaling=probe.images.scaling(value_range, legacy=legacy))
        value_range = value_range or (probe.scaling if isinstance(probe.scaling, tuple) else None)
    return corpus, probe, value_range


def _train_on_worker(inputs: WorkerInputs, run: RunFolder, world: World) -> Outcome:
    """Builds the model, trains it, and stores the model and the backbone. Every rank runs this."""
    parts = assemble(inputs, Tokenizer(run.tokenizer.read_bytes()), run, world)
    config, probe, baseline = inputs.config, parts.probe, parts.baseline
    model, backbone = parts.pretraining.model, parts.pretraining.model.backbone
    if baseline:
        adaptation, is_teacher = parts.pretraining.adaptation, not config.init.continue_run
        with as_baseline(inputs.start, model):
            baseline.score_start(adaptation.start_features() if adaptation and is_teacher else None)

    with cudnn_benchmark():  # the images have one size, or two
        state = train(parts.task, config, run, world)

    # An early best probe comes with an untrained head, so `probe.keep_start` keeps the last model.
    best_step = state.selection.best_step or state.step
    model_step = state.step if config.probe.keep_start else best_step
    if model_step != best_step and world.is_rank_zero:
        save_model(model, config.model, run.model)
    load_best(model, state, Checkpoints(run.checkpoints))
    if model_step == best_step and world.is_rank_zero:
        save_model(model, config.model, run.model)
    comparison, features = baseline.choose(best_step) if baseline else (None, None)
    keeps_start = comparison is not None and comparison.keeps_start
    if world.is_rank_zero:
        save_backbone(backbone.state_dict(), backbone.spec, run.backbone)

    metrics = state.metrics | (
        {f"best_{probe.metric}": state.selection.best_score} if probe else {}
    )
    if config.adapt.text_encoder:
        assert parts.sample
        start = baseline.start_features if baseline else None
        features = parts.sample.features(backbone, config, world) if features is None else features
        fit = partial(store_search_head, parts.sample, features, start, config, run, world)
        metrics |= world.broadcast(fit() if world.is_rank_zero else {})
    details = {
        "seconds": state.seconds,
        "backbone_step": 0 if keeps_start else best_step,
        "model_step": model_step,
        "stopped_early": state.step < parts.task.steps,
    }
    if comparison:
        return Outcome(state.step, metrics | comparison.metrics(), details | comparison.details())
    return Outcome(state.step, metrics, details)


def with_chosen_values(plan: PretrainPlan, run: RunFolder) -> PretrainPlan:
    """Fills in the settings that the dataset decides. A resumed run keeps its first values."""
    experiment, config = plan.experiment, plan.experiment.config
    if not config.auto:
        return plan
    record = run.record()
    if record and record.identity == experiment.identity:
        values = {key.removeprefix("train."): record.settings[key] for key in config.auto}
        config = replace(config, train=replace(config.train, **values))
    else:
        config = with_automatic_values(config, len(open_corpus(plan.dataset, config).train))
        settings = settings_of(config, PRETRAIN)
        log.info("Chosen for this run: %s.", " ".join(f"{k}={settings[k]}" for k in config.auto))
    return replace(plan, experiment=replace(experiment, config=config))


def _require_image_sizes(config: Config) -> None:
    """Raises UsageError if the backbone cannot take the run's final or early image size."""
    spec, data = declared_spec(config.model), config.data
    require_image_size(spec, data.image_size, "data.image_size")
    early = f"data.image_size times data.early_scale={data.early_scale:g}; 1 turns that off"
    require_image_size(spec, data.size_at(0), early)


def _with_checked_options(config: Config) -> Config:
    """Checks `model.options`, and drops them if the objective is a built-in one without any."""
    model, objective = config.model, objective_class(config.model.objective)
    if model.options and not (is_custom(model.objective) or objective.Options):
        log.warning("model.options has no effect on %s.", model.objective)
        return replace(config, model=replace(model, options={}))
    objective.parse_options(model.options)
    return config


def _without_idle_settings(config: Config) -> Config:
    """Resets, with a warning, the head's settings that a built-in objective does not read."""
    model, objective = config.model, objective_class(config.model.objective)
    has_pairs = objective.pairs is not Objective.pairs
    if is_custom(model.objective):
        if model.global_contrast and objective.contrasts and not has_pairs:
            raise UsageError(
                f"model.global_contrast needs {model.objective} to define pairs(), as docs/web.md "
                "describes. Define it, or set model.global_contrast=false."
            )
        return config
    is_read = {
        "parallel_share": issubclass(objective, Bicaptioning),
        "drop_visual_tokens": issubclass(objective, TextualObjective),
        "global_contrast": has_pairs,
    }
    for key in (key for key, read in is_read.items() if getattr(config.model, key) and not read):
        log.warning("model.%s has no effect on %s.", key, model.objective)
        model = replace(model, **{key: getattr(ModelConfig, key)})
    return replace(config, model=model)


def _log_advice(plan: PretrainPlan, corpus: Corpus) -> None:
    """Says what the run will not be able to measure, while there is time to change that."""
    config = plan.experiment.config
    if "val" not in plan.experiment.inputs:
        log.info("There is no validation split. Images held out: %d.", len(corpus.val))
    if len(corpus.val) < CHOICES and objective_class(config.model.objective).matches_captions:
        log.info(
            "val_retrieval needs %d validation images. Add more with `virtex shard --split val`.",
            CHOICES,
        )
    if config.model.parallel_share == 1:
        log.warning("With model.parallel_share=1 the model does not learn to write captions.")
    if plan.experiment.recipe == "paper" and not plan.probe:
        log.warning(
            "probe.data is not set, so this run keeps its last checkpoint. The paper keeps "
            "the one with the best linear probe: set probe.data to a VOCdevkit for that."
        )
    if config.probe.keep_start and not (plan.probe or CaptionProbe.of(Sample.of(corpus, config))):
        log.warning(
            "The probes need %d validation images, and words that some images have and "
            "others lack. Without them this run will return its starting weights. Add images or "
            "better captions, or set probe.data.",
            FEWEST_SCORED_IMAGES,
        )


def shared_inputs(plan: PretrainPlan) -> list[Location]:
    """Returns what all nodes must see: folders of images, and a tar of each external split."""
    tars = []
    for dataset, split in splits_read(plan.dataset, plan.experiment.config.data):
        for owner, own in dataset.owners(split):
            if own.tars_in:
                tars.append(Location.parse(own.tars_in) / own.shards[0].name)
                if not tars[-1].is_file():
                    raise changed_tar_error(tars[-1], owner.name)
    return [*(each.root for each in (plan.probe, plan.kept) if each), *tars]
