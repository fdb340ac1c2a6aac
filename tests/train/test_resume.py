"""A run that is killed and repeated ends as one that never was."""

import uuid

import pytest

from pipeline.runs.folder import RunFolder
from pipeline.storage import Location
from pipeline.train.checkpoints import Checkpoints
from tests.support.command import Virtex

# The paper's optimiser, with checkpoints that fall between Lookahead's synchronisations.
RUN = (
    *("pretrain", "--recipe", "smoke", "--json", "optim.name=sgd", "optim.lookahead_steps=5"),
    *("train.steps=24", "train.checkpoint_every=7", "train.keep_checkpoints=2"),
    *("data.image_size=32", "caption.previews=0"),
)


def folder(virtex, name):
    return RunFolder(Location.parse(virtex.storage), name)


def assert_same(run, whole):
    assert [row["step"] for row in run.rows()] == list(range(1, 25))
    assert [row["loss"] for row in run.rows()] == [row["loss"] for row in whole.rows()]
    assert run.model.read_bytes() == whole.model.read_bytes()


def kill_and_repeat(virtex, *more):
    run = folder(virtex, "killed")
    started = virtex.start(*RUN, "--name", run.name, *more)
    started.until(lambda: Checkpoints(run.checkpoints).steps())
    started.kill()
    assert not run.result()
    repeated = virtex.start(*RUN, "--name", run.name, *more).finish()
    assert repeated.json["step"] == 24 and "Resuming from the checkpoint" in repeated.err
    return run


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    virtex = Virtex(tmp_path_factory.mktemp("whole"))
    assert virtex.start(*RUN, "--name", "whole", "--local").finish().json
    return folder(virtex, "whole")


def test_one_worker_resumes_exactly_with_any_loader_processes(virtex, whole):
    from mlflow import MlflowClient

    run = kill_and_repeat(virtex, "--local", "data.loader_workers=2")
    assert_same(run, whole)
    assert Checkpoints(run.checkpoints).steps() == [21, 24]
    curve = MlflowClient().get_metric_history(run.result()["mlflow_run_id"], "loss")
    assert sorted(point.step for point in curve) == list(range(1, 25))


@pytest.mark.slow
def test_two_workers_resume_exactly(on_cluster):
    arguments = *RUN, "--name", "whole", "cluster.workers=2"
    assert on_cluster.start(*arguments).finish().json["workers"] == 2
    assert_same(kill_and_repeat(on_cluster, "cluster.workers=2"), folder(on_cluster, "whole"))


def test_a_damaged_checkpoint_gives_way_to_the_one_before(virtex, whole):
    run = folder(virtex, uuid.uuid4().hex)
    for name in whole.location.files():
        if name not in ("result.json", "model.safetensors"):
            (run.location / name).write_bytes((whole.location / name).read_bytes())
    newest = run.checkpoints / "step-000000024.safetensors"
    newest.write_bytes(newest.read_bytes()[:-1] + b"!")
    finished = virtex.start(*RUN, "--name", run.name, "--local").finish()
    assert "fails its checksum" in finished.err and "at step 21" in finished.err
    assert_same(run, whole)
