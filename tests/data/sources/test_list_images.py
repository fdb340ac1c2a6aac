"""The images that `embed`, `predict`, `search` and `caption` take, from any source."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from pipeline.data.images.decoding import BadImageError
from pipeline.data.sources.readers import list_images
from pipeline.errors import UsageError
from pipeline.io.storage import Location
from tests.support.sources import picture, write_tar

NAMES = ["b.jpg", "a.jpg"]
PICTURES = [picture(1), picture(0)]
TABLES = {
    "t.csv": "id,split\nb.jpg,val\na.jpg,train\nb.jpg,val\n",
    "t.tsv": "b.jpg\tA cat\na.jpg\tA dog\n",
    "t.jsonl": "\n".join(json.dumps({"file_name": name}) for name in NAMES),
    "list.json": json.dumps([{"image": name, "caption": "x"} for name in NAMES]),
    "coco.json": json.dumps({"images": [{"id": name, "file_name": name} for name in NAMES]}),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_each_image_once_and_in_its_order(table, name):
    samples = list_images([table(TABLES[name], name)])
    assert [(each.path, each.read()) for each in samples] == list(zip(NAMES, PICTURES, strict=True))


def test_tars_and_parquet_need_no_captions(tmp_path):
    tar = write_tar(tmp_path / "0.tar", dict(zip(NAMES, PICTURES, strict=True)))
    pyarrow.parquet.write_table(pyarrow.table({"image": PICTURES}), tmp_path / "0.parquet")
    samples = list_images([tar, tmp_path / "0.parquet"])
    assert [each.read() for each in samples] == 2 * PICTURES
    assert list(map(str, samples)) == ["0.tar/b.jpg", "0.tar/a.jpg", "0.parquet/1", "0.parquet/2"]


def test_paths_are_shown_as_they_were_given(photos, monkeypatch):
    monkeypatch.chdir(photos.parent)
    samples = list_images(["photos/c.jpg", "./photos"])
    assert [each.source for each in samples] == ["c.jpg", "a.jpg", "b.jpg", "c.jpg"]
    assert [each.path for each in samples[:2]] == ["photos/c.jpg", "./photos/a.jpg"]


def test_a_file_may_lie_at_the_top_of_a_storage():
    (file := Location.parse("memory://top-image.jpg")).write_bytes(picture(2))
    assert list_images([file.url])[0].read() == picture(2)
    file.delete()


def test_a_row_without_a_file_fails_only_when_it_is_read(table):
    _, gone = list_images([table("image\na.jpg\ngone.jpg\n")])
    with pytest.raises(BadImageError):
        gone.read()


@pytest.mark.parametrize("name", ["", "gone.jpg"])
def test_a_path_without_images_is_named(tmp_path, name):
    with pytest.raises(UsageError, match=str(tmp_path / name)):
        list_images([tmp_path / name])
