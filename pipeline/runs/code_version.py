"""Which code made a run."""

import subprocess
from contextlib import suppress
from pathlib import Path

import pipeline
from pipeline.digests import file_checksum, fingerprint


def code_version() -> str:
    """The source's own hash comes too: a Ray job's upload has no .git, and edits have no commit."""
    package = Path(pipeline.__file__).parent
    sources = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".yaml"))
    version = f"{pipeline.__version__}+src.{fingerprint(list(map(file_checksum, sources)))[:8]}"
    if (package.parent / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "-C", str(package), "rev-parse", "--short=10", "HEAD"]
            commit = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            version += f".git.{commit.strip()}"
    return version
