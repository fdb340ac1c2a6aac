"""SPICE, which needs Java and two files of Stanford CoreNLP. Nothing is downloaded here."""

import shutil
import subprocess
from pathlib import Path

from pycocoevalcap.spice import get_stanford_models
from pycocoevalcap.spice.spice import Spice

from pipeline.errors import PipelineError, UsageError


def corenlp_jars() -> list[Path]:
    folder = Path(get_stanford_models.SPICEDIR) / get_stanford_models.SPICELIB
    return [folder / f"{get_stanford_models.JAR}{part}.jar" for part in ("", "-models")]


def require_spice() -> None:
    missing = []
    if not shutil.which("java"):
        missing.append("Java is not on the PATH: install Java 8.")
    if absent := [jar for jar in corenlp_jars() if not jar.is_file()]:
        missing.append(
            f"{absent[0].parent} lacks {' and '.join(jar.name for jar in absent)}: put them there, "
            "or download them with `python -m pycocoevalcap.spice.get_stanford_models`."
        )
    if missing:
        raise UsageError(f"SPICE cannot run. {' '.join(missing)} Or leave out --spice.")


def spice_score(references: dict[str, list[str]], candidates: dict[str, list[str]]) -> float:
    require_spice()  # or pycocoevalcap would start the download itself
    try:
        return float(Spice().compute_score(references, candidates)[0])
    except (subprocess.CalledProcessError, OSError) as error:
        raise PipelineError(
            f"SPICE failed: {error} It needs Java 8 first on the PATH, up to 8 GB of memory, and "
            f"permission to write in {corenlp_jars()[0].parent.parent}."
        ) from error
