"""Each loss against a plain computation: torch's own decoder layers, one caption at a time."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from pipeline.config import ModelConfig
from pipeline.data.tokenizer import EOS, MASK, SOS, UNKNOWN
from pipeline.model.objectives import OBJECTIVES
from pipeline.model.objectives.base import Example, Vocabulary
from pipeline.model.packing import IGNORED, Layout
from pipeline.model.textual import random_cells

CAPTIONS = [[SOS, 5, 9, UNKNOWN, 5, 7, 11, 12, 13, 6, EOS], [SOS, 8, EOS], [SOS, 4, 4, 19, EOS]]
CATEGORIES = [[0], [1, 3], [0, 1, 2]]
FEATURES = torch.randn(3, 512, 2, 2, generator=torch.Generator().manual_seed(0))


def build(objective, **settings):
    torch.manual_seed(0)
    config = ModelConfig("resnet18", objective=objective, width=128, depth=2, **settings)
    model = OBJECTIVES[objective](config, Vocabulary(20, 12, 4)).eval().requires_grad_(False)
    for weight in model.head.parameters():  # so that the directions differ, and biases count
        weight += 0.1 * torch.randn_like(weight)
    return model


def examples(captions=CAPTIONS):
    return [
        Example(tokens, np.random.default_rng(n), CATEGORIES[n % 3])
        for n, tokens in enumerate(captions)
    ]


def loss_of(model, bucketed):
    targets = model.targets(examples(), bucketed=bucketed)
    return float(sum(model.losses(FEATURES, targets).values()) / targets["count"])


def stock_layer(ours, pre_norm):
    layer = nn.TransformerDecoderLayer(128, 2, 512, activation="gelu", norm_first=pre_norm).eval()
    layer.self_attn.out_proj, layer.multihead_attn.out_proj = ours.self_out, ours.grid_out
    for kind in ("weight", "bias"):
        setattr(layer.self_attn, f"in_proj_{kind}", getattr(ours.self_qkv, kind))
        joined = torch.cat([getattr(ours.grid_query, kind), getattr(ours.grid_key_value, kind)])
        setattr(layer.multihead_attn, f"in_proj_{kind}", nn.Parameter(joined, False))
    layer.linear1, layer.linear2 = ours.expand, ours.contract
    layer.norm1, layer.norm2, layer.norm3 = ours.self_norm, ours.grid_norm, ours.feed_forward_norm
    return layer


def log_probabilities(head, decoder, tokens, features, causal, pre_norm=False):
    words = head.embedding.words.weight
    rows = head.embedding.norm(words[tokens] + head.embedding.positions.weight[: len(tokens)])
    mask = nn.Transformer.generate_square_subsequent_mask(len(tokens)) if causal else None
    for layer in head.decoders[decoder].layers:
        rows = stock_layer(layer, pre_norm)(rows, head.projection(features.flatten(1).T), mask)
    if pre_norm:
        rows = nn.functional.layer_norm(
            rows, [128], *head.decoders[decoder].final_norm.parameters()
        )
    return (rows @ words.T + head.output_bias).log_softmax(1)


@pytest.mark.parametrize("bucketed", [False, True])
@pytest.mark.parametrize(
    ("objective", "strides"),
    [("bicaptioning", {"forwards": 1, "backwards": -1}), ("forward", {"forwards": 1})],
)
def test_captioning_is_the_mean_over_next_tokens_unknown_ones_too(objective, strides, bucketed):
    model, expected = build(objective), 0
    for decoder, stride in strides.items():
        terms = []
        for caption, features in zip(CAPTIONS, FEATURES, strict=True):
            tokens = caption[::stride]
            table = log_probabilities(model.head, decoder, tokens, features, causal=True)
            terms += [-float(table[place, token]) for place, token in enumerate(tokens[1:])]
        expected += np.mean(terms)
    assert loss_of(model, bucketed) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("bucketed", [False, True])
def test_a_match_is_the_captions_log_likelihood_in_both_directions(bucketed):
    model, expected = build("bicaptioning"), [0] * len(CAPTIONS)
    for n, features in enumerate(FEATURES):
        for decoder, tokens in (("forwards", CAPTIONS[n]), ("backwards", CAPTIONS[n][::-1])):
            table = log_probabilities(model.head, decoder, tokens, features, causal=True)
            expected[n] += sum(float(table[place, token]) for place, token in enumerate(tokens[1:]))
    found = model.match(FEATURES, model.targets(examples(), bucketed=bucketed))
    assert found.tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("bucketed", [False, True])
def test_contrastive_is_the_mean_of_finding_the_caption_and_finding_the_image(bucketed):
    model = build("contrastive")
    alone = [model.targets([example]) for example in examples()]
    cosines = torch.tensor([[model.match(image[None], c) for c in alone] for image in FEATURES])
    logits = cosines / 0.07
    expected = -(logits.log_softmax(0).diag().mean() + logits.log_softmax(1).diag().mean()) / 2
    assert loss_of(model, bucketed) == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize("bucketed", [False, True])
def test_the_contrastive_term_pairs_projected_images_with_their_words_in_training_only(bucketed):
    model = build("bicaptioning", contrast=0.5, dropout=0)
    words = torch.stack([model.head.embedding.words.weight[c[:-1]].mean(0) for c in CAPTIONS])
    images = model.head.project(FEATURES).mean(1)
    logits = 10 * torch.cosine_similarity(images[:, None], words[None], dim=2)
    pairs = -(logits.log_softmax(0).diag() + logits.log_softmax(1).diag()) / 2
    term = 0.5 * np.average(pairs, weights=[len(caption) - 1 for caption in CAPTIONS])
    without = loss_of(model, bucketed)
    assert without == pytest.approx(loss_of(build("bicaptioning"), bucketed))
    assert loss_of(model.train(), bucketed) == pytest.approx(without + term, rel=1e-5)


@pytest.mark.parametrize("bucketed", [False, True])
@pytest.mark.parametrize("parallel", [(), (1,), (0, 2)])
def test_pre_norm_decoders_predict_in_parallel_from_a_full_row_of_masks(parallel, bucketed):
    model, expected = build("bicaptioning", pre_norm=True), [0] * len(CAPTIONS)
    for n, features in enumerate(FEATURES):
        for decoder, tokens in (("forwards", CAPTIONS[n]), ("backwards", CAPTIONS[n][::-1])):
            seen, causal = ([MASK] * 11, False) if n in parallel else (tokens, True)
            table = log_probabilities(model.head, decoder, seen, features, causal, pre_norm=True)
            expected[n] += sum(float(table[place, token]) for place, token in enumerate(tokens[1:]))
    mixed = [replace(each, parallel=n in parallel) for n, each in enumerate(examples())]
    targets = model.targets(mixed, bucketed=bucketed)
    assert model.match(FEATURES, targets).tolist() == pytest.approx(expected, rel=1e-5)
    assert targets["count"] == sum(len(caption) - 1 for caption in CAPTIONS)


def test_a_parallel_prediction_sees_no_caption_token_and_not_the_length():
    model = build("forward", pre_norm=True)

    def loss_of_the_third_word(first, parallel):
        mixed = examples([first, *CAPTIONS[1:]])
        targets = model.targets([replace(mixed[0], parallel=parallel), *mixed[1:]])
        rows = model.token_losses(FEATURES, targets)["forwards"]
        return float(Layout(targets["real"], targets["places"]).pad(rows[:, None])[0, 2])

    one, other = [SOS, 5, 6, 7, EOS], [SOS, 9, 10, 7, 11, 12, 13, EOS]
    assert loss_of_the_third_word(one, True) == pytest.approx(loss_of_the_third_word(other, True))
    assert abs(loss_of_the_third_word(one, False) - loss_of_the_third_word(other, False)) > 0.01


@pytest.mark.parametrize("objective", ["forward", "masked_lm"])
def test_training_shows_the_decoder_only_the_kept_visual_tokens(objective):
    model = build(objective, dropout=0, drop_visual_tokens=0.65)
    features = torch.randn(3, 512, 4, 5, requires_grad=True)
    targets = model.targets(examples())

    def cells_used():
        (gradient,) = torch.autograd.grad(sum(model.losses(features, targets).values()), features)
        return gradient.any(1).flatten(1)

    assert cells_used().all()
    model.train()
    used = cells_used()
    assert used.sum(1).tolist() == [7, 7, 7] and len(used.unique(dim=0)) == 3


def test_visual_tokens_are_kept_evenly_and_independently_by_each_images_seed():
    numbered, seeds = (
        torch.arange(20.0).view(1, 1, 4, 5).expand(4000, -1, -1, -1),
        torch.arange(4000),
    )
    cells = random_cells(numbered, 0.35, seeds).flatten(1).long()
    kept = torch.zeros(4000, 20).scatter(1, cells, 1)
    together = kept.T @ kept / 4000
    assert (together.diag() - 7 / 20).abs().max() < 0.03
    assert (together - 7 / 20 * 6 / 19)[~torch.eye(20, dtype=bool)].abs().max() < 0.025
    assert torch.equal(random_cells(numbered[:2], 0.35, seeds[5:7]).flatten(1).long(), cells[5:7])
    assert random_cells(numbered[:1], 0.01, seeds[:1]).shape == (1, 1, 1, 1)


def test_a_new_caption_shape_compiles_the_backbone_no_second_time():
    model, graphs = build("bicaptioning"), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph.code) or graph)
    pixels = {"pixels": torch.zeros(3, 32, 32, 3, dtype=torch.uint8)}
    for words in (1, 5, 9):
        captions = examples([[SOS, *[5] * words, EOS]] * 3)
        batch = pixels | model.targets(captions, bucketed=True)
        torch.testing.assert_close(compiled(batch), model(batch))
    assert ["conv2d" in code for code in graphs] == [True, False, False]


@pytest.mark.parametrize("bucketed", [False, True])
def test_masked_lm_is_the_mean_over_masked_places(bucketed):
    model, terms = build("masked_lm"), []
    inputs = model.targets(examples())["inputs"].split(list(map(len, CAPTIONS)))
    for caption, seen, features in zip(CAPTIONS, inputs, FEATURES, strict=True):
        table = log_probabilities(model.head, "masked", seen, features, causal=False)
        terms += [-float(table[n, token]) for n, token in enumerate(caption) if seen[n] == MASK]
    assert loss_of(model, bucketed) == pytest.approx(np.mean(terms), rel=1e-5)


def test_masking_has_the_protocols_rates():
    model, caption = build("masked_lm"), [SOS, *range(4, 14), EOS]  # 15% of 10, rounded up, is 2
    inputs = model.targets(examples([caption] * 4000))["inputs"].view(4000, -1)
    changed = inputs != torch.tensor(caption)
    assert not changed[:, [0, -1]].any() and changed.sum(1).max() == 2
    assert (inputs == MASK).sum() / 8000 == pytest.approx(0.85, abs=0.015)
    # One random token in 16 is the token itself.
    assert (changed & (inputs != MASK)).sum() / 8000 == pytest.approx(0.1 * 15 / 16, abs=0.012)
    lone = model.targets(examples([[SOS, 8, EOS]] * 200))
    assert lone["count"] == 200 and IGNORED not in lone["hidden"]


@pytest.mark.parametrize(
    ("objective", "labels"),
    [
        ("token_classification", [[5, 6, 7, 9, 11, 12, 13], [8], [4, 19]]),
        ("multilabel", CATEGORIES),
    ],
)
def test_classification_spreads_the_target_over_an_images_labels(objective, labels):
    model, terms = build(objective), []
    for own, features in zip(labels, FEATURES.numpy(), strict=True):
        scores = model.head.weight.numpy() @ features.mean((1, 2)) + model.head.bias.numpy()
        terms.append(math.log(np.exp(scores).sum()) - scores[own].mean())
    assert loss_of(model, False) == pytest.approx(np.mean(terms), rel=1e-5)


@pytest.mark.parametrize(
    ("backbone", "depth", "width", "parameters"),
    [
        ("resnet50", 1, 512, 38_111_568),
        ("resnet50", 1, 768, 51_699_792),
        ("resnet50", 1, 1024, 69_482_320),
        ("resnet50", 1, 2048, 182_555_472),
        ("resnet50", 2, 1024, 103_075_664),
        ("resnet50", 3, 1024, 136_669_008),
        ("resnet50", 4, 1024, 170_262_352),
        ("resnet101", 1, 1024, 88_474_448),
        ("wide_resnet50_2", 1, 1024, 112_808_528),
    ],
)
def test_the_model_has_the_authors_parameter_count(backbone, depth, width, parameters):
    config = ModelConfig(backbone, width=width, depth=depth)
    with torch.device("meta"):
        model = OBJECTIVES["bicaptioning"](config, Vocabulary(10_000, 30))
    assert sum(weight.numel() for weight in model.parameters()) == parameters
