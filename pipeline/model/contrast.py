"""The contrastive loss: each image must find its caption, and each caption its image."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.nn.functional import all_reduce


def seating(slots: range, batch_size: int) -> dict[str, Tensor]:
    """What a batch needs so that the other workers' pairs join its own."""
    return {"slots": torch.arange(slots.start, slots.stop), "all_slots": torch.arange(batch_size)}


def contrastive_losses(
    images: Tensor, texts: Tensor, scale: Tensor | float, batch: Mapping[str, Tensor]
) -> Tensor:
    """(pairs, width) twice -> (pairs,), the mean of both cross-entropies.

    With a `seating`, the wrong answers include the pairs that the other workers hold in this pass.
    """
    # In bf16, similarities near one would keep two digits before they are scaled up.
    with torch.autocast(images.device.type, enabled=False):
        own = F.normalize(torch.stack([images, texts]).float(), dim=-1)  # (2, pairs, width)
        everyone, right, absent = own, torch.arange(len(images), device=images.device), None
        if "slots" in batch:
            # A sum of zero-filled tables, because the workers' shares may differ in size.
            right, table = batch["slots"], own.new_zeros(2, len(batch["all_slots"]), own.shape[2])
            everyone = all_reduce(table.index_copy(1, right, own))
            absent = ~everyone.detach().any(dim=(0, 2))
        logits = scale * own @ everyone.flip(0).mT
        if absent is not None:
            logits = logits.masked_fill(absent, -torch.inf)
        return F.cross_entropy(
            logits.permute(1, 2, 0), right[:, None].expand(-1, 2), reduction="none"
        ).mean(1)
