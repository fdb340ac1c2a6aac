"""SGD or AdamW inside Lookahead, with the schedule, clipping and loss scaling."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.config import OptimConfig
from pipeline.model.backbone import Backbone

SMALLEST_SCALE = 1e-3
"""So that a tensor which starts at zero can still learn under a relative learning rate."""


def lr_multiplier(step: int, steps: int, optim: OptimConfig) -> float:
    """Returns the share of the peak learning rate at a step. Steps count from 0.

    A run that continues another follows the end of one schedule over the steps of both. It warms up
    again, because its optimiser's state is new.
    """
    if earlier := optim.earlier_steps:
        warmup = max(1, round(optim.warmup * steps))
        whole = lr_multiplier(earlier + step, earlier + steps, replace(optim, earlier_steps=0))
        return whole * min(1, (step + 1) / warmup)
    warmup = round(optim.warmup * steps)
    if step < warmup:
        return optim.warmup_from + (1 - optim.warmup_from) * step / warmup
    if optim.decay == "milestones":
        return 0.1 ** sum(step >= round(milestone * steps) for milestone in optim.milestones)
    return math.cos((step - warmup) / (steps - warmup) * math.pi / 2) ** 2


class Optimizer:
    """Updates the weights: clips the gradient, steps SGD or AdamW, then applies Lookahead.

    All its state exists from the start, in `tensors`, so a resume only copies into it.
    """

    def __init__(
        self,
        model: nn.Module,
        undecayed: Collection[str],
        optim: OptimConfig,
        *,
        steps: int,
        batch_size: int,
        scale_loss: bool,
    ) -> None:
        self.optim, self.steps = optim, steps
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.weights: list[Tensor] = list(trained.values())
        device = self.weights[0].device

        linear_rule = batch_size / (optim.reference_batch or batch_size)
        backbone_lr = optim.lr if optim.backbone_lr is None else optim.backbone_lr
        self.peak_rates = {"lr": optim.lr * linear_rule, "backbone_lr": backbone_lr * linear_rule}
        groups = _parameter_groups(trained, undecayed, _layer_scales(model, optim), optim)
        self.inner = _fused_optimizer(groups, optim)
        self.scaler = torch.amp.GradScaler(device.type, enabled=scale_loss)

        self.tensors: dict[str, Tensor] = {}
        for name, weight in trained.items():
            self.inner.state[weight] = _zero_state(weight, optim)
            self.tensors |= {f"{kind}/{name}": t for kind, t in self.inner.state[weight].items()}
            if optim.lookahead_steps:
                self.tensors[f"slow/{name}"] = weight.detach().clone()
        self.slow = [tensor for name, tensor in self.tensors.items() if name.startswith("slow/")]

    def rates(self, step: int) -> dict[str, float]:
        """Returns the learning rates of the head and the backbone at a step."""
        multiplier = lr_multiplier(step, self.steps, self.optim)
        return {name: peak * multiplier for name, peak in self.peak_rates.items()}

    @torch.no_grad()
    def step(self, step: int) -> Tensor:
        """Applies one update, and returns the gradient's norm before clipping.

        If the norm is not finite, the weights stay as they are.
        """
        rates = self.rates(step)
        for group in self.inner.param_groups:
            group["lr"] = rates[group["rate"]] * group["scale"]
        self.scaler.unscale_(self.inner)
        norm = nn.utils.get_total_norm([w.grad for w in self.weights if w.grad is not None])

        # The fused kernels skip on `found_inf` and divide by `grad_scale`, all on the device.
        fused: Any = self.inner
        fused.found_inf = (~norm.isfinite()).float()
        if self.optim.clip_norm is not None:
            fused.grad_scale = ((norm + 1e-6) / self.optim.clip_norm).clamp_min(1)
        self.inner.step()
        self.inner.zero_grad()
        self.scaler.update()

        if self.slow and (step + 1) % self.optim.lookahead_steps == 0:
            gaps = torch._foreach_sub(self.weights, self.slow)
            torch._foreach_mul_(gaps, 1 - fused.found_inf)
            torch._foreach_add_(self.slow, gaps, alpha=self.optim.lookahead_alpha)
            torch._foreach_add_(self.weights, gaps, alpha=self.optim.lookahead_alpha - 1)
        return norm


def _layer_scales(model: nn.Module, optim: OptimConfig) -> dict[nn.Parameter, float]:
    """Returns each backbone weight's factor from `optim.layer_decay` and `optim.conv_lr_scale`."""
    backbone = getattr(model, "backbone", None)
    layers = backbone.layers() if isinstance(backbone, Backbone) else []
    return {
        weight: optim.layer_decay**depth * (optim.conv_lr_scale if weight.ndim == 4 else 1)
        for depth, layer in enumerate(reversed(layers))
        for weight in layer
    }


def _parameter_groups(
    trained: dict[str, nn.Parameter],
    undecayed: Collection[str],
    layer_scales: dict[nn.Parameter, float],
    optim: OptimConfig,
) -> list[dict[str, Any]]:
    """Groups the weights by learning rate and weight decay."""
    members: dict[tuple[str, float, float], list[nn.Parameter]] = {}
    for name, weight in trained.items():
        in_backbone = name.startswith("backbone.")
        scale = _weight_scale(weight) if in_backbone and optim.relative_backbone_lr else 1.0
        scale *= layer_scales.get(weight, 1.0)
        is_matrix = weight.ndim > 1 and name.endswith("weight")
        exempt = name in undecayed or (optim.decay_matrices_only and not is_matrix)
        decay = 0.0 if exempt else optim.weight_decay
        members.setdefault(("backbone_lr" if in_backbone else "lr", scale, decay), []).append(
            weight
        )
    return [
        {"params": weights, "rate": rate, "scale": scale, "weight_decay": decay}
        for (rate, scale, decay), weights in members.items()
    ]


def _weight_scale(weight: Tensor) -> float:
    """Returns a tensor's root mean square, rounded to a power of √2.

    The rounding leaves few parameter groups, each of which costs kernel launches. A resumed run
    gets the same scales, because the optimiser is built before the checkpoint is loaded.
    """
    root_mean_square = max(float(weight.detach().double().square().mean().sqrt()), SMALLEST_SCALE)
    return float(2 ** (round(2 * math.log2(root_mean_square)) / 2))


def _fused_optimizer(groups: list[dict[str, Any]], optim: OptimConfig) -> torch.optim.Optimizer:
    """Returns torch's fused SGD or AdamW for these parameter groups."""
    if optim.name == "sgd":
        return torch.optim.SGD(groups, momentum=optim.momentum, fused=True)
    return torch.optim.AdamW(groups, betas=(optim.momentum, optim.beta2), fused=True)


def _zero_state(weight: Tensor, optim: OptimConfig) -> dict[str, Tensor]:
    """Returns the initial optimiser state of one weight."""
    if optim.name == "sgd":
        return {"momentum_buffer": torch.zeros_like(weight)} if optim.momentum else {}
    moments = {kind: torch.zeros_like(weight) for kind in ("exp_avg", "exp_avg_sq")}
    return moments | {"step": torch.zeros((), device=weight.device)}
