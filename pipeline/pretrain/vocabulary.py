"""Trains a run's tokenizer on a bounded sample of its captions, and checks what it loses."""

import logging
import math
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice

from pipeline.config import DataConfig
from pipeline.data.shards.mixture import Mixture
from pipeline.data.shards.subset import Subset
from pipeline.data.tokenizer import UNKNOWN, Tokenizer, as_stripped, as_written, has_visible_text

log = logging.getLogger(__name__)

TOKENIZER_CAPTIONS = 1_000_000
TOKENIZER_CHARACTERS = 100_000_000
CHECKED_CAPTIONS = 2000
WARNING_SHARE = 0.05
MOST_TOKENS = 1024
"""The limit of `data.max_tokens`."""


def train_tokenizer(train: Subset | Mixture, data: DataConfig) -> Tokenizer:
    """Trains a tokenizer on a bounded sample of the training captions."""
    captions = caption_sample(train, data, TOKENIZER_CAPTIONS)
    return Tokenizer.train(captions, data.vocab_size, keep_text=data.keep_text)


def warn_about_lost_text(tokenizer: Tokenizer, train: Subset | Mixture, data: DataConfig) -> None:
    """Warns if over 5% of the captions are respelled, empty, cut, or have unknown characters.

    Also warns if the tokenizer, which may come from `init.run`, does not follow `data.keep_text`.
    """
    sample = list(caption_sample(train, data, CHECKED_CAPTIONS))
    if tokenizer.is_hugging_face:
        if data.keep_text and not tokenizer.keeps_text:
            log.warning(
                "data.keep_text=true has no effect: the Hugging Face tokenizer lower-cases or "
                "strips accents. Set data.tokenizer to a cased tokenizer, or leave it unset."
            )
    elif tokenizer.keeps_text != data.keep_text:
        log.warning(
            "data.keep_text=%s has no effect: the tokenizer of init.run %s. To train a new "
            "tokenizer, use init.backbone in place of init.run.",
            str(data.keep_text).lower(),
            "keeps text as written" if tokenizer.keeps_text else "lower-cases and strips accents",
        )
    has_our_stripping = not (tokenizer.keeps_text or tokenizer.is_hugging_face)
    respelled = list(filter(is_respelled, sample)) if has_our_stripping else []
    if len(respelled) > WARNING_SHARE * len(sample):
        log.warning(
            "The tokenizer lower-cases and strips accents, which changes the spelling of %.0f%% of "
            "the captions: %.60r becomes %.60r. A tokenizer trained with data.keep_text=true keeps "
            "them as written.",
            *(100 * len(respelled) / len(sample), respelled[0], as_stripped(respelled[0])),
        )
    empty = sum(not has_visible_text(caption) for caption in sample) / len(sample)
    if empty > WARNING_SHARE:
        log.warning(
            "%.0f%% of the captions have only invisible characters. To leave them out, shard the "
            "images again under another --name.",
            100 * empty,
        )
    encoded = [tokenizer.encode(caption, MOST_TOKENS + 1) for caption in sample]
    _warn_about_cut_captions(sorted(map(len, encoded)), data.max_tokens)
    unknown = sum(UNKNOWN in tokens[: data.max_tokens] for tokens in encoded) / len(encoded)
    if unknown > WARNING_SHARE:
        log.warning(
            "%.0f%% of the captions have characters that the tokenizer lacks. %s trains a new one.",
            100 * unknown,
            "A run without data.tokenizer"
            if data.tokenizer
            else "init.backbone, in place of init.run,",
        )


def _warn_about_cut_captions(lengths: list[int], max_tokens: int) -> None:
    """Warns if over 5% of these sorted lengths are cut, and says what would be enough."""
    cut = sum(length > max_tokens for length in lengths) / len(lengths)
    if cut > WARNING_SHARE:
        enough = min(MOST_TOKENS, lengths[-1 - int(WARNING_SHARE * len(lengths))])
        whole = sum(length <= enough for length in lengths) / len(lengths)
        log.warning(
            "%.0f%% of the captions are cut to data.max_tokens tokens (%d). A new head with "
            "data.max_tokens=%d would keep %.0f%% whole.",
            *(100 * cut, max_tokens, enough, 100 * whole),
        )


def is_respelled(caption: str) -> bool:
    """True if the authors' rule changes more of a caption than punctuation and ordinary capitals.

    Ordinary capitals are those of "Paris" and "TV". Those of "pH" and "MΩ" carry meaning.
    """
    written = as_written(caption)
    if _spelling(written.lower()) != _spelling(as_stripped(caption)):
        return True
    return any(
        word[1:] != word[1:].lower() and not (word.isascii() and word.removesuffix("s").isupper())
        for word in re.findall(r"[^\W\d_]+", written)
    )


def _spelling(text: str) -> list[str]:
    """Returns the letters, marks and numbers of a text."""
    return [each for each in text if unicodedata.category(each)[0] in "LMN"]


def caption_sample(train: Subset | Mixture, data: DataConfig, most: int) -> Iterator[str]:
    """Yields up to `most` captions, from each dataset by its share.

    They come from random shards, because another tool's shards may be sorted.
    """
    mixture = Mixture.of(train)
    for subset, share in zip(mixture.subsets, mixture.shares, strict=True):
        rows = subset.shuffled().index_rows()
        captions = (text for row in rows for text in row["captions"][: data.captions_per_image])
        characters = math.ceil(share * TOKENIZER_CHARACTERS)
        for caption in islice(captions, math.ceil(share * most)):
            yield caption
            if (characters := characters - len(caption)) <= 0:
                break
