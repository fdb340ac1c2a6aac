"""Writes a ResNet's weights for torchvision or for detectron2."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
import yaml

from pipeline import __version__
from pipeline.errors import UsageError
from pipeline.io.storage import Location
from pipeline.model.backbone import Backbone
from pipeline.model.formats.detectron2 import backbone_settings, detectron2_tensors
from pipeline.model.formats.native import save_backbone
from pipeline.recipes.keys import nest


def write_for_torchvision(backbone: Backbone, file: Path) -> None:
    """Writes the state dict, as safetensors or as a torch file."""
    if file.name.endswith(".safetensors"):
        save_backbone(backbone.state_dict(), backbone.spec, Location.parse(file))
    else:
        file.write_bytes(_torch_bytes(backbone.state_dict()))


def write_for_detectron2(backbone: Backbone, file: Path, named: str) -> str:
    """Writes the weights and the config lines that they need, and returns those lines.

    detectron2 picks its reader by the file's suffix. The lines call the file `named`.
    """
    if file.name.endswith((".safetensors", ".pyth")):
        raise UsageError(f"detectron2 would not read {named}. End the name with .pkl or .pth.")
    tensors = detectron2_tensors(backbone.state_dict())
    # The heuristics match names by their ends, so one file serves FPN and C4 models.
    header = {"__author__": f"virtex-pipeline {__version__}", "matching_heuristics": True}
    if file.name.endswith(".pkl"):
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        file.write_bytes(pickle.dumps({"model": arrays, **header}, protocol=4))
    else:
        file.write_bytes(_torch_bytes({"model": tensors, **header}))

    settings = {"VERSION": 2, "MODEL.WEIGHTS": named, **backbone_settings(backbone.architecture)}
    lines = yaml.dump(nest(settings), Dumper=_InlineListDumper, sort_keys=False, allow_unicode=True)
    # The suffix is added to the whole name, because
    # `mask_rcnn.yaml` beside `mask_rcnn.pkl` may be the user's.
    Path(f"{file}.yaml").write_bytes(lines.encode())
    return lines


def _torch_bytes(content: object) -> bytes:
    """Returns the bytes that `torch.save` writes."""
    file = io.BytesIO()
    torch.save(content, file)
    return file.getvalue()


class _InlineListDumper(yaml.SafeDumper):
    """A YAML dumper that writes each list on one line."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: Any = None) -> Any:
        """Writes a list on one line."""
        return super().represent_sequence(tag, sequence, flow_style=True)
