"""Reading a recipe: a built-in name, or a YAML file and the chain of recipes that it extends."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pipeline.errors import UsageError, did_you_mean
from pipeline.io.storage import Location, access_errors
from pipeline.recipes.keys import Settings
from pipeline.runs.migrations import migrate

log = logging.getLogger(__name__)

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
# Outside comments and quotes, where YAML would take it for part of a key or a value.
_NO_BREAK_SPACE = re.compile(rb"""^[^#"'\n]*\xc2\xa0""", re.MULTILINE)


@dataclass(frozen=True)
class Layer:
    """The settings from one recipe file or from the command line, and where they came from."""

    origin: str
    settings: Settings


@dataclass(frozen=True)
class Recipe:
    """A recipe's settings, as one layer for each file in its chain of `extends`."""

    built_in: str
    """The nearest built-in recipe in the chain."""
    layers: tuple[Layer, ...]
    """A later layer overrides an earlier one."""


def read_recipe(name: str, beside: Location | None = None, chain: tuple[str, ...] = ()) -> Recipe:
    """Reads a built-in recipe or a YAML file, with the recipes that it extends.

    A relative name is looked up in `beside`. `chain` holds the files read so far, to find cycles.
    """
    file = _find_recipe(name, beside)
    if str(file) in chain:
        raise UsageError(f'Recipe {file} extends itself. Point its "extends" at a built-in recipe.')
    settings = migrate("recipe", {"format_version": 1} | parse_yaml(file), file)
    del settings["format_version"]
    parent, layer = settings.pop("extends", None), Layer(str(file), settings)
    if name == "paper":
        return Recipe(name, (layer,))
    if parent is None:
        log.warning('%s has no "extends", so it extends paper.', file)
    base = read_recipe(str(parent or "paper"), file.parent, (*chain, str(file)))
    return Recipe(name if name in BUILT_IN else base.built_in, (*base.layers, layer))


def _find_recipe(name: str, beside: Location | None) -> Location:
    """Returns the file behind a recipe's name or path."""
    if name in BUILT_IN:
        return Location.parse(BUILT_IN[name])
    absolute = "://" in name or name.startswith(("/", "~"))
    file = Location.parse(name) if absolute or beside is None else beside / name
    if file.is_local:
        file = Location.parse(file.path)
    with access_errors(file, "read the recipe"):
        if file.is_file():
            return file
    raise UsageError(
        f'Unknown recipe "{name}": it is not built in ({", ".join(BUILT_IN)}), and there is no '
        f"file {file}.{did_you_mean(name, BUILT_IN)}"
    )


class _UniqueKeyLoader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key, which YAML would silently overwrite."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Reads a mapping, and raises if a key is repeated."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f'"{key.value}" is given twice'
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node


def parse_yaml(file: Location, first_line: str = "extends: fast") -> dict[str, Any]:
    """Returns the mapping in a YAML file. `first_line` is suggested if there is none."""
    text = file.read_bytes()
    if pasted := _NO_BREAK_SPACE.search(text):
        number = text.count(b"\n", 0, pasted.end()) + 1
        raise UsageError(
            f"{file} line {number} has a non-breaking space, as text pasted from a web page does. "
            "Replace those with plain spaces."
        )
    try:
        content = yaml.load(text, _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{file}{line}: {error.problem}. Fix the YAML there.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{file} is not UTF-8 text. Save it as UTF-8 YAML.") from error
    if not isinstance(content, dict):
        raise UsageError(f'{file} holds no YAML keys. Start it with "{first_line}".')
    return content
