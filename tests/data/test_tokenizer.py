import pytest

from pipeline.data.tokenizer import EOS, SOS, UNKNOWN, Tokenizer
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
    with pytest.raises(UsageError, match=r"data\.vocab_size is 16"):
        Tokenizer.train(CAPTIONS, 16)
