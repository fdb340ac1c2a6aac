"""A list of samples in a temporary file, so that millions of images take little memory."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import overload

from pipeline.data.image_set import Sample


class SampleList(Sequence[Sample]):
    """Samples that are appended, and then read in any order by any thread or forked process."""

    def __init__(self) -> None:
        self._offsets = array("q", [0])
        self._in_memory: dict[int, Sample] = {}
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)  # a flush would fail again on a full disk

    def append(self, sample: Sample, content: bytes | None = None) -> None:
        """Adds a sample. `content` is its image, if that came out of a tar or a Parquet file."""
        if sample.load:
            self._in_memory[len(self)] = sample
        row = b"" if sample.load else pickle.dumps((sample, content))
        self._offsets.append(self._offsets[-1] + self._file.write(row))

    def flush(self) -> None:
        """Makes the appended samples readable."""
        self._file.flush()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: int) -> Sample: ...

    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...

    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[each] for each in position]
        if position in self._in_memory:
            return self._in_memory[position]
        sample, content = self._row(position)
        return sample if content is None else replace(sample, load=partial(self._image, position))

    def _image(self, position: int) -> bytes:
        """Returns the image that was added with a sample."""
        return self._row(position)[1] or b""

    def _row(self, position: int) -> tuple[Sample, bytes | None]:
        """Returns what `append` was given."""
        start, end = self._offsets[position : position + 2]
        row: tuple[Sample, bytes | None]
        row = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return row
