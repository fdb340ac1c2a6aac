"""The real loop resumes from a checkpoint that was written while the device went on training.

A GPU adds some gradients in no fixed order, so two runs differ by rounding. What is saved and what
is loaded must therefore be exact, and the steps after that close.
"""

from dataclasses import replace

import pytest
import torch

from pipeline.config import Config, DataConfig, OptimConfig, TrainConfig
from pipeline.io.storage import Location
from pipeline.runs.run import Run
from pipeline.train.checkpoints import Checkpoints
from pipeline.train.loader import load_batches, to_device
from pipeline.train.loop import train
from pipeline.train.task import Task
from pipeline.train.world import World
from tests.gpu.models import vit
from tests.support.steps import Stepping, relative_error

STEPS, SAVED_AT = 12, 7  # between two of Lookahead's synchronisations


def train_vit(run, device, precision, optim):
    """Returns the weights that each step started with."""
    source, seen = Stepping(replace(vit("bicaptioning"), dropout=0.3), 8, World(device)), []
    model, (batch,) = source.model, source.batches
    weights = list(model.named_parameters())
    model.register_forward_pre_hook(  # copied on the device, so nothing waits for it
        lambda *_: seen.append({name: weight.detach().clone() for name, weight in weights})
    )

    def build(step, slots):
        return batch | {"pixels": batch["pixels"].roll(step, 0)}

    config = Config(
        data=DataConfig(loader_workers=2),
        train=TrainConfig(batch_size=8, precision=precision, checkpoint_every=SAVED_AT),
        optim=optim,
    )
    assert train(Task(model, build, STEPS), config, run, World(device)).step == STEPS
    return seen


def flat_weights(checkpoint):
    names = sorted(name for name in checkpoint.tensors if name.startswith("model/"))
    return torch.cat([checkpoint.tensors[name].flatten() for name in names])


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_a_resumed_run_ends_as_an_undisturbed_one(name, device, precision, tmp_path):
    rate = {"sgd": 0.02, "adamw": 3e-4}[name]
    optim = OptimConfig(name, lr=rate, backbone_lr=rate, decay="milestones")
    whole, resumed = (Run(Location.parse(tmp_path), each) for each in ("whole", "resumed"))
    at_checkpoint = train_vit(whole, device, precision, optim)[SAVED_AT]
    saved = Checkpoints(whole.checkpoints).load(SAVED_AT)
    Checkpoints(resumed.checkpoints).save(saved)

    seen = train_vit(resumed, device, precision, optim)
    assert len(seen) == STEPS - SAVED_AT
    for key, weight in at_checkpoint.items():
        assert weight.device == device
        assert torch.equal(saved.tensors[f"model/{key}"], weight.cpu()), key
        assert torch.equal(seen[0][key], weight), key

    expected, found = (Checkpoints(run.checkpoints).load(STEPS) for run in (whole, resumed))
    assert found.state["loss_scale"] == expected.state["loss_scale"]
    start = flat_weights(saved)
    assert relative_error(flat_weights(found) - start, flat_weights(expected) - start) < 0.05


def test_batches_are_pinned_and_stay_whole_until_a_busy_device_has_copied_them(device):
    def build(key):
        return {"large": torch.full((100_000,), key), "small": torch.tensor(key)}

    on_device = []
    for batch in load_batches(build, range(40), World(device), 2):
        if device.type == "cuda":
            assert all(tensor.is_pinned() for tensor in batch.values())
            torch.cuda._sleep(20_000_000)  # cycles; the host gets many batches ahead
        on_device.append(to_device(batch, device))
    for key, batch in enumerate(on_device):
        assert all((tensor == key).all() for tensor in batch.values())
