"""Writes a ResNet's weights for torchvision or for detectron2.

Each writer fills a local `folder` with the files that are to lie at and beside `out`.
"""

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


def write_for_torchvision(backbone: Backbone, folder: Path, out: Location) -> dict[str, Any]:
    """Writes the state dict, as safetensors or as a torch file. Returns no extra result fields."""
    if out.name.endswith(".safetensors"):
        save_backbone(backbone.state_dict(), backbone.spec, Location.parse(folder) / out.name)
    else:
        (folder / out.name).write_bytes(_torch_bytes(backbone.state_dict()))
    return {}


def write_for_detectron2(backbone: Backbone, folder: Path, out: Location) -> dict[str, Any]:
    """Writes the weights and the config lines that they need, and returns those lines.

    detectron2 picks its reader by the file's suffix.
    """
    if out.name.endswith((".safetensors", ".pyth")):
        raise UsageError(f"detectron2 would not read {out}. End the name with .pkl or .pth.")
    tensors = detectron2_tensors(backbone.state_dict())
    # The heuristics match names by their ends, so one file serves FPN and C4 models.
    header = {"__author__": f"virtex-pipeline {__version__}", "matching_heuristics": True}
    if out.name.endswith(".pkl"):
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        (folder / out.name).write_bytes(pickle.dumps({"model": arrays, **header}, protocol=4))
    else:
        (folder / out.name).write_bytes(_torch_bytes({"model": tensors, **header}))

    settings = {"VERSION": 2, "MODEL.WEIGHTS": str(out), **backbone_settings(backbone.architecture)}
    lines = yaml.dump(nest(settings), Dumper=_InlineListDumper, sort_keys=False, allow_unicode=True)
    # The suffix is added to the whole name, because
    # `mask_rcnn.yaml` beside `mask_rcnn.pkl` may be the user's.
    beside = out.parent / f"{out.name}.yaml"
    (folder / beside.name).write_bytes(lines.encode())
    return {"config": str(beside), "config_lines": lines}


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
