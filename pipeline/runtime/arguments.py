"""Checks and converts the arguments that several commands share, from Python or the shell."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pipeline.errors import UsageError, did_you_mean
from pipeline.io.storage import Location
from pipeline.recipes.keys import Settings, flatten

if TYPE_CHECKING:
    from pipeline.config import Config
    from pipeline.data.images.value_range import ValueRange
    from pipeline.recipes.files import Recipe
    from pipeline.runtime.compute import Compute

CAPTION_BATCH_SIZE = 16
CAPTION_FORMATS = ("text", "json", "coco")
INFERENCE_BATCH_SIZE = 32
PREDICTION_FORMATS = ("json", "csv", "coco")
SHOWN_SCORE = 0.5
"""Without `--min-score`, pictures and printed lines show the objects that score at least this."""
EXPORT_FORMATS = ("torchvision", "detectron2", "timm", "onnx", "mlflow")
EXPORT_PARTS = ("backbone", "classifier")
DELETABLE = ("run", "dataset", "study")

PathOrUrl = str | os.PathLike[str]
UserSettings = Mapping[str, Any] | Sequence[str]
"""Dotted or nested keys with their values, or the `key=value` strings of a command line."""


def whole_number(name: str, value: object, least: float = -math.inf) -> int:
    """Returns an integer, or a string of one, as an int. Raises UsageError below `least`."""
    with suppress(TypeError, ValueError):
        parsed = int(value) if isinstance(value, str) else operator.index(value)  # type: ignore[arg-type]
        if parsed >= least and not isinstance(value, bool):
            return parsed
    limit = f" of {least} or more" if least > -math.inf else ""
    raise UsageError(f'{_both_spellings(name)}: "{value}" is not a whole number{limit}.')


def optional_whole_number(name: str, value: object, least: int) -> int | None:
    """Returns None for None, and otherwise what `whole_number` returns."""
    return None if value is None else whole_number(name, value, least)


def number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    """Returns an argument as a number, parsing it if it is a string.

    Raises UsageError if it is outside `least` to `most`.
    """
    with suppress(TypeError, ValueError):
        if least <= float(value) <= most and not isinstance(value, bool):
            return value if isinstance(value, int) else float(value)
    limits = f" from {least} to {most}" if least > -math.inf else ""
    raise UsageError(f'{_both_spellings(name)}: "{value}" is not a number{limits}.')


def value_range(given: object) -> ValueRange | None:
    """Returns the two numbers of `--value-range`, or None if it is unset."""
    from pipeline.data.images.value_range import parse_value_range

    ends = [number("value_range", each) for each in as_list(given)]
    return parse_value_range(ends, _both_spellings("value_range"))


def choice(what: str, value: object, choices: Collection[str]) -> str:
    """Returns `value` in lower case. Raises UsageError unless that is one of `choices`."""
    if (text := str(value).lower()) in choices:
        return text
    raise UsageError(
        f'Unknown {what} "{value}".{did_you_mean(text, choices)} Use one of {", ".join(choices)}.'
    )


def _both_spellings(name: str) -> str:
    """Returns a keyword together with its flag, as "shard_size (--shard-size)"."""
    return f"{name} (--{name.replace('_', '-')})"


def location(path: PathOrUrl | None) -> Location | None:
    """Returns the location of an optional path or URL."""
    return Location.parse(path) if path else None


def as_list(given: Any) -> list[Any]:
    """Returns the items of an argument that may be one item, several or None."""
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def overrides(settings: UserSettings | None, dataset: str | None = None) -> Settings:
    """Returns the user's settings under dotted keys. `dataset` sets `data.dataset`.

    A string is read as on the command line. Paths and NumPy numbers become plain values.
    """
    from pipeline.recipes.resolve import parse_overrides

    if isinstance(settings, Mapping):
        flat: Settings = {}
        for key, value in flatten(settings).items():
            is_text = isinstance(value, str)
            flat |= parse_overrides([f"{key}={value}"]) if is_text else {key: _plain(value)}
    else:
        flat = parse_overrides(map(str, as_list(settings)))
    return flat | ({"data.dataset": os.fspath(dataset)} if dataset else {})


def _plain(value: Any) -> Any:
    """Returns a setting's value in the types that YAML has."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def config(recipe: PathOrUrl, settings: Settings, task: str) -> tuple[str, Config]:
    """Returns the name of the built-in recipe behind `recipe`, and the task's config."""
    from pipeline.recipes.files import read_recipe
    from pipeline.recipes.resolve import resolve

    base = read_recipe(os.fspath(recipe))
    return base.built_in, resolve(base, settings, task)


def recipe_with(recipe: PathOrUrl, settings: Settings) -> Recipe:
    """Returns the recipe with the settings as its last layer, for a command of several tasks."""
    from pipeline.recipes.files import read_recipe
    from pipeline.recipes.resolve import COMMAND_LINE, with_layer

    return with_layer(read_recipe(os.fspath(recipe)), COMMAND_LINE, settings)


def compute(local: bool, *, lone: bool = True) -> Compute:
    """Returns where the work runs. `lone` is false if several runs share the cluster."""
    if local:
        from pipeline.runtime.compute import LocalCompute

        return LocalCompute()
    from pipeline.runtime.ray.compute import RayCompute

    return RayCompute(lone)
