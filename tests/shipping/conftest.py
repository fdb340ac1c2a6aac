import os
import shutil
import subprocess

import pytest

from tests.support.command import REPOSITORY
from tests.support.servers import BIN


@pytest.fixture(scope="session")
def program():
    """`program("kustomize", "build", ...)` runs it in the repository, or skips the test."""
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"

    def run(name, *arguments, env=None, check=True):
        if not shutil.which(name, path=path):
            pytest.skip(f"{name} is not installed; `make env` takes it from conda-forge")
        finished = subprocess.run(
            [name, *arguments],
            cwd=REPOSITORY,
            env=os.environ | {"PATH": path} | (env or {}),
            capture_output=True,
            text=True,
        )
        assert not (check and finished.returncode), finished.stdout + finished.stderr
        return finished

    return run
