"""Cached against uncached beam search for the paper's model, in whole images per second.

    OMP_NUM_THREADS=1 python -m benchmarks.decoding

The weights are random, so no caption would end by itself. Each is made to end at a set length.
All sides run the same backbone and the same search, and take turns within each round.
"""

import argparse
import copy
import math
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.speed.timing import spread
from pipeline.config import CaptionConfig, DataConfig, ModelConfig
from pipeline.data.images.augment import network_input
from pipeline.data.tokenizer import EOS
from pipeline.inference.beam_search import CachedDecoding, Decoding, Hypothesis, beam_search
from pipeline.model.objectives.base import Vocabulary
from pipeline.model.objectives.bicaptioning import Bicaptioning
from pipeline.model.packing import packed_layout
from pipeline.model.textual import DecoderLayer, TextualHead

TARGET = 3.0
CACHED, UNCACHED, GRID_KEPT = "cached", "uncached", "uncached, grid keys kept"

Side = Callable[[Tensor], Decoding]
"""Starts a decoding from the projected grids."""


class UncachedDecoding:
    """The decoder as training calls it, on every whole prefix at every step.

    The backbone and the projection still run once an image, and the vocabulary layer on the
    newest token only.
    """

    def __init__(self, head: TextualHead, grid: Tensor) -> None:
        self.head, self.grid = head, grid

    def next_log_probs(self, prefixes: Tensor) -> Tensor:
        images, beams, length = prefixes.shape
        layout, grid = (
            packed_layout([length] * (images * beams)),
            self.grid.repeat_interleave(beams, 0),
        )
        rows = self.head.decode("forwards", prefixes.flatten(), layout, grid)
        return self.head.logits(rows.unflatten(0, prefixes.shape)[:, :, -1]).log_softmax(-1)

    def keep(self, images: Tensor, parents: Tensor) -> None:
        self.grid = self.grid[images]


def with_grid_keys_kept(head: TextualHead) -> Side:
    """Half of the cache: prefixes are recomputed, the grid's keys and values are not."""
    head = copy.deepcopy(head)
    (layer,) = (m for m in head.decoders["forwards"].modules() if isinstance(m, DecoderLayer))
    key_value = layer.grid_key_value
    layer.add_module("grid_key_value", nn.Identity())
    return lambda grid: UncachedDecoding(head, key_value(grid))


def paper_model(longest: int) -> Bicaptioning:
    model = Bicaptioning(ModelConfig(), Vocabulary(DataConfig.vocab_size, longest + 1))
    model.head.output_bias[EOS] = -100  # so it is written only where the search forces it
    return model.eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def caption(model: Bicaptioning, side: Side, pixels: Tensor, tokens: int) -> list[Hypothesis]:
    grid = model.head.project(model.backbone(network_input({"pixels": pixels})))
    return beam_search(
        side(grid), len(grid), grid.device, beam=CaptionConfig.beam, max_tokens=tokens + 1
    )


def measure(
    model: Bicaptioning, sides: Mapping[str, Side], pixels: Tensor, tokens: int, rounds: int
) -> dict[str, list[float]]:
    """Each side's images per second in each round. Exits if their captions differ."""
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(rounds):
        found = {}
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            start = time.process_time()
            found[name] = caption(model, sides[name], pixels, tokens)
            rates[name].append(len(pixels) / (time.process_time() - start))
        for name in sides:
            for ours, theirs in zip(found[CACHED], found[name], strict=True):
                assert len(ours.tokens) + 1 == tokens
                close = math.isclose(ours.log_prob, theirs.log_prob, abs_tol=1e-3)
                if ours.tokens != theirs.tokens or not close:
                    sys.exit(f"The searches differ.\n{CACHED}: {ours}\n{name}: {theirs}")
    return rates


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description="Cached against uncached beam search.")
    parser.add_argument("--tokens", type=int, nargs="+", default=[12, 30], help="with the end")
    parser.add_argument("--images", type=int, default=8, help="in a batch")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    if min(args.tokens) < 2 or args.images < 1 or args.rounds < 1:
        parser.error("Use at least 2 tokens, 1 image and 1 round.")

    torch.set_num_threads(1)  # the clock is the process's CPU time
    torch.manual_seed(0)
    model, size = paper_model(max(args.tokens)), DataConfig.image_size
    pixels = torch.randint(256, (args.images, size, size, 3), dtype=torch.uint8)
    sides: dict[str, Side] = {
        CACHED: partial(CachedDecoding, model.head),
        UNCACHED: partial(UncachedDecoding, model.head),
        GRID_KEPT: with_grid_keys_kept(model.head),
    }
    caption(model, sides[CACHED], pixels, 2)  # the first call picks the convolutions' kernels
    start = time.process_time()
    model.backbone(network_input({"pixels": pixels}))
    backbone = args.images / (time.process_time() - start)

    print(f"Beam {CaptionConfig.beam}, batches of {args.images}, fp32, one CPU thread.")
    print(f"Median (lowest–highest) of {args.rounds} rounds. Target: {TARGET:g}× {UNCACHED}.")
    print(f"The backbone alone: {backbone:.2f} images/s")
    for tokens in args.tokens:
        rates = measure(model, sides, pixels, tokens, args.rounds)
        print(f"\n{f'{tokens} tokens':26}{'images/s':21}cached is faster by")
        for name, own in rates.items():
            ratios = [ours / theirs for ours, theirs in zip(rates[CACHED], own, strict=True)]
            print(f"{name:25}{spread(own):21}{'' if name == CACHED else spread(ratios)}".rstrip())
    print("\nAll sides gave the same tokens, and log-probabilities within 0.001.")


if __name__ == "__main__":
    main()
