"""Each image of a folder counts once, whatever its format, its name and the links to it."""

import csv

import numpy as np
import pytest

from pipeline.data.sources.readers import open_images
from tests.support.dicom import PATIENT, dicom
from tests.support.sources import noise, write_files

NAMES = ("a.dcm", "b.DICOM", "IM0001", "1.2.840.17", "1.2.840.18")


def scan(seed):
    return dicom(np.random.default_rng(seed).integers(0, 256, (32, 32), "uint8"))


def test_dicom_files_are_classified_and_other_files_are_listed(virtex, tmp_path):
    files = {f"scans/{name}": scan(n) for n, name in enumerate(NAMES)}
    files |= {f"photos/{n}.bmp": noise(n) for n in range(4)} | {"photos/e": scan(9)}
    others = {"photos/notes": "a text", "volumes/head.nii": "unread"}
    root = write_files(tmp_path / "d", files | others | {"scans/DICOMDIR": "", "docs/a.md": ""})
    more = "--recipe", "smoke", "--backbone", "random", "--local", "--json"
    result = virtex("transfer", "few-shot", "--data", root, *more).json
    assert (result["train_images"], result["eval_images"]) == (8, 2)
    with open(result["left_out_file"]) as file:
        assert [row[0] for row in csv.reader(file)][1:] == [str(root / name) for name in others]


def test_dicom_files_are_sharded_with_their_captions_and_without_the_patient(shard, tmp_path):
    files = {name: scan(n) for n, name in enumerate(NAMES)}
    root = write_files(tmp_path / "d", files | {f"{name}.txt": f"Of {name}" for name in NAMES})
    assert shard(root).json["splits"]["train"]["images"] == 5
    assert {n: list(s.captions) for n, s in shard.samples().items()} == {
        name: [f"Of {name}"] for name in NAMES
    }
    stored = [file for file in shard.virtex.storage.rglob("*") if file.is_file()]
    assert stored and not any(PATIENT.encode() in file.read_bytes() for file in stored)


@pytest.mark.parametrize("need", ["labels", "images", "captions"])
def test_links_to_folders_repeat_no_image(tmp_path, need):
    paths = ["d/cat/0.bmp", "d/dog/1.bmp", "elsewhere/2.bmp", "sibling/3.bmp"]
    write_files(tmp_path, {path: noise(n) for n, path in enumerate(paths)})
    links = {"all": "..", "above": "../..", "dogs": "../dog", "x": "../../elsewhere", "y": "x"}
    for name, target in links.items():
        (tmp_path / "d/cat" / name).symlink_to(target)
    (images,) = open_images([str(tmp_path / "d")], need)
    assert sorted(s.source for s in images.samples()) == ["cat/0.bmp", "cat/x/2.bmp", "dog/1.bmp"]


def test_a_split_may_consist_of_links_into_the_same_folder(tmp_path):
    write_files(tmp_path, {f"all/{name}/0.bmp": noise(n) for n, name in enumerate(("cat", "dog"))})
    (tmp_path / "train").mkdir()
    for name in ("cat", "dog"):
        (tmp_path / "train" / name).symlink_to(f"../all/{name}")
    (images,) = open_images([str(tmp_path)], "labels")
    assert [s.categories for s in images.samples()] == [("cat",), ("dog",)]
