import json
import os
import pty
import sys
import time
import uuid

import pytest

from pipeline import api
from pipeline.config import DataConfig
from pipeline.data.shards.cache import NodeCache
from pipeline.data.shards.manifest import StoredFile
from pipeline.io.serialization import checksum
from pipeline.io.storage import Location
from pipeline.io.uploads import unfinished_uploads
from pipeline.manage.disk import clean as cleaning
from pipeline.manage.disk.removal import format_bytes
from pipeline.runs import lease as leases
from pipeline.runtime.calls import exclusive_api_call
from tests.support.command import Virtex
from tests.support.disk import names, reasons, stored
from tests.support.sources import Sharding, picture, write_files

PARTIAL = f".{'a' * 32}.partial"


def steps(run):
    return sorted(int(path.stem[5:]) for path in run.glob("checkpoints/*.safetensors"))


def clean(virtex):
    return virtex("clean", "--yes", "--json").json


def test_status_gives_the_sizes_on_the_disk(virtex, store):
    status = virtex("status", "--json").json
    sizes = {each["name"]: each for each in status["runs"] + status["datasets"]}

    def size(*patterns):
        return sum(p.stat().st_size for each in patterns for p in store.glob(each) if p.is_file())

    assert sizes["r"]["bytes"] == size("runs/r/**/*")
    assert sizes["r"]["checkpoint_bytes"] == size("runs/r/checkpoints/*") > 0
    assert sizes["d"]["bytes"] == size("datasets/d/train-*")
    total = format_bytes(sum(each["bytes"] for each in sizes.values()))
    assert f"Datasets and runs take {total}." in virtex("status").out
    assert f"{sizes['r']['bytes'] / 1e6:.0f} MB" in virtex("status").out


def test_nothing_is_removed_without_yes(virtex, store):
    before = stored(store)
    text, as_json = virtex("clean"), virtex("clean", "--json")
    assert (text.status, as_json.status) == (2, 2) and "--yes" in text.err and " MB" in text.out
    listed = api.clean(storage=store)
    assert listed == json.loads(as_json.out) and listed["needs_yes"] and not listed["removed"]
    with pytest.raises(api.UsageError, match="yes"):
        api.clean(storage=store, yes="no")
    assert stored(store) == before

    done = clean(virtex)
    assert done["removed"] and done["items"] == listed["items"]
    gone = set(before) - set(stored(store))
    assert gone == {path for path in before if "/checkpoints/" in path}
    assert done["bytes"] == sum(before[path].size for path in gone)
    assert virtex("clean").status == 0


@pytest.mark.parametrize(("answer", "status"), [("y\n", 0), ("\n", 2), ("nope\n", 2), ("\x04", 2)])
def test_a_terminal_is_asked(virtex, store, monkeypatch, answer, status):
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as typed, open(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        typed.write(answer.encode())
        assert not api.clean(storage=store)["removed"]  # the API never asks
        finished = virtex("clean")
    assert "checkpoints" in finished.err and "[y/N]" in finished.err
    assert finished.status == status and bool(steps(store / "runs/r")) == bool(status)


def test_every_use_of_a_run_works_after_cleaning(virtex, store, commands, tiny, tmp_path):
    photo = write_files(tmp_path, {"a.jpg": picture()}) / "a.jpg"
    uses = [
        *commands.values(),
        ("caption", "r", photo, "--json"),
        ("predict", "c", photo, "--json"),
    ]
    before = [virtex(*use).json for use in uses]
    assert names(clean(virtex), "checkpoints") == ["c", "r"]
    assert [virtex(*use).json for use in uses] == before
    assert not list(store.glob("runs/*/checkpoints"))
    assert virtex("export", "r", tmp_path / "r.pth", "--format", "torchvision").status == 0
    assert virtex("pretrain", *tiny, "--data", "d", "init.run=r").json["step"] == 2
    assert virtex("report", "--out", tmp_path / "report", "--json").json["runs"] == 3


@pytest.mark.parametrize("fault", ["missing", "cut short", "link", "earlier step", "no backbone"])
def test_the_only_copy_of_trained_weights_is_kept(virtex, store, edit, fault):
    run, model = store / "runs/r", store / "runs/r/model.safetensors"
    assert steps(run) == [1, 2]
    if fault == "earlier step":
        edit(run / "result.json", model_step=1, backbone_step=1)
    elif fault == "no backbone":
        (run / "backbone.safetensors").unlink()
    else:
        start = model.read_bytes()[: 10**6]
        model.unlink()
        if fault == "link":
            model.symlink_to("checkpoints/step-000000002.safetensors")
        elif fault == "cut short":
            model.write_bytes(start)
    assert "only copy" in reasons(clean(virtex))
    assert steps(run) == [2] and (run / "checkpoints/step-000000002.json").is_file()


@pytest.mark.parametrize("fault", ["unfinished", "running", "damaged", "newer", "newer result"])
def test_a_run_that_is_not_known_to_be_finished_keeps_its_checkpoints(virtex, store, edit, fault):
    run = store / "runs/r"
    {
        "unfinished": (run / "result.json").unlink,
        "running": lambda: (run / "lease-1.json").write_bytes(leases._lease_content()),
        "damaged": lambda: (run / "run.json").write_text('{"format_version": 1}'),
        "newer": lambda: edit(run / "run.json", format_version=99),
        "newer result": lambda: edit(run / "result.json", format_version=99),
    }[fault]()
    before, result = stored(run), clean(virtex)
    assert names(result, "checkpoints") == ["c"] and 'run "r"' in reasons(result)
    assert stored(run) == before
    listed = {each["name"]: each["status"] for each in virtex("status", "--json").json["runs"]}
    assert listed == {
        "c": "done",
        "r": fault if fault in ("unfinished", "running") else "unreadable",
    }


def test_a_paused_process_counts_as_running(virtex, store, monkeypatch):
    (store / "runs/r/lease-1.json").write_bytes(leases._lease_content())
    monkeypatch.setattr(leases, "STALE_SECONDS", 0)
    assert not leases.is_lease_held(Location.parse(store / "runs/r"))
    assert names(clean(virtex), "checkpoints") == ["c"]


def test_a_checkpoint_that_an_unfinished_run_starts_from_is_kept(virtex, store, edit):
    (store / "runs/c/result.json").unlink()
    start = store / "runs/r/checkpoints/step-000000001.safetensors"
    edit(store / "runs/c/run.json", about={"backbone_kind": "file", "backbone_label": str(start)})
    assert clean(virtex) and steps(store / "runs/r") == [1]


def test_only_our_abandoned_partial_files_go(virtex, store, tmp_path):
    ours = [
        *(f"{folder}/{PARTIAL}" for folder in ("runs/r", "runs/r/checkpoints", "datasets/d")),
        *("datasets/new/staging/train-000000.images", "embeddings/ab/part-000000.parquet"),
        *("embeddings/ab/.x_1.partial/embeddings", f"checksums/{PARTIAL}"),
    ]
    others = [
        *(f"{folder}/README" for folder in ("runs", "datasets", "studies", "embeddings")),
        *("runs/r/checkpoints/best.safetensors", "runs/r/download.partial", f"mine/{PARTIAL}"),
        *("datasets/d/staging/0.tar", "embeddings/mine/part-000000.parquet"),
        *("embeddings/ab/notes.txt", "datasets/new/receipts/train-000000.json"),
        *("embeddings/cd/part-000000.parquet", "datasets/e/staging/train-000000.images"),
    ]
    write_files(store, dict.fromkeys(ours + others, "x"))
    for path in ours + others:
        os.utime(store / path, (0, 0))
    write_files(store, {f"reports/a/{PARTIAL}": "being written"})
    (store / "runs/c/checkpoints").rename(tmp_path / "elsewhere")
    (store / "runs/c/checkpoints").symlink_to(tmp_path / "elsewhere")
    (store / "runs/alias").symlink_to(store / "runs/c")
    before, elsewhere, root = stored(store), stored(tmp_path / "elsewhere"), Location.parse(store)
    with leases.lease(root / "embeddings/cd", "it"), leases.lease(root / "datasets/e", "it"):
        clean(virtex)
    gone = set(before) - set(stored(store))
    assert {path for path in gone if "/step-" not in path} == set(ours)
    assert stored(tmp_path / "elsewhere") == elsewhere


def test_no_more_is_removed_than_was_listed_and_can_still_go(virtex, store, monkeypatch):
    def change_while_asking(listed, yes):
        assert names(listed, "checkpoints") == ["c", "r"]
        (store / "runs/r/result.json").unlink()
        write_files(store, {"runs/c/checkpoints/step-000000001.json": "new"})
        return True

    monkeypatch.setattr(cleaning, "is_confirmed", change_while_asking)
    result = clean(virtex)
    assert names(result, "checkpoints") == ["c"] and "changed since" in reasons(result)
    assert steps(store / "runs/r") == [1, 2]
    assert os.listdir(store / "runs/c/checkpoints") == ["step-000000001.json"]


def test_a_run_that_starts_during_the_question_is_left_alone(virtex, store, monkeypatch):
    monkeypatch.setattr(leases, "BEAT_SECONDS", 0.1)
    held = leases.lease(Location.parse(store / "runs/r"), "it")
    monkeypatch.setattr(cleaning, "is_confirmed", lambda *_: held.__enter__() is None)
    result = clean(virtex)
    held.__exit__(None, None, None)
    assert names(result, "checkpoints") == ["c"] and steps(store / "runs/r") == [1, 2]


def test_the_cache_is_emptied_once_nothing_reads_from_it(virtex, tmp_path):
    remote = Location(f"memory://{uuid.uuid4().hex}")
    (remote / "0.tar").write_bytes(b"tar")
    cache = NodeCache.of(DataConfig())
    cached = cache.fetch(remote, StoredFile("0.tar", 3, checksum(b"tar")))
    notes = write_files(cache.folder, {"1-notes.txt": "mine"}) / "1-notes.txt"
    assert str(cached.parent) in reasons(clean(virtex)) and cached.exists()
    del cache
    assert clean(virtex)["bytes"] == 3 and not cached.exists() and notes.exists()


def test_a_call_that_has_ended_no_longer_holds_the_cache(virtex):
    remote = Location(f"memory://{uuid.uuid4().hex}")
    (remote / "0.tar").write_bytes(b"tar")
    cache = NodeCache.of(DataConfig())  # it outlives the call, as in a notebook's last traceback
    exclusive_api_call(lambda: str(cache.fetch(remote, StoredFile("0.tar", 3, checksum(b"tar")))))()
    assert clean(virtex)["bytes"] == 3


@pytest.mark.cluster
def test_on_a_bucket(bucket, original, tiny, tmp_path, monkeypatch):
    virtex = Virtex(f"{bucket}/{uuid.uuid4().hex}")
    storage, photos = Location.parse(virtex.storage), original[0].parent / "d"
    assert virtex("shard", photos, "--name", "d", "--local", "--json").json
    command = "pretrain", *tiny, "--data", "d", "--name", "r", f"data.cache_dir={tmp_path / 'own'}"
    result = virtex(*command).json
    others = ["runs/r/notes.txt", "runs/r2/run.txt", "datasets/d/x.tar", "datasets/dd/x.tar"]
    for path in [*others, "datasets/d/staging/train-000000.images"]:
        (storage / path).write_bytes(b"x")
    name, prefix = storage.path.split("/")
    for key in (
        f"{prefix}/runs/r/model.safetensors",
        f"{prefix}/mine.bin",
        f"{prefix}2/runs/r/stop",
    ):
        upload = {"Bucket": name, "Key": key}
        upload["UploadId"] = storage.fs.call_s3("create_multipart_upload", **upload)["UploadId"]
        storage.fs.call_s3("upload_part", PartNumber=1, Body=b"12345", **upload)

    before, done = stored(virtex.storage), clean(virtex)
    assert "is reading from" not in reasons(done)
    assert [item["kind"] for item in done["items"]] == ["checkpoints", "partial files", "cache"]
    gone = set(before) - set(stored(virtex.storage))
    assert gone == {path for path in before if "/checkpoints/" in path or "/staging/" in path}
    assert os.listdir(tmp_path / "own/shards") == ["locks"]
    monkeypatch.setattr(cleaning, "ABANDONED_AFTER_SECONDS", 0)
    time.sleep(0.01)
    assert clean(virtex)["bytes"] == 5
    assert [each.path for each in unfinished_uploads(storage)] == ["mine.bin"]
    assert virtex(*command).json == result

    with leases.lease(storage / "runs/r", "it"):
        assert '"r"' in virtex("delete", "run", "r", "--yes").refusal
        assert '"r"' in virtex("delete", "dataset", "d", "--yes").refusal
    (storage / "datasets/d/manifest.json").delete()  # as an interrupted delete leaves it
    for target in (("run", "r"), ("dataset", "d")):
        assert virtex("delete", *target, "--yes", "--json").json["removed"]
    assert {p for p in stored(virtex.storage) if not p.startswith("checksums/")} == set(others)


@pytest.mark.cluster
def test_status_does_not_list_the_shards_of_a_finished_dataset(bucket, original, monkeypatch):
    virtex = Virtex(f"{bucket}/{uuid.uuid4().hex}")
    assert Sharding(virtex)(original[0].parent / "d", "--shard-size", 2).json
    fs, listed = Location.parse(virtex.storage).fs, []
    call = fs._call_s3

    async def recording(method, *arguments, **keywords):
        answer = await call(method, *arguments, **keywords)
        listed.extend(each["Key"] for each in answer.get("Contents", ()))
        return answer

    monkeypatch.setattr(fs, "_call_s3", recording)
    assert "Datasets and runs take" in virtex("status").out
    assert sum("/train-" in key for key in listed) <= 2  # those show that the folder exists
    assert Location.parse(virtex.storage).tree() and sum("/train-" in key for key in listed) >= 12
