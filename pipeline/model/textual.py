"""The textual head: embedding, Transformer decoder and tied output layer, on packed tokens."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipeline.config import ModelConfig
from pipeline.model.packing import IGNORED, Layout

HEAD_WIDTH = 64
_LOW_32_BITS = 2**32 - 1
_ODD_MULTIPLIER = 0x45D9F3B
"""Small enough that its product with 32 bits fits an int64."""


class Embedding(nn.Module):
    """Embeds tokens: word plus position, then LayerNorm and dropout."""

    def __init__(self, vocab_size: int, max_tokens: int, width: int, dropout: float) -> None:
        super().__init__()
        self.words = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(max_tokens, width)
        self.norm = nn.LayerNorm(width, eps=1e-8)
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Returns one vector per token."""
        return self.dropout(self.norm(self.words(tokens) + self.positions(positions)))


class DecoderLayer(nn.Module):
    """A Transformer layer: self-attention, attention to the image, feed-forward."""

    def __init__(
        self,
        width: int,
        dropout: float,
        causal: bool,
        sees_grid: bool = True,
        pre_norm: bool = False,
    ) -> None:
        super().__init__()
        self.causal, self.pre_norm = causal, pre_norm
        self._checkpoints = False
        self.self_qkv = nn.Linear(width, 3 * width)
        self.self_out = nn.Linear(width, width)
        self.self_norm = nn.LayerNorm(width)
        if sees_grid:
            self.grid_query = nn.Linear(width, width)
            self.grid_key_value = nn.Linear(width, 2 * width)
            self.grid_out = nn.Linear(width, width)
            self.grid_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 4 * width)
        self.contract = nn.Linear(4 * width, width)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, rows: Tensor, layout: Layout, grid: Tensor | None) -> Tensor:
        """Transforms token rows (rows, width), given the image grid (captions, cells, width)."""
        if self._checkpoints and torch.is_grad_enabled():
            return checkpoint(self._transform, rows, layout, grid, use_reentrant=False)
        return self._transform(rows, layout, grid)

    def checkpoint_activations(self) -> None:
        """Makes the backward pass recompute this layer's activations, which are then not kept."""
        self._checkpoints = True

    def residual(self, rows: Tensor, norm: nn.Module, branch: Callable[[Tensor], Tensor]) -> Tensor:
        """Adds a branch to the rows. Pre-norm normalises its input, and post-norm the sum."""
        if self.pre_norm:
            return rows + self.dropout(branch(norm(rows)))
        return norm(rows + self.dropout(branch(rows)))

    def feed_forward(self, rows: Tensor) -> Tensor:
        """Returns the feed-forward branch's output."""
        return self.contract(self.dropout(F.gelu(self.expand(rows))))

    def _transform(self, rows: Tensor, layout: Layout, grid: Tensor | None) -> Tensor:
        """Applies the layer's branches in turn."""
        rows = self.residual(rows, self.self_norm, lambda x: self._attend_to_caption(x, layout))
        if grid is not None:
            rows = self.residual(
                rows, self.grid_norm, lambda x: self._attend_to_grid(x, layout, grid)
            )
        return self.residual(rows, self.feed_forward_norm, self.feed_forward)

    def _attend_to_caption(self, rows: Tensor, layout: Layout) -> Tensor:
        """Returns the self-attention branch's output."""
        # Padding follows the real tokens, so the causal mask hides it as well.
        visible = None if self.causal else layout.real[:, None, None]
        if layout.parallel is not None:
            length = layout.real.shape[1]
            earlier = layout.real.new_ones(length, length).tril()
            visible = earlier | layout.parallel[:, None, None, None]
        query, key, value = layout.pad(self.self_qkv(rows)).chunk(3, dim=-1)
        attended = self._attend(query, key, value, visible, causal=visible is None)
        return self.self_out(layout.pack(attended))

    def _attend_to_grid(self, rows: Tensor, layout: Layout, grid: Tensor) -> Tensor:
        """Returns the output of the branch that attends to the image."""
        key, value = self.grid_key_value(grid).chunk(2, dim=-1)
        query = layout.pad(self.grid_query(rows))
        return self.grid_out(layout.pack(self._attend(query, key, value)))

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        visible: Tensor | None = None,
        *,
        causal: bool = False,
    ) -> Tensor:
        """Applies multi-head attention. `visible` masks the keys."""
        query, key, value = (
            x.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for x in (query, key, value)
        )
        dropout = self.dropout.p if self.training else 0.0
        heads = F.scaled_dot_product_attention(
            query, key, value, visible, dropout_p=dropout, is_causal=causal
        )
        return heads.transpose(1, 2).flatten(2)


class Decoder(nn.Module):
    """A stack of decoder layers. Pre-norm layers are followed by a final norm."""

    def __init__(
        self, width: int, depth: int, dropout: float, causal: bool, pre_norm: bool = False
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            DecoderLayer(width, dropout, causal, pre_norm=pre_norm) for _ in range(depth)
        )
        self.final_norm = nn.LayerNorm(width) if pre_norm else nn.Identity()

    def forward(self, rows: Tensor, layout: Layout, grid: Tensor) -> Tensor:
        """Runs the token rows through every layer."""
        for layer in self.layers:
            rows = layer(rows, layout, grid)
        return self.final_norm(rows)


class TextEncoder(nn.Module):
    """Encodes a whole caption, without its image, into one vector."""

    def __init__(
        self,
        vocab_size: int,
        max_tokens: int,
        width: int,
        depth: int,
        dropout: float,
        pre_norm: bool = False,
    ) -> None:
        super().__init__()
        self.embedding = Embedding(vocab_size, max_tokens, width, dropout)
        self.layers = nn.ModuleList(
            DecoderLayer(width, dropout, causal=False, sees_grid=False, pre_norm=pre_norm)
            for _ in range(depth)
        )
        self.final_norm = nn.LayerNorm(width) if pre_norm else nn.Identity()
        self.projection = nn.Linear(width, width)

    def forward(self, tokens: Tensor, layout: Layout) -> Tensor:  # (captions, width)
        """Returns each caption's projected mean token vector."""
        rows = self.embedding(tokens, layout.positions)
        for layer in self.layers:
            rows = layer(rows, layout, None)
        return self.projection(layout.sum(self.final_norm(rows)) / layout.real.sum(1, keepdim=True))


def initialise(head: nn.Module, std: float) -> None:
    """Draws a head's weights from a normal distribution, and zeroes its biases."""
    for module in head.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=std)
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.bias)


class TextualHead(nn.Module):
    """Decoders that share the visual projection, the embedding and the output layer."""

    loss_chunk: int | None = None
    """The most tokens whose logits `cross_entropy` holds at once. None is all."""

    def __init__(
        self,
        decoders: tuple[str, ...],
        *,
        causal: bool,
        channels: int,
        vocab_size: int,
        max_tokens: int,
        width: int,
        depth: int,
        dropout: float,
        init_std: float = ModelConfig.init_std,
        pre_norm: bool = False,
    ) -> None:
        super().__init__()
        self.projection = nn.Linear(channels, width)
        self.embedding = Embedding(vocab_size, max_tokens, width, dropout)
        self.decoders = nn.ModuleDict(
            {name: Decoder(width, depth, dropout, causal, pre_norm) for name in decoders}
        )
        self.output_bias = nn.Parameter(torch.zeros(vocab_size))
        initialise(self, init_std)
        first, *others = self.decoders.values()
        for decoder in others:
            decoder.load_state_dict(first.state_dict())

    def project(self, features: Tensor) -> Tensor:
        """Projects image features (batch, channels, height, width) to (batch, cells, width)."""
        return self.projection(features.flatten(2).transpose(1, 2))

    def decode(self, decoder: str, tokens: Tensor, layout: Layout, grid: Tensor) -> Tensor:
        """Runs the named decoder on packed tokens, and returns one vector per token."""
        return self.decoders[decoder](self.embedding(tokens, layout.positions), layout, grid)

    def logits(self, rows: Tensor) -> Tensor:
        """Returns the vocabulary logits of token vectors. The weights are the embedding's."""
        return F.linear(rows, self.embedding.words.weight, self.output_bias)

    def cross_entropy(self, rows: Tensor, expected: Tensor, reduction: str = "none") -> Tensor:
        """Returns each token vector's cross-entropy, or with `reduction="sum"` their sum.

        With `loss_chunk`, the backward pass recomputes each chunk's logits, so none are kept.
        """
        weight, bias = self.embedding.words.weight, self.output_bias
        if not self.loss_chunk:
            return _cross_entropy(rows, expected, weight, bias, reduction)
        # Autocast caches no views, so the chunks' gradients add up in fp32 and not in its copy.
        shared = weight.view_as(weight), bias.view_as(bias)
        chunks = zip(rows.split(self.loss_chunk), expected.split(self.loss_chunk), strict=True)
        losses = torch.cat(
            [
                checkpoint(
                    _cross_entropy, *chunk, *shared, use_reentrant=False, preserve_rng_state=False
                )
                for chunk in chunks
            ]
        )
        return losses.sum() if reduction == "sum" else losses

    def undecayed(self) -> set[str]:
        """Returns the names of the norms and biases of the embedding and the decoder layers."""
        return {
            name
            for name, weight in self.named_parameters()
            if weight.ndim == 1 and name.startswith(("embedding.", "decoders."))
        }


def _cross_entropy(
    rows: Tensor, expected: Tensor, weight: Tensor, bias: Tensor, reduction: str = "none"
) -> Tensor:
    """Applies the output layer to token vectors, and returns their cross-entropy."""
    # Autocast on CUDA would take the log-softmax in the logits' half precision.
    logits = F.linear(rows, weight, bias).float()
    return F.cross_entropy(logits, expected, ignore_index=IGNORED, reduction=reduction)


def random_cells(features: Tensor, share: float, seeds: Tensor) -> Tensor:
    """Returns a share of each image's cells, and at least one, as OpenVision 2 does.

    (batch, channels, rows, columns) -> (batch, channels, kept, 1). An image's choice depends only
    on its seed, and so not on the workers or the micro-batches.
    """
    cells = features.flatten(2).transpose(1, 2)  # (batch, cells, channels)
    numbers = torch.arange(cells.shape[1], device=cells.device)
    ranks = _scramble(_scramble(seeds)[:, None] ^ _scramble(numbers))
    kept = ranks.topk(max(1, round(share * len(numbers)))).indices
    return cells.gather(1, kept[..., None].expand(-1, -1, cells.shape[2])).mT[..., None]


def _scramble(numbers: Tensor) -> Tensor:
    """Hashes 32-bit integers one to one. torch has no generator with a seed for each row."""
    for _ in range(2):
        numbers = ((numbers >> 16) ^ numbers) * _ODD_MULTIPLIER & _LOW_32_BITS
    return (numbers >> 16) ^ numbers
