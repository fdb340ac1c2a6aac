"""Run folders with chosen scores, written as the commands write them."""

import csv
import itertools
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pipeline.io.serialization import json_lines
from pipeline.io.storage import Location
from pipeline.recipes.files import read_recipe
from pipeline.recipes.keys import settings_of
from pipeline.recipes.resolve import resolve
from pipeline.report.command import report
from pipeline.runs.run import Run, RunRecord

REAL_SIZES = {
    "pretrain": (118_287, 5_000),
    "voc07": (5_011, 4_952),
    "imagenet": (1_281_167, 50_000),
    "inaturalist": (437_513, 24_426),
    "coco": (117_266, 5_000),
    "lvis": (100_170, 19_809),
    "voc-det": (16_551, 4_952),
    "captioning": (0, 5_000),
}
_clock = itertools.count(1_700_000_000)


@cache
def _config(recipe, task):
    return resolve(read_recipe(recipe), {}, task)


@dataclass
class Store:
    """Unless told otherwise, a run follows the paper on the whole of the real dataset."""

    storage: Location
    out: Path

    def add(self, name, task, metrics, *, recipe="paper", settings=(), inputs=(), **more):
        """Without metrics it is unfinished. `more` is `rows`, `result`, or goes to `about`."""
        run, rows, result = (
            Run(self.storage, name),
            more.pop("rows", ()),
            more.pop("result", {}),
        )
        like = "pretrain" if task == "sweep" else task
        config = _config(recipe, like)
        settings = settings_of(config, like) | dict(settings)
        train, val = REAL_SIZES.get(task, (0, 0))
        about = {"train_images": train, "eval_images": val, "generated": False}
        about |= {"workers": 1, "device": "cpu", **more}
        trained = "train.steps" in settings
        steps = settings["train.steps"] or config.train.total_steps(train) if trained else 0
        run.write_record(
            RunRecord(name, task, recipe, settings, dict(inputs), about, steps, "0", next(_clock))
        )
        if rows:
            run.metrics.write_bytes(json_lines(rows))
        if metrics is not None:
            run.write_result({"step": steps, "metrics": metrics, "seconds": 60, **result})
        return run

    def pretrain(self, name, metrics=(("val_loss", 2.0),), **more):
        metrics = None if metrics is None else dict(metrics)
        return self.add(name, "pretrain", metrics, **{"inputs": {"train": "coco"}} | more)

    def measure(self, name, task, backbone, metrics, data="/data/real", **more):
        """`backbone` is a run's folder, `random`, or a file."""
        if isinstance(backbone, Run):
            kind, label, identity = "run", backbone.name, backbone.record().identity
            more["backbone_run"] = label
        else:
            kind, label, identity = "random" if backbone == "random" else "file", backbone, backbone
        more |= {"backbone_kind": kind, "backbone_label": label}
        if task == "captioning":
            return self.add(name, task, metrics, inputs={"model": identity}, dataset="coco", **more)
        inputs = {"backbone": identity, "data": data}
        return self.add(name, task, metrics, inputs=inputs, data=data, **more)

    def own(self, name, task, backbone, metrics, dataset="birds", content=None, **more):
        """A task on the user's data. `content` stands for the fingerprint of its files."""
        more = {"train_images": 80, "eval_images": 20, "dataset_name": dataset} | more
        return self.measure(name, task, backbone, metrics, content or f"/data/{dataset}", **more)

    def adapt(self, name, before, after, start="start.pt", **result):
        """A run of `adapt` from a weights file, with its caption probe before and after."""
        metrics = {"start_caption_probe": before, "trained_caption_probe": after}
        metrics["caption_probe"] = before if result.get("kept_start") else after
        return self.pretrain(
            name,
            metrics,
            recipe="adapt",
            inputs={"train": name, "backbone": start},
            result={"kept_start": False} | result,
            backbone_kind="file",
            backbone_label=start,
        )

    def sweep(self, name, kind, trials):
        return self.add(name, "sweep", {}, sweep=kind, trials=trials)

    def trial(self, sweep, name, overrides, score=None, task="pretrain", **more):
        """With a VOC07 probe, if there is a score."""
        more |= {"settings": overrides, "overrides": overrides}
        if task == "pretrain":
            trial = self.pretrain(name, parent_run=sweep, **more)
        else:
            trial = self.measure(name, task, "random", {"top1": 1.0}, parent_run=sweep, **more)
        if score is not None:
            seed = {"train.seed": overrides.get("train.seed", 0)}
            self.measure(
                f"{name}-voc07", "voc07", trial, {"mAP": score}, settings=seed, parent_run=name
            )
        return trial

    def report(self, **options):
        return report(self.storage, Location.parse(self.out), **options)

    def text(self, suffix):
        return (self.out / f"report.{suffix}").read_text()

    def cells(self, table, row="", column="", **equal):
        """The CSV's lines of that table, whose row and column hold these words."""
        with (self.out / "report.csv").open(newline="") as file:
            return [
                line
                for line in csv.DictReader(file)
                if line["table"] == table and row in line["row"] and column in line["column"]
                if equal.items() <= line.items()
            ]

    def cell(self, *where, **equal):
        (only,) = self.cells(*where, **equal)
        return only

    def value(self, *where, **equal):
        return float(self.cell(*where, **equal)["value"])
