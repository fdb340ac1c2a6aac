"""Opens the fsspec file system of a URL, with the options that each kind of storage needs."""

import copy
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import fsspec
import fsspec.asyn

from pipeline.errors import UsageError

S3 = ("s3", "s3a")
GCS = ("gs", "gcs")
AZURE = ("az", "abfs", "abfss")
SFTP = ("sftp", "ssh")
HTTP = ("http", "https")

ENVIRONMENT_PREFIXES = (
    *("AWS_", "AZURE_", "GOOGLE_", "GCSFS_", "GCE_", "CLOUDSDK_", "HF_", "FSSPEC_"),
    *("STORAGE_EMULATOR_HOST", "NO_GCE_CHECK"),
)
"""The environment variables that hold a storage's endpoint and credentials start with these."""

_EXTRAS = {GCS: "gcs", AZURE: "azure", SFTP: "sftp"}
_WHAT_TO_CHECK = {
    GCS: "that the bucket exists, and the credentials (GOOGLE_APPLICATION_CREDENTIALS)",
    AZURE: "that the container exists, and the account and credentials "
    "(AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME with a key or an identity)",
    SFTP: "the host, the path, and the SSH key or the password (FSSPEC_SFTP_PASSWORD)",
    HTTP: "the address, and whether its password or signature has expired",
    ("hf",): "the repository's name, and HF_TOKEN",
}


def protocol_of(url: str) -> str:
    """Returns the protocol that a URL starts with, or "file" for a path."""
    return url.partition("://")[0] if "://" in url else "file"


def access_remedy(url: str) -> str:
    """Returns a sentence that says what to check if a remote URL cannot be reached."""
    protocol = protocol_of(url.rpartition("::")[2])
    usual = "that the bucket exists, the endpoint (AWS_ENDPOINT_URL for S3) and the credentials"
    return f"Check {next((v for k, v in _WHAT_TO_CHECK.items() if protocol in k), usual)}."


@contextmanager
def options_from_environment() -> Iterator[None]:
    """Applies the `FSSPEC_` variables inside the block. fsspec reads them only at its import."""
    options = fsspec.config.conf
    before = copy.deepcopy(options)
    fsspec.config.set_conf_env(options)
    try:
        yield
    finally:
        options.clear()
        options.update(before)


def open_filesystem(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Returns the file system of a URL, and the path within it."""
    return _open_in_process(url, os.getpid())


@functools.cache
def _open_in_process(url: str, process: int) -> tuple[fsspec.AbstractFileSystem, str]:
    """Opens a file system once per process, because a client does not survive a fork."""
    protocol = protocol_of(url)
    try:
        if protocol in SFTP:
            from pipeline.io.sftp import open_sftp

            return open_sftp(url)
        os.environ.setdefault("GCSFS_NO_TELEMETRY", "true")  # it asks Google's metadata address
        fs, root = fsspec.core.url_to_fs(url, **_options(url))
    except (ValueError, ImportError) as error:
        extra = next((name for kind, name in _EXTRAS.items() if protocol in kind), None)
        if extra and isinstance(error, ImportError):
            remedy = f"Run `pip install 'virtex-pipeline[{extra}]'` on every node."
        else:
            remedy = access_remedy(url) if extra else "Use a folder or an fsspec URL."
        raise UsageError(f"Cannot open {url}: {str(error).rstrip('.!')}. {remedy}") from error
    # A library's retries multiply with ours. A few quick ones save a large file's other parts.
    if protocol in S3:
        fs.retries = 1
    elif protocol in AZURE:  # its pauses of 15 s and more would let a lease go stale
        with suppress(AttributeError):  # adlfs has no option for them
            policy = fs.service_client._config.retry_policy
            policy.initial_backoff = policy.increment_base = policy.random_jitter_range = 0
    return fs, root


def _options(url: str) -> dict[str, Any]:
    """Returns our options for a URL's file system. Those in fsspec's own config are kept."""
    protocol, protocols = protocol_of(url), [protocol_of(part) for part in url.split("::")]
    # Other processes write here too, so a remembered listing would be stale.
    options: dict[str, Any] = {"use_listings_cache": False}
    configured = fsspec.config.conf
    if protocol in S3:
        retries = {"mode": os.environ.get("AWS_RETRY_MODE", "standard")}
        given = configured.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"retries": retries} | given
    for chained in set(protocols[1:]) & set(SFTP):  # as in simplecache::sftp://
        from pipeline.io.sftp import KnownHosts

        options[chained] = {"host_key_policy": KnownHosts()}
    emulated = os.environ.get("STORAGE_EMULATOR_HOST", "").startswith("http://")
    if protocol in GCS and emulated and not any("token" in configured.get(p, {}) for p in GCS):
        options["token"] = "anon"  # or gcsfs would ask Google's metadata address for credentials
    return options


def read_s3_file(fs: Any, path: str) -> bytes:
    """Returns a whole S3 file. A small one takes one request, and a large one comes in parts.

    s3fs's `cat_file` first asks for the size, which doubles the requests for a small file.
    """

    bucket, key, version = fs.split_path(path)
    options = fs.req_kw | ({"VersionId": version} if version else {})
    response = fs.call_s3("get_object", Bucket=bucket, Key=key, **options)
    try:
        if response.get("ContentLength", 0) <= fs.default_block_size:
            return bytes(fsspec.asyn.sync(fs.loop, response["Body"].read))
    finally:
        fs.loop.call_soon_threadsafe(response["Body"].close)
    return bytes(fs.cat_file(path))
