"""The models that `virtex predict` runs: a stored classifier, a zero-shot one, or a task's own."""

import logging
import pkgutil
from collections.abc import Sequence
from typing import Any, Literal

import torch
from PIL import Image, ImageDraw

from pipeline.errors import UsageError
from pipeline.inference.attention import label_font
from pipeline.inference.image_model import ImageModel
from pipeline.inference.map_images import require_finite
from pipeline.inference.matching import Matcher, load_matcher
from pipeline.inference.queries import Query
from pipeline.model.classifier import Classifier, best_classes
from pipeline.recipes.keys import IMPORT, PRETRAIN
from pipeline.runs.run import Run
from pipeline.task_table import TRANSFER_TASKS
from pipeline.train.device import choose_precision
from pipeline.train.loader import Batch
from pipeline.train.world import World

log = logging.getLogger(__name__)

PICTURE_WIDTHS = (256, 1024)
_BANNER_HEIGHT = 28

Prediction = dict[str, Any]
"""A classifier's `label` and `score`. A multi-label one adds `labels` and every class's `scores`.

Or a detector's `objects`: each has `label`, `score` and `box`, and may have its dataset's
`category_id` and a `segmentation` in COCO's run-length encoding.
"""


class Predictor(ImageModel[Prediction]):
    """A model that gives each image a label, or finds its objects."""

    kind: Literal["classifier", "detector"] = "classifier"
    classes: Sequence[str]

    def draw(self, image: Image.Image, prediction: Prediction) -> Image.Image:
        """Returns the image, at a size that suits text, under a banner with its label and score."""
        scale = min(max(max(image.size), PICTURE_WIDTHS[0]), PICTURE_WIDTHS[1]) / max(image.size)
        width, height = (max(1, round(side * scale)) for side in image.size)
        text, font = f"{prediction['label'][:80]}  {prediction['score']:.2f}", label_font(16)
        if "labels" in prediction:
            text = ", ".join(prediction["labels"])[:80] or "nothing"
        size = max(width, round(font.getlength(text)) + 12), height + _BANNER_HEIGHT
        picture = Image.new("RGB", size, "white")
        picture.paste(image.resize((width, height)), (0, _BANNER_HEIGHT))
        ImageDraw.Draw(picture).text((6, 4), text, "black", font)
        return picture


class ClassifierPredictor(Predictor):
    """A stored classifier, with the crop and the number format of its validation."""

    def __init__(self, model: Classifier) -> None:
        self.model, self.classes = model, model.classes
        self.preprocessing, self.world = model.backbone.preprocessing, World.single_process()
        device, measured_in = self.world.device, model.head_spec.precision
        usable = {choose_precision("auto", device).name, "fp16" if device.type == "cuda" else ""}
        self.precision = measured_in if measured_in in usable else "fp32"
        if self.precision != measured_in:
            log.info("The run was scored in %s. This device predicts in fp32.", measured_in)
        choose_precision(self.precision, device).place(model)

    def predict(self, batch: Batch) -> list[Prediction]:
        """Returns each image's best class."""
        logits = require_finite(self.model(self.model.backbone.normalise(batch)))
        scores, best = self.model.scores(logits), best_classes(logits)[:, :1]
        found = zip(best[:, 0].tolist(), scores.gather(1, best)[:, 0].tolist(), strict=True)
        rows: list[Prediction] = [{"label": self.classes[n], "score": s} for n, s in found]
        if self.model.head_spec.multilabel:
            for row, own in zip(rows, scores.tolist(), strict=True):
                row["scores"] = dict(zip(self.classes, own, strict=True))
                row["labels"] = [name for name, score in row["scores"].items() if score >= 0.5]
        return rows


class ZeroShotClassifier(Predictor):
    """Gives each image the label that matches it best, with its softmax over the labels.

    A likelihood favours common phrases, so each label's score for features of zero is subtracted.
    That depends on the model alone, and so an image's label does not depend on the other images.
    """

    def __init__(self, matcher: Matcher, labels: Sequence[str]) -> None:
        self.matcher, self.classes = matcher, list(labels)
        self.preprocessing, self.world = matcher.preprocessing, World(matcher.device)
        queries = list(map(matcher.query, labels))
        _require_distinct(queries)
        self._score, self._scale = matcher.scorer(queries), matcher.logit_scale
        self._priors = torch.zeros(1, len(labels), device=matcher.device)
        if matcher.favours_common_texts:
            with torch.no_grad():  # a user's `match` may divide by zero
                self._priors = self._score(*matcher.blank_features()).nan_to_num(0, 0, 0)

    def predict(self, batch: Batch) -> list[Prediction]:
        """Returns each image's best label."""
        scores = self._score(*self.matcher.features(batch)) - self._priors
        probabilities = require_finite((self._scale * scores).softmax(1)).numpy()
        return [
            {"label": self.classes[row.argmax()], "score": float(row.max())}
            for row in probabilities
        ]


def load_predictor(run: Run, labels: Sequence[str] = ()) -> Predictor:
    """Loads a transfer run's model, or a pretraining run's for these labels."""
    record, _ = run.finished()
    if record.task in (PRETRAIN, IMPORT):
        if not labels:
            raise UsageError(
                f'"{run.name}" is a pretraining run, which knows no classes. Name them with '
                f"--labels, or train a classifier with `virtex transfer --backbone {run.name}`."
            )
        return ZeroShotClassifier(load_matcher(run, World.single_process().device), labels)
    entry = TRANSFER_TASKS.get(record.task)
    if not (entry and entry.predictor):
        raise UsageError(
            f'"{run.name}" is a run of {record.task}, which has no model to predict with. Name a '
            "classification or detection run, or a pretraining run with --labels."
        )
    if labels:
        raise UsageError(
            f'"{run.name}" is a run of {record.task}, which has its own classes. Leave out '
            "--labels, or name a pretraining run."
        )
    predictor: Predictor = pkgutil.resolve_name(entry.predictor)(run)
    return predictor


def _require_distinct(queries: Sequence[Query]) -> None:
    """Raises UsageError if two labels have the same tokens, so that one could never be chosen."""
    first_with: dict[tuple[int, ...], Query] = {}
    for query in queries:
        if (first := first_with.setdefault(query.tokens, query)) is not query:
            raise UsageError(
                f'The labels "{first.text}" and "{query.text}" are the same to the run\'s '
                "tokenizer. Leave one out, or reword it."
            )
