"""Turns captioned images into a visual backbone, and measures what that backbone is worth."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

__version__ = "0.2.0"


def load_backbone(
    name_or_path: str | os.PathLike[str], storage: str | os.PathLike[str] | None = None
) -> nn.Module:
    """Returns a backbone without its classifier, on the CPU and in eval mode.

    The name is a run's, `timm:NAME`, a timm folder or a weights file; `random` and `imagenet` give
    a ResNet-50. The module maps normalised RGB images to a feature grid, and its `pooled` method to
    one vector each. Its `spec` has the `mean`, `std` and `image_size` that it expects.
    """
    from pipeline.runtime.calls import documented_errors
    from pipeline.runtime.process import preserve_process_state

    with preserve_process_state(), documented_errors():
        from pipeline.config import Config
        from pipeline.io.storage import storage_root
        from pipeline.model.backbone_sources import find_backbone

        source = find_backbone(os.fspath(name_or_path), storage_root(storage), Config())
        return source.load().module().eval()
