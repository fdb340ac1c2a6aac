"""Hashes the bytes of input images, and remembers the result for as long as the files stay."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol, TypeVar

from pipeline.data.file_stamps import stamp_files
from pipeline.data.image_set import ImageSet, Reject, read_image_file
from pipeline.data.images.decoding import BadImageError, dimensions, is_deep, undeclared_span
from pipeline.data.images.value_range import SAMPLED_IMAGES, ValueRange
from pipeline.data.sources.files import read_in_order
from pipeline.data.workload import Workload
from pipeline.errors import DamagedError, PipelineError
from pipeline.io.progress import progress_bar
from pipeline.io.serialization import checksum
from pipeline.io.storage import Location, cache_folder

FORMAT_VERSION = 1
FILES_PER_JOB = 1000
MOST_JOBS_ON_DRIVER = 2

Job = TypeVar("Job")
Item = TypeVar("Item")
_Row = tuple[int, str, str]
"""A file's position, its checksum, and why it is no image. The last two may be empty."""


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
        own = self.add_image(content)
        self.add_checksum(name, own)
        return own

    def add_image(self, content: object) -> str:
        """Does what `add_file` does, but leaves the digest as it is."""
        own = checksum(content) if isinstance(content, bytes) else ""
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

    @property
    def scratch(self) -> Location:
        """Where to keep files that are derived from the inputs."""
        return self.storage if self.storage and not self.dry else Location.parse(cache_folder())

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
        name = f"checksums/v{FORMAT_VERSION}-{checksum(ascii((key, stamp)).encode())[:32]}.json"
        places = self.storage, Location.parse(cache_folder())
        return [place / name for place in places if place and stamp]


@dataclass(frozen=True)
class Checksums:
    """What one read of each of some image files has found."""

    by_file: dict[Location, str]
    flaws: dict[Location, str]
    """Why a file is missing, or its header cannot be read."""
    survey: Survey
    """Without a digest, which depends on the files' order."""
    stamp: str | None

    @staticmethod
    def read(root: Location, files: Sequence[Location], hasher: Hasher) -> Checksums:
        """Hashes and checks the files, unless they have not changed since they last were."""
        files = list(dict.fromkeys(files))
        stamps: list[str | None] = []

        def stamp() -> str | None:
            stamps.append(stamp_locations(files))
            return stamps[-1]

        def compute() -> dict[str, Any]:
            survey = Survey()
            rows = sorted(_read_files(root, files, hasher, survey, check=True))
            return {"files": [row[1:] for row in rows], "survey": asdict(survey)}

        found = hasher.cached(("checksums", _paths_hash(files)), stamp, compute)
        rows = list(zip(files, found["files"], strict=True))
        return Checksums(
            {file: own for file, (own, _) in rows},
            {file: flaw for file, (_, flaw) in rows if flaw},
            Survey.from_json(found["survey"]),
            stamps[0],
        )

    def added_to(self, images: ImageSet) -> ImageSet:
        """Returns the samples of a set, each with the checksum of its file."""
        hashed = [replace(each, checksum=self.by_file[each.file]) for each in images.samples()]
        return replace(images, entries=hashed)

    def is_current(self) -> bool:
        """True if no file can have changed since it was read."""
        return bool(self.stamp) and stamp_locations(list(self.by_file)) == self.stamp


@dataclass(frozen=True)
class ImageFiles:
    """The training and evaluation images of a task that reads them where they lie."""

    root: Location
    train: Sequence[Location]
    val: Sequence[Location]
    hasher: Hasher
    survey: Survey
    copies: Sequence[int]
    """The positions in `val` of the images that have the bytes of a training image."""

    @property
    def shared(self) -> int:
        """The number of `copies`."""
        return len(self.copies)

    def without_copies(self, items: Sequence[Item]) -> list[Item]:
        """Returns those items, one for each evaluation image, whose image is not in training."""
        copies = set(self.copies)
        return [item for position, item in enumerate(items) if position not in copies]

    @staticmethod
    def read(
        root: Location,
        train: Sequence[Location],
        val: Sequence[Location],
        hasher: Hasher,
        known: Checksums | None = None,
    ) -> ImageFiles:
        """Hashes the files, unless they have not changed since they last were, or are `known`."""

        def compute() -> dict[str, Any]:
            current, survey = known if known and known.is_current() else None, Survey()
            if current:
                survey.merge(current.survey)

            def checksums(split: str, own: Sequence[Location]) -> Iterator[tuple[int, str]]:
                rows: Iterable[_Row] = _read_files(root, own, hasher, survey, check=False)
                if current:
                    rows = ((n, current.by_file[file], "") for n, file in enumerate(own))
                for position, each, _ in rows:
                    survey.add_checksum((split, position), each)
                    yield position, each

            unseen = defaultdict[str, list[int]](list)
            for position, each in checksums("val", val):
                unseen[each] += [position] if each else []
            copies = [n for _, each in checksums("train", train) for n in unseen.pop(each, ())]
            return asdict(survey) | {"copies": sorted(copies)}

        files = [*train, *val]
        key = "files and copies", len(train), _paths_hash(files)
        found = hasher.cached(key, lambda: stamp_locations(files), compute)
        return ImageFiles(root, train, val, hasher, Survey.from_json(found), found["copies"])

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


def contents_of(files: Sequence[Location]) -> Iterator[bytes | Reject]:
    """Yields the bytes of each image file in order, or why it cannot be read."""
    read = read_in_order(files[0], lambda f: read_image_file(Location(f.base), f.relative), files)
    return (content for _, content in read)


def _paths_hash(files: Sequence[Location]) -> str:
    """Returns a hash of the files' paths, in their order."""
    return checksum(ascii([file.relative for file in files]).encode())


def _read_files(
    root: Location, files: Sequence[Location], hasher: Hasher, survey: Survey, *, check: bool
) -> Iterator[_Row]:
    """Reads the files on the workers, yields their rows in any order, and samples their values."""
    starts = range(0, len(files), FILES_PER_JOB)
    jobs = ((start, files[start : start + FILES_PER_JOB], check) for start in starts)
    suited = hasher.suited_to(Workload.of_images(files, decodes=False))
    for part, rows in suited.map(_read_part, jobs, len(starts), root):
        survey.merge(part)
        yield from rows


def _read_part(job: tuple[int, Sequence[Location], bool]) -> tuple[Survey, list[_Row]]:
    """Returns the survey and the rows of consecutive files, with their headers checked or not."""
    (start, files, check), survey, rows = job, Survey(), []
    for position, content in enumerate(contents_of(files), start):
        flaw = content.reason if isinstance(content, Reject) else ""
        try:
            if check and isinstance(content, bytes):
                dimensions(content)
        except BadImageError as error:
            flaw = str(error)
        rows.append((position, survey.add_image(content), flaw))
    return survey, rows
