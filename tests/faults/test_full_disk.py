"""A small file system that really fills up."""

import errno
import re
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from pipeline.config import DataConfig
from pipeline.data.shards.cache import NodeCache
from pipeline.data.shards.manifest import StoredFile
from pipeline.errors import PipelineError, disk_full_errors
from pipeline.io.serialization import checksum
from pipeline.io.storage import Location
from pipeline.runs.lease import lease
from pipeline.runs.run import Run
from pipeline.train.checkpoints import Checkpoints
from pipeline.train.loader import load_batches
from pipeline.train.world import World
from tests.support.command import Virtex, wait_until
from tests.support.runs import last_checkpoint
from tests.support.tiny import tiny_batch, train_tiny


@pytest.fixture
def disk(tmp_path):
    """Mounted in another process's namespace, so that it cannot outlive the test."""
    script = 'mount -t tmpfs -o size=4m tmpfs "$0" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    with (
        suppress(FileNotFoundError),
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder,
    ):
        if holder.stdout.readline():
            yield Path(f"/proc/{holder.pid}/root{tmp_path}")
            return
    pytest.skip("a tmpfs cannot be mounted here: that takes Linux with user namespaces")


def fill(disk, leaving=0):
    with (disk / "ballast").open("wb", buffering=0) as ballast:
        with pytest.raises(OSError) as full:
            while True:
                ballast.write(bytes(4096))
        assert full.value.errno == errno.ENOSPC
        ballast.truncate(ballast.tell() - leaving)
    return disk / "ballast"


def test_training_stops_with_whole_files_and_resumes(disk, tiny_weights):
    run = Run(Location.parse(disk), "run")

    def batch(step, slots):
        if step == 14:
            wait_until(lambda: last_checkpoint(run) == 14)
            fill(disk)
        return tiny_batch(step, slots)

    with (
        pytest.raises(PipelineError, match=re.escape(str(run.location))),
        disk_full_errors(),
    ):
        train_tiny(run, batch)
    assert Checkpoints(run.checkpoints).latest().step == 14
    assert [row["step"] for row in run.rows()][:14] == list(range(1, 15))
    assert not list(disk.rglob("*.partial"))
    (disk / "ballast").unlink()
    assert train_tiny(run)[1] == tiny_weights


def test_sharding_says_so_and_goes_on_once_there_is_room(disk, scenes):
    virtex, ballast = Virtex(disk / "store"), fill(disk, leaving=150_000)
    command = "shard", scenes("coco", 64), "--name", "d", "--shard-size", 8, "--local", "--json"
    finished = virtex(*command)
    assert finished.status == 1 and "Traceback" not in finished.err
    assert f"{disk}/store/datasets/d/" in finished.err
    assert not (disk / "store/datasets/d/manifest.json").exists()
    ballast.unlink()
    assert virtex(*command).json["splits"]["train"]["images"] == 64
    stored = Location.parse(disk / "store/datasets/d")
    for shard in (stored / "manifest.json").read_json()["splits"]["train"]["shards"]:
        assert checksum((stored / shard["name"]).read_bytes()) == shard["sha256"]


@pytest.mark.parametrize("leaving", [0, 8192])
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_full_temporary_folder_is_named(disk, virtex, scenes, monkeypatch, untracked, leaving):
    root, out = scenes("coco", 64), f"memory://{disk.name}"
    fill(disk, leaving)
    monkeypatch.setenv("TMPDIR", str(disk))
    monkeypatch.setattr(tempfile, "tempdir", str(disk))
    for command in (
        ("shard", root, "--name", "d", "--local"),
        ("export", "random", f"{out}/a", "--format=timm", "--architecture=resnet18"),
        ("export", "random", f"{out}/a.pth", "--format=torchvision", "--architecture=resnet18"),
    ):
        finished = virtex(*command)
        assert finished.status == 1 and "Traceback" not in finished.err, finished.err
        assert "$TMPDIR" in finished.err and str(disk) in finished.err


def test_a_full_cache_is_explained_from_a_loader_process(disk):
    content, remote = bytes(5_000_000), Location.parse("memory://full-cache")
    (remote / "shard.tar").write_bytes(content)
    shard = StoredFile("shard.tar", len(content), checksum(content))
    cache = NodeCache.of(DataConfig(cache_dir=str(disk)))
    with pytest.raises(PipelineError, match=f"{disk}/shards/"):
        list(
            load_batches(
                lambda _: cache.fetch(remote, shard), [0], World.single_process(), workers=1
            )
        )
    assert not list((disk / "shards").glob("[0-9]*"))


def test_a_lease_that_found_no_room_leaves_nothing(disk):
    fill(disk)
    with pytest.raises(OSError, match="Errno 28"), lease(Location.parse(disk / "run"), "it"):
        pass
    assert not list((disk / "run").iterdir())
