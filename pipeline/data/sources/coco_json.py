"""COCO-style JSON files, read with errors that name the file and the entry."""

import json
from collections.abc import Iterator
from typing import Any

from pipeline.errors import UsageError
from pipeline.storage import Location, explained_access


def read_json(file: Location) -> Any:
    with explained_access(file, "read"):
        content = file.read_bytes()
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{file} line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
            "It should be in COCO's JSON format. Mend it or, if it was cut short, fetch it again."
        ) from error
    except (UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{file} is not JSON text. Save it as UTF-8 JSON.") from error


def entries(file: Location, content: Any, section: str, *keys: str) -> Iterator[dict[str, Any]]:
    """The objects in one of the file's lists, each checked to have these keys."""
    if not isinstance(content, dict) or not isinstance(content.get(section), list):
        raise UsageError(f'{file} has no list "{section}". Give a file in COCO\'s format.')
    for position, entry in enumerate(content[section]):
        for key in keys:
            if not isinstance(entry, dict) or key not in entry:
                raise UsageError(
                    f'{file}: {section}[{position}] has no "{key}". Each entry of "{section}" '
                    f"needs {', '.join(keys)}."
                )
        yield entry


def file_names(file: Location, content: Any) -> dict[str, str]:
    """By image id, as text, because exporters write 7 in one place and "7" in another."""
    names: dict[str, str] = {}
    for image in entries(file, content, "images", "id", "file_name"):
        name = str(image["file_name"])
        if names.setdefault(str(image["id"]), name) != name:
            raise UsageError(
                f'{file}: "{names[str(image["id"])]}" and "{name}" both have the id '
                f"{image['id']}. Give each image its own."
            )
    return names
