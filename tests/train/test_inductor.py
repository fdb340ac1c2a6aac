"""`train.compile=auto` with the real Inductor, on a CPU."""

import pytest
import torch
from torch._dynamo.utils import counters

from pipeline.pretrain.sample import CorpusSample
from pipeline.train import auto_compile, trial
from pipeline.train.loop import train
from tests.support.small_pretraining import ADAPTED_VIT, small_pretraining


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "own"),
    [
        ("paper", {}),  # Inductor reorders the dropouts of its two decoders
        ("adapt", ADAPTED_VIT),
        ("adapt", ADAPTED_VIT | {"adapt.cache_gb": 0}),
    ],
)
def test_the_compiled_step_passes_the_trial_with_dropout_and_trains(
    pretrained, run, monkeypatch, recipe, own
):
    monkeypatch.setattr(auto_compile, "TRIAL_DEVICES", ("cpu",))
    monkeypatch.setattr(auto_compile, "MIN_PASSES", 0)
    monkeypatch.setattr(auto_compile, "MIN_EAGER_SECONDS", 0)
    monkeypatch.setattr(trial, "ROUNDS", 1)
    timed = trial.Trial._time  # on a CPU the eager step would win, so it gets a handicap
    monkeypatch.setattr(
        trial.Trial,
        "_time",
        lambda self, batches: (
            timed(self, batches) + 100 * (self.train_step.forward.mode == "eager")
        ),
    )
    settings = {
        "data.jitter": 0,
        "train.cuda_graphs": False,
        "train.precision": "auto",
        "train.log_every": 1,
    }
    pretraining = small_pretraining(pretrained, recipe, settings | own)
    if recipe == "adapt":
        sample = CorpusSample.of(pretraining.corpus, pretraining.config)
        pretraining.adapt(pretraining.copy_of_backbone(), sample, None)
    counters.clear()
    state = train(pretraining.task(), pretraining.config, run, pretraining.world)

    choice = run.compilation.read_json()
    assert choice["mode"] == "compiled" and not choice["attempts"]["compiled"]["problem"], choice
    assert counters["inductor"]["fxgraph_cache_miss"] + counters["inductor"]["fxgraph_cache_hit"]
    assert state.step == 4 and not state.skipped_steps
    assert torch.tensor([row["loss"] for row in run.rows()]).isfinite().all()
