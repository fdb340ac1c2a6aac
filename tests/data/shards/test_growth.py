"""`virtex shard --extend`: a dataset made of another plus new sources."""

import shutil
from dataclasses import replace

import pytest

from pipeline.config import Config, DataConfig
from pipeline.data.images import training_views
from pipeline.data.images.decoding import decode
from pipeline.data.shards import packing
from pipeline.data.shards.read import Reader
from pipeline.io.storage import Location
from pipeline.train.corpus import open_corpus
from tests.support.command import Virtex
from tests.support.sources import (
    Sharding,
    assert_ramp,
    deep_ramp,
    pairs,
    picture,
    write_files,
    write_tar,
)

pytestmark = pytest.mark.usefixtures("untracked")

ONE_STEP = (
    *("pretrain", "--recipe", "smoke", "--local", "--json", "train.steps=1"),
    *("data.image_size=32", "caption.previews=0", "data.loader_workers=0"),
)


@pytest.fixture
def week(tmp_path):
    """Writes a folder with these pictures."""
    return lambda numbers: write_files(
        tmp_path / f"from-{min(numbers)}-{len(numbers)}", pairs(numbers)
    )


def numbers_in(subset):
    """The pictures, each checked against its caption."""
    samples = list(map(Reader(subset, DataConfig()).__getitem__, range(len(subset))))
    assert all(each.captions == [f"picture {each.image.width - 40}"] for each in samples)
    return sorted(each.image.width - 40 for each in samples)


def corpus(shard, name, **data):
    found = open_corpus(shard.dataset(name), Config(data=replace(DataConfig(), **data)))
    return numbers_in(found.train), numbers_in(found.val)


def files_of(shard, name):
    folder = shard.virtex.storage / "datasets" / name
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def datasets(virtex):
    return {each["name"]: each for each in virtex("status", "--json").json["datasets"]}


def test_a_chain_copies_nothing_and_keeps_the_validation_split(shard, virtex, week):
    assert shard(week(range(6)), name="v1").json
    assert shard(week([50, 51]), "--split", "val", name="v1").json
    before = files_of(shard, "v1")
    assert shard(week([6, 7]), "--extend", "v1", name="v2").json
    result = shard(week([8]), "--extend", "v2", name="v3").json
    train = result["splits"]["train"]
    assert (result["extends"], train["images"], train["inherited"]) == ("v2", 9, 8)
    assert corpus(shard, "v3") == (list(range(9)), [50, 51])
    assert files_of(shard, "v1") == before
    assert sum(name.endswith(".tar") for name in files_of(shard, "v3")) == 1
    v1, v2, v3 = (shard.dataset(name).splits() for name in ("v1", "v2", "v3"))
    assert v1["val"].content == v3["val"].content and v2["train"].content != v3["train"].content
    assert datasets(virtex)["v3"]["needs"] == ["v1", "v2"]
    assert "needs v1, v2" in virtex("status").out


@pytest.mark.parametrize("at_least", [1, 300])
def test_the_hold_out_of_any_recipe_stays_the_first_datasets(shard, week, at_least):
    assert shard(week(range(20)), "--shard-size", 3, name="v1").json
    _, held_out = corpus(shard, "v1", min_held_out=at_least)
    assert shard(week(range(20, 90)), "--extend", "v1", name="v2").json
    assert shard(week([90, *held_out]), "--extend", "v2", name="v3").json
    train, val = corpus(shard, "v3", min_held_out=at_least)
    assert val == held_out and train == sorted(set(range(91)) - set(val))


def test_the_model_sees_old_and_new_images_and_no_validation_image(
    shard, virtex, week, tmp_path, monkeypatch
):
    assert shard(write_tar(tmp_path / "web/0.tar", pairs(range(9)), "w:gz"), name="v1").json
    (held,) = corpus(shard, "v1")[1]
    assert shard(week([held, *range(9, 17)]), "--extend", "v1", name="v2").json
    read_groups, seen = training_views._read_groups, []

    def watched(*arguments):
        for group in read_groups(*arguments):
            seen.extend((decode(each.file.image).width - 40, each.file.captions) for each in group)
            yield group

    monkeypatch.setattr(training_views, "_read_groups", watched)
    arguments = *ONE_STEP, "--data", "v2", "train.batch_size=16"
    result = virtex(*arguments).json
    assert sorted(seen) == [(n, [f"picture {n}"]) for n in range(17) if n != held]
    assert corpus(shard, "v2")[1] == [held]
    shutil.rmtree(virtex.storage / "datasets/v1")
    assert virtex(*arguments).json == result
    assert '"v1"' in virtex(*arguments, "train.seed=5").refusal


@pytest.mark.parametrize(("old", "new"), [((), ()), (("--size", 32), ()), ((), ("--size", 32))])
def test_new_images_that_are_in_the_old_validation_split_are_left_out(shard, week, old, new):
    assert shard(week([0]), *old, name="v1").json
    assert shard(week([30]), *old, "--split", "val", name="v1").json
    train = shard(week([0, 9, 30]), *new, "--extend", "v1").json["splits"]["train"]
    assert (train["images"], train["filtered"]["validation"]["images"]) == (3, 1)
    assert '"val"' in shard.rejected()["030.jpg"]


def test_a_split_named_dev_is_kept_out_of_training_too(shard, week):
    assert shard(week(range(4)), name="v1").json
    splits = shard.dataset("v1").splits()
    assert shard(week([30]), "--split", "x", name="v1").json
    shard.dataset("v1").write_manifest(splits | {"dev": shard.dataset("v1").splits()["x"]})
    assert shard(week([9, 30]), "--extend", "v1").json
    assert list(shard.rejected()) == ["030.jpg"]


def test_duplicates_of_the_base_are_dropped_on_request(shard, week):
    assert shard(week(range(4)), name="v1").json
    flags = "--extend", "v1", "--drop-duplicates"
    filtered = shard(week(range(6)), *flags).json["splits"]["train"]["filtered"]
    assert (filtered["duplicates"]["images"], filtered["validation"]["images"]) == (3, 1)
    assert numbers_in(shard.subset()) == list(range(6))
    assert "4 of 4" in shard(week(range(4)), *flags, name="same").refusal


def test_new_validation_images_are_kept_apart(shard, week, tmp_path):
    assert shard(week(range(4)), name="v1").json
    write_files(tmp_path / "root/train", pairs([4]))
    write_files(tmp_path / "root/val", pairs([5]))
    finished = shard(tmp_path / "root", "--extend", "v1", name="v2")
    assert list(finished.json["splits"]) == ["train", "val-v2"]
    assert "data.val_split=val-v2" in finished.err
    assert corpus(shard, "v2")[1] == corpus(shard, "v1")[1]


def test_a_repeat_resumes_and_then_changes_nothing(shard, week, monkeypatch):
    assert shard(week(range(4)), name="v1").json
    write, written = packing.WriteJob.build, []

    def interrupted_once(job, path):
        written.append(job.stem[-1])
        if len(written) == 2:
            raise KeyboardInterrupt
        return write(job, path)

    monkeypatch.setattr(packing.WriteJob, "build", interrupted_once)
    arguments = week(range(10)), "--extend", "v1", "--shard-size", 4
    assert shard(*arguments).status == 1
    result = shard(*arguments).json
    assert written == list("0112")
    assert shard(*arguments, name="whole").json
    assert files_of(shard, "d") == files_of(shard, "whole")
    assert shard(week([50]), "--split", "val", name="v1").json
    assert shard(*arguments).json == result


def test_a_wrong_base_is_refused(shard, week):
    source = week([7])
    assert shard(week([0, 1]), name="v1").json and shard(week([2, 3]), name="other").json
    assert shard(source, "--extend", "v1").json
    assert 'no dataset "v0"' in shard(source, "--extend", "v0", name="x").refusal
    assert "another --name" in shard(source, "--extend", "v1", name="v1").refusal
    assert '"other"' in shard(source, "--extend", "v1", name="other").refusal
    assert "--extend v1" in shard(source, "--extend", "other").refusal
    assert "--extend v1" in shard(source, "--split", "val").refusal
    assert "virtex delete dataset d" in shard(week([8]), "--extend", "v1").refusal


def test_a_replaced_base_is_never_read_and_a_restored_one_is(shard, virtex, week):
    old, new = week([0, 1]), week([2])
    assert shard(old, name="v1").json and shard(new, "--extend", "v1").json
    shutil.rmtree(virtex.storage / "datasets/v1")
    assert shard(week([5, 6]), name="v1").json
    for finished in (
        virtex(*ONE_STEP, "--data", "d"),
        shard(new, "--extend", "v1"),
        shard(week([3]), "--extend", "d", name="v3"),
    ):
        assert '"v1"' in finished.refusal
    assert datasets(virtex)["d"]["status"] == "broken"
    shutil.rmtree(virtex.storage / "datasets/v1")
    assert shard(old, name="v1").json
    assert numbers_in(shard.subset()) == [0, 1, 2]


def test_the_storage_and_the_bases_tars_can_move(shard, virtex, week, tmp_path):
    tar = write_tar(tmp_path / "here/0.tar", pairs(range(3)))
    assert shard(tar, name="v1").json
    assert shard(write_tar(tmp_path / "new/0.tar", pairs([3])), "--extend", "v1").json
    moved = Sharding(Virtex(shutil.move(virtex.storage, tmp_path / "moved")))
    tar = shutil.move(tar, tmp_path / "0.tar")
    assert "--name v1" in moved.virtex(*ONE_STEP, "--data", "d").err
    assert moved(tar, name="v1").json
    assert numbers_in(moved.subset()) == [0, 1, 2, 3]
    write_files(tmp_path, {"0.tar": tar.read_bytes().replace(picture(0), picture(0)[::-1])})
    assert '"v1"' in moved.virtex(*ONE_STEP, "--data", "d").refusal


def test_a_node_caches_a_shared_shard_once(shard, week, tmp_path):
    remote = Sharding(Virtex(f"memory://{tmp_path.name}"))
    assert remote(week([0, 1]), name="v1").json and remote(week([2]), "--extend", "v1").json
    assert numbers_in(remote.subset("v1")) == [0, 1] and numbers_in(remote.subset()) == [0, 1, 2]
    cached = [path.stat().st_size for path in (tmp_path / "cache/shards").glob("[0-9]*")]
    assert len(cached) == 4 and sum(cached) == sum(remote.subset().cached_sizes())
    Location.parse(remote.virtex.storage).delete_folder()


def test_the_bases_value_range_holds_for_the_new_images(shard, tmp_path):
    bright = write_files(tmp_path / "bright", {"a.tif": deep_ramp(4095), "a.txt": "x"})
    dim = write_files(tmp_path / "dim", {"b.tif": deep_ramp(1023), "b.txt": "y"})
    assert shard(bright, name="v1").json
    assert "[0, 4095]" in shard(dim, "--extend", "v1", "--value-range", 0, 1023).refusal
    assert shard(dim, "--extend", "v1").json["splits"]["train"]["value_range"] == [0, 4095]
    assert_ramp(shard.samples()["a.tif"].image)
    assert_ramp(shard.samples()["b.tif"].image, end=64)
