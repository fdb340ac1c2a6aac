"""The Adaptation section: each backbone that was trained from existing weights, beside them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pipeline.recipes.keys import PRETRAIN
from pipeline.report.document import Cell, Column, Section, Table
from pipeline.report.runs import Run, finite_number, scores_start_of
from pipeline.report.scores import (
    add_bars,
    data_identity,
    dataset_titles,
    group_by_protocol,
    mean_score_cell,
    metric_title,
    reported_metrics,
)
from pipeline.task_table import CROP_KEYS, TRANSFER_TASKS

# Each probe's title and metric, and the keys of its scores before and after training.
_PROBES = (
    ("Caption probe", "mAP", "start_caption_probe", "trained_caption_probe"),
    ("Cluster probe", "top1", "start_cluster_probe", "trained_cluster_probe"),
    ("Labelled probe", "top1", "start_probe_top1", "best_probe_top1"),
    ("Labelled probe", "mAP", "start_probe_mAP", "best_probe_mAP"),
)
_NOT_RUN = "not run"


def adaptation_section(runs: Sequence[Run]) -> Section:
    """Returns the Adaptation section, with a table for each run that started from weights."""
    trained = [run for run in runs if run.task == PRETRAIN and "backbone_label" in run.about]
    tables = [table for run in trained if run.result and (table := _comparison_table(run, runs))]
    introduction = (
        "Each backbone beside its starting weights. Scores are in percent. Both scores in a row use"
        " the same data and settings."
    )
    return Section("Adaptation", introduction, tables)


def _comparison_table(trained: Run, runs: Sequence[Run]) -> Table | None:
    """Returns the scores of a run's start and of its backbone, or None if nothing compares them.

    A trial that has only its sweep's scores gets None too, because the sweep's table shows those.
    """
    ours = [run for run in runs if run.backbone_run and run.backbone_run.name == trained.name]
    if trained.sweep and all(run.parent_trial for run in ours):
        return None
    starts = [run for run in runs if scores_start_of(run.record, trained.record)]
    rows = [*_probe_rows(trained), *_task_rows(starts, ours, dataset_titles(runs))]
    if not (trained.kept_start or any(row[-1].text for row in rows)):
        return None
    start = str(trained.about["backbone_label"])
    columns = [
        *(
            Column("Task", "label"),
            Column("Metric", "label", narrow=True),
            Column("Start", detail=start),
        ),
        *(Column("Adapted", detail=trained.name), Column("Difference", narrow=True)),
    ]
    summary = trained.result.get("summary")  # has the standard error, and why a start was kept
    lines = map(str, summary) if isinstance(summary, list) else ()
    notes = [f"{line[:1].upper()}{line[1:].removesuffix('.')}." for line in lines]
    if any(row[2].text == _NOT_RUN for row in rows):
        notes.append(
            f'To fill a row, repeat its "virtex transfer" on the backbone {start}{_view_of(ours)}.'
        )
    title = f"Run {trained.name} and its starting weights"
    return Table(title, columns, rows, " ".join(notes), _verdict(trained), "own")


def _view_of(runs: Sequence[Run]) -> str:
    """Returns the image size and crop to give the start, which would otherwise bring its own."""
    own = [run for run in runs if run.task in TRANSFER_TASKS]
    settings = []
    for key in CROP_KEYS:
        users = [run for run in own if key in TRANSFER_TASKS[run.task].keys]
        if values := {finite_number(run.record.settings, key) for run in users} - {None}:
            settings.append(f"{key}={values.pop():g}" if len(values) == 1 else f"the same {key}")
    return f", with {' and '.join(settings)}" if settings else ""


def _verdict(trained: Run) -> str:
    """Returns a sentence that says which weights the run returned."""
    if trained.kept_start:
        return "Without a gain, the run kept its starting weights. Both columns show those."
    if trained.result.get("below_start"):
        return "The run saved the trained weights, although the starting weights score higher."
    return "The run saved the trained weights as its backbone."


def _probe_rows(trained: Run) -> list[list[Cell]]:
    """Returns a row for each probe that the run measured before and after training."""
    rows = []
    for title, metric, *keys in _PROBES:
        before, after = (mean_score_cell([trained], key) for key in keys)
        if before.value is not None and after.value is not None:
            if trained.kept_start:
                after = replace(before, detail=f"the trained weights scored {after.text}")
            rows.append(_row(Cell(title, "measured by the run itself"), metric, before, after))
    before, after = (mean_score_cell([trained], f"{k}search_recall") for k in ("start_", ""))
    if before.value is not None:
        rows.append(
            _row(Cell("Search", "measured by the run itself"), "recall at 10", before, after)
        )
    return rows


def _task_rows(
    starts: Sequence[Run], ours: Sequence[Run], titles: Mapping[str, str]
) -> list[list[Cell]]:
    """Returns a row for each task, protocol and metric that scored the trained backbone."""
    rows = []
    for task, entry in TRANSFER_TASKS.items():
        of_ours = [run for run in ours if run.task == task]
        datasets = {data_identity(run) for run in of_ours}
        of_start = [run for run in starts if run.task == task and data_identity(run) in datasets]
        for protocol, group in group_by_protocol([*of_ours, *of_start], titles):
            before, after = ([run for run in group if run in side] for side in (of_start, of_ours))
            for metric in reported_metrics(group) if after else ():
                start = mean_score_cell(before, metric) if before else Cell(_NOT_RUN)
                label = Cell(entry.title, protocol)
                rows.append(_row(label, metric, start, mean_score_cell(after, metric)))
    return rows


def _row(label: Cell, metric: str, before: Cell, after: Cell) -> list[Cell]:
    """Returns the row of one score: of the start, of the run's backbone, and their difference."""
    difference = Cell()
    if before.value is not None and after.value is not None:
        gain = after.value - before.value
        difference = Cell("0.0", value=gain)
        if round(gain, 1):
            difference = Cell(f"{gain:+.1f}", value=gain, tone="good" if gain > 0 else "bad")
    return [label, Cell(metric_title(metric)), *add_bars([before, after]), difference]
