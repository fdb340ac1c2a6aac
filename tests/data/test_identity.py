"""A run's identity is the content of its images, captions and labels, wherever they lie."""

import os
import re
import shutil
import tarfile
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from pipeline.data import content
from pipeline.data.content import Hasher, ImageFiles
from pipeline.data.image_set import read_image_file
from pipeline.data.shards import packing
from pipeline.data.shards.read import Reader
from pipeline.io.storage import Location
from pipeline.model.backbone_sources import find_backbone
from pipeline.pretrain.command import plan_pretraining
from pipeline.pretrain.datasets import find_captions
from pipeline.recipes.files import read_recipe
from pipeline.recipes.resolve import resolve
from pipeline.runtime.compute import LocalCompute
from pipeline.tasks.base import open_task
from pipeline.tasks.command import plan_transfer
from tests.support.command import Virtex
from tests.support.sources import (
    Sharding,
    class_folders,
    encoded,
    noise,
    noise_classes,
    noise_pairs,
    write_files,
    write_tar,
)

pytestmark = pytest.mark.usefixtures("untracked")

SMALL = "--recipe", "smoke", "--local", "--json", "train.steps=2", "data.image_size=32"
PRETRAIN = "pretrain", *SMALL, "caption.previews=0"
TABLE = "image,caption\n" + "".join(f"{n:03d}.bmp,picture {n}\n" for n in range(12))
METADATA = TABLE.replace("image,", "file_name,")


def overwrite_unnoticeably(file, data):
    """Keeps the inode and, as `cp -p` does, the modification time."""
    before = file.stat()
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def images_only(seed):
    return {name: data for name, data in noise_pairs(seed).items() if name.endswith(".bmp")}


def run_name(kind, root, storage):
    """The name of the run that a command on this input returns."""
    hasher, recipe = Hasher(storage), read_recipe("smoke")
    task, _, source = kind.partition(":")
    if task in ("captions", "probe"):
        key = "datasets.captions" if task == "captions" else "probe.data"
        config = resolve(recipe, {key: str(root / source), "data.generated_scenes": 4})
        plan = plan_pretraining("smoke", config, find_captions(config, storage, hasher))
    else:
        config = resolve(recipe, {}, task)
        data = open_task(task, Location.parse(root), config, hasher)
        plan = plan_transfer("smoke", config, find_backbone("random", storage, config), data)
    return plan.experiment.default_name


def replace_text(pattern, old, new):
    """An edit of one match, in one of the files with this pattern."""

    def edit(root, draw):
        file = draw(st.sampled_from(sorted(root.glob(pattern))))
        text = file.read_bytes()
        start, end = draw(st.sampled_from([found.span() for found in re.finditer(old, text)]))
        overwrite_unnoticeably(file, text[:start] + new + text[end:])

    return edit


def flip_a_bit(pattern):
    def edit(root, draw):
        file = draw(st.sampled_from(sorted(root.glob(pattern))))
        data, start, size = bytearray(file.read_bytes()), 0, file.stat().st_size
        if file.suffix == ".tar":
            with tarfile.open(file) as tar:
                member = draw(st.sampled_from([m for m in tar if m.name.endswith(".bmp")]))
            start, size = member.offset_data, member.size
        data[start + size - draw(st.integers(3, 40))] ^= 1
        overwrite_unnoticeably(file, data)

    return edit


def swap_classes(root, draw):
    first = draw(st.sampled_from(sorted(root.glob("*/red/*"))))
    second = first.parents[1] / "blue" / first.name
    first.rename(spare := root / "spare"), second.rename(first), spare.rename(second)


CLASS_EDITS = flip_a_bit("*/*/*.bmp"), swap_classes
VOC_LABEL = replace_text("*/Annotations/00000[0-7].xml", rb"<difficult>0", b"<difficult>1")
VOC_EDITS = flip_a_bit("*/JPEGImages/00000[0-7].jpg"), VOC_LABEL
BOX_IMAGE = flip_a_bit("*2017/*.jpg")
KINDS = {
    "captions:": ("sidecars", flip_a_bit("*.bmp"), replace_text("*.txt", b"picture", b"pasture")),
    "captions:t.csv": ("table", flip_a_bit("*.bmp"), replace_text("t.csv", b"picture", b"pasture")),
    "captions:.": ("metadata", flip_a_bit("*.bmp"), replace_text("*.csv", b"picture", b"pasture")),
    "captions:*.tar": ("tars", flip_a_bit("*.tar"), replace_text("*.tar", b"picture", b"pasture")),
    "captions:./": (
        "coco",
        BOX_IMAGE,
        replace_text("*/captions*", rb'"caption": "', b'"caption": "x'),
    ),
    "probe:": ("classes", *CLASS_EDITS),
    "probe:.": ("voc", *VOC_EDITS),
    "imagenet": ("classes", *CLASS_EDITS),
    "inaturalist": (
        "inaturalist",
        flip_a_bit("*/*/*/*.jpg"),
        replace_text("val2018.json", rb'"category_id": [1-3]', b'"category_id": 0'),
    ),
    "voc07": ("voc", *VOC_EDITS, flip_a_bit("*/JPEGImages/*.jpg")),
    "voc-det": ("voc", *VOC_EDITS, flip_a_bit("*/JPEGImages/*.jpg")),
    "coco": ("coco", BOX_IMAGE, replace_text("*/instances*", rb'"iscrowd": 0', b'"iscrowd": 1')),
    "lvis": ("coco", BOX_IMAGE, replace_text("*/lvis*", rb'"bbox": \[', b'"bbox": [-')),
}
WRITERS = {
    "sidecars": lambda root: write_files(root, noise_pairs(0)),
    "table": lambda root: write_files(root, images_only(0) | {"t.csv": TABLE}),
    "metadata": lambda root: write_files(root, images_only(0) | {"metadata.csv": METADATA}),
    "tars": lambda root: [write_tar(root / f"{n}.tar", noise_pairs(n, 3)) for n in range(2)],
    "classes": lambda root: noise_classes(root, 0),
}


@pytest.fixture
def kind(request, monkeypatch):
    if request.param in ("voc-det", "coco", "lvis"):
        pytest.importorskip("detectron2")
        # It builds a detector, which takes a second and has no part in the identity.
        check = "pipeline.tasks.detection.detector.require_valid_settings"
        monkeypatch.setattr(check, lambda *_: None)
    return request.param


@pytest.mark.parametrize("kind", KINDS, indirect=True)
@settings(max_examples=5, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_edit_changes_the_run_and_moving_the_input_does_not(
    kind, scenes, tmp_path_factory, data
):
    (layout, *edits), place = KINDS[kind], tmp_path_factory.mktemp("identity")
    root, storage = place / "here", Location.parse(place / "store")
    if layout in WRITERS:
        WRITERS[layout](root)
    else:
        shutil.copytree(scenes(layout, 8), root)
    first = run_name(kind, root, storage)
    copy = shutil.copytree(root, place / "copy", copy_function=shutil.copyfile)
    assert run_name(kind, copy.rename(place / "moved"), storage) == first
    for edit in edits:
        before = run_name(kind, root, storage)
        edit(root, data.draw)
        assert run_name(kind, root, storage) not in (first, before)
    assert run_name(kind, place / "moved", storage) == first
    shutil.rmtree(place)


def test_one_table_with_other_images_gives_two_runs(virtex, shard, tmp_path):
    table, names = write_files(tmp_path, {"t.csv": TABLE}) / "t.csv", []
    for name, seed in (("old", 0), ("new", 1), ("copy", 0)):
        assert shard(
            table, "--images", write_files(tmp_path / name, images_only(seed)), name=name
        ).json
        names.append(virtex(*PRETRAIN, "--data", name).json["name"])
    assert names[0] == names[2] != names[1]
    assert "--name" in shard(table, "--images", tmp_path / "new", name="old").refusal
    assert shard(table, "--images", tmp_path / "copy", name="old").json


def test_class_folders_with_the_same_sizes_get_their_own_scores(virtex, tmp_path):
    def plain(colour, number):  # the last byte makes each file its own
        return encoded(Image.new("RGB", (32, 32), colour), "BMP")[:-1] + bytes([number])

    easy = class_folders(tmp_path / "easy", plain)
    command = "transfer", "imagenet", *SMALL, "train.steps=10", "--backbone", "random", "--data"
    first, second = virtex(*command, easy), virtex(*command, noise_classes(tmp_path / "noise", 0))
    assert first.json["metrics"]["top1"] == 100 and second.json["metrics"]["top1"] < 80


def test_pretrain_does_not_score_validation_images_that_are_in_training(virtex, shard, tmp_path):
    write_files(tmp_path / "root/train", noise_pairs(0))
    write_files(tmp_path / "root/val", noise_pairs(1, 5) | noise_pairs(0, 2))
    assert shard(tmp_path / "root").json
    run = virtex(*PRETRAIN, "--data", "d").json
    assert (run["train_images"], run["eval_images"]) == (12, 3)


@pytest.mark.parametrize(
    "manifest",
    [
        "{",
        '{"format_version": 3, "splits": {"train": {"content": "x"}}}',
        '{"format_version": 99}',
    ],
)
def test_a_damaged_manifest_stops_only_its_own_runs(virtex, tmp_path, manifest):
    source, storage = write_files(tmp_path / "in", noise_pairs(0)), Location.parse(virtex.storage)
    before = run_name("captions:", source, storage)
    write_files(virtex.storage, {"datasets/bad/manifest.json": manifest})
    assert run_name("captions:", source, storage) == before
    stopped = virtex(*PRETRAIN, "--data", "bad")
    assert stopped.status and "bad/manifest.json" in stopped.err and "Traceback" not in stopped.err


@pytest.fixture
def reads(monkeypatch):
    """The names of the image files that are read from now on."""
    names = []

    def read(folder, name):
        names.append(name)
        return read_image_file(folder, name)

    for module in (content, packing):
        monkeypatch.setattr(module, "read_image_file", read)
    return names


def test_sharding_reads_each_image_once_and_a_repeat_reads_none(shard, reads, tmp_path):
    source = write_files(tmp_path / "photos", noise_pairs(0))
    assert shard(source).json == shard(source).json
    assert run_name("captions:", source, shard.dataset().storage) and len(reads) == 12
    (source / "000.bmp").touch()
    assert shard(source).json and len(reads) == 24


def test_a_plan_writes_nothing_to_the_storage_and_reads_only_once(shard, virtex, reads, tmp_path):
    source, classes = (
        write_files(tmp_path / "photos", noise_pairs(0)),
        noise_classes(tmp_path / "c", 0),
    )
    command = "run", *SMALL, "--plan", f"datasets.captions={source}", f"datasets.imagenet={classes}"
    assert virtex(*command).json == virtex(*command).json
    assert len(reads) == 12 + 24 and not virtex.storage.exists()


def test_a_study_does_not_call_a_stage_cached_after_its_images_changed(virtex, tmp_path):
    source, classes = (
        write_files(tmp_path / "photos", noise_pairs(0)),
        noise_classes(tmp_path / "c", 0),
    )
    command = "run", *SMALL, f"datasets.captions={source}", f"datasets.imagenet={classes}"
    command += "study.baselines=[]", "model.objective=contrastive"
    assert not virtex(*command).json["failed"]

    moved = Virtex(virtex.storage.rename(tmp_path / "moved"))
    again = moved(*command).json
    assert {stage["status"] for stage in again["stages"]} == {"cached"}
    assert Path(again["report"]).is_file() and not virtex.storage.exists()

    def pending():
        stages = moved(*command, "--plan").json["stages"]
        return [stage["label"] for stage in stages if stage["status"] == "pending"]

    overwrite_unnoticeably(classes / "val/red/6.bmp", noise(7))
    assert pending() == ["imagenet", "report"]
    overwrite_unnoticeably(source / "000.bmp", noise(7))
    assert pending() == ["shard", "pretrain", "imagenet", "report"]


def test_the_workers_hash_a_large_folder(tmp_path, monkeypatch):
    class Counting(LocalCompute):
        jobs = 0

        def suited_to(self, workload):
            return self

        def map(self, function, items):
            for item in items:
                self.jobs += 1
                yield function(item)

    root = Location.parse(write_files(tmp_path / "photos", images_only(0)))
    images, workers = [root / name for name in root.names()], Counting()
    alone = ImageFiles.read(root, images, images[:1], Hasher(Location.parse(tmp_path / "a")))
    monkeypatch.setattr(content, "FILES_PER_JOB", 3)
    hasher = Hasher(Location.parse(tmp_path / "b"), workers)
    divided = ImageFiles.read(root, images, images[:1], hasher)
    assert (divided.survey, divided.shared, workers.jobs) == (alone.survey, 1, 4)


def test_an_interrupted_sharding_takes_in_images_that_changed_since(shard, tmp_path, monkeypatch):
    source, write = write_files(tmp_path / "photos", noise_pairs(0)), packing.WriteJob.build
    with monkeypatch.context() as patch:
        patch.setattr(
            packing.WriteJob,
            "build",
            lambda job, path: write(job, path) if job.first_key == 0 else _interrupt(),
        )
        assert shard(source, "--shard-size", 6).status == 1
    write_files(source, images_only(1))
    assert shard(source, "--shard-size", 6).json and shard(source, "--shard-size", 6, name="e").json
    assert shard.dataset().splits() == shard.dataset("e").splits()


def _interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("kind", ["own", "tars"])
def test_a_dataset_that_is_replaced_stops_the_run(virtex, shard, tmp_path, monkeypatch, kind):
    for seed, name in enumerate("de"):
        write = write_files if kind == "own" else write_tar
        assert shard(
            write(tmp_path / f"{name}{'.tar' * (kind == 'tars')}", noise_pairs(seed)), name=name
        ).json
    load, calls = Reader._load, []

    def replace_meanwhile(reader, part, row):
        if len(calls) == 3 and kind == "own":
            shutil.copytree(*(virtex.storage / "datasets" / n for n in "ed"), dirs_exist_ok=True)
        elif len(calls) == 3:
            shutil.copy(tmp_path / "e.tar", tmp_path / "d.tar")
        calls.append(row)
        return load(reader, part, row)

    monkeypatch.setattr(Reader, "_load", replace_meanwhile)
    stopped = virtex(*PRETRAIN, "--data", "d", "--name", "r")
    assert stopped.status == 1 and "changed" in stopped.err and "Traceback" not in stopped.err
    assert len(calls) == 4 and not (virtex.storage / "runs/r/result.json").exists()


@pytest.mark.parametrize("task", ["voc07", "voc-det"])
def test_a_folder_that_changes_stops_the_run(virtex, scenes, tmp_path, monkeypatch, task):
    if task == "voc-det":
        pytest.importorskip("detectron2")
    root = shutil.copytree(scenes("voc", 8), tmp_path / "voc")
    first, second, *_ = sorted(root.glob("*/JPEGImages/*"))
    read = Location.read_bytes

    def replace_meanwhile(file):
        if file.name == second.name and (virtex.storage / "runs/r/run.json").exists():
            shutil.copy(second, first)
        return read(file)

    monkeypatch.setattr(Location, "read_bytes", replace_meanwhile)
    stopped = virtex(
        "transfer",
        task,
        *SMALL,
        "--backbone",
        "random",
        "--data",
        root,
        "--name",
        "r",
        "train.batch_size=4",
    )
    assert stopped.status == 1 and str(root) in stopped.err
    assert not list((virtex.storage / "runs/r").rglob("*.safetensors"))


def test_a_run_follows_its_tars_to_their_new_place(virtex, shard, tmp_path):
    tar = write_tar(tmp_path / "here/0.tar", noise_pairs(0))
    assert shard(tar).json
    first = virtex(*PRETRAIN, "--data", "d").json
    moved = tar.rename(tmp_path / "renamed.tar")
    assert virtex(*PRETRAIN, "--data", "d").json == first
    (virtex.storage / "runs" / first["name"] / "result.json").unlink()
    assert "--name d" in virtex(*PRETRAIN, "--data", "d").err
    assert shard(moved).json and len(shard.samples()) == 12
    assert virtex(*PRETRAIN, "--data", "d").json["name"] == first["name"]

    write_tar(moved, noise_pairs(1))
    assert str(moved) in virtex(*PRETRAIN, "--data", "d").refusal
    assert "--name" in shard(moved).refusal


def test_tars_inside_the_storage_move_with_it(virtex, shard, tmp_path):
    assert shard(write_tar(virtex.storage / "downloads/0.tar", noise_pairs(0))).json
    assert len(Sharding(Virtex(virtex.storage.rename(tmp_path / "moved"))).samples()) == 12


@pytest.mark.cluster
def test_a_bucket_is_listed_and_read_again_only_after_an_edit(bucket, shard, reads):
    root = Location.parse(f"{bucket}/{uuid.uuid4().hex}")
    for name, data in (images_only(0) | {"t.csv": TABLE.encode()}).items():
        (root / name).write_bytes(data)
    assert shard(root / "t.csv").json == shard(root / "t.csv").json and len(reads) == 12
    (root / "005.bmp").write_bytes(noise(7))
    assert "--name" in shard(root / "t.csv").refusal
