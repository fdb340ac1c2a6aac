import fsspec
import pytest

from pipeline.errors import UsageError
from pipeline.io import retries
from pipeline.io.storage import Location
from tests.support.command import Virtex
from tests.support.servers import free_port


def test_a_dropped_connection_is_made_again(sftp):
    place = Location.parse(f"{sftp.url}/store")
    for operation, expected in [
        (lambda: (place / "a/file").write_bytes(b"1"), None),
        ((place / "a/file").read_bytes, b"1"),
        (place.files, {"a/file": 1}),
        (place.names, ["a"]),
    ]:
        assert operation() == expected
        sftp.drop_connections()


def test_linked_folders_are_read_but_not_deleted(sftp):
    place = Location.parse(sftp.url)
    (place / "photos/a.jpg").write_bytes(b"1")
    (sftp.folder / "data").mkdir()
    (sftp.folder / "data/train").symlink_to("../photos")
    assert (place / "data").files() == {"train/a.jpg": 1}
    (place / "data").delete_folder()
    assert place.files() == {"photos/a.jpg": 1}


def test_a_wrong_password_or_port_is_refused_with_the_remedy(sftp, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_CONTACT_SECONDS", 0.2)
    for address, reason in [(sftp.address, "Authentication"), (f"127.0.0.1:{free_port()}", "port")]:
        refusal = Virtex(f"sftp://me:hunter3@{address}/store")("status").refusal
        assert reason in refusal and "FSSPEC_SFTP_PASSWORD" in refusal and "hunter3" not in refusal


def test_a_host_whose_key_has_changed_is_refused(sftp, tmp_path, monkeypatch):
    import paramiko

    known, (host, port) = paramiko.HostKeys(), sftp.address.split(":")
    known.add(f"[{host}]:{port}", "ecdsa-sha2-nistp256", paramiko.ECDSAKey.generate())
    (tmp_path / ".ssh").mkdir()
    known.save(tmp_path / ".ssh/known_hosts")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setitem(fsspec.config.conf, "sftp", {"host_key_policy": "auto_add"})
    assert "known_hosts" in Virtex(sftp.url)("status").refusal and not sftp.logins


def test_an_unknown_host_gets_no_password_unless_the_user_allows_it(sftp, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "known_hosts" in Virtex(f"{sftp.url}/a")("status").refusal
    with pytest.raises(UsageError, match="known_hosts"):
        Location.parse(f"simplecache::sftp://me:x@{sftp.address}/a").names()
    monkeypatch.setitem(fsspec.config.conf, "sftp", {"host_key_policy": "rejcet"})
    assert "rejcet" in Virtex(f"{sftp.url}/b")("status").refusal and not sftp.logins
    monkeypatch.setitem(fsspec.config.conf, "sftp", {"host_key_policy": "auto_add"})
    assert Virtex(f"{sftp.url}/c")("status").status == 0
