"""Class folders and tables of labels, as people lay them out, and their hold-out."""

import json
import logging
from collections import Counter
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from pipeline.data.content import Hasher, ImageFiles
from pipeline.data.sources.labelled import LabelledDataset, class_folder_splits, dataset_name
from pipeline.data.sources.tables import read_labels
from pipeline.errors import UsageError
from pipeline.io.storage import Location
from tests.support.sources import noise, write_files

CLASSES = ("bus", "train")
# (split, label, name, content)
IMAGES = [
    ("train" if n < 5 else "val", label, f"{label}{n}.bmp", noise([len(label), n]))
    for label in CLASSES
    for n in range(7)
]


def read(root):
    return LabelledDataset.read(Location.parse(root), Hasher())


def stored(*splits):
    """What the model will see: each file's bytes with its label."""
    return sorted(
        (image.file.read_bytes(), image.label) for own in splits for image in own.samples()
    )


def wanted(*splits):
    return sorted((content, label) for split, label, _, content in IMAGES if split in splits)


def files(path):
    return {path.format(split=s, label=label, name=n): content for s, label, n, content in IMAGES}


def table(header, line, *splits):
    rows = [row for row in IMAGES if not splits or row[0] in splits]
    return "\n".join([header, *(line.format(split=s, label=c, name=n) for s, c, n, _ in rows)])


def renamed(old, new):
    return {k.replace(old, new, 1): v for k, v in files("{split}/{label}/{name}").items()}


JSON_LINE = '{{"file_name": "{name}", "label": "{label}", "split": "{split}"}}'
WITH_SPLITS = {
    "folders": files("{split}/{label}/{name}"),
    "valid": renamed("val/", "Valid/"),
    "only test": renamed("val/", "TEST/"),
    "more words": files("seg_{split}/seg_{split}/{label}/{name}") | {"seg_pred/x.bmp": noise(99)},
    "one word": files("{split}set/{label}/{name}"),
    "val and test": files("{split}/{label}/{name}") | {"test/bus/x.bmp": noise(99)},
    "unpacked archive": files("archive/{split}/{label}/day/{name}") | {"__MACOSX/a/._b.bmp": "x"},
    "beside captions": files("{split}/{label}/{name}")
    | {"train.csv": table("image,caption", "{name},a"), "labels.csv": "folder,label\nbus,a bus"},
    "split column": files("images/{name}")
    | {"labels.csv": table("Split;File Name;Class", "{split};{name};{label}")},
    "table over folders": files("batch-{split}/{name}")
    | {"a.tsv": table("My labels\n\npath\tlabel\tset", "batch-{split}/{name}\t{label}\t{split}")},
    "table over split folders": files("{split}/{name}")
    | {"labels.csv": table("image,label", "{split}/{name},{label}")},
    "json lines": files("{name}") | {"metadata.jsonl": table("", JSON_LINE)},
    "a table for each split": files("{split}/{name}")
    | {f"{s}_labels.csv": table("id,label", "{name},{label}", s) for s in ("train", "val")}
    | {"sample_submission.csv": "id,label\nx.bmp,0"},
    "a table in each split": files("{split}/{name}")
    | {f"{s}/metadata.csv": table("image,label", "{name},{label}", s) for s in ("train", "val")},
}
WITHOUT_SPLITS = {
    "folders": files("{label}/{name}"),
    "only train": files("train/{label}/{name}") | {"test/unlabelled.bmp": noise(99)},
    "beside a list of classes": files("{label}/{name}") | {"classes.csv": "id,label\n0,bus"},
    "other names": {f"{c}/{99 - n}.BMP": image for n, (_, c, _, image) in enumerate(IMAGES)},
    "table": files("images/{name}") | {"labels.csv": table("image,label", "{name},{label}")},
}


@pytest.mark.parametrize("layout", WITH_SPLITS)
def test_the_given_splits_are_kept(tmp_path, layout):
    data = read(write_files(tmp_path, WITH_SPLITS[layout]))
    assert (stored(data.train), stored(data.val)) == (wanted("train"), wanted("val"))
    assert (data.classes, data.held_out, data.left_out) == (CLASSES, False, [])
    train, val = class_folder_splits(Location.parse(tmp_path))
    assert (stored(train), stored(val), val.classes) == (wanted("train"), wanted("val"), CLASSES)


def test_every_layout_of_the_same_images_has_one_stratified_hold_out_and_identity(tmp_path):
    found = [read(write_files(tmp_path / name, own)) for name, own in WITHOUT_SPLITS.items()]
    found.append(read(tmp_path / "table/labels.csv"))
    for data in found:
        assert data.held_out and stored(data.train, data.val) == wanted("train", "val")
        assert Counter(image.label for image in data.val.samples()) == {"bus": 1, "train": 1}
        assert (stored(data.val), data.identity) == (stored(found[0].val), found[0].identity)


@pytest.mark.parametrize("change", ["pixels", "label"])
def test_another_image_or_label_is_another_identity(tmp_path, change):
    before = read(write_files(tmp_path, WITH_SPLITS["folders"])).identity
    if change == "pixels":
        (tmp_path / "train/bus/bus0.bmp").write_bytes(noise(99))
    else:
        (tmp_path / "train/bus/bus0.bmp").rename(tmp_path / "train/train/bus0.bmp")
    assert read(tmp_path).identity != before


def test_more_images_leave_most_of_the_hold_out_in_place(tmp_path):
    def held_out(count):
        own = {f"{c}/{n}.bmp": noise([len(c), n]) for c in CLASSES for n in range(count)}
        return {image.file for image in read(write_files(tmp_path, own)).val.samples()}

    before, after = held_out(50), held_out(55)
    assert (len(before), len(after)) == (20, 22) and len(before - after) <= 2


def test_copies_stay_on_one_side_and_disputed_ones_in_training(tmp_path):
    copies = files("{label}/{name}") | files("{label}/copy of {name}")
    held = read(write_files(tmp_path, copies))
    assert len(held.val.samples()) == 4 and not set(stored(held.val)) & set(stored(held.train))

    disputed = next(content for content, label in stored(held.val) if label == "bus")
    again = read(write_files(tmp_path, {"train/mislabelled.bmp": disputed}))
    assert disputed not in dict(stored(again.val))


def test_bad_rows_and_files_are_listed_and_the_rest_are_used(tmp_path):
    rows = table("image,label", "{name},{label}") + "\ngone.bmp,bus\nbad.bmp,bus\nnew.bmp,\n,,"
    data = read(write_files(tmp_path, files("{name}") | {"a.csv": rows, "bad.bmp": "text"}))
    reasons = {Path(each.source).name: each.reason for each in data.left_out}
    assert stored(data.train, data.val) == wanted("train", "val")
    assert set(reasons) == {"gone.bmp", "bad.bmp", "new.bmp"} and "line 18" in reasons["new.bmp"]


def test_a_row_with_too_many_cells_or_no_split_is_listed(tmp_path):
    rows = table("image,label,split", "{name},{label},{split}") + "\nx.bmp,bus, red,val\ny.bmp,bus,"
    own = files("{name}") | {"a.csv": rows, "x.bmp": noise(98), "y.bmp": noise(99)}
    data = read(write_files(tmp_path, own))
    assert (stored(data.train), stored(data.val)) == (wanted("train"), wanted("val"))
    assert [(each.source, each.reason[:13]) for each in data.left_out] == [
        ("x.bmp", "a.csv line 16"),
        ("y.bmp", "a.csv line 17"),
    ]


def test_a_table_of_a_few_images_does_not_hide_the_class_folders(tmp_path):
    few = "image,label\ntrain/bus/bus0.bmp,bus\ntrain/train/train0.bmp,train"
    data = read(write_files(tmp_path, WITH_SPLITS["folders"] | {"a.csv": few}))
    assert (stored(data.train), stored(data.val)) == (wanted("train"), wanted("val"))
    with pytest.raises(UsageError, match=r"a\.csv\D+2\D+14"):
        read(write_files(tmp_path, {"a.csv": few.replace(",bus", ",red")}))


def test_a_file_in_a_class_folder_is_counted_unless_it_describes_an_image(tmp_path):
    others = {"bus/bus0.txt": "A bus.", "bus/scan.nii": "x", "README.md": "x"}
    data = read(write_files(tmp_path, files("{label}/{name}") | others))
    assert [each.source for each in data.left_out] == [f"{tmp_path}/bus/scan.nii"]


def test_each_image_is_read_once(tmp_path, monkeypatch):
    root, names = write_files(tmp_path, files("{label}/{name}")), Counter()
    read_bytes = Location.read_bytes
    monkeypatch.setattr(Location, "read_bytes", lambda f: names.update([f.name]) or read_bytes(f))
    once = read(root).files
    assert [names[name] for _, _, name, _ in IMAGES] == [1] * len(IMAGES)
    once.train[0].write_bytes(once.train[0].read_bytes())  # so that it is hashed again
    assert ImageFiles.read(once.root, once.train, once.val, Hasher()).survey == once.survey


def test_a_class_may_have_a_splits_word_in_its_name(tmp_path):
    root = write_files(tmp_path, files("{label} station/day/{name}"))
    assert read(root).classes == ("bus station", "train station")


def test_classes_that_all_hold_the_same_folders_get_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("pipeline"), "propagate", True)
    own = {f"{'ab'[n % 2]}/{c}/{name}": image for n, (_, c, name, image) in enumerate(IMAGES)}
    assert read(write_files(tmp_path, own)).classes == ("a", "b")
    assert "bus" in caplog.text and str(tmp_path) in caplog.text


def test_a_table_that_disagrees_with_the_folders_is_used_only_by_name(tmp_path):
    rows = table("image,label", "{label}/{name},{label}")
    root = write_files(tmp_path, files("{label}/{name}") | {"a.csv": rows, "bus/new.bmp": noise(9)})
    assert [each.source for each in read(root).left_out] == [f"{root}/bus/new.bmp"]
    write_files(root, {"a.csv": rows.replace("bus0.bmp,bus", "bus0.bmp,train")})
    with pytest.raises(UsageError, match=r"a\.csv.*bus/bus0\.bmp"):
        read(root)
    data = read(root / "a.csv")
    assert dict(stored(data.train, data.val))[(root / "bus/bus0.bmp").read_bytes()] == "train"


def test_a_table_may_name_its_images_by_their_storage_urls():
    root = Location.parse("memory://own-labels/urls")
    for name, content in files("{name}").items():
        (root / name).write_bytes(content)
    (root / "a.csv").write_bytes(table("image,label", f"{root}/{{name}},{{label}}").encode())
    data = read((root / "a.csv").url)
    assert stored(data.train, data.val) == wanted("train", "val") and not data.left_out


def test_a_validation_split_of_nothing_but_copies_gives_way_to_the_hold_out(tmp_path):
    data = read(write_files(tmp_path, files("train/{label}/{name}") | files("val/{label}/{name}")))
    assert (data.held_out, data.also_in_training, len(data.val.samples())) == (True, 14, 2)


def test_cocos_format_may_give_the_labels(tmp_path):
    content = {
        "images": [{"id": name, "file_name": name} for _, _, name, _ in IMAGES],
        "categories": [{"id": 3, "name": "bus"}, {"id": 5, "name": None}],
        "annotations": [{"image_id": name, "category_id": len(c)} for _, c, name, _ in IMAGES],
    }
    root = write_files(tmp_path, files("images/{name}") | {"a.json": json.dumps(content)})
    data = read(root / "a.json")
    labels = Counter(label for _, label in stored(data.train, data.val))
    assert labels == {"bus": 7, "5": 7}


def test_numbers_in_parquet_are_class_names(tmp_path):
    columns = {"image": [row[2] for row in IMAGES], "label": [len(row[1]) / 1 for row in IMAGES]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert read(write_files(tmp_path, files("{name}")) / "a.parquet").classes == ("3", "5")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("image,kind\nbus0.bmp,bus", "--label-column"),
        ("bus0.bmp,bus\nbus1.bmp,bus", '"image,label"'),
        ("image,label\nbus0.bmp,bus\nbus0.bmp,car", "bus0.bmp.*car"),
        ("image,label\nbus0.bmp,\"[['a'], 'b']\"", "line 2"),
        ("image,label,split\nbus0.bmp,a,train\nbus1.bmp,a,holdout", "holdout"),
        ("image,label,split\nbus0.bmp,bus,val\nbus1.bmp,bus,", "no labelled training images"),
        ("image,label\nhttps://example.invalid/a.jpg,bus", "example.invalid/a.jpg"),
        ("image,label\nelse.bmp,bus", "else.bmp"),
        ("image,label\nbus0.bmp,bus\nbus1.bmp,bus", "two classes or more"),
        ("image,label\nbus0.bmp,a\nbus1.bmp,b", "no image to validate on"),
        ("image,label,set\nbus0.bmp,a,train\nbus1.bmp,b,train\nbus2.bmp,c,val", "images: c."),
    ],
)
def test_a_table_that_cannot_train_a_classifier_is_refused(tmp_path, text, said):
    with pytest.raises(UsageError, match=said):
        read(write_files(tmp_path, files("{name}") | {"a.csv": text}) / "a.csv")


@pytest.mark.parametrize(
    ("layout", "said"),
    [
        (files("{name}"), "no labelled training images"),
        (files("{split}/{name}"), "no train/ with a folder for each class"),
        (files("{label}/{name}") | files("val/{label}/{name}"), "no train/ with a folder"),
        (files("{label}/{name}") | {f"bus/{n}.jpg": "" for n in range(21)}, r"21\D+35"),
        (
            WITHOUT_SPLITS["table"] | {"old.csv": WITHOUT_SPLITS["table"]["labels.csv"]},
            "old.csv",
        ),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, layout, said):
    with pytest.raises(UsageError, match=said):
        read(write_files(tmp_path, layout))


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/birds", "birds"),
        ("/birds/train", "birds"),
        ("/birds/train_labels.csv", "birds"),
        ("/a/owls.csv", "owls"),
    ],
)
def test_a_dataset_is_named_after_its_folder_or_table(path, name):
    assert dataset_name(Location.parse(path)) == name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffred bus\r\n\r\n train \r\nred bus"),
        ("a.csv", "red bus\ntrain\n"),
        ("a.csv", "Label\nred bus\ntrain\n"),
        ("a.csv", "label,,\nred bus,,\ntrain,,\n"),
        ("a.csv", "folder;label\nbus;red bus\nrail;train\n"),
    ],
)
def test_labels_come_from_lines_or_from_a_column(tmp_path, name, text):
    file = write_files(tmp_path, {name: text}) / name
    assert read_labels(Location.parse(file)) == ["red bus", "train"]
