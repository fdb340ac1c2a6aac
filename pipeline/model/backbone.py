"""The visual backbone: a torchvision ResNet without its classifier, under the same key names."""

import torchvision
from torch import Tensor, nn


class Backbone(nn.Module):
    """Maps normalised images (batch, 3, H, W) to a grid (batch, channels, H/32, W/32)."""

    def __init__(self, architecture: str, zero_init_residual: bool = True) -> None:
        super().__init__()
        resnet = torchvision.models.get_model(
            architecture, zero_init_residual=zero_init_residual, num_classes=1
        )
        self.architecture = architecture
        self.channels: int = resnet.fc.in_features
        for name, stage in resnet.named_children():
            if name not in ("avgpool", "fc"):
                self.add_module(name, stage)

    def forward(self, images: Tensor) -> Tensor:
        for stage in self.children():
            images = stage(images)
        return images

    def pooled(self, images: Tensor) -> Tensor:  # (batch, channels)
        grid: Tensor = self(images)
        return grid.mean((2, 3))
