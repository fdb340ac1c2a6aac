"""Runs a stored classifier on images, as its validation did."""

import logging
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import torch
from PIL import Image, ImageDraw

from pipeline.config import DataConfig
from pipeline.data.images.value_range import Scaling
from pipeline.errors import UsageError
from pipeline.inference.attention import label_font
from pipeline.inference.inputs import Input, crops
from pipeline.inference.predictor import Prediction
from pipeline.model.classifier import Classifier, best_classes
from pipeline.train.device import choose_precision
from pipeline.train.world import World

log = logging.getLogger(__name__)

PICTURE_WIDTHS = (256, 1024)
_BANNER_HEIGHT = 28


class ClassifierPredictor:
    """A classifier with the crop and the number format of its validation."""

    kind: Literal["classifier", "detector"] = "classifier"

    def __init__(self, model: Classifier) -> None:
        spec, measured_in = model.backbone.spec, model.head_spec.precision
        self.model, self.world = model, World.single_process()
        self.classes: Sequence[str] = model.classes
        self.data = DataConfig(
            image_size=spec.image_size, eval_crop=spec.crop or 1.0, value_range=spec.value_range
        )
        device = self.world.device
        usable = {choose_precision("auto", device).name, "fp16" if device.type == "cuda" else ""}
        self.precision = choose_precision(measured_in if measured_in in usable else "fp32", device)
        if self.precision.name != measured_in:
            log.info("The run was scored in %s. This device predicts in fp32.", measured_in)
        self.precision.place(model)

    def predict(
        self, inputs: Sequence[Input], batch_size: int, scaling: Scaling
    ) -> Iterator[Prediction | str]:
        """Yields, in order, each image's prediction or the reason why it cannot be read."""
        positions = self.world.batches_of(len(inputs), batch_size)
        for batch in crops(inputs, positions, self.data, self.world, scaling):
            pixels = [crop for _, crop in batch if not isinstance(crop, str)]
            predictions = iter(self._classify(np.stack(pixels)) if pixels else ())
            yield from (crop if isinstance(crop, str) else next(predictions) for _, crop in batch)

    def draw(self, image: Image.Image, prediction: Prediction) -> Image.Image:
        """Returns the image under a banner with its label and score."""
        return draw_label(image, prediction)

    @torch.no_grad()
    def _classify(self, pixels: np.ndarray) -> list[Prediction]:
        """Returns the predictions for uint8 crops of shape (images, size, size, 3)."""
        batch = {"pixels": torch.from_numpy(pixels).to(self.world.device)}
        with self.precision.autocast():
            logits = self.model(self.model.backbone.normalise(batch))
        if not logits.isfinite().all():
            raise UsageError(
                "The model's output is not finite, so its training has diverged. Use another run."
            )
        scores, best = self.model.scores(logits), best_classes(logits)[:, :1]
        found = zip(best[:, 0].tolist(), scores.gather(1, best)[:, 0].tolist(), strict=True)
        rows: list[Prediction] = [{"label": self.classes[n], "score": s} for n, s in found]
        if self.model.head_spec.multilabel:
            for row, own in zip(rows, scores.tolist(), strict=True):
                row["scores"] = dict(zip(self.classes, own, strict=True))
        return rows


def draw_label(image: Image.Image, prediction: Prediction) -> Image.Image:
    """Returns the image, at a size that suits text, under a banner with its label and score."""
    scale = min(max(max(image.size), PICTURE_WIDTHS[0]), PICTURE_WIDTHS[1]) / max(image.size)
    width, height = (max(1, round(side * scale)) for side in image.size)
    text, font = f"{prediction['label'][:80]}  {prediction['score']:.2f}", label_font(16)
    size = max(width, round(font.getlength(text)) + 12), height + _BANNER_HEIGHT
    picture = Image.new("RGB", size, "white")
    picture.paste(image.resize((width, height)), (0, _BANNER_HEIGHT))
    ImageDraw.Draw(picture).text((6, 4), text, "black", font)
    return picture
