"""Writes api-reference.md from the signatures and docstrings of the public API: `make docs`."""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import pipeline
from pipeline import api, captioning

PAGE = Path(__file__).with_name("api-reference.md")
INTRODUCTION = """# Python API reference

This page lists every public function. [The guide](api.md) explains how to call them.

```python
from pipeline import api

help(api.pretrain)
```

`make docs` generates this page from the code. A keyword means the same as the
[command's flag](commands.md) of that name. A path may be a string or a `Path`. `settings` is a dict
of [settings](config.md).
"""


def signature(function: Any) -> str:
    """Returns the function's name and parameters, without their types."""
    declared = inspect.signature(function).parameters.values()
    plain = inspect.Signature([each.replace(annotation=each.empty) for each in declared])
    return textwrap.fill(f"def {function.__name__}{plain}", 96, subsequent_indent="    ")


def section(name: str, member: Any) -> str:
    """Returns the heading, the signature and the docstring of a function or an exception."""
    if inspect.isclass(member):
        declaration = f"class {member.__name__}({member.__bases__[0].__name__})"
    else:
        declaration = signature(member)
    return f"### {name}\n\n```python\n{declaration}\n```\n\n{inspect.getdoc(member)}\n"


def page() -> str:
    """Returns the text of api-reference.md."""
    members = {f"api.{name}": each for name, each in vars(api).items() if name in api.__all__}
    exceptions = {name: each for name, each in members.items() if inspect.isclass(each)}
    functions = {name: each for name, each in members.items() if name not in exceptions}
    functions["pipeline.load_backbone"] = pipeline.load_backbone
    functions["pipeline.captioning.caption_images"] = captioning.caption_images
    parts = [INTRODUCTION]
    for title, group in (("Functions", functions), ("Exceptions", exceptions)):
        parts += [f"## {title}\n", *(section(name, each) for name, each in group.items())]
    return re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", "\n".join(parts))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
