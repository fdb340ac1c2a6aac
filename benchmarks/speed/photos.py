"""Generated JPEGs and captions that cost about as much as COCO's to decode and to model."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline.config import DataConfig
from pipeline.data.shards.manifest import DatasetFolder
from pipeline.data.shards.options import ShardOptions
from pipeline.data.shards.write import shard
from pipeline.data.sources.readers import open_images
from pipeline.data.tokenizer import EOS, SOS, SPECIAL_TOKENS, Tokenizer, normalise
from pipeline.io.storage import Location
from pipeline.runtime.compute import LocalCompute

ORIGINAL, SMALL = "original", "320px"
WIDTH, HEIGHT = 640, 480
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]


class WordTokenizer(Tokenizer):
    """A token a word, from a vocabulary of full size. It needs no SentencePiece."""

    def __init__(self, size: int = DataConfig.vocab_size) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def encode(self, caption: str, max_tokens: int) -> list[int]:
        words = normalise(caption).encode().split()[: max_tokens - 2]
        ordinary = self.size - SPECIAL_TOKENS
        return [SOS, *(SPECIAL_TOKENS + zlib.crc32(word) % ordinary for word in words), EOS]


def make_datasets(folder: Path, images: int) -> Location:
    """Returns a storage with generated images twice: as they are, and with a short side of 320."""
    storage, captions = Location.parse(folder / "store"), write_photos(folder, images)
    for name, side in ((ORIGINAL, None), (SMALL, 320)):
        shard_coco(DatasetFolder(storage, name), captions, folder, side)
    return storage


def original_dataset(folder: Path, images: int, coco: Sequence[Path] | None) -> DatasetFolder:
    """Shards `coco`, a captions file and its image folder, or else that many generated images."""
    dataset = DatasetFolder(Location.parse(folder / "store"), ORIGINAL)
    captions, photos = coco or (write_photos(folder, images), folder)
    shard_coco(dataset, captions, photos, None)
    return dataset


def shard_coco(dataset: DatasetFolder, captions: Path, images: Path, side: int | None) -> None:
    """Shards images with captions in COCO's format as the dataset's training split."""
    (source,) = open_images(
        [Location.parse(captions)], images=Location.parse(images), split="train"
    )
    shard(dataset, [source], LocalCompute(), ShardOptions(short_side=side))


def write_photos(folder: Path, images: int) -> Path:
    """Writes generated JPEGs, and returns the path of their captions in COCO's format."""
    random, names = np.random.default_rng(0), [f"{number}.jpg" for number in range(images)]
    for name in names:
        _photo(random).save(folder / name, quality=94, subsampling=0)
    described = {
        "images": [{"id": name, "file_name": name} for name in names],
        "annotations": [{"image_id": n, "caption": _caption(random)} for n in names * 5],
    }
    (folder / "captions.json").write_text(json.dumps(described))
    return folder / "captions.json"


def _photo(random: np.random.Generator) -> Image.Image:
    """Patches of colour under grain, which compress to about the 150 kB of a COCO image."""
    patches = Image.fromarray(random.integers(256, size=(30, 40, 3), dtype=np.uint8))
    grain = Image.fromarray(random.integers(256, size=(HEIGHT // 2, WIDTH // 2), dtype=np.uint8))
    size = WIDTH, HEIGHT
    return Image.blend(patches.resize(size), grain.resize(size).convert("RGB"), alpha=0.1)


def _caption(random: np.random.Generator) -> str:
    """Eleven words on average, and now and then twice that."""
    words = 8 + int(random.gamma(2, 1.8))
    return " ".join("".join(random.choice(_SYLLABLES, 2)) for _ in range(words))
