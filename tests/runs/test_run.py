"""Opening a run, also one that an earlier release stored. tests/releases has whole stores."""

import json

import pytest

from pipeline.config import Config
from pipeline.errors import DamagedError, UsageError
from pipeline.io.storage import Location
from pipeline.recipes.keys import PRETRAIN, settings_of
from pipeline.runs.identity import Experiment, finished_result, start_inputs, write_run_record
from pipeline.runs.migrations import migrate
from pipeline.runs.run import Run
from tests.support.disk import stored

OLD_RECORD = {
    "format_version": 1,
    "uid": "abc",
    "task": "imagenet",
    "recipe": "demo",
    "settings": {"data.image_size": 64},
    "inputs": {"data": "names and sizes"},
    "about": {"data": "sftp://me:hunter2@host.org/images"},
    "steps": 2,
    "code_version": "0.1.0",
    "started": 1.0,
}


@pytest.fixture
def started(run):
    write_run_record(Experiment(PRETRAIN, "paper", Config(), {"train": "a"}), run, 2, {})
    return run


def test_a_run_opens_by_its_name_or_its_folder(started, tmp_path):
    elsewhere = Location.parse(tmp_path / "another storage")
    assert Run.open(started.storage, "run") == started
    assert Run.open(elsewhere, str(started.location)).record() == started.record()
    assert Run.find(elsewhere, "run") is None and Run.find(elsewhere, str(tmp_path)) is None
    with pytest.raises(UsageError, match='"run"'):
        Run.open(started.storage, "ru")
    assert started.record().config == Config()


def test_finished_names_the_task_or_the_file_that_is_wrong(started):
    with pytest.raises(UsageError, match="not finished"):
        started.finished()
    result = started.write_result({"step": 2})
    assert started.finished(started.config, tasks=[PRETRAIN]) == (started.record(), result)
    with pytest.raises(UsageError, match="voc07"):
        started.finished(tasks=["voc07"], to="classify")
    with pytest.raises(UsageError, match=r"model\.safetensors"):
        started.finished(started.model)


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        ({"format_version": 3}, UsageError, "version 3"),
        ({"format_version": None}, DamagedError, "run.json"),
        ({"settings": []}, DamagedError, "settings"),
        ({"settings": {"data.unknown": 1}}, UsageError, "unknown"),
    ],
)
def test_a_damaged_or_later_record_is_refused(run, change, error, named):
    run.record_file.write_json(OLD_RECORD | change)
    with pytest.raises(error, match=named):
        assert run.record().config


def test_an_old_run_opens_without_its_secrets_and_stays_as_it_is(run):
    run.record_file.write_json(OLD_RECORD)
    run.result_file.write_json({"format_version": 1, "step": 2, "backbone_step": 1})
    run.config.write_bytes(b"format_version: 1\nprobe: {data: 'sftp://me:hunter2@host.org/a'}")
    before = stored(run.location.path)
    record, result = run.finished()
    assert record.about == {"data": "sftp://host.org/images", "value_range": [0, 65535]}
    assert record.config.data.image_size == 64 and result["model_step"] == 1
    assert "sftp://host.org/a" in run.config_text()
    assert start_inputs(run) == {"start_uid": "abc"}
    assert stored(run.location.path) == before


def test_an_old_result_is_not_returned_for_a_new_command(run):
    run.record_file.write_json(OLD_RECORD)
    run.result_file.write_json({"format_version": 1, "step": 2})
    with pytest.raises(UsageError, match="virtex delete run run"):
        finished_result(Experiment("imagenet", "demo", Config(), {"data": "content"}), run)


def test_old_splits_are_told_apart_by_their_files_in_either_layout():
    def content(shards, **more):
        split = {"classes": [], "shards": shards, **more}
        new = migrate("manifest", {"format_version": 2, "splits": {"train": split}}, "")
        assert migrate("manifest", json.loads(json.dumps(new)), "") == new
        return new["splits"]["train"]["content"], new["splits"]["train"]["surveyed"]

    first, second = (content([{"sha256": tar, "index": {"sha256": "i"}}]) for tar in "ab")
    assert first == content({"sha256": ["a"], "index": {"sha256": ["i"]}}) != second
    assert not first[1] and content([], content="known") == ("known", True)


@pytest.mark.parametrize("header", [{"backbone": "resnet18"}, {"model": {"backbone": "resnet18"}}])
def test_old_weights_get_a_spec_and_newer_ones_keep_theirs(header):
    old, spec = {"format_version": 1, **header}, {"architecture": "resnet18", "image_size": 64}
    assert migrate("weights", old, "")["spec"] == {"architecture": "resnet18"}
    assert migrate("weights", old | {"spec": spec}, "")["spec"] == spec


def test_only_a_runs_own_config_turns_off_the_settings_that_came_later():
    listed = {k: v for k, v in settings_of(Config(), PRETRAIN).items() if "adapt." not in k}
    assert migrate("recipe", {"format_version": 1, **listed}, "")["adapt.align"] == 0
    assert "adapt.align" not in migrate("recipe", {"format_version": 1, "optim": {"lr": 1}}, "")
