"""Each way in which a checkpoint can be damaged."""

import math
import re

import pytest

from pipeline.errors import PipelineError
from pipeline.train.checkpoints import Checkpoints
from pipeline.train.task import Evaluation
from tests.support.tiny import tiny_batch, train_tiny


def cut_short(run, at=22, **more):
    def batch(step, slots):
        if step == at:
            raise KeyboardInterrupt
        return tiny_batch(step, slots)

    with pytest.raises(KeyboardInterrupt):
        train_tiny(run, batch, **more)


def resumed(run, **more):
    """The step that it goes on from, and what it ends with."""
    built = []
    ending = train_tiny(run, lambda s, slots: built.append(s) or tiny_batch(s, slots), **more)
    return built[0], *ending


@pytest.mark.parametrize(
    ("ending", "damage"),
    [
        ("safetensors", lambda content: content[: len(content) // 2]),
        ("safetensors", None),
        ("json", lambda content: b""),
        ("json", lambda content: b"\xff" * len(content)),
        ("json", lambda content: content.replace(b"sha256", b"sha257")),
        ("json", lambda content: content.replace(b'"misses": 0', b'"misses": 8')),
    ],
)
def test_the_checkpoint_before_a_damaged_one_is_used(run, tiny_weights, ending, damage):
    cut_short(run)
    file = run.checkpoints / f"step-000000021.{ending}"
    file.write_bytes(damage(file.read_bytes())) if damage else file.delete()
    step, _, weights = resumed(run)
    assert (step, weights) == (14, tiny_weights)


def test_a_run_does_not_start_over_when_all_are_damaged(run):
    cut_short(run)
    for step in (14, 21):
        (run.checkpoints / f"step-{step:09d}.safetensors").write_bytes(b"")
    with pytest.raises(PipelineError, match=re.escape(str(run.checkpoints))):
        train_tiny(run)


def test_the_one_before_still_has_its_best_checkpoint(run):
    def probe(scores):
        return [Evaluation(lambda step: {"probe": scores.get(step, 0)}, 7, "probe")]

    cut_short(run, evaluations=probe({7: 1, 21: 2}))
    (run.checkpoints / "step-000000021.safetensors").delete()
    step, progress, _ = resumed(run, evaluations=probe({}))  # as on a GPU, scores may differ
    assert (step, progress.selection.best_step) == (14, 7)


def test_a_short_run_without_one_finite_loss_is_no_success(run):
    with pytest.raises(PipelineError, match=r"optim\.lr"):
        train_tiny(run, lambda *at: tiny_batch(*at) | {"added_to_loss": math.nan}, steps=10)
    assert not Checkpoints(run.checkpoints).steps()
