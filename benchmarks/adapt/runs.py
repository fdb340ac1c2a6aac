"""Trains and scores one backbone of the study. Each result is stored, so a repeat costs nothing."""

import csv
import json
import os
import random
import resource
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from benchmarks.adapt.scores import LabelledImages
from pipeline import api
from pipeline.config import Config
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location
from pipeline.model.backbone import Backbone
from pipeline.model.backbone_sources import find_backbone
from pipeline.model.formats.native import load_model
from pipeline.recipes.files import read_recipe
from pipeline.recipes.resolve import resolve
from pipeline.runs.run import Run

BACKBONES = {"ResNet-18": "resnet18.a1_in1k", "DINOv2": "vit_small_patch14_dinov2.lvd142m"}
SIZE = 112
OPEN_CLIP_EPOCHS = 3
OPEN_CLIP_UNLOCKED_GROUPS = {"ResNet-18": 3, "DINOv2": 4}
"""With these it trains its projection, and the layers that `adapt` trains."""

Row = dict[str, Any]


@dataclass(frozen=True)
class Study:
    """The study's data, and the folder for its runs and results."""

    data: Path
    out: Path

    @property
    def storage(self) -> Location:
        """Where the datasets and the runs are stored."""
        return Location.parse(self.out / "store")

    def download(self, backbone: str, domain: str, size: int = SIZE) -> Row:
        """Returns the scores of the published weights."""

        def measure(_: str) -> Row:
            return {"top1": self._top1(self._load(f"timm:{BACKBONES[backbone]}"), domain, size)}

        return self._stored(["download", backbone, domain, size], measure)

    def adapt(
        self, backbone: str, domain: str, *settings: str, size: int = SIZE, shuffled: bool = False
    ) -> Row:
        """Returns the scores, the metrics and the CPU time of `pretrain --recipe adapt`."""

        def measure(name: str) -> Row:
            arguments = ["--data", self._shard(domain, shuffled), "--name", name, "--local"]
            arguments += [
                f"init.backbone=timm:{BACKBONES[backbone]}",
                "--storage",
                self.storage.url,
            ]
            arguments += [f"data.image_size={size}", "data.eval_crop=1", *settings]
            shutil.rmtree(self.out / "store/runs" / name, ignore_errors=True)  # or it would resume
            seconds = self._run(name, "pipeline.cli", "pretrain", "--recipe", "adapt", *arguments)
            run, model, images = (
                Run(self.storage, name),
                self._load(name),
                self._images(domain),
            )
            result, features = run.result() or {}, images.features(model, size)
            row = {"top1": images.top1(features), "cifar": self._top1(model, "cifar", SIZE)}
            row |= {"seconds": seconds, "strength": result["strength"], **result["metrics"]}
            row |= images.precisions(features, run) if "search_recall" in row else {}
            row["trained_top1"] = row["top1"]
            if result["kept_start"]:  # the scores of the first average that it rejected
                trained, record = load_model(run.model)[0].backbone.state_dict(), run.record()
                assert record
                for key, tensor in model.named_parameters():
                    share = record.settings["adapt.strengths"][0]
                    tensor.data.lerp_(trained[key].to(tensor.device), share)
                row["trained_top1"] = self._top1(model, domain, size)
            run.location.delete_folder()
            return row

        return self._stored(["adapt", backbone, domain, settings, size, shuffled], measure)

    def adapt_runs(self) -> list[Row]:
        """Returns every stored result of `adapt`."""
        return [json.loads(file.read_text()) for file in sorted(self.out.glob("adapt-*.json"))]

    def open_clip(self, backbone: str, domain: str, rate: float) -> Row:
        """Returns the scores and the CPU time of open_clip's own trainer, at a learning rate."""

        def measure(name: str) -> Row:
            folder = self.out / name
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            (folder / "tower.json").write_text(json.dumps(_open_clip_model(backbone)))
            self._write_captions(domain, folder / "train.csv", one_each=OPEN_CLIP_EPOCHS)
            arguments = (
                f"--model tower --name run --dataset-type csv --csv-separator , --epochs 1 "
                f"--csv-img-key image --csv-caption-key caption --batch-size 32 --warmup 20 "
                f"--lr {rate} --workers 0 --device cpu --precision amp_bf16 --pretrained-image "
                "--lock-text --lock-text-unlocked-layers 1 --lock-image "
                "--lock-image-freeze-bn-stats "
                f"--lock-image-unlocked-groups {OPEN_CLIP_UNLOCKED_GROUPS[backbone]} "
                "--image-mean .485 .456 .406 --image-std .229 .224 .225 --aug-cfg scale=(0.6,1)"
            ).split()
            arguments += ["--train-data", str(folder / "train.csv"), "--logs", str(folder)]
            seconds = self._run(name, "benchmarks.adapt.open_clip", str(folder), *arguments)
            file = folder / "run/checkpoints/epoch_1.pt"
            tensors, model = (
                torch.load(file)["state_dict"],
                self._load(f"timm:{BACKBONES[backbone]}"),
            )
            file.unlink()
            model.load_state_dict(
                {  # open_clip has resized a position embedding, and not trained it
                    key: own if key == "pos_embed" else tensors.get(f"visual.trunk.{key}", own)
                    for key, own in model.state_dict().items()
                }
            )
            scores = (self._top1(model, each, SIZE) for each in (domain, "cifar"))
            return dict(zip(("top1", "cifar"), scores, strict=True)) | {"seconds": seconds}

        return self._stored(["open_clip", backbone, domain, rate], measure)

    def _stored(self, key: Sequence[Any], measure: Callable[[str], Row]) -> Row:
        """Returns the stored result of a key, or measures it under a name of its own."""
        name = f"{key[0]}-{fingerprint(key)[:8]}"
        file = self.out / f"{name}.json"
        with FileLock(file.with_suffix(".lock")):
            if not file.is_file():
                file.write_text(json.dumps({"key": key} | measure(name)))
                print(file.read_text(), file=sys.stderr, flush=True)
        return dict(json.loads(file.read_text()))

    def _run(self, name: str, module: str, *arguments: str) -> float:
        """Runs a Python module on one thread, without MLflow. Returns its CPU seconds."""
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        env = os.environ | {"OMP_NUM_THREADS": "1", "VIRTEX_TRACKING": "off"}
        with (self.out / f"{name}.log").open("w") as log:
            command = [sys.executable, "-m", module, *arguments]
            subprocess.run(command, env=env, stdout=log, stderr=log, check=True)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    def _load(self, name: str) -> Backbone:
        """Returns a run's backbone, or a download."""
        return find_backbone(name, self.storage, Config()).load().module()

    def _images(self, domain: str) -> LabelledImages:
        """Returns a domain's labelled images. Five shots leave no room to gain on flowers."""
        return LabelledImages(self.data / domain, 1 if domain == "flowers" else 5)

    def _top1(self, backbone: Backbone, domain: str, size: int) -> float:
        """Returns a backbone's few-shot accuracy in a domain."""
        images = self._images(domain)
        return images.top1(images.features(backbone, size))

    def _shard(self, domain: str, shuffled: bool) -> str:
        """Shards a domain's captions, and returns the dataset's name."""
        name = domain + "-shuffled" * shuffled
        with FileLock(self.out / f"{name}.lock"):
            for split in ("train", "val"):
                table = self.data / domain / f"{split}.csv"
                if shuffled:
                    table = self._write_captions(
                        domain, self.out / f"{name}-{split}.csv", split, True
                    )
                api.shard(table, name=name, split=split, local=True, storage=self.storage.url)
        return name

    def _write_captions(
        self,
        domain: str,
        file: Path,
        split: str = "train",
        shuffled: bool = False,
        one_each: int = 0,
    ) -> Path:
        """Writes a split's table with absolute paths, and returns it.

        `shuffled` gives each image another's captions. With `one_each`, every image has so many
        rows, which take turns among its captions.
        """
        root, captions = (self.data / domain).absolute(), dict[str, list[str]]()
        with (root / f"{split}.csv").open(newline="") as table:
            for row in csv.DictReader(table):
                captions.setdefault(str(root / row["image"]), []).append(row["caption"])
        images = random.Random(0).sample(list(captions), len(captions)) if shuffled else captions
        with file.open("w", newline="") as table:
            csv.writer(table).writerow(["image", "caption"])
            for image, own in zip(images, captions.values(), strict=True):
                turns = range(one_each or len(own))
                csv.writer(table).writerows([image, own[n % len(own)]] for n in turns)
        return file


def _open_clip_model(backbone: str) -> Row:
    """Returns open_clip's config for a backbone, with the first of `adapt`'s text models."""
    text = str(resolve(read_recipe("adapt"), {}).adapt.text_encoder).partition(",")[0]
    return {
        "embed_dim": 256,
        "vision_cfg": {
            "timm_model_name": BACKBONES[backbone],
            "timm_pool": "token" if backbone == "DINOv2" else "avg",
            "timm_proj": "linear",
            "image_size": SIZE,
            "timm_model_kwargs": {"img_size": SIZE} if backbone == "DINOv2" else {},
        },
        "text_cfg": {
            "hf_model_name": text,
            "hf_tokenizer_name": text,
            "hf_pooler_type": "mean_pooler",
            "hf_proj_type": "linear",
            "context_length": 32,
        },
    }
