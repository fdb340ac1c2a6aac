import io
import json
import shutil

import pytest
import webdataset
from PIL import Image

from pipeline.data.shards import packing
from tests.support.sources import pairs, picture, write_files, write_tar

CAPTIONS = "annotations/captions_train2017.json"


@pytest.fixture
def coco(scenes, tmp_path):
    return shutil.copytree(scenes("coco", 64), tmp_path / "coco")


def samples(virtex, split="train"):
    paths = sorted(map(str, (virtex.storage / "datasets/d").glob(f"{split}-*.tar")))
    return list(webdataset.WebDataset(paths, shardshuffle=False))


def rejected(virtex):
    lines = (virtex.storage / "datasets/d/rejected.jsonl").read_text().splitlines()
    return {row["source"]: row["reason"] for row in map(json.loads, lines)}


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def test_plain_webdataset_reads_real_coco_byte_for_byte(virtex, shard, real_data):
    root = real_data("coco")
    result = shard(root, "--shard-size", 50).json
    assert (result["splits"]["train"]["images"], result["splits"]["val"]["images"]) == (130, 211)
    assert (result["splits"]["train"]["shards"], result["rejected"]) == (3, 0)
    described = [json.loads(sample["json"]) for sample in samples(virtex)]
    for sample, about in zip(samples(virtex), described, strict=True):
        assert sample["jpg"] == (root / "train2017" / about["source"]).read_bytes()
        assert sample["txt"].decode() == about["captions"][0]
    names = [about["source"] for about in described]
    assert len(set(names)) == 130 and names != sorted(names)
    captions = json.loads((root / CAPTIONS).read_text())["annotations"]
    stored = [caption for about in described for caption in about["captions"]]
    assert sorted(stored) == sorted(each["caption"] for each in captions)
    assert any("person" in about["categories"] for about in described)


def test_a_size_shrinks_the_images(virtex, shard, coco):
    assert shard(coco, "--size", 48).json
    assert {Image.open(io.BytesIO(s["jpg"])).size for s in samples(virtex)} == {(48, 48)}


def test_an_image_is_stored_under_its_true_type(virtex, shard, coco):
    Image.new("P", (40, 40)).save(coco / "train2017/000000000001.jpg", "PNG")
    assert shard(coco).json["rejected"] == 0
    assert sum("png" in sample for sample in samples(virtex)) == 1


def test_bad_images_are_listed_and_counted(virtex, shard, coco):
    missing, cut, text = sorted((coco / "train2017").iterdir())[:3]
    missing.unlink()
    cut.write_bytes(cut.read_bytes()[:-200])
    text.write_text("<html>404</html>")
    result = shard(coco).json
    assert (result["splits"]["train"]["images"], result["rejected"]) == (61, 3)
    assert set(rejected(virtex)) == {missing.name, cut.name, text.name}
    assert len(set(rejected(virtex).values())) == 3


def test_empty_captions_and_unknown_ids_are_listed(virtex, shard, coco):
    def spoil(content):
        for each in content["annotations"][:6]:  # all five of the first image, one of the second
            each["caption"] = " "
        content["annotations"].append({"image_id": 999, "caption": "of nothing"})

    edit(coco / CAPTIONS, spoil)
    result = shard(coco).json
    assert result["splits"]["train"]["captions"] == 64 * 5 - 6
    assert (result["rejected"], result["rejected_captions"]) == (1, 6)
    assert set(rejected(virtex)) == {"000000000001.jpg", "000000000002.jpg", "image id 999"}


@pytest.mark.parametrize(
    ("lost", "more", "fails"),
    [(20, [], False), (21, [], True), (21, ["--max-rejected", 0.4], False)],
)
def test_rejects_fail_the_command_past_both_limits(virtex, shard, coco, lost, more, fails):
    for image in sorted((coco / "train2017").iterdir())[:lost]:
        image.unlink()
    finished = shard(coco, *more)
    assert (virtex.storage / "datasets/d/manifest.json").exists() != fails
    assert len(rejected(virtex)) == lost
    if fails:
        assert "21 of 64" in finished.refusal and "--max-rejected" in finished.refusal


@pytest.mark.parametrize(
    ("lost", "more", "status"),
    [(12, [], 0), (13, [], 2), (20, [], 2), (20, ["--max-rejected", 0.8], 0)],
)
def test_losing_most_of_a_small_source_fails(shard, tmp_path, lost, more, status):
    files = pairs(range(25)) | {f"{n:03d}.jpg": "<html>" for n in range(lost)}
    assert shard(write_files(tmp_path / "in", files), *more).status == status


def test_mended_images_are_taken_in_at_the_repeat(shard, coco, scenes):
    for image in sorted((coco / "train2017").iterdir())[:30]:
        image.unlink()
    assert shard(coco).refusal
    shutil.copytree(scenes("coco", 64), coco, dirs_exist_ok=True)
    assert shard(coco).json["rejected"] == 0


@pytest.mark.parametrize("flags", [(), ("--size", 32), ("--drop-duplicates",), ("--extend", "v1")])
@pytest.mark.parametrize("damage", [None, picture(0)[:-9]], ids=["missing", "cut"])
def test_a_repaired_image_comes_in_at_the_repeat(shard, tmp_path, flags, damage):
    assert shard(write_files(tmp_path / "old", pairs([50, 51])), name="v1").json
    source = write_files(tmp_path / "in", pairs(range(0, 12, 4)) | {"000.jpg": damage or ""})
    if not damage:
        (source / "000.jpg").unlink()
    assert shard(source, *flags).json == shard(source, *flags).json
    write_files(source, {"000.jpg": picture(0), "004.jpg": picture(5)})
    assert "--name" in shard(source, *flags).refusal
    write_files(source, {"004.jpg": picture(4)})
    assert shard(source, *flags).json["splits"] == shard(source, *flags, name="new").json["splits"]
    now, new = shard.dataset(), shard.dataset("new")
    assert now.splits()["train"].key == new.splits()["train"].key and not shard.rejected()
    assert list(shard.samples()) == list(shard.samples("new"))
    assert len(now.location.files()) == len(new.location.files())


def test_a_repaired_tar_comes_in_unless_another_dataset_needs_the_old_split(
    virtex, shard, tmp_path
):
    tar = write_tar(tmp_path / "t.tar", pairs(range(3)) | {"000.jpg": "<html>"})
    assert shard(tar).json["rejected"] == 1
    assert shard(write_files(tmp_path / "new", pairs([5])), "--extend", "d", name="grown").json
    write_tar(tar, pairs(range(3)))
    assert '"grown"' in shard(tar).refusal
    assert virtex("delete", "dataset", "grown", "--yes").status == 0
    assert shard(tar).json["rejected"] == 0 and set(shard.captions()) == {0, 1, 2}


@pytest.mark.parametrize("flags", [(), ("--size", 48), ("--drop-duplicates",)])
def test_a_split_without_a_content_hash_is_compared_by_its_files(shard, coco, flags):
    arguments = coco, "--split", "train", *flags
    first, file = shard(*arguments).json, shard.dataset().location / "manifest.json"
    stored = file.read_json()
    stored["splits"]["train"]["content"] = None
    file.write_json(stored)
    assert shard(*arguments).json == first
    assert shard(coco, "--split", "val").json
    assert file.read_json()["splits"]["train"] == stored["splits"]["train"]
    shutil.copy(*sorted((coco / "train2017").iterdir())[:2])
    assert shard(*arguments).status == 2


def test_an_interrupted_run_continues_to_the_same_dataset(virtex, shard, coco, monkeypatch):
    write, written = packing.WriteJob.build, []

    def interrupted_once(plan, path):
        written.append(plan.stem)
        if len(written) == 3:
            raise KeyboardInterrupt
        return write(plan, path)

    monkeypatch.setattr(packing.WriteJob, "build", interrupted_once)
    arguments = coco, "--split", "train", "--shard-size", 16
    assert shard(*arguments).status == 1
    assert "unfinished" in virtex("pretrain", "--data", "d", "--local").refusal
    assert shard(*arguments).json
    assert [stem[-1] for stem in written] == list("01223")
    assert virtex("shard", *arguments, "--name", "whole", "--local").status == 0
    resumed, whole = (
        {file.name: file.read_bytes() for file in (virtex.storage / "datasets" / name).iterdir()}
        for name in ("d", "whole")
    )
    assert resumed == whole


def test_lone_files_become_splits_and_a_split_never_changes(shard, coco, tmp_path):
    file = shutil.copy(coco / CAPTIONS, tmp_path / "mine.json")
    assert "--images" in shard(file).refusal
    assert list(shard(file, "--images", coco / "train2017").json["splits"]) == ["train"]
    val = coco / "annotations/captions_val2017.json"
    assert "virtex delete dataset d" in shard(val).refusal
    assert list(shard(val, "--split", "val").json["splits"]) == ["train", "val"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('{"images": [', "line 1"),
        ("[]", 'no list "images"'),
        ('{"images": [{"id": 1}], "annotations": []}', 'images[0] has no "file_name"'),
        ('{"images": [], "annotations": []}', "lists no images"),
    ],
)
def test_a_bad_captions_file_is_named(shard, coco, content, said):
    (coco / CAPTIONS).write_text(content)
    message = shard(coco).refusal
    assert said in message and "captions_train2017.json" in message


def test_a_wrong_root_says_what_was_expected(shard, tmp_path):
    assert "annotations/captions_train2017.json" in shard(tmp_path).refusal


def test_absolute_names_and_lists_of_captions(virtex, shard, coco, tmp_path):
    image = next((coco / "train2017").iterdir())
    content = {
        "images": [{"id": "a", "file_name": str(image)}],
        "annotations": [{"image_id": "a", "caption": ["one", "two"]}],
    }
    (tmp_path / "mine.json").write_text(json.dumps(content))
    assert shard(tmp_path / "mine.json").json["rejected"] == 0
    (sample,) = samples(virtex)
    assert sample["jpg"] == image.read_bytes()
    assert json.loads(sample["json"])["captions"] == ["one", "two"]
