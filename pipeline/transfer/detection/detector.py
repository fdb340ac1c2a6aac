"""detectron2's R-CNN as a model for our loop, with a backbone's weights going in and out."""

from collections.abc import Iterator
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import NaiveSyncBatchNorm, get_norm
from detectron2.modeling import FPN, ROI_HEADS_REGISTRY, GeneralizedRCNN, ResNet
from detectron2.modeling.backbone.resnet import BasicBlock
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads import Res5ROIHeads
from detectron2.utils.events import EventStorage
from torch import Tensor, nn

from pipeline.errors import PipelineError
from pipeline.model.backbone import Backbone
from pipeline.model.detectron2_format import BASIC_BLOCKS_IN_RES5, detectron2_tensors
from pipeline.train.loader import Batch

_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, nn.GroupNorm, nn.LayerNorm)


@ROI_HEADS_REGISTRY.register()
class NormedRes5ROIHeads(Res5ROIHeads):
    """The C4 head with a BatchNorm after res5, and with basic blocks where the ResNet has them."""

    @classmethod
    def _build_res5_block(cls, cfg: CfgNode) -> tuple[nn.Sequential, int]:
        resnet = cfg.MODEL.RESNETS
        if blocks := BASIC_BLOCKS_IN_RES5.get(resnet.DEPTH):
            channels = 8 * resnet.RES2_OUT_CHANNELS
            stage = ResNet.make_stage(
                BasicBlock,
                blocks,
                stride_per_block=[2] + [1] * (blocks - 1),
                in_channels=channels // 2,
                out_channels=channels,
                norm=resnet.NORM,
            )
            res5 = nn.Sequential(*stage)
        else:
            res5, channels = super()._build_res5_block(cfg)
        res5.add_module("norm", get_norm(resnet.NORM, channels))
        return res5, channels


class Detector(GeneralizedRCNN):
    """Calling it gives the losses; `inference` gives detections."""

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(**GeneralizedRCNN.from_config(cfg))
        for module in self.modules():
            # A pooler rounds its boxes to the features' type, which in bf16 moves them by pixels.
            # The naive norm would take its variance as a difference of two bf16 numbers.
            if isinstance(module, ROIPooler | NaiveSyncBatchNorm):
                module.register_forward_pre_hook(_features_in_fp32)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        inputs = batch["inputs"]
        try:
            with EventStorage():  # where the heads report their accuracies
                means = super().forward(inputs)
        except FloatingPointError as error:
            raise PipelineError(
                "Training has diverged: the proposed boxes are not finite. The checkpoints are "
                "intact. Try a lower optim.lr, a longer optim.warmup, optim.clip_norm=10 or "
                "train.precision=fp32."
            ) from error
        return {name.removeprefix("loss_"): x.float() * len(inputs) for name, x in means.items()}

    def norm_weights(self) -> set[str]:
        """Their names. detectron2 does not decay them."""
        return {
            name
            for prefix, module in self.named_modules()
            if isinstance(module, _NORMS)
            for name, _ in module.named_parameters(prefix)
        }

    def start_from(self, backbone: Backbone) -> None:
        for theirs, own in self._paired_with(backbone):
            own.copy_(theirs)

    def copy_into(self, backbone: Backbone) -> None:
        for theirs, own in self._paired_with(backbone):
            theirs.copy_(own)

    def _paired_with(self, backbone: Backbone) -> Iterator[tuple[Tensor, Tensor]]:
        if isinstance(self.backbone, FPN):
            resnet = self.backbone.bottom_up.state_dict()
        else:
            resnet = self.backbone.state_dict() | self.roi_heads.res5.state_dict(prefix="res5.")
        for name, tensor in detectron2_tensors(backbone.state_dict()).items():
            assert resnet[name].shape == tensor.shape, name  # copy_ would broadcast
            yield tensor, resnet[name]


def _features_in_fp32(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    features, *rest = arguments
    if isinstance(features, torch.Tensor):
        return features.float(), *rest
    return [level.float() for level in features], *rest
