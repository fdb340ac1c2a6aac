"""Runs on a cluster whose autoscaler has started no node yet, as under KubeRay."""

import json

import pytest

from tests.support.command import Virtex
from tests.support.runs import RUN, assert_same, folder, has_traceback
from tests.support.servers import autoscaling_cluster

pytestmark = pytest.mark.slow

LIMITS = "VIRTEX_AUTOSCALER_LIMITS"


@pytest.fixture
def scaling(tmp_path):
    with autoscaling_cluster(tmp_path, most_nodes=2) as env:
        yield Virtex(tmp_path / "store", env)


def test_a_run_gets_the_nodes_that_it_asks_for_within_the_limits(scaling):
    assert LIMITS in scaling.start(*RUN, "cluster.workers=2").finish(300).refusal
    scaling.env[LIMITS] = "CPU=2"
    assert "cluster.workers" in scaling.start(*RUN, "cluster.workers=3").finish(300).refusal
    finished = scaling.start(*RUN, "cluster.workers=2").finish(300)
    assert finished.json["workers"] == 2
    assert "for 2 workers" in finished.err
    assert not has_traceback(finished), finished.err


def test_a_run_that_is_told_to_wait_needs_to_know_what_the_nodes_will_have(scaling):
    waiting = *RUN, "--name", "r", "cluster.autoscaling=true"
    assert LIMITS in scaling.start(*waiting).finish(300).refusal
    scaling.env[LIMITS] = "CPU=2"
    assert scaling.start(*waiting).finish(300).json["workers"] == 1
    scaling.env["OMP_NUM_THREADS"] = "1"  # as many threads as the worker had
    assert scaling.start(*RUN, "--name", "whole", "--local").finish(300).json
    assert_same(folder(scaling, "r"), folder(scaling, "whole"))


def test_a_study_without_settings_gets_nodes_for_its_stages(scaling):
    scaling.env[LIMITS] = "CPU=2"
    study = "run", "--recipe", "smoke", "study.tasks=[voc07]", "study.baselines=[]"
    finished = scaling.start(*study).finish(600)
    assert finished.status == 0, finished.err
    assert {run["status"] for run in scaling("status", "--json").json["runs"]} == {"done"}


def test_the_doctor_brings_up_the_gpus_that_it_is_to_check(tmp_path):
    with autoscaling_cluster(tmp_path, most_nodes=1, gpus=1) as env:
        virtex = Virtex(tmp_path / "store", env | {LIMITS: "GPU=1"})
        assert "--gpus" in virtex.start("doctor", "--gpus", 2).finish(300).refusal
        finished = virtex.start("doctor", "--gpus", 1, "--json").finish(300)
    failed = [c["check"] for c in json.loads(finished.out)["checks"] if c["status"] == "failed"]
    assert failed == ["gpus"], "the new node offers a GPU that does not exist"
