"""Scores a backbone on labelled images, and a run's search on queries."""

import csv
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from pipeline.config import Config, DataConfig
from pipeline.inference.matching import EncoderMatcher, load_matcher
from pipeline.io.storage import Location
from pipeline.model.backbone import Backbone
from pipeline.runs.run import Run
from pipeline.tasks.features import load_own_share
from pipeline.train.device import choose_precision
from pipeline.train.loader import to_device
from pipeline.train.world import World

DRAWS, PENALTY, TOP = 10, 0.01, 10


class LabelledImages:
    """A folder's `val/` images, and fixed draws of a few images of each class from `train/`."""

    def __init__(self, root: Path, shots: int) -> None:
        classes = [sorted(each.iterdir()) for each in sorted((root / "train").iterdir())]
        random = np.random.default_rng(0)
        draws = [
            [own[n] for own in classes for n in random.choice(len(own), shots, replace=False)]
            for _ in range(DRAWS)
        ]
        self.root, self.val = root, sorted(root.glob("val/*/*"))
        self.files = [*sorted({file for each in draws for file in each}), *self.val]
        positions = {file: n for n, file in enumerate(self.files)}
        self.draws = [[positions[file] for file in each] for each in draws]
        self.labels = np.array([file.parent.name for file in self.files])

    @torch.no_grad()
    def features(self, backbone: Backbone, size: int) -> Tensor:
        """Returns the pooled features of a centre crop of each image's whole short side."""
        config, world = Config(data=DataConfig(image_size=size)), World.single_process()
        precision = choose_precision("auto", world.device)
        precision.place(backbone.eval())
        batches = load_own_share(list(map(Location.parse, self.files)), config, world)
        with precision.autocast():
            inputs = (backbone.normalise(to_device(each, world.device)) for each in batches)
            return torch.cat([backbone.pooled(each).float().cpu() for each in inputs])

    def top1(self, features: Tensor) -> float:
        """Returns the mean accuracy of logistic regression on centred, L2-normalised features."""
        scores, val = [], slice(-len(self.val), None)
        for drawn in self.draws:
            rows = torch.nn.functional.normalize(features - features[drawn].mean(0)).numpy()
            fitted = LogisticRegression(alpha=PENALTY).fit(rows[drawn], self.labels[drawn])
            scores.append(fitted.score(rows[val], self.labels[val]))
        return 100 * float(np.mean(scores))

    def precisions(self, features: Tensor, run: Run) -> dict[str, float]:
        """Returns the precision at 10 on `val/` of each kind of query, and the zero-shot top-1."""
        if not (self.root / "queries.csv").is_file():
            return {}
        rows = list(csv.DictReader((self.root / "queries.csv").read_text().splitlines()))
        matcher = load_matcher(run, torch.device("cpu"))
        assert isinstance(matcher, EncoderMatcher)
        texts = matcher.embed_texts([matcher.query(row["query"]) for row in rows])
        scores = texts @ matcher.head.embed_images(features[-len(self.val) :]).T
        found = self.labels[-len(self.val) :][scores.topk(TOP).indices]
        by_kind: dict[str, list[float]] = {}
        for row, labels in zip(rows, found, strict=True):
            by_kind.setdefault(row["kind"], []).append(100 * np.mean(labels == row["folder"]))
        names = [n for n, row in enumerate(rows) if row["kind"] == "name"]
        predicted = np.array([rows[names[n]]["folder"] for n in scores[names].argmax(0)])
        by_kind["zero_shot"] = list(100 * (predicted == self.labels[-len(self.val) :]))
        return {kind: float(np.mean(each)) for kind, each in by_kind.items()}
