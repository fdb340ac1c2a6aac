"""Caption statistics for `virtex inspect`: lengths in tokens, common words and repeats."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from pipeline.config import DataConfig
from pipeline.data.shards.excerpt import Excerpt
from pipeline.data.tokenizer import EOS, SOS, UNKNOWN, Tokenizer
from pipeline.data.words import words_in
from pipeline.pretrain.vocabulary import CHECKED_CAPTIONS, MOST_TOKENS, is_respelled

COMMONEST_WORDS = 32
COMMONEST_CAPTIONS = 10
MOST_CUT_TOKENS_SHOWN = 24
_UNCUT = 10**9
_TOKEN_NAMES = {UNKNOWN: "[UNK]", SOS: "[SOS]", EOS: "[EOS]"}


def describe_captions(excerpt: Excerpt, tokenizer: Tokenizer, data: DataConfig) -> dict[str, Any]:
    """Returns the statistics of the excerpt's captions that the recipe trains on."""
    by_image = [row["captions"][: data.captions_per_image] for row in excerpt.rows]
    texts = Counter(caption for captions in by_image for caption in captions)
    total = texts.total()
    lengths: Counter[int] = Counter()
    unknown = 0
    for text, count in texts.items():
        tokens = tokenizer.encode(text, _UNCUT)
        lengths[len(tokens)] += count
        unknown += count * (UNKNOWN in tokens[: data.max_tokens - 1])
    images_with = Counter(caption for captions in by_image for caption in dict.fromkeys(captions))
    repeated = {text: images for text, images in images_with.most_common() if images > 1}
    checked = list(texts)[:: len(texts) // CHECKED_CAPTIONS + 1]
    strips = not (tokenizer.keeps_text or tokenizer.is_hugging_face)
    return {
        "exact": excerpt.is_whole,
        "images": len(excerpt.rows),
        "captions": total,
        "distinct": len(texts),
        "tokens": distribution(lengths),
        "cut_share": sum(n for length, n in lengths.items() if length > data.max_tokens) / total,
        "enough_tokens": min(MOST_TOKENS, distribution(lengths)["p95"]),
        "unknown_share": unknown / total,
        "respelled_share": sum(map(is_respelled, checked)) / len(checked) if strips else 0.0,
        "repeated_share": sum(texts[text] for text in repeated) / total,
        "repeated": [
            {"caption": text, "images": repeated[text]}
            for text in list(repeated)[:COMMONEST_CAPTIONS]
        ],
        "words": [
            {"word": word, "share": count / total}
            for word, count in _captions_with_word(texts).most_common(COMMONEST_WORDS)
        ],
    }


def distribution(counts: Mapping[int, int]) -> dict[str, Any]:
    """Returns the `min`, `median`, 95th percentile and `max` of counted values, and the counts."""
    values = sorted(Counter(counts).elements())
    return {
        "min": values[0],
        "median": values[len(values) // 2],
        "p95": values[-1 - len(values) // 20],
        "max": values[-1],
        "counts": sorted(counts.items()),
    }


def describe_tokens(caption: str, tokenizer: Tokenizer, max_tokens: int) -> dict[str, Any]:
    """Returns a caption's token ids, the text of each, and the first tokens that are cut off."""
    ids, whole = tokenizer.encode(caption, max_tokens), tokenizer.encode(caption, _UNCUT)
    kept = len(ids) - 1
    texts = _token_texts(whole[: min(kept + MOST_CUT_TOKENS_SHOWN, len(whole) - 1)], tokenizer)
    return {
        "token_ids": ids,
        "tokens": [*texts[:kept], _TOKEN_NAMES[EOS]],
        "cut_tokens": texts[kept:],
        "cut": len(whole) - len(ids),
    }


def _token_texts(ids: list[int], tokenizer: Tokenizer) -> list[str]:
    """Returns the text that each token adds to those before it.

    A token that holds only the first bytes of a character adds nothing.
    """
    whole, texts, done = tokenizer.decode(ids), [], 0
    for count, token in enumerate(ids, 1):
        text, end = tokenizer.decode(ids[:count]), done
        while end < min(len(text), len(whole)) and text[end] == whole[end]:
            end += 1
        texts.append(_TOKEN_NAMES.get(token, whole[done:end]))
        done = end
    return texts


def _captions_with_word(texts: Mapping[str, int]) -> Counter[str]:
    """Returns how many captions have each word."""
    words_of: dict[str, list[str]] = {}
    counts: Counter[str] = Counter()
    for text, count in texts.items():
        for chunk in (chunks := text.split()):
            if chunk not in words_of:
                words_of[chunk] = words_in(chunk)
        for word in dict.fromkeys(word for chunk in chunks for word in words_of[chunk]):
            counts[word] += count
    return counts
