"""Finds and checks the Hugging Face tokenizer that `data.tokenizer` names. The driver does this."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from functools import lru_cache

from pipeline.data.tokenizer import Tokenizer
from pipeline.errors import UsageError
from pipeline.io.hub import HUB_NAME, download_from_hub
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location, access_errors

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
