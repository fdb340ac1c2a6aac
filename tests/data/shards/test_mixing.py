from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config import Config, DataConfig, TrainConfig
from pipeline.data.content import Hasher
from pipeline.data.order import SampleOrder, share
from pipeline.data.shards.batches import Mixture, TrainingReader, parse_shares
from pipeline.data.shards.manifest import Shard, StoredFile
from pipeline.data.shards.read import Part, Subset
from pipeline.errors import UsageError
from pipeline.io.storage import Location
from pipeline.pretrain import vocabulary
from pipeline.pretrain.command import plan_pretraining
from pipeline.pretrain.datasets import find_captions
from pipeline.train import corpus
from tests.support.sources import pairs, write_files, write_tar

pytestmark = pytest.mark.usefixtures("untracked")

WEIGHTS = st.lists(st.integers(1, 9), min_size=2, max_size=4)


def subset(*sizes):
    parts = (
        Part(Shard("", 0, "", n, n, StoredFile("", 0, "")), range(n), Location("/")) for n in sizes
    )
    return Subset(Location("/"), tuple(parts), ())


def reader(weights, batch_size):
    shares = tuple(Fraction(weight, sum(weights)) for weight in weights)
    mixture = Mixture(tuple(subset(40, 24) for _ in weights), shares)
    return TrainingReader(mixture, Config(train=TrainConfig(batch_size=batch_size)))


@given(WEIGHTS, st.integers(1, 40), st.integers(0, 10**9), st.integers(1, 5))
def test_a_batch_holds_the_shares_and_does_not_depend_on_the_ranks(weights, size, step, ranks):
    whole = list(reader(weights, size).picks(step, range(size)))
    slices = [reader(weights, size).picks(step, share(size, ranks, rank)) for rank in range(ranks)]
    assert [pick for own in slices for pick in own] == whole
    counts = Counter(dataset for dataset, _ in whole)
    for dataset, weight in enumerate(weights):
        assert abs(counts[dataset] - size * weight / sum(weights)) < len(weights) - 1 + 1e-9


def test_each_dataset_goes_through_its_own_epochs():
    mixed = reader([3, 1], 8)
    picks = [pick for step in range(32) for _, pick in mixed.picks(step, range(8))]
    visits = Counter(pick.sample for pick in picks)
    assert [visits[sample] for sample in range(128)] == [3] * 64 + [1] * 64
    assert len({(pick.sample, pick.epoch) for pick in picks}) == len(picks)


@given(st.integers(0, 10**6))
def test_one_dataset_keeps_its_own_order(step):
    picks = [pick for _, pick in reader([1], 6).picks(step, range(6))]
    assert picks == SampleOrder([40, 24], 6, 0, 512).picks(step, range(6))


def test_weights_are_shares():
    assert parse_shares("a,b:1.5, c:.5") == {"a,b": Fraction(3, 4), "c": Fraction(1, 4)}
    assert parse_shares("a,b") == {"a,b": 1}


@pytest.mark.parametrize("text", ["a:3,b", "a:0,b:1", "a:-1", "a:nan", "a:", ":1", "a:1,a:2"])
def test_a_bad_mixture_is_refused(text):
    with pytest.raises(UsageError, match=r"data\.dataset"):
        parse_shares(text)


@pytest.fixture
def two(shard, tmp_path):
    """The datasets "own", with the pictures 0 to 8, and "web", with 10 to 29."""
    assert shard(write_files(tmp_path / "own", pairs(range(9))), name="own").json
    for tar in range(4):
        write_tar(tmp_path / f"web/{tar}.tar", pairs(range(10 + 5 * tar, 15 + 5 * tar)))
    assert shard(tmp_path / "web", name="web").json
    return shard


def test_the_shares_are_part_of_a_runs_identity(two):
    def identity(text):
        config = Config(data=DataConfig(dataset=text))
        found = find_captions(config, storage := two.dataset().storage, Hasher(storage))
        return plan_pretraining("paper", config, found).experiment.identity

    assert identity("own:3,web:1") == identity("own:0.75,web:0.25") != identity("own:1,web:1")
    assert identity("own") == identity("own:2") != identity("own:3,web:1")
    with pytest.raises(UsageError, match='"web"'):
        identity("own:3,wep:1")
    with pytest.raises(UsageError, match="--data coco:3,web:1"):
        identity("own,web")


def test_a_mixture_trains_on_all_and_validates_on_the_first(two, virtex):
    arguments = "--recipe", "smoke", "--local", "--json", "train.steps=2", "data.image_size=32"
    result = virtex("pretrain", "--data", "own:3,web:1", *arguments).json
    assert (result["train_images"], result["eval_images"]) == (8 + 20, 1)
    assert result["mixture"] == {"own": 0.75, "web": 0.25}
    renamed = virtex("pretrain", "--data", "own:1,web:1", "--name", result["name"], *arguments)
    assert "own:0.75,web:0.25" in renamed.refusal
    config = Config(data=DataConfig(dataset="own:3,web:1"), train=TrainConfig(batch_size=8))
    mixed = TrainingReader(corpus.open_corpus(two.dataset("own"), config).train, config)
    assert sum(".tar/" in sample.source for _, sample in mixed.samples(5, range(8))) == 2


def test_the_tokenizers_sample_is_bounded_and_follows_the_shares(two, monkeypatch):
    config = Config(data=DataConfig(dataset="own:3,web:1"))
    train = corpus.open_corpus(two.dataset("own"), config).train
    numbers = [int(text.split()[1]) for text in vocabulary.caption_sample(train, config.data, 8)]
    assert (len(numbers), sum(number >= 10 for number in numbers)) == (8, 2)

    monkeypatch.setattr(vocabulary, "TOKENIZER_CAPTIONS", 1)
    tokenizer = vocabulary.train_tokenizer(two.subset("web"), config.data)
    assert sum(tokenizer.decode(tokenizer.encode(d, 9)) == d for d in "0123456789") <= 2
    monkeypatch.setattr(vocabulary, "TOKENIZER_CHARACTERS", 25)
    assert len(list(vocabulary.caption_sample(two.subset("web"), config.data, 100))) == 3
