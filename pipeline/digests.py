"""Checksums of bytes, and fingerprints of values."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(value: Any) -> str:
    """A stable identity for anything that JSON can hold."""
    return checksum(json.dumps(value, sort_keys=True).encode())[:16]
