"""What `clean` and `delete` share: the list of what is to go, the question, and removing files."""

import posixpath
import re
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from pipeline.errors import UsageError, without_secrets
from pipeline.io.storage import Location
from pipeline.manage.disk.listing import format_summary
from pipeline.manage.disk.needs import THREADS
from pipeline.manage.disk.own_files import Files, total_bytes
from pipeline.runtime.process import owns_process

Entry = dict[str, Any]


@dataclass(frozen=True)
class Item:
    """One line of the list: some files of one folder."""

    kind: str
    name: str
    folder: Location
    files: Files

    def entry(self) -> Entry:
        """Returns the item as `--json` prints it."""
        return entry(self.kind, self.name, self.folder, len(self.files), total_bytes(self.files))


def entry(kind: str, name: str, location: object, files: int, size: int) -> Entry:
    """Returns one line of the list as `--json` prints it."""
    where = without_secrets(str(location))
    return {"kind": kind, "name": name, "location": where, "files": files, "bytes": size}


def kept(name: str, reason: str) -> Entry:
    """Returns the entry for something that is not removed. `reason` is whole sentences."""
    return {"name": name, "reason": without_secrets(reason)}


def summary(items: Sequence[Entry], left: Sequence[Entry], *, removed: bool) -> dict[str, Any]:
    """Returns a command's result. Without `removed`, the items are only what would be removed."""
    return {
        "removed": removed,
        "needs_yes": bool(items) and not removed,
        "bytes": sum(item["bytes"] for item in items),
        "items": list(items),
        "kept": list(left),
    }


def require_bool(yes: object) -> None:
    """Raises UsageError unless `yes` is True or False. Text such as "no" would count as true."""
    if not isinstance(yes, bool):
        raise UsageError(f"yes is {yes!r}. Give True or False.")


def is_confirmed(listed: dict[str, Any], yes: bool) -> bool:
    """True with `yes`, or if the user agrees. Only the command asks, and only on a terminal."""
    if yes or not (owns_process() and sys.stdin and sys.stdin.isatty()):
        return yes
    print(format_summary(listed), "Remove permanently? [y/N] ", sep="\n", end="", file=sys.stderr)
    sys.stderr.flush()
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def remove_files(folder: Location, paths: Iterable[str], last: Sequence[str] = ()) -> None:
    """Deletes files of a folder, and the subfolders that this leaves empty.

    The files that fit the first pattern in `last` go after all others, and so on. That keeps what
    an interruption leaves consistent.
    """
    groups: list[list[str]] = [[] for _ in range(len(last) + 1)]
    for path in paths:
        fitting = (n for n, pattern in enumerate(last, 1) if re.fullmatch(pattern, path))
        groups[next(fitting, 0)].append(path)
    with ThreadPoolExecutor(THREADS) as pool:
        for group in groups:
            list(pool.map(lambda path: (folder / path).delete(), group))
    for subfolder in {posixpath.dirname(path) for group in groups for path in group} - {""}:
        (folder / subfolder).delete_if_empty()
