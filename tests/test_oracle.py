"""The default model and optimiser, in fp32, against the authors' code in float64.

Each tolerance is five times what the authors' own fp32 differs by.
"""

from dataclasses import replace

import pytest
import torch

from pipeline.config import OptimConfig, TrainConfig
from pipeline.data.images.augment import network_input
from pipeline.io.storage import Location
from pipeline.model.formats.authors import from_authors
from pipeline.model.objectives.bicaptioning import Bicaptioning
from pipeline.train.step import TrainStep
from pipeline.train.task import Task
from pipeline.train.world import World
from tests.support.oracle import Oracle


@pytest.fixture(scope="module")
def oracle():
    return Oracle()


@pytest.fixture(scope="module")
def imported(oracle):
    return from_authors(oracle.tensors, Location.parse("oracle.pth"))


def test_losses_in_eval_mode(oracle, imported):
    batch = oracle.batch(imported.model)
    with torch.no_grad():
        losses = imported.model(batch)
    for direction in ("forward", "backward"):
        expected = oracle.expected["eval"][f"loss_{direction}"]
        assert float(losses[f"{direction}s"] / batch["count"]) == pytest.approx(expected, abs=5e-5)


def test_each_captions_log_likelihood(oracle, imported):
    found = oracle.log_likelihoods(imported.model)
    for direction in ("forward", "backward"):
        expected = oracle.expected["eval"][f"log_likelihood_{direction}"]
        assert found[direction] == pytest.approx(expected, rel=5e-5)


def test_pooled_features(oracle, imported):
    with torch.no_grad():
        pooled = imported.model.backbone.pooled(network_input(oracle.batch(imported.model)))
    expected = oracle.expected["eval"]["pooled_feature_norms"]
    assert pooled.norm(dim=1).tolist() == pytest.approx(expected, rel=5e-5)


def test_twelve_training_steps(oracle, imported):
    model = Bicaptioning(replace(imported.config, dropout=0), imported.model.vocabulary)
    model.load_state_dict(imported.model.state_dict())
    batch = oracle.batch(model)
    stepper = TrainStep(
        Task(model, lambda step, slots: batch, 12, undecayed=model.undecayed()),
        TrainConfig(batch_size=8, precision="fp32"),
        OptimConfig(backbone_lr=0.01, clip_norm=8, warmup=3 / 12),
        World(torch.device("cpu")),
    )
    steps = [stepper.step(step, [batch]) for step in range(12)]

    expected = oracle.expected["train"]
    losses = [float(sum(parts.values())) for parts, _ in steps]
    assert losses == pytest.approx(expected["loss"], abs=1e-3)
    norms = [float(norm) for _, norm in steps]
    assert norms == pytest.approx(expected["grad_norm_before_clipping"], abs=1e-2)
