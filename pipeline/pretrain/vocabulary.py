"""A run's tokenizer: finding a given one or training one, and checking what text it loses."""

import json
import logging
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice

from pipeline.config import Config, DataConfig
from pipeline.data.shards.batches import Mixture
from pipeline.data.shards.read import Subset
from pipeline.data.tokenizer import UNKNOWN, Tokenizer, as_stripped, as_written, has_visible_text
from pipeline.errors import UsageError
from pipeline.io.hub import HUB_NAME, download_from_hub
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location, access_errors

log = logging.getLogger(__name__)

TOKENIZER_CAPTIONS = 1_000_000
TOKENIZER_CHARACTERS = 100_000_000
CHECKED_CAPTIONS = 2000
MEASURED_CAPTIONS = 20_000
WARNING_SHARE = 0.05
MOST_TOKENS = 1024
"""The limit of `data.max_tokens`."""

FILE_NAME = "tokenizer.json"
SIZES = (16, 1_000_000)
"""The limits of `data.vocab_size`."""
LARGEST_FILE = 256 * 2**20
_HOW_TO_SAVE = (
    f"Give a {FILE_NAME}. transformers writes one with "
    "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
)


@dataclass(frozen=True)
class GivenTokenizer:
    """A checked `tokenizer.json`."""

    content: bytes = field(repr=False)
    size: int
    """Its ordinary tokens and our special ones."""
    identity: str
    """A fingerprint of the JSON's values, so that its layout and encoding do not count."""


def find_tokenizer(name: str) -> tuple[GivenTokenizer, str]:
    """Returns the tokenizer at a path or of a huggingface.co name, and that name, made absolute."""
    path = Location.parse(name)
    with access_errors(path, "read data.tokenizer"):
        if path.is_file():
            file, name = path, path.url
        elif (path / FILE_NAME).is_file():
            file, name = path / FILE_NAME, path.url
        elif path.is_folder():
            raise UsageError(f"data.tokenizer: {path} has no {FILE_NAME}. {_HOW_TO_SAVE}")
        elif HUB_NAME.fullmatch(name) and not name.lower().endswith((".json", ".model", ".txt")):
            remedy = (
                f"There is no folder {path} either. Check data.tokenizer and the network, or "
                f"download {FILE_NAME} elsewhere and give its path."
            )
            file = download_from_hub(name, FILE_NAME, remedy)
        else:
            raise UsageError(
                f"data.tokenizer: there is no file or folder {path}. Give a {FILE_NAME}, its "
                "folder, or a name on huggingface.co."
            )
        if file.size() > LARGEST_FILE:
            raise UsageError(f"data.tokenizer: {file} is too large for a tokenizer. {_HOW_TO_SAVE}")
        return read_tokenizer(file.read_bytes(), str(file)), name


@lru_cache(maxsize=2)  # every trial of a sweep asks
def read_tokenizer(content: bytes, origin: str) -> GivenTokenizer:
    """Checks the content of a `tokenizer.json`, and returns it as UTF-8."""
    try:
        content = content.decode(json.detect_encoding(content)).strip().encode()
        identity = fingerprint({**json.loads(content)})
        size = len(Tokenizer(content))
    except ImportError:
        raise
    except Exception as error:  # `tokenizers` raises bare Exceptions
        raise UsageError(
            f"data.tokenizer: {origin} is not a Hugging Face tokenizer ({type(error).__name__}: "
            f"{str(error)[:100]}). {_HOW_TO_SAVE}"
        ) from error
    if not SIZES[0] <= size <= SIZES[1]:
        raise UsageError(
            f"data.tokenizer: {origin} gives {size:,} tokens. Use one with {SIZES[0]} to "
            f"{SIZES[1]:,}."
        )
    return GivenTokenizer(content, size, identity)


def train_tokenizer(train: Subset | Mixture, data: DataConfig) -> Tokenizer:
    """Trains a tokenizer on a bounded sample of the training captions."""
    captions = caption_sample(train, data, TOKENIZER_CAPTIONS)
    return Tokenizer.train(captions, data.vocab_size, keep_text=data.keep_text)


def with_fitting_length(config: Config, tokenizer: Tokenizer, captions: Iterable[str]) -> Config:
    """Returns the config with a `data.max_tokens` that cuts only the outliers of these captions.

    Parallel prediction pays for the whole length in every caption, so it counts more as outliers.
    """
    lengths = sorted(len(tokenizer.encode(caption, MOST_TOKENS)) for caption in captions)
    outliers = len(lengths) // (100 if config.model.parallel_share else 1000)
    enough = max(DataConfig.max_tokens, lengths[-1 - outliers])
    return replace(config, data=replace(config.data, max_tokens=enough))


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
