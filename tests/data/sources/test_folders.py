import json
import shutil

import pytest

from pipeline.data.sources.readers import open_images
from pipeline.io.storage import Location
from tests.support.sources import pairs, picture, write_files, write_tar

LITTER = {".DS_Store": b"\0", "x/._a.jpg": b"\0", "__MACOSX/a.txt": b"\0", "x/Thumbs.db": b"\0"}


def metadata(**captions):
    return "".join(
        json.dumps({"file_name": f"{name}.jpg", "text": text}) + "\n"
        for name, text in captions.items()
    )


def test_a_tree_with_caption_files(shard, tmp_path):
    files = {
        "a.png": picture(0),
        "a.caption": "A dog\n",
        "b.jpg": picture(1),
        "b.jpg.CAPTION": "A cat",
    }
    assert shard(write_files(tmp_path / "tree", files), name="only").json["rejected"] == 0
    assert shard.captions("only") == {0: ["A dog"], 1: ["A cat"]}
    write_files(tmp_path / "tree", {"a.txt": "dog, grass"})
    assert shard(tmp_path / "tree").json["rejected_captions"] == 1
    assert shard.captions() == {0: ["dog, grass"], 1: ["A cat"]}
    assert list(shard.rejected("caption")) == ["a.caption"]


def test_a_tree_keeps_the_identity_that_datasets_have_stored(tmp_path):
    def identity(files):
        return open_images([Location.parse(write_files(tmp_path, files))])[0].identity

    files = {
        "a.jpg": "",
        "a.txt": "A dog",
        "b.jpg": "",
        "b.txt": "\u200b",
        "c.jpg": "",
        "d.txt": "x",
    }
    assert identity(files | {"a.caption": "unused", "e.caption": "no image"}) == "03fb81017d660799"
    assert identity({"c.caption": "A cat"}) != identity({"c.caption": "A cow"})


def test_a_tree_with_txt_files(shard, tmp_path):
    files = {
        "x/a.jpg": picture(0),
        "x/a.txt": "\ufeffA dog\nin two lines\r\n  \r\n",
        "y/a.JPG": picture(1),
        "y/a.TXT": "A cat",
        "y/v1.2 cafe\u0301.jpeg": picture(2),
        "y/v1.2 café.txt": "A café",
        "y/v1.3.jpg": picture(3),
        "y/v1.3.jpg.txt": "A bird",
        "y/v1.3.png": picture(4),
        "empty.jpg": picture(5),
        "empty.txt": "\n",
        "latin.jpg": picture(6),
        "latin.txt": "café".encode("cp1252"),
        "phone.heic": b"ftypheic",
        "phone.txt": "A fish",
        "README.txt": "My photos",
    }
    root = write_files(tmp_path / "tree", files | LITTER)
    (root / "x/loop").symlink_to(root)
    result = shard(root).json["splits"]["train"]
    assert (result["given"], result["images"], result["rejected"]) == (8, 6, 2)
    assert shard.captions() == {
        0: ["A dog\nin two lines"],
        1: ["A cat"],
        2: ["A café"],
        3: ["A bird"],
        4: [],
        5: [],
    }
    assert set(shard.rejected()) == {"latin.jpg", "phone.heic"}
    assert "latin.txt" in shard.rejected()["latin.jpg"]
    assert set(shard.rejected("caption")) == {"README.txt", "empty.jpg"}


def test_a_tree_is_known_by_its_captions_wherever_it_lies(shard, tmp_path):
    assert shard(write_files(tmp_path / "tree", pairs(range(3)))).json
    copy = shutil.copytree(tmp_path / "tree", tmp_path / "copy")
    assert shard(copy).json
    (copy / "001.txt").write_text("picture 9")
    assert "--name" in shard(copy).refusal


def test_a_hugging_face_folder_keeps_images_without_a_row(shard, photos):
    write_files(photos, {"metadata.jsonl": metadata(a="A dog", b=["A cat", "It naps"])} | LITTER)
    assert shard(photos).json["splits"]["train"]["given"] == 3
    assert shard.captions() == {0: ["A dog"], 1: ["A cat", "It naps"], 2: []}


def test_split_folders_become_splits(shard, tmp_path):
    files = {
        "README.md": "A card",
        "scripts/make.py": "",
        "test/test_make.py": "",
        "data/__pycache__/make.pyc": "",
        "data/train/one/metadata.jsonl": metadata(a="A dog"),
        "data/train/one/a.jpg": picture(0),
        "data/train/two/metadata.csv": "file_name,caption\na.jpg,A cat\n",
        "data/train/two/a.jpg": picture(1),
        "data/validation/metadata.jsonl": metadata(a="A bird"),
        "data/validation/a.jpg": picture(2),
    }
    root = write_files(tmp_path / "root", files)
    assert "--split" in shard(root, "--only", root / "README.md").refusal
    assert shard(root).json["rejected"] == 0
    assert shard.captions() == {0: ["A dog"], 1: ["A cat"]}
    assert shard.captions(split="val") == {2: ["A bird"]}
    assert list(shard(root, "--split", "validation", name="one").json["splits"]) == ["val"]
    write_files(root, {"data/test/a.jpg": picture()})
    assert shard(root).json["splits"]["test"]["uncaptioned"] == 1
    write_files(root, {"data/test/metadata.jsonl": "{"})
    assert "--split" in shard(root).refusal


@pytest.mark.parametrize("stray", ["logo.jpg", "more/a.jpg", "valid/a.jpg"])
def test_split_folders_beside_other_images_stay_apart(shard, tmp_path, stray):
    root = write_files(tmp_path / "root", {stray: picture(), stray[:-3] + "txt": "stray"})
    write_files(root / "train", pairs([1]))
    write_files(root / "val", pairs([2]))
    assert shard(root).json["rejected"] == 0
    expected = [{1}, {0, 2}] if stray.startswith("valid") else [{0, 1}, {2}]
    assert [set(shard.captions(split=name)) for name in ("train", "val")] == expected


def test_one_metadata_file_for_all_split_folders_keeps_them_apart(shard, tmp_path):
    files = {"train/a.jpg": picture(0), "dev/b.jpg": picture(1)}
    files["metadata.jsonl"] = metadata(**{"train/a": "A dog", "dev/b": "A cat"})
    assert shard(write_files(tmp_path / "root", files)).json["rejected"] == 0
    assert (shard.captions(), shard.captions(split="val")) == ({0: ["A dog"]}, {1: ["A cat"]})


def test_a_metadata_file_may_have_a_split_column(shard, table, photos):
    table("file_name,text,split\na.jpg,A dog,train\nb.jpg,A cat,valid\n", "metadata.csv")
    assert shard(photos).json["rejected"] == 0
    assert (shard.captions(), shard.captions(split="val")) == (
        {0: ["A dog"], 2: []},
        {1: ["A cat"]},
    )


def test_a_folder_is_read_by_its_tables_as_they_are_by_themselves(shard, table, photos):
    train = table("image,caption\na.jpg,A dog\n", "train.csv")
    val = table("image,caption\nb.jpg,A cat\n", "dev.csv")
    assert shard(photos).json == shard(train, val).json
    assert (shard.captions(), shard.captions(split="val")) == ({0: ["A dog"]}, {1: ["A cat"]})
    assert list(shard(train, val, "--split", "val", name="one").json["splits"]) == ["val"]
    assert shard.captions("one", "val") == {1: ["A cat"]}


def test_split_folders_may_have_their_tables_beside_them(shard, tmp_path):
    files = {"train/a.jpg": picture(0), "val/a.jpg": picture(1)}
    files |= {f"{name}.csv": f"image,caption\na.jpg,In {name}" for name in ("train", "val")}
    assert shard(write_files(tmp_path / "root", files)).json["rejected"] == 0
    assert (shard.captions(), shard.captions(split="val")) == ({0: ["In train"]}, {1: ["In val"]})


def test_tars_are_divided_by_their_names(shard, tmp_path):
    for number, name in enumerate(["train-0", "train-1", "validation-0", "test-0"]):
        write_tar(tmp_path / f"web/{name}.tar", pairs([number]))
    assert shard(tmp_path / "web").json == shard(tmp_path / "*/*.tar").json
    found = [set(shard.captions(split=name)) for name in ("train", "val", "test")]
    assert found == [{0, 1}, {2}, {3}]
    assert shard(tmp_path / "web", "--split", "train", name="one").json
    assert set(shard.captions("one")) == {0, 1}
    sources = tmp_path / "web/train-*.tar", write_files(tmp_path / "tree", pairs([4]))
    assert shard(*sources, "--split", "extra", name="two").json
    assert set(shard.captions("two", "extra")) == {0, 1, 4}


def test_a_folder_above_the_sources_names_no_split(shard, tmp_path):
    roots = [write_files(tmp_path / name, pairs([n])) for n, name in enumerate(["dev/a", "data/b"])]
    assert list(shard(*roots).json["splits"]) == ["train"]


@pytest.mark.parametrize("flag", ["--images", "--caption-column"])
def test_a_flag_without_a_use_is_refused(shard, tmp_path, flag):
    root = write_files(tmp_path / "tree", pairs(range(2)))
    assert flag in shard(root, flag, root).refusal


@pytest.mark.parametrize("given", ["", "data/train", "data/train/metadata.jsonl"])
@pytest.mark.parametrize("start", ["train/", "data/train/", "./train/"])
def test_metadata_may_name_its_images_from_a_folder_above(shard, tmp_path, start, given):
    rows = metadata(**{f"{start}a": "A dog", f"{start}b": "A cat"})
    files = {"a.jpg": picture(0), "b.jpg": picture(1), "metadata.jsonl": rows}
    write_files(tmp_path / "root/data/train", files)
    assert shard(tmp_path / "root" / given).json["splits"]["train"]["given"] == 2
    assert shard.captions() == {0: ["A dog"], 1: ["A cat"]}


@pytest.mark.parametrize(
    "boxes",
    [
        "0 0.458333 0.468750 0.291667 0.25\r\n1 .5 .5 1e-2 0.1 0.93\r\n",
        "2 0.1 0.1 0.2 0.1 0.2 0.3 0.1 0.3",
        "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59",
        "imagesource:GoogleEarth\ngsd:0.14\n10 10 20 10 20 20 10 20 plane 0",
    ],
    ids=["yolo", "polygons", "kitti", "dota"],
)
def test_files_of_boxes_are_no_captions(shard, tmp_path, boxes):
    files = pairs(range(3)) | {"000.txt": boxes, "001.txt": "", "002.txt": "", "classes.txt": "a"}
    for source in (write_files(tmp_path / "tree", files), write_tar(tmp_path / "t.tar", files)):
        assert "000.jpg" in shard(source).refusal
    assert shard(write_files(tmp_path / "tree", pairs([1, 2]))).json["rejected"] == 0
