"""What `clean` and `delete` share: the list of what is to go, the question, and removing files."""

import posixpath
import re
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from pipeline.errors import count_with_noun, without_secrets
from pipeline.io.log_text import printable
from pipeline.io.storage import FileInfo, Location
from pipeline.runtime.process import owns_process

THREADS = 16
"""A bucket is slow to answer, but takes many requests at once."""

Files = dict[str, FileInfo]
"""Files by their path in a folder."""


@dataclass(frozen=True)
class Item:
    """One line of the list: some files of one folder."""

    kind: str
    name: str
    folder: Location
    files: Files

    def entry(self) -> dict[str, Any]:
        """Returns the item as `--json` prints it."""
        size = {"files": len(self.files), "bytes": total_bytes(self.files)}
        return {"kind": self.kind, "name": self.name, "location": str(self.folder), **size}

    def remove(self, *last: str) -> None:
        """Deletes the files, and the subfolders that this leaves empty.

        The files that fit the first pattern in `last` go after all others, and so on. That keeps
        what an interruption leaves consistent.
        """
        groups: list[list[str]] = [[] for _ in range(len(last) + 1)]
        for path in self.files:
            fitting = (n for n, pattern in enumerate(last, 1) if re.fullmatch(pattern, path))
            groups[next(fitting, 0)].append(path)
        with ThreadPoolExecutor(THREADS) as pool:
            for group in groups:
                list(pool.map(lambda path: (self.folder / path).delete(), group))
        for subfolder in {posixpath.dirname(path) for path in self.files} - {""}:
            (self.folder / subfolder).delete_if_empty()


@dataclass(frozen=True)
class Kept:
    """Something that is not removed."""

    name: str
    reason: str
    """Whole sentences."""


def total_bytes(files: Files) -> int:
    """Returns the size of the files together."""
    return sum(info.size for info in files.values())


def summary(
    found: Sequence[Item | Kept], more: Iterable[dict[str, Any]] = (), *, removed: bool
) -> dict[str, Any]:
    """Returns a command's result. Without `removed`, the items are only what would be removed.

    `more` are the entries of items that are not in the storage.
    """
    items = [*(each.entry() for each in found if isinstance(each, Item)), *more]
    return {
        "removed": removed,
        "needs_yes": bool(items) and not removed,
        "bytes": sum(item["bytes"] for item in items),
        "items": items,
        "kept": [
            {"name": each.name, "reason": without_secrets(each.reason)}
            for each in found
            if isinstance(each, Kept)
        ],
    }


def is_confirmed(listed: dict[str, Any], yes: bool) -> bool:
    """True with `yes`, or if the user agrees. Only the command asks, and only on a terminal."""
    if not listed["items"]:
        return False
    if yes or not (owns_process() and sys.stdin and sys.stdin.isatty()):
        return yes
    print(format_summary(listed), "Remove permanently? [y/N] ", sep="\n", end="", file=sys.stderr)
    sys.stderr.flush()
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def format_summary(result: dict[str, Any]) -> str:
    """Returns the list of what was or would be removed, and of what is kept."""
    items, lines = result["items"], []
    if items:
        lines.append("Removed:" if result["removed"] else "To remove:")
        kinds, names = (max(len(item[key]) for item in items) for key in ("kind", "name"))
        for item in items:
            size = format_bytes(item["bytes"]) if item["files"] else ""
            count = count_with_noun(item["files"], "file") if item["files"] else item["location"]
            lines.append(f"  {item['kind']:{kinds}}  {item['name']:{names}}  {size:>8}  {count}")
    if result["kept"]:
        lines += ["Kept:", *(f"  {each['name']}: {each['reason']}" for each in result["kept"])]
    lines.append(f"Total: {format_bytes(result['bytes'])}" if items else "Nothing to remove.")
    return printable("\n".join(lines))


def format_bytes(size: int) -> str:
    """Returns a size such as "44.8 MB", in powers of 1,000."""
    if size < 1000:
        return f"{size} B"
    text = tqdm.format_sizeof(size)
    return f"{text[:-1]} {text[-1]}B"
