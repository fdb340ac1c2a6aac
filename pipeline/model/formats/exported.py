"""What all exports share: their preprocessing, and the check that they compute what we do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pipeline.errors import PipelineError
from pipeline.model.backbone import Backbone
from pipeline.model.classifier import Classifier

FORMAT_VERSION = 1
"""Of our own entries in a model card, a timm folder, an ONNX file and an MLflow model."""
TOLERANCE = 1e-3
"""The largest difference that an export may make, as a share of the largest output."""
CARD = "README.md"
"""The name of the model card in a folder."""

Exportable = Backbone | Classifier


def backbone_of(model: Exportable) -> Backbone:
    """Returns a classifier's backbone, or the backbone itself."""
    return model.backbone if isinstance(model, Classifier) else model


def preprocessing_of(model: Exportable) -> dict[str, Any]:
    """Returns how evaluation turns an image into the model's input, and pools its features."""
    backbone = backbone_of(model)
    return {"channels": "RGB", **backbone.preprocessing.to_json(), "pooling": backbone.pooling}


def random_input(model: Exportable, count: int) -> Tensor:
    """Returns `count` normalised images of seeded noise, at the model's size."""
    backbone = backbone_of(model)
    shape = count, backbone.spec.image_size, backbone.spec.image_size, 3
    seeded = torch.Generator().manual_seed(count)
    pixels = torch.randint(256, shape, generator=seeded, dtype=torch.uint8)
    return backbone.normalise({"pixels": pixels}).contiguous()


def outputs_of(model: Exportable, images: Tensor) -> dict[str, Tensor]:
    """Returns a backbone's pooled `features`, or a classifier's `logits` and `scores`."""
    if isinstance(model, Classifier):
        logits = model(images)
        return {"logits": logits, "scores": model.scores(logits)}
    return {"features": model.pooled(images)}


@torch.no_grad()
def check_forward(forward: Callable[[Tensor], Tensor], model: Exportable, library: str) -> float:
    """Compares another library's features or logits with ours, as `require_same_output` does."""
    images = random_input(model, 2)
    ours, *_ = outputs_of(model, images).values()
    return require_same_output(forward(images), ours, library)


def require_same_output(theirs: Tensor, ours: Tensor, library: str) -> float:
    """Returns the largest difference as a share of our largest value. Raises if it is too large."""
    if theirs.shape != ours.shape:
        problem = f"the shape {tuple(theirs.shape)} in place of {tuple(ours.shape)}"
    else:
        difference = float((theirs - ours).abs().max() / ours.abs().max().clamp_min(1e-30))
        if difference <= TOLERANCE:
            return difference
        problem = f"values that differ from ours by {difference:.2g} of the largest"
    raise PipelineError(
        f"With this export {library} gives {problem}, so nothing was written. Use another "
        "--format, or pipeline.load_backbone."
    )
