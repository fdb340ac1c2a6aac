"""What `virtex transfer` says if the settings do not suit the user's own data or backbone."""

import pytest

from tests.support.colours import colour_of, pretrain, shard_colours, write_images
from tests.support.runs import folder
from tests.support.sources import noise, write_files

pytestmark = pytest.mark.usefixtures("untracked")


def test_a_resnets_declared_size_gets_a_warning(virtex, tmp_path):
    images = {f"{label}/{n}.bmp": noise([label, n]) for label in (0, 1) for n in (0, 1)}
    command = "transfer", "few-shot", "--data", write_files(tmp_path / "data", images), "--local"
    assert virtex(*command, "--backbone=random", "--name=small", "--recipe=demo").status == 0
    command = *command, "--backbone=small", "--recipe=adapt"
    assert "add data.image_size=64" in virtex(*command).err
    chosen = virtex(*command, "data.image_size=32")
    assert chosen.status == 0 and " px" not in chosen.err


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
    assert count == folder(virtex, "mine").result()["train_images"] and "too good" in seen.err
    assert "eval_images_seen_in_pretraining" not in transfer("unseen", train=old, val=new).json
