import html
import io
import re

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline.data.images.augment import network_input
from pipeline.data.tokenizer import SOS, Tokenizer
from pipeline.inference.attention import TILE, Word, attention_picture, upsample_map, words_of
from pipeline.inference.beam_search import CachedDecoding, beam_search
from pipeline.inference.caption import Gallery
from pipeline.inference.captioner import Caption, Captioner, Search
from pipeline.io.storage import Location
from pipeline.model.formats.authors import from_authors
from tests.support.authors import POSITIONS, authors_model, scene_tokenizer


@torch.no_grad()
def test_maps_are_the_last_layers_weights_as_torch_computes_them():
    theirs, tokenizer = authors_model("bicaptioning"), scene_tokenizer()
    model = from_authors(theirs.state_dict(), Location.parse("x.pth")).model
    pixels = torch.randint(256, (3, 96, 128, 3), dtype=torch.uint8)
    captions = Captioner(model, tokenizer).caption(pixels, Search(3), attention=True)

    grids = model.head.project(model.backbone(network_input({"pixels": pixels})))
    decoding = CachedDecoding(model.head, grids)
    found = beam_search(decoding, 3, grids.device, beam=3, max_tokens=POSITIONS)
    embedding, decoder, seen = theirs.textual.embedding, theirs.textual.transformer, []
    attention = decoder.layers[-1].multihead_attn
    attention.register_forward_hook(lambda module, inputs, output: seen.append(inputs))
    for caption, hypothesis, grid in zip(captions, found, grids, strict=True):
        tokens = torch.tensor([SOS, *hypothesis.tokens[:-1]])
        rows = embedding.layer_norm(
            embedding.words(tokens) + embedding.positions.weight[: len(tokens)]
        )
        decoder(rows, grid, torch.nn.Transformer.generate_square_subsequent_mask(len(tokens)))
        maps = attention(*seen[-1], average_attn_weights=True)[1].unflatten(1, (3, 4))
        expected = words_of(hypothesis.tokens, maps, tokenizer)
        assert [word.text for word in caption.words] == caption.text.split()
        for word, wanted in zip(caption.words, expected, strict=True):
            torch.testing.assert_close(word.weights, wanted.weights, atol=1e-4, rtol=0)


def test_a_word_gets_the_mean_of_its_pieces_without_punctuation():
    tokenizer = scene_tokenizer(30)
    tokens = tokenizer.encode("a purple circle.", 30)[1:-1]
    first, second = (len(tokenizer.encode(text, 30)) - 2 for text in ("a", "a purple"))
    assert second - first > 2
    words = words_of(tokens, torch.eye(len(tokens))[:, None], tokenizer)
    assert [word.text for word in words] == ["a", "purple", "circle."]
    for word, places in zip(
        words[1:], (range(first, second), range(second, len(tokens) - 1)), strict=True
    ):
        used = word.weights[0].nonzero().flatten().tolist()
        assert len(used) > 1
        assert set(used) <= set(places)
        assert float(word.weights.sum()) == pytest.approx(1)


def test_upsampling_is_bicubic():
    weights = torch.rand(7, 7, generator=torch.Generator().manual_seed(0))
    image, ours = Image.fromarray(weights.numpy()), upsample_map(weights, 224).numpy()
    cubic, linear = (
        np.abs(np.asarray(image.resize((224, 224), kind)).clip(0) - ours).mean()
        for kind in (Image.Resampling.BICUBIC, Image.Resampling.BILINEAR)
    )
    assert cubic < linear / 2


def test_the_picture_lights_the_attended_cell_and_has_the_word_beneath():
    weights = torch.zeros(7, 7)
    weights[1, 5] = 1
    grey = np.full((64, 64, 3), 128, np.uint8)
    with_word, without = (
        np.asarray(Image.open(io.BytesIO(attention_picture(grey, [Word(text, weights)]))))
        for text in ("dog", "")
    )
    rows, columns, _ = np.nonzero(with_word != without)
    assert rows.min() > TILE
    assert columns.min() > TILE

    top, left = np.argwhere(without[..., 0] == 128)[0]
    tile = without[top : top + TILE, -TILE - left : -left, 0]
    assert (np.argwhere(tile == tile.max()).mean(0) // 32).tolist() == [1, 5]


@pytest.mark.parametrize(
    ("corpus", "caption", "expected"),
    [
        (["黑狗", "奔跑", "在", "。", "TV"], "黑狗在TV奔跑。", ["黑狗", "在", "TV", "奔跑。"]),
        (["นั่ง", "ริม"], "นั่งริม", ["นั่ง", "ริม"]),
    ],
)
def test_each_token_of_a_script_without_spaces_has_its_own_map(corpus, caption, expected):
    tokenizer = Tokenizer.train(corpus, 100, keep_text=True)
    tokens = tokenizer.encode(caption, 30)[1:-1]
    words = words_of(tokens, torch.eye(len(tokens))[:, None], tokenizer)
    assert [word.text for word in words] == expected
    assert sum(word.weights > 0 for word in words).max() == 1


def test_a_word_is_drawn_or_numbered_but_never_an_empty_box():
    def drawn(text):
        return attention_picture(np.zeros((8, 8, 3), np.uint8), [Word(text, torch.ones(2, 2))])

    assert len(set(map(drawn, ["bơ", "bờ", "bở", "пёс", "кот", "#1"]))) == 6
    assert drawn("黑狗") == drawn("كلب") == drawn("कुत्ता") == drawn("#1")


def test_the_page_has_each_word_as_text_beneath_its_tile(tmp_path):
    texts = ["黑狗", "كلب", "<b>&", "นั่ง", "a", "b"]
    caption = Caption(" ".join(texts), -1.0, [Word(text, torch.ones(2, 2)) for text in texts])
    gallery = Gallery(Location.parse(tmp_path), "run")
    picture = Image.open(gallery.add("a.jpg", np.zeros((8, 8, 3), np.uint8), caption).path)
    gallery.write_page()
    page = (tmp_path / "index.html").read_text("utf-8")
    labels = re.findall(r'<text x="(.*?)" y="(.*?)".*?>(.*?)</text>', page)
    assert [html.unescape(text) for _, _, text in labels] == texts and "<b>" not in page
    assert f'viewBox="0 0 {picture.width} {picture.height}"' in page
    for x, y in ((float(x), float(y)) for x, y, _ in labels):  # each covers the picture's own label
        darkest, lightest = picture.crop((x - 9, y - 9, x + 9, y + 9)).convert("L").getextrema()
        assert darkest < 50 and lightest == 255
