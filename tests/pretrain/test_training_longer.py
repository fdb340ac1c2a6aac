"""Going on from a finished run's last step, by the command that the refusal prints."""

import shlex

import pytest
import safetensors.torch
import torch

from pipeline.config import OptimConfig
from pipeline.pretrain import task
from pipeline.pretrain.comparison import Baseline
from pipeline.pretrain.probes import CaptionProbe
from pipeline.train.checkpoints import Checkpoints
from pipeline.train.optimizer import lr_multiplier
from pipeline.train.step import TrainStep
from tests.support.command import Virtex, names_all
from tests.support.runs import folder
from tests.support.timm_models import timm_folder

pytestmark = pytest.mark.usefixtures("untracked")

TINY = "--local", "--json", "data.image_size=32", "caption.previews=0"
SMOKE = "pretrain", "--recipe", "smoke", *TINY, "model.backbone=timm:test_resnet"


def printed_commands(refusal):
    lines = (line for line in refusal.splitlines() if line.startswith("  virtex "))
    return [(*shlex.split(line)[1:], "--json") for line in lines]


def copy_of(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


def assert_equal(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)


def contents(run):
    return {name: (run.location / name).read_bytes() for name in run.location.files()}


@pytest.fixture
def steps(monkeypatch):
    """The weights before each step that is taken, with the step's images."""
    seen, step = [], TrainStep.step

    def noting(self, number, batch):
        seen.append((copy_of(self.model.state_dict()), batch[0]["pixels"].clone()))
        return step(self, number, batch)

    monkeypatch.setattr(TrainStep, "step", noting)
    return seen


def test_the_printed_command_goes_on_as_a_longer_run_would(virtex, steps):
    virtex.storage = virtex.storage / "a b"
    assert virtex(*SMOKE, "--name", "whole", "train.steps=12").json
    assert virtex(*SMOKE, "--name", "base", "train.steps=4").json
    base, whole = folder(virtex, "base"), steps[:12]
    base.checkpoints.delete_folder()
    before = contents(base)

    (command,) = printed_commands(virtex(*SMOKE, "--name", "base", "train.epochs=1").refusal)
    steps.clear()
    finished = virtex(*command)
    assert (finished.json["name"], finished.json["step"]) == ("base-to-8", 4)
    assert "other settings" not in finished.err and contents(base) == before
    assert_equal(steps[0][0], safetensors.torch.load(base.model.read_bytes()))

    (command,) = printed_commands(virtex(*command, "train.steps=8").refusal)
    assert virtex(*command).json["name"] == "base-to-12"
    assert len(steps) == 8
    assert all(torch.equal(a[1], b[1]) for a, b in zip(steps, whole[4:], strict=True))
    rates = [[row["lr"] for row in folder(virtex, n).rows()] for n in ("base-to-12", "whole")]
    assert rates[0] == rates[1][8:]

    other = virtex(*SMOKE, "init.continue_run=base", "train.steps=1", "optim.lr=0.1")
    assert other.json and names_all(other.err, "optim.lr", 0.002, 0.1)
    assert "virtex" not in virtex(*SMOKE, "--name", "base", "train.steps=2").refusal


def test_a_run_that_kept_its_best_step_goes_on_from_its_last(virtex, steps, scenes):
    # The backbone cannot change, so the first probe stays the best.
    frozen = "model.freeze=1", f"probe.data={scenes('voc', 24)}", "probe.every=2"
    first = *SMOKE, *frozen, "--name", "base"
    assert virtex(*first, "train.steps=4").json["model_step"] == 2
    base = folder(virtex, "base")
    (command,) = printed_commands(virtex(*first, "train.steps=5").refusal)
    steps.clear()
    assert virtex(*command).json
    last = Checkpoints(base.checkpoints).load(4).tensors
    assert_equal(steps[0][0], {name: last[f"model/{name}"] for name in steps[0][0]})

    base.checkpoints.delete_folder()
    assert virtex(*command).json  # its stored result needs no checkpoint
    (command,) = printed_commands(virtex(*first, "train.steps=6").refusal)
    refusal = virtex(*command).refusal
    assert 'step 4 of "base" are gone' in refusal and not folder(virtex, "base-to-6").logs.files()
    assert virtex(*command, *refusal.partition("with: ")[2].split()).json


def test_adapt_keeps_its_teacher_and_has_to_beat_what_it_returned(
    virtex, steps, tmp_path, monkeypatch
):
    timm_folder(tmp_path / "start", "efficientnet")
    start = safetensors.torch.load_file(tmp_path / "start/model.safetensors")
    adapt = "pretrain", "--recipe", "adapt", *TINY, "data.generated_scenes=64", "--name", "base"
    adapt = *adapt, "data.flip=0.5"  # so that the batches have pixels
    adapt = *adapt, f"init.backbone={tmp_path / 'start'}", "adapt.text_encoder=null"
    monkeypatch.setattr(CaptionProbe, "of", lambda corpus: None)  # so the start is always kept
    assert virtex(*adapt, "train.steps=3").json["kept_start"]
    (command,) = printed_commands(virtex(*adapt, "train.steps=5").refusal)

    scored, score = [], Baseline._measure
    monkeypatch.setattr(
        Baseline,
        "_measure",
        lambda self, it, step: (
            scored.append(copy_of(self.backbone.state_dict())) or score(self, it, step)
        ),
    )
    teachers, deepcopy = [], task.deepcopy
    monkeypatch.setattr(task, "deepcopy", lambda it: teachers.append(deepcopy(it)) or teachers[-1])
    steps.clear()
    assert virtex(*command).json["kept_start"]
    base, longer = folder(virtex, "base"), folder(virtex, "base-to-5")
    assert_equal(steps[0][0], safetensors.torch.load(base.model.read_bytes()))
    taught = teachers[0].state_dict()
    assert_equal(taught, {name: start[name] for name in taught})
    assert_equal(scored[0], taught)
    assert any(not torch.equal(steps[0][0][f"backbone.{k}"], v) for k, v in taught.items())
    assert longer.backbone.read_bytes() == base.backbone.read_bytes()


def test_a_run_of_another_storage_goes_on_with_its_own_start(virtex, tmp_path):
    there = Virtex(tmp_path / "there")
    for each in (virtex, there):
        assert each(*SMOKE, "--name", "start", "train.steps=1").json
    assert there(*SMOKE, "--name", "r", "train.steps=1", "init.backbone=start").json
    earlier = f"init.continue_run={folder(there, 'r').location}"
    result = virtex(*SMOKE, "--name", "more", "train.steps=1", earlier, "model.distill=1").json
    assert "backbone_run" not in result
    settings = folder(virtex, "more").record().settings
    assert settings["init.backbone"] == str(folder(there, "start").location)


def test_an_unfinished_run_is_finished_first_and_a_transfer_run_starts_again(virtex, scenes):
    assert virtex(*SMOKE, "--name", "base", "train.steps=2").json
    (folder(virtex, "base").location / "result.json").delete()
    finish, go_on = printed_commands(virtex(*SMOKE, "--name", "base", "train.steps=3").refusal)
    assert names_all(virtex(*go_on).refusal, "base")
    assert (virtex(*finish).json["step"], virtex(*go_on).json["step"]) == (2, 1)

    data = "--data", scenes("imagenet", 24), "--backbone", "base", "--name", "t"
    transfer = "transfer", "imagenet", "--recipe", "smoke", "--local", "--json", *data
    assert virtex(*transfer, "train.steps=1", "data.image_size=32").json
    refusal = virtex(*transfer, "train.steps=2", "data.image_size=32").refusal
    assert names_all(refusal, "train.steps", 1, 2) and not printed_commands(refusal)
    assert names_all(virtex(*SMOKE, "init.continue_run=t").refusal, "t", "imagenet")


def test_the_rate_warms_up_to_the_longer_schedule_and_ends_at_zero():
    optim = OptimConfig(warmup=0.1, earlier_steps=1000)
    rates = [lr_multiplier(step, 1000, optim) for step in range(1001)]
    whole = [lr_multiplier(step, 2000, OptimConfig(warmup=0.1)) for step in range(2001)]
    assert rates[0] < 0.01 and rates[:99] == sorted(rates[:99])
    assert rates[99:] == whole[1099:] and rates[-1] == pytest.approx(0)
