import re

import pytest

from docs import commands_page, config_page
from pipeline.model.objectives import OBJECTIVES
from pipeline.recipes.keys import DEFAULTS
from pipeline.recipes.sweeps import read_sweep
from tests.support.command import REPOSITORY
from tests.support.pages import first_block

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def test_the_settings_page_is_current_and_describes_every_key():
    page = config_page.PAGE.read_text()
    assert page == config_page.page(), "run `make docs`"
    assert not [key for key in DEFAULTS if f"| `{key}`" not in page]


def test_the_commands_page_is_current():
    assert commands_page.PAGE.read_text() == commands_page.page(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_example_objective_trains(virtex, monkeypatch):
    defined = {}
    exec(first_block("architecture.md", "python"), defined)
    monkeypatch.setitem(OBJECTIVES, "length", defined["CaptionLength"])
    arguments = "--recipe", "smoke", "--name", "r", "--local", "--json", "train.steps=2"
    assert virtex("pretrain", *arguments, "model.objective=length").json["metrics"]["val_loss"] > 0
    assert "loss_length" in (virtex.storage / "runs/r/metrics.jsonl").read_text()


def test_the_example_sweep_has_the_stated_trials(tmp_path):
    (tmp_path / "rates.yaml").write_text(first_block("sweeps.md", "yaml"))
    assert len(read_sweep(str(tmp_path / "rates.yaml"), "paper").trials) == 16
