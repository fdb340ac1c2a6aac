"""A user's own small captions file, from sharding to a score."""

import json
import shutil

import pytest

from tests.support.command import names_all

IDS = {"0001.jpg": 2, "0002.jpg": 1, "dog.jpg": "x"}


@pytest.fixture(scope="module")
def annotations(pretrained, scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    for name, image in zip(IDS, sorted((scenes("coco", 64) / "train2017").iterdir()), strict=False):
        shutil.copy(image, folder / name)
    captions = [{"image_id": key, "caption": "Ένας σκύλος " * 40} for key in IDS.values()]
    content = {
        "images": [{"id": key, "file_name": name} for name, key in IDS.items()],
        "annotations": [*captions, {"image_id": 1, "caption": None}],
    }
    (folder / "own.json").write_text(json.dumps(content))
    assert pretrained("shard", folder / "own.json", "--name", "own", "--local").status == 0
    return folder / "own.json"


def test_captions_keep_the_annotations_ids_and_are_scored_against_them(pretrained, annotations):
    out = annotations.with_name("results.json")
    rows = pretrained("caption", "base", "--data", "own", "--out", out, "--json").json["captions"]
    assert {row["image"]: row["image_id"] for row in rows} == IDS
    scored = pretrained("score", out, annotations, "--json")
    assert scored.json["images"] == 3 and "null caption" in scored.err


def test_fine_tuning_says_what_text_is_lost(pretrained, annotations):
    settings = "init.run=base", "train.steps=1", "caption.previews=0"
    finished = pretrained(
        "pretrain", "--recipe", "smoke", "--data", "own", "--local", "--json", *settings
    )
    assert names_all(finished.err, "100%", "init.backbone")
    assert names_all(finished.err, "100%", "data.max_tokens", 30)
    assert names_all(finished.err, "val_retrieval", 10)
    assert set(finished.json["metrics"]) == {"loss", "val_loss"}, "one image cannot be shuffled"
