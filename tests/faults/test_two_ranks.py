"""Two real ranks over gloo: a fault on one of them, and changing their number."""

import json
import math
import re

import pytest
import torch

from pipeline.errors import PipelineError
from pipeline.io.storage import Location
from pipeline.runs.run import Run
from pipeline.train.checkpoints import Checkpoints
from tests.support.ranks import as_a_rank, run_two_ranks
from tests.support.tiny import BATCH_SIZE, tiny_batch, tiny_config, train_tiny

KEEP_ALL = tiny_config(checkpoint_every=1, keep_checkpoints=100)


def spoilt(steps, spoil):
    """Only the last slot's rank, which does not lead, meets the fault."""

    def batch(step, slots):
        whole = tiny_batch(step, slots)
        return whole | spoil(whole) if step + 1 in steps and slots.stop == BATCH_SIZE else whole

    return batch


def nan_pixels(batch):
    return {"x": batch["x"] * math.nan}


def noting(seen, until=None):
    def batch(step, slots):
        if step == until:
            raise PipelineError("cut short")
        seen.extend([step, slot] for slot in slots)
        return tiny_batch(step, slots) | {"replaced": int(step % 6 == 0) * len(slots) // 6}

    return batch


def scenarios(storage, world):
    """What each scenario ends with on this rank."""

    def ending(name, batch, **more):
        try:
            progress, weights = train_tiny(Run(storage, name), batch, world=world, **more)
        except PipelineError as error:
            return {"error": str(error)}
        return {"metrics": progress.metrics, "weights": weights}

    seen = []
    ending("resumed", noting([], until=17))
    return {
        "whole": ending("whole", noting([])),
        "resumed": ending("resumed", noting(resumed := [])) | {"first_step": resumed[0][0]},
        "pixels": ending("pixels", spoilt([3], nan_pixels), steps=3, config=KEEP_ALL),
        "loss": ending(
            "loss", spoilt([3], lambda _: {"added_to_loss": math.inf}), steps=3, config=KEEP_ALL
        ),
        "passing": ending("passing", spoilt([6, 7, 8], nan_pixels)),
        "lasting": ending("lasting", spoilt(range(17, 100), nan_pixels), steps=100),
        "undecodable": ending("undecodable", spoilt(range(100), lambda _: {"replaced": 2})),
        "resized": ending("resized", noting(seen, until=14)) | {"seen": seen},
    }


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    """The storage, the slots that one rank saw before, and each rank's endings."""
    folder, seen = tmp_path_factory.mktemp("two"), []
    with pytest.raises(PipelineError):
        train_tiny(Run(Location.parse(folder), "resized"), noting(seen, until=7))
    run_two_ranks("tests.faults.test_two_ranks", folder)
    return Location.parse(folder), seen, [json.loads((folder / r).read_text()) for r in "01"]


@pytest.mark.parametrize("name", ["pixels", "loss"])
def test_every_rank_skips_a_step_that_is_not_finite_on_one(two, name):
    storage, _, ranks = two
    checkpoints = Checkpoints(Run(storage, name).checkpoints)
    before, after = (checkpoints.load(step).tensors for step in (2, 3))
    assert {key for key in before if not torch.equal(before[key], after[key])} == {
        "skipped_in_a_row"
    }
    for rank in ranks:
        weights = rank[name]["weights"]
        assert weights == {key: before[f"model/{key}"].tolist() for key in weights}
        assert rank[name]["metrics"]["skipped_steps"] == 1


def test_training_goes_on_after_skipped_steps_and_logs_them(two):
    storage, _, ranks = two
    rows = Run(storage, "passing").rows()
    assert [row["step"] for row in rows if row["loss"] is None] == [6, 7, 8]
    assert [row["skipped_steps"] for row in rows] == [0] * 5 + [1, 2] + [3] * 17
    assert ranks[0]["passing"] == ranks[1]["passing"]


def test_a_lasting_fault_stops_the_run_with_its_good_checkpoints(two):
    storage, _, ranks = two
    for rank in ranks:
        assert re.search(r"\b25\b.*\b41\b", rank["lasting"]["error"])
    checkpoints = Checkpoints(Run(storage, "lasting").checkpoints)
    assert checkpoints.steps() == [7, 14]
    assert all(tensor.isfinite().all() for tensor in checkpoints.latest().tensors.values())


def test_too_many_replaced_images_on_one_rank_stop_all(two):
    for rank in two[2]:
        assert re.search(r"\b22\b.*\b132\b", rank["undecodable"]["error"])
        assert "data.max_replaced" in rank["undecodable"]["error"]


def test_two_ranks_resume_to_the_same_losses_and_weights(two):
    storage, _, ranks = two
    for rank in ranks:
        assert rank["resumed"]["first_step"] == 14
        assert rank["resumed"]["weights"] == rank["whole"]["weights"]
    resumed, whole = (Run(storage, name).rows() for name in ("resumed", "whole"))
    assert [row["loss"] for row in resumed] == [row["loss"] for row in whole]


def test_one_then_two_then_one_worker_see_each_batch_once(two):
    storage, before, ranks = two
    run, after = Run(storage, "resized"), []
    progress, _ = train_tiny(run, noting(after))
    seen = [*before, *ranks[0]["resized"]["seen"], *ranks[1]["resized"]["seen"], *after]
    assert sorted(seen) == [[step, slot] for step in range(24) for slot in range(BATCH_SIZE)]
    assert len(ranks[1]["resized"]["seen"]) == 7 * BATCH_SIZE // 2
    assert [row["replaced_images"] for row in run.rows()] == [2 + s // 6 * 2 for s in range(24)]
    assert progress.metrics["replaced_images"] == 8


if __name__ == "__main__":
    with as_a_rank() as (shared, joined):
        storage = Location.parse(shared)
        (storage / str(joined.rank)).write_json(scenarios(storage, joined))
