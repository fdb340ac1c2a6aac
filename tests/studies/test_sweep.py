import errno
import json

import pytest
from mlflow import MlflowClient

from pipeline.io.storage import Location
from pipeline.pretrain import worker as pretrain
from pipeline.runs.run import Run

QUICK = "--recipe", "smoke", "--json", "train.steps=2", "caption.previews=0"
NO_PROBES = "study.tasks=[]"


@pytest.fixture
def sweep_file(tmp_path):
    def write(text):
        (tmp_path / "mine.yaml").write_text(text)
        return tmp_path / "mine.yaml"

    return write


def statuses(result):
    return [trial["status"] for trial in result["trials"]]


def finished_runs(virtex):
    runs = Run.all(Location.parse(virtex.storage))
    return {run.name: result for run in runs if (result := run.result())}


def test_trials_are_children_with_flat_parameters_and_their_probes_scores(virtex):
    arguments = "sweep", "width", "--local", "study.tasks=imagenet", *QUICK
    result = virtex(*arguments).json
    assert [trial["overrides"] for trial in result["trials"]] == [
        {"model.width": 64},
        {"model.width": 128},
    ]
    for trial in result["trials"]:
        tracked = MlflowClient().get_run(finished_runs(virtex)[trial["name"]]["mlflow_run_id"]).data
        assert tracked.tags["mlflow.parentRunId"] == result["mlflow_run_id"]
        assert tracked.params["model.width"] == str(trial["overrides"]["model.width"])
        for name in ("val_loss", "imagenet_top1"):
            assert tracked.metrics[name] == trial["metrics"][name]
    assert statuses(virtex(*arguments).json) == ["cached", "cached"]


def test_a_failed_trial_leaves_the_rest_and_alone_runs_again(virtex, monkeypatch):
    arguments, save = ("sweep", "depth", "--local", NO_PROBES, *QUICK), pretrain.save_model

    def full_disk_for_the_first(model, config, file):
        if config.depth == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(model, config, file)

    with monkeypatch.context() as patch:
        patch.setattr(pretrain, "save_model", full_disk_for_the_first)
        finished = virtex(*arguments)
    assert (finished.status, statuses(json.loads(finished.out))) == (1, ["failed", "done"])
    assert "disk" in finished.err
    assert statuses(virtex(*arguments).json) == ["done", "cached"]


def test_bad_sweeps_are_refused_before_any_trial(virtex, sweep_file):
    assert '"width"' in virtex("sweep", "wdth", *QUICK).refusal
    assert "model.width" in virtex("sweep", "width", "model.width=64", *QUICK).refusal
    last_is_bad = sweep_file("grid: {model.width: [64, 100]}")
    assert "model.width" in virtex("sweep", last_is_bad, *QUICK).refusal
    assert "probe.data" in virtex("sweep", sweep_file("seeds: [1]\nasha: true"), *QUICK).refusal
    assert not (virtex.storage / "runs").exists()


@pytest.mark.cluster
def test_a_trial_runs_through_ray_tune(on_cluster, sweep_file):
    result = on_cluster.start("sweep", sweep_file("seeds: [3]"), NO_PROBES, *QUICK).finish().json
    assert statuses(result) == ["done"] and result["trials"][0]["metrics"]["val_loss"] > 0


@pytest.mark.slow
def test_a_killed_sweep_resumes_without_repeating_a_finished_trial(on_cluster, sweep_file):
    arguments = "sweep", sweep_file("seeds: [0, 1, 2]"), NO_PROBES, *QUICK
    started = on_cluster.start(*arguments)
    started.until(lambda: finished_runs(on_cluster))
    started.kill()
    earlier = finished_runs(on_cluster)
    trials = on_cluster.start(*arguments).finish().json["trials"]
    assert {trial["name"] for trial in trials if trial["status"] == "cached"} >= set(earlier)
    assert {trial["status"] for trial in trials} == {"cached", "done"}
    assert earlier.items() <= finished_runs(on_cluster).items()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "trials"),
    [("objective", 5), ("backbone", 2), ("width", 2), ("depth", 2), ("data-efficiency", 6)],
)
def test_a_built_in_sweep_completes_on_ray(virtex, name, trials):
    result = virtex.start("sweep", name, "--recipe", "smoke", "--json").finish().json
    assert statuses(result) == ["done"] * trials
    for trial in result["trials"]:
        assert set(trial["metrics"]) >= {"val_loss", "voc07_mAP", "imagenet_top1"}


@pytest.mark.slow
def test_asha_stops_the_trial_that_does_not_learn(virtex, sweep_file, scenes):
    file = sweep_file(
        "trials: [{optim.backbone_lr: 0.001}, {optim.backbone_lr: 0}]\n"
        "asha: {grace: 2, reduction_factor: 2}\n"
    )
    probe = f"probe.data={scenes('imagenet', 200)}", "probe.every=20"
    one_at_a_time = "cluster.workers=2", "train.steps=200"
    finished = virtex.start("sweep", file, "--json", NO_PROBES, *probe, *one_at_a_time).finish()
    assert [trial["stopped_early"] for trial in finished.json["trials"]] == [False, True]
