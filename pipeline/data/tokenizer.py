"""A run's tokenizer: SentencePiece BPE with one of two text rules, or a Hugging Face one.

The authors' rule lower-cases a caption and strips its accents. The other rule keeps the text as
written. A tokenizer's file records which rule it follows. A Hugging Face tokenizer has its own.
"""

from __future__ import annotations

import io
import json
import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import Any

from pipeline.errors import UsageError

UNKNOWN, SOS, EOS, MASK = range(4)
SPECIAL_TOKENS = 4

# Accents, and the half of an emoji that remains where a web page cut a caption short. Other
# combining marks stay: in Devanagari or kana they are part of the spelling.
_STRIPPED_CHARACTERS = re.compile("[\u0300-\u036f\ud800-\udfff]")
# Controls, formatting characters, spaces, and marks that have no letter to sit on.
_INVISIBLE_CATEGORIES = frozenset({"Cc", "Cf", "Zs", "Zl", "Zp", "Mn"})
# Hangul fillers, the blank Braille cell, and the placeholders for an object and a lost character.
_BLANK_CHARACTERS = "\u115f\u1160\u2800\ufffc\ufffd"
# SentencePiece cannot hold NUL or half an emoji, and reserves two block characters for itself.
_RESERVED_CHARACTERS = re.compile("[\0\u2581\u2585\ud800-\udfff]")
_SPECIAL_NAME_START = re.compile(r"\[(?=(?:SOS|EOS|MASK)\])|<(?=unk>)")
_LONGEST_TRAINING_CAPTION = 2000
# What the unknown token decodes to in a tokenizer that keeps text. This marks the rule in the
# file without using up a token. Other files have SentencePiece's default, U+2047.
_KEPT_TEXT_UNKNOWN = "\ufffd"
_ADDED_UNKNOWN = "<virtex-unknown>"


def normalise(caption: str) -> str:
    """Returns the caption in lower case, without accents and with single spaces."""
    return " ".join(
        _STRIPPED_CHARACTERS.sub("", unicodedata.normalize("NFKD", caption).lower()).split()
    )


def as_written(caption: str) -> str:
    """Returns the caption in Unicode form NFC with single spaces, keeping case and accents."""
    return " ".join(unicodedata.normalize("NFC", _RESERVED_CHARACTERS.sub(" ", caption)).split())


def as_stripped(caption: str) -> str:
    """Returns the caption as a model with the authors' rule would write it.

    That is `normalise`, followed by SentencePiece's own normalisation.
    """
    return as_written(_default_normaliser().normalize(normalise(caption)))


@cache
def _default_normaliser() -> Any:
    """Returns the normaliser that SentencePiece applies under the authors' rule."""
    import sentencepiece

    return sentencepiece.SentencePieceNormalizer(rule_name="nmt_nfkc")


def has_visible_text(caption: str) -> bool:
    """True if the caption has more than spaces and invisible characters, such as U+200B."""
    return any(
        unicodedata.category(each) not in _INVISIBLE_CATEGORIES and each not in _BLANK_CHARACTERS
        for each in normalise(caption)
    )


class Tokenizer:
    """Converts between captions and token ids. The first four ids are always our special tokens."""

    _pieces: Any
    keeps_text: bool
    """True if it keeps case and accents."""

    def __init__(self, model: bytes) -> None:
        """model: a serialised SentencePiece model, or the content of a `tokenizer.json`."""
        self.model, self.is_hugging_face = model, model.startswith(b"{")
        if self.is_hugging_face:
            self._pieces = _HuggingFacePieces(model)
            self.keeps_text = self._pieces.keeps_text
            return
        import sentencepiece  # slow to import, and sharding does not need it

        self._pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.keeps_text = self._pieces.decode([UNKNOWN]) == _KEPT_TEXT_UNKNOWN

    @staticmethod
    def train(captions: Iterable[str], vocab_size: int, *, keep_text: bool = False) -> Tokenizer:
        """Trains a BPE tokenizer on the captions, or raises UsageError if they allow none.

        A corpus too small for `vocab_size` gives as many tokens as it has.
        """
        import sentencepiece

        rule: dict[str, Any] = {}
        if keep_text:
            # Training skips the special tokens' names, and so would not learn their characters.
            texts = (_SPECIAL_NAME_START.sub(r"\g<0> ", as_written(each)) for each in captions)
            texts = (text for text in texts if has_visible_text(text))
            rule = {"normalization_rule_name": "identity", "unk_surface": _KEPT_TEXT_UNKNOWN}
        else:
            texts = (normalise(caption) for caption in captions)
        # A list, because SentencePiece would turn an error in reading a shard into its own.
        corpus = [text[:_LONGEST_TRAINING_CAPTION] for text in texts]
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(corpus),
                model_writer=model,
                model_type="bpe",
                vocab_size=vocab_size,
                hard_vocab_limit=False,
                character_coverage=1.0,
                max_sentence_length=4 * _LONGEST_TRAINING_CAPTION,
                bos_id=-1,
                eos_id=-1,
                control_symbols=["[SOS]", "[EOS]", "[MASK]"],
                minloglevel=2,
                **rule,
            )
        except RuntimeError as error:
            raise _training_error(error, corpus, vocab_size) from error
        return Tokenizer(model.getvalue())

    def __len__(self) -> int:
        return len(self._pieces)

    def encode(self, caption: str, max_tokens: int) -> list[int]:
        """Returns at most `max_tokens` token ids, always from [SOS] to [EOS]."""
        strips = not (self.keeps_text or self.is_hugging_face)
        text = normalise(caption) if strips else as_written(caption)
        return [SOS, *self._pieces.encode(text)[: max_tokens - 2], EOS]

    def decode(self, tokens: list[int]) -> str:
        """Returns the text of the token ids."""
        return str(self._pieces.decode(tokens))


def _training_error(error: RuntimeError, corpus: list[str], vocab_size: int) -> UsageError:
    """Returns the error that explains why SentencePiece could not train on the corpus."""
    # Only SentencePiece knows the size, because its normalisation joins and drops characters.
    if needed := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
        return UsageError(
            f"data.vocab_size is {vocab_size}, which is less than the number of different "
            f"characters in the captions. Set it to {needed[1]} or more."
        )
    visible = any(map(has_visible_text, corpus))
    why = f"SentencePiece says {str(error).strip()!r}" if visible else "they are all invisible"
    return UsageError(
        f"No tokenizer can be trained on the captions: {why}. Give the images captions with "
        "words, and shard them under another --name."
    )


class _HuggingFacePieces:
    """A `tokenizer.json` with the methods of a SentencePiece model, and with our token ids.

    Its ordinary tokens follow our special ones, in their own order. Its own special tokens,
    padding, truncation and BPE dropout are not used. A special token's name in a caption is text
    like any other.
    """

    def __init__(self, content: bytes) -> None:
        import tokenizers

        stored = json.loads(content) | {"padding": None, "truncation": None, "post_processor": None}
        unknown = _ensure_unknown_token(stored["model"])
        if stored["model"].get("dropout"):  # it draws from a generator that cannot be seeded
            stored["model"]["dropout"] = None
        self._inner = inner = tokenizers.Tokenizer.from_str(json.dumps(stored))
        inner.encode_special_tokens = True
        if inner.decoder is None and (decoder := _implied_decoder(inner)):
            inner.decoder = decoder

        special = {n for n, token in inner.get_added_tokens_decoder().items() if token.special}
        self._theirs = sorted(
            {*inner.get_vocab().values()} - special - {inner.token_to_id(unknown)}
        )
        self._ours = {theirs: ours for ours, theirs in enumerate(self._theirs, SPECIAL_TOKENS)}

        normalised = inner.normalizer.normalize_str("É") if inner.normalizer else "É"
        self.keeps_text = "É" in unicodedata.normalize("NFC", normalised)
        """True if its normaliser keeps case and accents."""

    def __len__(self) -> int:
        return SPECIAL_TOKENS + len(self._theirs)

    def encode(self, text: str) -> list[int]:
        """Returns our ids of a text's tokens."""
        ids = self._inner.encode(text, add_special_tokens=False).ids
        return [self._ours.get(each, UNKNOWN) for each in ids]

    def decode(self, tokens: list[int]) -> str:
        """Returns the text of our ids, without the special tokens."""
        ids = [self._theirs[each - SPECIAL_TOKENS] for each in tokens if each >= SPECIAL_TOKENS]
        return str(self._inner.decode(ids))


def _ensure_unknown_token(model: dict[str, Any]) -> str:
    """Returns the name of the model's unknown token, after adding one if it has none.

    Without one, BPE would silently drop the characters that it lacks, and the others would raise.
    """
    vocabulary = model["vocab"]
    if isinstance(vocabulary, list):  # Unigram: a name and a score for each token
        if model.get("unk_id") is None:
            model["unk_id"] = len(vocabulary)
            vocabulary.append([_ADDED_UNKNOWN, 0.0])
        return str(vocabulary[model["unk_id"]][0])
    if model.get("unk_token") not in vocabulary:
        model["unk_token"] = _ADDED_UNKNOWN
        vocabulary[_ADDED_UNKNOWN] = max(vocabulary.values()) + 1
    return str(model["unk_token"])


def _implied_decoder(tokenizer: Any) -> Any:
    """Returns the decoder that joins a tokenizer's pieces, for one that was saved without any."""
    from tokenizers import decoders, models

    splitting = repr(tokenizer.pre_tokenizer)
    if "ByteLevel" in splitting:
        return decoders.ByteLevel()
    if "Metaspace" in splitting:
        return decoders.Metaspace()
    if isinstance(tokenizer.model, models.WordPiece):
        return decoders.WordPiece(tokenizer.model.continuing_subword_prefix)
    suffix = getattr(tokenizer.model, "end_of_word_suffix", None)
    return decoders.BPEDecoder(suffix) if suffix else None
