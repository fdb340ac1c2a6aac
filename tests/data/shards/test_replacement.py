"""Images in another tool's tar that pass indexing, and fail to decode in training."""

import json

import pytest

from pipeline.config import DataConfig
from pipeline.data.images.decoding import BadImageError, decode
from pipeline.data.shards.read import Reader
from pipeline.errors import PipelineError
from tests.support.sources import pairs, picture, write_tar

pytestmark = pytest.mark.usefixtures("untracked")

SETTINGS = "--recipe", "smoke", "--data", "d", "--local", "--json", "data.image_size=32"


@pytest.fixture
def web(shard, tmp_path):
    def index(count, cut):
        members = pairs(range(count)) | {f"{n:03d}.jpg": picture(n)[:-9] for n in cut}
        assert shard(write_tar(tmp_path / "t.tar", members)).json["rejected"] == 0
        return shard.subset()

    return index


def test_the_next_good_sample_stands_in_with_its_own_caption(web):
    reader = Reader(web(6, cut=[1, 2, 5]), DataConfig())
    for positions in (range(6), reversed(range(6))):
        found = {n: reader[n] for n in positions}
        assert [found[n].image.width - 40 for n in range(6)] == [0, 3, 3, 3, 4, 0]
        assert [n for n in range(6) if found[n].replaced] == [1, 2, 5]
        assert found[1].captions == ["picture 3"]
    with pytest.raises(BadImageError):
        decode(reader.file(1))


def test_a_replacement_never_comes_from_the_hold_out(web):
    train, _ = web(4, cut=[2]).divide([3])
    assert Reader(train, DataConfig())[2].captions == ["picture 0"]


def test_the_search_for_one_is_bounded(web):
    with pytest.raises(PipelineError, match=r"t\.tar/000\.jpg.* 24 "):
        Reader(web(3, cut=range(3)), DataConfig())[0]


def test_a_run_names_and_counts_what_it_replaces(virtex, web):
    _, val = web(101, cut=[3]).hold_out()
    assert "t.tar/003.jpg" not in [row["source"] for row in val.index_rows()]
    run = virtex("pretrain", *SETTINGS, "--name", "r", "train.batch_size=33", "train.steps=3")
    assert run.json["metrics"]["val_loss"] > 0 and "t.tar/003.jpg" in run.err
    rows = (virtex.storage / "runs/r/metrics.jsonl").read_text().splitlines()
    assert json.loads(rows[-1])["replaced_images"] == 1


def test_a_run_stops_past_the_limit(virtex, web):
    web(65, cut=range(0, 64, 2))
    run = virtex("pretrain", *SETTINGS, "train.batch_size=32", "train.steps=4")
    assert run.status and "data.max_replaced" in run.err and "Traceback" not in run.err
