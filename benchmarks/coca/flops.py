"""The FLOPs of each side's forward and backward pass, counted on tensors without data.

The contrastive loss is left out on both sides. At these batch sizes it is under 0.1%.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import timm
import torch

from benchmarks.coca.sides import MAX_TOKENS, VIT, Coca, Size, Web
from benchmarks.speed.costs import flops_of
from pipeline.model.objectives import objective_class
from pipeline.model.objectives.base import Example, TextualObjective, Vocabulary
from pipeline.pretrain.task import parallel_slots
from pipeline.recipes.files import read_recipe
from pipeline.recipes.resolve import resolve
from pipeline.train.loader import to_device

META = torch.device("meta")


def gflop_per_image(side: Web | Coca, size: Size, lengths: Sequence[int]) -> float:
    """Counts a micro-batch whose captions have these numbers of tokens."""
    flops = _web(side, size, lengths) if isinstance(side, Web) else _coca(side, size, lengths)
    return flops / len(lengths) / 1e9


def vit_gflop_per_image(size: Size, pixels: int) -> float:
    """Counts the ViT alone, which both sides have."""
    with META:
        vit = timm.create_model(VIT, **size.vit_arguments(pixels))  # type: ignore[arg-type]
        image = torch.empty(1, 3, pixels, pixels)
    return flops_of(lambda: vit(image).sum().backward()) / 1e9


def _web(side: Web, size: Size, lengths: Sequence[int]) -> int:
    """Returns the FLOPs of our model."""
    config = resolve(read_recipe("web"), side.settings(size, Path()))
    with META:
        model = objective_class(config.model.objective)(
            config.model, Vocabulary(size.vocabulary, MAX_TOKENS)
        )
    assert isinstance(model, TextualObjective)
    model.contrasts = False
    model.head.loss_chunk = config.train.loss_chunk
    parallel = parallel_slots(config.model.parallel_share, 0, 0, range(len(lengths)))
    examples = [
        Example([5] * length, np.random.default_rng(0), (), is_parallel)
        for length, is_parallel in zip(lengths, parallel, strict=True)
    ]
    pixels = torch.empty(len(lengths), side.pixels, side.pixels, 3, dtype=torch.uint8)
    batch = to_device({"pixels": pixels, **model.targets(examples)}, META)
    return flops_of(lambda: torch.stack(list(model(batch).values())).sum().backward())


def _coca(side: Coca, size: Size, lengths: Sequence[int]) -> int:
    """Returns the FLOPs of open_clip's model."""
    import open_clip

    config = side.model_config(size, Path())
    del config["custom_text"]
    with META:
        model = open_clip.CoCa(**config)
        images = torch.empty(len(lengths), 3, side.pixels, side.pixels)
        text = torch.ones(len(lengths), max(lengths) if side.trimmed else MAX_TOKENS).long()
    return flops_of(
        lambda: torch.stack([each.sum() for each in model(images, text).values()]).sum().backward()
    )
