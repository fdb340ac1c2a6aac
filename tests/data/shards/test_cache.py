"""Reading shards from a real S3 server, through a node's cache."""

import uuid

import pytest

from pipeline.config import Config, DataConfig, TrainConfig
from pipeline.data.shards.batches import TrainingReader, require_cache_room
from pipeline.data.shards.manifest import DatasetFolder
from pipeline.data.shards.read import Reader, Subset
from pipeline.errors import PipelineError, UsageError
from pipeline.io.storage import Location
from tests.support.command import Virtex

pytestmark = pytest.mark.cluster


@pytest.fixture
def remote(bucket, scenes):
    virtex = Virtex(f"{bucket}/{uuid.uuid4().hex}")
    arguments = "--name", "d", "--split", "train", "--shard-size", 8, "--local", "--json"
    assert virtex("shard", scenes("coco", 64), *arguments).json
    dataset = DatasetFolder(Location.parse(virtex.storage), "d")
    return Subset.of(dataset, dataset.splits()["train"])


def cached(folder):
    return {path.name: path.stat().st_size for path in (folder / "shards").glob("[0-9]*")}


def test_a_dataset_larger_than_the_cache_is_read_within_its_size(remote, tmp_path):
    limit = 3 * remote.parts[0].shard.bytes
    reader = Reader(remote, DataConfig(cache_dir=str(tmp_path), cache_gb=limit / 1e9))
    sources = []
    for position in range(len(remote)):
        sources.append(reader[position].source)
        assert 0 < sum(cached(tmp_path).values()) <= limit
    assert sources == [row["source"] for row in remote.index_rows()]


def test_prefetched_shards_serve_a_step_without_the_server(remote, tmp_path):
    config = Config(data=DataConfig(cache_dir=str(tmp_path)), train=TrainConfig(batch_size=8))
    reader = TrainingReader(remote, config)
    reader.prefetch(0, range(8))
    for thread in reader._fetchers:
        thread.join()
    remote.folder.delete_folder()
    assert len(list(reader.samples(0, range(8)))) == 8


@pytest.mark.parametrize("damage", [lambda tar: tar[:-1024], lambda tar: b"x" + tar[1:]])
def test_a_damaged_shard_is_named(remote, tmp_path, damage):
    file = remote.folder / remote.parts[0].shard.name
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(PipelineError, match=r"train-000000\.tar"):
        Reader(remote, DataConfig(cache_dir=str(tmp_path)))[0]


def test_a_cache_below_the_minimum_is_refused(remote):
    with pytest.raises(UsageError, match=r"data\.cache_gb.*1e-05"):
        require_cache_room(remote, Config(data=DataConfig(cache_gb=1e-5)), 1)
