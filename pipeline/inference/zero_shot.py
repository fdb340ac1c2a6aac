"""Classifies images with a pretraining run, among labels that it was never trained on."""

from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from PIL import Image
from torch import Tensor

from pipeline.data.images.value_range import Scaling
from pipeline.errors import UsageError
from pipeline.inference.classifying import draw_label
from pipeline.inference.inputs import Input, batch_outputs
from pipeline.inference.matching import Matcher, load_matcher
from pipeline.inference.predictor import Prediction, Predictor
from pipeline.inference.queries import Query
from pipeline.runs.folder import RunFolder
from pipeline.train.world import World


class ZeroShotClassifier:
    """Gives each image the label that matches it best, with its softmax over the labels.

    A likelihood favours common phrases, so each label's score for features of zero is subtracted.
    That depends on the model alone, and so an image's label does not depend on the other images.
    """

    kind: Literal["classifier", "detector"] = "classifier"

    def __init__(self, matcher: Matcher, labels: Sequence[str]) -> None:
        self.classes: Sequence[str] = list(labels)
        self.data, self._matcher = matcher.data, matcher
        queries = list(map(matcher.query, labels))
        _require_distinct(queries)
        self._score, self._scale = matcher.scorer(queries), matcher.logit_scale
        self._priors = torch.zeros(1, len(labels), device=matcher.device)
        if matcher.favours_common_texts:
            with torch.no_grad():  # a user's `match` may divide by zero
                self._priors = self._score(*matcher.blank_features()).nan_to_num(0, 0, 0)

    def probabilities(self, pixels: Tensor) -> Tensor:
        """Returns (images, labels) for uint8 pixels (images, height, width, 3)."""
        scores = self._score(*self._matcher.features(pixels)) - self._priors
        return (self._scale * scores).softmax(1)

    def predict(
        self, inputs: Sequence[Input], batch_size: int, scaling: Scaling
    ) -> Iterator[Prediction | str]:
        """Yields, in order, each image's label and score, or the reason why it cannot be read."""
        world = World(self._matcher.device)
        for batch in batch_outputs(
            self.probabilities, inputs, batch_size, self.data, world, scaling
        ):
            found: dict[int, Prediction | str] = dict(batch.unreadable)
            for position, row in zip(batch.positions, batch.rows, strict=True):
                found[position] = {"label": self.classes[row.argmax()], "score": float(row.max())}
            yield from (found[position] for position in sorted(found))

    def draw(self, image: Image.Image, prediction: Prediction) -> Image.Image:
        """Returns a picture of the image with its label and score."""
        return draw_label(image, prediction)


def load_predictor(run: RunFolder, labels: Sequence[str]) -> Predictor:
    """Returns a classifier among the labels, from a run's trained backbone and head."""
    if len(labels) < 2:
        raise UsageError(
            "--labels needs at least two labels to choose from. To rank images by one text, use "
            "`virtex search`."
        )
    return ZeroShotClassifier(load_matcher(run, World.single_process().device), labels)


def _require_distinct(queries: Sequence[Query]) -> None:
    """Raises UsageError if two labels have the same tokens, so that one could never be chosen."""
    first_with: dict[tuple[int, ...], Query] = {}
    for query in queries:
        if (first := first_with.setdefault(query.tokens, query)) is not query:
            raise UsageError(
                f'The labels "{first.text}" and "{query.text}" are the same to the run\'s '
                "tokenizer. Leave one out, or reword it."
            )
