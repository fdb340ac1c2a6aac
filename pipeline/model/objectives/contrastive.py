"""Contrastive learning, as in CLIP: tell which of the batch's captions belongs to which image."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.nn.functional import all_reduce

from pipeline.config import ModelConfig
from pipeline.errors import UsageError
from pipeline.model.objectives.base import Example, Objective, Pairs, Vocabulary
from pipeline.model.packing import Layout, packed_layout
from pipeline.model.textual import TextEncoder, initialise

FIRST_SCALE, LARGEST_SCALE = 1 / 0.07, 100

_alone = ContextVar("alone", default=False)


class Contrastive(Objective):
    """Matches images and captions by the similarity of their embeddings, as CLIP does."""

    matches_captions = contrasts = True

    def __init__(self, model: ModelConfig, vocabulary: Vocabulary) -> None:
        super().__init__(model, vocabulary)
        self.projection = nn.Linear(self.backbone.pooled_channels, model.width)
        self.head = TextEncoder(
            vocabulary.size,
            vocabulary.max_tokens,
            model.width,
            model.depth,
            model.dropout,
            model.pre_norm,
        )
        self.log_scale = nn.Parameter(torch.tensor(math.log(FIRST_SCALE)))
        initialise(self.projection, model.init_std)
        initialise(self.head, model.init_std)

    def targets(self, examples: Sequence[Example], *, bucketed: bool = False) -> dict[str, Tensor]:
        """Returns the packed tokens of the captions."""
        captions = [example.tokens for example in examples]
        layout = packed_layout(
            list(map(len, captions)), self.vocabulary.max_tokens if bucketed else None
        )
        return {
            "real": layout.real,
            "places": layout.places,
            "inputs": layout.rows_of(captions, 0),
            "count": torch.tensor(float(len(examples))),
        }

    def losses(self, features: Tensor, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the contrastive loss, at the learned temperature."""
        return {"contrastive": summed_contrastive_loss(self.pairs(features, targets), targets)}

    def pairs(self, features: Tensor, targets: Mapping[str, Tensor]) -> Pairs:
        """Returns the embeddings of the images and the captions, and the learned temperature."""
        scale = self.log_scale.exp().clamp_max(LARGEST_SCALE)
        return Pairs(*self._embed(features, targets), scale)

    def match(self, features: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        """Returns the cosine similarity of each caption and its image."""
        images, texts = self._embed(features, targets)
        return F.cosine_similarity(images.float(), texts.float())

    def undecayed(self) -> set[str]:
        """Returns the names of the temperature and of the text encoder's norms and biases."""
        vectors = (name for name, weight in self.head.named_parameters() if weight.ndim == 1)
        return {"log_scale", *(f"head.{name}" for name in vectors)}

    def _embed(self, features: Tensor, targets: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Returns the images' and the captions' embeddings in the joint space."""
        texts = self.head(targets["inputs"], Layout(targets["real"], targets["places"]))
        return self.projection(self.pooled(features, targets)), texts


def global_batch_indices(slots: range, batch_size: int) -> dict[str, Tensor]:
    """Returns the tensors that let a micro-batch be compared with those of other workers."""
    return {"slots": torch.arange(slots.start, slots.stop), "all_slots": torch.arange(batch_size)}


def summed_contrastive_loss(pairs: Pairs, batch: Mapping[str, Tensor]) -> Tensor:
    """Returns the weighted sum of a micro-batch's contrastive losses.

    If the batch has `global_contrast_inputs`, the negatives are the whole global batch, and the
    micro-batches' gradients add up to that of one pass over all of it.
    """
    if "all_pairs" not in batch:
        losses = contrastive_losses(pairs.images, pairs.texts, pairs.scale, batch)
        return (losses * pairs.weights).sum()
    own = _unit_vectors(pairs.images, pairs.texts)
    losses = _cross_entropies(own, batch["all_pairs"], batch["slots"], pairs.scale)
    # Zero in value. Its gradient is the one that these pairs get as every pair's candidates.
    as_candidates = ((own - own.detach()) * batch["candidate_gradient"]).sum()
    return (losses * pairs.weights).sum() + as_candidates


def global_contrast_inputs(
    embedded: Sequence[Pairs],
    batches: Sequence[Mapping[str, Tensor]],
    sum_over_workers: Callable[[Tensor], Tensor],
) -> list[dict[str, Tensor]]:
    """Returns, for each of a worker's micro-batches, what it needs to know of the global batch.

    That is every pair's embeddings, and the gradient of the whole loss for its own embeddings as
    candidates. `embedded` comes from a pass without gradients. The similarities are computed for
    one micro-batch at a time, so their memory does not grow with the square of the batch.
    """
    units = [_unit_vectors(each.images, each.texts) for each in embedded]
    own, sizes = torch.cat(units, 1), [len(each.images) for each in embedded]
    if "slots" in batches[0]:
        slots, total = torch.cat([b["slots"] for b in batches]), len(batches[0]["all_slots"])
    else:  # the only worker
        slots, total = torch.arange(sum(sizes), device=own.device), sum(sizes)
    table = sum_over_workers(own.new_zeros(2, total, own.shape[2]).index_copy(1, slots, own))

    gradient, candidates = torch.zeros_like(table), table.detach().requires_grad_()
    for pairs, unit, right in zip(embedded, units, slots.split(sizes), strict=True):
        with torch.enable_grad():
            loss = (_cross_entropies(unit, candidates, right, pairs.scale) * pairs.weights).sum()
        gradient += torch.autograd.grad(loss, candidates)[0]
    gradient = sum_over_workers(gradient)
    return [
        {"all_pairs": table, "slots": right, "candidate_gradient": gradient.index_select(1, right)}
        for right in slots.split(sizes)
    ]


def contrastive_losses(
    images: Tensor, texts: Tensor, scale: Tensor | float, batch: Mapping[str, Tensor]
) -> Tensor:
    """Returns each pair's mean of the image-to-text and text-to-image cross-entropies.

    `images` and `texts` are (pairs, width). If the batch has `global_batch_indices`, the negatives
    include the other workers' micro-batches.
    """
    if "all_pairs" in batch:
        raise UsageError(
            "With model.global_contrast, an objective must call summed_contrastive_loss in place "
            "of contrastive_losses. Change that, or set model.global_contrast=false."
        )
    own = _unit_vectors(images, texts)
    if "slots" not in batch:
        return _cross_entropies(own, own, torch.arange(len(images), device=images.device), scale)
    # A sum of zero-filled tables, because the workers' shares may differ in size.
    table = own.new_zeros(2, len(batch["all_slots"]), own.shape[2])
    with torch.autocast(own.device.type, enabled=False):
        table = table.index_copy(1, batch["slots"], own)
    everyone = differentiable_sum(table)
    absent = ~everyone.detach().any(dim=(0, 2))
    return _cross_entropies(own, everyone, batch["slots"], scale, absent)


def _unit_vectors(images: Tensor, texts: Tensor) -> Tensor:
    """Returns the embeddings at length 1 and in fp32, as (2, pairs, width)."""
    with torch.autocast(images.device.type, enabled=False):
        return F.normalize(torch.stack([images, texts]).float(), dim=-1)


def _cross_entropies(
    own: Tensor,
    candidates: Tensor,
    right: Tensor,
    scale: Tensor | float,
    absent: Tensor | None = None,
) -> Tensor:
    """Returns each own pair's loss at finding its place, `right`, among the candidates."""
    # In bf16, similarities near one would keep two digits before they are scaled up.
    with torch.autocast(own.device.type, enabled=False):
        logits = scale * own @ candidates.flip(0).mT
        if absent is not None:
            logits = logits.masked_fill(absent, -torch.inf)
        return F.cross_entropy(
            logits.permute(1, 2, 0), right[:, None].expand(-1, 2), reduction="none"
        ).mean(1)


@torch._disable_dynamo  # `torch.compiler.disable` would import the compiler, in a driver too
def differentiable_sum(tensor: Tensor) -> Tensor:
    """Sums a tensor over the workers, and in the backward pass its gradient.

    It is a planned graph break, so compiled code and CUDA graphs hold no communication.
    """
    return tensor.clone() if _alone.get() else all_reduce(tensor)


@contextmanager
def without_other_workers() -> Iterator[None]:
    """Makes `differentiable_sum` use this worker's tensor alone, within the block."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)
