"""Taking back what a skipped step did to BatchNorm, without asking the device whether it was."""

import torch
from torch import Tensor, nn

_KINDS = (("running_mean", "running_var"), ("num_batches_tracked",))


class BatchNormStatistics:
    """Hundreds of small buffers pass through two flat ones, so a step adds only a few launches."""

    def __init__(self, model: nn.Module) -> None:
        groups = (
            [buffer for name, buffer in model.named_buffers() if name.endswith(kind)]
            for kind in _KINDS
        )
        self._groups = [(group, _Flat(group), _Flat(group)) for group in groups if group]

    def remember(self) -> None:
        for buffers, before, _ in self._groups:
            torch._foreach_copy_(before.views, buffers)

    def restore_if(self, skipped: Tensor) -> None:
        for buffers, before, after in self._groups:
            torch._foreach_copy_(after.views, buffers)
            torch.where(skipped, before.whole, after.whole, out=after.whole)
            torch._foreach_copy_(buffers, after.views)


class _Flat:
    def __init__(self, buffers: list[Tensor]) -> None:
        self.whole = torch.cat([buffer.flatten() for buffer in buffers])
        pieces = self.whole.split([buffer.numel() for buffer in buffers])
        self.views = [piece.view_as(buffer) for piece, buffer in zip(pieces, buffers, strict=True)]
