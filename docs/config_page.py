"""Writes config.md from the dataclasses and docstrings of pipeline/config.py: `make docs`."""

import ast
import inspect
import json
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from pipeline.config import Config
from pipeline.recipes.keys import DEFAULTS, OPERATIONAL

PAGE = Path(__file__).with_name("config.md")
KEYS_HEADING = "\n## Keys\n"
INTRODUCTION = """
`make docs` generates this section from `pipeline/config.py`. The defaults are the pretraining
values of `paper`, apart from the keys that it sets to `auto`. The YAML files in `pipeline/recipes/`
list what other recipes and tasks change.

A key marked ° is operational: it is not part of a run's identity, so you can change it on a resume.
"""


def descriptions(section: Any) -> Iterator[tuple[str, str]]:
    """Yields the name and the docstring of each field of a section."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    for field, text in pairwise(definition.body):
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
            yield ast.unparse(field.target), " ".join(ast.literal_eval(text.value).split())


def page() -> str:
    """Returns the text of config.md. The part above the keys is kept as it is."""
    lines = [PAGE.read_text("utf-8").partition(KEYS_HEADING)[0] + KEYS_HEADING + INTRODUCTION]
    for section in (each for each in fields(Config) if is_dataclass(each.type)):
        lines += [f"### {section.name}\n", "| Key | Default | Meaning |", "| --- | --- | --- |"]
        for name, meaning in descriptions(section.type):
            key = f"{section.name}.{name}"
            default = json.dumps(DEFAULTS.get(key, {})).replace('"', "")
            mark = "°" if key.startswith(OPERATIONAL) else ""
            lines.append(f"| `{key}`{mark} | `{default}` | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
