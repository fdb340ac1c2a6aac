"""The Python API: one function for each `virtex` command. See docs/api.md.

Each function takes the command's arguments, its flags as keywords and its `key=value` pairs as
`settings`, and returns what `--json` prints. These keywords mean the same everywhere:

    storage   a folder or an fsspec URL (default: $VIRTEX_STORAGE, else ~/virtex-store)
    recipe    a built-in recipe, or a YAML file that extends one
    settings  {"train.steps": 5} or {"train": {"steps": 5}}; docs/config.md lists the keys
    local     run in this process, without Ray

A mistake in the arguments or the inputs raises `UsageError`, and any other explained failure
raises its base class, `PipelineError`. An interrupt saves a checkpoint and raises
`KeyboardInterrupt`. Repeating a call resumes it, or returns its stored result.
"""

# Each function imports its command when it is called, because torch and Ray take seconds.

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from pipeline.config import CaptionConfig, TrackingConfig
from pipeline.errors import DamagedError, PipelineError, UsageError
from pipeline.io.storage import Location, storage_root
from pipeline.recipes.keys import EMBED, IMPORT, PRETRAIN
from pipeline.report.annotation import AnnotationHours
from pipeline.runtime import arguments
from pipeline.runtime.arguments import (
    CAPTION_BATCH_SIZE,
    INFERENCE_BATCH_SIZE,
    PathOrUrl,
    UserSettings,
)
from pipeline.runtime.calls import api_call, exclusive_api_call
from pipeline.task_table import TRANSFER_TASKS

if TYPE_CHECKING:
    from pipeline.inference.inputs import Given

__all__ = [
    "DamagedError",
    "PipelineError",
    "UsageError",
    "adapt",
    "caption",
    "clean",
    "delete",
    "doctor",
    "embed",
    "export",
    "import_run",
    "inspect",
    "logs",
    "predict",
    "pretrain",
    "read_metrics",
    "report",
    "run",
    "score",
    "search",
    "shard",
    "status",
    "sweep",
    "sync",
    "transfer",
]

Result = dict[str, Any]

_SHARED_WITH_FEW_SHOT = (
    "cluster.",
    "tracking.",
    "data.image_size",
    "data.eval_crop",
    "data.value_range",
    "data.loader_workers",
    "train.precision",
)


@exclusive_api_call
def adapt(
    source: PathOrUrl | Sequence[PathOrUrl],
    *more_sources: PathOrUrl,
    images: PathOrUrl | None = None,
    backbone: PathOrUrl | None = None,
    labels: PathOrUrl | None = None,
    name: str | None = None,
    settings: UserSettings | None = None,
    local: bool = False,
    storage: PathOrUrl | None = None,
) -> Result:
    """Shards captioned images, and adapts a pretrained `backbone` to them with the recipe "adapt".

    `source` and `images` are those of `shard`. Returns what `pretrain` does. Its `metrics` have
    `search_recall` and `start_search_recall` and, given the labelled images `labels`, the few-shot
    scores `top1` and `start_top1`.
    """
    given = arguments.overrides(settings) | (
        {"init.backbone": os.fspath(backbone)} if backbone else {}
    )
    of_task = {k: v for k, v in given.items() if k.startswith(("few_shot.", "transfer.few-shot."))}
    of_run = {key: value for key, value in given.items() if key not in of_task}
    shared = {k: v for k, v in of_run.items() if k.startswith(_SHARED_WITH_FEW_SHOT)}
    _, config = arguments.config("adapt", of_run, PRETRAIN)
    _, few_shot = arguments.config("adapt", shared | of_task, "few-shot")
    from pipeline.pretrain.adapt import adapt

    return adapt(
        [os.fspath(each) for each in (*arguments.as_list(source), *more_sources)],
        arguments.location(images),
        arguments.location(labels),
        config,
        few_shot,
        storage_root(storage),
        arguments.compute(local),
        name,
    )


@exclusive_api_call
def shard(
    source: PathOrUrl | Sequence[PathOrUrl],
    *more_sources: PathOrUrl,
    name: str,
    images: PathOrUrl | None = None,
    split: str | None = None,
    only: PathOrUrl | None = None,
    image_column: str | None = None,
    caption_column: str | Sequence[str] = (),
    split_column: str | None = None,
    extend: str | None = None,
    size: int | None = None,
    shard_size: int = 1000,
    value_range: Sequence[float] | None = None,
    max_rejected: float = 0.05,
    min_caption_length: int | None = None,
    max_caption_length: int | None = None,
    min_side: int | None = None,
    drop_duplicates: bool = False,
    local: bool = False,
    storage: PathOrUrl | None = None,
) -> Result:
    """Packs captioned images into the dataset `name`, as shuffled, indexed WebDataset tars.

    docs/inputs.md describes the kinds of `source` and the other keywords. Returns `name`,
    `location` and `splits`, with the counts of images, captions, shards and rejects of each.
    """
    from pipeline.shard import make_filters, make_options, shard

    filters = make_filters(min_caption_length, max_caption_length, min_side, drop_duplicates)
    return shard(
        [os.fspath(each) for each in (*arguments.as_list(source), *more_sources)],
        name,
        storage_root(storage),
        make_options(
            shard_size, size, max_rejected, filters, arguments.location(only), value_range
        ),
        arguments.compute(local),
        images=arguments.location(images),
        split=split,
        image_column=image_column,
        caption_columns=arguments.as_list(caption_column),
        split_column=split_column,
        extend=extend,
    )


@api_call
def inspect(
    dataset: str,
    *,
    recipe: PathOrUrl = "adapt",
    out: PathOrUrl = ".",
    settings: UserSettings | None = None,
    storage: PathOrUrl | None = None,
) -> Result:
    """Describes a dataset as the recipe would train on it, and writes a page into `out`.

    `dataset` is a name given to `shard`, or several with weights, as "coco:3,web:1". It reads a
    bounded sample. Returns the page as `html`, the statistics of the `datasets`, the `overlap`
    between splits, the `samples` with their tokens, and `warnings`.
    """
    built_in, config = arguments.config(recipe, arguments.overrides(settings, dataset), PRETRAIN)
    from pipeline.inspection import inspect

    return inspect(built_in, config, storage_root(storage), Location.parse(out))


@exclusive_api_call
def pretrain(
    *,
    data: str | None = None,
    name: str | None = None,
    recipe: PathOrUrl = "demo",
    settings: UserSettings | None = None,
    local: bool = False,
    storage: PathOrUrl | None = None,
    plan: bool = False,
) -> Result:
    """Trains a backbone by captioning, or resumes the run.

    `data` is a name given to `shard`, or several with weights, as "coco:3,web:1". Returns the
    run's `name`, its last `step`, its `metrics` and the file of its `backbone`.

    With `plan` it checks everything and times a few steps, but stores no run. It then returns
    `steps`, `images_per_second`, `seconds`, `memory_bytes` and `storage_bytes`: see docs/plan.md.
    """
    began = time.monotonic()
    built_in, config = arguments.config(recipe, arguments.overrides(settings, data), PRETRAIN)
    store, compute = storage_root(storage), arguments.compute(local)
    if plan:
        from pipeline.pretrain.plan import estimate_pretraining

        return estimate_pretraining(built_in, config, store, compute, name, began)
    from pipeline.pretrain.command import pretrain

    return pretrain(built_in, config, store, compute, name)


@exclusive_api_call
def transfer(
    task: str,
    *,
    backbone: PathOrUrl,
    data: PathOrUrl,
    name: str | None = None,
    recipe: PathOrUrl = "demo",
    settings: UserSettings | None = None,
    local: bool = False,
    storage: PathOrUrl | None = None,
) -> Result:
    """Measures a backbone on a downstream task, such as "few-shot", "detect" or "voc07".

    `backbone` is a run's name, "timm:NAME", a timm folder, a weights file, "random" or "imagenet".
    `data` is the labelled dataset. Returns the run's `name` and its `metrics`.
    """
    task = arguments.choice("task", task, TRANSFER_TASKS)
    built_in, config = arguments.config(recipe, arguments.overrides(settings), task)
    from pipeline.tasks.command import transfer

    root, store, compute = Location.parse(data), storage_root(storage), arguments.compute(local)
    return transfer(task, built_in, config, os.fspath(backbone), root, store, compute, name)


@exclusive_api_call
def sweep(
    sweep: PathOrUrl,
    *,
    data: str | None = None,
    name: str | None = None,
    recipe: PathOrUrl = "demo",
    settings: UserSettings | None = None,
    local: bool = False,
    storage: PathOrUrl | None = None,
) -> Result:
    """Runs an ablation: trials side by side, each with its linear probes.

    `sweep` is a built-in one, such as "depth", or a YAML file. Returns `name`, `trials` and the
    number that `failed`. A failed trial raises nothing: its entry has the `error`.
    """
    from pipeline.recipes.files import read_recipe
    from pipeline.recipes.sweeps import read_sweep

    base = read_recipe(os.fspath(recipe))
    spec = read_sweep(os.fspath(sweep), base.built_in)
    overrides = arguments.overrides(settings, data)
    from pipeline.studies import sweep as sweeps

    run_trials: sweeps.RunTrials = sweeps.one_by_one
    if not local:
        from pipeline.runtime.ray.tuning import run_trials_with_tune

        run_trials = run_trials_with_tune
    compute = arguments.compute(local, lone=False)
    return sweeps.sweep(spec, base, overrides, storage_root(storage), compute, run_trials, name)


@exclusive_api_call
def run(
    *,
    name: str | None = None,
    recipe: PathOrUrl = "demo",
    settings: UserSettings | None = None,
    plan: bool = False,
    local: bool = False,
    storage: PathOrUrl | None = None,
) -> Result:
    """Runs a whole study: sharding, pretraining, transfer tasks, baselines and the report.

    With `plan` it only checks the inputs and lists the stages. Returns `name`, `stages`, `report`
    and the number that `failed`. A failed stage raises nothing: its entry has the `error`.
    """
    layered = arguments.recipe_with(recipe, arguments.overrides(settings))
    from pipeline.studies.study import study

    compute = arguments.compute(local, lone=False)
    return study(layered, storage_root(storage), compute, name, plan_only=plan)


@api_call
def caption(
    run: str,
    images: Given | Iterable[Given] = (),
    *more_images: Given,
    data: str | None = None,
    split: str | None = None,
    limit: int | None = None,
    beam: int = CaptionConfig.beam,
    length_penalty: float = 0.0,
    batch_size: int = CAPTION_BATCH_SIZE,
    attention: PathOrUrl | None = None,
    out: PathOrUrl | None = None,
    format: str | None = None,
    ids: PathOrUrl | None = None,
    value_range: Sequence[float] | None = None,
    storage: PathOrUrl | None = None,
) -> Result:
    """Captions files, folders, URLs or Pillow images, or a `split` of the dataset `data`.

    `out` is a file for the captions in `format` ("text", "json" or "coco"), and `attention` is a
    folder for attention maps. Returns `captions`, each with `image`, `caption` and `log_prob`, and
    the images that were `unreadable`.
    """
    from pipeline.inference.caption import caption, make_request

    folder, ids_file = arguments.location(attention), arguments.location(ids)
    return caption(
        run,
        storage_root(storage),
        make_request(beam, length_penalty, batch_size, folder, ids_file, value_range),
        [*arguments.as_list(images), *more_images],
        dataset=data,
        split=split,
        limit=limit,
        out=arguments.location(out),
        file_format=format,
    )


@api_call
def predict(
    run: str,
    images: Given | Iterable[Given] = (),
    *more_images: Given,
    labels: PathOrUrl | Sequence[str] = (),
    out: PathOrUrl | None = None,
    format: str | None = None,
    draw: PathOrUrl | None = None,
    min_score: float | None = None,
    ids: PathOrUrl | None = None,
    batch_size: int | None = None,
    value_range: Sequence[float] | None = None,
    storage: PathOrUrl | None = None,
) -> Result:
    """Runs a finished classifier or detector on files, folders, URLs or Pillow images.

    With `labels`, a pretraining run classifies zero-shot. `out` is a file for the predictions in
    `format` ("json", "csv" or "coco"), and `draw` is a folder for pictures of them. Returns the
    `predictions`, each with `image` and either `label` and `score` or `objects`, and the images
    that were `unreadable`.
    """
    from pipeline.inference.predict import predict

    return predict(
        run,
        storage_root(storage),
        [*arguments.as_list(images), *more_images],
        labels=[str(each) for each in arguments.as_list(labels)],
        out=arguments.location(out),
        file_format=format,
        draw=arguments.location(draw),
        min_score=None if min_score is None else arguments.number("min_score", min_score, 0, 1),
        ids=arguments.location(ids),
        batch_size=arguments.optional_whole_number("batch_size", batch_size, 1),
        value_range=arguments.value_range(value_range),
    )


@exclusive_api_call
def embed(
    backbone: PathOrUrl,
    images: Given | Iterable[Given] = (),
    *more_images: Given,
    out: PathOrUrl,
    data: str | None = None,
    split: str | None = None,
    joint: bool = False,
    batch_size: int = INFERENCE_BATCH_SIZE,
    settings: UserSettings | None = None,
    local: bool = False,
    storage: PathOrUrl | None = None,
) -> Result:
    """Writes the features of images, or of a `split` of the dataset `data`, to a Parquet file.

    `joint` embeds into the space that a run with a contrastive loss shares with text, for `search`.
    A dataset is embedded on the Ray cluster unless `local` is set. Returns the number of `images`,
    the `dimensions`, and the images that were `unreadable`.
    """
    overrides = arguments.overrides(settings)
    _, config = arguments.config("paper", overrides, EMBED)
    from pipeline.inference.embed import embed

    return embed(
        os.fspath(backbone),
        storage_root(storage),
        [*arguments.as_list(images), *more_images],
        Location.parse(out),
        config,
        given_keys=set(overrides),
        dataset=data,
        split=split,
        joint=joint,
        batch_size=arguments.whole_number("batch_size", batch_size, 1),
        compute=arguments.compute(local or not data),
    )


@api_call
def search(
    run: str,
    text: str,
    images: Given | Iterable[Given] = (),
    *more_images: Given,
    top: int = 10,
    html: PathOrUrl | None = None,
    batch_size: int = INFERENCE_BATCH_SIZE,
    value_range: Sequence[float] | None = None,
    storage: PathOrUrl | None = None,
) -> Result:
    """Finds the images that match a text, among files, folders or files of `embed(joint=True)`.

    `html` is a file for a page of the matches. Returns the `top` `matches`, best first, each with
    `image` and `score`, and the images that were `unreadable`.
    """
    from pipeline.inference.search import search

    return search(
        run,
        storage_root(storage),
        text,
        [*arguments.as_list(images), *more_images],
        top=arguments.whole_number("top", top, 1),
        html=arguments.location(html),
        batch_size=arguments.whole_number("batch_size", batch_size, 1),
        value_range=arguments.value_range(value_range),
    )


@api_call
def score(
    results: PathOrUrl,
    references: PathOrUrl,
    *,
    spice: bool = False,
    storage: PathOrUrl | None = None,
) -> Result:
    """Scores a COCO results file against COCO caption annotations: CIDEr, BLEU and ROUGE-L.

    `spice` adds SPICE, which needs Java. `storage` is accepted, as by every command, and not used.
    Returns `metrics`, the number of `images`, and the ids that are `missing` or `unknown`.
    """
    from pipeline.inference.score import score

    return score(Location.parse(results), Location.parse(references), spice=spice)


@api_call
def export(
    backbone: PathOrUrl,
    out: PathOrUrl,
    *,
    format: str,
    architecture: str | None = None,
    part: str | None = None,
    image_size: int | None = None,
    storage: PathOrUrl | None = None,
) -> Result:
    """Writes a backbone or a classifier to `out`, in another library's format.

    `format` is "timm", "onnx", "mlflow", "torchvision" or "detectron2". `part` chooses between a
    classification run's "classifier" and its "backbone". `architecture` is for the backbones
    "random" and "imagenet". `image_size` replaces the model's own. Returns where the `weights` and
    the model `card` are, the `architecture`, the `preprocessing`, for MLflow the `model_uri`, and
    for detectron2 the `config_lines` that the weights need.
    """
    from pipeline.export import export

    store = storage_root(storage)
    return export(
        os.fspath(backbone), os.fspath(out), format, store, architecture, part, image_size
    )


@api_call
def import_run(
    checkpoint: PathOrUrl,
    *,
    name: str,
    tokenizer: PathOrUrl | None = None,
    objective: str | None = None,
    settings: UserSettings | None = None,
    storage: PathOrUrl | None = None,
) -> Result:
    """Turns a checkpoint of the VirTex authors' code into the run `name` (`virtex import`).

    Without its SentencePiece `tokenizer`, the run serves as a backbone only. `objective` is needed
    where the tensors do not show it. Returns `name`, `backbone` and the `settings` that were found.
    """
    built_in, config = arguments.config("paper", arguments.overrides(settings), IMPORT)
    from pipeline.manage.import_run import import_run

    file, pieces = Location.parse(checkpoint), arguments.location(tokenizer)
    return import_run(built_in, config, file, storage_root(storage), name, pieces, objective)


@api_call
def report(
    *,
    out: PathOrUrl,
    runs: str | Sequence[str] = (),
    experiment: str = TrackingConfig.experiment,
    hours_one_caption: float = AnnotationHours.one_caption,
    hours_five_captions: float = AnnotationHours.five_captions,
    hours_labels: float = AnnotationHours.labels,
    hours_masks: float = AnnotationHours.masks,
    storage: PathOrUrl | None = None,
) -> Result:
    """Compares the stored runs, or those named in `runs`, in a report in the folder `out`.

    The MLflow `experiment` gets a copy. The hours are estimates for annotating all of COCO
    train2017. Returns the files `html`, `markdown` and `csv`, and the number of `runs`.
    """
    from pipeline.report.command import report

    given = {
        "one_caption": hours_one_caption,
        "five_captions": hours_five_captions,
        "labels": hours_labels,
        "masks": hours_masks,
    }
    hours = AnnotationHours(
        **{key: arguments.number(f"hours_{key}", value, 1, 10**9) for key, value in given.items()}
    )
    store, folder = storage_root(storage), Location.parse(out)
    return report(store, folder, experiment=experiment, hours=hours, runs=arguments.as_list(runs))


@api_call
def status(*, storage: PathOrUrl | None = None) -> Result:
    """Returns the stored `datasets`, `runs` and `studies`, with their status and size."""
    from pipeline.manage.status import status

    return status(storage_root(storage))


@api_call
def logs(
    run: str,
    *,
    tail: int | None = None,
    rank: int | None = None,
    warnings: bool = False,
    storage: PathOrUrl | None = None,
) -> Result:
    """Returns a run's log, from the driver and every worker, and its last `error` if it failed.

    The `lines` are in time order. Each has `time`, `source`, `rank`, `level` and `text`. `rank`
    keeps one worker's lines, `warnings` only warnings and errors, and `tail` the last so many.
    """
    from pipeline.manage.logs import logs

    tail = arguments.optional_whole_number("tail", tail, 0)
    rank = arguments.optional_whole_number("rank", rank, 0)
    return logs(storage_root(storage), run, tail=tail, rank=rank, warnings=warnings)


@api_call
def clean(*, yes: bool = False, storage: PathOrUrl | None = None) -> Result:
    """Removes finished runs' checkpoints, abandoned partial files and this node's cache.

    Without `yes=True` it only lists them. Returns the `items`, each with `kind`, `name` and
    `bytes`, their total `bytes`, whether they were `removed`, and what was `kept` and why.
    """
    from pipeline.manage.disk.clean import clean

    return clean(storage_root(storage), yes=yes)


@api_call
def delete(kind: str, name: str, *, yes: bool = False, storage: PathOrUrl | None = None) -> Result:
    """Removes a "run" with its MLflow entry, a "dataset", or the record of a "study".

    Without `yes=True` it only lists what it would remove. It raises UsageError for something that
    is running or still needed. Returns the same fields as `clean`.
    """
    kind = arguments.choice("kind", kind, arguments.DELETABLE)
    from pipeline.manage.disk.delete import delete

    return delete(storage_root(storage), kind, name, yes=yes)


@api_call
def sync(*, storage: PathOrUrl | None = None) -> Result:
    """Sends MLflow whatever it lacks of the stored runs.

    Returns the `runs` that are now up to date, and those that are `running` and send their own.
    """
    from pipeline.manage.sync import sync

    return sync(storage_root(storage))


@exclusive_api_call
def doctor(
    *,
    recipe: PathOrUrl = "demo",
    settings: UserSettings | None = None,
    gpus: int = 0,
    timeout: float = 120,
    local: bool = False,
    storage: PathOrUrl | None = None,
) -> Result:
    """Checks on every node that runs can work there.

    It first waits for `gpus` GPUs, and gives each check `timeout` seconds. Returns the `checks`,
    each with `node`, `status`, `detail` and `remedy`, and the number that `failed`.
    """
    timeout = arguments.number("timeout", timeout, 1, 86400)
    _, config = arguments.config(recipe, arguments.overrides(settings), PRETRAIN)
    from pipeline.manage.doctor import cluster_to_check, doctor

    cluster = cluster_to_check(local, gpus)
    return doctor(storage_root(storage), config.data, cluster, timeout, config.tracking.experiment)


@api_call
def read_metrics(run: str, *, storage: PathOrUrl | None = None) -> list[dict[str, Any]]:
    """Returns a run's logged metrics, one dict per logged step, also while it is training.

    Every row has `step` and `loss`. The rows of steps with an evaluation also have its scores.
    """
    from pipeline.manage.status import read_metrics

    return read_metrics(storage_root(storage), run)
