"""Adds to fsspec's SFTP what a storage needs: known hosts, atomic writes, threads, reconnection."""

import functools
import io
import logging
import os
import posixpath
import threading
import uuid
from contextlib import suppress
from typing import IO, Any
from urllib.parse import unquote, urlsplit

import fsspec
import paramiko
from fsspec.implementations.sftp import HOST_KEY_POLICIES, SFTPFileSystem

from pipeline.errors import UsageError

MAX_CONNECTIONS = 8
"""By default, OpenSSH starts to refuse logins when ten are under way."""
TIMEOUT_SECONDS = 60.0

_POLICY_VARIABLE = "FSSPEC_SFTP_HOST_KEY_POLICY"
_KEY_TYPES_BEFORE_RSA = ("ssh-ed25519", *(f"ecdsa-sha2-nistp{bits}" for bits in (256, 384, 521)))

_pools: dict[str, "ConnectionPool"] = {}
logging.getLogger("paramiko").addHandler(logging.NullHandler())  # it logs what it also raises


def open_sftp(url: str) -> tuple["ConnectionPool", str]:
    """Returns the file system of an `sftp://` URL, and the absolute path within it."""
    protocol, _, rest = url.partition("://")
    server, _, path = rest.partition("/")
    parts = urlsplit(f"{protocol}://{server}")
    if not parts.hostname:
        raise ValueError("it names no host")
    options = _configured() | {"host": parts.hostname}
    for name, given in (("username", parts.username), ("password", parts.password)):
        if given or name in options:  # fsspec reads digits in the environment as a number
            options[name] = unquote(given) if given else str(options[name])
    if parts.port:
        options["port"] = parts.port
    pool = _pools.setdefault(repr((os.getpid(), options)), ConnectionPool(options))
    return pool, f"/{path.rstrip('/')}"


def _configured() -> dict[str, Any]:
    """Returns the SFTP options in fsspec's config, which has the `FSSPEC_SFTP_` variables."""
    return dict(fsspec.config.conf.get("sftp", {}) | fsspec.config.conf.get("ssh", {}))


class KnownHosts(paramiko.MissingHostKeyPolicy):
    """Checks a server's key against `~/.ssh/known_hosts`, which fsspec does not read."""

    def __init__(self, policy: str | None = None) -> None:
        """`policy` is fsspec's name for what happens to a host that the file does not list."""
        policy = policy or _configured().get("host_key_policy", "reject")
        if policy not in HOST_KEY_POLICIES:
            raise UsageError(f'{_POLICY_VARIABLE} is "{policy}". Set it to reject or auto_add.')
        self.policy, self.keys = policy, paramiko.HostKeys()
        with suppress(FileNotFoundError):
            self.keys.load(os.path.expanduser("~/.ssh/known_hosts"))

    def missing_host_key(self, client: Any, hostname: str, key: paramiko.PKey) -> None:
        """Raises UsageError unless the key is trusted. paramiko calls this before it logs in."""
        if self.keys.check(hostname, key):
            return
        if self.keys.lookup(hostname):
            raise UsageError(
                f"The host key of {hostname} differs from the one in ~/.ssh/known_hosts. If the "
                "server's key has really changed, replace that line."
            )
        if self.policy == "reject":
            raise UsageError(
                f"{hostname} is not in ~/.ssh/known_hosts. On every node, connect once with `ssh` "
                f"and check that the fingerprint is {key.fingerprint}. To accept any unknown host, "
                f"set {_POLICY_VARIABLE}=auto_add."
            )
        HOST_KEY_POLICIES[self.policy]().missing_host_key(client, hostname, key)

    def unlisted_key_types(self, host: str, port: int) -> list[str]:
        """Returns the types of key that a known host must not use, since the file lacks them."""
        listed = self.keys.lookup(host if port == 22 else f"[{host}]:{port}")
        return [kind for kind in _KEY_TYPES_BEFORE_RSA if listed and kind not in listed]


class ConnectionPool:
    """Stands for one server's file system. Each call of a method borrows a connection.

    A connection serves one thread at a time. One that has failed is closed, and not used again.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._idle: list[_Connection] = []
        self._slots = threading.Semaphore(MAX_CONNECTIONS)

    def __getattr__(self, method: str) -> Any:
        getattr(_Connection, method)  # raises for a name that a file system does not have
        return functools.partial(self._call, method)

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Calls a method of the file system. Raises ConnectionError if a retry may succeed."""
        with self._slots:
            fs = None
            try:
                fs = self._borrow()
                result = getattr(fs, method)(*arguments, **keywords)
            except paramiko.AuthenticationException as error:
                raise PermissionError(str(error)) from None
            except BaseException as error:
                lost = isinstance(error, OSError) and not (fs and fs.is_open())
                if fs and isinstance(error, FileNotFoundError | PermissionError):
                    self._idle.append(fs)
                elif fs:  # it may still have answers to deliver
                    fs.client.close()
                if lost or isinstance(error, paramiko.SSHException | EOFError):
                    raise ConnectionError(str(error) or "The connection was closed") from error
                raise
            self._idle.append(fs)
            return result

    def _borrow(self) -> "_Connection":
        """Returns an idle connection that is still open, or else a new one."""
        with suppress(IndexError):
            while not (fs := self._idle.pop()).is_open():
                fs.client.close()
            return fs
        return _Connection(**self._options)


class _Connection(SFTPFileSystem):
    """fsspec's SFTP file system, with atomic writes and with links that work as on a disk."""

    cachable = False

    def __init__(self, host: str, host_key_policy: str = "reject", **login: Any) -> None:
        known = KnownHosts(host_key_policy)
        unlisted = {"keys": known.unlisted_key_types(host, login.get("port", 22))}
        login = {"timeout": TIMEOUT_SECONDS, "disabled_algorithms": unlisted} | login
        try:
            super().__init__(host, host_key_policy=known, **login)
        except BaseException:
            self.client.close()
            raise
        self.ftp.get_channel().settimeout(TIMEOUT_SECONDS)

    def is_open(self) -> bool:
        """True if the connection is still up."""
        channel = self.ftp.get_channel()
        return not channel.closed and bool(channel.get_transport().is_active())

    def ls(self, path: str, detail: bool = False) -> list[Any]:
        """Lists a folder. A link has `islink`, and the details of what it points to."""
        entries: list[Any] = super().ls(path, detail)
        for link in (each for each in entries if detail and each["type"] == "link"):
            link |= {"type": "file", "islink": True}
            with suppress(FileNotFoundError):  # a broken link is listed as a file
                link |= self.info(link["name"])
        return entries

    def cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        """Returns a file's bytes, or a range of them, without a round trip for each 32 kB."""
        with self.open(path) as file:
            start, end, _ = slice(start, end).indices(file.stat().st_size)
            return b"".join(file.readv([(start, end - start)])) if start < end else b""

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite") -> None:
        """Replaces a file. With the mode "create", the server refuses a file that exists."""
        if mode != "create":
            return self._replace(path, io.BytesIO(value))
        self._make_folder(posixpath.dirname(path))
        with self.open(path, "wxb") as file:
            file.write(value)

    def put_file(self, lpath: str, rpath: str) -> None:
        """Replaces a file with a local one."""
        with open(lpath, "rb") as content:
            self._replace(rpath, content)

    def rm_file(self, path: str) -> None:
        """Deletes a file or a link, also a link to a folder."""
        self.ftp.remove(path)

    def _replace(self, path: str, content: IO[bytes]) -> None:
        """Uploads under a temporary name and then renames, so that no reader sees a part."""
        self._make_folder(folder := posixpath.dirname(path))
        partial = posixpath.join(folder, f".{uuid.uuid4().hex}.partial")
        self.ftp.putfo(content, partial)
        self.mv(partial, path)

    def _make_folder(self, path: str) -> None:
        """Creates a folder and its parents. Unlike `makedirs`, it allows others to do the same."""
        try:
            self.info(path)
        except FileNotFoundError:
            self._make_folder(posixpath.dirname(path))
            try:
                self.ftp.mkdir(path)
            except PermissionError:
                raise
            except OSError:
                self.info(path)  # raises unless another process has just created it
