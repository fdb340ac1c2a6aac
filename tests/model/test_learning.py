import pytest

from pipeline.model.objectives import OBJECTIVES


@pytest.mark.slow
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_objective_learns_from_the_pixels_of_the_demo_scenes(virtex, objective):
    settings = f"model.objective={objective}", "train.steps=120", "data.generated_scenes=1000"
    metrics = virtex("pretrain", "--local", "--json", *settings).json["metrics"]
    assert metrics["val_loss"] < 0.85 * metrics["val_loss_shuffled"]
