"""Groups the runs whose scores may be averaged or compared, and turns scores into table cells."""

import json
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline.errors import count_with_noun
from pipeline.io.serialization import fingerprint
from pipeline.recipes.keys import DEFAULTS, Settings
from pipeline.report.document import Cell
from pipeline.report.paper import comparability_caveats
from pipeline.report.runs import ReportedRun, Runs, finite_number, group_runs, scored_tasks
from pipeline.task_table import RESIZE_KEYS

_METRIC_TITLES = {
    "top1": "top-1",
    "BLEU4": "BLEU-4",
    "ROUGE_L": "ROUGE-L",
    "loss": "training loss",
    "val_loss": "validation loss",
    "probe_top1": "probe top-1",
    "best_probe_top1": "best probe top-1",
    "start_caption_probe": "starting caption probe",
}
_SHOTS = "few_shot.shots"


@dataclass(frozen=True)
class Comparison:
    """Runs of one task that share their data and settings, so that their scores compare."""

    task: str
    data: str
    """Names the data, as "on 4,952 images of /voc"."""
    settings: str
    """Names the shots, and the settings that differ from the task's other comparisons."""
    runs: list[list[ReportedRun]]
    """Each candidate's runs, which differ only in their seed. A candidate may have none."""

    @property
    def title(self) -> str:
        """The task's title."""
        return scored_tasks()[self.task].title

    @property
    def protocol(self) -> str:
        """Names the data and the settings."""
        return join_phrases(self.data, self.settings)

    @property
    def measured(self) -> list[str]:
        """The task's metrics that a run has a score for, or else its first one."""
        runs, metrics = [run for own in self.runs for run in own], scored_tasks()[self.task].metrics
        return [m for m in metrics if any(r.score(m) is not None for r in runs)] or [metrics[0]]

    def cells(self, metric: str) -> list[Cell]:
        """Returns each candidate's mean score, with a bar beside it and the best one marked."""
        return add_bars([score_cell(own, metric) for own in self.runs])


def compare(candidates: Sequence[Runs], *ignored: str) -> Iterator[Comparison]:
    """Yields a comparison for each task, dataset and protocol among the candidates' runs.

    A candidate is whatever gets scored, such as a backbone or a sweep's variant, and is given as
    the runs that score it. Runs may differ in the `ignored` settings and still compare.
    """

    def protocol(run: ReportedRun) -> Settings:
        # The `model.` settings describe the backbone, except those on how the task trains it.
        # So does the way that it resizes images.
        return {
            key: value
            for key, value in run.settings_without(*ignored, *RESIZE_KEYS).items()
            if not key.startswith("model.") or key.startswith("model.freeze")
        }

    candidate_of = {run: index for index, own in enumerate(candidates) for run in own}
    by_task = group_runs(sorted(candidate_of, key=lambda r: r.record.started), lambda r: r.task)
    for task in filter(by_task.__contains__, scored_tasks()):
        groups = group_runs(by_task[task], lambda r: fingerprint([r.data_identity, protocol(r)]))
        protocols = [protocol(group[0]) for group in groups.values()]
        data_differs = len({run.data_identity for run in by_task[task]}) > 1
        for group, own in zip(groups.values(), protocols, strict=True):
            by_candidate = group_runs(group, candidate_of.__getitem__)
            yield Comparison(
                task,
                _describe_data(group[0], with_identity=data_differs),
                join_phrases(_describe_shots(group[0]), _describe_differences(own, protocols)),
                [by_candidate.get(index, []) for index in range(len(candidates))],
            )


def _describe_data(run: ReportedRun, *, with_identity: bool) -> str:
    """Returns a phrase for the data that a run was scored on."""
    generated = "generated scenes" if run.about.get("generated") else ""
    if run.is_on_own_data:
        return join_phrases(f"on {run.dataset_title}", generated)
    where = generated or run.about.get("data") or run.about.get("dataset")
    identity = f" ({run.data_identity[:8]})" if with_identity else ""
    return f"on {count_with_noun(int(run.count('eval_images')), 'image')} of {where}{identity}"


def _describe_shots(run: ReportedRun) -> str:
    """Returns a phrase for a few-shot run's images per class, and "" for another run."""
    shots = finite_number(run.record.settings, _SHOTS)
    return f"{count_with_noun(int(shots), 'shot')} per class" if shots else ""


def _describe_differences(own: Settings, everyone: Sequence[Settings]) -> str:
    """Returns a protocol's values of the keys on which the protocols differ, except the shots."""

    def value(settings: Settings, key: str) -> Any:
        return settings.get(key, DEFAULTS.get(key))

    keys = dict.fromkeys(key for settings in everyone for key in settings if key != _SHOTS)
    differing = [k for k in keys if any(value(each, k) != value(own, k) for each in everyone)]
    return format_settings({key: value(own, key) for key in differing})


def score_cell(runs: Runs, metric: str, expected: int = 1, of_class: str | None = None) -> Cell:
    """Returns a cell with the mean and standard deviation of a metric over runs of one group.

    The cell says how many runs have a score, unless there are `expected` runs and all have one.
    """
    scores = {run: score for run in runs if (score := run.score(metric, of_class)) is not None}
    if not scores:
        return Cell(", ".join(sorted({"no score" if run.result else run.status for run in runs})))
    mean, digits = statistics.fmean(scores.values()), 3 if metric.endswith("loss") else 1
    spread = statistics.stdev(scores.values()) if len(scores) > 1 else None
    total = max(expected, len(runs))
    details = [] if len(scores) == total == expected else [f"{len(scores)} of {total} runs"]
    if seen := max(run.count("eval_images_seen_in_pretraining") for run in scores):
        details.append(f"{count_with_noun(int(seen), 'image')} seen in pretraining")
    over_draws = [s for run in scores if (s := run.score(f"{metric}_std", of_class)) is not None]
    if over_draws and (draws := int(runs[0].count("draws"))) > 1:
        details.append(f"± {statistics.fmean(over_draws):.1f} over {draws} draws")
    return Cell(
        text=f"{mean:.{digits}f}" + ("" if spread is None else f" ± {spread:.{digits}f}"),
        detail=", ".join(details),
        value=mean,
        spread=spread,
        by_run=tuple((run.name, score) for run, score in scores.items()),
        caveats=tuple(dict.fromkeys(why for run in scores for why in comparability_caveats(run))),
    )


def sort_value(cell: Cell, missing: float = -math.inf) -> float:
    """Returns a cell's score for sorting, or `missing` if it has none."""
    return missing if cell.value is None else cell.value


def mark_best(cells: Sequence[Cell]) -> list[Cell]:
    """Returns the cells with the highest score marked as best, unless all scores are equal."""
    values = {cell.value for cell in cells if cell.value is not None}
    return [replace(cell, best=len(values) > 1 and cell.value == max(values)) for cell in cells]


def add_bars(scores: Sequence[Cell]) -> list[Cell]:
    """Returns comparable scores with a bar beside each, and the best one marked."""
    full = max([100, *(cell.value or 0 for cell in scores)])  # CIDEr can pass 100
    return [
        cell if cell.value is None else replace(cell, bar=max(0, cell.value) / full)
        for cell in mark_best(scores)
    ]


def metric_title(metric: str) -> str:
    """Returns a metric's name as the report shows it."""
    return _METRIC_TITLES.get(metric, metric.replace("_", " "))


def join_phrases(*phrases: object) -> str:
    """Joins the phrases that are not empty with commas."""
    return ", ".join(str(phrase) for phrase in phrases if phrase)


def format_settings(settings: Settings) -> str:
    """Returns the settings as `key=value, key=value`, as they are typed on the command line."""
    return ", ".join(
        f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, value in settings.items()
    )
