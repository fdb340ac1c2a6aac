"""Checkpoints: `step-N.safetensors`, which exists once its small `step-N.json` does."""

import logging
import re
from dataclasses import dataclass
from typing import Any

import safetensors.torch
from torch import Tensor

from pipeline.errors import PipelineError, UsageError
from pipeline.storage import Location, checksum

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    step: int
    tensors: dict[str, Tensor]
    state: dict[str, Any]
    """What is not a tensor."""


class Checkpoints:
    def __init__(self, folder: Location) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        return self._steps_with("json")

    def save(self, checkpoint: Checkpoint) -> None:
        content = safetensors.torch.save(checkpoint.tensors)
        self._file(checkpoint.step, "safetensors").write_bytes(content)
        self._file(checkpoint.step, "json").write_json(
            {
                "format_version": FORMAT_VERSION,
                "step": checkpoint.step,
                "sha256": checksum(content),
                "state": checkpoint.state,
            }
        )

    def load(self, step: int) -> Checkpoint:
        marker = self._file(step, "json").read_versioned(FORMAT_VERSION)
        file = self._file(step, "safetensors")
        content = file.read_bytes() if file.is_file() else b""
        if checksum(content) != marker["sha256"]:
            raise PipelineError(f"Checkpoint {file} is damaged: it fails its checksum.")
        return Checkpoint(step, safetensors.torch.load(content), marker["state"])

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return self.load(step)
            except UsageError:
                raise
            except PipelineError as damage:
                log.warning("%s Trying the checkpoint before it.", damage)
        if steps:
            raise PipelineError(
                f"Every checkpoint in {self.folder} is damaged. Restore one, or delete that "
                "folder to train again from the start."
            )
        return None

    def prune(self, newest: int, keep: int, best: int | None) -> None:
        """Steps past `newest` are damaged ones that a resume passed over."""
        kept = {*[step for step in self.steps() if step <= newest][-keep:], best}
        for ending in ("json", "safetensors"):
            for step in set(self._steps_with(ending)) - kept:
                self._file(step, ending).delete()

    def _steps_with(self, ending: str) -> list[int]:
        matches = (re.fullmatch(rf"step-(\d+)\.{ending}", name) for name in self.folder.names())
        return sorted(int(match[1]) for match in matches if match)

    def _file(self, step: int, ending: str) -> Location:
        return self.folder / f"step-{step:09d}.{ending}"
