"""A pretrained sentence encoder: finding it, storing it in a run, and embedding texts with it.

transformers is imported only when an encoder is used, because that takes seconds.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.errors import UsageError
from pipeline.io.hub import HUB_NAME, download_folder_from_hub
from pipeline.io.serialization import file_checksum, fingerprint
from pipeline.io.storage import Location
from pipeline.model.formats.native import read_weights, write_weights

FILES = ("config.json", "tokenizer.json", "model.safetensors")
POOLING_FILE = "1_Pooling/config.json"
MAX_TOKENS = 128
TEXTS_AT_ONCE = 64
_WHAT_TO_GIVE = (
    "Give a sentence-transformers model of the BERT family, by its name on huggingface.co or as a "
    f"local folder with {', '.join(FILES)}."
)


@dataclass(frozen=True)
class TextEncoderSource:
    """The encoder that `adapt.text_encoder` names. It need not have been downloaded yet."""

    name: str
    """A name on huggingface.co, or an absolute path."""
    identity: str

    @staticmethod
    def find(name: str) -> TextEncoderSource:
        """Returns the encoder of a folder, identified by its files, or of a name on the hub."""
        # Now: it needs the current folder, which a second Ray node on this machine may replace.
        import transformers  # noqa: F401

        folder = Path(name).expanduser().absolute()
        if not folder.is_dir() and HUB_NAME.fullmatch(name):
            return TextEncoderSource(name, name)
        if missing := [each for each in FILES if not (folder / each).is_file()]:
            raise UsageError(f"adapt.text_encoder: {name} has no {missing[0]}. {_WHAT_TO_GIVE}")
        files = filter(Path.is_file, (folder / each for each in (*FILES, POOLING_FILE)))
        return TextEncoderSource(str(folder), fingerprint(list(map(file_checksum, files))))

    def load(self) -> TextEncoder:
        """Returns the encoder, and downloads it if need be. It runs none of a repository's code."""
        from transformers import AutoModel

        folder = Path(self.name)
        if not folder.is_absolute():
            remedy = (
                "Check adapt.text_encoder and the network, or download it elsewhere and give its "
                "folder. adapt.text_encoder=null trains without one."
            )
            folder = download_folder_from_hub(self.name, FILES, [POOLING_FILE], remedy)
        try:
            with _quietly():
                model, report = AutoModel.from_pretrained(
                    folder, dtype=torch.bfloat16, trust_remote_code=False, output_loading_info=True
                )
            if missing := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
                raise ValueError(f"it lacks {min(missing)}")
            model.pooler = None
            tokenizer = (folder / "tokenizer.json").read_text("utf-8")
            encoder = TextEncoder(model, tokenizer, _pooling(folder / POOLING_FILE))
            encoder.embed(["a text"])
        except Exception as error:  # transformers, tokenizers and safetensors each have types
            problem = " ".join(str(error).split())[:200]
            raise UsageError(
                f"adapt.text_encoder: {self.name} cannot be used ({problem}). {_WHAT_TO_GIVE}"
            ) from error
        return encoder


class TextEncoder:
    """A frozen Transformer with its tokenizer, which maps each text to one unit vector."""

    def __init__(self, model: Any, tokenizer: str, pooling: str) -> None:
        from tokenizers import Tokenizer

        self.model, self.pooling, self._tokenizer_json = model.eval(), pooling, tokenizer
        self.tokenizer = Tokenizer.from_str(tokenizer)
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(min(MAX_TOKENS, model.config.max_position_embeddings - 2))

    def save(self, file: Location) -> None:
        """Writes the weights, the tokenizer and the config to one file."""
        config = {k: v for k, v in self.model.config.to_dict().items() if k != "_name_or_path"}
        described = {"format_version": 1, "config": config, "pooling": self.pooling}
        text = torch.frombuffer(bytearray(self._tokenizer_json.encode()), dtype=torch.uint8)
        write_weights(self.model.state_dict() | {"tokenizer.json": text}, described, file)

    @staticmethod
    def read(file: Location, dtype: torch.dtype = torch.float32) -> TextEncoder:
        """Returns the encoder that `save` wrote, on the CPU."""
        from transformers import MODEL_MAPPING, AutoConfig

        tensors, described = read_weights(file, "a text encoder", "config", "pooling")
        config = AutoConfig.for_model(**described["config"])
        tokenizer = tensors.pop("tokenizer.json").numpy().tobytes().decode()
        architecture: Any = MODEL_MAPPING[type(config)]
        with _quietly():
            model = architecture.from_pretrained(
                None, config=config, state_dict=tensors, dtype=dtype
            )
        return TextEncoder(model, tokenizer, described["pooling"])

    def embed(self, texts: Sequence[str]) -> Tensor:
        """Returns the texts' vectors, on the CPU."""
        return self.embed_tokens([tuple(e.ids) for e in self.tokenizer.encode_batch(list(texts))])

    @torch.no_grad()
    def embed_tokens(self, tokens: Sequence[tuple[int, ...]]) -> Tensor:
        """Returns the vectors of tokenized texts. Those of one length go together, unpadded."""
        by_length: dict[int, dict[tuple[int, ...], None]] = {}
        for each in tokens:
            by_length.setdefault(len(each), {})[each] = None
        vectors: dict[tuple[int, ...], Tensor] = {}
        for group in map(list, by_length.values()):
            for start in range(0, len(group), TEXTS_AT_ONCE):
                part = group[start : start + TEXTS_AT_ONCE]
                rows = self.model(torch.tensor(part, device=self.model.device))[0].float()
                pooled = rows[:, 0] if self.pooling == "cls" else rows.mean(1)
                vectors |= zip(part, F.normalize(pooled).cpu(), strict=True)
        return torch.stack([vectors[each] for each in tokens])


def _pooling(file: Path) -> str:
    """Returns "cls" or "mean", as sentence-transformers' file says. Without one it is the mean."""
    settings = json.loads(file.read_bytes()) if file.is_file() else {}
    chosen = [key for key, value in settings.items() if "pooling_mode_" in key and value]
    mode = settings.get("pooling_mode") or " ".join(chosen) or "mean"
    if not (found := re.fullmatch(r"(?:pooling_mode_)?(cls|mean)(?:_tokens?)?", mode)):
        raise ValueError(f"its pooling is {mode}")
    return found[1]


@contextmanager
def _quietly() -> Iterator[None]:
    """Hides transformers' progress bar and loading report, within the block only."""
    from transformers.utils import logging

    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()
