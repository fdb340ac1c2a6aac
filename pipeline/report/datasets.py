"""The Your datasets section: the backbones ranked on each of the user's datasets, and by class."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import shortened_list
from pipeline.report.backbones import backbone_column, backbone_key
from pipeline.report.document import Cell, Column, Details, Section, Table, by_row, number_cell
from pipeline.report.runs import ReportedRun, Runs, finite_number, group_runs
from pipeline.report.scores import (
    Comparison,
    add_bars,
    compare,
    join_phrases,
    metric_title,
    score_cell,
    sort_value,
)

MAX_CLASSES = 25
"""With more classes, the tables show the weakest ones and the most frequent confusions."""
MAX_BACKBONES = 3

# A backbone brings its own crop, so another crop makes another row, and not another ranking.
_CROP = "data.eval_crop"

Ranking = Mapping[Column, Runs]
"""Each backbone's name and its runs, with the best backbone first."""


def datasets_section(runs: Runs) -> Section:
    """Returns the Your datasets section: a table for each dataset, then its scores by class."""
    by_dataset = group_runs((r for r in runs if r.is_on_own_data), lambda run: run.data_identity)
    parts = [part for own in by_dataset.values() for part in _dataset_parts(own)]
    introduction = (
        "Scores in percent; higher is better. Backbones are ranked together only if their runs"
        " share the data and the settings; several seeds give mean ± standard deviation."
    )
    return Section("Your datasets", introduction, parts)


def _dataset_parts(runs: Runs) -> list[Table | Details]:
    """Returns one dataset's table of scores, and the scores by class of each of its rankings."""
    title = f"Dataset {runs[0].dataset_title}"
    backbones = group_runs(runs, lambda run: (backbone_key(run), _crop(run)))
    comparisons = [_best_first(each) for each in compare(list(backbones.values()), _CROP)]
    metrics = dict.fromkeys(metric for each in comparisons for metric in each.measured)
    rows: list[list[Cell]] = []
    details: list[Details] = []
    for each in comparisons:
        ranking = _named(each)
        scores = (each.cells(m) if m in each.measured else [Cell()] * len(ranking) for m in metrics)
        rows += [
            [Cell(each.title, each.settings), Cell(backbone.title, backbone.detail), *cells]
            for backbone, *cells in zip(ranking, *scores, strict=True)
        ]
        if tables := _class_tables(ranking):
            settings = f" ({each.settings})" if each.settings else ""
            heading = f"{title} by class, {each.title}{settings}"
            details.append(Details(heading, tables, unfolded=not details))
    columns = [Column("Task", "label"), Column("Backbone", "label")]
    columns += [Column(metric_title(metric)) for metric in metrics]
    return [Table(title, columns, rows, introduction=_describe(runs), style="own"), *details]


def _crop(run: ReportedRun) -> float:
    """Returns the share of an image's short side that the run's centre crop keeps."""
    return finite_number(run.record.settings, _CROP) or 1


def _best_first(comparison: Comparison) -> Comparison:
    """Returns the comparison of only those backbones that have a run, with the best one first."""
    metric, scored = comparison.measured[0], filter(None, comparison.runs)
    ranked = sorted(scored, key=lambda own: -sort_value(score_cell(own, metric)))
    return replace(comparison, runs=ranked)


def _named(comparison: Comparison) -> Ranking:
    """Returns the runs under their backbones' names, which give the crops if those differ."""
    crops_differ, ranking = len({_crop(own[0]) for own in comparison.runs}) > 1, {}
    for own in comparison.runs:
        column, crop = backbone_column(own[0]), crops_differ and f"{_CROP}={_crop(own[0]):g}"
        ranking[replace(column, detail=join_phrases(column.detail, crop))] = own
    return ranking


def _describe(runs: Runs) -> str:
    """Returns a sentence with a dataset's size and the places that it was read from."""
    whole = [run for run in runs if "shots" not in run.about]  # few-shot counts one draw's images
    splits = ("train_images", "training", whole), ("eval_images", "validation", runs)
    sizes = [
        f"{count:,.0f} {split}"
        for key, split, group in splits
        if (count := max((run.count(key) for run in group), default=0))
    ]
    images = " and ".join(sizes) + " images" if sizes else "Images"
    if runs[0].about.get("generated"):
        return f"{images} of generated scenes."
    places = dict.fromkeys(str(run.about.get("data") or run.about.get("dataset")) for run in runs)
    return f"{images} from {shortened_list(places, 3)}."


def _class_tables(ranking: Ranking) -> list[Table]:
    """Returns the best backbones' scores by class, and the confusions of the first.

    A table is left out if the results lack its numbers.
    """
    scored = {name: own for name, own in ranking.items() if any(run.per_class for run in own)}
    if not scored:
        return []
    backbone, runs = next(iter(scored.items()))
    images = {
        name: count
        for run in runs
        for name in run.per_class
        if (count := run.score("images", name)) is not None
    }
    tables = _per_class_table(scored, images), _confusion_table(backbone.title, runs, images)
    return [table for table in tables if table]


def _per_class_table(ranking: Ranking, images: Mapping[str, float]) -> Table | None:
    """Returns a table with a row per class and a column per backbone, weakest class first."""
    shown = dict(list(ranking.items())[:MAX_BACKBONES])
    best = next(iter(shown.values()))
    metric = "AP" if best[0].score("mAP") is not None else best[0].metrics[0]

    def cell(runs: Runs, name: str) -> Cell:
        with_class = [run for run in runs if name in run.per_class]
        return score_cell(with_class, metric, max(1, len(with_class)), name)

    classes = dict.fromkeys(name for own in shown.values() for run in own for name in run.per_class)
    weakest = sorted(classes, key=lambda name: sort_value(cell(best, name), math.inf))[:MAX_CLASSES]
    if cell(best, weakest[0]).value is None:
        return None
    columns = {Column("Class", "label"): [Cell(name) for name in weakest]}
    if images:
        columns[Column("Images", narrow=True)] = [number_cell(images.get(n)) for n in weakest]
    scores = [add_bars([cell(own, name) for own in shown.values()]) for name in weakest]
    titles_repeat = len({backbone.title for backbone in shown}) < len(shown)
    for index, backbone in enumerate(shown):
        columns[backbone if titles_repeat else Column(backbone.title)] = [r[index] for r in scores]
    notes = ["The weakest class comes first."]
    if len(classes) > MAX_CLASSES:
        notes = [f"The weakest {MAX_CLASSES} of {len(classes):,} classes; result.json has all."]
    if len(ranking) > len(shown):
        notes.append(f"The best {len(shown)} of {len(ranking)} backbones.")
    title = f"Per-class {metric_title(metric)}"
    return Table(title, *by_row(columns), " ".join(notes), style="own")


def _confusion_table(backbone: str, runs: Runs, images: Mapping[str, float]) -> Table | None:
    """Returns a backbone's confusion matrix or, with many classes, its most frequent mistakes."""
    if not (found := _mean_confusion(runs)):
        return None
    classes, counts = found  # (true, predicted)
    # A result keeps only part of a very large matrix, whose rows then miss some images.
    totals = [images.get(name, row.sum()) for name, row in zip(classes, counts, strict=True)]
    shares = 100 * counts / np.maximum(totals, 1e-9)[:, None]

    def cell(true: int, predicted: int) -> Cell:
        share = float(shares[true, predicted])
        text = "<1" if share < 0.5 else f"{share:.0f}"
        return Cell(text, value=share, tone="good" if true == predicted else "bad")

    indices = range(len(classes))
    if len(classes) <= MAX_CLASSES:
        return Table(
            f"Confusion matrix of {backbone}",
            [Column("True class", "label"), *map(Column, classes)],
            [
                [Cell(classes[t]), *(cell(t, p) if counts[t, p] else Cell() for p in indices)]
                for t in indices
            ],
            "A row is a true class, and gives the percent of its images predicted as each class.",
            style="matrix",
        )
    np.fill_diagonal(counts, 0)
    largest = np.argwhere(counts)[np.argsort(-counts[counts > 0], kind="stable")[:MAX_CLASSES]]
    if not len(largest):
        return None
    return Table(
        f"Most frequent confusions of {backbone}",
        [Column("True class", "label"), Column("Predicted as", "label"), Column("% of its images")],
        [[Cell(classes[t]), Cell(classes[p]), replace(cell(t, p), tone="")] for t, p in largest],
        "The confusion matrix is too large to read here. It is in result.json.",
        style="own",
    )


def _mean_confusion(runs: Runs) -> tuple[list[str], NDArray[np.float64]] | None:
    """Returns the classes and the mean of the runs' confusion matrices, or None without one.

    Runs whose matrix has other classes than the first run's are left out.
    """
    try:
        stored = [run.result["confusion"] for run in runs if run.result]
        classes = stored[0]["classes"]
        matrices = [each["matrix"] for each in stored if each["classes"] == classes]
        counts = np.array(matrices, dtype=np.float64).mean(0)
        is_valid = counts.shape == (len(classes),) * 2 and (counts >= 0).all()
    except (KeyError, TypeError, ValueError):
        return None
    return (list(map(str, classes)), counts) if is_valid else None
