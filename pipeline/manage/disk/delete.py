"""`virtex delete`: removes a run with its MLflow entry, a dataset, or the record of a study."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from pipeline.data.shards.manifest import DatasetFolder
from pipeline.errors import UsageError, count_with_noun, did_you_mean, shortened_list
from pipeline.io.storage import Location, access_errors, require_plain_name
from pipeline.manage.disk import own_files
from pipeline.manage.disk.needs import (
    THREADS,
    UNREADABLE,
    find_needs,
    is_damage,
    paths_touched,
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
from pipeline.recipes.keys import SWEEP
from pipeline.runs.folder import RunFolder, StudyFolder
from pipeline.runs.lease import lease, may_be_in_use
from pipeline.runs.log_files import last_error
from pipeline.tracking.client import is_tracking_off
from pipeline.tracking.deletion import MlflowEntries

_PARENTS = {"run": "runs", "dataset": "datasets", "study": "studies"}
_MARKS_AS_FINISHED = {"run": "result.json", "dataset": "manifest.json", "study": "study.json"}
_REMOVED_LAST = {
    # Checkpoints go first, so that no run resumes without its tokenizer or its metrics.
    # The files by which a repeated command finds the run go last.
    "run": (
        r"(?!checkpoints/step-\d+\.json|logs/error\.json|run\.json).*",
        r"logs/error\.json",
        r"run\.json",
    ),
    # Receipts go first, because they vouch for shards. An index tells whose tar it describes.
    "dataset": (rf"(?!receipts/|{own_files.INDEX}).*", own_files.INDEX),
    "study": (),
}


@dataclass
class _Plan:
    """What one `delete` removes. A sweep's probes come before their trials, and it comes last."""

    items: list[Item] = field(default_factory=list)
    uids: dict[str, str] = field(default_factory=dict)
    """Of each run, by its name."""
    left: list[Entry] = field(default_factory=list, compare=False)


def delete(storage: Location, kind: str, name: str, *, yes: bool) -> dict[str, Any]:
    """Lists a run, dataset or study, and removes it once that is confirmed.

    Raises UsageError if it is running, cannot be read, or is needed by something else.
    """
    require_bool(yes)
    require_plain_name(name, f"a {kind}'s name")
    with access_errors(storage, "read the storage"):
        plan = _plan(storage, kind, name)
        for item in plan.items:
            if may_be_in_use(item.folder):
                doing = "is being written" if kind == "dataset" else "is running"
                raise UsageError(
                    f'{kind.title()} "{item.name}" {doing}, so nothing was removed. Wait for it, '
                    "or stop it."
                )
        _require_unneeded(storage, plan)
    mlflow = MlflowEntries(storage) if plan.uids and not is_tracking_off() else None
    ids = {run: mlflow.find(uid) for run, uid in plan.uids.items()} if mlflow else {}
    listed = [item.entry() for item in plan.items]
    for run, own in ids.items():
        assert mlflow
        listed += [entry("MLflow entry", run, mlflow.uri, 0, 0) | {"id": each} for each in own]
    left = [*plan.left, *_mlflow_notes(storage, plan, ids, mlflow)]
    if not is_confirmed(unconfirmed := summary(listed, left, removed=False), yes):
        return unconfirmed

    with access_errors(storage, "delete from the storage"), ExitStack() as leases:
        for item in plan.items:
            leases.enter_context(lease(item.folder, f'{kind} "{item.name}"'))
        if _plan(storage, kind, name) != plan:
            raise UsageError(
                f'{kind.title()} "{name}" has changed since it was listed, so nothing was removed. '
                "Repeat the command."
            )
        _require_unneeded(storage, plan)
        for run_id in (each for own in ids.values() for each in own):
            assert mlflow
            mlflow.delete(run_id)  # first, because only the run's record leads to it
        for item in reversed(plan.items):
            remove_files(item.folder, {_MARKS_AS_FINISHED[kind]} & set(item.files))
        for item in plan.items:
            remove_files(item.folder, item.files, _REMOVED_LAST[kind])
            for subfolder in own_files.SUBFOLDERS:
                (item.folder / subfolder).delete_if_empty()
    for item in plan.items:
        item.folder.delete_if_empty()
    return summary(listed, left, removed=True)


def _plan(storage: Location, kind: str, name: str) -> _Plan:
    """Returns the files to remove. Raises UsageError if there is no such thing to remove."""
    parent, plan = storage / _PARENTS[kind], _Plan()
    # Looked up in the listing, because some disks would also open "Run" for "run".
    if name in (names := parent.names()) and (parent / name).is_folder():
        try:
            if kind == "run":
                _add_runs(plan, RunFolder(storage, name))
            elif kind == "dataset":
                _add_dataset(plan, DatasetFolder(storage, name))
            else:
                _add_study(plan, StudyFolder(storage, name))
        except _LinkError:
            raise
        except UNREADABLE as error:
            if not is_damage(error):
                raise
            raise UsageError(
                f'{kind.title()} "{name}" cannot be read, so nothing was removed. '
                f"{why_unreadable(parent / name, error)}"
            ) from error
    if not plan.items:
        hint = did_you_mean(name, (each for each in names if each != name))
        raise UsageError(
            f'There is no {kind} "{name}" in {storage}.{hint} `virtex status` lists what is there.'
        )
    return plan


class _LinkError(UsageError):
    """The folder to delete is a symbolic link, so its files may belong to another storage."""


def _add(plan: _Plan, kind: str, folder: Location, own: Files, files: Files) -> None:
    """Adds a folder's own files to the plan, and notes its other `files` as kept."""
    if folder.is_link():
        raise _LinkError(
            f"{folder} is a symbolic link, and links are never followed. Remove the link or its "
            "target yourself."
        )
    if own or not files:  # a killed process may have left nothing but its lease
        plan.items.append(Item(kind, folder.name, folder, own))
    if others := sorted(set(files) - set(own)):
        count, names = count_with_noun(len(others), "file"), shortened_list(others, 3)
        plan.left.append(kept(str(folder), f"It has {count} that virtex did not write: {names}."))
    if links := sorted(path for path, info in own.items() if info.is_link):
        reason = f"Links are removed, and what they point to is kept: {shortened_list(links, 3)}."
        plan.left.append(kept(str(folder), reason))


def _add_runs(plan: _Plan, run: RunFolder) -> None:
    """Adds a run to the plan, after the trials and probes that a sweep made as parts of it."""
    if record := run.record():
        if not re.fullmatch(r"\w+", record.uid):  # it goes into a query
            raise ValueError("its uid is damaged")
        run.result()  # raises if it is damaged or from a later release
        plan.uids[run.name] = record.uid
        has_parts = record.task == SWEEP or "parent_run" in record.about
        for other in run_folders(run.storage) if has_parts else ():
            if other.name.startswith(f"{run.name}-") and _parent_of(other) == run.name:
                _add_runs(plan, other)
    elif not last_error(run):  # without either file, the folder may be another tool's
        return
    files = list_files(run.location)
    _add(plan, "run", run.location, matching(files, own_files.RUN_FILE, links=True), files)


def _parent_of(run: RunFolder) -> str | None:
    """Returns the name of the sweep or trial that a run is a part of, if any."""
    record = run.record()
    return record.about.get("parent_run") if record else None


def _add_dataset(plan: _Plan, dataset: DatasetFolder) -> None:
    """Adds a dataset to the plan, without the tars of other tools."""
    files, (ours, foreign) = list_files(dataset.location), own_files.manifest_tars(dataset)
    tars = matching(files, own_files.TAR, links=True)
    unlisted = [name for name in tars if name not in ours and name not in foreign]
    with ThreadPoolExecutor(THREADS) as pool:
        verdicts = pool.map(lambda n: own_files.is_own_tar(dataset.location, n, files), unlisted)
        ours = {*ours, *(name for name, is_own in zip(unlisted, verdicts, strict=True) if is_own)}
    own = matching(files, own_files.DATASET_FILE, links=True)
    own |= {name: info for name, info in tars.items() if name in ours}
    _add(plan, "dataset", dataset.location, own, files)
    for place in sorted({split.tars_in for split in dataset.splits().values() if split.tars_in}):
        plan.left.append(kept(place, "These tars are another tool's."))


def _add_study(plan: _Plan, study: StudyFolder) -> None:
    """Adds the record of a study to the plan. Other studies may share its runs, so those stay."""
    files = list_files(study.location)
    _add(plan, "study", study.location, matching(files, own_files.STUDY_FILE, links=True), files)
    if study.stages():
        plan.left.append(kept(study.name, "Its runs, its dataset and its report stay."))


def _require_unneeded(storage: Location, plan: _Plan) -> None:
    """Raises UsageError if something outside the plan needs one of its files, or may need it."""
    if (kind := plan.items[-1].kind) == "study":
        return
    own = {item.folder for item in plan.items}
    needs = [n for n in find_needs(storage, of_datasets=kind == "dataset") if n.folder not in own]
    problems = {}
    for item in plan.items:
        touched = paths_touched(item.folder, item.files)
        for need in needs:
            if need.places is None or not touched.isdisjoint(need.places):
                verb = "may be" if need.places is None else "is"
                problems[need.who] = (
                    f'{kind.title()} "{item.name}" {verb} needed by {need.who}. {need.remedy}'
                )
    if problems:
        raise UsageError("\n".join(["Nothing was removed.", *problems.values()]))


def _mlflow_notes(
    storage: Location, plan: _Plan, ids: dict[str, list[str]], mlflow: MlflowEntries | None
) -> Sequence[Entry]:
    """Returns a note for each run that was tracked, and whose MLflow entry will stay."""
    if not mlflow:
        reason = "VIRTEX_TRACKING is off, so any entry in MLflow stays."
        return [kept("MLflow", reason)] if plan.uids else []
    with access_errors(storage, "read the storage"):
        results = {run: RunFolder(storage, run).result() or {} for run in ids if not ids[run]}
    return [
        kept(
            f"MLflow entry {run_id}",
            f'It is not in {mlflow.uri}. If run "{run}" was tracked on another server, set '
            "MLFLOW_TRACKING_URI to that one.",
        )
        for run, result in results.items()
        if (run_id := result.get("mlflow_run_id"))
    ]
