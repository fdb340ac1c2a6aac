from dataclasses import replace

import pytest
import torch
from torch import nn

from pipeline.config import Config, OptimConfig, TrainConfig
from pipeline.errors import PipelineError
from pipeline.train.checkpoints import Checkpoints
from pipeline.train.loop import train
from pipeline.train.state import load_best
from pipeline.train.task import Evaluation, Task
from pipeline.train.world import World

CONFIG = Config(
    train=TrainConfig(batch_size=1, checkpoint_every=2, keep_checkpoints=1, log_every=1),
    optim=OptimConfig(
        lr=1, momentum=0, weight_decay=0, lookahead_steps=0, warmup=0, decay="milestones"
    ),
)
SCORES = {2: 10, 4: 30, 6: 20, 8: 30, 10: 5, 12: 25}


class StepCounter(nn.Module):
    """Its one weight equals the number of updates."""

    def __init__(self):
        super().__init__()
        self.steps = nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        return {"down": -self.steps * batch["slope"]}


def trained(run, patience=None, interrupt_at=None, slope=1.0, steps=12, config=CONFIG):
    def batch(step, slots):
        if step == interrupt_at:
            raise KeyboardInterrupt
        return {"count": torch.tensor(1.0), "slope": slope}

    probe = Evaluation(lambda step: {"probe": SCORES.get(step, 0)}, 2, "probe", patience)
    model = StepCounter()
    progress = train(Task(model, batch, steps, [probe]), config, run, World.single_process())
    load_best(model, progress, Checkpoints(run.checkpoints))
    return progress.step, model.steps.item()


def test_the_best_checkpoint_is_chosen_and_kept_beside_the_latest(run):
    assert trained(run) == (12, 4)
    assert Checkpoints(run.checkpoints).steps() == [4, 12]
    assert {row["step"]: row["probe"] for row in run.rows() if "probe" in row} == SCORES


@pytest.mark.parametrize(("least", "probed"), [(2, [2, 4, 6]), (6, [1, 2, 3, 4, 5, 6])])
def test_a_short_run_probes_at_least_so_often(run, least, probed):
    trained(
        run, steps=6, config=replace(CONFIG, train=replace(CONFIG.train, min_evaluations=least))
    )
    assert [row["step"] for row in run.rows() if "probe" in row] == probed


@pytest.mark.parametrize("interrupt_at", [None, 3, 5, 7, 9])
def test_patience_and_the_best_survive_a_resume(run, interrupt_at):
    if interrupt_at:
        with pytest.raises(KeyboardInterrupt):
            trained(run, 3, interrupt_at)
    assert trained(run, 3) == (10, 4)
    assert trained(run, 3) == (10, 4), "a run that ran out of patience stays ended"
    assert [row["step"] for row in run.rows()] == list(range(1, 11))


def test_a_stop_request_ends_the_run_at_its_next_probe(run):
    run.stop_request.write_bytes(b"")
    assert trained(run) == (2, 2)


def test_a_gradient_that_stays_infinite_stops_the_run(run):
    with pytest.raises(PipelineError, match=r"\b25 steps"):
        trained(run, slope=float("inf"), steps=100)
    assert Checkpoints(run.checkpoints).latest().tensors["model/steps"] == 0
