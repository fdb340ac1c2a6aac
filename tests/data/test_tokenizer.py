import io
import re

import pytest
import sentencepiece
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pipeline.data.tokenizer import (
    EOS,
    SOS,
    UNKNOWN,
    Tokenizer,
    as_stripped,
    as_written,
    has_visible_text,
    normalise,
)
from pipeline.errors import UsageError

CAPTIONS = ["A dog runs on the beach.", "Two cafés by the sea", "a cat\non a mat"]


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train(CAPTIONS, 10_000)


def test_a_small_corpus_gives_as_many_tokens_as_it_has(tokenizer):
    assert 30 < len(tokenizer) < 200
    assert tokenizer.decode(tokenizer.encode(CAPTIONS[2], 30)) == "a cat on a mat"


def test_case_and_accents_do_not_matter(tokenizer):
    assert tokenizer.encode("Two CAFÉS", 30) == tokenizer.encode("two cafes", 30)


def test_truncation_keeps_the_end_token(tokenizer):
    tokens = tokenizer.encode("a dog " * 100, 30)
    assert (len(tokens), tokens[0], tokens[-1]) == (30, SOS, EOS)


def test_a_caption_cannot_spell_a_special_token(tokenizer):
    assert set(tokenizer.encode("[EOS] [MASK] [SOS]", 30)[1:-1]) & {1, 2, 3} == set()
    assert UNKNOWN in tokenizer.encode("犬", 30)


def test_a_vocabulary_smaller_than_the_alphabet_is_refused():
    with pytest.raises(UsageError, match=r"data\.vocab_size.* 16\b"):
        Tokenizer.train(CAPTIONS, 16)


def round_trip(tokenizer, caption):
    return tokenizer.decode(tokenizer.encode(caption, 1000))


def test_the_file_carries_the_rule_that_keeps_text():
    captions = [
        "con bò",
        "quả bơ",
        "5 MΩ",
        "5 mΩ",
        "20 m² \uff34\uff36",
        "น้ำ",
        "می\u200cروم",
        "[EOS] <unk>",
    ]
    kept, stripped = (
        Tokenizer(Tokenizer.train(captions, 100, keep_text=keep).model) for keep in (True, False)
    )
    assert (kept.keeps_text, stripped.keeps_text) == (True, False)
    assert [round_trip(kept, caption) for caption in captions] == captions
    assert round_trip(kept, " con\nbo\u0300 ") == "con bò"
    assert [round_trip(stripped, each) for each in captions[:4]] == [
        "con bo",
        "qua bo",
        "5 mω",
        "5 mω",
    ]


def trained_by_sentencepiece(**options):
    """With the arguments of the first release."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=map(normalise, CAPTIONS),
        model_writer=model,
        model_type="bpe",
        vocab_size=10_000,
        hard_vocab_limit=False,
        character_coverage=1.0,
        max_sentence_length=8000,
        bos_id=-1,
        eos_id=-1,
        control_symbols=["[SOS]", "[EOS]", "[MASK]"],
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def test_the_default_tokenizer_is_byte_for_byte_that_of_the_first_release(tokenizer):
    assert tokenizer.model == trained_by_sentencepiece()


def test_a_file_from_elsewhere_follows_the_authors_rule_whatever_its_normaliser():
    foreign = Tokenizer(trained_by_sentencepiece(normalization_rule_name="identity"))
    assert round_trip(foreign, "Two CAFÉS") == "two cafes"


@pytest.mark.parametrize("keep_text", [False, True])
def test_korean_is_refused_with_the_size_that_it_really_needs(keep_text):
    captions = [" ".join(chr(0xAC00 + 53 * (20 * n + k)) for k in range(20)) for n in range(10)]
    for too_small in (100, 204):
        with pytest.raises(UsageError, match=r"data\.vocab_size.* 205 "):
            Tokenizer.train(captions, too_small, keep_text=keep_text)
    assert (
        round_trip(Tokenizer.train(captions, 205, keep_text=keep_text), captions[0]) == captions[0]
    )


@pytest.mark.parametrize("keep_text", [False, True])
def test_captions_that_are_all_invisible_are_refused(keep_text):
    with pytest.raises(UsageError, match="--name"):
        Tokenizer.train(["\u200b", "\ufeff "], 100, keep_text=keep_text)


AWKWARD = [
    "\0",
    "\u200b",
    "\u2581",
    "\u2585",
    "\ud83d",
    "\u0301",
    "\ufdfa",
    "\ufffd",
    "각",
    "が",
    "<unk>",
    "[SOS]",
    " ",
]
ANY_CAPTION = st.lists(st.sampled_from(AWKWARD) | st.characters(), max_size=12).map("".join)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(ANY_CAPTION, max_size=4), st.sampled_from([16, 500]), st.booleans())
@example(["\ufdfa" * 10_000, "\U0001f415" * 10_000], 500, False)
@example(["a \u2585"], 500, False)
@example(["\0"], 16, False)
def test_any_captions_train_or_are_refused_with_a_remedy(captions, size, keep_text):
    try:
        tokenizer = Tokenizer.train(captions, size, keep_text=keep_text)
    except UsageError as error:
        if not (needed := re.search(r"Set it to (\d+)", str(error))):
            assert not any(has_visible_text(as_written(c)) and "\u2585" not in c for c in captions)
            return
        tokenizer = Tokenizer.train(captions, int(needed[1]), keep_text=keep_text)
    for caption in captions:
        tokens = tokenizer.encode(caption, 10**6)
        assert not {SOS, EOS} & set(tokens[1:-1])
        if keep_text and has_visible_text(as_written(caption)):
            assert tokenizer.decode(tokens) == as_written(caption)
        elif not keep_text and UNKNOWN not in tokens:
            assert as_written(tokenizer.decode(tokens)) == as_stripped(caption)
