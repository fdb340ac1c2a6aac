"""`virtex clean`: removes finished runs' checkpoints, abandoned partial files and the cache."""

import json
import re
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pipeline.config import DataConfig
from pipeline.data.shards.cache import CACHED_FILE, NodeCache
from pipeline.data.shards.manifest import DatasetFolder, all_datasets
from pipeline.errors import UsageError
from pipeline.io.storage import Location, access_errors
from pipeline.io.uploads import Upload, unfinished_uploads
from pipeline.manage.disk import own_files
from pipeline.manage.disk.needs import (
    THREADS,
    UNREADABLE,
    embedding_folders,
    find_needs,
    is_damage,
    run_folders,
    why_unreadable,
)
from pipeline.manage.disk.own_files import Files, list_files, matching
from pipeline.manage.disk.removal import (
    Entry,
    Item,
    entry,
    is_confirmed,
    kept,
    remove_files,
    require_bool,
    summary,
)
from pipeline.runs.folder import Result, RunFolder, all_studies
from pipeline.runs.lease import lease, may_be_in_use

ABANDONED_AFTER_SECONDS = 24 * 3600
"""For the partial files and uploads that no lease protects."""

_PARTIAL_FILES = "partial files"
_WITHOUT_LEASE = ("checksums", "generated", "reports")
_PROBE = r"\.(?:write-check|node-check|doctor)-[0-9a-f]{32}"
_OWN_UPLOAD = (
    rf"runs/[^/]+/(?:{own_files.RUN_FILE})|embeddings/[0-9a-f]+/(?:{own_files.EMBEDDING_FILE})"
    rf"|datasets/[^/]+/(?:{own_files.DATASET_FILE}|{own_files.TAR})"
)
_LONGEST_HEADER = 10**8
"""Of a safetensors file, by that format's own limit."""


@dataclass
class _Found:
    """What can be removed from one folder, and what is kept there with the reason."""

    items: list[Item] = field(default_factory=list)
    left: list[Entry] = field(default_factory=list)

    def add(self, kind: str, name: str, folder: Location, files: Files) -> "_Found":
        """Adds an item if it has any files, and returns this object."""
        self.items += [Item(kind, name, folder, files)] if files else []
        return self


@dataclass(frozen=True)
class _Target:
    """A folder to clean, and the function that finds what can be removed from it."""

    name: str
    folder: Location
    find: Callable[[], _Found]
    cache: NodeCache | None = None
    has_lease: bool = True


def clean(storage: Location, *, yes: bool) -> dict[str, Any]:
    """Lists what can be removed without loss, and removes it once that is confirmed."""
    require_bool(yes)
    with access_errors(storage, "read the storage"), ThreadPoolExecutor(THREADS) as pool:
        needed = _needed_paths(storage)
        targets = list(_targets(storage, needed))
        found = list(pool.map(_look, targets))
        uploads, left = _abandoned_uploads(storage)
    listed = [item.entry() for each in found for item in each.items]
    listed += [_upload_entry(upload, size) for upload, size in uploads.items()]
    left = [*(note for each in found for note in each.left), *left]
    unconfirmed = summary(listed, left, removed=False)
    if not (listed and is_confirmed(unconfirmed, yes)):
        return unconfirmed

    with access_errors(storage, "delete from the storage"), ThreadPoolExecutor(THREADS) as pool:
        needed |= _needed_paths(storage)  # a run may have started while the user read the list
        done = list(pool.map(_remove, targets, found))
        removed = [item.entry() for each in done for item in each.items]
        for upload, size in uploads.items():
            with suppress(FileNotFoundError):
                if not may_be_in_use(_folder_of(upload)):
                    upload.abort()
                    removed.append(_upload_entry(upload, size))
    return summary(removed, [*left, *(n for each in done for n in each.left)], removed=True)


def _needed_paths(storage: Location) -> set[str]:
    """Returns the real paths that unfinished work is known to read."""
    return {path for need in find_needs(storage, of_datasets=False) for path in need.places or ()}


def _targets(storage: Location, needed: Collection[str]) -> Iterator[_Target]:
    """Yields every folder that may hold something to remove."""
    for run in (runs := run_folders(storage)):
        yield _Target(f'run "{run.name}"', run.location, partial(_in_run, run, needed))
    for dataset in all_datasets(storage):
        yield _Target(f'dataset "{dataset.name}"', dataset.location, partial(_in_dataset, dataset))
    for study in all_studies(storage):
        find = partial(_partial_files, study.location, f"studies/{study.name}", own_files.PARTIAL)
        yield _Target(f'study "{study.name}"', study.location, find)
    for folder in embedding_folders(storage):
        name = f"embeddings/{folder.name}"
        yield _Target(name, folder, partial(_partial_files, folder, name, own_files.EMBEDDING_FILE))
    yield _Target("the storage", storage, partial(_outside_leases, storage), has_lease=False)
    for cache in _caches(runs):
        folder = Location.parse(cache.folder)
        yield _Target("the cache", folder, partial(_in_cache, folder), cache, has_lease=False)


def _look(target: _Target) -> _Found:
    """Returns what can be removed from a folder now. Nothing can while it is in use."""
    if target.has_lease and target.folder.is_link():
        return _kept_whole(target, "It is a symbolic link, and links are never followed.")
    if target.has_lease and may_be_in_use(target.folder):
        return _kept_whole(target, "It is in use.")
    found = _find(target)
    if target.cache and found.items:
        with target.cache.lock_if_unused() as is_unused:
            return found if is_unused else _cache_in_use(target)
    return found


def _remove(target: _Target, listed: _Found) -> _Found:
    """Locks a folder, and removes its listed files if they are unchanged and can still go."""
    if not listed.items:
        return _Found()
    if target.cache:
        with target.cache.lock_if_unused() as is_unused:
            return _remove_unchanged(target, listed) if is_unused else _cache_in_use(target)
    if not target.has_lease:
        return _remove_unchanged(target, listed)
    try:
        with lease(target.folder, target.name):
            done = _remove_unchanged(target, listed)
    except UsageError:
        return _kept_whole(target, "It is in use.")
    target.folder.delete_if_empty()
    return done


def _remove_unchanged(target: _Target, listed: _Found) -> _Found:
    """Removes the listed files that a second look finds again, and returns them."""
    still = {path: info for item in _find(target).items for path, info in item.files.items()}
    done = _Found()
    for item in listed.items:
        files = {path: info for path, info in item.files.items() if still.get(path) == info}
        remove_files(item.folder, files, [r"(?!.*\.json$).*"])  # a JSON file vouches for the others
        done.items += [replace(item, files=files)] if files else []
        if files != item.files:
            done.left.append(kept(target.name, "It has changed since it was listed."))
    return done


def _find(target: _Target) -> _Found:
    """Calls the target's `find`. A folder with a record that cannot be read is kept whole."""
    try:
        return target.find()
    except UNREADABLE as error:
        if not is_damage(error):
            raise
        return _kept_whole(target, why_unreadable(target.folder, error))


def _kept_whole(target: _Target, reason: str) -> _Found:
    """Returns the finding that nothing in a folder can be removed."""
    return _Found(left=[kept(target.name, reason)])


def _cache_in_use(target: _Target) -> _Found:
    """Returns the finding that a cache cannot be emptied."""
    return _kept_whole(target, f"A process on this node is reading from {target.folder}.")


def _in_run(run: RunFolder, needed: Collection[str]) -> _Found:
    """Finds a run's partial files and, if it has finished, the checkpoints that it can spare."""
    files, found, name = list_files(run.location), _Found(), f'run "{run.name}"'
    result = run.result() if run.record() else None
    if checkpoints := matching(files, own_files.CHECKPOINT):
        steps = {path: int(re.findall(own_files.CHECKPOINT, path)[0]) for path in checkpoints}
        if result:
            reasons = _steps_to_keep(run, result, files, set(steps.values()))
            root = run.location.real_path
            read = (step for path, step in steps.items() if f"{root}/{path}" in needed)
            reasons |= dict.fromkeys(read, "An unfinished run starts from it.")
            for step in sorted(set(reasons) & set(steps.values())):
                found.left.append(kept(f"{name}, checkpoint of step {step}", reasons[step]))
            spare = {path: checkpoints[path] for path in steps if steps[path] not in reasons}
            found.add("checkpoints", run.name, run.location, spare)
        else:
            found.left.append(kept(name, "It is unfinished, and resumes from its checkpoints."))
    partials = matching(files, own_files.RUN_PARTIAL)
    return found.add(_PARTIAL_FILES, f"runs/{run.name}", run.location, partials)


def _steps_to_keep(run: RunFolder, result: Result, files: Files, steps: set[int]) -> dict[int, str]:
    """Returns the reason for each step whose checkpoint has the only copy of trained weights."""
    last = result["step"]
    backbone_step = result.get("backbone_step", last)
    model_step = result.get("model_step", backbone_step)
    reasons = {}
    if model_step != last:
        reasons[last] = f"It has the only copy of the last step. The model is of step {model_step}."
    if not _is_whole(run.backbone, files):
        reasons[backbone_step] = f"It has the only copy of the backbone: {_lacks(run.backbone)}"
    if not _is_whole(run.model, files):
        own = {model_step, last} if last in steps else {model_step, max(steps)}
        reasons |= dict.fromkeys(own, f"It has the only copy of the head: {_lacks(run.model)}")
    return reasons


def _lacks(file: Location) -> str:
    """Returns the end of a sentence that says that a weights file is not usable."""
    return f"{file.name} is missing or damaged."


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


def _in_dataset(dataset: DatasetFolder) -> _Found:
    """Finds what an interrupted sharding left, apart from the finished shards that it resumes."""
    folder = dataset.location
    if folder.has_real_folders:
        files = list_files(folder)
    else:  # a bucket has no partial files, so its tars need not be listed
        files = {f"staging/{path}": info for path, info in dataset.staging.tree().items()}
    if files := matching(files, f"{own_files.DATASET_PARTIAL}|{own_files.STAGED}"):
        dataset.splits()  # raises if the manifest is damaged or from a later release
    return _Found().add(_PARTIAL_FILES, f"datasets/{dataset.name}", folder, files)


def _partial_files(folder: Location, name: str, pattern: str) -> _Found:
    """Finds the folder's files that fit the pattern."""
    return _Found().add(_PARTIAL_FILES, name, folder, matching(list_files(folder), pattern))


def _outside_leases(storage: Location) -> _Found:
    """Finds the old partial files in the places that are written without a lease."""
    files = matching(storage.tree(recursive=False), f"{own_files.PARTIAL}|{_PROBE}")
    for name in _WITHOUT_LEASE if storage.has_real_folders else ():
        if not (storage / name).is_link():
            below = {f"{name}/{path}": info for path, info in (storage / name).tree().items()}
            files |= matching(below, f".*/{own_files.PARTIAL}")
    old = {path: info for path, info in files.items() if _is_old(info.modified)}
    return _Found().add(_PARTIAL_FILES, "the rest of the storage", storage, old)


def _is_old(modified: float | None) -> bool:
    """True if no writer can still be at work on a file from that time."""
    return modified is not None and time.time() - modified > ABANDONED_AFTER_SECONDS


def _caches(runs: list[RunFolder]) -> list[NodeCache]:
    """Returns this node's default cache, and any that a stored run named in `data.cache_dir`."""

    def cache_of(run: RunFolder) -> NodeCache:
        with suppress(*UNREADABLE, RuntimeError):  # RuntimeError: ~USER is unknown here
            if record := run.record():
                return NodeCache.of(DataConfig(cache_dir=record.settings.get("data.cache_dir")))
        return default

    default = NodeCache.of(DataConfig())
    with ThreadPoolExecutor(THREADS) as pool:
        caches = [default, *pool.map(cache_of, runs)]
    return list({cache.folder.resolve(): cache for cache in caches}.values())


def _in_cache(folder: Location) -> _Found:
    """Finds the downloaded shards in a cache."""
    files = matching(folder.tree(recursive=False), CACHED_FILE.pattern)
    return _Found().add("cache", str(folder), folder, files)


def _abandoned_uploads(storage: Location) -> tuple[dict[Upload, int], list[Entry]]:
    """Returns the size of each old unfinished upload of ours, and a note if S3 lists none."""
    try:
        return {
            upload: upload.size()
            for upload in unfinished_uploads(storage)
            if re.fullmatch(_OWN_UPLOAD, upload.path) and _is_old(upload.started)
            if not may_be_in_use(_folder_of(upload))
        }, []
    except OSError as error:
        return {}, [kept("unfinished uploads", f"The bucket does not list them ({error}).")]


def _folder_of(upload: Upload) -> Location:
    """Returns the folder of the run, dataset or embedding that an upload belongs to."""
    return upload.storage / "/".join(upload.path.split("/")[:2])


def _upload_entry(upload: Upload, size: int) -> Entry:
    """Returns the line of the list for an unfinished upload."""
    return entry("unfinished upload", upload.path, upload.storage / upload.path, 1, size)
