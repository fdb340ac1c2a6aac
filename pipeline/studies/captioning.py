"""The captioning stage of `virtex run`: caption a run's validation images, and score that."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pipeline.config import Config
from pipeline.data.images.value_range import Scaling
from pipeline.data.shards.manifest import DatasetFolder
from pipeline.data.shards.subset import Subset
from pipeline.data.tokenizer import Tokenizer
from pipeline.errors import PipelineError
from pipeline.inference.captioner import (
    Search,
    can_generate,
    load_captioner,
    require_captioner,
    require_generating,
)
from pipeline.inference.captions import CaptionedImage, caption_each
from pipeline.inference.inputs import Input, crops, ids_from_names, inputs_from_subset
from pipeline.inference.scoring import caption_scores
from pipeline.io.progress import progress_bar
from pipeline.model.backbone_sources import about_backbone, run_backbone
from pipeline.pretrain.datasets import require_same_datasets
from pipeline.recipes.keys import CAPTIONING
from pipeline.runs.identity import Experiment, finished_result
from pipeline.runs.run import Result, Run
from pipeline.runtime.compute import Compute, Placement, PreparedRun
from pipeline.runtime.execution import execute_run
from pipeline.train.corpus import open_corpus
from pipeline.train.device import choose_precision
from pipeline.train.task import Outcome
from pipeline.train.world import World

log = logging.getLogger(__name__)

METRICS = ("CIDEr", "BLEU4", "ROUGE_L")


@dataclass(frozen=True)
class CaptioningPlan:
    """A checked captioning stage. The pretraining run and its dataset may not exist yet."""

    experiment: Experiment
    pretraining: Experiment
    model_run: Run
    dataset: DatasetFolder


def can_caption(config: Config) -> bool:
    """True if the config's objective can generate captions."""
    return can_generate(config.model.objective)


def plan_captioning(
    recipe: str,
    config: Config,
    pretraining: Experiment,
    model_run: Run,
    dataset: DatasetFolder,
) -> CaptioningPlan:
    """Plans the stage that captions and scores a pretraining run's validation images."""
    require_generating(pretraining.config.model.objective, model_run.name)
    # That identity covers the validation images too.
    config = replace(config, auto=())  # this stage takes the values as they stand
    experiment = Experiment(CAPTIONING, recipe, config, {"model": pretraining.identity})
    return CaptioningPlan(experiment, pretraining, model_run, dataset)


def run_captioning(
    plan: CaptioningPlan, run: Run, compute: Compute, about: Mapping[str, Any] | None = None
) -> Result:
    """Executes the captioning stage, or returns its stored result."""
    config, trained = plan.experiment.config, plan.pretraining.config
    source = run_backbone(plan.model_run, plan.pretraining.identity, plan.pretraining.settings)
    check_datasets = partial(
        require_same_datasets,
        plan.dataset,
        trained.data,
        plan.pretraining.inputs,
    )

    def prepare(placement: Placement) -> PreparedRun:
        finished_result(plan.pretraining, plan.model_run)  # refuses another run of that name
        require_captioner(plan.model_run)
        check_datasets()
        scaling: Scaling = source.stored_range()
        val = replace(open_corpus(plan.dataset, trained).val, scaling=scaling)
        val = val.slice(0, config.caption.max_images or len(val))
        facts = {
            **about_backbone(source),
            "dataset": plan.dataset.name,
            "eval_images": len(val),
            "generated": plan.dataset.splits()[trained.data.train_split].generated,
        }
        return PreparedRun(
            0,
            {**facts, **(about or {})},
            partial(_caption_and_score, plan, val, run),
            check_datasets,
        )

    return execute_run(plan.experiment, run, compute, prepare)


def _caption_and_score(plan: CaptioningPlan, val: Subset, run: Run, world: World) -> Outcome:
    """Captions the validation images on every rank. Rank 0 stores and scores them."""
    inputs = inputs_from_subset(val, plan.experiment.config.data)
    shares = world.gather(_caption_own_share(plan, inputs, val.scaling, world))
    captions = {position: text for share in shares for position, text in share.items()}
    if not captions:
        raise PipelineError(f"No validation image of {plan.dataset.name} can be read. Shard again.")
    if not world.is_rank_zero:
        return Outcome(0, {})

    ids = ids_from_names(inputs)
    references = [row["captions"] for row in val.index_rows()]
    results, annotations = run.location / "captions.json", run.location / "references.json"
    results.write_json([{"image_id": ids[n], "caption": text} for n, text in captions.items()])
    rows = [{"image_id": ids[n], "caption": text} for n in captions for text in references[n]]
    annotations.write_json(
        {
            "images": [{"id": ids[n], "file_name": inputs[n].name} for n in captions],
            "annotations": [{"id": number} | row for number, row in enumerate(rows, 1)],
        }
    )
    scores = caption_scores(
        {str(n): text for n, text in captions.items()},
        {str(n): references[n] for n in captions},
        keeps_text=Tokenizer(plan.model_run.tokenizer.read_bytes()).keeps_text,
    )
    details = {
        "backbone": str(plan.model_run.backbone),
        "captions": str(results),
        "references": str(annotations),
        "eval_images": len(captions),
    }
    return Outcome(0, {name: scores[name] for name in METRICS}, details)


def _caption_own_share(
    plan: CaptioningPlan, inputs: list[Input], scaling: Scaling, world: World
) -> dict[int, str]:
    """Returns the captions of this rank's share of the images, by position."""
    config = plan.experiment.config
    data = replace(plan.pretraining.config.data, loader_workers=config.data.loader_workers)
    captioner = load_captioner(plan.model_run, world.device)
    own = world.batches_of(len(inputs), config.train.device_batch_size)
    batches, captions = crops(inputs, own, data, world, scaling), {}
    with (
        choose_precision(config.train.precision, world.device).autocast(),
        progress_bar("Captioning", sum(map(len, own))) as advance,
    ):
        for each in caption_each(captioner, inputs, batches, Search(config.caption.beam)):
            if isinstance(each, CaptionedImage):
                captions[each.position] = each.caption.text
            advance(1)
    return captions
