"""What a reader is given: a file or a folder, what is needed of it, and the user's flags."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from pipeline.data.sources.files import visible_files
from pipeline.data.sources.rows import Columns
from pipeline.data.sources.split_names import split_named, splits_of_files
from pipeline.errors import UsageError
from pipeline.io.storage import Location

Need = Literal["captions", "labels", "boxes", "images"]
"""What a command needs to know about each image. With `images` it needs nothing more."""


@dataclass(frozen=True)
class Source:
    """A file, a folder, or several files of one format that make a dataset together."""

    place: Location
    need: Need
    images: Location | None = None
    """The folder that `--images` names."""
    split: str | None = None
    """What `--split` names: the split to select, or the name of a source's only split."""
    columns: Columns = Columns()  # noqa: RUF009
    listed: Mapping[str, Location] = field(default_factory=dict)
    """The files that were given one by one, by their paths below `place`."""
    is_addition: bool = False
    """True if it is one of several sources of a dataset, so that it need not have captions."""
    used_flags: set[str] = field(default_factory=set)
    """The flags that a reader has had a use for. All the sources of a command share this set."""
    scratch: Location | None = None
    """Where labelled images that lie inside Parquet files are unpacked to."""

    def at(self, place: Location) -> Source:
        """Returns the source of a file or a folder inside this one."""
        return replace(self, place=place, listed={})

    def paths(self) -> Iterator[str]:
        """Yields the path of each file of a folder, or of each listed file, in any order."""
        return iter(self.listed) if self.listed else visible_files(self.place)

    def uses(self, *flags: str) -> None:
        """Notes that these flags apply to the source. A flag that applies to none is refused."""
        self.used_flags.update(flags)

    def select(self, splits: Collection[str]) -> list[str]:
        """Returns all of the source's splits, or the one that `--split` names."""
        if not self.split:
            return list(splits)
        for name in (self.split, split_named(self.split)):
            if name in splits:
                return [name]
        raise UsageError(
            f'{self.place} has no split "{self.split}". Pick one of {", ".join(splits)}.'
        )

    def files_by_split(self, matches: Callable[[str], bool]) -> dict[str, dict[str, Location]]:
        """Returns the matching files by the split that their paths name, and then by path.

        `--split` selects among several splits, or else takes the place of the one name.
        """
        paths, found = sorted(filter(matches, self.paths())), dict[str, dict[str, Location]]()
        for path, name in zip(paths, splits_of_files(paths), strict=True):
            found.setdefault(name, {})[path] = self.listed.get(path) or self.place / path
        if not self.split or self.columns.split or not found:
            return found
        if len(found) == 1 and split_named(self.split) not in found:
            return {"": found.popitem()[1]}
        return {name: found[name] for name in self.select(found)}
