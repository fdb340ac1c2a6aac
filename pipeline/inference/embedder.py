"""Embeds images as a backbone's pooled features, or into a run's joint image and text space."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Self

import torch
from torch import Tensor, nn

from pipeline.config import DataConfig
from pipeline.data.images.value_range import ValueRange, parse_value_range
from pipeline.inference.embedding_files import Description, EmbeddingWriter
from pipeline.inference.inputs import Input, batch_outputs, report_unreadable
from pipeline.inference.matching import Matcher
from pipeline.model.backbone import Backbone
from pipeline.train.device import choose_precision
from pipeline.train.world import World


@dataclass(frozen=True)
class Embedder:
    """A backbone, with the preprocessing and the number format that it embeds in."""

    backbone: Backbone
    data: DataConfig
    precision: str
    """A value of `train.precision`."""
    joint: Matcher | None = None
    """The run whose joint space the features are projected into, if any."""

    @property
    def whole_pixels(self) -> bool:
        """True if it crops as timm and a backbone's exports do. `search` crops as its run did."""
        return not self.joint

    def with_range(self, value_range: ValueRange | None) -> Self:
        """Returns the embedder with this value range for images of more than 8 bits."""
        return replace(self, data=replace(self.data, value_range=value_range or ()))

    def describe(self, label: str, source: dict[str, str]) -> Description:
        """Returns what a file of this embedder's vectors says of itself."""
        spec, data, joint = self.backbone.spec, self.data, self.joint
        dimensions = self.backbone.pooled_channels
        if joint:
            dimensions = joint.embed_images(*joint.blank_features()).shape[1]
        return Description(
            space="joint" if joint else "backbone",
            backbone=label,
            architecture=spec.architecture,
            weights=weights_checksum(joint.model if joint else self.backbone),
            dimensions=dimensions,
            preprocessing={
                "image_size": data.image_size,
                "crop": data.eval_crop,
                "whole_pixels": self.whole_pixels,
                "mean": list(spec.mean),
                "std": list(spec.std),
                "value_range": list(data.value_range),
                "pooling": self.backbone.pooling,
                "backbone_args": spec.arguments,
            },
            precision=self.precision,
            source=source,
        )

    def write(
        self,
        inputs: Sequence[Input],
        batch_size: int,
        writer: EmbeddingWriter,
        advance: Callable[[int], object],
    ) -> None:
        """Embeds the inputs into the writer, on a GPU if there is one, and reports progress."""
        world = World.single_process()
        precision = choose_precision(self.precision, world.device)
        model: nn.Module = self.joint.model if self.joint else self.backbone
        precision.place(model.eval())

        def embed(pixels: Tensor) -> Tensor:
            with precision.autocast():
                images = self.backbone.normalise({"pixels": pixels})
                grid, pooled = self.backbone.grid_and_pooled(images)
                return self.joint.embed_images(grid, pooled) if self.joint else pooled

        scaling = parse_value_range(self.data.value_range, "data.value_range")
        for batch in batch_outputs(
            embed, inputs, batch_size, self.data, world, scaling, self.whole_pixels
        ):
            writer.add([inputs[position].label for position in batch.positions], batch.rows)
            for position, reason in batch.unreadable.items():
                writer.unreadable.append(report_unreadable(inputs[position], reason))
            advance(len(batch))


def weights_checksum(model: nn.Module) -> str:
    """Returns the SHA-256 of a model's tensors, whatever their device and memory layout."""
    digest = sha256()
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
