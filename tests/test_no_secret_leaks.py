"""Plants a secret in every place that takes a URL, and searches all that is stored and printed."""

import json
import shutil
import sys
from contextlib import closing

import pytest
import yaml

from pipeline.io.storage import Location
from pipeline.tracking.client import connect
from tests.support.clouds import SFTP_PASSWORD, SftpServer
from tests.support.command import Virtex
from tests.support.proxy import proxy_for
from tests.support.runs import folder
from tests.support.sources import pairs, write_files

SECRET = "hunter2"
QUICK = "--recipe", "smoke", "--local", "--json", "data.image_size=32"
OBJECTIVE = """
import dataclasses, urllib.request
from pipeline.model.objectives.classification import TokenClassification

class Downloading(TokenClassification):
    @dataclasses.dataclass
    class Options:
        urls: list[str]
        api_key: str

    def __init__(self, config, vocabulary):
        super().__init__(config, vocabulary)
        urllib.request.urlopen(config.options["urls"][0]).close()
"""


@pytest.fixture
def home(virtex, tmp_path, monkeypatch):
    """The storage. MLflow's database is a copy of the tests' shared one, inside the storage."""
    shared = connect(Location.parse(virtex.storage)).tracking_uri.removeprefix("sqlite:///")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    virtex.storage.mkdir()
    shutil.copy(shared, virtex.storage / "mlflow.db")
    return virtex.storage


@pytest.fixture
def sftp(tmp_path):
    (tmp_path / "sftp").mkdir()
    with closing(SftpServer(tmp_path / "sftp")) as server:
        yield server


def assert_no_secret(root, *finished, but=()):
    for each in finished:
        assert SECRET not in each.out + each.err
    for file in root.rglob("*"):
        assert SECRET not in file.name
        assert file in but or file.is_dir() or SECRET.encode() not in file.read_bytes(), file


def test_a_sweep_uses_its_urls_whole_and_renewed_secrets_find_it_again(
    virtex, home, sftp, scenes, tmp_path, monkeypatch
):
    write_files(sftp.folder / "photos", pairs(range(12)))
    shutil.copytree(scenes("voc", 24), sftp.folder / "voc")
    write_files(tmp_path / "code", {"downloading.py": OBJECTIVE})
    monkeypatch.syspath_prepend(tmp_path / "code")
    monkeypatch.delitem(sys.modules, "downloading", raising=False)

    def sweep(secret):
        sftp.passwords.append(password := SFTP_PASSWORD.replace(SECRET, secret))
        root = f"sftp://me:{password}@{sftp.address}"
        trials = [{"model.options.urls": [f"{web.url}/{name}?sig={secret}"]} for name in "ab"]
        files["/sweep.yaml"] = yaml.safe_dump({"trials": trials})
        files["/recipe.yaml"] = yaml.safe_dump({"extends": "smoke", "probe.data": f"{root}/voc"})
        return virtex(
            *("sweep", f"{web.url}/sweep.yaml?sig={secret}", *QUICK),
            *("--recipe", f"{web.url.replace('//', f'//me:{password}@')}/recipe.yaml"),
            *("train.steps=1", "study.tasks=[]", "model.objective=downloading:Downloading"),
            *(f"datasets.captions={root}/photos", f"model.options.api_key={secret}"),
        )

    with proxy_for("http://127.0.0.1:1") as web:
        files = {"/a": "", "/b": ""}
        web.reply = lambda method, path, body: (200, files[path.partition("?")[0]].encode())
        first, renewed = sweep(SECRET), sweep(f"{SECRET}-renewed")
    assert ("GET", f"/b?sig={SECRET}") in web.requests
    assert renewed.json["name"] == first.json["name"]
    assert [trial["status"] for trial in renewed.json["trials"]] == ["cached"] * 2
    later = virtex("sync"), virtex("status", "--json"), virtex("report", "--out", home / "report")
    assert [each.status for each in later] == [0] * 3
    assert_no_secret(home, first, renewed, *later)


def test_secrets_that_an_earlier_release_stored_are_not_passed_on(virtex, home, pretrained):
    stored = shutil.copytree(pretrained.storage / "runs/base", home / "runs/old")
    url = f"https://me:{SECRET}@host/voc?sig={SECRET}"
    record, config = json.loads((stored / "run.json").read_text()), stored / "config.yaml"
    record["settings"]["probe.data"] = record["about"]["backbone_label"] = url
    (stored / "run.json").write_text(json.dumps(record | {"uid": "old"}))
    config.write_text(config.read_text().replace("captions: null", f"captions: {url}"))
    assert SECRET in config.read_text()

    later = virtex("sync"), virtex("status", "--json"), virtex("report", "--out", home / "report")
    assert [each.status for each in later] == [0] * 3
    assert list((home / "mlflow-artifacts").rglob("config.yaml"))
    assert_no_secret(home, *later, but=(stored / "run.json", config))


@pytest.mark.slow
def test_a_storage_with_a_password_serves_pretraining_and_transfer(sftp, scenes, tmp_path):
    virtex = Virtex(f"{sftp.url}/store")
    trained = virtex(
        "pretrain", *QUICK, "--name", "r", "train.steps=1", f"data.cache_dir={tmp_path}/c"
    )
    scored = virtex("transfer", "voc07", *QUICK, "--backbone", "r", "--data", scenes("voc", 24))
    assert trained.json and folder(virtex, scored.json["name"]).result()
    assert_no_secret(sftp.folder, trained, scored)


@pytest.mark.parametrize(
    "arguments",
    [
        ("status", "{}"),
        ("pretrain", "--recipe", "smoke", "{}"),
        ("pretrain", "--recipe", "smoke", "train.steps={}"),
        ("pretrain", "--recipe", "smoke", "--name", "{}"),
        ("run", "--recipe", "smoke", "study.baselines=[random, {}]"),
        ("export", "{}", "out.pth"),
        ("score", "{}", "{}"),
    ],
)
def test_an_error_does_not_repeat_a_secret(virtex, arguments):
    with proxy_for("http://127.0.0.1:1") as web:
        web.reply = lambda method, path, body: (403, b"")
        url = f"{web.url.replace('//', f'//me:{SFTP_PASSWORD}@')}/a?sig={SECRET}"
        assert SECRET not in virtex(*(each.format(url) for each in arguments)).refusal
