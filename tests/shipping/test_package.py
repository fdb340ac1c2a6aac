import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.command import REPOSITORY


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        REPOSITORY / "pipeline",
        source / "pipeline",
        ignore=shutil.ignore_patterns("__pycache__", ".*"),
    )
    shutil.copy(REPOSITORY / "virtex_mlflow.py", source)
    expected = {str(f.relative_to(source)) for f in source.rglob("*") if f.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, source)
    build = f"from setuptools.build_meta import build_wheel; build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == expected and "pipeline/recipes/paper.yaml" in packed


def test_help_imports_none_of_the_libraries_that_take_seconds():
    command = [sys.executable, "-X", "importtime", "-m", "pipeline.cli", "--help"]
    finished = subprocess.run(command, cwd=REPOSITORY, check=True, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "doctor" in finished.stdout and "argparse" in imported
    assert not imported & {"torch", "ray", "mlflow", "sklearn", "numpy", "pyarrow", "s3fs"}


@pytest.mark.parametrize("first", ["pyarrow", "onnxruntime", "ray", "tokenizers"])
def test_torch_can_be_imported_after_a_library_with_compiled_code(first):
    subprocess.run([sys.executable, "-c", f"import {first}, torch, sqlite3"], check=True)
