"""What `virtex transfer` reports if the backbone has seen the validation images."""

import pytest

from tests.support.colours import colour_of, pretrain, shard_colours, write_images
from tests.support.runs import folder
from tests.support.sources import write_files

pytestmark = pytest.mark.usefixtures("untracked")


def test_validation_images_that_pretraining_saw_are_counted(virtex, tmp_path):
    shard_colours(virtex, tmp_path / "source")
    pretrain(virtex, "mine", "train.steps=1")
    old = sorted((tmp_path / "source").glob("*.png"))
    new = write_images(tmp_path / "new", {"red": 2, "green": 2, "blue": 2}, seed=1)

    def transfer(name, **splits):
        files = {
            f"{split}/{colour_of(path)}/{number}.png": path.read_bytes()
            for split, paths in splits.items()
            for number, path in enumerate(paths)
        }
        data = "--data", write_files(tmp_path / name, files)
        data = *data, "--recipe=smoke"
        return virtex("transfer", "few-shot", "--backbone=mine", *data, "--local", "--json")

    seen = transfer("seen", train=new, val=old)
    count = seen.json["eval_images_seen_in_pretraining"]
    assert count == folder(virtex, "mine").result()["train_images"]
    assert "eval_images_seen_in_pretraining" not in transfer("unseen", train=old, val=new).json
