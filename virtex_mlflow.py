"""Finds the artifacts of a local MLflow database, also after its folder was moved or copied.

MLflow stores absolute paths, and has no call to change them. They therefore stay as they are, and
are resolved when they are used. MLflow imports this module as a plugin, so it must stay light.
It lies outside the package, or `import mlflow` would run any `pipeline.py` in a user's folder.
"""

import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

ARTIFACTS = "mlflow-artifacts"
SQLITE = "sqlite:///"

# The parts are the database's folder, the folder of one run or model, and the path within that.
_ARTIFACT_URI = re.compile(rf"file://(.*)/({ARTIFACTS}/(?:\w+/\w+-)?[0-9a-f]{{32}})(/.*)?")


def sqlite_file(tracking_uri: str) -> Path | None:
    """Returns the file of an SQLite tracking URI, or None for any other URI."""
    if not tracking_uri.startswith(SQLITE):
        return None
    return Path(unquote(tracking_uri.removeprefix(SQLITE).partition("?")[0])).absolute()


def artifact_repository(uri: str, tracking_uri: str) -> Any:
    """Returns MLflow's repository for the artifacts of a run or a model, in any kind of store.

    The client's own methods cannot delete, and cache a location by run id, which a copy shares.
    """
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return get_artifact_repository(_present_uri(uri, tracking_uri), tracking_uri=tracking_uri)


def local_repository(uri: str, tracking_uri: str | None = None, **options: Any) -> Any:
    """Returns the repository for a `file:` URI. MLflow calls this through our entry point."""
    from mlflow import get_tracking_uri
    from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

    present = _present_uri(uri, str(tracking_uri or get_tracking_uri()))
    return LocalArtifactRepository(present, tracking_uri=tracking_uri, **options)


def _present_uri(uri: str, tracking_uri: str) -> str:
    """Returns the URI next to the database if the artifacts came with it, and otherwise `uri`."""
    found, database = _ARTIFACT_URI.fullmatch(uri), sqlite_file(tracking_uri)
    if not (found and database and (database.parent / ARTIFACTS).is_dir()):
        return uri
    was, own = Path(unquote(found[1])), found[2]
    # A new run has no folder yet. It follows the database if that was moved, or is a copy.
    has_left = not (was / ARTIFACTS).exists() or (was / database.name).exists()
    if (database.parent / own).exists() or (has_left and not (was / own).exists()):
        return (database.parent / own).as_uri() + (found[3] or "")
    return uri
