"""The sections that put backbones side by side: Backbones, and Adaptation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pipeline.recipes.keys import PRETRAIN
from pipeline.report.document import Cell, Column, Section, Table
from pipeline.report.paper import (
    BASE_MODEL,
    PAPER_SCORES,
    SECONDARY_SCORES,
    model_from_settings,
    published_cell,
)
from pipeline.report.runs import (
    ReportedRun,
    Runs,
    finite_number,
    group_runs,
    scored_tasks,
    scores_start_of,
)
from pipeline.report.scores import add_bars, compare, join_phrases, metric_title, score_cell
from pipeline.task_table import CROP_KEYS, TRANSFER_TASKS

BACKBONES_PER_TABLE = 5
_BASELINE_KINDS = ("random", "imagenet")

# Each probe's title and metric, and the keys of its scores before and after training.
_PROBES = (
    ("Caption probe", "mAP", "start_caption_probe", "trained_caption_probe"),
    ("Cluster probe", "top1", "start_cluster_probe", "trained_cluster_probe"),
    ("Labelled probe", "top1", "start_probe_top1", "best_probe_top1"),
    ("Labelled probe", "mAP", "start_probe_mAP", "best_probe_mAP"),
)
_BY_THE_RUN = "measured by the run itself"
_NOT_RUN = "not run"


def backbone_key(run: ReportedRun) -> tuple[str, str, str]:
    """Returns the label and the identity of the backbone that a run scored, and a note on it.

    `model.zero_init_residual` is the only setting that changes a backbone but not its identity.
    """
    inputs, zero_init = run.record.inputs, run.record.settings.get("model.zero_init_residual", True)
    identity = str(inputs.get("backbone", inputs.get("model")))  # captioning takes a whole model
    note = "" if zero_init or run.about.get("backbone_kind") != "random" else "no zero init"
    return str(run.about.get("backbone_label")), identity, note


def backbone_column(run: ReportedRun) -> Column:
    """Returns the column header for the backbone that a run scored."""
    label, identity, note = backbone_key(run)
    source, kind = run.backbone_run, run.about.get("backbone_kind")
    if source and source.task == PRETRAIN:
        start = source.about.get("backbone_label")
        if source.kept_start:
            return Column(label, detail=f"kept its start, {start}")
        if source.record.recipe == "adapt" and start:
            return Column(label, detail=f"adapted from {start}")
        return Column(label, detail=str(model_from_settings(source.record.settings)))
    architecture = (source or run).record.settings.get("model.backbone")
    details = ["" if kind == "timm" and architecture == label else architecture, note]
    if source:
        details.append("supervised" if source.sweep else f"from {source.task}")
    elif kind not in _BASELINE_KINDS and not identity.startswith("timm:"):
        details.append(identity[:8])  # a checksum: one path may have held different weights
    return Column(label, detail=join_phrases(*details))


def backbones_section(runs: Runs) -> Section:
    """Returns the Backbones section, split into several tables if there are many backbones."""
    tasks = scored_tasks()
    scores = (run for run in runs if run.task in tasks and not (run.sweep or run.is_on_own_data))
    backbones = sorted(
        group_runs(scores, backbone_key).values(),
        key=lambda own: own[0].about.get("backbone_kind") in _BASELINE_KINDS,
    )
    # A trial that has only its sweep's probe scores is shown in the sweep's table instead.
    backbones = [own for own in backbones if not all(r.parent_trial for r in own)] or backbones
    starts = range(0, len(backbones), BACKBONES_PER_TABLE)
    tables = [
        _backbones_table(
            "Backbones" if len(starts) == 1 else f"Backbones, part {part} of {len(starts)}",
            backbones[start : start + BACKBONES_PER_TABLE],
        )
        for part, start in enumerate(starts, 1)
    ]
    introduction = (
        "Scores in percent; higher is better. The scores of a row share their data and settings;"
        " several seeds give mean ± standard deviation."
        if backbones
        else 'No backbone has been measured yet. "virtex transfer" does that.'
    )
    return Section("Backbones", introduction, tables)


def _backbones_table(title: str, backbones: Sequence[Runs]) -> Table:
    """Returns a table with a column per backbone and a row per task, protocol and metric."""
    sources = [source for own in backbones if (source := own[0].backbone_run)]
    ours = [model_from_settings(run.record.settings) for run in sources if run.task == PRETRAIN]
    models = [model for model in PAPER_SCORES if model in ours] or [BASE_MODEL]
    quoted = {Column("VirTex", "paper", str(model)): PAPER_SCORES[model] for model in models}
    quoted |= {Column(name, "secondary source"): each for name, each in SECONDARY_SCORES.items()}
    labels = Column("Task", "label"), Column("Metric", "label")
    rows = [
        [
            Cell(each.title, each.protocol),
            Cell(metric_title(metric)),
            *each.cells(metric),
            *(published_cell(scores, each.task, metric) for scores in quoted.values()),
        ]
        for each in compare(backbones)
        for metric in scored_tasks()[each.task].metrics
    ]
    return Table(title, [*labels, *(backbone_column(own[0]) for own in backbones), *quoted], rows)


def adaptation_section(runs: Runs) -> Section:
    """Returns the Adaptation section, with a table for each run that started from weights."""
    trained = [run for run in runs if run.task == PRETRAIN and "backbone_label" in run.about]
    tables = [table for run in trained if run.result and (table := _adaptation_table(run, runs))]
    introduction = (
        "Each backbone beside its starting weights. Scores are in percent. Both scores in a row use"
        " the same data and settings."
    )
    return Section("Adaptation", introduction, tables)


def _adaptation_table(trained: ReportedRun, runs: Runs) -> Table | None:
    """Returns the scores of a run's start and of its backbone, or None if nothing compares them.

    A trial that has only its sweep's scores gets None too, because the sweep's table shows those.
    """
    ours = [run for run in runs if run.backbone_run is trained]
    if trained.sweep and all(run.parent_trial for run in ours):
        return None
    ours = [run for run in ours if run.task in TRANSFER_TASKS]
    starts = [run for run in runs if scores_start_of(run.record, trained.record)]
    rows = [*_probe_rows(trained), *_task_rows(starts, ours)]
    if not (trained.kept_start or any(row[-1].text for row in rows)):
        return None
    start = str(trained.about["backbone_label"])
    columns = [
        Column("Task", "label"),
        Column("Metric", "label", narrow=True),
        Column("Start", detail=start),
        Column("Adapted", detail=trained.name),
        Column("Difference", narrow=True),
    ]
    summary = trained.result.get("summary")  # has the standard error, and why a start was kept
    lines = map(str, summary) if isinstance(summary, list) else ()
    notes = [f"{line[:1].upper()}{line[1:].removesuffix('.')}." for line in lines]
    if any(row[2].text == _NOT_RUN for row in rows):
        notes.append(
            f'To fill a row, repeat its "virtex transfer" on the backbone {start}{_crop_of(ours)}.'
        )
    title = f"Run {trained.name} and its starting weights"
    return Table(title, columns, rows, " ".join(notes), _verdict(trained), "own")


def _crop_of(runs: Runs) -> str:
    """Returns the image size and crop to give the start, which would otherwise bring its own."""
    settings = []
    for key in CROP_KEYS:
        users = [run for run in runs if key in TRANSFER_TASKS[run.task].keys]
        if values := {finite_number(run.record.settings, key) for run in users} - {None}:
            settings.append(f"{key}={values.pop():g}" if len(values) == 1 else f"the same {key}")
    return f", with {' and '.join(settings)}" if settings else ""


def _verdict(trained: ReportedRun) -> str:
    """Returns a sentence that says which weights the run returned."""
    if trained.kept_start:
        return "Without a gain, the run kept its starting weights. Both columns show those."
    if trained.result.get("below_start"):
        return "The run saved the trained weights, although the starting weights score higher."
    return "The run saved the trained weights as its backbone."


def _probe_rows(trained: ReportedRun) -> Iterator[list[Cell]]:
    """Yields a row for each probe that the run measured before and after training."""
    for title, metric, *keys in _PROBES:
        before, after = (score_cell([trained], key) for key in keys)
        if before.value is not None and after.value is not None:
            if trained.kept_start:
                after = replace(before, detail=f"the trained weights scored {after.text}")
            yield _gain_row(Cell(title, _BY_THE_RUN), metric, before, after)
    before, after = (score_cell([trained], key) for key in ("start_search_recall", "search_recall"))
    if before.value is not None:
        yield _gain_row(Cell("Search", _BY_THE_RUN), "recall at 10", before, after)


def _task_rows(starts: Runs, ours: Runs) -> Iterator[list[Cell]]:
    """Yields a row for each task, protocol and metric that scored the trained backbone."""
    scored_on = {(run.task, run.data_identity) for run in ours}
    for each in compare([ours, [r for r in starts if (r.task, r.data_identity) in scored_on]]):
        after, before = each.runs
        for metric in each.measured if after else ():
            start = score_cell(before, metric) if before else Cell(_NOT_RUN)
            label = Cell(each.title, each.protocol)
            yield _gain_row(label, metric, start, score_cell(after, metric))


def _gain_row(label: Cell, metric: str, before: Cell, after: Cell) -> list[Cell]:
    """Returns the row of one score: of the start, of the run's backbone, and their difference."""
    difference = Cell()
    if before.value is not None and after.value is not None:
        gain = after.value - before.value
        difference = Cell("0.0", value=gain)
        if round(gain, 1):
            difference = Cell(f"{gain:+.1f}", value=gain, tone="good" if gain > 0 else "bad")
    return [label, Cell(metric_title(metric)), *add_bars([before, after]), difference]
