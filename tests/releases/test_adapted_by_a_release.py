"""A run of release 0.2.0's `adapt`, which had no text encoder, still works."""

import json

import pytest

from tests.releases.conftest import Release, check_out
from tests.support.command import Virtex
from tests.support.runs import folder
from tests.support.timm_models import timm_folder

pytestmark = pytest.mark.usefixtures("untracked")


def test_it_searches_captions_and_trains_on_as_it_did(tmp_path, tmp_path_factory, scenes):
    release = Release(check_out("caed34c", tmp_path_factory.mktemp("code")), tmp_path / "s", {}, {})
    timm_folder(tmp_path / "start", "efficientnet")
    images, run = scenes("coco", 64) / "val2017", ("--name", "old", "--local", "--json")
    settings = "data.generated_scenes=64", "data.image_size=32", "train.steps=4"
    adapt = "pretrain", "--recipe", "adapt", f"init.backbone={tmp_path / 'start'}", *settings, *run
    uses = ("search", "old", "a circle", images, "--json"), ("caption", "old", images, "--json")
    written = release.start(adapt, *uses).finish()
    assert written.status == 0, written.err
    trained, *outputs = map(json.loads, written.out.splitlines())

    virtex = Virtex(release.storage)
    assert [virtex(*each).json for each in uses] == outputs
    old = folder(virtex, "old")
    recipe, weights = ("pretrain", "--recipe", old.config.path), old.model.read_bytes()
    assert virtex(*recipe, *run).json == trained

    (old.location / "result.json").delete()  # as if it had been killed before its first checkpoint
    old.checkpoints.delete_folder()
    assert virtex(*recipe, *run).json["step"] == 4 and old.model.read_bytes() == weights
    longer = virtex(*recipe, "--name", "longer", "--local", "--json", "init.continue_run=old")
    assert longer.json["step"] == 4
