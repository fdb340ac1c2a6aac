"""A connection to MLflow that fails fast, and contacts nothing else."""

import logging
import os
from pathlib import Path
from typing import Any

from filelock import FileLock

from pipeline.storage import Location
from pipeline.tracking.address import is_server, local_home, tracking_uri

# Whatever fails is sent again later, so MLflow's own minutes of retries would only delay that.
_SETTINGS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def client_class() -> Any:
    """The import takes seconds, and the settings must precede it."""
    os.environ.update(_SETTINGS | dict(os.environ))
    from mlflow import MlflowClient

    for chatty in ("mlflow", "alembic"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    return MlflowClient


def connect(storage: Location) -> Any:
    uri = tracking_uri(storage)
    if uri.startswith("sqlite:///"):
        _create_database(Path(uri.removeprefix("sqlite:///")), _artifacts(storage))
    return client_class()(uri)


def experiment_id(client: Any, name: str, storage: Location) -> str:
    if not (experiment := client.get_experiment_by_name(name)):
        own = None if is_server(tracking_uri(storage)) else _artifacts(storage)
        try:
            return str(client.create_experiment(name, artifact_location=own))
        except Exception:
            if not (experiment := client.get_experiment_by_name(name)):  # else another run won
                raise
    return str(experiment.experiment_id)


def _artifacts(storage: Location) -> str:
    return (local_home(storage) / "mlflow-artifacts").as_uri()


def _create_database(file: Path, artifacts: str) -> None:
    """Under another name, because MLflow cannot open a database whose creation was cut short."""
    if file.exists():
        return
    client_class()
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with FileLock(file.with_name(f".{file.name}.lock")):
        if not file.exists():
            draft = file.with_name(f".{file.name}.draft")
            draft.unlink(missing_ok=True)
            SqlAlchemyStore(f"sqlite:///{draft}", artifacts).engine.dispose()
            draft.replace(file)


def brief(error: Exception) -> str:
    """The root cause: MLflow wraps it in several long sentences."""
    while isinstance(cause := error.__cause__ or error.__context__, Exception):
        error = cause
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
