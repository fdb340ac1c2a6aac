"""Which images pretraining validates on: random ones that it does not train on."""

from collections import Counter
from dataclasses import replace

import pytest

from pipeline.config import Config, DataConfig
from pipeline.data.shards import read
from pipeline.io.storage import Location
from pipeline.train.corpus import open_corpus
from tests.support.sources import noise, pairs, write_files, write_tar


def corpus(shard, name="d", **data):
    return open_corpus(shard.dataset(name), Config(data=replace(DataConfig(), **data)))


def texts(subset):
    return sorted(caption for row in subset.index_rows() for caption in row["captions"])


def captioned(seeds):
    """Files or members. Each image's caption is its seed, so that copies can be told."""
    return {
        f"{n:03d}.{ending}": content
        for n, seed in enumerate(seeds)
        for ending, content in (("bmp", noise(seed)), ("txt", str(seed)))
    }


@pytest.fixture
def by_class(tmp_path):
    """Writes a tar of 20 images for each class. A seed's hundreds are its class."""

    def write(classes):
        for label in classes:
            seeds = range(100 * label, 100 * label + 20)
            write_tar(tmp_path / f"web/{label}.tar", captioned(seeds))
        return tmp_path / "web"

    return write


@pytest.mark.parametrize("write", [write_files, write_tar])
def test_copies_stay_on_one_side(shard, tmp_path, write):
    source = write(tmp_path / ("t.tar" if write is write_tar else "t"), captioned([*range(20)] * 3))
    assert shard(source).json
    for at_least, held in ((1, 3), (300, 12)):
        found = corpus(shard, min_held_out=at_least)
        assert (len(found.train), len(found.val)) == (60 - held, held)
        assert set(texts(found.train)).isdisjoint(texts(found.val))


def test_a_placeholder_does_not_fill_the_hold_out(shard, tmp_path):
    assert shard(write_files(tmp_path / "t", captioned([*range(1, 41), *[0] * 40]))).json
    held = texts(corpus(shard, min_held_out=300).val)
    assert held and "0" not in held


def test_the_hold_out_of_sorted_tars_is_random_and_stays(shard, by_class, tmp_path):
    assert shard(by_class(range(5))).json
    small, large = (texts(corpus(shard, min_held_out=n).val) for n in (1, 300))
    counts = Counter(int(seed) // 100 for seed in large)
    assert (len(small), len(large), len(counts)) == (2, 20, 5) and max(counts.values()) < 10
    assert set(small) < set(large)
    more = write_files(tmp_path / "more", captioned([900, 901, *map(int, large)]))
    assert shard(more, "--extend", "d", name="grown").json
    grown = corpus(shard, "grown", min_held_out=300)
    assert (texts(grown.val), len(grown.train)) == (large, 82)
    assert shard(by_class([5]), name="again").json
    assert len(set(texts(corpus(shard, "again", min_held_out=300).val)) & set(large)) >= 15


def test_the_reads_do_not_grow_with_the_dataset(shard, by_class, monkeypatch):
    assert shard(by_class(range(10))).json
    monkeypatch.setattr(read, "HOLD_OUT_TARS", 2)
    monkeypatch.setattr(read, "MOST_HELD_OUT", 8)
    names, read_bytes = set(), Location.read_bytes
    monkeypatch.setattr(Location, "read_bytes", lambda f: names.add(f.name) or read_bytes(f))
    assert len(open_corpus(shard.dataset(), Config(), searched=40).val) == 4
    assert len(names - {"manifest.json"}) <= 4


def test_validation_downloads_no_whole_tar(shard, by_class, tmp_path, monkeypatch):
    monkeypatch.setenv("VIRTEX_CACHE", str(tmp_path / "cache"))
    remote = Location.parse(f"memory://{tmp_path.name}")
    for tar in by_class(range(5)).iterdir():
        (remote / tar.name).upload(tar)
    assert shard(remote).json
    reader = read.Reader(corpus(shard).val, DataConfig())
    assert [reader.file(n) for n in (0, 1)] == [noise(int(reader[n].captions[0])) for n in (0, 1)]
    assert not list((tmp_path / "cache/shards").glob("[0-9]*"))
    remote.delete_folder()


@pytest.mark.parametrize("sizes", [(None, None), (32, None), (None, 32), (32, 36)])
def test_validation_images_that_are_in_training_are_not_scored(shard, tmp_path, sizes):
    numbers = {"train": range(0, 24, 4), "val": [0, 4, 40, 44]}
    for (split, own), size in zip(numbers.items(), sizes, strict=True):
        flags = "--split", split, *(("--size", size) if size else ())
        assert shard(write_files(tmp_path / split, pairs(own)), *flags).json
    found = corpus(shard)
    assert (len(found.train), texts(found.val)) == (6, ["picture 40", "picture 44"])


def test_a_validation_split_within_training_gives_way_to_a_hold_out(shard, tmp_path):
    write_files(tmp_path / "root/train", captioned(range(10)))
    write_files(tmp_path / "root/val", captioned(range(3)))
    assert shard(tmp_path / "root").json
    found = corpus(shard)
    assert len(found.val) == 1 and sorted(texts(found.train) + texts(found.val)) == list(
        "0123456789"
    )


def test_no_dataset_of_a_mixture_trains_on_the_hold_out(shard, tmp_path):
    for name, count in (("d", 5), ("web", 9)):
        assert shard(write_files(tmp_path / name, captioned(range(count))), name=name).json
    found = corpus(shard, dataset="d:1,web:1")
    assert len(found.train) == 4 + 8 and texts(found.val)[0] not in texts(found.train)


def test_an_image_without_a_caption_is_neither_scored_nor_a_copy_of_one_that_is(shard, tmp_path):
    bare = {f"bare{seed}.bmp": noise(seed) for seed in range(20)}
    assert shard(write_files(tmp_path / "t", captioned(range(10)) | bare), "--shard-size", 7).json
    found = corpus(shard, min_held_out=300)
    assert (len(texts(found.train)), len(texts(found.val)), texts(found.uncaptioned)) == (8, 2, [])
    assert (len(found.train), len(found.val), len(found.uncaptioned)) == (8, 2, 18)
