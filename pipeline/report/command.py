"""`virtex report`: compares the stored runs in an HTML page, a Markdown file and a CSV."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

from pipeline.config import TrackingConfig
from pipeline.errors import UsageError, disk_full_errors
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location, access_errors
from pipeline.report.annotation import AnnotationHours
from pipeline.report.contents import build_document
from pipeline.report.formats import render_csv, render_html, render_markdown
from pipeline.report.runs import read_runs
from pipeline.report.selection import select_runs
from pipeline.tracking.report_upload import log_report

log = logging.getLogger(__name__)

FILES = {"html": "report.html", "markdown": "report.md", "csv": "report.csv"}


def report(
    storage: Location,
    out: Location,
    *,
    runs: Sequence[str] = (),
    only: Collection[str] | None = None,
    experiment: str = TrackingConfig.experiment,
    hours: AnnotationHours = AnnotationHours(),  # noqa: B008 (it is frozen)
) -> dict[str, Any]:
    """Writes the report's three files to `out`, logs them to MLflow, and returns a summary.

    The report covers the runs, sweeps and studies named in `runs` with what belongs to them, or
    else exactly the runs in `only`, or else all runs. If MLflow cannot be reached, the summary's
    `mlflow_run_id` is None.
    """
    chosen = sorted(set(runs))
    with access_errors(storage, "read the storage"):
        found, unreadable = read_runs(storage, select_runs(storage, chosen) if chosen else only)
    if not found and not unreadable:
        raise UsageError(
            f"{storage} has no runs to report on. Start one with `virtex run` or "
            "`virtex pretrain`, or name another --storage."
        )
    for name, why in unreadable.items():
        log.warning("%s is left out of the report. %s", name, why)
    document = build_document(storage, found, unreadable, hours, chosen)
    files = {
        FILES["html"]: render_html(document).encode(),
        FILES["markdown"]: render_markdown(document, FILES["html"]).encode(),
        FILES["csv"]: render_csv(document).encode(),
    }
    with access_errors(out, "write the report to"), disk_full_errors():
        if out.is_file():
            raise UsageError(f"{out} is a file. Give --out a folder.")
        for name, content in files.items():
            (out / name).write_bytes(content)
    scope = {"runs": chosen} if chosen else None if only is None else sorted(set(only))
    report_key = fingerprint([str(storage), scope])
    return {
        **{kind: str(out / name) for kind, name in FILES.items()},
        "runs": len(found),
        "unfinished": [run.name for run in found if not run.result],
        "left_out": unreadable,
        "mlflow_run_id": log_report(storage, experiment, report_key, files),
    }
