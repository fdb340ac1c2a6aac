"""A run's files, lost or damaged from outside. Each remedy is followed."""

import re
import shutil

import pytest

from tests.support.runs import RUN, assert_same, folder


@pytest.fixture
def copy(virtex, undisturbed):
    shutil.copytree(undisturbed.storage.path, virtex.storage)
    return folder(virtex, "whole")


def test_a_torn_row_of_metrics_is_named_and_hides_no_other_run(virtex, copy, undisturbed):
    shutil.copytree(copy.location.path, folder(virtex, "other").location.path)
    (copy.location / "result.json").delete()
    rows = copy.metrics.read_bytes()
    copy.metrics.write_bytes(rows + b'{"step": 1')
    listed = {run["name"]: run["status"] for run in virtex("status", "--json").json["runs"]}
    assert listed == {"other": "done", "whole": "unreadable"}
    failed = virtex(*RUN, "--name", "whole", "--local")
    assert failed.status == 1 and re.search(r"metrics\.jsonl.*\b25\b", failed.err)
    assert "Traceback" not in failed.err and "MLflow" not in failed.err
    copy.metrics.write_bytes(rows)
    assert virtex(*RUN, "--name", "whole", "--local").json
    assert_same(copy, undisturbed)


def test_a_lost_backbone_is_written_again_from_the_checkpoint(virtex, copy, undisturbed, tmp_path):
    assert "result.json" not in virtex(*RUN, "--name", "whole", "--local").err
    copy.backbone.delete()
    assert "result.json" in virtex(*RUN, "--name", "whole", "--local").err
    export = "export", "whole", tmp_path / "out.pth", "--format", "torchvision"
    assert "result.json" in virtex(*export).refusal
    (copy.location / "result.json").delete()
    assert virtex(*RUN, "--name", "whole", "--local").json
    assert copy.backbone.read_bytes() == undisturbed.backbone.read_bytes()
