"""The Learning curves section. Its size is bounded, however long or many the runs are."""

import math
from collections.abc import Sequence
from statistics import fmean

from pipeline.errors import shortened_list
from pipeline.recipes.keys import PRETRAIN
from pipeline.report.document import MAX_LINES, Chart, Figure, Point, Section
from pipeline.report.runs import ReportedRun, Runs, finite_number, group_runs, scored_tasks
from pipeline.report.scores import format_settings, metric_title
from pipeline.runs.run import Row

MAX_POINTS = 120
MAX_FIGURES = 20
_METRICS = ("loss", "val_loss", "probe_mAP", "probe_top1", "caption_probe", "top1", "mAP")


def curves_section(runs: Runs) -> Section:
    """Returns the Learning curves section, with a figure per task and per sweep."""
    tasks = (PRETRAIN, *scored_tasks())
    trained = [run for run in runs if run.record.steps and run.task in tasks]
    groups = sorted(
        group_runs(trained, _figure_title).items(), key=lambda group: _figure_order(group[1][0])
    )
    figures = [_curves_figure(title, group) for title, group in groups[:MAX_FIGURES]]
    figures = [figure for figure in figures if figure.charts or figure.note]
    introduction = (
        f"A curve of more than {MAX_POINTS} points is smoothed by averaging neighbouring points."
        if figures
        else "No run has logged a step."
    )
    if left_out := [title for title, _ in groups[MAX_FIGURES:]]:
        introduction += f" Left to MLflow, for lack of room: {shortened_list(left_out)}."
    return Section("Learning curves", introduction, figures)


def downsample_curve(rows: Sequence[Row], metric: str) -> list[Point]:
    """Returns a metric's curve in at most `MAX_POINTS` points, by averaging neighbouring rows."""
    logged = [(row["step"], y) for row in rows if (y := finite_number(row, metric)) is not None]
    size = max(1, math.ceil(len(logged) / MAX_POINTS))
    chunks = (logged[start : start + size] for start in range(0, len(logged), size))
    return [Point(*map(fmean, zip(*chunk, strict=True))) for chunk in chunks]


def _figure_title(run: ReportedRun) -> str:
    """Returns the title of a run's figure."""
    if run.sweep:
        return f"Sweep {run.sweep}" + ("" if run.task == PRETRAIN else ": supervised baselines")
    title = "Pretraining" if run.task == PRETRAIN else scored_tasks()[run.task].title
    if run.is_on_own_data:
        return f"{title} on {run.dataset_title}"
    return f"Sweep {run.parent_trial.sweep}: {title}" if run.parent_trial else title


def _figure_order(run: ReportedRun) -> tuple[int, float]:
    """Returns the sort key of a run's figure: pretraining, the tasks, then sweeps, newest first."""
    order = [PRETRAIN, *scored_tasks()]
    in_sweep = run.sweep or run.parent_trial
    return (len(order), -run.record.started) if in_sweep else (order.index(run.task), 0)


def _curves_figure(title: str, runs: Runs) -> Figure:
    """Returns a figure with a chart per logged metric, for at most `MAX_LINES` of the runs."""
    # If there are too many runs, every variant gets one seed drawn before any gets a second.
    repeats = group_runs(runs, lambda run: _describe_overrides(run, seed=False) or run.name)
    seed_index = {run: index for same in repeats.values() for index, run in enumerate(same)}
    chosen = sorted(runs, key=lambda run: (seed_index[run], -run.record.started))[:MAX_LINES]
    labels = group_runs(
        sorted((run for run in runs if run in chosen), key=_colour_order), _line_label
    )
    series: dict[str, dict[str, list[Point]]] = {metric: {} for metric in _METRICS}
    notes = [f"{len(chosen)} of {len(runs)} runs; MLflow has all."] * (len(chosen) < len(runs))
    for label, same in labels.items():
        for run in same:
            if (rows := run.rows()) is None:
                notes.append(f"The metrics.jsonl of {run.name} is damaged.")
            for metric in _METRICS:
                if points := downsample_curve(rows or [], metric):
                    series[metric][label if len(same) == 1 else run.name] = points
    charts = [Chart(metric_title(m), "step", lines) for m, lines in series.items() if lines]
    return Figure(title, charts, " ".join(notes))


def _colour_order(run: ReportedRun) -> str:
    """Returns the sort key that decides a run's colour.

    The order is the same in every figure, whichever run started first. Trials sort by name, because
    their names are numbered.
    """
    return run.name if run.sweep or run.parent_trial else _line_label(run)


def _line_label(run: ReportedRun) -> str:
    """Returns a run's name in the legend: its overrides, else its backbone, else its own name."""
    backbone = run.about.get("backbone_label") if run.task in scored_tasks() else None
    return _describe_overrides(run, seed=True) or str(backbone or run.name)


def _describe_overrides(run: ReportedRun, seed: bool) -> str:
    """Returns the overrides of a trial, or of the trial that a run scores, as text."""
    return format_settings((run.parent_trial or run).overrides(seed=seed))
