import pytest

from pipeline.data.sources.voc import read_splits
from pipeline.errors import UsageError
from pipeline.io.storage import Location
from tests.support.sources import picture, voc_export, write_files


def read(root, files):
    return read_splits([(Location.parse(write_files(root, files) / "VOC2007"), "test")])[
        0
    ].samples()


def test_exports_have_other_image_types_and_flag_values(tmp_path):
    easy = {"a.png": "Unspecified", "b.JPEG": "False", "c.1.bmp": "", "day 1/d.tif": "0.0"}
    difficult = {"e.webp": " True ", "f.jpg": "1", "g.PNG": "yes"}
    found = [
        (s.source, s.boxes.things[0].difficult)
        for s in read(tmp_path, voc_export(easy | difficult))
    ]
    assert found == [(name, name in difficult) for name in easy | difficult]


def test_an_unknown_flag_is_refused_with_its_file(tmp_path):
    with pytest.raises(UsageError, match=r"a\.xml.*<difficult>.*maybe"):
        read(tmp_path, voc_export({"a.png": "maybe"}))


def test_the_annotation_decides_between_images_of_one_name(tmp_path):
    files = voc_export({"a.png": "0"}) | {"VOC2007/JPEGImages/a.bmp": picture()}
    assert read(tmp_path, files)[0].source == "a.png"
    with pytest.raises(UsageError, match=r"a\.xml.*a\.bmp.*a\.png"):
        read(tmp_path, {"VOC2007/Annotations/a.xml": "<annotation/>"})
    assert read(tmp_path, {"VOC2007/JPEGImages/a.jpg": picture()})[0].source == "a.jpg"
