"""Stand-ins on loopback for Google Cloud Storage, Azure Blob Storage and an SFTP server."""

import asyncio
import base64
import functools
import os
import secrets
import shutil
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.servers import BUCKET, free_port, serving

EMULATORS = Path(sys.prefix) / "emulators"
"""`make test-slow` installs them here."""
SFTP_PASSWORD = "p@ss/hunter2:#1 x"

# The emulator ignores the condition of a create-if-absent write, which Google honours.
_GCS_EMULATOR = """
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects

def upload(request, response, storage, unconditional=objects._multipart_upload):
    if request.query.get("ifGenerationMatch") == ["0"]:
        try:
            storage.get_file_obj(request.params["bucket_name"], request.data["meta"]["name"])
            response.status = objects.HTTPStatus.PRECONDITION_FAILED
            return
        except NotFound:
            pass
    unconditional(request, response, storage)

objects._multipart_upload = upload
from gcp_storage_emulator.__main__ import main
main()
"""

_outside = None
"""The hosts that were refused, while `only_loopback` is active."""


def _refuse_other_hosts(event, arguments):
    if _outside is None or event not in ("socket.connect", "socket.getaddrinfo"):
        return
    address = arguments[1] if event == "socket.connect" else arguments
    if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1", "localhost", None):
        _outside.append(address[0])
        raise PermissionError(f"{address[0]} is not loopback")


sys.addaudithook(_refuse_other_hosts)


@contextmanager
def only_loopback():
    """Fails if this process looks up or calls another host, such as a cloud's metadata address."""
    global _outside
    _outside = refused = []
    try:
        yield
    finally:
        _outside = None
    assert not refused


@contextmanager
def environment(**variables):
    """Sets the variables, in place of the developer's own credentials for the clouds."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AZURE_", "GOOGLE_", "GCE_", "DATABRICKS_")):
                patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, value)
        yield


@contextmanager
def gcs(folder):
    """Yields the emulator's address, and serves `gs://virtex`."""
    pytest.importorskip("gcsfs", reason="gcsfs is not installed; `make env` adds it")
    if not (EMULATORS / "python/gcp_storage_emulator").is_dir():
        pytest.skip("gcp-storage-emulator is not installed; `make test-slow` takes it from PyPI")
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-c", _GCS_EMULATOR, "start", "--host", "127.0.0.1", "--port", port]
    command += ["--in-memory", "--quiet", "--default-bucket", BUCKET]
    with serving(command, url, folder / "gcs.log", {"PYTHONPATH": str(EMULATORS / "python")}):
        yield url


@contextmanager
def azurite(folder):
    """Yields the emulator's address and its connection string, and serves `az://virtex`."""
    pytest.importorskip("adlfs", reason="adlfs is not installed; `make env` adds it")
    from azure.storage.blob import BlobServiceClient

    program = shutil.which("azurite-blob", path=EMULATORS / "node_modules/.bin")
    if not ((program := program or shutil.which("azurite-blob")) and shutil.which("node")):
        pytest.skip("azurite is not installed; `make test-slow` takes it from npm, with Node.js")
    url, key = f"http://127.0.0.1:{(port := free_port())}", base64.b64encode(secrets.token_bytes())
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", port, "--silent"]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    connection = (
        f"DefaultEndpointsProtocol=http;AccountName=tests;AccountKey={key.decode()};"
        f"BlobEndpoint={url}/tests"
    )
    accounts = {"AZURITE_ACCOUNTS": f"tests:{key.decode()}"}
    with serving(command, url, folder / "azurite.log", accounts, any_status=True):
        BlobServiceClient.from_connection_string(connection).create_container(BUCKET)
        yield url, connection


@functools.cache
def _host_keys():
    import asyncssh

    return [asyncssh.generate_private_key(kind) for kind in ("ssh-ed25519", "ecdsa-sha2-nistp256")]


class SftpServer:
    """asyncssh's server, in a thread. It serves `folder` as its root, to the user "me".

    The tests' own home folder lists it as a known host, by the key that a client likes least.
    """

    def __init__(self, folder):
        pytest.importorskip("paramiko", reason="paramiko is not installed; `make env` adds it")
        asyncssh = pytest.importorskip("asyncssh", reason="`make env` adds asyncssh")
        self.folder, self.passwords, self._connections = folder, [SFTP_PASSWORD], []
        self.logins, outer = 0, self

        class Login(asyncssh.SSHServer):
            def connection_made(self, connection):
                outer._connections.append(connection)

            def password_auth_supported(self):
                return True

            def validate_password(self, user, password):
                outer.logins += 1
                return user == "me" and password in outer.passwords

        async def listen():
            return await asyncssh.create_server(
                Login,
                "127.0.0.1",
                0,
                server_host_keys=_host_keys(),
                sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(folder)),
                gss_host=None,
            )

        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(listen())
        self.address = f"127.0.0.1:{self._server.get_port()}"
        self.url = f"sftp://me:{SFTP_PASSWORD}@{self.address}"
        (Path.home() / ".ssh").mkdir(exist_ok=True)
        with (Path.home() / ".ssh/known_hosts").open("ab") as known:
            host = f"[127.0.0.1]:{self._server.get_port()} "
            known.write(host.encode() + _host_keys()[-1].export_public_key())
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def drop_connections(self):
        while self._connections:
            self._loop.call_soon_threadsafe(self._connections.pop().abort)

    def close(self):
        self.drop_connections()
        self._loop.call_soon_threadsafe(self._server.close)
