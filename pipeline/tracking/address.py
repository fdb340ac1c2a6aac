"""Where MLflow is."""

import os
import shlex
from pathlib import Path

from pipeline.errors import without_secrets
from pipeline.storage import HOME_STORE, Location


def tracking_uri(storage: Location) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{local_home(storage) / 'mlflow.db'}"


def local_home(storage: Location) -> Path:
    """Where MLflow's own files go when there is no server. SQLite needs a real file system."""
    return Path((storage if storage.is_local else Location.parse(HOME_STORE)).path)


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://", "databricks"))


def how_to_open(storage: Location) -> str:
    uri = without_secrets(tracking_uri(storage))
    return uri if is_server(uri) else f"mlflow ui --backend-store-uri {shlex.quote(uri)}"
