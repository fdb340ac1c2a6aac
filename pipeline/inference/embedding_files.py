"""Reads and writes a Parquet file of embeddings, a few megabytes at a time."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import DamagedError, UsageError
from pipeline.inference.image_model import Unreadable
from pipeline.io.storage import Location, access_errors

FORMAT_VERSION = 1
GROUP_BYTES = 4 * 2**20
"""About the size of a row group, and so of what is held in memory."""
MOST_UNREADABLE_STORED = 100_000

_ARRAY_SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors", ".pkl", ".h5")
_DESCRIPTION_KEY, _UNREADABLE_KEY = b"virtex", b"virtex.unreadable"


@dataclass(frozen=True)
class Description:
    """What made a file's embeddings. It is stored as JSON in the schema's metadata."""

    space: Literal["backbone", "joint"]
    backbone: str
    """The backbone's name for people."""
    architecture: str
    weights: str
    """A checksum of the tensors: the backbone's, or for the joint space the whole model's."""
    dimensions: int
    preprocessing: dict[str, Any]
    precision: str
    source: dict[str, str]
    """The `dataset`, `split` and `content`, or the `folder` that relative paths start from."""

    @property
    def rows_per_group(self) -> int:
        """The number of embeddings that take about `GROUP_BYTES`."""
        return max(1, GROUP_BYTES // (4 * self.dimensions))


class EmbeddingWriter:
    """Collects batches of embeddings into row groups."""

    def __init__(self, path: Path, description: Description) -> None:
        self.images = 0
        self.unreadable: Unreadable = []
        self._description = description
        self._schema = pa.schema(
            {"image": pa.string(), "embedding": pa.list_(pa.float32(), description.dimensions)},
            {
                _DESCRIPTION_KEY: json.dumps(
                    {"format_version": FORMAT_VERSION} | asdict(description)
                )
            },
        )
        self._parquet = pq.ParquetWriter(
            path, self._schema, use_dictionary=False, write_page_checksum=True
        )
        self._names: list[str] = []
        self._vectors: list[np.ndarray] = []

    def add(self, names: Sequence[str], vectors: np.ndarray) -> None:
        """Appends images and their embeddings (images, dimensions)."""
        self._names += names
        self._vectors.append(vectors.ravel())
        self.images += len(names)
        if len(self._names) >= self._description.rows_per_group:
            self._flush()

    def close(self) -> None:
        """Writes the last rows, and the footer with the list of unreadable images."""
        with self._parquet:
            self._flush()
            listed = json.dumps(self.unreadable[:MOST_UNREADABLE_STORED])
            self._parquet.add_key_value_metadata({_UNREADABLE_KEY: listed})

    def _flush(self) -> None:
        """Writes the collected rows as one row group."""
        names, vectors, self._names, self._vectors = self._names, self._vectors, [], []
        if names:
            values = pa.array(np.concatenate(vectors), pa.float32())
            lists = pa.FixedSizeListArray.from_arrays(values, self._description.dimensions)
            self._parquet.write_table(pa.table([names, lists], schema=self._schema))


@dataclass(frozen=True)
class EmbeddingFile:
    """A file that `virtex embed` wrote, of which only the footer has been read."""

    file: Location
    description: Description
    images: int
    unreadable: Unreadable

    @staticmethod
    def open(file: Location) -> EmbeddingFile | None:
        """Returns the file, or None if it is not a whole Parquet file with our description."""
        with access_errors(file, "read"), file.open() as content:
            try:
                footer = pq.read_metadata(content)
                stored = json.loads(footer.metadata[_DESCRIPTION_KEY])
                if stored["format_version"] > FORMAT_VERSION:
                    raise UsageError(
                        f"{file} was written by a later release. Upgrade virtex-pipeline."
                    )
                described = Description(**{f.name: stored[f.name] for f in fields(Description)})
                unreadable = json.loads(footer.metadata.get(_UNREADABLE_KEY, "[]"))
            except (ValueError, KeyError, TypeError):  # Arrow's own error is a ValueError
                return None
        return EmbeddingFile(file, described, footer.num_rows, unreadable)

    def batches(self) -> Iterator[tuple[list[str], np.ndarray]]:
        """Yields images with their embeddings (images, dimensions). Raises DamagedError."""
        described = self.description
        with self.file.open() as content:
            try:
                parquet = pq.ParquetFile(
                    content, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
                )
                for batch in parquet.iter_batches(
                    described.rows_per_group, columns=["image", "embedding"], use_threads=False
                ):
                    values = batch["embedding"].flatten().to_numpy(zero_copy_only=False)
                    vectors = values.reshape(len(batch), described.dimensions)
                    if not np.isfinite(vectors).all():
                        raise ValueError("an embedding is not finite")
                    yield batch["image"].to_pylist(), vectors
            except (ValueError, KeyError, OSError) as error:
                raise DamagedError(
                    f"{self.file} is damaged ({error}). Delete it, and repeat its `virtex embed`."
                ) from error


def holds_vectors(file: Location) -> bool:
    """True for a file that looks like embeddings, ours or not, and unlike a source of images."""
    with access_errors(file, "read"):
        if not file.is_file():
            return False
        if file.name.lower().endswith(_ARRAY_SUFFIXES):
            return True
        with file.open() as content:
            if content.read(4) != b"PAR1":
                return False
            try:
                return "embedding" in pq.read_schema(content).names
            except ValueError:  # cut short
                return True
