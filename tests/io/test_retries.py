"""Each library's own errors, from a real client that meets a failing server on loopback."""

import json
import os
import sys
import uuid
from datetime import UTC, datetime, timedelta

import fsspec
import pytest

from pipeline.io import retries
from pipeline.io.storage import Location
from pipeline.runs.lease import lease
from tests.support import clouds
from tests.support.command import Virtex
from tests.support.proxy import proxy_for

CONFLICT = b"<Error><Code>ConditionalRequestConflict</Code><Message>Try again</Message></Error>"


def replies(proxy, reply, times, only=lambda method, path: True):
    """Answers so many requests with `reply`. Returns the list of the replies that are left."""
    left = [reply] * times
    proxy.reply = lambda method, path, body: left.pop() if left and only(method, path) else None
    return left


def new_place(protocol):
    fsspec.get_filesystem_class(protocol).clear_instance_cache()
    return Location.parse(f"{protocol}://virtex/{uuid.uuid4().hex}")


@pytest.fixture
def s3(bucket, monkeypatch):
    with proxy_for(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy, new_place("s3")
    fsspec.get_filesystem_class("s3").clear_instance_cache()


@pytest.mark.cluster
def test_a_conflict_between_conditional_writes_on_s3_is_decided_by_a_retry(s3):
    proxy, place = s3
    left = replies(proxy, (409, CONFLICT), 2, lambda method, path: method == "PUT")
    with lease(place, "it"):
        assert not left and place.names() == ["lease-1.json"]


@pytest.mark.cluster
def test_losing_the_race_to_a_file_that_is_gone_again_is_still_losing(s3):
    proxy, place = s3
    refusal = b"<Error><Code>PreconditionFailed</Code><Message>No</Message></Error>"
    replies(proxy, (412, refusal), 1)
    with pytest.raises(FileExistsError):
        (place / "file").create(b"mine")


@pytest.mark.cluster
def test_a_small_s3_read_is_one_request_and_a_large_one_comes_in_parts(s3, monkeypatch):
    proxy, place = s3
    monkeypatch.setattr(place.fs, "default_block_size", 1000)
    for size, requests in [(0, ["GET"]), (1000, ["GET"]), (3500, [*["GET"] * 5, "HEAD"])]:
        (place / "file").write_bytes(content := os.urandom(size))
        proxy.requests.clear()
        assert (place / "file").read_bytes() == content
        assert sorted(method for method, _ in proxy.requests) == requests


@pytest.mark.cluster
def test_a_failed_refresh_of_aws_credentials_is_retried(s3, tmp_path, monkeypatch):
    _, place = s3
    credentials = {
        "Version": 1,
        "AccessKeyId": os.environ["AWS_ACCESS_KEY_ID"],
        "SecretAccessKey": os.environ["AWS_SECRET_ACCESS_KEY"],
        "Expiration": (datetime.now(UTC) + timedelta(minutes=5)).isoformat(),  # due for a refresh
    }
    (tmp_path / "credentials").write_text(json.dumps(credentials))
    (tmp_path / "fetch").write_text(f"cd {tmp_path}; ! rm fail 2>/dev/null && cat credentials")
    (tmp_path / "config").write_text(f"[default]\ncredential_process = sh {tmp_path}/fetch")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    (place / "file").write_bytes(b"1")
    (tmp_path / "fail").touch()
    assert (place / "file").read_bytes() == b"1" and not (tmp_path / "fail").exists()


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hugging_face_hub_is_retried(status, monkeypatch):
    name = f"me/{uuid.uuid4().hex}"
    listing = [{"type": "file", "path": "0.tar", "size": 3, "oid": "0" * 40}]
    left = [(status, b"{}")] * 2

    def hub(method, path, body):
        answer = listing if "/tree/" in path else {"id": name}
        return left.pop() if left else (200, json.dumps(answer).encode())

    with proxy_for("http://127.0.0.1:1") as server:
        server.reply = hub
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.url, "token": False})
        assert Location.parse(f"hf://datasets/{name}").names() == ["0.tar"] and not left


@pytest.mark.slow
@pytest.mark.cluster
@pytest.mark.parametrize("fault", ["busy", "down"])
def test_every_operation_outlasts_a_fault_of_azure(azurite, fault, tmp_path):
    url, connection = azurite
    with (
        proxy_for(url) as proxy,
        clouds.environment(AZURE_STORAGE_CONNECTION_STRING=connection.replace(url, proxy.url)),
    ):
        place = new_place("az")
        file = place / "file"
        for operation, expected in [
            (lambda: file.write_bytes(b"12"), None),
            (file.read_bytes, b"12"),
            (file.is_file, True),
            (lambda: file.download(tmp_path / "file"), None),
            (lambda: (place / "copy").upload(tmp_path / "file"), None),
            (file.delete, None),
            (place.names, ["copy"]),
            (place.files, {"copy": 2}),
            (lambda: file.create(b"mine"), None),
        ]:
            proxy.injected.clear()
            proxy.fail(fault, times=10)  # more than Azure's library tries by itself
            assert operation() == expected and len(proxy.injected) == 10


@pytest.mark.slow
@pytest.mark.cluster
def test_a_wrong_azure_key_is_refused_with_the_remedy(azurite):
    wrong = azurite[1].replace("AccountKey=", "AccountKey=AAAA")
    with clouds.environment(AZURE_STORAGE_CONNECTION_STRING=wrong):
        assert "AZURE_STORAGE_CONNECTION_STRING" in Virtex(new_place("az"))("status").refusal


def test_a_failed_refresh_of_google_credentials_is_retried():
    gcsfs = pytest.importorskip("gcsfs.credentials")
    from google.oauth2.credentials import Credentials

    with proxy_for("http://127.0.0.1:1") as server:
        answers = [(200, b'{"access_token": "new", "expires_in": 3600}'), (404, b"{}")]
        server.reply = lambda *_: answers.pop()
        expired = Credentials(None, "refresh", None, server.url, "client", "secret")
        credentials = gcsfs.GoogleCredentials("", "read_only", expired)
        retries.with_retries(credentials.maybe_refresh, server.url, "file")
    assert expired.token == "new"


def test_a_failed_refresh_of_azure_credentials_is_retried(monkeypatch):
    identity = pytest.importorskip("azure.identity")
    with proxy_for("http://127.0.0.1:1") as server:
        token = {
            "access_token": "new",
            "expires_on": 2**32,
            "resource": "r",
            "token_type": "Bearer",
        }
        answers = [(200, json.dumps(token).encode()), (400, b'{"error": "unavailable"}')]
        server.reply = lambda *_: answers.pop()
        with clouds.environment(IDENTITY_ENDPOINT=server.url, IDENTITY_HEADER="tests"):
            credential = identity.ManagedIdentityCredential()
            fetched = retries.with_retries(
                lambda: credential.get_token("r/.default"), server.url, "file"
            )
    assert fetched.token == "new"


def test_a_missing_library_is_refused_with_the_extra_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "paramiko", None)
    monkeypatch.delitem(sys.modules, "pipeline.io.sftp", raising=False)
    assert "virtex-pipeline[sftp]" in Virtex("sftp://127.0.0.1:1/store")("status").refusal
