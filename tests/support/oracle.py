"""The weights and the batch behind values that the VirTex authors' code computed in float64."""

import json
import runpy
from pathlib import Path

import numpy as np
import torch

from pipeline.data.images.augment import network_input
from pipeline.model.objectives.base import Example
from pipeline.model.packing import Layout


class Oracle:
    def __init__(self):
        folder = Path(__file__).parents[1] / "oracle"
        self._inputs = runpy.run_path(str(folder / "inputs.py"))
        self.expected = json.loads((folder / "expected.json").read_text())
        self.tensors = self._inputs["state_dict"]()

    def batch(self, model):
        """Its images come normalised. Undoing that lets them take the path of all other pixels."""
        mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
        pixels = 255 * (self._inputs["images"]().permute(0, 2, 3, 1) * deviation + mean)
        random = np.random.default_rng(0)
        examples = [Example(tokens, random) for tokens in self._inputs["captions"]()]
        return {"pixels": pixels} | model.targets(examples)

    @torch.no_grad()
    def log_likelihoods(self, model):
        """Of each caption, by the oracle's name for the direction."""
        batch = self.batch(model)
        losses = model.token_losses(model.backbone(network_input(batch)), batch)
        layout = Layout(batch["real"], batch["places"])
        return {
            direction.removesuffix("s"): (-layout.pad(rows[:, None]).sum((1, 2))).tolist()
            for direction, rows in losses.items()
        }
