"""Sources without sentences: class folders, metadata columns, and images without a caption."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.sources import pairs, picture, write_files, write_tar

TEMPLATE = "--caption-template", "{colour} {type} by {brand}"
ROWS = [
    {"image": "a.jpg", "colour": "red", "type": "shoe {brand}", "brand": "007"},
    {"image": "b.jpg", "colour": None, "type": "hat", "brand": "NA"},
    {"image": "c.jpg", "colour": None, "type": None, "brand": None},
]
CAPTIONS = {0: ["red shoe {brand} by 007"], 1: ["hat by NA"], 2: []}
CSV = "image,Colour,type,brand\na.jpg,red,shoe {brand},007\nb.jpg,,hat,NA\nc.jpg,,,\n"


def counts(finished):
    splits = finished.json["splits"]
    return {name: (s["images"], s["uncaptioned"], s["rejected"]) for name, s in splits.items()}


@pytest.mark.parametrize("kind", ["csv", "ids", "folder", "metadata", "jsonl", "parquet", "tar"])
def test_a_template_makes_captions_from_columns(shard, table, photos, kind):
    if kind == "jsonl":
        filled = ({key: cell for key, cell in row.items() if cell} for row in ROWS)
        source = table("\n".join(map(json.dumps, filled)), "t.jsonl")
    elif kind == "parquet":
        rows = [row | {"image": picture(n)} for n, row in enumerate(ROWS)]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), source := photos / "t.parquet")
    elif kind == "tar":
        members = {f"{n}.jpg": picture(n) for n in range(3)}
        members |= {f"{n}.json": json.dumps(row) for n, row in enumerate(ROWS)}
        source = write_tar(photos / "t.tar", members)
    elif kind in ("folder", "metadata"):
        source = table(CSV, "styles.csv" if kind == "folder" else "metadata.csv").parent
    else:
        source = table(CSV if kind == "csv" else CSV.replace("image", "id").replace(".jpg", ""))
    assert counts(shard(source, *TEMPLATE)) == {"train": (3, 1, 0)}
    assert shard.captions() == CAPTIONS
    assert shard(source, "--caption-template", "{type}").status == 2


def test_a_template_evaluates_nothing(shard, table):
    row = {"image": "a.jpg", "a.b": ["x", "y"], "0:>9": 2019.0}
    file = table(json.dumps(row), "t.jsonl")
    assert shard(file, "--caption-template", "{{{a.b}}} in {0:>9}, {a.b}.").json
    assert shard.captions() == {0: ["{x, y} in 2019, x, y."]}


def test_a_template_gives_the_names_of_a_class_label(shard, photos):
    features = {"label": {"_type": "ClassLabel", "names": ["owl", "heron"]}}
    rows = pyarrow.Table.from_pylist([{"image": picture(n), "label": n} for n in range(2)])
    rows = rows.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    pyarrow.parquet.write_table(rows, photos / "t.parquet")
    assert shard(photos / "t.parquet", "--caption-template", "a {label}").json
    assert shard.captions() == {0: ["a owl"], 1: ["a heron"]}


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--caption-template", "{color}"), '"color"'),
        (("--caption-template", "colour"), "--caption-template"),
        (("--caption-template", "{colour} {"), "--caption-template"),
        ((*TEMPLATE, "--caption-column", "type"), "--caption-column"),
        ((), "--caption-template"),
    ],
)
def test_a_wrong_template_is_refused(shard, table, flags, named):
    assert named in shard(table(CSV), *flags).refusal


def test_class_folders_give_their_names(shard, tmp_path):
    names = "train/barn owl/a", "train/{heron}/a", "val/barn owl/a", "test/a"
    root = write_files(tmp_path / "birds", {f"{n}.jpg": picture(i) for i, n in enumerate(names)})
    assert counts(shard(root)) == {"train": (2, 0, 0), "val": (1, 0, 0), "test": (1, 1, 0)}
    assert shard.captions() == {0: ["barn owl"], 1: ["{heron}"]}
    assert shard.captions(split="val") == {2: ["barn owl"]}
    assert shard(root / "train", "--caption-template", "A {label}.", name="e").json
    assert shard.captions("e") == {0: ["A barn owl."], 1: ["A {heron}."]}
    assert '"brand"' in shard(root, "--caption-template", "{brand}", name="f").refusal


@pytest.mark.parametrize("names", [("a", "b"), ("images/a", "masks/a")])
def test_bare_images_only_add_to_captioned_ones(shard, tmp_path, names):
    bare = write_files(tmp_path / "bare", {f"{n}.jpg": picture(5 + i) for i, n in enumerate(names)})
    assert str(bare) in shard(bare).refusal
    own = write_files(tmp_path / "own", pairs(range(3)))
    assert counts(shard(own, bare)) == {"train": (5, 2, 0)}
    assert shard(own, name="v1").json
    assert counts(shard(bare, "--extend", "v1", name="v2")) == {"train": (5, 2, 0)}


@pytest.mark.usefixtures("untracked")
def test_pretraining_leaves_images_without_a_caption_aside(virtex, shard, tmp_path):
    members = {f"{n:03d}.jpg": picture(n) for n in range(30)} | pairs(range(0, 30, 3))
    assert counts(shard(write_tar(tmp_path / "t.tar", members))) == {"train": (30, 20, 0)}
    settings = "train.steps=2", "data.image_size=32", "data.loader_workers=0"
    run = virtex(
        "pretrain", "--recipe", "smoke", "--data", "d", "--local", "--json", *settings
    ).json
    assert (run["train_images"], run["eval_images"]) == (9, 1)


def test_folders_do_not_replace_the_captions_of_an_unknown_column(shard, tmp_path):
    files = {"2023/a.jpg": picture(0), "2024/b.jpg": picture(1)}
    root = write_files(tmp_path / "in", files | {"t.csv": "image,de\n2023/a.jpg,Ein Hund\n"})
    assert "t.csv" in shard(root).refusal
    assert shard(root, "--caption-column", "de").json and shard.captions() == {0: ["Ein Hund"]}


def test_adapt_reads_the_columns_of_its_template(virtex, table):
    assert (
        '"color"' in virtex("adapt", table(CSV), "--caption-template", "{color}", "--local").refusal
    )


@pytest.mark.parametrize("name", ["texts.json", "meta/all.jsonl"])
def test_classes_do_not_replace_the_captions_of_a_file_among_them(shard, tmp_path, name):
    row = {"image": "owl/a.jpg", "caption": "An owl."}
    files = {"owl/a.jpg": picture(0), "wren/b.jpg": picture(1)}
    text = json.dumps([row] if name.endswith(".json") else row)
    root = write_files(tmp_path / "birds", files | {name: text.encode()})
    refused = shard(root)
    assert refused.status == 2 and name in refused.err
    assert counts(shard(root, "--caption-template", "{label}")) == {"train": (2, 0, 0)}


def test_a_row_without_a_label_is_kept_without_a_caption(shard, table):
    root = table("image,label\na.jpg,owl\nb.jpg,wren\nc.jpg,\n", "labels.csv").parent
    assert counts(shard(root)) == {"train": (3, 1, 0)}
