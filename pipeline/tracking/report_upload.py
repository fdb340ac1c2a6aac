"""Logs the report's files to MLflow. If MLflow is down, it warns after a few seconds."""

import logging
import queue
import threading
from collections.abc import Iterator, Mapping

from pipeline.io.storage import Location
from pipeline.tracking.client import (
    client_class,
    connect,
    experiment_id,
    is_server,
    is_tracking_off,
    root_cause,
    tagged_runs,
    tracking_uri,
    upload,
)
from virtex_mlflow import artifact_repository

log = logging.getLogger(__name__)

# Seconds to wait for one request. A local database gets longer, because creating it is slow.
SERVER_TIMEOUT = 6.0
_DATABASE_TIMEOUT = 120.0
_REPORT_KEY_TAG = "virtex.report"


def log_report(
    storage: Location, experiment: str, report_key: str, files: Mapping[str, bytes]
) -> str | None:
    """Uploads the files to an MLflow run and returns its id, or None if the upload failed.

    Reports with the same `report_key` share one run, and each replaces the earlier files.
    """
    if is_tracking_off():
        return None
    client_class()  # imports MLflow now, so that the slow import does not count as a timeout
    timeout = SERVER_TIMEOUT if is_server(tracking_uri(storage)) else _DATABASE_TIMEOUT
    answers: queue.Queue[str | Exception | None] = queue.Queue()

    def send() -> None:
        try:
            for answer in _upload_steps(storage, experiment, report_key, files):
                answers.put(answer)
        except Exception as error:  # MLflow, its stores and their drivers raise unrelated types
            answers.put(error)

    # A request to a server that never answers cannot be cancelled, but its thread can be abandoned.
    threading.Thread(target=send, daemon=True).start()
    try:
        while (answer := answers.get(timeout=timeout)) is None:
            pass
        if isinstance(answer, str):
            return answer
        cause = root_cause(answer)
    except queue.Empty:
        cause = f"no answer in {timeout:g} s"
    log.warning(
        "The report is written, but could not be sent to MLflow (%s). Repeat the command later.",
        cause,
    )
    return None


def _upload_steps(
    storage: Location, experiment: str, report_key: str, files: Mapping[str, bytes]
) -> Iterator[str | None]:
    """Uploads the files, yielding None after each answer from MLflow and finally the run's id."""
    client = connect(storage)
    mlflow_experiment = experiment_id(client, experiment, storage)
    yield None
    found = tagged_runs(client, [mlflow_experiment], _REPORT_KEY_TAG, report_key)
    tags = {_REPORT_KEY_TAG: report_key, "virtex.task": "report", "virtex.storage": str(storage)}
    run = found[0] if found else client.create_run(mlflow_experiment, tags=tags, run_name="report")
    yield None
    artifacts = artifact_repository(run.info.artifact_uri, client.tracking_uri)
    for name, content in files.items():
        upload(artifacts, name, content)
        yield None
    client.set_terminated(run.info.run_id, "FINISHED")
    yield str(run.info.run_id)
