"""Checks the manual's examples and setting names against the real parsers, without running them."""

import re
import shlex

import pytest

from pipeline.cli import build_parsers
from pipeline.cli.arguments import separate_settings
from pipeline.errors import UsageError
from pipeline.recipes.files import read_recipe
from pipeline.recipes.keys import DEFAULTS, EMBED, IMPORT, OPEN_SECTIONS, PRETRAIN
from pipeline.recipes.resolve import COMMAND_LINE, parse_overrides, resolve, with_layer
from pipeline.recipes.sweeps import read_sweep
from tests.support.command import REPOSITORY
from tests.support.pages import blocks, first_block

PAGES = sorted(page.name for page in (REPOSITORY / "docs").glob("*.md"))
PAGES_WITHOUT_EXAMPLE = {"api-reference.md", "commands.md", "formats.md", "index.md"}
MAX_WORDS_BEFORE_EXAMPLE = 50
SAVED_FILES = {"study.yaml", "rates.yaml"}
"""Files that a page asks its reader to save. Their content is the page's first YAML block."""

_COMMAND = re.compile(r"(?:^|\s)(?:virtex ([a-z]+)|\S*python jobs/(\w+)\.py)(?=\s|$)(.*)")


def text_of(page):
    return (REPOSITORY / "docs" / page).read_text()


def commands_in(script):
    """Returns each `virtex` command and each job of a shell script, as a list of arguments."""
    found = []
    for line in script.replace("\\\n", " ").splitlines():
        if not re.search(r"^\s*#|kubectl|--help", line) and (match := _COMMAND.search(line)):
            rest = re.split(r" [|>&]", match[3])[0]
            found.append([match[1] or match[2], *shlex.split(rest, comments=True)])
    return found


def check(command, saved):
    """Parses a command, and resolves its recipe and settings. `saved` maps names to files."""
    name, *rest = command
    parser = build_parsers()[1][name]
    parser.allow_abbrev = False
    args = parser.parse_intermixed_args(rest)
    if not hasattr(args, "settings"):
        return
    if name in ("adapt", "embed"):
        paths = args.source if name == "adapt" else args.images
        _, args.settings = separate_settings(paths + args.settings)
    given = getattr(args, "recipe", None) or ("adapt" if name == "adapt" else "paper")
    if given.endswith("/config.yaml"):  # only a run that has started has this file
        given = "paper"
    recipe = read_recipe(str(saved.get(given, given)))
    settings = parse_overrides(args.settings)
    if name in ("run", "sweep"):
        recipe, settings = with_layer(recipe, COMMAND_LINE, settings), {}
    if name == "sweep" and not args.sweep.startswith("$"):
        read_sweep(str(saved.get(args.sweep, args.sweep)), recipe.built_in)
    task = args.task if name == "transfer" else {"embed": EMBED, "import": IMPORT}.get(name)
    resolve(recipe, settings, task or PRETRAIN)


@pytest.mark.parametrize("page", PAGES)
def test_commands_parse_and_their_settings_take_effect(page, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("pipeline.recipes.resolve.log.warning", lambda *told: warnings.append(told))
    monkeypatch.chdir(REPOSITORY)
    saved = {name: tmp_path / name for name in SAVED_FILES if f"as `{name}`" in text_of(page)}
    for file in saved.values():
        file.write_text(first_block(page, "yaml"))
    for command in commands_in("".join(blocks(page, "sh"))):
        print("virtex", *command)  # shows which command failed
        check(command, saved)
        assert not warnings


def test_commands_are_found_in_every_form():
    script = """# virtex is not run here
        OMP_NUM_THREADS=1 virtex pretrain --local \\
          'train.steps=1'    # a comment
        ray job submit -- python jobs/doctor.py | tee log
        docker run virtex:cpu virtex status
        kubectl -n virtex logs
    """
    expected = [["pretrain", "--local", "train.steps=1"], ["doctor"], ["status"]]
    assert commands_in(script) == expected


@pytest.mark.parametrize("mistake", ["--loca", "--recipe=quick", "train.step=1", "train.steps=x"])
def test_a_mistake_in_a_command_is_found(mistake):
    with pytest.raises((SystemExit, UsageError)):
        check(["pretrain", mistake], {})


@pytest.mark.parametrize("page", PAGES)
def test_the_settings_that_a_page_names_exist(page):
    sections = "|".join({key.partition(".")[0] for key in DEFAULTS})
    named = set(re.findall(rf"`((?:{sections})\.\w[\w.]*)(?:=[^`]*)?`", text_of(page)))
    files = {key for key in named if re.search(r"\.(safetensors|json|csv|txt|yaml|sh|onnx)$", key)}
    unknown = named - files - set(DEFAULTS)
    assert not {key for key in unknown if not f"{key}.".startswith(OPEN_SECTIONS)}


@pytest.mark.parametrize("page", [page for page in PAGES if page not in PAGES_WITHOUT_EXAMPLE])
def test_a_page_opens_with_an_example(page):
    before, fence, _ = text_of(page).partition("```")
    assert fence and len(before.split()) <= MAX_WORDS_BEFORE_EXAMPLE
