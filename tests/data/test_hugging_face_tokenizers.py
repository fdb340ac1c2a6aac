import json

import pytest
import torch
from tokenizers import normalizers

from pipeline.data.tokenizer import EOS, SOS, SPECIAL_TOKENS, UNKNOWN, Tokenizer
from pipeline.errors import UsageError
from pipeline.inference.attention import words_of
from pipeline.pretrain.vocabulary import find_tokenizer
from tests.support.hugging_face_tokenizers import CORPUS, KINDS, SPECIAL, trained


def ours(theirs):
    return Tokenizer(theirs.to_str().encode())


@pytest.mark.parametrize("complete", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_captions_get_the_librarys_tokens_between_our_boundaries(kind, complete):
    tokenizer = ours(theirs := trained(kind, complete))
    theirs.no_padding(), theirs.no_truncation()
    shift = SPECIAL_TOKENS - len(SPECIAL) * complete
    assert len(tokenizer) == theirs.get_vocab_size() + shift and tokenizer.keeps_text
    for caption in CORPUS:
        ids = [each + shift for each in theirs.encode(caption, add_special_tokens=False).ids]
        assert tokenizer.encode(caption, 99) == [SOS, *ids, EOS]
        assert tokenizer.encode(caption, 4) == [SOS, *ids[:2], EOS]
        assert tokenizer.decode([SOS, *ids, EOS]) == caption


@pytest.mark.parametrize("complete", [True, False])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_character_that_it_lacks_becomes_the_unknown_token(kind, complete):
    tokenizer = ours(trained(kind, complete))
    tokens = tokenizer.encode("red 犬 circle\0\ud83d", 30)
    assert tokens.count(UNKNOWN) == 1 and tokenizer.decode(tokens).split() == ["red", "circle"]


def test_a_special_tokens_name_in_a_caption_is_text():
    tokenizer = ours(trained("byte-level BPE"))
    assert tokenizer.decode(tokenizer.encode("a [SEP] [PAD] b", 30)) == "a [SEP] [PAD] b"


def test_added_words_keep_their_place_when_an_unknown_token_is_supplied():
    theirs = trained("BPE", complete=False)
    theirs.add_tokens(["犬"]), theirs.add_special_tokens(["<end>"])
    tokenizer = ours(theirs)
    tokens = tokenizer.encode("犬猫", 30)
    assert tokens[1] == len(tokenizer) - 1 and UNKNOWN in tokens
    assert tokenizer.decode(tokens).strip() == "犬"


def test_bpe_dropout_is_off():
    theirs = trained("BPE")
    plain, theirs.model.dropout = ours(theirs), 0.9
    assert ours(theirs).encode(CORPUS[0], 99) == plain.encode(CORPUS[0], 99)


def test_it_keeps_text_unless_its_own_normaliser_changes_it():
    theirs = trained("WordPiece")
    theirs.normalizer = normalizers.BertNormalizer(lowercase=True)
    tokenizer = ours(theirs)
    assert not tokenizer.keeps_text and tokenizer.decode(tokenizer.encode("RÉD", 9)) == "red"


def test_a_character_of_several_byte_tokens_gets_the_maps_of_all_of_them():
    tokenizer = ours(trained("byte-level BPE"))
    tokens = tokenizer.encode("犬猫 red", 30)[1:-1]
    words = words_of(tokens, torch.eye(len(tokens))[:, None], tokenizer)
    places = {word.text: word.weights[0].nonzero().flatten().tolist() for word in words}
    assert places == {"犬": [0, 1, 2], "猫": [3, 4, 5], "red": list(range(6, len(tokens)))}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_its_folder_and_a_resaved_copy_are_one_tokenizer(tmp_path, encoding):
    trained("Unigram").save(str(file := tmp_path / "tokenizer.json"))
    text = json.dumps(json.loads(file.read_bytes()), indent=1, ensure_ascii=False)
    (tmp_path / "copy.JSON").write_text(f"\n{text}\n", encoding, newline="\r\n")
    found = [find_tokenizer(str(path))[0] for path in (file, tmp_path, tmp_path / "copy.JSON")]
    assert len({each.identity for each in found}) == 1
    assert len({tuple(Tokenizer(each.content).encode(CORPUS[1], 99)) for each in found}) == 1


@pytest.mark.parametrize(
    ("content", "name", "problem"),
    [
        (b'{"model_max_length": 512}', "file", "is not a Hugging Face tokenizer"),
        (b'{"model": {"vocab": {"a": 0', "file", "is not a Hugging Face tokenizer"),
        (b"[PAD]\n[UNK]\n", "file", "is not a Hugging Face tokenizer"),
        (b"", "file", "is not a Hugging Face tokenizer"),
        (Tokenizer.train(CORPUS, 50).model, "file", "is not a Hugging Face tokenizer"),
        (trained("BPE", corpus=["a"]).to_str().encode(), "file", "gives 7 tokens"),
        (b"", "", "has no tokenizer.json"),
        (b"", "absent", "there is no file or folder"),
    ],
    ids=range(8),
)
def test_anything_else_is_refused_by_name(tmp_path, content, name, problem):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(UsageError, match=problem) as refusal:
        find_tokenizer(str(tmp_path / name))
    assert str(tmp_path) in str(refusal.value)
