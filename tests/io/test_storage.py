"""The same behaviour on a disk, SFTP, MinIO, and emulators of Google's and Azure's storage."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from pipeline.errors import UsageError
from pipeline.io.storage import Location
from pipeline.runs import lease as leases
from pipeline.runtime.outputs import Output, Writer
from tests.support.clouds import SFTP_PASSWORD
from tests.support.command import Virtex
from tests.support.runs import RUN, assert_same, folder
from tests.support.sources import pairs, write_files, write_tar

CLOUDS = [
    pytest.param(kind, marks=[pytest.mark.slow, pytest.mark.cluster]) for kind in ("gs", "az")
]
REMOTE = ["sftp", pytest.param("s3", marks=pytest.mark.cluster), *CLOUDS]
everywhere = pytest.mark.parametrize("place", ["disk", *REMOTE], indirect=True)

CONTENT = os.urandom(300_000)


@everywhere
def test_a_file_is_written_read_replaced_and_deleted(place, tmp_path):
    file, copy, local = place / "a/b c%41.bin", place / "copy", tmp_path / "local"
    for content in (b"", b"text\r\n", CONTENT):
        file.write_bytes(content)
        assert (file.read_bytes(), file.size()) == (content, len(content))
    with file.open() as stream:
        stream.seek(1000)
        assert stream.read(50) == CONTENT[1000:1050]
    file.download(local)
    copy.upload(local)
    assert copy.read_bytes() == CONTENT
    for _ in range(2):
        file.delete()
    assert not file.is_file()
    with pytest.raises(FileNotFoundError):
        file.read_bytes()


@everywhere
def test_an_output_of_several_files_replaces_the_earlier_one(place, tmp_path):
    writer = Writer("export", Location.parse(tmp_path / "store"))
    for name in ("old/a[1]", "new/b"):
        with writer.staged(Output.inside(place, "last", alone=True)) as staged:
            write_files(staged, {"last": name, name: name})
    assert place.names() == ["last", "new"] and (place / "last").read_bytes() == b"new/b"


@everywhere
def test_a_listing_is_complete_and_never_stale(place):
    assert (place.names(), place.files(), place.is_folder()) == ([], {}, False)
    for name in ("run/a", "run/deep/b", "run-2/c"):
        (place / name).write_bytes(b"12")
    assert place.names() == ["run", "run-2"]
    assert (place / "run").names() == ["a", "deep"]
    assert (place / "run").files() == {"a": 2, "deep/b": 2}
    assert (place / "run").is_folder() and not (place / "run").is_file()
    (place / "run").delete_folder()
    assert place.names() == ["run-2"]


@everywhere
def test_of_many_writers_exactly_one_creates_a_file(place):
    def create(number):
        try:
            return (place / "new/file").create(b"%d" % number) or [number]
        except FileExistsError:
            return []

    with ThreadPoolExecutor(12) as pool:
        (winner,) = [number for won in pool.map(create, range(12)) for number in won]
    assert (place / "new/file").read_bytes() == b"%d" % winner


@everywhere
def test_a_lease_refuses_a_second_holder_until_it_is_released(place, monkeypatch):
    monkeypatch.setattr(leases, "BEAT_SECONDS", 0.1)
    for _ in range(2):
        with leases.lease(place, "it"), pytest.raises(UsageError, match=rf"\b{os.getpid()}\b"):
            leases.lease(place, "it").__enter__()
    assert not place.names()


@pytest.mark.parametrize("place", REMOTE, indirect=True)
def test_tars_are_found_by_pattern_and_an_edit_of_the_same_size_is_noticed(
    place, shard, tmp_path, monkeypatch
):
    password = {"username": "me", "password": SFTP_PASSWORD}
    monkeypatch.setitem(fsspec.config.conf, "sftp", password)  # a dataset stores its tars' URL
    members = [pairs(range(4)), pairs(range(4, 8))]
    for number in range(2):
        (place / f"{number}.tar").upload(write_tar(tmp_path / "tar", members[number]))
    assert shard(f"{place}/*.tar").json
    assert shard.captions() == {number: [f"picture {number}"] for number in range(8)}

    size = (place / "1.tar").size()
    time.sleep(place.url.startswith("sftp"))  # SFTP has only modification times, in whole seconds
    (place / "1.tar").upload(write_tar(tmp_path / "tar", members[1] | {"004.txt": "picture X"}))
    assert (place / "1.tar").size() == size
    assert shard(f"{place}/*.tar", name="edited").json
    identities = [shard.dataset(name).splits()["train"].identity for name in ("d", "edited")]
    assert identities[0] != identities[1]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["sftp", *CLOUDS], indirect=True)
def test_a_run_ends_with_the_same_weights_as_on_a_disk(place, undisturbed, tmp_path):
    virtex = Virtex(place.url)
    command = (*RUN, "--name", "r", "--local", f"data.cache_dir={tmp_path}")
    finished = virtex(*command)
    assert finished.json == virtex(*command).json
    assert "hunter2" not in finished.out + finished.err
    assert_same(folder(virtex, "r"), undisturbed)
    assert [run["status"] for run in virtex("status", "--json").json["runs"]] == ["done"]


@pytest.mark.parametrize("place", ["disk", "sftp"], indirect=True)
def test_listing_and_deleting_a_folder_do_not_follow_links(place, tmp_path_factory):
    (place.parent / "outside/0.tar").write_bytes(b"tar")
    (place / "sub/file").write_bytes(b"12")
    on_disk = next(tmp_path_factory.getbasetemp().glob(f"*/{place.name}"))
    (on_disk / "link").symlink_to("../outside")
    tree = {path: (info.size, info.is_link) for path, info in place.tree().items()}
    assert tree == {"sub/file": (2, False), "link": (0, True)}
    assert (place / "link").is_link() and not (place / "sub").is_link()
    (place / "sub").delete_if_empty()
    (place / "sub/file").delete()
    assert "sub" in place.names()
    (place / "sub").delete_if_empty()
    assert place.names() == ["link"]
    place.delete_folder()
    assert not place.is_folder() and (place.parent / "outside/0.tar").is_file()
