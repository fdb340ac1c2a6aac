"""`virtex logs`: reads a run's log and its last error."""

from dataclasses import asdict
from typing import Any

from pipeline.io.storage import Location, access_errors
from pipeline.runs.folder import RunFolder, require_record
from pipeline.runs.lease import is_lease_held
from pipeline.runs.log_files import last_error, read_lines


def logs(
    storage: Location,
    name: str,
    *,
    tail: int | None = None,
    rank: int | None = None,
    warnings: bool = False,
) -> dict[str, Any]:
    """Returns a run's chosen `lines` in time order, the number `stored`, and its last `error`."""
    run = RunFolder(storage, name)
    with access_errors(storage, "read the storage"):
        stored, failure = read_lines(run), last_error(run)
        if not (stored or failure):
            require_record(run)
        if failure and ((run.location / "result.json").is_file() or is_lease_held(run.location)):
            failure = None
    lines = [
        line
        for line in stored
        if (rank is None or line["rank"] == rank) and not (warnings and line["level"] == "info")
    ]
    return {
        "name": run.name,
        "lines": lines if tail is None else lines[max(0, len(lines) - tail) :],
        "stored": len(stored),
        "error": asdict(failure) if failure else None,
    }
