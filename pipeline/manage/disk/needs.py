"""Finds what the storage's datasets and unfinished work still read, so that it is kept."""

import os
import posixpath
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass

from pipeline.config import Config
from pipeline.data.shards.batches import parse_shares
from pipeline.data.shards.manifest import DatasetFolder, needed_datasets
from pipeline.io.storage import Location, is_plain_name
from pipeline.manage.disk.own_files import Folder, UnreadableError, find_folders, reading
from pipeline.manage.disk.removal import THREADS
from pipeline.recipes.keys import PRETRAIN, SWEEP, Settings, flatten
from pipeline.runs.lease import may_be_in_use
from pipeline.runs.needs import read_needs
from pipeline.runs.run import Run, RunRecord, StudyFolder

_BACKBONE_KEYS = ("init.run", "init.backbone", "init.continue_run", "study.baselines")
_PATH_KEYS = ("data.tokenizer", "probe.data", "datasets.")
_REMEDIES = {
    "running": "Wait for it, or stop it.",
    "unfinished": "Finish it, or delete it first: virtex delete {0.kind} {0.name}",
    "failed": "Unless you want to resume it, delete it first: virtex delete {0.kind} {0.name}",
}


@dataclass(frozen=True)
class Need:
    """The places that one dataset, run, study or embedding reads."""

    who: str
    """Its description, such as 'the unfinished run "a"'."""
    remedy: str
    places: Collection[str] | None
    """Their real paths, or None if they are unknown."""


def find_needs(storage: Location, *, of_datasets: bool) -> dict[Folder, Need]:
    """Returns the needs of all runs, studies and embeddings and, on request, of all datasets."""
    readers = {"run": _of_run, "study": _of_study, "embedding": _of_embedding}
    readers |= {"dataset": _of_dataset} if of_datasets else {}

    def read(folder: Folder) -> Need | None:
        try:
            with reading(folder.location):
                return readers[folder.kind](folder)
        except UnreadableError as error:
            return Need(f"{folder}, which cannot be read", str(error), None)

    folders = find_folders(storage, *readers)
    with ThreadPoolExecutor(THREADS) as pool:
        needs = zip(folders, pool.map(read, folders), strict=True)
        return {folder: need for folder, need in needs if need}


def places_read_with(storage: Location, config: Config) -> Iterator[Location]:
    """Yields the datasets, runs and files that a study or a trial with this config reads."""
    return _places_named_by(storage, flatten(asdict(config)))


def runs_named_after(run: Run) -> Iterator[tuple[Run, RunRecord]]:
    """Yields the started runs whose names begin with this one's, as those of a sweep's parts do."""
    for folder in find_folders(run.storage, "run"):
        other = Run(run.storage, folder.name)
        if other.name.startswith(f"{run.name}-") and (record := other.record()):
            yield other, record


def _of_run(folder: Folder) -> Need | None:
    """Returns what a run needs. A finished one needs nothing, if it has stored its model."""
    storage, run = folder.storage, Run(folder.storage, folder.name)
    is_running, record = may_be_in_use(run.location), run.record()
    if not record:
        starting = Need(f"{folder}, which is just starting", "Try again in a moment.", None)
        return starting if is_running else None
    if run.result() and not is_running:
        dataset = record.task != PRETRAIN and record.about.get("dataset")
        if not dataset or run.model.is_file() or not run.checkpoints.names():
            return None
        return Need(
            f"{folder}, for the class names of its classifier",
            f"Run `virtex predict {run.name} IMAGE` once, which stores the names with the model.",
            _real_paths([storage / "datasets" / dataset]),
        )
    places = list(_places_of_record(storage, record))
    for trial, own in runs_named_after(run) if record.task == SWEEP else ():
        if is_running or trial.result():
            places += [trial.location, *_places_of_record(storage, own)]
    kind = "sweep" if record.task == SWEEP else "run"
    state = "running" if is_running else "failed" if run.failure() else "unfinished"
    return _need(folder, f'the {state} {kind} "{run.name}"', _REMEDIES[state], places)


def _of_study(folder: Folder) -> Need | None:
    """Returns an unfinished study's inputs and finished stages. A running one needs all stages."""
    storage, is_running = folder.storage, may_be_in_use(folder.location)
    stages, places = StudyFolder(storage, folder.name).stages(), []
    if not is_running and all(stage["status"] in ("done", "cached") for stage in stages):
        return None
    for stage in stages:
        if stage["label"] == "shard":
            places.append(storage / "datasets" / stage["name"].removeprefix("shard-"))
        elif is_running or (storage / "runs" / stage["name"] / "result.json").is_file():
            places.append(storage / "runs" / stage["name"])
    state = "running" if is_running else "unfinished"
    return _need(folder, f"the {state} {folder}", _REMEDIES[state], places)


def _of_embedding(folder: Folder) -> Need | None:
    """Returns what a running `virtex embed --data` reads."""
    if not may_be_in_use(folder.location):
        return None
    return _need(folder, "a running `virtex embed`", _REMEDIES["running"], [])


def _of_dataset(folder: Folder) -> Need | None:
    """Returns the datasets that a dataset extends, and the tars that it reads in place."""
    splits = DatasetFolder(folder.storage, folder.name).splits()
    bases = {*needed_datasets(splits), *(s.extends for s in splits.values() if s.extends)}
    places = [folder.storage / "datasets" / name for name in bases]
    for split in splits.values():
        # Own tars matter only as links, which may lead into another dataset.
        if split.tars_in or folder.storage.is_local:
            home = Location.parse(split.tars_in) if split.tars_in else folder.location
            places += [home / shard.name for shard in split.shards]
    remedy = "Delete that dataset first: virtex delete dataset {0.name}"
    return _need(folder, str(folder), remedy, places)


def _need(folder: Folder, who: str, remedy: str, places: list[Location]) -> Need:
    """Returns the need for these places and for those in the folder's `needs.json`."""
    recorded = read_needs(folder.location, folder.storage)
    return Need(who, remedy.format(folder), _real_paths([*places, *recorded]))


def _places_of_record(storage: Location, record: RunRecord) -> Iterator[Location]:
    """Yields the datasets, runs and files that a run reads."""
    about = record.about
    yield from _places_named_by(storage, record.settings)
    for name in filter(None, [about.get("dataset"), *about.get("mixture", ())]):
        yield storage / "datasets" / name
    if name := about.get("backbone_run"):
        yield storage / "runs" / name
    if about.get("backbone_kind") in ("file", "folder"):
        yield Location.parse(about["backbone_label"])
    if about.get("data"):
        yield Location.parse(about["data"])


def _places_named_by(storage: Location, settings: Settings) -> Iterator[Location]:
    """Yields the datasets, runs and files that the settings name."""
    if mixture := settings.get("data.dataset"):
        yield from (storage / "datasets" / name for name in parse_shares(mixture))
    for key, value in settings.items():
        if key.startswith(_BACKBONE_KEYS + _PATH_KEYS):
            for name in value if isinstance(value, list | tuple) else [value]:
                if name and isinstance(name, str):
                    is_run = key in _BACKBONE_KEYS and is_plain_name(name)
                    yield storage / "runs" / name if is_run else Location.parse(name)


def _real_paths(places: Iterable[Location]) -> set[str]:
    """Returns the places' real paths. A link counts both as itself and as its target."""
    paths: set[str] = set()
    parents: dict[Location, str] = {}
    for place in places:
        if not place.is_local:
            paths.add(place.real_path)
            continue
        if (parent := place.parent) not in parents:
            parents[parent] = parent.real_path
        paths.add(path := posixpath.join(parents[parent], place.name))
        if os.path.islink(path):
            paths.add(place.real_path)
    return paths
