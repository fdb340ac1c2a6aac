"""The base classes of the pretraining objectives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from types import GenericAlias
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config import ModelConfig
from pipeline.errors import UsageError, did_you_mean
from pipeline.model.backbone import Backbone
from pipeline.model.backbone_settings import build_backbone, declared_spec
from pipeline.model.textual import TextualHead, random_cells


@dataclass(frozen=True)
class Example:
    """One training image's caption, categories and random generator, as the loader sees them."""

    tokens: list[int]
    """One caption, with its boundary tokens."""
    random: np.random.Generator
    """Seeded by the sample and the epoch."""
    categories: Sequence[int] = ()
    parallel: bool = False
    """True if the caption is to be predicted from mask tokens alone: see `model.parallel_share`."""


@dataclass(frozen=True)
class Pairs:
    """What a contrastive loss compares: the embeddings of a micro-batch's images and captions."""

    images: Tensor  # (pairs, width)
    texts: Tensor  # (pairs, width)
    scale: Tensor | float
    """Multiplies the cosine similarities."""
    weights: Tensor | float = 1.0
    """Each pair's weight in the summed loss."""


@dataclass(frozen=True)
class Vocabulary:
    """The sizes that a head is built for: tokens, caption length and object categories."""

    size: int
    max_tokens: int
    categories: int = 0


Encode = Callable[[Mapping[str, Tensor]], tuple[Tensor, Tensor, dict[str, Tensor]]]
"""Maps a training batch to its grids, its pooled features, and the means of losses on those."""


class Objective(nn.Module, ABC):
    """A backbone and a head, with the losses that train them."""

    needs_categories = False
    """True if it needs object categories. Images without any are then left out."""
    contrasts = False
    """True if its loss compares a micro-batch's images and captions over all workers."""
    matches_captions = False
    """True if it defines `match`. Validation then reports `val_retrieval`."""
    Options: ClassVar[type | None] = None
    """A dataclass of its own settings. `model.options` is checked against it."""

    def __init__(self, model: ModelConfig, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.backbone = build_backbone(declared_spec(model), model.zero_init_residual)
        self.backbone.freeze(model.freeze, model.freeze_batch_norm)
        self._encode: Encode | None = None
        self.vocabulary = vocabulary
        self.options = self.parse_options(model.options)

    @classmethod
    def parse_options(cls, given: Mapping[str, Any]) -> Any:
        """Returns `model.options` as an instance of `Options`, or as a dict if there is none."""
        if cls.Options is None:
            return dict(given)
        from pydantic import ConfigDict, TypeAdapter, ValidationError

        known = [each.name for each in fields(cls.Options)]
        for name in (name for name in given if name not in known):
            raise UsageError(
                f'Unknown key "model.options.{name}".{did_you_mean(name, known)} The options of '
                f"{cls.__name__} are {', '.join(known)}."
            )
        # Inside a tuple, because pydantic takes no config for a bare dataclass.
        rules = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        in_tuple: Any = GenericAlias(tuple, cls.Options)
        try:
            return TypeAdapter(in_tuple, config=rules).validate_python((given,))[0]
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, ("model.options", *problem["loc"][1:])))
            raise UsageError(f"{key} does not suit {cls.__name__}: {problem['msg']}.") from error

    @abstractmethod
    def targets(self, examples: Sequence[Example], *, bucketed: bool = False) -> dict[str, Tensor]:
        """Returns the tensors that `losses` needs for these examples. Runs in the loader.

        The result's `count` is how many targets each loss sums over. `bucketed` asks for one of a
        few fixed shapes, for `torch.compile`.
        """

    @abstractmethod
    def losses(self, features: Tensor, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the named losses, as sums over the batch. features: (batch, channels, h, w)."""

    def match(self, features: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        """Returns how well each caption fits its image, as (batch,). Higher is better."""
        raise NotImplementedError

    def pairs(self, features: Tensor, targets: Mapping[str, Tensor]) -> Pairs:
        """Returns what its contrastive loss compares. `model.global_contrast` needs this.

        If it uses dropout, `losses` must call it before anything else that does.
        """
        raise NotImplementedError

    def embed_pairs(self, batch: Mapping[str, Tensor]) -> Pairs:
        """Returns the `pairs` of a batch of images and their targets, without any loss."""
        features, pooled, _ = self._run_backbone(batch)
        return self.pairs(features, {**batch, "pooled": pooled})

    def undecayed(self) -> set[str]:
        """Returns the names of the parameters without weight decay."""
        return set()

    def pooled(self, features: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        """Returns the backbone's pooled features, such as a ViT's class token, within `losses`."""
        return targets["pooled"] if "pooled" in targets else features.mean((2, 3))

    def encode_with(self, encode: Encode) -> None:
        """Replaces the backbone's pass in training.

        What `encode` holds is no submodule, so it stays out of checkpoints and of the optimiser.
        """
        self._encode = encode

    def distill_from(self, teacher: Backbone, weight: float) -> None:
        """Adds a loss that keeps the pooled features near a frozen teacher's."""

        def encode(batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
            images = self.backbone.normalise(batch)
            features, pooled = self.backbone.grid_and_pooled(images)
            similarity = F.cosine_similarity(pooled.float(), teacher.pooled(images).float())
            return features, pooled, {"distill": weight * (1 - similarity).mean()}

        teacher.requires_grad_(False).eval()
        self.encode_with(encode)

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the losses of a batch of images and their targets."""
        features, pooled, means = self._run_backbone(batch)
        sums = {name: mean * batch["count"] for name, mean in means.items()}
        if torch.compiler.is_compiling():  # so that a new caption shape recompiles the head alone
            torch._dynamo.graph_break()
        return self.losses(features, {**batch, "pooled": pooled}) | sums

    def _run_backbone(
        self, batch: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Returns what an `Encode` does."""
        if self._encode:
            return self._encode(batch)
        return *self.backbone.grid_and_pooled(self.backbone.normalise(batch)), {}


class TextualObjective(Objective):
    """An objective whose head is one or more Transformer decoders."""

    directions: tuple[str, ...]
    """The names of its decoders."""
    causal = True

    def __init__(self, model: ModelConfig, vocabulary: Vocabulary) -> None:
        super().__init__(model, vocabulary)
        self.head = TextualHead(
            self.directions,
            causal=self.causal,
            channels=self.backbone.channels,
            vocab_size=vocabulary.size,
            max_tokens=vocabulary.max_tokens,
            width=model.width,
            depth=model.depth,
            dropout=model.dropout,
            init_std=model.init_std,
            pre_norm=model.pre_norm,
        )
        self.drop_visual_tokens = model.drop_visual_tokens

    def grid_seeds(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        """Returns the targets that `visible_grid` needs to drop tokens: a seed per image."""
        if not self.drop_visual_tokens:
            return {}
        return {"grid_seeds": torch.tensor([int(each.random.integers(2**31)) for each in examples])}

    def visible_grid(self, features: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        """Returns the projected visual tokens that the decoders see, as (batch, cells, width).

        Training drops `model.drop_visual_tokens` of them. Evaluation keeps all.
        """
        if self.drop_visual_tokens and self.training:
            features = random_cells(features, 1 - self.drop_visual_tokens, targets["grid_seeds"])
        return self.head.project(features)

    def undecayed(self) -> set[str]:
        """Returns the names of the head's norms and biases, which get no weight decay."""
        return {f"head.{name}" for name in self.head.undecayed()}
