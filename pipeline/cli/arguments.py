"""The arguments of each command. An argument's name is a keyword of its function in the API.

Numbers stay text here: the API converts them and checks their range.
"""

import os
import re
from argparse import ArgumentParser
from dataclasses import asdict
from typing import get_args

from pipeline.config import Architecture, CaptionConfig, TrackingConfig
from pipeline.report.annotation import AnnotationHours
from pipeline.runtime.arguments import (
    CAPTION_BATCH_SIZE,
    CAPTION_FORMATS,
    DELETABLE,
    EXPORT_FORMATS,
    EXPORT_PARTS,
    INFERENCE_BATCH_SIZE,
    PREDICTION_FORMATS,
)
from pipeline.task_table import TRANSFER_TASKS

BACKBONE_HELP = "a run's name, timm:NAME, a timm folder, a weights file, random or imagenet"
_SETTING = re.compile(r"[a-z_]+(\.[\w-]+)+\s*=")


def add_adapt(parser: ArgumentParser) -> None:
    """Adds the arguments of `virtex adapt`."""
    _add_source(parser)
    parser.add_argument(
        "--backbone",
        help="the weights to improve: timm:NAME, a timm folder, a weights file or a run's name "
        "(default: DINOv2 ViT-S/14)",
    )
    parser.add_argument(
        "--labels",
        metavar="ROOT",
        help="class folders or a table of labels, to measure 5-shot accuracy before and after. "
        "Training does not use them",
    )
    _add_run_name(parser)
    _add_settings(parser)
    _add_local(parser)


def _add_source(parser: ArgumentParser) -> None:
    """Adds the captions to read, and --images."""
    parser.add_argument(
        "source",
        metavar="SOURCE",
        nargs="+",
        help="the captions: a table, a JSON file, Parquet files, a COCO folder, Flickr's caption "
        "file, a folder with .txt files or metadata.jsonl, or WebDataset tars (see docs/inputs.md)",
    )
    parser.add_argument(
        "--images",
        metavar="DIR",
        help="the folder of the images, if they are not found near the captions",
    )


def add_shard(parser: ArgumentParser) -> None:
    """Adds the arguments of `virtex shard`."""
    _add_source(parser)
    parser.add_argument("--name", metavar="DATASET", required=True, help="the dataset's name")
    parser.add_argument(
        "--split",
        metavar="NAME",
        help="the split to store the images in (default: train). If the source has several splits, "
        "only this one is read",
    )
    parser.add_argument(
        "--only", metavar="LIST_FILE", help="use only the images that this file lists, one per line"
    )
    parser.add_argument(
        "--image-column", metavar="NAME", help="the table's column that has the images' file names"
    )
    parser.add_argument(
        "--caption-column",
        metavar="NAME",
        action="append",
        default=[],
        help="the table's column that has the captions, or the JSON field in tars. Repeat the flag "
        "for several columns",
    )
    parser.add_argument(
        "--split-column", metavar="NAME", help="the table's column that gives each image's split"
    )
    parser.add_argument(
        "--extend",
        metavar="DATASET",
        help="an existing dataset to include in the new one, without copying its shards",
    )
    parser.add_argument(
        "--size",
        metavar="PIXELS",
        help="shrink larger images to this short side (default: store the files unchanged)",
    )
    parser.add_argument(
        "--shard-size",
        default=1000,
        metavar="N",
        help="the number of images per tar (default: 1000)",
    )
    _add_value_range(parser, "one estimate for the dataset")
    parser.add_argument(
        "--max-rejected",
        default=0.05,
        metavar="SHARE",
        help="fail if more than this share of a split is rejected, and more than 20 images "
        "(default: 0.05)",
    )
    filters = parser.add_argument_group("filters, for noisy data")
    for flag, unit, effect in (
        ("--min-caption-length", "CHARACTERS", "drop captions that are shorter than this"),
        ("--max-caption-length", "CHARACTERS", "drop captions that are longer than this"),
        ("--min-side", "PIXELS", "drop images whose short side is below this"),
    ):
        filters.add_argument(flag, metavar=unit, help=effect)
    filters.add_argument(
        "--drop-duplicates",
        action="store_true",
        help="keep one copy of identical image files, and drop its repeated captions",
    )
    _add_local(parser)


def add_inspect(parser: ArgumentParser) -> None:
    """Adds the arguments of `virtex inspect`."""
    parser.add_argument(
        "dataset",
        metavar="DATASET",
        help="a name given to `virtex shard`, or several with weights, such as coco:3,web:1",
    )
    parser.add_argument(
        "--recipe",
        default="adapt",
        help="the recipe whose augmentation and tokenizer are shown (default: adapt)",
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        default=".",
        help="the folder for the page, inspect-DATASET.html (default: the current folder)",
    )
    _add_settings(parser)


def add_pretrain(parser: ArgumentParser) -> None:
    """Adds the arguments of `virtex pretrain`."""
    _add_run_name(parser)
    _add_recipe(parser)
    _add_dataset(parser)
    parser.add_argument(
        "--plan",
        action="store_true",
        help="check everything and predict the time, memory and storage, but store no run",
    )
    _add_local(parser)


def add_transfer(parser: ArgumentParser) -> None:
    """Adds the arguments of `virtex transfer`."""
    parser.add_argument(
        "task",
        metavar="TASK",
        type=str.lower,
        choices=TRANSFER_TASKS,
        help="one of " + ", ".join(TRANSFER_TASKS),
    )
    parser.add_argument("--backbone", required=True, help=BACKBONE_HELP)
    parser.add_argument(
        "--data",
        metavar="ROOT",
        required=True,
        help="the labelled dataset (see docs/own-tasks.md, docs/detection.md or docs/transfer.md)",
    )
    _add_run_name(parser)
    _add_recipe(parser)
    _add_local(parser)


def add_sweep(parser: ArgumentParser) -> None:
    """Adds the arguments of `virtex sweep`."""
    parser.add_argument(
        "sweep",
        metavar="SWEEP",
        help="a built-in sweep (objective, backbone, width, depth, data-efficiency) or a YAML file",
    )
    parser.add_argument(
        "--name",
        help="the sweep's name (default: made from SWEEP, the recipe and a hash of the trials)",
    )
    _add_recipe(parser)
    _add_dataset(parser)
    _add_local(parser)


def add_run(parser: ArgumentParser) -> None:
    """Adds the arguments of `virtex run`."""
    parser.add_argument(
        "--name", help="the study's name in `virtex status`. A name may be used again"
    )
    _add_recipe(parser)
    parser.add_argument(
        "--plan", action="store_true", help="check the inputs and list the stages, but run nothing"
    )
    _add_local(parser)


def add_caption(parser: ArgumentParser) -> None:
    """Adds the arguments of `virtex caption`."""
    parser.add_argument("run", metavar="RUN", help="a pretraining run, or an imported one")
    _add_images(parser)
    parser.add_argument("--data", metavar="DATASET", help="a name given to `virtex shard`")
    parser.add_argument(
        "--split",
        metavar="NAME",
        help="the split of --data (default: val, or the dataset's only split)",
    )
    parser.add_argument("--limit", metavar="N", help="caption only the first N images")
    parser.add_argument(
        "--beam",
        metavar="N",
        default=CaptionConfig.beam,
        help="the beam size; 1 is greedy decoding (default: %(default)s)",
    )
    parser.add_argument(
        "--length-penalty",
        metavar="A",
        default=0.0,
        help="rank captions by log-probability / length^A. A larger A favours longer captions "
        "(default: 0)",
    )
    _add_batch_size(parser, CAPTION_BATCH_SIZE)
    parser.add_argument(
        "--attention",
        metavar="DIR",
        help="write attention maps, and an index.html that shows them, to this folder",
    )
    parser.add_argument("--out", metavar="FILE", help="write the captions to this file")
    parser.add_argument(
        "--format",
        choices=CAPTION_FORMATS,
        help="the output format; coco is COCO's results format (default: coco if --out ends in "
        ".json, otherwise text)",
    )
    parser.add_argument(
        "--ids",
        metavar="ANNOTATIONS.json",
        help="take image ids from this COCO file (default: the dataset's, or from the file names)",
    )
    _add_value_range(parser, "the run's")


def add_predict(parser: ArgumentParser) -> None:
    """Adds the arguments of `virtex predict`."""
    parser.add_argument(
        "run", metavar="RUN", help="a transfer run or, with --labels, a pretraining run"
    )
    _add_images(parser)
    parser.add_argument(
        "--labels",
        metavar="LABEL",
        nargs="+",
        default=[],
        help="classify zero-shot with these labels, or with the labels in one text file",
    )
    parser.add_argument("--out", metavar="FILE", help="write the predictions to this file")
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=PREDICTION_FORMATS,
        help="the format of --out; coco is COCO's results format (default: from the file's suffix)",
    )
    parser.add_argument(
        "--draw",
        metavar="DIR",
        help="draw the predictions on the images, and write them to this folder",
    )
    parser.add_argument(
        "--min-score", metavar="S", help="leave out detected objects that score below this"
    )
    parser.add_argument(
        "--ids",
        metavar="ANNOTATIONS.json",
        help="for --format coco, take the ids from this COCO annotation file",
    )
    parser.add_argument(
        "--batch-size",
        metavar="N",
        help="the number of images per forward pass (default: depends on the model)",
    )
    _add_value_range(parser, "the run's")


def add_embed(parser: ArgumentParser) -> None:
    """Adds the arguments of `virtex embed`."""
    parser.add_argument("backbone", metavar="BACKBONE", help=BACKBONE_HELP)
    _add_images(parser)
    parser.add_argument(
        "--out", metavar="FILE.parquet", required=True, help="the file to write: a path or a URL"
    )
    parser.add_argument("--data", metavar="DATASET", help="a name given to `virtex shard`")
    parser.add_argument("--split", metavar="NAME", help="the split of --data")
    parser.add_argument(
        "--joint",
        action="store_true",
        help="embed into the run's joint image and text space, for `virtex search`",
    )
    _add_batch_size(parser, INFERENCE_BATCH_SIZE)
    _add_settings(parser)
    _add_local(parser)


def separate_settings(images: list[str]) -> tuple[list[str], list[str]]:
    """Splits a command's positional arguments into paths and `key=value` settings."""
    settings = [each for each in images if _SETTING.match(each) and not os.path.exists(each)]
    return [each for each in images if each not in settings], settings


def add_search(parser: ArgumentParser) -> None:
    """Adds the arguments of `virtex search`."""
    parser.add_argument("run", metavar="RUN", help="a pretraining run, or an imported one")
    parser.add_argument("text", metavar="TEXT", help="what to look for")
    parser.add_argument(
        "images",
        nargs="*",
        default=[],
        metavar="IMAGE_OR_FOLDER_OR_PARQUET",
        help="image files, folders, or Parquet files written by `virtex embed --joint`",
    )
    parser.add_argument(
        "--top", metavar="N", default=10, help="the number of matches to return (default: 10)"
    )
    parser.add_argument(
        "--html", metavar="FILE", help="write an HTML page of the matches to this file"
    )
    _add_batch_size(parser, INFERENCE_BATCH_SIZE)
    _add_value_range(parser, "the run's")


def add_score(parser: ArgumentParser) -> None:
    """Adds the arguments of `virtex score`."""
    parser.add_argument(
        "results", metavar="RESULTS.json", help="the captions to score, in COCO's results format"
    )
    parser.add_argument(
        "references", metavar="REFERENCES.json", help="the reference captions, as COCO annotations"
    )
    parser.add_argument(
        "--spice",
        action="store_true",
        help="also compute SPICE, which needs Java and CoreNLP's files",
    )


def add_export(parser: ArgumentParser) -> None:
    """Adds the arguments of `virtex export`."""
    parser.add_argument("backbone", metavar="BACKBONE", help=BACKBONE_HELP)
    parser.add_argument(
        "out",
        metavar="OUT",
        help="the path or URL to write: a folder for timm and mlflow, an .onnx file for onnx, "
        ".pth or .safetensors for torchvision, and .pkl or .pth for detectron2",
    )
    parser.add_argument(
        "--format",
        required=True,
        type=str.lower,
        choices=EXPORT_FORMATS,
        help="the library to export for",
    )
    parser.add_argument(
        "--part",
        type=str.lower,
        choices=EXPORT_PARTS,
        help="the part of a classification run to export (default: the classifier, if the format "
        "can hold one)",
    )
    parser.add_argument(
        "--image-size",
        metavar="N",
        type=int,
        help="for timm, onnx and mlflow: the input's side in pixels (default: the model's own)",
    )
    parser.add_argument(
        "--architecture",
        metavar="NAME",
        choices=get_args(Architecture),
        help="the architecture, if BACKBONE is random or imagenet (default: resnet50)",
    )


def add_import(parser: ArgumentParser) -> None:
    """Adds the arguments of `virtex import`."""
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a .pth file, local or a URL")
    parser.add_argument("--name", metavar="RUN", required=True, help="the new run's name")
    parser.add_argument(
        "--tokenizer",
        metavar="FILE",
        help="the checkpoint's SentencePiece .model file. Without it, the run can only be used as "
        "a backbone",
    )
    parser.add_argument(
        "--objective",
        metavar="NAME",
        help="the checkpoint's objective, needed if its tensors do not show it: forward, "
        "masked_lm, token_classification or multilabel",
    )
    _add_settings(parser)


def add_report(parser: ArgumentParser) -> None:
    """Adds the arguments of `virtex report`."""
    parser.add_argument(
        "--out",
        metavar="DIR",
        required=True,
        help="the folder or fsspec URL to write the report to",
    )
    parser.add_argument(
        "--runs",
        metavar="NAME",
        nargs="+",
        default=[],
        help="report only these runs, sweeps or studies, and the runs that belong to them "
        "(default: all)",
    )
    parser.add_argument(
        "--experiment",
        default=TrackingConfig.experiment,
        help="the MLflow experiment that gets a copy of the report (default: %(default)s)",
    )
    estimates = parser.add_argument_group("estimated hours to annotate all of COCO train2017")
    for name, default in asdict(AnnotationHours()).items():
        estimates.add_argument(
            f"--hours-{name.replace('_', '-')}",
            metavar="H",
            default=default,
            help="default: %(default)s",
        )


def add_clean(parser: ArgumentParser) -> None:
    """Adds the arguments of `virtex clean`."""
    parser.add_argument("--yes", action="store_true", help="remove without asking")


def add_delete(parser: ArgumentParser) -> None:
    """Adds the arguments of `virtex delete`."""
    parser.add_argument(
        "kind",
        type=str.lower,
        choices=DELETABLE,
        help="what to delete. A sweep counts as a run, and is deleted with its trials. Deleting a "
        "study keeps its runs",
    )
    parser.add_argument("name", metavar="NAME", help="its exact name, as in `virtex status`")
    add_clean(parser)


def add_doctor(parser: ArgumentParser) -> None:
    """Adds the arguments of `virtex doctor`."""
    _add_recipe(parser)
    parser.add_argument(
        "--gpus",
        default=0,
        metavar="N",
        help="wait for this many GPUs before the checks, so that an autoscaler starts their nodes",
    )
    parser.add_argument(
        "--timeout",
        default=120,
        metavar="SECONDS",
        help="the time limit of each check (default: %(default)s)",
    )
    _add_local(parser)


def add_logs(parser: ArgumentParser) -> None:
    """Adds the arguments of `virtex logs`."""
    parser.add_argument("run", metavar="RUN", help="the run's name, as `virtex status` lists it")
    parser.add_argument("--tail", metavar="N", help="print only the last N entries")
    parser.add_argument("--rank", metavar="N", help="print only the lines of this worker")
    parser.add_argument("--warnings", action="store_true", help="print only warnings and errors")


def add_common(parser: ArgumentParser) -> None:
    """Adds the flags that every command takes."""
    parser.add_argument(
        "--storage",
        metavar="URL",
        help="the folder or fsspec URL of datasets and runs (default: $VIRTEX_STORAGE, or else "
        "~/virtex-store)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def _add_images(parser: ArgumentParser) -> None:
    """Adds the images and folders to read."""
    parser.add_argument(
        "images",
        nargs="*",
        default=[],
        metavar="IMAGE_OR_FOLDER",
        help="image files or folders, as paths or fsspec URLs",
    )


def _add_batch_size(parser: ArgumentParser, default: int) -> None:
    """Adds --batch-size."""
    parser.add_argument(
        "--batch-size",
        metavar="N",
        default=default,
        help="the number of images per forward pass (default: %(default)s)",
    )


def _add_local(parser: ArgumentParser) -> None:
    """Adds --local."""
    parser.add_argument("--local", action="store_true", help="run in this process, without Ray")


def _add_recipe(parser: ArgumentParser) -> None:
    """Adds --recipe and the `key=value` settings."""
    parser.add_argument(
        "--recipe",
        default="demo",
        help="demo (the default), smoke, paper, fast, adapt, web, or a YAML file that extends one",
    )
    _add_settings(parser)


def _add_settings(parser: ArgumentParser) -> None:
    """Adds the `key=value` settings."""
    parser.add_argument(
        "settings",
        nargs="*",
        default=[],
        metavar="key=value",
        help="settings to change (see docs/config.md)",
    )


def _add_dataset(parser: ArgumentParser) -> None:
    """Adds --data, for a sharded dataset."""
    parser.add_argument(
        "--data",
        metavar="DATASET",
        help="a name given to `virtex shard`, or several with weights, such as coco:3,web:1",
    )


def _add_run_name(parser: ArgumentParser) -> None:
    """Adds --name, for a run."""
    parser.add_argument(
        "--name",
        metavar="RUN",
        help="the run's name (default: made from the task, the recipe and a hash of the settings "
        "and inputs)",
    )


def _add_value_range(parser: ArgumentParser, default: str) -> None:
    """Adds `--value-range`. `default` says in the help what is used without it."""
    parser.add_argument(
        "--value-range",
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="the pixel values that map to black and white, for images of more than 8 bits whose "
        f"files declare no range (default: {default})",
    )
