"""MinIO, behind a proxy that makes it fail."""

import itertools
import os
import uuid

import pytest
from s3fs import S3FileSystem

from pipeline.config import DataConfig
from pipeline.data.shards.cache import NodeCache
from pipeline.data.shards.manifest import StoredFile
from pipeline.errors import DamagedError
from pipeline.io import retries
from pipeline.io.retries import StorageDownError
from pipeline.io.serialization import checksum
from pipeline.io.storage import Location
from pipeline.runs.run import Run
from pipeline.train.checkpoints import Checkpoints
from tests.support.command import Virtex
from tests.support.proxy import FAULTS, proxy_for
from tests.support.runs import RUN, assert_same, folder
from tests.support.servers import free_port
from tests.support.tiny import tiny_batch, train_tiny

pytestmark = pytest.mark.cluster

CONTENT = os.urandom(300_000)
SHARD = StoredFile("train-000000.tar", len(CONTENT), checksum(CONTENT))


@pytest.fixture
def endpoint(bucket, monkeypatch):
    """Sets the endpoint, and returns a new place that is reached through it."""

    def at(url, boto_attempts=1):
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", str(boto_attempts))
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        S3FileSystem.clear_instance_cache()
        return Location.parse(f"{bucket}/{uuid.uuid4().hex}")

    monkeypatch.setattr(retries, "LONGEST_PAUSE_SECONDS", 0.1)
    yield at
    S3FileSystem.clear_instance_cache()


@pytest.fixture
def proxy(bucket):
    with proxy_for(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        yield proxy


@pytest.fixture
def place(proxy, endpoint):
    return endpoint(proxy.url)


def downloads(ending):
    return lambda method, path: method == "GET" and path.endswith(ending)


@pytest.mark.parametrize("fault", ["down", "busy", "unanswered"])
def test_every_operation_outlasts_a_fault(proxy, place, tmp_path, fault):
    file, local = place / "file", tmp_path / "file"
    operations = [
        (lambda: file.write_bytes(CONTENT), None),
        (file.read_bytes, CONTENT),
        (lambda: file.open().read(), CONTENT),
        (file.is_file, True),
        (file.size, len(CONTENT)),
        (lambda: file.download(local), None),
        (lambda: (place / "copy").upload(local), None),
        (file.delete, None),
        (place.names, ["copy"]),
        (place.files, {"copy": len(CONTENT)}),
        (lambda: file.create(b"mine"), None),
    ]
    for operation, expected in operations:
        proxy.fail(fault, times=2)
        assert operation() == expected
    assert len(proxy.injected) == 2 * len(operations)


@pytest.mark.parametrize("fault", ["cut", "short"])
def test_a_download_that_ends_early_is_repeated(proxy, place, tmp_path, fault):
    file = place / SHARD.name
    file.write_bytes(CONTENT)
    cache = NodeCache.of(DataConfig(cache_dir=str(tmp_path)))
    for read in (lambda: cache.read(place, SHARD, 0, SHARD.bytes), lambda: file.open().read()):
        proxy.fail(fault, times=2, only=downloads(".tar"))
        assert read() == CONTENT
    assert len(proxy.injected) == 4


def test_a_shard_that_never_arrives_whole_is_named(proxy, place, tmp_path):
    (place / SHARD.name).write_bytes(CONTENT)
    proxy.fail("short", only=downloads(".tar"))
    with pytest.raises(DamagedError, match=r"train-000000\.tar.*\b3\b"):
        NodeCache.of(DataConfig(cache_dir=str(tmp_path))).fetch(place, SHARD)
    assert len(proxy.injected) == 3


def test_a_long_outage_ends_the_run_and_a_repeat_resumes_it(
    proxy, place, tiny_weights, monkeypatch
):
    monkeypatch.setenv("VIRTEX_STORAGE_PATIENCE", "1")
    run = Run(place, "run")
    proxy.fail("busy", only=lambda method, path: "step-000000021" in path)
    with pytest.raises(StorageDownError, match=r"step-000000021.*503"):
        train_tiny(run)

    proxy.fail("down", only=downloads("14.safetensors"))
    with pytest.raises(StorageDownError):  # and is not taken for damage
        train_tiny(run)

    proxy.fail("short", times=1, only=downloads("14.safetensors"))
    built = []
    _, weights = train_tiny(run, lambda step, slots: built.append(step) or tiny_batch(step, slots))
    assert (built[0], weights) == (14, tiny_weights)
    assert Checkpoints(run.checkpoints).steps() == [21, 24]


def test_a_wrong_endpoint_is_refused_without_the_long_wait(endpoint, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_CONTACT_SECONDS", 0.5)
    virtex = Virtex(endpoint(f"http://127.0.0.1:{free_port()}"))
    assert "AWS_ENDPOINT_URL" in virtex("status").refusal


def test_a_patience_that_is_no_number_is_refused(place, monkeypatch):
    monkeypatch.setenv("VIRTEX_STORAGE_PATIENCE", "5m")
    assert 'VIRTEX_STORAGE_PATIENCE is "5m"' in Virtex(place)("status").refusal


@pytest.mark.slow
def test_a_run_on_failing_storage_ends_with_the_same_weights(
    proxy, endpoint, undisturbed, tmp_path
):
    """One request in ten fails, shards arrive cut, and a checkpoint meets an outage."""
    requests, in_turn = itertools.count(), itertools.cycle(["busy", "down", "unanswered"])
    shard_faults, outage = iter(["cut", "short", "garbled"]), iter(["down"] * 9)

    def fault(method, path):
        if downloads(".tar")(method, path):
            return next(shard_faults, None)
        if "step-000000014" in path:
            return next(outage, None)
        return next(in_turn) if next(requests) % 10 == 0 else None

    proxy.fault = fault
    virtex = Virtex(str(endpoint(proxy.url, boto_attempts=3)))
    finished = virtex(*RUN, "--name", "r", "--local", f"data.cache_dir={tmp_path}")
    proxy.recover()
    assert finished.json and "Fetching it again" in finished.err
    assert set(proxy.injected) == set(FAULTS)
    assert_same(folder(virtex, "r"), undisturbed)
