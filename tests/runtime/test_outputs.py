"""What every command does with an output outside the storage."""

import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from pipeline.io.storage import Location
from pipeline.runtime.outputs import Output, Writer
from tests.support.sources import encoded, write_files

pytestmark = pytest.mark.usefixtures("untracked")

PREDICT = "predict base PHOTOS --labels red blue"
COMMANDS = {
    f"{PREDICT} --out OUT/labels.csv": "labels.csv",
    f"{PREDICT} --draw OUT": "00001-a.jpg",
    "embed base PHOTOS --out OUT/a.parquet data.image_size=32": "a.parquet",
    "caption base PHOTOS --beam 1 --out OUT/a.json": "a.json",
    "caption base PHOTOS --beam 1 --attention OUT": "index.html",
    "search base red PHOTOS --html OUT/a.html": "a.html",
    "export base OUT/a.pth --format torchvision": "a.pth.md",
    "export base OUT --format timm": "config.json",
    "report --out OUT": "report.md",
    "inspect d --recipe smoke --out OUT": "inspect-d.html",
}


def tree(folder):
    return {name: (folder / name).read_bytes() for name in folder.files()}


@pytest.fixture
def photos(tmp_path):
    image = encoded(Image.new("RGB", (40, 40), "red"))
    return write_files(tmp_path / "photos", {"a.jpg": image, "b.jpg": image})


@pytest.fixture(params=["disk", "memory", pytest.param("s3", marks=pytest.mark.cluster)])
def out(request, tmp_path):
    if request.param == "disk":
        return Location.parse(tmp_path / "out")
    root = request.getfixturevalue("bucket") if request.param == "s3" else "memory://outputs"
    return Location.parse(f"{root}/{uuid.uuid4().hex}")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_replaces_only_its_own_unedited_output(
    pretrained, virtex, scenes, photos, tmp_path, command
):
    out, run = Location.parse(tmp_path / "out"), pretrained
    if command.startswith("inspect"):
        run = virtex
        assert run("shard", scenes("coco", 12), "--name", "d", "--local").status == 0
    words = [w.replace("PHOTOS", str(photos)).replace("OUT", str(out)) for w in command.split()]
    file = out / COMMANDS[command]
    file.write_bytes(b"mine")
    assert str(file) in run(*words).refusal and tree(out) == {file.name: b"mine"}
    assert run(*words, "--overwrite").status == 0 and file.read_bytes() != b"mine"
    assert run(*words).status == 0
    file.write_bytes(file.read_bytes()[:-1] + b"~")
    edited = tree(out)
    assert str(file) in run(*words).refusal and tree(out) == edited
    assert not list(tmp_path.rglob(".virtex*"))


def test_one_commands_output_is_not_anothers(pretrained, photos, out):
    file = out / "a.json"
    assert pretrained("caption", "base", photos, "--beam", 1, "--out", file).status == 0
    predict = "predict", "base", photos, "--out", file, "--labels", "red", "blue"
    assert str(file) in pretrained(*predict).refusal
    assert pretrained(*predict, "--overwrite").status == pretrained(*predict).status == 0
    assert out.names() == ["a.json"] and len(file.read_json()["predictions"]) == 2


def test_new_pictures_take_the_place_of_the_old_ones_and_of_no_input(pretrained, photos, tmp_path):
    def draw(*images):
        flags = "--overwrite", "--draw", drawn, "--labels", "red", "blue"
        return pretrained("predict", "base", *images, *flags)

    drawn = write_files(tmp_path / "drawn", {"notes.txt": "mine"})
    assert draw(photos).status == draw(photos / "b.jpg").status == 0
    table = write_files(tmp_path, {"list.csv": "image\ndrawn/00001-b.jpg\n"}) / "list.csv"
    assert "00001-b.jpg" in draw(table).refusal and str(drawn) in draw(tmp_path).refusal
    assert sorted(file.name for file in drawn.iterdir()) == ["00001-b.jpg", "notes.txt"]


def write(storage, out, content, names=("last", "a", "code/b")):
    output = Output.inside(out, "last", alone=True)
    with Writer("export", Location.parse(storage)).staged(output) as staged:
        write_files(staged, dict.fromkeys(names, content))


@pytest.mark.parametrize("failing", range(1, 7))
def test_a_failure_at_any_step_leaves_the_earlier_output(tmp_path, out, monkeypatch, failing):
    write(tmp_path / "store", out, "old")
    before, move, calls = tree(out), Location.move_to, iter(range(1, 99))
    skipped = 0 if out.is_local else 2  # two of the three uploads

    def move_or_fail(file, target):
        if next(calls) == failing + skipped:
            raise KeyboardInterrupt
        move(file, target)

    monkeypatch.setattr(Location, "move_to", move_or_fail)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "store", out, "new")
    assert tree(out) == before
    write(tmp_path / "store", out, "new", ["last", "c"])
    assert tree(out) == {"c": b"new", "last": b"new"}


def test_several_at_once_do_not_get_mixed(tmp_path, out):
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda n: write(tmp_path / "store", out, n, ["last", "a", n]), "xyz"))
    winner = (out / "last").read_bytes()
    assert tree(out) == dict.fromkeys(["last", "a", winner.decode()], winner)


def test_a_killed_command_shows_no_output_and_the_next_one_tidies_up(tmp_path):
    script = """
import os, sys
from pipeline.io.storage import Location
from pipeline.runtime.outputs import Output, Writer
root = Location.parse(sys.argv[1])
with Writer("export", root / "store").staged(Output.inside(root / "out", "last")) as staged:
    (staged / "last").write_text("half")
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 9
    assert not (tmp_path / "out").exists() and list(tmp_path.glob(".*.partial"))
    write(tmp_path / "store", Location.parse(tmp_path / "out"), "new")
    assert not list(tmp_path.rglob(".*"))


def test_an_output_is_known_again_if_the_storage_cannot_be_written(tmp_path):
    (storage := tmp_path / "file").touch()
    for content in ("old", "new"):
        write(storage, Location.parse(tmp_path / "out"), content)
    assert (tmp_path / "out/last").read_text() == "new"
