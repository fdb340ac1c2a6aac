"""`virtex clean`: removes finished runs' checkpoints, abandoned partial files and the cache."""

import json
import re
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pipeline.config import DataConfig
from pipeline.data.shards.cache import CACHED_FILE, NodeCache
from pipeline.data.shards.manifest import DatasetFolder
from pipeline.errors import UsageError
from pipeline.io.storage import FileInfo, Location, access_errors
from pipeline.io.uploads import Upload, unfinished_uploads
from pipeline.manage.disk import own_files
from pipeline.manage.disk.needs import find_needs
from pipeline.manage.disk.own_files import Folder, find_folders, list_files, matching, reading
from pipeline.manage.disk.removal import THREADS, Files, Item, Kept, is_confirmed, summary
from pipeline.runs.lease import lease, may_be_in_use
from pipeline.runs.run import Result, Run

ABANDONED_AFTER_SECONDS = 24 * 3600
"""For the partial files and uploads that no lease protects."""

_PARTIAL_FILES = "partial files"
_WITHOUT_LEASE = ("checksums", "generated", "unpacked", "outputs", "reports")
_PROBE = r"\.(?:write-check|node-check|doctor)-[0-9a-f]{32}"
_OWN_UPLOAD = (
    rf"runs/[^/]+/(?:{own_files.RUN_FILE})|embeddings/[0-9a-f]+/(?:{own_files.EMBEDDING_FILE})"
    rf"|datasets/[^/]+/(?:{own_files.DATASET_FILE}|{own_files.TAR})"
)
_LONGEST_HEADER = 10**8
"""Of a safetensors file, by that format's own limit."""

Found = list[Item | Kept]


@dataclass(frozen=True)
class _Place:
    """A part of the storage, or a cache, that is cleaned as a whole."""

    name: str
    location: Location
    find: Callable[[], Iterator[Item | Kept]]
    guard: Callable[[bool], AbstractContextManager[object]] = nullcontext
    """Raises UsageError if the place is in use. Given True, it also locks the place."""


def clean(storage: Location, *, yes: bool) -> dict[str, Any]:
    """Lists what can be removed without loss, and removes it once that is confirmed."""
    with access_errors(storage, "read the storage"), ThreadPoolExecutor(THREADS) as pool:
        needed = _needed_paths(storage)
        places = list(_places(storage, needed))
        found = list(pool.map(_look, places))
    listed = summary([each for own in found for each in own], removed=False)
    if not is_confirmed(listed, yes):
        return listed
    with access_errors(storage, "delete from the storage"), ThreadPoolExecutor(THREADS) as pool:
        needed |= _needed_paths(storage)  # a run may have started while the user read the list
        done = [each for own in pool.map(_remove, places, found) for each in own]
    return summary(done, removed=True)


def _look(place: _Place) -> Found:
    """Returns what can be removed from a place now, and what is kept there."""
    try:
        with reading(place.location), place.guard(False):
            return [each for each in place.find() if isinstance(each, Kept) or each.files]
    except UsageError as error:
        return [Kept(place.name, str(error))]


def _remove(place: _Place, listed: Found) -> Found:
    """Locks a place, removes the listed files that a second look finds, and returns them."""
    done: Found = [each for each in listed if isinstance(each, Kept)]
    if not (items := [each for each in listed if isinstance(each, Item)]):
        return done
    try:
        with place.guard(True):
            with reading(place.location):
                again = [each for each in place.find() if isinstance(each, Item)]
            still = {path: info for item in again for path, info in item.files.items()}
            for item in items:
                files = {path: info for path, info in item.files.items() if still.get(path) == info}
                if files:
                    done.append(unchanged := replace(item, files=files))
                    unchanged.remove(r"(?!.*\.json$).*")  # a JSON file vouches for the others
                if files != item.files:
                    done.append(Kept(place.name, "It has changed since it was listed."))
    except UsageError as error:
        done.append(Kept(place.name, str(error)))
    return done


def _needed_paths(storage: Location) -> set[str]:
    """Returns the real paths that unfinished work is known to read."""
    needs = find_needs(storage, of_datasets=False).values()
    return {path for need in needs for path in need.places or ()}


def _places(storage: Location, needed: Collection[str]) -> Iterator[_Place]:
    """Yields every place that may hold something to remove."""
    for folder in (folders := find_folders(storage, *own_files.PARENTS)):
        find = partial(_in_run, needed=needed) if folder.kind == "run" else _partial_files
        yield _Place(str(folder), folder.location, partial(find, folder), partial(_leased, folder))
    yield _Place("the storage", storage, partial(_outside_leases, storage))
    for cache in _caches([Run(storage, each.name) for each in folders if each.kind == "run"]):
        local = Location.parse(cache.folder)
        yield _Place("the cache", local, partial(_in_cache, local), partial(_unread, cache))
    yield _Place("unfinished uploads", storage, partial(_abandoned_uploads, storage))


@contextmanager
def _leased(folder: Folder, lock: bool) -> Iterator[None]:
    """Guards a folder that its writers hold a lease on."""
    if folder.location.is_link():
        raise UsageError("It is a symbolic link, and links are never followed.")
    if may_be_in_use(folder.location):
        raise UsageError("It is in use.")
    with lease(folder.location, str(folder)) if lock else nullcontext():
        yield
    if lock:
        folder.location.delete_if_empty()


@contextmanager
def _unread(cache: NodeCache, lock: bool) -> Iterator[None]:
    """Guards a cache. It is locked even for a look, which is the only way to see its readers."""
    with cache.lock_if_unused() as is_unused:
        if not is_unused:
            raise UsageError(f"A process on this node is reading from {cache.folder}.")
        yield


def _in_run(folder: Folder, needed: Collection[str]) -> Iterator[Item | Kept]:
    """Yields a run's partial files and, if it has finished, the checkpoints that it can spare."""
    run, files = Run(folder.storage, folder.name), list_files(folder.location)
    result = run.result() if run.record() else None
    checkpoints = matching(files, own_files.CHECKPOINT)
    if checkpoints and result:
        steps = {path: int(re.findall(own_files.CHECKPOINT, path)[0]) for path in checkpoints}
        reasons = _steps_to_keep(run, result, files, set(steps.values()))
        root = run.location.real_path
        read = (step for path, step in steps.items() if f"{root}/{path}" in needed)
        reasons |= dict.fromkeys(read, "An unfinished run starts from it.")
        for step in sorted(set(reasons) & set(steps.values())):
            yield Kept(f"{folder}, checkpoint of step {step}", reasons[step])
        spare = {path: checkpoints[path] for path in steps if steps[path] not in reasons}
        yield Item("checkpoints", run.name, run.location, spare)
    elif checkpoints:
        yield Kept(str(folder), "It is unfinished, and resumes from its checkpoints.")
    yield Item(_PARTIAL_FILES, folder.path, run.location, matching(files, own_files.RUN_PARTIAL))


def _steps_to_keep(run: Run, result: Result, files: Files, steps: set[int]) -> dict[int, str]:
    """Returns the reason for each step whose checkpoint has the only copy of trained weights."""
    last, reasons = result["step"], {}
    only_copy = "It has the only copy of the {}: {} is missing or damaged."
    if (model_step := result.get("model_step", last)) != last:
        reasons[last] = f"It has the only copy of the last step. The model is of step {model_step}."
    if not _is_whole(run.backbone, files):
        reasons[result.get("backbone_step", last)] = only_copy.format("backbone", run.backbone.name)
    if not _is_whole(run.model, files):
        own = {model_step, last if last in steps else max(steps)}
        reasons |= dict.fromkeys(own, only_copy.format("head", run.model.name))
    return reasons


def _is_whole(file: Location, files: Files) -> bool:
    """True if a weights file is there, is no link, and has the size that its header gives."""
    info = files.get(file.name)
    if not info or info.size <= 8:
        return False
    length = int.from_bytes(file.read_range(0, 8), "little")
    if not 0 < length <= min(_LONGEST_HEADER, info.size - 8):
        return False
    try:
        header = json.loads(file.read_range(8, length))
        ends = [each["data_offsets"][1] for key, each in header.items() if key != "__metadata__"]
        return bool(8 + length + max(ends) == info.size)
    except (ValueError, LookupError, TypeError, AttributeError):
        return False


def _partial_files(folder: Folder) -> Iterator[Item]:
    """Yields what an interrupted study, embedding or sharding left, but not finished shards."""
    pattern = {
        "study": own_files.PARTIAL,
        "embedding": own_files.EMBEDDING_FILE,
        "dataset": f"{own_files.DATASET_PARTIAL}|{own_files.STAGED}",
    }[folder.kind]
    if folder.kind == "dataset" and not folder.storage.has_real_folders:
        # A bucket has no partial files, so its tars need not be listed.
        files = matching(_files_below(folder.location, "staging"), pattern)
    else:
        files = matching(list_files(folder.location), pattern)
    if files and folder.kind == "dataset":
        DatasetFolder(folder.storage, folder.name).splits()  # raises if it cannot be read
    yield Item(_PARTIAL_FILES, folder.path, folder.location, files)


def _outside_leases(storage: Location) -> Iterator[Item]:
    """Yields the old partial files in the places that are written without a lease."""
    files = matching(storage.tree(recursive=False), f"{own_files.PARTIAL}|{_PROBE}")
    for name in _WITHOUT_LEASE if storage.has_real_folders else ():
        if not (storage / name).is_link():
            files |= matching(_files_below(storage, name), f".*/{own_files.PARTIAL}")
    old = {path: info for path, info in files.items() if _is_old(info.modified)}
    yield Item(_PARTIAL_FILES, "the rest of the storage", storage, old)


def _files_below(folder: Location, subfolder: str) -> Files:
    """Returns a subfolder's files by their paths in the folder."""
    return {f"{subfolder}/{path}": info for path, info in (folder / subfolder).tree().items()}


def _is_old(modified: float | None) -> bool:
    """True if no writer can still be at work on a file from that time."""
    return modified is not None and time.time() - modified > ABANDONED_AFTER_SECONDS


def _caches(runs: list[Run]) -> list[NodeCache]:
    """Returns this node's default cache, and any that a stored run named in `data.cache_dir`."""

    def cache_of(run: Run) -> NodeCache:
        # RuntimeError: ~USER is unknown here.
        with suppress(UsageError, RuntimeError), reading(run.location):
            if record := run.record():
                return NodeCache.of(DataConfig(cache_dir=record.settings.get("data.cache_dir")))
        return default

    default = NodeCache.of(DataConfig())
    with ThreadPoolExecutor(THREADS) as pool:
        caches = {cache.folder.resolve(): cache for cache in (default, *pool.map(cache_of, runs))}
    # Only one with shards: locking writes a file, and a run may name any folder.
    return [cache for cache in caches.values() if _has_shards(cache)]


def _has_shards(cache: NodeCache) -> bool:
    """True if the cache's folder can be listed and has a downloaded shard."""
    with suppress(OSError):
        return any(CACHED_FILE.fullmatch(file.name) for file in cache.folder.iterdir())
    return False


def _in_cache(folder: Location) -> Iterator[Item]:
    """Yields the downloaded shards in a cache."""
    files = matching(folder.tree(recursive=False), CACHED_FILE.pattern)
    yield Item("cache", str(folder), folder, files)


@dataclass(frozen=True)
class _UploadItem(Item):
    """An unfinished upload. Its one file is its id."""

    upload: Upload

    def remove(self, *last: str) -> None:
        """Aborts the upload."""
        with suppress(FileNotFoundError):
            self.upload.abort()


def _abandoned_uploads(storage: Location) -> Iterator[Item | Kept]:
    """Yields each old unfinished upload of ours, or a note if S3 does not list them."""
    try:
        for upload in unfinished_uploads(storage):
            path, folder = upload.path, storage / "/".join(upload.path.split("/")[:2])
            is_abandoned = re.fullmatch(_OWN_UPLOAD, path) and _is_old(upload.started)
            if is_abandoned and not may_be_in_use(folder):
                parts = {upload.id: FileInfo(upload.size(), upload.started)}
                yield _UploadItem("unfinished upload", path, storage / path, parts, upload)
    except OSError as error:
        yield Kept("unfinished uploads", f"The bucket does not list them ({error}).")
