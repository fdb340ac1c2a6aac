"""The value range travels with a dataset and a backbone, into every command that decodes."""

import io
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import pipeline
from pipeline import api
from pipeline.config import Config, DataConfig
from pipeline.data.images.deep_images import DeepImage
from pipeline.train.corpus import open_corpus
from tests.support.command import Virtex
from tests.support.sources import (
    RAMP,
    Sharding,
    assert_ramp,
    class_folders,
    deep_ramp,
    encoded,
    pairs,
    tiff,
    write_files,
    write_tar,
)

pytestmark = pytest.mark.usefixtures("untracked")

SMALL = "--recipe", "smoke", "--local", "--json", "train.steps=1", "data.image_size=32"


def captioned(*images):
    files = {f"{n}.tif": image for n, image in enumerate(images)}
    return files | {f"{n}.txt": f"a ramp {n}" for n in range(len(images))}


@pytest.mark.parametrize("how", ["files", "shrunk", "tar"])
@pytest.mark.parametrize(
    ("image", "high"),
    [
        (encoded(Image.fromarray((4095 * RAMP).astype("uint16")), "PNG"), 4095),
        (deep_ramp(1, dtype="float32"), 1),
        (deep_ramp(1e4, dtype="float32"), 1e4),
    ],
    ids=["twelve bits", "unit", "reflectance"],
)
def test_the_model_sees_the_whole_ramp(shard, tmp_path, image, high, how):
    write = write_tar if how == "tar" else write_files
    source = write(tmp_path / ("t.tar" if how == "tar" else "ramp"), captioned(image))
    made = shard(source, *(["--size", 36] if how == "shrunk" else []))
    assert made.json["splits"]["train"]["value_range"] == [0, high]
    assert "estimated from 1 image" in made.err and "--value-range" in made.err
    (sample,) = shard.samples().values()
    assert_ramp(sample.image)


def test_one_deep_image_among_many_is_found(shard, tmp_path):
    assert shard(write_files(tmp_path / "s", pairs(range(10, 200)) | captioned(deep_ramp()))).json
    assert_ramp(shard.samples()["0.tif"].image)


def test_a_later_split_shares_the_range(shard, tmp_path):
    dark = write_files(tmp_path / "dark", captioned(deep_ramp(1023)))
    assert shard(write_files(tmp_path / "bright", captioned(deep_ramp()))).json
    assert "which its splits share" in shard(dark, "--split", "val", "--value-range", 0, 9).refusal
    assert shard(dark, "--split", "val").json
    assert_ramp(shard.samples(split="val")["0.tif"].image, end=64)


def test_a_given_range_is_used_and_checked(virtex, shard, tmp_path):
    source = write_files(tmp_path / "s", captioned(deep_ramp(3000, -1000, "int16")))
    assert "Warning" not in shard(source, "--value-range", -1000, 7000).err
    assert_ramp(shard.samples()["0.tif"].image, end=127.5)
    assert "nearly blank" in shard(source, "--value-range", 0, 65535, name="blank").err
    for wrong in ((5, 5), (0, "inf"), ("dark", 1)):
        assert "--value-range" in shard(source, "--value-range", *wrong, name="e").refusal
    made = api.shard(source, name="f", value_range=(0, 3000), local=True, storage=virtex.storage)
    assert made["splits"]["train"]["value_range"] == [0, 3000]
    assert "data.value_range" in virtex("pretrain", *SMALL, "data.value_range=[1]").refusal


def test_each_dataset_of_a_mixture_keeps_its_range_unless_one_is_set(shard, tmp_path):
    for name, high in (("a", 4095), ("b", 1023)):
        assert shard(
            write_files(tmp_path / name, captioned(*[deep_ramp(high)] * 2)), name=name
        ).json
    for given, expected in (((), [(0, 4095), (0, 1023)]), ((0, 2000), [(0, 2000)] * 2)):
        config = Config(data=DataConfig(dataset="a:1,b:1", value_range=given))
        corpus = open_corpus(shard.dataset("a"), config)
        assert [subset.value_range for subset in corpus.train.subsets] == expected
        assert corpus.value_range() == corpus.val.value_range == expected[0]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The command, on a storage with the run "deep", whose dataset has the range 0 to 5000."""
    root = tmp_path_factory.mktemp("deep")
    virtex, ramps = Virtex(root / "store"), (deep_ramp(4000 - n) for n in range(10))
    assert Sharding(virtex)(
        write_files(root / "s", captioned(*ramps)), "--value-range", 0, 5000
    ).json
    assert virtex("pretrain", *SMALL, "--data", "d", "--name", "deep").json["value_range"] == [
        0,
        5000,
    ]
    return virtex


@pytest.fixture
def ranges(monkeypatch):
    """The ranges with which deep images are decoded from now on."""
    used, convert = set(), DeepImage.to_8_bits

    def record(image, value_range):
        used.add(value_range)
        return convert(image, value_range)

    monkeypatch.setattr(DeepImage, "to_8_bits", record)
    return used


@pytest.fixture
def classes(tmp_path):
    return class_folders(tmp_path / "c", lambda label, n: deep_ramp(1000 * len(label) + n), "tif")


def test_the_backbone_and_its_file_carry_the_range(trained, pretrained, tmp_path):
    file = shutil.copy(trained.storage / "runs/deep/backbone.safetensors", tmp_path)
    for name in ("deep", file):
        assert pipeline.load_backbone(name, trained.storage).value_range == (0, 5000)
    assert pipeline.load_backbone("base", pretrained.storage).value_range is None


@pytest.mark.parametrize(
    ("task", "layout"),
    [("voc07", "voc"), ("inaturalist", "inaturalist"), ("voc-det", "voc"), ("lvis", "coco")],
)
def test_a_transfer_task_takes_the_backbones_range(trained, ranges, scenes, tmp_path, task, layout):
    if task in ("voc-det", "lvis"):
        pytest.importorskip("detectron2")
    root = shutil.copytree(scenes(layout, 8), tmp_path / "data")
    for file in root.rglob("*.jpg"):
        file.write_bytes(tiff(16 * np.asarray(Image.open(io.BytesIO(file.read_bytes())), "uint16")))
    result = trained("transfer", task, *SMALL, "--backbone", "deep", "--data", root).json
    assert ranges == {(0, 5000)}
    assert pipeline.load_backbone(result["backbone"]).value_range == (0, 5000)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--backbone", "random"], (0, 4095)),
        (["--backbone", "deep", "data.value_range=[0,4500]"], (0, 4500)),
    ],
)
def test_a_setting_comes_first_and_an_estimate_last(trained, ranges, classes, arguments, expected):
    made = trained("transfer", "imagenet", *SMALL, "--data", classes, *arguments)
    assert ranges == {expected} == {tuple(made.json["value_range"])}
    assert ("estimated" in made.err) == ("random" in arguments)


def test_a_study_probes_and_captions_with_the_datasets_range(trained, ranges, classes):
    settings = "data.dataset=d", "init.backbone=deep", f"probe.data={classes}", "study.tasks=[]"
    assert not trained("run", *SMALL, *settings).json["failed"]
    assert ranges == {(0, 5000)}


def test_captioning_takes_the_flag_then_the_runs_range(trained, ranges, classes):
    for arguments, expected in (
        (["deep", classes / "val"], (0, 5000)),
        (["deep", "--data", "d", "--limit", 1], (0, 5000)),
        (["deep", classes / "val", "--value-range", 0, 4500], (0, 4500)),
    ):
        ranges.clear()
        assert trained("caption", *arguments, "--beam", 1, "--json").json["captions"]
        assert ranges == {expected}


def test_without_a_range_an_images_result_depends_on_no_other_image(pretrained, tmp_path):
    levels = np.random.default_rng(0).integers(256, size=(40, 50))
    levels[0, :2] = 0, 255
    kinds = {
        "8.tif": levels.astype("uint8"),
        "12.tif": (levels * 4095 / 255).round().astype("uint16"),
        "16.tif": (levels * 257).astype("uint16"),
        "float.tif": (levels / 255).astype("float32"),
        "signed.tif": (levels * 8 - 1000).astype("int16"),
        "thermal.tif": (levels + 30000).astype("uint16"),
    }
    images = write_files(tmp_path / "images", {name: tiff(each) for name, each in kinds.items()})
    assert pretrained("embed", "base", images, "--out", tmp_path / "e.parquet").status == 0
    vectors = np.array(pq.read_table(tmp_path / "e.parquet")["embedding"].to_pylist())
    assert np.allclose(vectors, vectors[0], atol=1e-4) and len(vectors) == len(kinds)
    together, alone = (
        pretrained("caption", "base", given, "--beam", 1, "--json").json["captions"][0]
        for given in (images, images / "12.tif")
    )
    assert together["log_prob"] == pytest.approx(alone["log_prob"], abs=1e-4)
