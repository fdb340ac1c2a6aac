"""Hashes the bytes of input images, and remembers the result for as long as the files stay."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol, TypeVar

from pipeline.data.file_stamps import stamp_files
from pipeline.data.images.decoding import is_deep, undeclared_span
from pipeline.data.images.value_range import (
    AS_IN_0_1,
    SAMPLED_IMAGES,
    Scaling,
    ValueRange,
    choose_range,
)
from pipeline.data.sources.files import read_image_file, read_in_order
from pipeline.data.workload import Workload
from pipeline.errors import DamagedError, PipelineError
from pipeline.io.progress import progress_bar
from pipeline.io.serialization import checksum
from pipeline.io.storage import Location

FORMAT_VERSION = 1
FILES_PER_JOB = 1000
MOST_JOBS_ON_DRIVER = 2

Job = TypeVar("Job")


class InputChangedError(PipelineError):
    """An input was edited or replaced while a command was reading it."""

    @staticmethod
    def of(what: object) -> InputChangedError:
        """Returns the error for this folder or dataset."""
        return InputChangedError(
            f"{what} was changed or replaced while it was being read. To resume, restore it and "
            "repeat the command. To start on the new data, just repeat the command."
        )


class Workers(Protocol):
    """The processes that read and write images: this one, or a cluster's."""

    def require_shared(self, storage: Location, *inputs: Location) -> None:
        """Raises UsageError if a worker cannot reach one of these places."""

    def suited_to(self, workload: Workload) -> Workers:
        """Returns the quickest workers for reading these images, which may be this process."""

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterable[Any]:
        """Applies the function to every item, and yields the results in any order."""


@dataclass
class Survey:
    """What one pass over some images finds. It does not depend on how the pass was divided."""

    digest: int = 0
    """The sum of the hashes of each file's name and checksum."""
    sample: dict[str, ValueRange] = field(default_factory=dict)
    """The spans of the images that need a value range, for those with the lowest checksums."""
    deep: bool = False
    """True if any image has more than 8 bits."""

    @staticmethod
    def from_json(stored: dict[str, Any]) -> Survey:
        """Builds a survey from what `dataclasses.asdict` and JSON have stored."""
        sample = {key: (low, high) for key, (low, high) in stored["sample"].items()}
        return Survey(stored["digest"], sample, stored["deep"])

    @property
    def spans(self) -> list[ValueRange]:
        """The lowest and highest value of each sampled image."""
        return [self.sample[key] for key in sorted(self.sample)]

    def add_file(self, name: object, content: object) -> str:
        """Adds an image file, and returns its checksum. Anything but bytes is a missing file."""
        own = checksum(content) if isinstance(content, bytes) else ""
        self.add_checksum(name, own)
        if isinstance(content, bytes) and is_deep(content):
            self.add_deep_image(content, own)
        return own

    def add_checksum(self, name: object, own: str) -> None:
        """Adds a file's name and checksum to the digest."""
        self.digest += int(checksum(ascii((name, own)).encode()), 16)

    def add_deep_image(self, content: bytes, own: str) -> None:
        """Adds an image of more than 8 bits to the sample, if its checksum is low enough."""
        self.deep = True
        wanted = len(self.sample) < SAMPLED_IMAGES or own[:16] < max(self.sample)
        if wanted and (span := undeclared_span(content)):
            self.merge(Survey(sample={own[:16]: span}))

    def merge(self, other: Survey) -> None:
        """Adds the survey of other files."""
        self.digest += other.digest
        self.deep |= other.deep
        self.sample = dict(sorted((self.sample | other.sample).items())[:SAMPLED_IMAGES])


@dataclass(frozen=True)
class Hasher:
    """Reads inputs on the workers, and caches each result under the stamps of the files."""

    storage: Location | None = None
    workers: Workers | None = None
    dry: bool = False
    """If true, nothing is written to the storage, and this node's cache takes the results."""

    def cached(
        self, key: object, stamp: Callable[[], str | None], compute: Callable[[], Any]
    ) -> Any:
        """Returns `compute()`, or its JSON from an earlier call with the same key and stamp."""
        before = stamp()
        for file in self._files(key, before):
            with suppress(FileNotFoundError, DamagedError):
                return file.read_versioned(FORMAT_VERSION)["value"]
        value = compute()
        if stamp() == before:
            self.store(key, before, value)
        return value

    def store(self, key: object, stamp: str | None, value: object) -> None:
        """Caches a value that was computed from files with this stamp."""
        if files := self._files(key, stamp):
            with suppress(OSError):  # it will be computed again
                file = files[-1] if self.dry else files[0]
                file.write_json({"format_version": FORMAT_VERSION, "value": value})

    def suited_to(self, workload: Workload) -> Hasher:
        """Returns a hasher with the quickest workers for reading these images."""
        return replace(self, workers=self.workers.suited_to(workload)) if self.workers else self

    def map(
        self, function: Callable[[Job], Any], jobs: Iterable[Job], count: int, *reads: Location
    ) -> Iterable[Any]:
        """Yields the results of `count` jobs in any order. A few are not worth a cluster."""
        results: Iterable[Any] = map(function, jobs)
        if count <= MOST_JOBS_ON_DRIVER:
            yield from results
            return
        if self.storage and self.workers and not self.dry:
            self.workers.require_shared(self.storage, *reads)
            results = self.workers.map(function, jobs)
        with progress_bar("Computing checksums", count, "part") as advance:
            for result in results:
                advance(1)
                yield result

    def _files(self, key: object, stamp: str | None) -> list[Location]:
        """Returns where a value may be cached: in the storage, then in this node's cache."""
        node = Location.parse(os.environ.get("VIRTEX_CACHE") or "~/.cache/virtex")
        name = f"checksums/v{FORMAT_VERSION}-{checksum(ascii((key, stamp)).encode())[:32]}.json"
        return [place / name for place in (self.storage, node) if place and stamp]


@dataclass(frozen=True)
class ImageFiles:
    """The training and evaluation images of a task that reads them where they lie."""

    root: Location
    train: Sequence[Location]
    val: Sequence[Location]
    hasher: Hasher
    survey: Survey
    shared: int
    """How many of the evaluation images have the bytes of a training image."""

    @staticmethod
    def read(
        root: Location, train: Sequence[Location], val: Sequence[Location], hasher: Hasher
    ) -> ImageFiles:
        """Hashes the files, unless they have not changed since they last were."""
        files = [*train, *val]
        names = [file.relative for file in files]
        found = hasher.cached(
            ("files", len(train), checksum(ascii(names).encode())),
            lambda: stamp_locations(files),
            lambda: _survey_files(root, train, val, hasher),
        )
        return ImageFiles(root, train, val, hasher, Survey.from_json(found), found["shared"])

    def scaling(self, known: ValueRange | None, *, legacy: bool) -> Scaling:
        """Returns how a run decodes these images: with the known range, or else an estimate."""
        return AS_IN_0_1 if legacy else choose_range(known, self.survey.spans, self.root)

    def require_unchanged(self) -> None:
        """Raises InputChangedError if an image no longer has the bytes that were hashed."""
        now = ImageFiles.read(self.root, self.train, self.val, replace(self.hasher, workers=None))
        if now.survey.digest != self.survey.digest:
            raise InputChangedError.of(self.root)


def stamp_locations(files: Sequence[Location]) -> str | None:
    """Returns the stamp of files, which need not lie under one URL."""
    stamps = [
        stamp_files(Location(base), (file.relative for file in files if file.base == base))
        for base in sorted({file.base for file in files})
    ]
    return None if None in stamps else str(stamps)


def _survey_files(
    root: Location, train: Sequence[Location], val: Sequence[Location], hasher: Hasher
) -> dict[str, Any]:
    """Reads every file, and returns the survey as JSON with the number of `shared` images."""
    whole, shared, unseen = Survey(), 0, Counter[str]()
    hasher = hasher.suited_to(Workload.of_images([*val, *train], decodes=False))
    for split, files in (("val", val), ("train", train)):
        starts = range(0, len(files), FILES_PER_JOB)
        jobs = ((split, start, files[start : start + FILES_PER_JOB]) for start in starts)
        for survey, checksums in hasher.map(_survey_part, jobs, len(starts), root):
            whole.merge(survey)
            if split == "val":
                unseen.update(filter(None, checksums))
            else:
                shared += sum(unseen.pop(each, 0) for each in checksums)
    return asdict(whole) | {"shared": shared}


def _survey_part(job: tuple[str, int, Sequence[Location]]) -> tuple[Survey, list[str]]:
    """Returns the survey and the checksums of consecutive files of a split."""
    split, start, files = job
    survey = Survey()
    contents = read_in_order(
        files[0], lambda file: read_image_file(Location(file.base), file.relative), files
    )
    return survey, [
        survey.add_file((split, position), content)
        for position, (_, content) in enumerate(contents, start)
    ]
