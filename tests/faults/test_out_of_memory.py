"""A run whose GPU runs out of memory resumes with a lower `train.device_batch_size`."""

import json

import numpy as np
import pytest
import torch
from mlflow import MlflowClient

from pipeline.io.storage import Location
from pipeline.pretrain.task import Pretraining
from pipeline.runs.run import Run
from tests.support.runs import folder

QUICK = (
    *("--recipe", "smoke", "--local", "--json", "data.image_size=32", "caption.previews=0"),
    *("train.steps=3", "train.checkpoint_every=1"),
)
LOWER = "train.device_batch_size=4"


@pytest.fixture(autouse=True)
def small_gpu(monkeypatch):
    """From its third step on, a head of depth 1 runs out of memory with more than four images."""
    batch = Pretraining.batch

    def batch_that_fits(self, step, slots, **options):
        if step >= 2 and len(slots) > 4 and self.config.model.depth == 1:
            raise torch.OutOfMemoryError
        return batch(self, step, slots, **options)

    monkeypatch.setattr(Pretraining, "batch", batch_that_fits)


def names(virtex, task):
    return [
        run.name for run in Run.all(Location.parse(virtex.storage)) if run.record().task == task
    ]


@pytest.mark.parametrize(
    "given",
    [(), ("--name", "r"), pytest.param(("train.device_batch_size=auto",), marks=pytest.mark.slow)],
)
def test_the_advised_value_resumes_the_run_and_the_change_is_recorded(virtex, given):
    command = ("pretrain", *QUICK, *given)
    failed = virtex(*command)
    assert failed.status == 1 and LOWER in failed.err
    (name,) = names(virtex, "pretrain")
    before = folder(virtex, name).record()

    resumed = virtex(*command, LOWER)
    result, record = resumed.json, folder(virtex, name).record()
    assert "step 2" in resumed.err
    assert (result["name"], result["device_batch"], record.identity) == (name, 4, before.identity)
    changes = [{"step": 2, "from": before.settings["train.device_batch_size"], "to": 4}]
    assert result["device_batch_changes"] == record.about["device_batch_changes"] == changes
    tags = MlflowClient().get_run(result["mlflow_run_id"]).data.tags
    assert tags["virtex.device_batch_changes"] == str(changes)

    for repeated in (virtex(*command), virtex(*command, LOWER)):
        assert repeated.json == result and "to 4 at step 2" in repeated.err
    if "--name" in given:  # a finished run never had this size
        assert "train.device_batch_size" in virtex(*command, "train.device_batch_size=2").refusal


@pytest.mark.parametrize("allocate", [torch.empty, np.empty, bytearray])
def test_a_batch_too_large_for_the_host_names_its_setting(
    virtex, scenes, tmp_path, monkeypatch, untracked, allocate
):
    monkeypatch.setattr(torch.nn.Conv2d, "forward", lambda *_: allocate(2**58))
    small = "--local", "model.backbone=resnet18", "data.image_size=32"
    images = scenes("imagenet", 24)
    for command, remedy in (
        (("pretrain", *QUICK), LOWER),
        (("transfer", "few-shot", "--backbone=random", "--data", images, *small), "batch_size"),
        (("embed", "random", images, "--out", tmp_path / "a.parquet", *small), "--batch-size"),
    ):
        failed = virtex(*command)
        assert failed.status == 1 and remedy in failed.err and "Traceback" not in failed.err


def test_a_higher_value_or_another_setting_is_still_another_run(virtex):
    command = ("pretrain", *QUICK, "--name", "r")
    assert virtex(*command).status == 1
    for other in (["train.device_batch_size=64"], [LOWER, "optim.lr=1"]):
        assert other[-1].partition("=")[0] in virtex(*command, *other).refusal


@pytest.mark.slow
def test_a_study_resumes_and_its_later_stages_are_those_of_the_first_command(virtex):
    command = ("run", *QUICK, "study.tasks=[voc07]", "study.baselines=[]")
    command += ("model.objective=token_classification",)
    first = json.loads(virtex(*command).out)["stages"]
    assert [stage["status"] for stage in first[1:]] == ["failed", "skipped", "skipped"]
    resumed, repeated = virtex(*command, LOWER), virtex(*command)
    assert [stage["name"] for stage in resumed.json["stages"]] == [each["name"] for each in first]
    assert {stage["status"] for stage in repeated.json["stages"]} == {"cached"}
    assert "to 4 at step 2" in repeated.err

    root = folder(virtex, first[2]["name"]).record().about["data"]
    alone = virtex(
        *("transfer", "voc07", "--recipe", "smoke", "--local", "--json", "data.image_size=32"),
        *("--backbone", first[1]["name"], "--data", root),
    )
    assert alone.json["name"] == first[2]["name"]


@pytest.mark.slow
def test_a_sweep_resumes_its_failed_trial_and_keeps_the_finished_one(virtex):
    def statuses(finished):
        return [trial["status"] for trial in json.loads(finished.out)["trials"]]

    command = ("sweep", "depth", *QUICK, "study.tasks=[]")
    assert statuses(virtex(*command)) == ["failed", "done"]
    resumed = virtex(*command, LOWER)
    assert statuses(resumed) == ["done", "cached"] and "checkpoint at step 2" in resumed.err
    assert statuses(virtex(*command)) == statuses(virtex(*command, LOWER)) == ["cached"] * 2
    assert (len(names(virtex, "sweep")), len(names(virtex, "pretrain"))) == (1, 2)
