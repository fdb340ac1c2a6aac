"""Convolutions as one matrix product, for the small grids of a backbone's last stages on a CPU.

There oneDNN spends most of its time rearranging the weights: see docs/performance.md.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.model.backbone import Backbone

MOST_CELLS = 16


class SmallGridConv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        (height, width), stride, kernel = input.shape[2:], self.stride[0], self.kernel_size[0]
        down, across = -(-height // stride), -(-width // stride)
        if down * across > MOST_CELLS:
            return super().forward(input)
        cells = input.permute(0, 2, 3, 1).flatten(1, 2)  # (batch, cells, channels)
        if kernel > 1 or stride > 1:
            cells = F.pad(cells, (0, 0, 1, 0)).index_select(1, _taps(height, width, kernel, stride))
        weight = self.weight.permute(0, 2, 3, 1).flatten(1)  # a view, in channels-last
        return F.linear(cells.reshape(len(input), down, across, -1), weight).permute(0, 3, 1, 2)


def multiply_on_small_grids(model: nn.Module) -> None:
    """The weights and their names stay as they are."""
    for backbone in (module for module in model.modules() if isinstance(module, Backbone)):
        for module in backbone.modules():
            if type(module) is nn.Conv2d and module.groups == 1:
                module.__class__ = SmallGridConv


@functools.cache
def _taps(height: int, width: int, kernel: int, stride: int) -> Tensor:
    """The input cell under each tap of each output cell, counted from 1. The padding is 0."""
    cells = F.pad(torch.arange(1, height * width + 1).view(height, width), [kernel // 2] * 4)
    return cells.unfold(0, kernel, stride).unfold(1, kernel, stride).flatten()
