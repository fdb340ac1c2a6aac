"""The statistics of `virtex inspect` that need no image: captions, overlap and rejects."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

from pipeline.config import DataConfig
from pipeline.data.image_set import count_shared
from pipeline.data.shards.manifest import DatasetFolder, Split
from pipeline.data.shards.read import file_key
from pipeline.data.tokenizer import EOS, SOS, UNKNOWN, Tokenizer
from pipeline.data.words import words_in
from pipeline.inspection.excerpt import Excerpt
from pipeline.io.storage import Location
from pipeline.pretrain.vocabulary import CHECKED_CAPTIONS, MOST_TOKENS, is_respelled

COMMONEST_WORDS = 32
COMMONEST_CAPTIONS = 10
MOST_CUT_TOKENS_SHOWN = 24
_UNCUT = 10**9
_TOKEN_NAMES = {UNKNOWN: "[UNK]", SOS: "[SOS]", EOS: "[EOS]"}

EXAMPLES = 3
MOST_SPLITS_IN_PAIRS = 6
"""Of more splits, each is compared only with the training data."""

MOST_REJECT_BYTES = 2 * 2**20
PIECES = 16
"""A larger `rejected.jsonl` is read in so many evenly spaced pieces, as it is sorted."""
COMMONEST_REASONS = 12
_PARTICULARS = re.compile(r'"[^"]*"|(?<!\S)\S*?(?:\d|/|\w\.\w)\S*')
"""Quoted text, and words that are numbers, paths or file names."""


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


def describe_overlap(groups: Mapping[str, Sequence[Excerpt]]) -> list[dict[str, Any]]:
    """Returns, for pairs of splits, the images of the second that have the bytes of one of the
    first. The first group is the training data.

    `shared` is None unless all images of both were compared, because `found` may then be too low.
    """
    rows = {name: [row for each in groups[name] for row in each.rows] for name in groups}
    sources = {name: {file_key(row): row["source"] for row in rows[name]} for name in groups}
    train, *others = groups
    few = len(groups) <= MOST_SPLITS_IN_PAIRS
    pairs = []
    for first, second in combinations(groups, 2) if few else ((train, name) for name in others):
        found = count_shared(sources[first], map(file_key, rows[second]))
        both = [key for key in sources[second] if key in sources[first]][:EXAMPLES]
        compared = [len(rows[first]), len(rows[second])]
        images = [sum(len(each.whole) for each in groups[name]) for name in (first, second)]
        pairs.append(
            {
                "splits": [first, second],
                "exact": compared == images,
                "shared": found if compared == images else None,
                "found": found,
                "compared": compared,
                "images": images,
                "examples": [[sources[first][key], sources[second][key]] for key in both],
            }
        )
    return pairs


def describe_rejects(dataset: DatasetFolder, splits: Mapping[str, Split]) -> dict[str, Any]:
    """Returns the exact numbers of rejects, and the commonest reasons among the rows read."""
    images = sum(split.rejected for split in splits.values())
    captions = sum(split.rejected_captions for split in splits.values())
    counts: Counter[tuple[str, str]] = Counter()
    examples: dict[tuple[str, str], dict[str, str]] = {}
    for line in _read_lines(dataset.rejected) if images or captions else ():
        with suppress(ValueError, KeyError, TypeError):  # people may have edited this file
            row = json.loads(line)
            if row["split"] in splits:  # or it is left from a sharding that failed
                key = row.get("kind", "image"), _PARTICULARS.sub("…", row["reason"][:300])
                examples.setdefault(key, {"source": row["source"], "reason": row["reason"]})
                counts[key] += 1
    return {
        "images": images,
        "captions": captions,
        "file": str(dataset.rejected),
        "exact": counts.total() == images + captions,
        "rows_read": counts.total(),
        "reasons": [
            {"kind": key[0], "reason": key[1], "count": count, "example": examples[key]}
            for key, count in counts.most_common(COMMONEST_REASONS)
        ],
    }


def _read_lines(file: Location) -> list[bytes]:
    """Returns the lines of a small file, or the whole lines in pieces of a large one."""
    if not file.is_file():
        return []
    if (size := file.size()) <= MOST_REJECT_BYTES:
        return file.read_bytes().splitlines()
    starts = (size * piece // PIECES for piece in range(PIECES))
    pieces = (file.read_range(start, MOST_REJECT_BYTES // PIECES) for start in starts)
    return [line for piece in pieces for line in piece.split(b"\n")[1:-1]]
