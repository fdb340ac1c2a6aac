"""The forward decoder one token at a time, with cached keys and values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.model.textual import HEAD_WIDTH, DecoderLayer, TextualHead


class CachedDecoding:
    """Computes what `TextualHead.decode` does in eval mode, but only for the newest token."""

    grid_weights: Tensor
    """(images, beams, cells): the last layer's latest attention, averaged over heads."""

    def __init__(self, head: TextualHead, grid: Tensor) -> None:
        """grid: (images, cells, width), from `TextualHead.project`."""
        self.head = head
        layers = head.decoders["forwards"].modules()
        self.layers = [_Cached(each, grid) for each in layers if isinstance(each, DecoderLayer)]

    def next_log_probs(self, prefixes: Tensor) -> Tensor:
        newest = prefixes[..., -1]
        rows = self.head.embedding(newest, torch.full_like(newest, prefixes.shape[2] - 1))
        for layer in self.layers:
            rows, weights = layer.step(rows)
        self.grid_weights = weights.float().mean(1)
        return self.head.logits(rows).float().log_softmax(-1)

    def keep(self, images: Tensor, parents: Tensor) -> None:
        for layer in self.layers:
            layer.keep(images, parents)


class _Cached:
    def __init__(self, layer: DecoderLayer, grid: Tensor) -> None:
        self.layer = layer
        # One copy an image, which all its beams read: (images, heads, cells, HEAD_WIDTH).
        self.grid = [_heads(x).contiguous() for x in layer.grid_key_value(grid).chunk(2, dim=-1)]
        # Keys, then values: (images, beams, 2 * heads, length, HEAD_WIDTH).
        self.past: Tensor | None = None

    def step(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """rows: (images, beams, width). Also returns the weights (images, heads, beams, cells)."""
        layer, heads = self.layer, rows.shape[2] // HEAD_WIDTH
        projected = layer.self_qkv(rows).unflatten(-1, (-1, 1, HEAD_WIDTH))
        query, newest = projected.split([heads, 2 * heads], dim=2)
        self.past = newest if self.past is None else torch.cat([self.past, newest], dim=3)
        key, value = self.past.flatten(0, 1).chunk(2, dim=1)
        attended = F.scaled_dot_product_attention(query.flatten(0, 1), key, value)
        rows = layer.self_norm(rows + layer.self_out(attended.reshape(rows.shape)))

        key, value = self.grid
        weights = (_heads(layer.grid_query(rows)) @ key.mT / HEAD_WIDTH**0.5).softmax(-1)
        attended = (weights @ value).transpose(1, 2).flatten(2)
        rows = layer.grid_norm(rows + layer.grid_out(attended))

        hidden = F.gelu(layer.expand(rows))
        return layer.feed_forward_norm(rows + layer.contract(hidden)), weights

    def keep(self, images: Tensor, parents: Tensor) -> None:
        assert self.past is not None
        if len(images) < len(self.past):
            self.grid = [x[images] for x in self.grid]
        rows = images[:, None] * self.past.shape[1] + parents
        self.past = self.past.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _heads(x: Tensor) -> Tensor:  # (images, n, width) -> (images, heads, n, HEAD_WIDTH)
    return x.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
