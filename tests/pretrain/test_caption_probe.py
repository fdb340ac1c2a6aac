import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score

from pipeline.data.seeds import generator
from pipeline.data.words import words_in
from pipeline.pretrain.bootstrap import (
    Score,
    resample_counts,
    shuffled_mean_ap,
    weighted_mean_ap,
)
from pipeline.pretrain.comparison import Comparison
from pipeline.pretrain.probes import CaptionProbe
from pipeline.pretrain.sample import CorpusSample


@given(st.integers(0, 1000))
def test_the_weighted_average_precision_is_scikit_learns_with_ties_too(seed):
    random = np.random.default_rng(seed)
    predictions, labels = random.integers(6, size=(30, 3)) / 2, random.integers(-1, 2, (30, 3))
    labels[0], weights = 1, resample_counts(30)[seed % 100] + (np.arange(30) == 0)
    expected = [
        average_precision_score(own[own != 0] == 1, each[own != 0], sample_weight=weights[own != 0])
        for each, own in zip(predictions.T, labels.T, strict=True)
    ]
    found = weighted_mean_ap(predictions, labels == 1, labels == -1, weights[None])
    assert found[0] == pytest.approx(100 * np.mean(expected))


def scored(seed, signal):
    """Features that show ten words through noise."""
    random = np.random.default_rng(seed)
    words = random.random((400, 10)) < 0.2
    features = signal * words @ np.eye(10, 32) + random.normal(size=(400, 32))
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    probe = CaptionProbe(words[:300].astype(np.float32), words[300:])
    return probe.score(*torch.from_numpy(features).split(300))


def test_the_score_follows_the_information_in_the_features():
    none, some, much = (scored(0, signal) for signal in (0, 1.5, 20))
    assert none.value < 30 < some.value < 90 < much.value
    assert (none.above_chance, some.above_chance) == (False, True)


def test_the_standard_error_is_the_spread_over_fresh_samples():
    scores = [scored(seed, 1.5) for seed in range(30)]
    spread = np.std([score.value for score in scores], ddof=1)
    assert np.mean([score.error for score in scores]) == pytest.approx(spread, rel=0.35)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("A Dog, a dog.", ["a", "dog", "a", "dog"]),
        ("bò và bơ", ["bò", "và", "bơ"]),
        ("एक कुत्ता", ["एक", "कुत्ता"]),
        ("小狗。", ["小", "狗", "小狗"]),
    ],
)
def test_words_of_any_script(text, words):
    assert words_in(text) == words


def test_words_that_every_image_or_only_one_has_are_left_out():
    captions = [[f"a id{n} {'cat' if n % 2 else 'dog'}"] for n in range(20)]
    probe = CaptionProbe.of(CorpusSample(((), range(20)), 2 * captions))
    assert probe.present.tolist() == 10 * [[True, False], [False, True]]


def score(value, noise=0.0, above_chance=True):
    return Score(value, [value - noise, value + noise] * 50, above_chance)


@pytest.mark.parametrize(
    ("after", "kept"),
    [
        (score(72, noise=4), False),  # the shared noise cancels, as the error is paired
        (score(72, noise=0), True),
        (score(69, noise=3), True),
        (score(80, noise=3, above_chance=False), True),
    ],
)
def test_the_start_is_kept_unless_beaten_by_the_paired_error(after, kept):
    comparison = Comparison({"caption_probe": score(70, noise=3)}, {"caption_probe": after}, True)
    assert comparison.keeps_start == kept
    assert comparison.metrics()["caption_probe"] == (70 if kept else after.value)


@pytest.mark.parametrize(
    ("captions", "clusters", "kept"),
    [
        (score(90), score(49), True),
        (score(60), score(55), False),
        (score(90, 0, False), score(55), True),
    ],
)
def test_the_cluster_probe_decides_if_the_captions_say_anything(captions, clusters, kept):
    before = {"caption_probe": score(70), "cluster_probe": score(50)}
    after = {"caption_probe": captions, "cluster_probe": clusters}
    assert Comparison(before, after, True).keeps_start == kept


@pytest.mark.parametrize(("after", "kept"), [(49.9, True), (50.1, False)])
def test_outside_adapt_any_gain_counts(after, kept):
    before, trained = {"probe_top1": score(50)}, {"probe_top1": score(after)}
    assert Comparison(before, trained, "auto").keeps_start == kept


def test_the_labelled_probe_decides_where_there_is_one():
    before = {"caption_probe": score(70), "probe_top1": score(50)}
    after = {"caption_probe": score(90), "probe_top1": score(49)}
    assert Comparison(before, after, True).keeps_start
    assert Comparison(before, after, False).details()["below_start"]


@given(st.integers(0, 1000))
def test_the_score_by_chance_is_that_of_shuffled_labels_with_ties_too(seed):
    random, shuffler = np.random.default_rng(seed), generator("chance")
    predictions, present = random.integers(6, size=(30, 3)) / 2, random.random((30, 3)) < 0.3
    present[0] = True
    shuffles = [shuffler.permutation(present) for _ in range(2)]
    expected = [100 * average_precision_score(each, predictions) for each in shuffles]
    assert shuffled_mean_ap(predictions, present, 2) == pytest.approx(expected)
