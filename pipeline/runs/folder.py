"""The earlier names of what is in `pipeline.runs.run`, until their last users have moved."""

from pipeline.runs.run import Result, Row, Run, RunRecord, StudyFolder, metrics_poll_seconds

__all__ = ["Result", "Row", "RunFolder", "RunRecord", "StudyFolder", "metrics_poll_seconds"]

FORMAT_VERSION = 1
RESERVED_NAMES = ("random", "imagenet")
RunFolder = Run
named_run, all_runs, all_studies = Run.named, Run.all, StudyFolder.all


def require_record(run: Run) -> RunRecord:
    """Returns the record of a run that the user named. Raises UsageError if there is none."""
    record = Run.open(run.storage, run.name).record()
    assert record
    return record
