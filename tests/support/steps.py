"""One real training step on eight random images, cut into micro-batches in any way."""

import numpy as np
import torch

from pipeline.config import OptimConfig, TrainConfig
from pipeline.data.order import micro_batches
from pipeline.model.objectives import OBJECTIVES
from pipeline.model.objectives.base import Example, Vocabulary
from pipeline.model.objectives.contrastive import global_batch_indices
from pipeline.pretrain.task import global_contrast, parallel_slots
from pipeline.train.step import TrainStep
from pipeline.train.task import Task
from pipeline.train.world import World

CAPTIONS = [
    [1, *range(4 + n, 4 + n + words), 2] for n, words in enumerate([1, 9, 2, 7, 3, 1, 8, 4])
]
VIT = {
    "backbone": "timm:vit_base_patch16_siglip_gap_224",
    "backbone_args": {"depth": 2, "embed_dim": 32, "num_heads": 2, "img_size": 32, "patch_size": 8},
    "width": 64,
}
VIT_WITH_DROP_PATH = VIT | {"backbone_args": VIT["backbone_args"] | {"drop_path_rate": 0.5}}


class Stepping:
    def __init__(self, config, device_batch, world=None, images=8, precision="fp32", **settings):
        world = world or World.single_process()
        torch.manual_seed(0)
        self.model = OBJECTIVES[config.objective](config, Vocabulary(30, 12))
        self.model.head.loss_chunk = settings.get("loss_chunk")
        pixels = torch.randint(256, (images, 32, 32, 3), dtype=torch.uint8)

        def batch(step, slots):
            parallel = parallel_slots(config.parallel_share, 0, step, slots)
            examples = [
                Example(CAPTIONS[n], np.random.default_rng(n), parallel=is_parallel)
                for n, is_parallel in zip(slots, parallel, strict=True)
            ]
            targets = self.model.targets(examples, bucketed=settings.get("compile", False))
            shared = global_batch_indices(slots, images) if world.size > 1 else {}
            return {"pixels": pixels[slots.start : slots.stop]} | targets | shared

        first_pass = global_contrast(self.model, world) if config.global_contrast else None
        task = Task(self.model, batch, 10, first_pass=first_pass)
        train = TrainConfig(batch_size=images, precision=precision, **settings)
        self.stepper = TrainStep(task, train, OptimConfig(warmup=0), world)
        passes = micro_batches(images, device_batch, world.size, world.rank)
        self.batches = [batch(0, slots) for slots in passes]

    def run(self):
        """Returns this rank's losses, and the gradient without fp16's scale."""
        losses = self.stepper.accumulate(0, self.batches)
        scale = self.stepper.optimizer.scaler.get_scale()
        return {name: float(loss) for name, loss in losses.items()}, self.gradient() / scale

    def gradient(self):
        return torch.cat([w.grad.flatten() for w in self.model.parameters() if w.grad is not None])

    def statistics(self):
        return [buffer.tolist() for buffer in self.model.buffers()]


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())
