"""One dataset, in each layout, gives every command the same images, labels and splits."""

import csv
import json
from pathlib import Path

import pandas as pd
import pytest

from pipeline.data.image_set import ImageSet, Sample
from pipeline.data.sources import readers
from tests.support.command import Virtex
from tests.support.sources import Sharding, noise, write_files

pytestmark = pytest.mark.usefixtures("untracked")

ROWS = pd.DataFrame(
    {"file": f"{split}-{label}-{n}.bmp", "label": label, "caption": f"a {label}", "split": split}
    for split, count in (("train", 5), ("val", 2))
    for label in ("cat", "horse")
    for n in range(count)
)
IMAGES = {name: noise(number) for number, name in enumerate(ROWS.file)}
SMALL = "--recipe", "smoke", "--json", "data.image_size=32"


def class_folders(val):
    def write(root):
        for row in ROWS.itertuples():
            folder = root / {"val": val}.get(row.split, "train") / row.label
            write_files(folder, {row.file: IMAGES[row.file], f"{row.file}.txt": row.caption})
        return root

    return write


def table(name, save):
    def write(root):
        write_files(root / "photos", IMAGES)
        save(ROWS.assign(file="photos/" + ROWS.file).rename(columns={"file": "image"}), root / name)
        return root / name

    return write


def two_tables(root):
    write_files(root / "images", IMAGES)
    for split, rows in ROWS.rename(columns={"file": "image"}).groupby("split"):
        rows.drop(columns="split").to_csv(root / f"{split}.csv", index=False)
    return root


def hugging_face(root):
    for split, rows in ROWS.rename(columns={"file": "file_name"}).groupby("split"):
        folder = root / {"val": "validation"}.get(split, split)
        write_files(folder, {name: IMAGES[name] for name in rows.file_name})
        rows.drop(columns="split").to_json(folder / "metadata.jsonl", orient="records", lines=True)
    return root


def read_new_format(source):
    """The whole of a new format's support."""
    splits = json.loads(source.place.read_bytes())
    return [
        ImageSet(
            split,
            source.place,
            json.dumps(rows),
            [Sample(f, (c,), (label,), folder=source.place.parent) for f, label, c, _ in rows],
            ("cat", "horse"),
        )
        for split, rows in splits.items()
    ]


def save_new_format(rows, file):
    file.write_text(json.dumps({name: own.values.tolist() for name, own in rows.groupby("split")}))


LAYOUTS = {
    "val": class_folders("val"),
    "valid": class_folders("valid"),
    "csv": table("all.csv", lambda rows, file: rows.to_csv(file, index=False)),
    "tsv": table("all.tsv", lambda rows, file: rows.to_csv(file, index=False, sep="\t")),
    "json": table("all.json", lambda rows, file: rows.to_json(file, orient="records")),
    "jsonl": table("all.jsonl", lambda rows, f: rows.to_json(f, orient="records", lines=True)),
    "parquet": table("all.parquet", lambda rows, file: rows.to_parquet(file)),
    "two tables": two_tables,
    "hugging face": hugging_face,
    "a new format": table("all.new", save_new_format),
}


@pytest.fixture(params=LAYOUTS)
def data(request, tmp_path, monkeypatch):
    reader = readers.Reader(read_new_format, ("captions", "labels", "images"), (".new",))
    monkeypatch.setattr(readers, "READERS", (reader, *readers.READERS))
    monkeypatch.setenv("VIRTEX_CACHE", str(tmp_path / "cache"))
    return LAYOUTS[request.param](tmp_path / "data")


@pytest.fixture(scope="module")
def shared(tmp_path_factory, untracked):
    """A storage with the runs "base" and "classifier", and what the first layout gives there."""
    root = tmp_path_factory.mktemp("layouts")
    virtex, data = Virtex(root / "store"), LAYOUTS["val"](root / "data")
    steps = "train.steps=1", "caption.previews=0"
    assert virtex("pretrain", *SMALL, *steps, "--name", "base", "model.contrast=1").json
    scored = "--backbone", "base", "--data", data
    assert virtex("transfer", "few-shot", *SMALL, *scored, "--name", "classifier").json
    return virtex, outputs(virtex, data, root)


def outputs(virtex, data, folder):
    """Returns what each command that runs a model says about each image, by the file's name."""
    assert virtex("embed", "base", data, "--out", folder / "e.parquet", "data.image_size=32").out
    embedded = pd.read_parquet(folder / "e.parquet")
    rows = [
        zip(embedded.image, embedded.embedding.map(sum), strict=True),
        pairs(virtex("predict", "classifier", data, "--json").json["predictions"], "score"),
        pairs(virtex("caption", "base", data, "--beam", 1, "--json").json["captions"], "log_prob"),
        pairs(virtex("search", "base", "a", data, "--top", 99, "--json").json["matches"], "score"),
    ]
    return [sorted((Path(image).name, value) for image, value in each) for each in rows]


def pairs(rows, key):
    return [(row["image"], row[key]) for row in rows]


def test_shard(data, virtex):
    shard = Sharding(virtex)
    assert set(shard(data).json["splits"]) == {"train", "val"}
    for split, rows in ROWS.groupby("split"):
        found = {Path(name).name: s.captions for name, s in shard.samples(split=split).items()}
        assert found == {row.file: [row.caption] for row in rows.itertuples()}


def test_transfer_tasks_and_the_probe(data, virtex):
    val = ROWS[ROWS.split == "val"]
    for task in ("few-shot", "linear", "finetune", "imagenet", "inaturalist"):
        steps = () if task == "few-shot" else ("train.steps=1",)
        given = "--backbone", "random", "--data", data, "--name", f"on-{task}"
        result = virtex("transfer", task, *SMALL, *steps, *given).json
        assert (result["train_images"], result["eval_images"]) == (10, 4)
        with (virtex.storage / f"runs/on-{task}/validation.csv").open() as file:
            scored = {Path(row["image"]).name: row["label"] for row in csv.DictReader(file)}
        assert scored == dict(zip(val.file, val.label, strict=True))
    probed = virtex("pretrain", *SMALL, "train.steps=1", "caption.previews=0", f"probe.data={data}")
    assert probed.json["metrics"]["probe_top1"] in (0, 25, 50, 75, 100)  # of four images


def test_embed_predict_caption_and_search(data, shared, tmp_path):
    virtex, expected = shared
    for found, first in zip(outputs(virtex, data, tmp_path), expected, strict=True):
        assert [name for name, _ in found] == sorted(IMAGES)
        assert dict(found) == pytest.approx(dict(first), abs=1e-3)
