"""Our own backbone files: safetensors, with torchvision's key names."""

from collections.abc import Mapping

import safetensors.torch
from torch import Tensor

from pipeline.storage import Location

FORMAT_VERSION = 1


def save_backbone(weights: Mapping[str, Tensor], architecture: str, file: Location) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
    # One entry, because several are written in a random order and the file would not repeat.
    metadata = {"virtex": f'{{"format_version": {FORMAT_VERSION}, "backbone": "{architecture}"}}'}
    file.write_bytes(safetensors.torch.save(tensors, metadata))
