"""Divides a source's listing into shard jobs, in memory that does not grow with the source."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass
from itertools import chain, islice

from pipeline.data.content import Survey
from pipeline.data.external_sort import ExternalSorter
from pipeline.data.file_stamps import stamp_files
from pipeline.data.images.value_range import ValueRange
from pipeline.data.order import share
from pipeline.data.shards.duplicates import ParallelMap, mark_duplicates
from pipeline.data.shards.filtering import Filters, NameList, Rejects, merge_and_filter
from pipeline.data.shards.growth import Base
from pipeline.data.shards.jobs import ShardJob
from pipeline.data.shards.manifest import DatasetFolder
from pipeline.data.shards.staging import StageJob, stamp_file
from pipeline.data.shards.tar_indexer import IndexTarJob, TarPack
from pipeline.data.shards.tar_writer import Place, WriteShardJob
from pipeline.data.sources.files import read_in_order
from pipeline.data.sources.listing import (
    CombinedListing,
    Entry,
    Listing,
    Pack,
    Sample,
    SourceSplit,
    TarListing,
)
from pipeline.data.sources.paths import normalise_path
from pipeline.errors import UsageError
from pipeline.io.progress import progress_bar
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location


@dataclass(frozen=True)
class ShardOptions:
    """The options of `virtex shard` that decide what is stored."""

    shard_size: int = 1000
    short_side: int | None = None
    max_rejected: float = 0.05
    filters: Filters = Filters()  # noqa: RUF009
    only: NameList | None = None
    value_range: ValueRange | None = None
    """It is stored beside the shards, and does not change them."""

    def identity_of(self, source: str) -> str:
        """Returns the fingerprint of a source's fingerprint and the options that shape its shards.

        Unused filters and `only` are left out, so datasets stored before they existed keep their
        identity.
        """
        filters = [astuple(self.filters)] if self.filters.in_use else []
        only = [sorted(self.only.names)] if self.only else []
        return fingerprint([source, self.shard_size, self.short_side, *filters, *only])


class SplitPlanner:
    """Filters and shuffles one split's samples, and divides them into shard jobs.

    The constructor reads the whole listing, so a bad row is refused before anything is stored.
    The samples of packs are added by `stage`.
    """

    def __init__(
        self,
        dataset: DatasetFolder,
        source: SourceSplit,
        options: ShardOptions,
        base: Base | None = None,
    ) -> None:
        self.dataset, self.source, self.options, self.base = dataset, source, options, base
        self.identity = self._identity_of(source.identity)
        self.listing = listing = source.read()
        self.rejects = Rejects()
        self.listed: set[str] = set()
        self.samples: ExternalSorter[tuple[Sample, Place]] = ExternalSorter()
        self.folders: list[Location] = []
        self.classes: list[str] = []
        self.packs: list[Pack] = []
        if isinstance(listing, TarListing):
            self._require_indexable(listing)
        elif isinstance(listing, Listing):
            self._collect(self._file_entries([listing]), listing.needs_captions)
        else:
            self.packs += listing.packs
            for tars in listing.tars:
                self.packs += (TarPack(tars.images / t, t, tars.caption_fields) for t in tars.tars)
            self._collect(self._file_entries(listing.folders))

    @property
    def shards(self) -> int:
        """The number of shard jobs."""
        if isinstance(self.listing, TarListing):
            return len(self.listing.tars)
        return math.ceil(len(self.samples) / self.options.shard_size)

    @property
    def worker_inputs(self) -> list[Location]:
        """Locations that every worker must be able to read: image folders, tars or Parquet files.

        One file is used instead of its folder, which a web server may not list.
        """
        if isinstance(listing := self.listing, TarListing):
            return [listing.images / listing.tars[0]]
        files = {pack.file.parent: pack.file for pack in self.packs}
        return [*self.folders, *files.values()] or [listing.images]

    @property
    def cache_key(self) -> tuple[str, str]:
        """The key under which a `Hasher` caches the survey of the split's images."""
        return "split", self.identity

    def stamp(self) -> str | None:
        """Returns the stamp of the split's image files, tars and Parquet files."""
        if isinstance(listing := self.listing, TarListing):
            return stamp_files(listing.images, listing.tars)
        if isinstance(listing, Listing):
            return stamp_files(listing.images, (sample.source for sample, _ in self.samples))
        by_folder: ExternalSorter[str] = ExternalSorter()
        used = set()
        for sample, place in self.samples:
            if isinstance(place, int):
                by_folder.add(f"{place:09d}", sample.source)
                used.add(place)
        folders = (self.folders[number] for number in sorted(used))
        stamps = list(map(stamp_files, folders, by_folder.groups()))
        files = dict.fromkeys(pack.file for pack in self.packs)
        stamps += (stamp for _, stamp in read_in_order(listing.images, stamp_file, files))
        return None if None in stamps else fingerprint(stamps)

    def content_hash(self, survey: Survey) -> str:
        """Returns the fingerprint of the split's images, captions, labels and options."""
        identity, listing = self.identity, self.listing
        if isinstance(listing, TarListing):  # its own identity says where and when they were made
            names = listing.tars if self.options.only else None
            identity = self._identity_of(fingerprint([listing.caption_fields, names]))
        return fingerprint([identity, survey.digest])

    def survey_jobs(self) -> tuple[Iterator[ShardJob | StageJob], int]:
        """Returns the jobs whose surveys add up to the split's, and their number."""
        return chain(self.plans(), self._stage_jobs()), self.shards + len(self.packs)

    def stage(self, parallel_map: ParallelMap) -> Survey:
        """Stages the images of the packs, adds their samples, and returns their survey."""
        survey = Survey()
        if self.packs:
            with progress_bar(f"Reading {self.source.name}", len(self.packs), "part") as advance:
                for part in parallel_map(StageJob.run, self._stage_jobs()):
                    survey.merge(part)
                    advance(1)
            self._collect(each for job in self._stage_jobs() for each in job.staged_entries())
        return survey

    def jobs(self, parallel_map: ParallelMap) -> Iterator[ShardJob]:
        """Returns the job of each shard, after the search for duplicates if one is needed."""
        within, name = self.options.filters.drop_duplicates, self.source.name
        stored = (
            self.base.stored_images(name, within, self.options.short_side) if self.base else None
        )
        if within or stored:
            return mark_duplicates(
                self.plans, self.shards, parallel_map, within=within, stored=stored
            )
        return self.plans()

    def plans(self) -> Iterator[ShardJob]:
        """Yields the job of each shard, without its duplicates marked."""
        listing, options, unplanned = self.listing, self.options, iter(self.samples)
        for number in range(self.shards):
            stem = f"{self.source.name}-{number:06d}"
            if isinstance(listing, TarListing):
                yield IndexTarJob(
                    dataset=self.dataset,
                    stem=stem,
                    identity=self.identity,
                    filters=options.filters,
                    folder=listing.images,
                    tar=listing.tars[number],
                    number=number,
                    caption_fields=listing.caption_fields,
                    only=options.only,
                )
                continue
            span = share(len(self.samples), self.shards, number)
            samples, places = map(list, zip(*islice(unplanned, len(span)), strict=True))
            about: list[object] = [sample.source for sample in samples]
            if isinstance(listing, CombinedListing):  # the split's identity lacks a pack's content
                about = [span.start, list(map(astuple, samples)), places]
            yield WriteShardJob(
                dataset=self.dataset,
                stem=stem,
                identity=fingerprint([self.identity, about]),
                filters=options.filters,
                folders={n: self.folders[n] for n in places if isinstance(n, int)},
                samples=samples,
                places=places,
                first_key=span.start,
                short_side=options.short_side,
            )

    def _identity_of(self, source: str) -> str:
        """Returns the fingerprint of a source's fingerprint, the options and the base."""
        own = self.options.identity_of(source)
        return self.base.identity_of(self.source.name, own) if self.base else own

    def _stage_jobs(self) -> Iterator[StageJob]:
        """Yields the job that stages each pack."""
        numbers: dict[Location, int] = {}
        for position, pack in enumerate(self.packs):
            yield StageJob(
                dataset=self.dataset,
                stem=f"{self.source.name}-{position:06d}",
                identity=self.identity,
                pack=pack,
                number=numbers.setdefault(pack.file, len(numbers)),
                only=self.options.only,
            )

    def _file_entries(self, listings: Iterable[Listing]) -> Iterator[tuple[str, Entry, Place]]:
        """Yields each entry of the listings, with a key for its image and its folder's number.

        Two listings with the same folder describe the same images.
        """
        for listing in listings:
            known = set(self.classes)
            if listing.images not in self.folders:
                self.folders.append(listing.images)
            self.classes += [name for name in listing.classes if name not in known]
            number = self.folders.index(listing.images)
            prefix = f"{number}\0" if number else ""
            for entry in listing.entries:
                yield prefix + normalise_path(entry.source), entry, number

    def _collect(
        self, entries: Iterable[tuple[str, Entry, Place]], needs_captions: bool = True
    ) -> None:
        """Adds the entries to `samples` and `rejects`. Those with one key describe one image.

        Sorting by a hash of the key both shuffles the images and brings their rows together.
        """
        only = self.options.only
        by_image: ExternalSorter[tuple[str, Entry, Place]] = ExternalSorter()
        for key, entry, place in entries:
            if only:
                if not (names := only.matching(entry.source)):
                    continue
                if isinstance(entry, Sample) or entry.kind == "image":
                    self.listed |= names
            order = fingerprint(key)
            by_image.add(order + key, (order, entry, place))
        for group in by_image.groups():
            order, first, place = next(group)
            own = chain([first], (entry for _, entry, _ in group))
            for entry in merge_and_filter(own, self.options.filters, needs_captions):
                if isinstance(entry, Sample):
                    self.samples.add(order if self.packs else "", (entry, place))
                else:
                    self.rejects.add([entry])

    def _require_indexable(self, listing: TarListing) -> None:
        """Raises UsageError if the options or the tars' location rule out indexing in place."""
        if self.options.short_side or self.options.shard_size != ShardOptions.shard_size:
            raise UsageError(
                f"The tars in {listing.images} are indexed in place and not rewritten, so --size "
                "and --shard-size have no effect. Leave them out."
            )
        own = f"{self.dataset.location}/"
        if any(str(listing.images / tar).startswith(own) for tar in listing.tars):
            raise UsageError(
                f"The tars are in the dataset's own folder, {own}. Use another --name."
            )
