"""Embeds images as a backbone's pooled features, or into a run's joint image and text space."""

from hashlib import sha256
from typing import Self

import numpy as np
import torch
from torch import nn

from pipeline.data.images.preprocessing import Preprocessing
from pipeline.inference.embedding_files import Description
from pipeline.inference.image_model import ImageModel
from pipeline.inference.map_images import require_finite
from pipeline.inference.matching import Matcher
from pipeline.model.backbone import Backbone
from pipeline.train.device import choose_precision
from pipeline.train.loader import Batch
from pipeline.train.world import World


class Embedder(ImageModel[np.ndarray]):
    """Gives each image a vector of float32: in the joint space if the model is a Matcher."""

    def __init__(
        self, model: Backbone | Matcher, preprocessing: Preprocessing, precision: str
    ) -> None:
        self.preprocessing, self.precision = preprocessing, precision
        self.world = World(torch.device("cpu"))
        self.joint = model if isinstance(model, Matcher) else None
        self.module: nn.Module = model.model if isinstance(model, Matcher) else model
        self.backbone: Backbone = model.model.backbone if isinstance(model, Matcher) else model
        self.module.eval()

    def to_best_device(self) -> Self:
        """Moves the model to a GPU if there is one. A cluster's driver leaves it on the CPU."""
        self.world = World.single_process()
        choose_precision(self.precision, self.world.device).place(self.module)
        return self

    def predict(self, batch: Batch) -> list[np.ndarray]:
        """Returns each image's vector."""
        grid, pooled = self.backbone.grid_and_pooled(self.backbone.normalise(batch))
        vectors = self.joint.embed_images(grid, pooled) if self.joint else pooled
        return list(require_finite(vectors).numpy())

    def describe(self, label: str, source: dict[str, str]) -> Description:
        """Returns what a file of this embedder's vectors says of itself."""
        backbone, joint, steps = self.backbone, self.joint, self.preprocessing.to_json()
        dimensions = backbone.pooled_channels
        if joint:
            dimensions = joint.embed_images(*joint.blank_features()).shape[1]
        for key in ("interpolation", "crop_mode"):
            if steps[key] == getattr(Preprocessing, key):
                del steps[key]  # the file names only an unusual one
        steps["value_range"] = steps["value_range"] or []
        return Description(
            space="joint" if joint else "backbone",
            backbone=label,
            architecture=backbone.architecture,
            weights=weights_checksum(self.module),
            dimensions=dimensions,
            preprocessing=steps
            | {"pooling": backbone.pooling, "backbone_args": backbone.spec.arguments},
            precision=self.precision,
            source=source,
        )


def weights_checksum(model: nn.Module) -> str:
    """Returns the SHA-256 of a model's tensors, whatever their device and memory layout."""
    digest = sha256()
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
