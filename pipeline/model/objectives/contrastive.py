"""Contrastive learning, as in CLIP: tell which of the batch's captions belongs to which image."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config import ModelConfig
from pipeline.model.contrast import contrastive_losses
from pipeline.model.objectives.base import Example, Objective, Vocabulary
from pipeline.model.packing import Layout, lay_out
from pipeline.model.textual import TextEncoder, initialise

FIRST_SCALE, LARGEST_SCALE = 1 / 0.07, 100


class Contrastive(Objective):
    matches_captions = contrasts = True

    def __init__(self, model: ModelConfig, vocabulary: Vocabulary) -> None:
        super().__init__(model, vocabulary)
        self.projection = nn.Linear(self.backbone.channels, model.width)
        self.head = TextEncoder(
            vocabulary.size, vocabulary.max_tokens, model.width, model.depth, model.dropout
        )
        self.log_scale = nn.Parameter(torch.tensor(math.log(FIRST_SCALE)))
        initialise(self.projection, model.init_std)
        initialise(self.head, model.init_std)

    def targets(self, examples: Sequence[Example], *, bucketed: bool = False) -> dict[str, Tensor]:
        captions = [example.tokens for example in examples]
        layout = lay_out(list(map(len, captions)), self.vocabulary.max_tokens if bucketed else None)
        return {
            "real": layout.real,
            "places": layout.places,
            "inputs": layout.rows_of(captions, 0),
            "count": torch.tensor(float(len(examples))),
        }

    def losses(self, features: Tensor, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        scale = self.log_scale.exp().clamp_max(LARGEST_SCALE)
        pairs = contrastive_losses(*self._embed(features, targets), scale, targets)
        return {"contrastive": pairs.sum()}

    def match(self, features: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        images, texts = self._embed(features, targets)
        return F.cosine_similarity(images.float(), texts.float())

    def undecayed(self) -> set[str]:
        vectors = (name for name, weight in self.head.named_parameters() if weight.ndim == 1)
        return {"log_scale", *(f"head.{name}" for name in vectors)}

    def _embed(self, features: Tensor, targets: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        texts = self.head(targets["inputs"], Layout(targets["real"], targets["places"]))
        return self.projection(features.mean((2, 3))), texts
