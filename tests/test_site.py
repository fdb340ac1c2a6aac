"""Builds the manual's site, as `make docs` does."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.command import REPOSITORY


def build(project, site):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", site]
    return subprocess.run(command, cwd=project, capture_output=True, text=True)


def test_the_site_builds_and_every_page_can_be_searched(tmp_path):
    built = build(REPOSITORY, tmp_path)
    assert built.returncode == 0, built.stderr
    index = json.loads((tmp_path / "search/search_index.json").read_text())
    indexed = {entry["location"].partition("#")[0] for entry in index["docs"]}
    pages = {f"{page.stem}.html" for page in (REPOSITORY / "docs").glob("*.md")}
    assert indexed == pages | {"index.html", "changelog.html"}


@pytest.mark.parametrize("link", ["gone.md", "adapt.md#gone"])
def test_a_broken_link_fails_the_build(link, tmp_path):
    for folder in ("docs", "examples"):
        shutil.copytree(REPOSITORY / folder, tmp_path / folder)
    for file in ("mkdocs.yml", "README.md", "CHANGELOG.md", "LICENSE"):
        shutil.copy(REPOSITORY / file, tmp_path)
    with (tmp_path / "docs/install.md").open("a") as page:
        page.write(f"\n[A broken link]({link})\n")
    built = build(tmp_path, tmp_path / "site")
    assert built.returncode != 0 and link in built.stderr
