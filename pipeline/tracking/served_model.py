"""What `mlflow.pyfunc` runs for an exported model: image files in, features or classes out.

Each export holds a copy of this module and of our modules that it imports. They must need no
package beyond `REQUIREMENTS`.
"""

import json
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.images.decoding import BadImageError
from pipeline.data.images.preprocessing import Preprocessing

REQUIREMENTS = (
    *("torch", "torchvision", "timm", "safetensors", "numpy", "pandas"),
    *("pillow", "pillow-avif-plugin", "imagecodecs", "tifffile", "pydicom"),
)
COLUMN = "image"
BATCH_SIZE = 32
DESCRIPTION = "model.json"
HEAD = "head.safetensors"


class ServedModel:
    """A backbone in timm's layout with its preprocessing and, for a classifier, its head."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.description = json.loads((folder / DESCRIPTION).read_text())
        self.device, self.steps = device, Preprocessing.from_json(self.description["preprocessing"])
        config = json.loads((folder / "config.json").read_text())
        backbone = timm.create_model(config["architecture"], num_classes=0, **config["model_args"])
        backbone.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
        self.backbone: Any = backbone.to(self.device).eval()
        self.classes: list[str] = self.description.get("classes", [])
        self.head = safetensors.torch.load_file(folder / HEAD) if self.classes else {}

    def predict(self, model_input: pd.DataFrame, params: Any = None) -> np.ndarray | pd.DataFrame:
        """Returns each image's features or, for a classifier, its `label`, `score` and `scores`."""
        files = list(model_input[COLUMN])
        outputs = torch.zeros(len(files), self.description["outputs"])
        for start in range(0, len(files), BATCH_SIZE):
            rows = enumerate(files[start : start + BATCH_SIZE], start)
            images = torch.stack([self._prepare(content, row) for row, content in rows])
            outputs[start : start + BATCH_SIZE] = self.forward(images)
        if not self.classes:
            return outputs.numpy()
        scores = outputs.sigmoid() if self.description["multilabel"] else outputs.softmax(1)
        table = pd.DataFrame(
            {
                "label": [self.classes[best] for best in outputs.argmax(1).tolist()],
                "score": scores.amax(1).double().numpy(),
                "scores": scores.tolist(),
            }
        )
        if self.description["multilabel"]:
            table["labels"] = [
                list(compress(self.classes, own)) for own in (scores >= 0.5).tolist()
            ]
        return table

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        """Returns the features or the logits of normalised images, on the CPU."""
        grid = self.backbone.forward_features(images.to(self.device))
        features: Tensor = self.backbone.forward_head(grid, pre_logits=True).cpu()
        if not self.classes:
            return features
        if self.description["unit_features"]:
            features = F.normalize(features, dim=1)
        return F.linear(features, self.head["weight"], self.head["bias"])

    def _prepare(self, content: object, row: int) -> Tensor:
        """Returns the normalised centre crop of an image file's bytes, as (3, size, size)."""
        if not isinstance(content, bytes | bytearray):
            raise ValueError(
                f"Row {row} of {COLUMN!r} is a {type(content).__name__}. Give the bytes of an "
                "image file; over HTTP, in base64."
            )
        try:
            pixels = torch.from_numpy(np.array(self.steps.pixels(bytes(content)))) / 255
        except BadImageError as error:
            raise ValueError(f"Row {row} of {COLUMN!r}: {error}.") from error
        normalised = (pixels - torch.tensor(self.steps.mean)) / torch.tensor(self.steps.std)
        return normalised.permute(2, 0, 1)


def _load_pyfunc(data_path: str) -> ServedModel:
    """Returns the model in an export's data folder. MLflow calls this function by its name."""
    return ServedModel(
        Path(data_path), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    )
