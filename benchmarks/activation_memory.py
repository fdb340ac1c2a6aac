"""The peak memory of a `web` step, with and without a chunked loss and activation checkpointing.

    python -m benchmarks.activation_memory          # the ratios, at 128 tokens a caption
    python -m benchmarks.activation_memory --sizes  # which ViTs fit 24 GB and 80 GB

It runs the real `TrainStep` in bf16, and counts the bytes of the tensors that are alive at once.
The tensors have shapes but no data, unless `--real` is given. A GPU needs more than this count:
see `OVERHEAD`.
"""

import argparse
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipeline.config import Config
from pipeline.data.tokenizer import EOS, SOS, SPECIAL_TOKENS
from pipeline.model.objectives.base import Example, Vocabulary
from pipeline.model.objectives.bicaptioning import ForwardCaptioning
from pipeline.pretrain.task import parallel_slots
from pipeline.recipes.files import read_recipe
from pipeline.recipes.resolve import resolve
from pipeline.train.device import Precision
from pipeline.train.step import TrainStep
from pipeline.train.task import Task
from pipeline.train.world import World

GB = 2**30
TOKENS = 128
OVERHEAD = (1.15, 1.5 * GB)
"""Assumed for a GPU: a factor for fragmentation, and bytes for CUDA's context and NCCL."""
VITS = {
    "B/16": "vit_base_patch16_siglip_gap_224",
    "L/16": "vit_large_patch16_224",
    "So400m/14": "vit_so400m_patch14_siglip_gap_224",
    "H/14": "vit_huge_patch14_gap_224",
    "g/14": "vit_giant_patch14_224",
    "G/14": "vit_gigantic_patch14_224",
    "AIMv2-3B/14": "aimv2_3b_patch14_224",
    "e/14": "eva02_enormous_patch14_clip_224",
}


class PeakMemory(TorchDispatchMode):
    """Counts the most bytes that the tensors made within the block hold at one time."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self.alive = 0

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given:  # a view or an in-place result takes no new memory
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        """Counts an allocation, or with a negative size a release."""
        self.alive += size
        self.peak = max(self.peak, self.alive)


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    """Returns the storages of the tensors among nested values, by identity."""
    tensors = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor))
    return {id(storage): storage for storage in (each.untyped_storage() for each in tensors)}


@dataclass(frozen=True)
class Memory:
    """The bytes that one training step needs."""

    backbone_weights: int
    """A count, not bytes."""
    state: int
    """The weights, their gradients and AdamW's moments."""
    activations: int
    """The peak of everything else, with the weights' bf16 copies and temporary gradients."""

    @property
    def on_a_gpu(self) -> float:
        """The estimate with `OVERHEAD`."""
        return (self.state + self.activations) * OVERHEAD[0] + OVERHEAD[1]


def web_config(images: int, settings: dict[str, Any]) -> Config:
    """Returns `web` with captions of `TOKENS` tokens, for one micro-batch of so many images."""
    own = {"data.max_tokens": TOKENS, "train.batch_size": images, "train.precision": "bf16"}
    return resolve(read_recipe("web"), own | settings)


def measure(config: Config, *, real: bool = False) -> Memory:
    """Runs the forward and backward pass of one micro-batch of full-length captions."""
    images, data = config.train.batch_size, config.data
    tokens = [SOS, *[SPECIAL_TOKENS] * (data.max_tokens - 2), EOS]
    parallel = parallel_slots(config.model.parallel_share, 0, 0, range(images))
    examples = [Example(tokens, np.random.default_rng(0), parallel=each) for each in parallel]
    with torch.device("cpu" if real else "meta"):
        model = ForwardCaptioning(config.model, Vocabulary(data.vocab_size, data.max_tokens))
    model.head.loss_chunk = config.train.loss_chunk
    batch = model.targets(examples)
    with nullcontext() if real else _without_data(model):
        side = data.image_size
        batch["pixels"] = torch.zeros(images, side, side, 3, dtype=torch.uint8)
        task = Task(model, lambda *_: batch, steps=1)
        step = TrainStep(task, config.train, config.optim, World(torch.device("cpu")))
        for weight in model.parameters():  # as under DDP or accumulation, they exist throughout
            weight.grad = torch.zeros_like(weight)
        with PeakMemory() as memory:
            step.accumulate(0, [batch])
    state = sum(tensor.nbytes for tensor in (*step.tensors().values(), *model.parameters()))
    return Memory(sum(w.numel() for w in model.backbone.parameters()), state, memory.peak)


@contextmanager
def _without_data(model: torch.nn.Module) -> Iterator[None]:
    """Makes a meta model's weights, and the block's tensors, CPU tensors that hold no data."""
    with FakeTensorMode(allow_non_fake_inputs=True), patch.object(Precision, "place"):
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(torch.empty(weight.shape)))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
        yield


def print_ratios(images: int, real: bool) -> None:
    """Prints the peak activation memory with each setting, and with both."""
    unchunked: dict[str, Any] = {"train.loss_chunk": None}
    kept: dict[str, Any] = {"train.activation_checkpointing": False}
    cases = {"neither": unchunked | kept, "chunks": kept, "checkpointing": unchunked, "both": {}}
    print(f"| {images} images | Activations, GB | Ratio |\n| --- | --- | --- |")
    plain = 0
    for name, settings in cases.items():
        peak = measure(web_config(images, settings), real=real).activations
        plain = plain or peak
        print(f"| {name} | {peak / GB:.2f} | {peak / plain:.2f} |", flush=True)


def print_sizes(images: int) -> None:
    """Prints the estimated GPU memory of each ViT, with both settings."""
    print(f"| ViT, {images} images | Weights | State, GB | Activations, GB | On a GPU, GB |")
    print("| --- | --- | --- | --- | --- |")
    for name, architecture in VITS.items():
        found = measure(web_config(images, {"model.backbone": f"timm:{architecture}"}))
        sizes = " | ".join(
            f"{n / GB:.1f}" for n in (found.state, found.activations, found.on_a_gpu)
        )
        print(f"| {name} | {found.backbone_weights / 1e6:,.0f} M | {sizes} |", flush=True)


def main() -> None:
    """Prints the table that the arguments ask for."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=64, help="the micro-batch (default: 64)")
    parser.add_argument("--sizes", action="store_true", help="compare ViTs, not settings")
    parser.add_argument("--real", action="store_true", help="compute the ratios on real tensors")
    arguments = parser.parse_args()
    if arguments.sizes:
        print_sizes(arguments.images)
    else:
        print_ratios(arguments.images, arguments.real)


if __name__ == "__main__":
    main()
