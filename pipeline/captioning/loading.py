"""A stored run as a captioner, or why it cannot be one."""

import torch

from pipeline.captioning.captioner import Captioner
from pipeline.data.tokenizer import Tokenizer
from pipeline.errors import UsageError, did_you_mean
from pipeline.model.objectives import OBJECTIVES, objective_named
from pipeline.model.objectives.bicaptioning import Bicaptioning
from pipeline.model.weights import load_model
from pipeline.recipes.keys import IMPORT, PRETRAIN
from pipeline.runs.folder import RunFolder, all_runs
from pipeline.storage import explained_access


def can_generate(objective: str) -> bool:
    return issubclass(objective_named(objective), Bicaptioning)


def require_generating(objective: str, run_name: str) -> None:
    if not can_generate(objective):
        raise UsageError(
            f'Run "{run_name}" has the objective {objective}, which cannot generate captions. '
            f"Use a run of {' or '.join(filter(can_generate, OBJECTIVES))}."
        )


def require_captioner(run: RunFolder) -> None:
    """Says why a run cannot caption, before anything large is read."""
    with explained_access(run.storage, "read the storage"):
        record = run.record()
    if not record:
        hint = did_you_mean(run.name, (each.name for each in all_runs(run.storage)))
        raise UsageError(
            f'There is no run "{run.name}" in {run.storage}.{hint} `virtex status` lists the runs.'
        )
    if record.task not in (PRETRAIN, IMPORT):
        raise UsageError(
            f'"{run.name}" is a run of {record.task}, which has no decoder and cannot generate '
            "captions. Name a pretraining run or an imported one."
        )
    require_generating(record.settings["model.objective"], run.name)
    if not run.result():
        raise UsageError(f'Run "{run.name}" has not finished. Repeat its command, or wait for it.')
    if record.task == IMPORT and "tokenizer" not in record.inputs:
        raise UsageError(
            f'Run "{run.name}" was imported without a tokenizer, so it serves as a backbone only. '
            "Import it again with --tokenizer FILE and another --name."
        )
    for file in (run.model, run.tokenizer):
        if not file.is_file():
            raise UsageError(f"{file} is missing. Restore it, or use another run.")


def load_captioner(run: RunFolder, device: torch.device) -> Captioner:
    model, _ = load_model(run.model)
    assert isinstance(model, Bicaptioning)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Captioner(model, Tokenizer(run.tokenizer.read_bytes()))
