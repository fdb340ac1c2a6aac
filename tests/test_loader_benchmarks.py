"""That the loader's and CoCa's benchmarks run. Their figures are not judged here."""

import importlib.util

import pytest

from benchmarks.coca.flops import gflop_per_image, vit_gflop_per_image
from benchmarks.coca.sides import DROPPED, FULL, VIT, Web
from benchmarks.host import coca, decoding
from benchmarks.host.table import Options
from pipeline.recipes.files import read_recipe
from pipeline.recipes.resolve import resolve


def test_the_loader_row_has_a_value_of_each_side_for_each_round(tmp_path):
    (row,) = decoding.measure(Options(tmp_path, rounds=2, small=True))
    assert len(row.before) == len(row.now) == 2
    assert "generated JPEGs" in row.note


def test_the_full_size_of_the_comparison_is_the_web_recipe():
    web = resolve(read_recipe("web"), {})
    assert (web.model.backbone, web.model.drop_visual_tokens) == (f"timm:{VIT}", DROPPED)
    assert (web.model.width, web.model.depth) == (FULL.width, FULL.vit_depth // 2)
    assert web.data.vocab_size == FULL.vocabulary


def test_the_flop_count_includes_attention_and_the_backward_pass():
    vit = vit_gflop_per_image(FULL, 224)
    assert vit == pytest.approx(3 * 2 * 17.5, rel=0.01)  # ViT-B/16 has 17.5 G multiply-adds
    assert vit < gflop_per_image(Web(224), FULL, [12] * 4) < 1.3 * vit


def test_without_open_clip_the_comparison_says_how_to_install_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert coca.measure(Options(tmp_path)) == []
    assert "pip install 'open_clip_torch[training]'" in capsys.readouterr().out
