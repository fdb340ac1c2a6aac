"""Splits any backbone after its frozen layers, so that their output is computed once and reused.

No architecture is known here. One module is the cut. To run only the layers after it, the backbone
gets one blank image, and a hook replaces the cut's output by a whole batch of stored outputs.
"""

import math
from collections import Counter
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.model.backbone import Backbone

MOST_CUTS_TRIED = 40
KEPT_SIDE = 0.75
"""Training keeps a square number of a ViT's patch tokens, with this share of the grid's side."""
SMALLEST_THINNED_SIDE = 6


class Split:
    """A backbone, with access to the output of one module. Without a cut, that is the input."""

    def __init__(self, backbone: Backbone, cut: str | None) -> None:
        self.backbone, self.cut = backbone, cut
        self._given: Tensor | None = None
        self._taken: list[Tensor] | None = None
        modules = dict(backbone.named_modules())  # by attribute, Swin's `layers` is our method
        self._hook = modules[cut].register_forward_hook(self._swap) if cut else None

    def whole(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Runs every layer. Returns the output at the cut, and the pooled features."""
        self._taken = taken = [images]
        try:
            pooled = self.backbone.pooled(images)
        finally:
            self._taken = None
        return taken[-1], pooled

    def rest(self, hidden: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """Returns the grid and the pooled features, from the cut's output for `size` px images."""
        if not self.cut:
            return self.backbone.grid_and_pooled(hidden.float())
        self._given = hidden
        try:
            return self.backbone.grid_and_pooled(hidden.new_zeros(1, 3, size, size).float())
        finally:
            self._given = None

    def remove(self) -> None:
        """Takes the hook off the backbone."""
        if self._hook:
            self._hook.remove()

    def _swap(self, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        """Records or replaces the cut's output. Copies, as later layers may change it in place."""
        if self._taken is not None:
            self._taken.append(output.clone())
        return output if self._given is None else self._given.to(output.dtype, copy=True)


def split_alike(teacher: Backbone, student: Backbone, images: Tensor) -> tuple[Split, Split]:
    """Splits both at the last module from which the student can go on with the teacher's output.

    Both are in eval mode. Each cut is tried on `images`, so one that another path bypasses, or that
    follows weights in which the two differ, is never used.
    """
    candidates = _frozen_modules(student, images)
    with torch.no_grad():
        expected = student.grid_and_pooled(images)
        for cut in candidates[::-1][:MOST_CUTS_TRIED]:
            pair = Split(teacher, cut), Split(student, cut)
            with suppress(Exception):  # a model may refuse a changed batch size in any way
                found = pair[1].rest(pair[0].whole(images)[0], images.shape[-1])
                if all(map(_agree, found, expected)):
                    return pair
            for each in pair:
                each.remove()
    return Split(teacher, None), Split(student, None)


@torch.no_grad()
def thinned_tokens(split: Split, images: Tensor) -> tuple[int, int, int] | None:
    """Returns the cut's prefix tokens, its patch tokens, and how many of those training keeps.

    Returns None unless the later layers take the patches in any order, as a plain ViT's do.
    """
    hidden, pooled = split.whole(images)
    side = split.backbone(images).shape[-1]
    if hidden.ndim != 3 or side < SMALLEST_THINNED_SIDE or hidden.shape[1] < side**2:
        return None
    prefix, kept = hidden.shape[1] - side**2, math.ceil(KEPT_SIDE * side) ** 2
    moved = torch.cat([hidden[:, :prefix], hidden[:, prefix:].roll(side + 1, 1)], 1)
    with suppress(Exception):  # as above, for a changed number of tokens
        split.rest(moved[:, : prefix + kept], images.shape[-1])
        if _agree(split.rest(moved, images.shape[-1])[1], pooled):
            return prefix, side**2, kept
    return None


def _frozen_modules(backbone: Backbone, images: Tensor) -> list[str]:
    """Returns the modules that run once and end before any trained weight is used, in order."""
    names = {module: name for name, module in backbone.named_modules() if name}
    calls: list[tuple[str, bool]] = []

    def record(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            calls.append((names[module], output.requires_grad))

    with ExitStack() as hooks, torch.enable_grad():
        for module in names:
            hooks.enter_context(module.register_forward_hook(record))
        backbone.grid_and_pooled(images)
    counts = Counter(name for name, _ in calls)
    end = next((n for n, (_, is_trained) in enumerate(calls) if is_trained), len(calls))
    return [name for name, _ in calls[:end] if counts[name] == 1]


def _agree(found: Tensor, expected: Tensor) -> bool:
    """True if two results differ by no more than rounding."""
    same_shape = found.shape == expected.shape
    return same_shape and bool((found - expected).norm() <= 1e-4 * expected.norm())
