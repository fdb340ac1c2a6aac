"""Finds what the storage's datasets and unfinished work still read, so that it is kept."""

import os
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from pipeline.config import Config
from pipeline.data.shards.manifest import DatasetFolder, all_datasets, needed_datasets
from pipeline.data.shards.mixture import parse_shares
from pipeline.errors import PipelineError
from pipeline.io.retries import StorageDownError
from pipeline.io.storage import Location, is_plain_name
from pipeline.recipes.keys import PRETRAIN, SWEEP, flatten
from pipeline.runs.folder import RunFolder, RunRecord, StudyFolder, all_studies
from pipeline.runs.lease import may_be_in_use
from pipeline.runs.log_files import last_error
from pipeline.runs.needs import read_needs

THREADS = 16
"""A bucket is slow to answer, but takes many requests at once."""
UNREADABLE = (PipelineError, ValueError, KeyError, TypeError, AttributeError, PermissionError)
"""What reading a damaged record, or one of a later release, can raise."""

_BACKBONE_KEYS = ("init.run", "init.backbone", "init.continue_run", "study.baselines")
_PATH_KEYS = ("data.tokenizer", "probe.data", "datasets.")


@dataclass(frozen=True)
class Need:
    """The places that one dataset, run, study or embedding reads."""

    who: str
    """Its description, such as 'the unfinished run "a"'."""
    remedy: str
    places: Collection[str] | None
    """Their real paths, or None if they are unknown."""
    folder: Location = field(compare=False)


def find_needs(storage: Location, *, of_datasets: bool) -> list[Need]:
    """Returns the needs of all runs, studies and embeddings and, on request, of all datasets."""
    readers: list[tuple[str, Location, Callable[[], Need | None]]] = []
    for run in run_folders(storage):
        readers.append((f'run "{run.name}"', run.location, partial(_of_run, run)))
    for study in all_studies(storage):
        readers.append((f'study "{study.name}"', study.location, partial(_of_study, study)))
    for folder in embedding_folders(storage):
        readers.append(("an embedding", folder, partial(_of_embedding, folder, storage)))
    for dataset in all_datasets(storage) if of_datasets else ():
        readers.append((f'dataset "{dataset.name}"', dataset.location, partial(_of_data, dataset)))

    def read(who: str, folder: Location, reader: Callable[[], Need | None]) -> Need | None:
        try:
            return reader()
        except UNREADABLE as error:
            if not is_damage(error):
                raise
            return Need(f"{who}, which cannot be read", why_unreadable(folder, error), None, folder)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(filter(None, pool.map(lambda each: read(*each), readers)))


def is_damage(error: Exception) -> bool:
    """True if one of `UNREADABLE` is about a file, and not about an outage of the storage."""
    return not isinstance(error, StorageDownError)


def why_unreadable(folder: Location, error: Exception) -> str:
    """Returns the problem with a record in the folder and its remedy, as sentences."""
    if isinstance(error, PipelineError):
        return str(error)
    return f"A file in {folder} cannot be read ({type(error).__name__}: {error}). Restore it."


def run_folders(storage: Location) -> list[RunFolder]:
    """Returns every folder under `runs/`, also of a run that has not written its record yet."""
    runs = (RunFolder(storage, name) for name in (storage / "runs").names() if is_plain_name(name))
    return [run for run in runs if not storage.has_real_folders or run.location.is_folder()]


def embedding_folders(storage: Location) -> list[Location]:
    """Returns the folder of each running or interrupted `virtex embed --data`."""
    parent = storage / "embeddings"
    return [parent / name for name in parent.names() if not name.strip("0123456789abcdef")]


def paths_touched(folder: Location, files: Iterable[str]) -> set[str]:
    """Returns the real paths of a folder's files, and of the folders that they lie in."""
    root = folder.real_path
    paths = {path for file in files for path in (file, posixpath.dirname(file)) if path}
    return {root, *(f"{root}/{path}" for path in paths)}


def places_read_with(storage: Location, config: Config) -> Iterator[Location]:
    """Yields the datasets, runs and files that a study or a trial with this config reads."""
    return _places_named_by(storage, flatten(asdict(config)))


def _places_named_by(storage: Location, settings: Mapping[str, Any]) -> Iterator[Location]:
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


def _of_run(run: RunFolder) -> Need | None:
    """Returns what a run needs. A finished one needs nothing, if it has stored its model."""
    is_running, record = may_be_in_use(run.location), run.record()
    if not record:
        who = f'run "{run.name}", which is just starting'
        return Need(who, "Try again in a moment.", None, run.location) if is_running else None
    if run.result() and not is_running:
        return _of_finished_run(run, record)
    places = [*_places_of_record(run.storage, record), *read_needs(run.location, run.storage)]
    if record.task == SWEEP:
        for trial in run_folders(run.storage):
            own = trial.record() if trial.name.startswith(f"{run.name}-") else None
            if own and (is_running or trial.result()):
                places += [trial.location, *_places_of_record(run.storage, own)]
    kind = "sweep" if record.task == SWEEP else "run"
    state = "running" if is_running else "failed" if last_error(run) else "unfinished"
    return _of_work(kind, run.name, f"run {run.name}", state, places, run.location)


def _of_finished_run(run: RunFolder, record: RunRecord) -> Need | None:
    """Returns the dataset with the class names of a classifier that is only in a checkpoint."""
    dataset = record.about.get("dataset")
    if record.task == PRETRAIN or not dataset or run.model.is_file() or not run.checkpoints.names():
        return None
    return Need(
        f'run "{run.name}", for the class names of its classifier',
        f"Run `virtex predict {run.name} IMAGE` once, which stores the names with the model.",
        _real_paths([run.storage / "datasets" / dataset]),
        run.location,
    )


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


def _of_study(study: StudyFolder) -> Need | None:
    """Returns an unfinished study's inputs and finished stages. A running one needs all stages."""
    storage, stages, is_running = study.storage, study.stages(), may_be_in_use(study.location)
    if not is_running and all(stage["status"] in ("done", "cached") for stage in stages):
        return None
    places = read_needs(study.location, storage)
    for stage in stages:
        if stage["label"] == "shard":
            places.append(storage / "datasets" / stage["name"].removeprefix("shard-"))
        elif is_running or (storage / "runs" / stage["name"] / "result.json").is_file():
            places.append(storage / "runs" / stage["name"])
    state = "running" if is_running else "unfinished"
    return _of_work("study", study.name, f"study {study.name}", state, places, study.location)


def _of_embedding(folder: Location, storage: Location) -> Need | None:
    """Returns what a running `virtex embed --data` reads."""
    if not may_be_in_use(folder):
        return None
    places = _real_paths(read_needs(folder, storage))
    return Need("a running `virtex embed`", "Wait for it, or stop it.", places, folder)


def _of_data(dataset: DatasetFolder) -> Need:
    """Returns the datasets that a dataset extends, and the tars that it reads in place."""
    splits, places = dataset.splits(), read_needs(dataset.location, dataset.storage)
    bases = {*needed_datasets(splits), *(s.extends for s in splits.values() if s.extends)}
    places += [dataset.storage / "datasets" / name for name in bases]
    for split in splits.values():
        # Own tars matter only as links, which may lead into another dataset.
        if split.tars_in or dataset.location.is_local:
            home = Location.parse(split.tars_in) if split.tars_in else dataset.location
            places += [home / shard.name for shard in split.shards]
    remedy = f"Delete that dataset first: virtex delete dataset {dataset.name}"
    return Need(f'dataset "{dataset.name}"', remedy, _real_paths(places), dataset.location)


def _of_work(
    kind: str, name: str, target: str, state: str, places: list[Location], folder: Location
) -> Need:
    """Returns the need of a running, unfinished or failed run, sweep or study."""
    remedy = {
        "running": "Wait for it, or stop it.",
        "unfinished": f"Finish that {kind}, or delete it first: virtex delete {target}",
        "failed": f"Unless you want to resume it, delete it first: virtex delete {target}",
    }[state]
    return Need(f'the {state} {kind} "{name}"', remedy, _real_paths(places), folder)
