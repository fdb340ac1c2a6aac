import json

import pytest

from tests.support.command import Virtex
from tests.support.disk import linked_copy
from tests.support.sources import Sharding, noise_classes, pairs, write_files

TINY = ("--recipe", "smoke", "--local", "--json", "train.steps=2", "data.image_size=32")


@pytest.fixture(autouse=True)
def own_cache_and_no_tracking(monkeypatch, tmp_path):
    monkeypatch.setenv("VIRTEX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("VIRTEX_TRACKING", "off")


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """The datasets "d" and "e", the run "r" on both and its classifier "c", with their commands."""
    root = tmp_path_factory.mktemp("disk")
    virtex = Virtex(root / "store")
    commands = {
        "r": ("pretrain", *TINY, "--data", "d:1,e:1", "train.checkpoint_every=1"),
        "c": ("transfer", "imagenet", *TINY, "--backbone", "r", "--data"),
    }
    commands["c"] += (noise_classes(root / "classes", 0),)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VIRTEX_TRACKING", "off")
        for name in "de":
            photos = write_files(root / name, pairs(range(12)))
            assert Sharding(virtex)(photos, "--shard-size", 6, name=name).json
        for name in commands:
            commands[name] += ("--name", name)
            assert virtex(*commands[name]).json
    return virtex.storage, commands


@pytest.fixture
def commands(original):
    return original[1]


@pytest.fixture
def store(original, virtex):
    """The folder of `virtex`, filled with a copy of the original."""
    return linked_copy(original[0], virtex.storage)


@pytest.fixture
def edit():
    """`edit(file, key=value)` changes fields of a JSON file."""
    return lambda file, **new: file.write_text(json.dumps(json.loads(file.read_text()) | new))


@pytest.fixture
def tiny():
    return TINY
