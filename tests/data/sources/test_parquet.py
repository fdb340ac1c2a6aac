"""Parquet with the images inside, and several sources in one command."""

import io
import json
import shutil
import uuid

import pyarrow
import pyarrow.parquet
import pytest

from pipeline.config import DataConfig
from pipeline.data.shards import packing, staging
from pipeline.data.shards.read import Reader
from pipeline.data.sources import parquet
from pipeline.io import storage
from pipeline.io.storage import Location
from tests.support.command import Virtex
from tests.support.sources import Sharding, noise, pairs, picture, write_files, write_tar


def encode(rows, group=4, **options):
    content = io.BytesIO()
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, content, row_group_size=group, **options)
    return content.getvalue()


def row(number, path="same.jpg", **others):
    return {"image": {"bytes": picture(number), "path": path}, "text": f"picture {number}"} | others


def pictures(numbers):
    return encode([row(number) for number in numbers])


def captions_of(numbers):
    return {number: [f"picture {number}"] for number in numbers}


def stored_files(shard, name):
    folder = shard.dataset(name).location
    return {path: (folder / path).read_bytes() for path in folder.files()}


@pytest.fixture
def hub(tmp_path):
    files = {
        "README.md": "A card",
        "teaser.jpg": picture(99),
        "data/train-00000-of-00002.parquet": pictures(range(10)),
        "data/train-00001-of-00002.parquet": pictures(range(10, 20)),
        "data/validation-00000-of-00001.parquet": pictures([20, 21]),
        "data/test-00000-of-00001.parquet": pictures([22]),
    }
    return write_files(tmp_path / "hub", files)


def test_a_folder_a_pattern_and_a_list_give_the_same_splits(shard, hub):
    assert shard(hub).json["rejected"] == 0
    for split, numbers in {"train": range(20), "val": (20, 21), "test": (22,)}.items():
        assert shard.captions(split=split) == captions_of(numbers)
    for source in ([hub / "**/*.parquet"], [hub / "data/{t,v}*"], (hub / "data").iterdir()):
        assert shard(*source).json
    assert list(shard(hub, "--split", "validation", name="one").json["splits"]) == ["val"]
    assert "*.parquet" in shard(hub / "*.parquet").refusal
    assert "--images" in shard(hub, "--images", hub).refusal
    assert not shard.dataset().staging.is_folder()


@pytest.mark.parametrize(
    ("paths", "splits"),
    [
        (["test.parquet"], {"train"}),
        (["validation-00000-of-00001.parquet"], {"val"}),
        (["train/0.parquet", "validation/0.parquet", "more.parquet"], {"train", "val"}),
        (["en/partial-train/0000.parquet", "en/test/0000.parquet"], {"train", "test"}),
        (["restval-00000-of-00001.parquet", "x-00000-of-00001.parquet"], {"train", "x"}),
        (["part-00000-of-00002.parquet", "part-00001-of-00002.parquet"], {"train"}),
    ],
)
def test_the_paths_name_the_splits(shard, tmp_path, paths, splits):
    root = write_files(tmp_path / "set", {path: pictures([n]) for n, path in enumerate(paths)})
    found = shard(root if len(paths) > 1 else root / paths[0]).json["splits"]
    assert set(found) == splits and sum(each["images"] for each in found.values()) == len(paths)


ANSWER = [{"role": "user", "content": "What?"}, {"role": "assistant", "content": "picture 0"}]


@pytest.mark.parametrize(
    "record",
    [
        {"url": "https://x.invalid/1", "caption": "picture 0", "md5": b"1", "jpg": picture()},
        {"images": [{"bytes": picture(), "path": None}], "messages": ANSWER},
        {"filename": "gone.jpg", "image": row(0)["image"], "sentences": [{"raw": "picture 0"}]},
        {"image": {"bytes": None, "path": "a.jpg"}, "text": "picture 0"},
        {"file_name": "a.jpg", "image": row(5)["image"], "text": "picture 0"},
    ],
    ids=["img2dataset", "messages", "a stale name", "only a path", "a name, as before"],
)
def test_the_image_column_is_found(shard, photos, record):
    cell = pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()})
    table = pyarrow.Table.from_pylist([record])
    if "image" in record:
        table = table.drop("image").append_column("image", pyarrow.array([record["image"]], cell))
    pyarrow.parquet.write_table(table, photos / "t.parquet")
    assert shard(photos / "t.parquet").json
    assert shard.captions() == captions_of([0])


def test_two_image_columns_need_a_choice(shard, table):
    file = table(encode([{"a": row(0)["image"], "b": row(1)["image"], "text": "x"}]), "t.parquet")
    assert "--image-column" in shard(file).refusal
    assert shard(file, "--image-column", "b").json
    assert shard.captions() == {1: ["x"]}


def test_rows_are_shuffled_across_row_groups_and_files(shard, hub):
    assert shard(hub, "--shard-size", 5).json["splits"]["train"]["shards"] == 4
    numbers = list(shard.captions())
    assert all(min(numbers[n : n + 10]) < 10 <= max(numbers[n : n + 10]) for n in (0, 10))


def test_rows_with_one_name_and_the_same_bytes_are_one_image(shard, tmp_path):
    first, second = [row(0), row(1, None)], [row(0, text="again"), row(1, None)]
    root = write_files(tmp_path / "set", {"a.parquet": encode(first), "b.parquet": encode(second)})
    assert shard(root).json["splits"]["train"]["images"] == 3
    assert shard.samples()["a.parquet/1/same.jpg"].captions == ["picture 0", "again"]


def test_filters_and_rejects_work_as_for_files(shard, table):
    rows = [row(0), row(0, "copy.jpg"), row(1, text=" "), row(2, text="x"), row(3), row(4), row(5)]
    rows[4]["image"], rows[5]["image"]["bytes"] = None, b"<html>"
    rows[6]["image"]["bytes"] = picture(size=(9, 9))
    flags = "--drop-duplicates", "--min-side", 20, "--min-caption-length", 2
    result = shard(table(encode(rows), "t.parquet"), *flags).json["splits"]["train"]
    assert (result["given"], result["images"], result["uncaptioned"]) == (7, 2, 1)
    assert [took["images"] for took in result["filtered"].values()] == [1, 1, 1]
    assert {"t.parquet/5", "t.parquet/6/same.jpg"} < set(shard.rejected())
    assert "t.parquet row 3" in shard.rejected("caption")["t.parquet/3/same.jpg"]


def test_only_takes_the_listed_names(shard, table):
    file = table(encode([row(n, f"{n}.jpg") for n in range(3)]), "t.parquet")
    assert shard(file, "--only", table("1.jpg\n7.jpg\n", "only.txt")).json["rejected"] == 1
    assert shard.captions() == captions_of([1])


def test_a_split_column_divides_the_rows(shard, table):
    rows = [row(n, split=name) for n, name in enumerate(["val", *["train"] * 6, None])]
    arguments = table(encode(rows), "t.parquet"), "--split-column", "split"
    assert shard(*arguments).json["rejected"] == 1
    assert shard.captions() == captions_of(range(1, 7))
    assert shard.captions(split="val") == captions_of([0])
    assert shard(*arguments).json["rejected"] == 1
    assert list(shard(*arguments, "--split", "val", name="one").json["splits"]) == ["val"]


def test_identity_is_the_rows_and_not_the_file(shard, tmp_path):
    def repeat(rows, name, group=4):
        return shard(write_files(tmp_path, {name: encode(rows, group)}) / name)

    rows = [row(n) for n in range(6)]
    assert repeat(rows, "a.parquet").json == repeat(rows, "moved/b.parquet", group=2).json
    for changed in (row(5, text="edited"), row(6, text="picture 5")):
        assert "--name" in repeat([*rows[:5], changed], "a.parquet").refusal


def test_a_damaged_file_is_named(shard, hub):
    file = hub / "data/train-00001-of-00002.parquet"
    whole = file.read_bytes()
    for content in (whole[:-20], whole[:4] + bytes(200) + whole[204:]):
        file.write_bytes(content)
        assert str(file) in shard(hub).refusal


def test_an_interrupted_command_reads_no_row_group_again(shard, hub, monkeypatch):
    monkeypatch.setattr(parquet, "ROWS_PER_PACK", 4)
    arguments = hub, "--split", "train", "--shard-size", 5
    images, write, read, written = parquet.ParquetPack.images, packing.WriteJob.build, [], []

    def reading(pack):
        if len(read) == 2 and not written:
            written.append("stopped")
            raise KeyboardInterrupt
        read.append((pack.label, pack.groups))
        return images(pack)

    def writing(job, path):
        written.append(job.stem)
        if len(written) == 3:
            raise KeyboardInterrupt
        return write(job, path)

    monkeypatch.setattr(parquet.ParquetPack, "images", reading)
    monkeypatch.setattr(packing.WriteJob, "build", writing)
    assert [shard(*arguments).status for _ in range(4)] == [1, 1, 0, 0]
    assert len(read) == len(set(read)) == 6 and len(written) == 6
    assert shard(*arguments, name="whole").json
    assert stored_files(shard, "d") == stored_files(shard, "whole")


def test_a_file_edited_between_two_attempts_is_read_again(shard, table, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Location, "delete_folder", interrupt)  # after every shard is written
        assert shard(table(pictures(range(3)), "t.parquet")).status == 1
    assert shard(table(encode([row(0), row(1), row(2, text="edited")]), "t.parquet")).json
    assert shard.captions()[2] == ["edited"]


def test_a_damaged_staging_file_is_never_stored(shard, table, monkeypatch):
    entries = staging.StageJob.staged_entries

    def damaging(job):
        (job.folder / f"{job.stem}.images").write_bytes(picture(1) * 2)
        return entries(job)

    monkeypatch.setattr(staging.StageJob, "staged_entries", damaging)
    finished = shard(table(pictures([0]), "t.parquet"))
    assert finished.status == 1 and "is damaged" in finished.err


def test_a_remote_file_is_downloaded_about_once(shard, monkeypatch):
    rows = [{"image": noise(n), "text": f"picture {n}"} for n in range(400)]
    file, fetched = Location.parse(f"memory://{uuid.uuid4().hex}/t.parquet"), []
    file.write_bytes(encode(rows, group=20, write_statistics=False))
    fetch = storage._RemoteReader._fetch_range

    def counting(reader, start, end):
        fetched.append(len(content := fetch(reader, start, end)))
        return content

    monkeypatch.setattr(storage._RemoteReader, "_fetch_range", counting)
    monkeypatch.setattr(parquet, "ROWS_PER_PACK", 200)
    assert shard(file, "--shard-size", 20).json["splits"]["train"]["images"] == 400
    assert 1 <= sum(fetched) / file.size() < 1.5  # the rest is the footer, which each reader needs
    file.delete()


def test_files_as_the_datasets_library_writes_them(shard, tmp_path):
    image = pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()})
    fields = {"image": image, "caption": pyarrow.list_(pyarrow.string()), "split": pyarrow.string()}
    features = {"huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})}
    splits = {"train": (0, 1, 2), "validation": (3,)}
    (tmp_path / "hub/data").mkdir(parents=True)
    for name, numbers in splits.items():
        rows = [row(n, f"{n}.jpg", caption=[f"picture {n}", "again"], split=name) for n in numbers]
        table = pyarrow.Table.from_pylist(rows, pyarrow.schema(fields, features))
        file = tmp_path / f"hub/data/{name}-00000-of-00001-4f0a9c.parquet"
        pyarrow.parquet.write_table(table, file, row_group_size=2)
    assert shard(tmp_path / "hub").json["rejected"] == 0
    for split, numbers in zip(("train", "val"), splits.values(), strict=True):
        stored = shard.subset(split=split).index_rows()
        assert {r["source"].rpartition("/")[2]: (r["size"], r["captions"]) for r in stored} == {
            f"{n}.jpg": (len(picture(n)), [f"picture {n}", "again"]) for n in numbers
        }


@pytest.fixture
def sources(tmp_path, hub):
    """Four kinds with 30 training pictures. The table and the tree have the same file names."""
    write_files(
        tmp_path / "list", {"023.jpg": picture(30), "t.csv": "image,text\n023.jpg,picture 30"}
    )
    write_files(tmp_path / "tree", pairs(range(23, 28)))
    write_tar(tmp_path / "web/0.tar", pairs(range(31, 35)), "w:gz")
    return [tmp_path / "list/t.csv", hub, tmp_path / "tree", tmp_path / "web/*.tar"]


MIXED = [*range(20), *range(23, 28), *range(30, 35)]


def stored_captions(shard):
    reader = Reader(shard.subset(), DataConfig())
    return sorted(
        (s.image.width - 40, s.captions) for s in map(reader.__getitem__, range(len(reader.subset)))
    )


def test_sources_of_any_kind_make_one_dataset(shard, sources, tmp_path):
    assert set(shard(*sources, "--images", tmp_path / "list").json["splits"]) == {
        "train",
        "val",
        "test",
    }
    assert stored_captions(shard) == list(captions_of(MIXED).items())
    moved = [shutil.move(tmp_path / name, tmp_path / f"{name}2") for name in ("tree", "web")]
    assert "Sharded before" in shard(*sources[:2], *moved).err
    (tmp_path / "list/023.jpg").write_bytes(picture(23))
    (tmp_path / "tree2/023.jpg").write_bytes(picture(30))
    assert "--name" in shard(*sources[:2], *moved).refusal


def test_two_tables_of_one_folder_describe_the_same_images(shard, table):
    first = table("image,caption\na.jpg,A dog\n")
    second = table(json.dumps([{"image": f"{n}.jpg", "text": n} for n in "ab"]), "more.json")
    assert shard(first, second, first).json
    assert shard.captions() == {0: ["A dog", "a"], 1: ["b"]}


def test_a_flag_that_no_source_uses_is_refused(shard, sources, tmp_path):
    assert "--images" in shard(*sources[1:], "--images", tmp_path).refusal


def test_folders_of_tars_are_still_indexed_where_they_lie(shard, tmp_path):
    folders = [write_tar(tmp_path / f"week{n}/0.tar", pairs([n])).parent for n in (0, 1)]
    assert shard(*folders).json
    assert shard.captions() == captions_of([0, 1])
    assert not any(name.endswith(".tar") for name in shard.dataset().location.names())


@pytest.mark.cluster
def test_on_a_cluster_from_object_storage(on_cluster, bucket, shard, sources, tmp_path):
    root = Location.parse(f"{bucket}/{uuid.uuid4().hex}")
    for name in Location.parse(tmp_path).files():
        (root / name).upload(tmp_path / name)
    remote = Sharding(Virtex(on_cluster.storage))
    assert remote(root / "tree", name="old").json
    paths = root / "hub/data/*.parquet", root / "web", root / "list/*.csv"
    flags = "--name", "d", "--extend", "old", "--shard-size", 8, "--json"
    assert on_cluster.start("shard", *paths, *flags).finish().json["rejected"] == 0
    assert stored_captions(remote) == list(captions_of(MIXED).items())
    assert not remote.dataset().staging.names()
