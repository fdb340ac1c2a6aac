"""Writes a command's output outside the storage: whole or not at all, and over no one's work.

The storage keeps a record of each output, with the checksums of its files. That is how a command
knows its own earlier output, in any format and without a mark in it or beside it.
"""

import logging
import os
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.data.file_stamps import stamp_files
from pipeline.data.image_set import Sample
from pipeline.data.sources.files import checksum_of
from pipeline.errors import PipelineError, UsageError, shortened_list, writing
from pipeline.io.serialization import file_checksum, fingerprint
from pipeline.io.storage import Location, access_errors, cache_folder
from pipeline.runs.lease import lease, may_be_in_use

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_STAGING = re.compile(r"\.virtex-[0-9a-f]{32}\.partial")


@dataclass(frozen=True)
class Output:
    """The files that one command writes into one folder."""

    place: Location
    """What the user named: the folder, or the first of `names`."""
    folder: Location
    names: Sequence[str]
    """The files that are known in advance. The first makes the others usable, so it comes last."""
    pattern: str | None = None
    """Matches the names of the other files."""
    alone: bool = False
    """True if the folder must be new, empty or an earlier output of the command."""

    @staticmethod
    def file(file: Location, *suffixes: str) -> "Output":
        """Returns a file, with those beside it that add one of the suffixes to its name."""
        return Output(file, file.parent, [file.name + suffix for suffix in ("", *suffixes)])

    @staticmethod
    def inside(
        folder: Location, *names: str, pattern: str | None = None, alone: bool = False
    ) -> "Output":
        """Returns files in a folder."""
        return Output(folder, folder, names, pattern, alone)


@dataclass(frozen=True)
class Writer:
    """Writes the outputs of one call of a command."""

    command: str
    """Such as "predict" or "export --format timm"."""
    storage: Location
    overwrite: bool = False
    inputs: Sequence[object] = ()
    """The paths and locations among these are never replaced."""
    images: Iterable[Sample] = ()
    """Nor are the files of these."""

    @contextmanager
    def staged(self, output: Output) -> Iterator[Path]:
        """Yields an empty local folder. Its files become the output if the block succeeds.

        Raises UsageError at once if the output cannot or must not be written.
        """
        with ExitStack() as stack:
            with access_errors(output.place, "write"):
                if output.folder.is_file():
                    raise UsageError(f"Cannot write {output.place}: {output.folder} is no folder.")
                work = stack.enter_context(_work_folder(output.folder))
                (staged := work / "new").mkdir()
                try:
                    self._files_to_replace(output, output.names)
                except (UsageError, FileNotFoundError):
                    with _lock(output.folder, output):  # another command may just be publishing
                        self._files_to_replace(output, output.names)
            with writing(output.place):
                yield staged
                checksums = _seal(staged)
            with access_errors(output.place, "write"):
                self._publish(output, staged, checksums)

    def _publish(self, output: Output, staged: Path, checksums: dict[str, str]) -> None:
        """Puts the staged files in the place of the earlier output, one process at a time."""
        folder, new = output.folder, {name: [each] for name, each in checksums.items()}
        if folder.is_local and output.place == folder and not os.path.lexists(folder.path):
            with _lock(folder.parent, output):
                if not os.path.lexists(folder.path):
                    self._write_record(output, new)
                    staged.rename(folder.path)
                    return
        with _lock(folder, output) as lock:
            old = self._files_to_replace(output, list(new))  # the work may have taken hours
            # The record comes first and has both versions, so that it is true after a kill.
            both = {name: old.get(name, []) + new.get(name, []) for name in old | new}
            self._write_record(output, both)
            spare = Location.parse(staged.parent) if folder.is_local else lock
            _swap(output, Location.parse(staged), list(new), list(old), spare)
            self._write_record(output, new, stamp_files(folder, new))

    def _files_to_replace(self, output: Output, names: Sequence[str]) -> dict[str, list[str]]:
        """Returns the files that writing `names` would remove, and the checksums of unedited ones.

        Those are the files of these names, and the rest of the earlier output. Raises UsageError
        if one of them must stay.
        """
        folder, record = output.folder, self._read_record(output)
        listed = folder.names() if output.pattern or output.alone else []
        taken = {*names, *(n for n in listed if output.pattern and re.fullmatch(output.pattern, n))}
        recorded: dict[str, list[str]] = record.get("files", {})
        is_intact = record.get("stamp") and record["stamp"] == stamp_files(folder, recorded)
        found = {}
        for name in sorted(taken | set(recorded)):
            if (is_intact and name in recorded) or _is_regular_file(folder / name):
                known = recorded.get(name, [])
                is_unedited = known and (is_intact or checksum_of(folder / name) in known)
                found[name] = known if is_unedited else []
        own = {name for name in found if found[name] and record["command"] == self.command}
        others = found.keys() - own
        if output.alone and not own:
            others |= {name for name in listed if not name.startswith(".")}
        old = {name: known for name, known in found.items() if known or name in names}
        self._require_no_input(folder, [name for name in found if name in taken or name in old])
        stored = (self.storage / "runs", self.storage / "datasets")
        if others and any(_is_inside(folder, each) for each in stored):
            raise UsageError(
                f"{folder / min(others)} belongs to a run or a dataset. Write to another place."
            )
        if others and not self.overwrite:
            files = shortened_list((str(folder / name) for name in sorted(others)), 3)
            raise UsageError(
                f"Found {files}, which `virtex {self.command}` did not write, or which changed "
                "since. Write to another place, or add --overwrite."
            )
        return old

    def _require_no_input(self, folder: Location, names: Sequence[str]) -> None:
        """Raises UsageError if one of these files is an input, also through a link."""
        if not (files := {_file_id(folder / name): folder / name for name in names}):
            return
        for places in (_places(self.inputs), (each.file for each in self.images if each.folder)):
            if file := next(filter(None, (files.get(_file_id(each)) for each in places)), None):
                raise UsageError(f"{file} is also an input. Write to another place.")

    def _record_files(self, output: Output) -> list[Location]:
        """Returns the record's place in the storage, and its place if that is read-only."""
        first = output.folder / output.names[0] if output.names and not output.alone else None
        key = fingerprint([output.folder.real_path, first and first.name, self.command.split()[0]])
        cache = Location.parse(cache_folder())
        return [root / "outputs" / f"{key}.json" for root in (self.storage, cache)]

    def _read_record(self, output: Output) -> dict[str, Any]:
        """Returns the record of the earlier output. Without one, no file counts as our own."""
        for file in reversed(self._record_files(output)):
            with suppress(PipelineError), access_errors(file, "read"):
                return file.read_versioned(FORMAT_VERSION)
        return {}

    def _write_record(
        self, output: Output, files: dict[str, list[str]], stamp: str | None = None
    ) -> None:
        """Records the checksums that each file may have. `stamp` saves reading them again."""
        record = {"format_version": FORMAT_VERSION, "command": self.command}
        in_storage, in_cache = self._record_files(output)
        for file in (in_storage, in_cache):
            with suppress(PipelineError), access_errors(file, "write"):
                file.write_json(record | {"files": files, "stamp": stamp})
                if file == in_storage:
                    in_cache.delete()
                return
        log.info("%s is not recorded, so replacing it will need --overwrite.", output.place)


def require_outside_images(folder: Location, images: Iterable[object]) -> None:
    """Raises UsageError if pictures in the folder would later be read as input images."""
    for given in _places(images):
        if _is_inside(folder, given):
            raise UsageError(
                f"{folder} is inside {given}, so later commands would take the pictures for input "
                "images. Name a folder outside it."
            )


def _places(inputs: Iterable[object]) -> Iterator[Location]:
    """Yields the inputs that are files or folders."""
    for each in inputs:
        if isinstance(each, str | os.PathLike | Location):
            yield each if isinstance(each, Location) else Location.parse(each)


@contextmanager
def _work_folder(folder: Location) -> Iterator[Path]:
    """Yields a temporary folder, on the disk of `folder` if that is local.

    Raises if `folder` cannot be written. Removes what killed commands have left there.
    """
    name = f".virtex-{uuid.uuid4().hex}.partial"
    if not folder.is_local:
        (folder / name).write_bytes(b"")
        (folder / name).delete()
        with tempfile.TemporaryDirectory() as work:
            yield Path(work)
        return
    while not os.path.lexists(folder.path):
        folder = folder.parent
    with suppress(OSError):  # they may be another user's
        for left in (folder / each for each in os.listdir(folder.path) if _STAGING.fullmatch(each)):
            if (left / "new").is_folder() and not (left.is_link() or may_be_in_use(left)):
                left.delete_folder()
    os.mkdir((folder / name).path)
    try:
        with lease(folder / name, "this output"):
            yield Path((folder / name).path)
    finally:
        (folder / name).delete_folder()


@contextmanager
def _lock(folder: Location, output: Output) -> Iterator[Location]:
    """Keeps others from publishing the output during the block. Yields a hidden folder."""
    lock = folder / f".virtex-{fingerprint(output.place.name)}.lock"
    with lease(lock, f"writing {output.place}", wait=True):
        try:
            yield lock
        finally:
            for name in ("new", "old"):
                (lock / name).delete_folder()
    lock.delete_if_empty()


def _seal(staged: Path) -> dict[str, str]:
    """Flushes the staged files, gives them the usual permissions, and returns their checksums."""
    checksums = {}
    for file in sorted(each for each in staged.rglob("*") if each.is_file()):
        with suppress(OSError):  # some disks have no permissions
            file.chmod(staged.stat().st_mode & 0o666)
        with file.open("rb") as content:
            os.fsync(content.fileno())
        checksums[file.relative_to(staged).as_posix()] = file_checksum(file)
    return checksums


def _swap(
    output: Output, staged: Location, new: list[str], old: list[str], spare: Location
) -> None:
    """Replaces the old files with the staged ones, and puts the old ones back if that fails.

    The first of the output's names goes first and comes last, so a mix of the two never loads.
    """
    folder, first = output.folder, output.names[:1]
    if len({*new, *old}) == 1 and new:
        (staged / new[0]).move_to(folder / new[0])
        return
    if old and not folder.is_local:  # the slow part comes before the old files are touched
        for name in new:
            (staged / name).move_to(spare / "new" / name)
        staged = spare / "new"
    with ExitStack() as undo:
        for name in sorted(old, key=lambda name: name not in first):
            (folder / name).move_to(spare / "old" / name)
            undo.callback((spare / "old" / name).move_to, folder / name)
        for name in sorted(new, key=lambda name: name in first):
            undo.callback((folder / name).delete)
            (staged / name).move_to(folder / name)
        undo.pop_all()
    emptied = {parent for name in old for parent in Path(name).parents[:-1]}
    for parent in sorted(emptied, reverse=True):
        (folder / parent.as_posix()).delete_if_empty()


def _is_regular_file(file: Location) -> bool:
    """True for a file, and False if nothing is there. Raises UsageError for anything else."""
    if file.is_file():
        return True
    if file.is_folder() or (file.is_local and os.path.exists(file.path)):
        raise UsageError(f"{file} is a folder or a device. Name a file.")
    return False


def _is_inside(place: Location, folder: Location) -> bool:
    """True if the place is the folder or lies below it, also through a link."""
    return f"{place.real_path}/".startswith(f"{folder.real_path.rstrip('/')}/")


def _file_id(file: Location) -> object:
    """Returns a value that is equal for all names of one file."""
    if file.is_local:
        with suppress(OSError, ValueError):
            found = os.stat(file.path)
            return found.st_dev, found.st_ino
    return str(file)
