"""Formats the list of `clean` and `delete`, for their question and for their result."""

from typing import Any

from tqdm import tqdm

from pipeline.errors import count_with_noun
from pipeline.io.log_text import printable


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
