"""The step under the real Inductor against the eager one, in the device's default precision."""

import json
from dataclasses import replace

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import cudagraph_trees

from pipeline.config import Config, OptimConfig, TrainConfig
from pipeline.io.storage import Location
from pipeline.runs.run import Run
from pipeline.train import auto_compile
from pipeline.train.loop import train
from pipeline.train.task import Task
from pipeline.train.world import World
from tests.gpu.models import CPU, RESNET, WEB, WEB_SETTINGS, loss_and_gradient, vit
from tests.support.steps import Stepping, relative_error


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()
    counters.clear()


def assert_as_exact_as_eager(model, device, chosen, **settings):
    """The compiled step may be twice as far from fp32 as the eager one, plus 5%.

    In bf16 a ResNet's eager error itself varies from 0.2% to 2% between batches.

    CUDA graphs warm up, record and then replay, so there are four steps. Each has two passes and
    other images, so that a stale input or an overwritten gradient shows.
    """
    common = {"world": World(device), "precision": "auto"} | settings
    sides = [
        Stepping(model, 4, CPU),
        Stepping(model, 4, **common),
        Stepping(model, 4, **common | {"compile": True} | chosen),
    ]
    for side in sides:  # a ResNet's zeros would hide the gradients of its residual branches
        for name, weight in side.model.backbone.named_parameters():
            if name.endswith("bn2.weight"):
                weight.detach().fill_(0.02)
    for step in range(4):
        for batch in (batch for side in sides for batch in side.batches):
            batch["pixels"] = batch["pixels"] + 67  # uint8 wraps around
        (loss, exact), (_, eager), (found_loss, found) = map(loss_and_gradient, sides)
        assert found_loss == pytest.approx(loss, rel=0.02), step
        assert relative_error(found, exact) < 2 * relative_error(eager, exact) + 0.05 < 0.5, step
    assert counters["stats"]["unique_graphs"], "Nothing was compiled."


def test_every_mode_passes_the_trial_of_auto_and_the_fastest_trains(device, tmp_path, monkeypatch):
    monkeypatch.setattr(auto_compile, "TRIAL_DEVICES", (device.type,))
    monkeypatch.setattr(auto_compile, "MIN_PASSES", 0)
    monkeypatch.setattr(auto_compile, "MIN_EAGER_SECONDS", 0)
    source = Stepping(replace(vit("bicaptioning"), dropout=0.1), 4, World(device))
    graphs = "auto" if device.type == "cuda" else False
    settings = {"compile": "auto", "cuda_graphs": graphs, "log_every": 1}
    config = Config(
        train=TrainConfig(batch_size=8, device_batch_size=4, **settings),
        optim=OptimConfig("adamw", backbone_lr=None),
    )
    task = Task(source.model, lambda step, slots: source.batches[slots.start // 4], 12)
    run = Run(Location.parse(tmp_path), "auto")
    train(task, config, run, World(device))

    choice = json.loads(run.compilation.read_bytes())
    attempts, modes = choice["attempts"], ["eager", "compiled", "cuda_graphs"][: 3 if graphs else 2]
    assert {mode: each["problem"] for mode, each in attempts.items()} == dict.fromkeys(modes)
    assert choice["mode"] == min(modes, key=lambda mode: attempts[mode]["seconds"])
    assert counters["stats"]["unique_graphs"], "Nothing was compiled."
    first, *_, last = (row["loss"] for row in run.rows())
    assert last < 0.9 * first


def test_a_compiled_resnet(device):
    assert_as_exact_as_eager(RESNET, device, {})


def test_a_resnet_as_cuda_graphs(device):
    if device.type == "cpu":
        pytest.skip("CUDA graphs need a GPU.")
    assert_as_exact_as_eager(RESNET, device, {"cuda_graphs": True})
    manager = cudagraph_trees.get_manager(device.index, create_if_none_exists=False)
    assert manager and list(manager.get_roots()), "No CUDA graph was recorded."
    assert not counters["inductor"]["cudagraph_skips"], "A part ran without CUDA graphs."


def test_a_compiled_vit_with_the_web_settings(device):
    assert_as_exact_as_eager(WEB, device, {}, **WEB_SETTINGS)
