"""The default model and optimiser against the authors' float64 values, in every number format.

fp32 gets four times the tolerance of tests/test_oracle.py, for cuDNN's other algorithms. The
16-bit formats get about ten times their error on a CPU.
"""

from dataclasses import replace

import pytest
import torch

from pipeline.config import OptimConfig, TrainConfig
from pipeline.data.images.augment import network_input
from pipeline.io.storage import Location
from pipeline.model.formats.authors import from_authors
from pipeline.model.objectives.bicaptioning import Bicaptioning
from pipeline.train.device import choose_precision, cudnn_benchmark
from pipeline.train.loader import to_device
from pipeline.train.step import TrainStep
from pipeline.train.task import Task
from pipeline.train.world import World
from tests.gpu.models import lower_loss_scale
from tests.support.oracle import Oracle

RELATIVE_IN_EVAL_MODE = {"fp32": 2e-4, "fp16": 2e-3, "bf16": 1e-2}
LOSS_IN_TRAINING = {"fp32": 4e-3, "fp16": 1e-2, "bf16": 4e-2}
NORM_IN_TRAINING = {"fp32": 4e-2, "fp16": 5e-2, "bf16": 0.1}


class OracleOnDevice(Oracle):
    def batch(self, model):
        return to_device(super().batch(model), model.head.output_bias.device)


@pytest.fixture(scope="module")
def oracle():
    return OracleOnDevice()


@pytest.fixture(scope="module")
def imported(oracle):
    return from_authors(oracle.tensors, Location.parse("oracle.pth"))


@pytest.fixture
def model(imported):
    model = Bicaptioning(replace(imported.config, dropout=0), imported.model.vocabulary)
    model.load_state_dict(imported.model.state_dict())
    return model


@torch.no_grad()
def test_losses_and_features(oracle, model, device, precision):
    chosen = choose_precision(precision, device)
    chosen.place(model.eval())
    batch, expected = oracle.batch(model), oracle.expected["eval"]
    with chosen.autocast():
        losses, pooled = model(batch), model.backbone.pooled(network_input(batch))
        likelihoods = oracle.log_likelihoods(model)
    found = {"pooled_feature_norms": pooled.float().norm(dim=1).tolist()}
    for direction in ("forward", "backward"):
        found[f"loss_{direction}"] = float(losses[f"{direction}s"] / batch["count"])
        found[f"log_likelihood_{direction}"] = likelihoods[direction]
    for name, values in expected.items():
        assert found[name] == pytest.approx(values, rel=RELATIVE_IN_EVAL_MODE[precision]), name


def test_twelve_training_steps(oracle, model, device, precision):
    batch = oracle.batch(model)
    stepper = TrainStep(
        Task(model, lambda step, slots: batch, 12, undecayed=model.undecayed()),
        TrainConfig(batch_size=8, precision=precision),
        OptimConfig(backbone_lr=0.01, clip_norm=8, warmup=3 / 12),
        World(device),
    )
    lower_loss_scale(stepper)
    with cudnn_benchmark():  # as in pretraining
        steps = [stepper.step(step, [batch]) for step in range(12)]

    expected = oracle.expected["train"]
    losses = [float(sum(parts.values())) for parts, _ in steps]
    assert losses == pytest.approx(expected["loss"], abs=LOSS_IN_TRAINING[precision])
    norms = [float(norm) for _, norm in steps]
    before_clipping = expected["grad_norm_before_clipping"]
    assert norms == pytest.approx(before_clipping, abs=NORM_IN_TRAINING[precision])
