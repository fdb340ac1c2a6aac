"""The storages that past releases wrote. `write_store.py` says how they were made."""

import json
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.releases.write_store import ROOT
from tests.support.command import Virtex

ARCHIVES = Path(__file__).parent
FIRST = "f84167c"
RELEASES = [FIRST, "caed34c"]


@dataclass
class Release:
    """An unpacked storage, with what the release was asked and what it answered."""

    commit: str
    root: Path
    virtex: Virtex
    commands: dict
    results: dict
    features: dict
    status: dict

    def repeat(self, name, *more):
        return self.virtex(*self.commands[name], "--json", *more)

    def run(self, name):
        return self.virtex.storage / "runs" / self.results[name]["name"]


@pytest.fixture(params=RELEASES)
def release(request, tmp_path, monkeypatch, untracked):
    """A fresh copy for each test, in the current folder."""
    root = tmp_path / "release"
    with tarfile.open(ARCHIVES / f"{request.param}.tar.xz") as archive:
        archive.extractall(root, filter="data")
    monkeypatch.chdir(root)
    monkeypatch.setenv("VIRTEX_CACHE", str(tmp_path / "cache"))
    for pattern in ("recorded.json", "store/runs/*/*.json", "store/runs/*/config.yaml"):
        for file in root.glob(pattern):  # they say where the runs' inputs are
            file.write_text(file.read_text().replace(str(ROOT), str(root)))
    recorded = json.loads((root / "recorded.json").read_text())
    release = Release(request.param, root, Virtex(root / "store"), **recorded)
    assert release.repeat("tars").json  # the tars have moved, and this is the manual's remedy
    return release


def only(commit):
    return pytest.mark.parametrize("release", [commit], indirect=True)
