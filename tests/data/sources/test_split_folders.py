"""Splits stay apart wherever their folders lie, and whichever source names them."""

import pytest

from pipeline.data.sources.readers import open_images
from tests.support.sources import noise, write_files

SPLITS = ["train"] * 4 + ["val"] * 2 + ["test"]
COUNTS = {"train": 4, "val": 2, "test": 1}


def counts(source, need, **options):
    return {each.name: len(each.samples()) for each in open_images([str(source)], need, **options)}


def written(root, pattern):
    paths = [pattern.format(n=n, split=s, label="ab"[n % 2]) for n, s in enumerate(SPLITS)]
    write_files(root, {path: noise(n) for n, path in enumerate(paths)})
    return paths


def table(file, paths, column="other", cells=SPLITS):
    rows = (f"{path},A dog.,{'ab'[n % 2]},{cells[n]}\n" for n, path in enumerate(paths))
    file.write_text(f"image,caption,label,{column}\n{''.join(rows)}")
    return file


@pytest.mark.parametrize("need", ["captions", "labels"])
@pytest.mark.parametrize("folder", ["{split}", "images/{split}", "x/y/{split}2014/{label}"])
@pytest.mark.parametrize("start", ["", "./", "/", "{root}/"])
def test_a_table_and_its_folder_give_the_same_splits(tmp_path, need, folder, start):
    root = tmp_path / "dev"
    paths = [start.format(root=root) + path for path in written(root, folder + "/{n}.bmp")]
    file = table(root / "all.csv", paths)
    assert counts(file, need) == counts(root, need) == COUNTS
    assert counts(file, need, split="mine") == {"mine": 7}
    assert counts(file.rename(root / "train.csv"), need) == {"train": 7}


@pytest.mark.parametrize("need", ["captions", "labels"])
def test_the_splits_may_lie_inside_the_class_folders(tmp_path, need):
    written(tmp_path, "{label}/{split}/{n}.bmp")
    assert counts(tmp_path, need) == COUNTS


def test_caption_files_may_lie_in_the_folder_that_an_archive_unpacks_to(tmp_path):
    for path in written(tmp_path, "birds/{split}/{n}.bmp"):
        (tmp_path / path).with_suffix(".txt").write_text("A dog.")
    assert counts(tmp_path, "captions") == COUNTS


@pytest.mark.parametrize("need", ["captions", "labels"])
@pytest.mark.parametrize("column", ["phase", "data set", "data_split"])
def test_other_names_of_the_split_column(tmp_path, need, column):
    cells = [split.replace("val", "validate") for split in SPLITS]
    file = table(tmp_path / "all.csv", written(tmp_path, "{n}.bmp"), column, cells)
    assert counts(file, need) == COUNTS


def test_a_folder_may_have_one_tar_for_each_split(tmp_path):
    write_files(tmp_path, {"x-train-0.tar": b"", "x-test-0.tar": b""})
    found = {each.name: [tar.label for tar in each.tars] for each in open_images([str(tmp_path)])}
    assert found == {"train": ["x-train-0.tar"], "test": ["x-test-0.tar"]}
