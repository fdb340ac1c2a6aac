import pytest

from pipeline.errors import UsageError
from pipeline.recipes.files import BUILT_IN, read_recipe
from pipeline.recipes.resolve import resolve
from pipeline.recipes.sweeps import read_sweep

PAPER_TRIALS = {"objective": 5, "backbone": 3, "width": 4, "depth": 4, "data-efficiency": 8}


@pytest.fixture
def sweep(tmp_path):
    def read(text):
        (tmp_path / "mine.yaml").write_text(text)
        return read_sweep(str(tmp_path / "mine.yaml"), "smoke")

    return read


@pytest.mark.parametrize("name", PAPER_TRIALS)
def test_a_built_in_sweep_has_distinct_trials_under_every_recipe(name):
    assert len(read_sweep(name, "paper").trials) == PAPER_TRIALS[name]
    for recipe in BUILT_IN:
        spec = read_sweep(name, recipe)
        configs = {resolve(read_recipe(recipe), spec.fixed | trial) for trial in spec.trials}
        assert len(configs) == len(spec.trials) > 1


def test_a_grid_is_crossed_with_the_seeds(sweep):
    assert sweep("grid: {model: {depth: [1, 2]}}\nseeds: [0, 7]").trials == [
        {"model.depth": depth, "train.seed": seed} for depth in (1, 2) for seed in (0, 7)
    ]


def test_a_search_space_draws_the_same_trials_each_time(sweep):
    text = "samples: 200\nspace:\n  optim.lr: {loguniform: [1e-4, 1]}\n"
    text += "  model.depth: {randint: [1, 3]}"
    trials = sweep(text).trials
    assert trials == sweep(text).trials
    assert {trial["model.depth"] for trial in trials} == {1, 2, 3}
    assert all(1e-4 <= trial["optim.lr"] <= 1 for trial in trials)
    assert 80 < sum(trial["optim.lr"] < 0.01 for trial in trials) < 120


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("gird: {model.depth: [1]}", 'Did you mean "grid"'),
        ("grid: {model.depth: 1}", "grid.model.depth"),
        ("fixed: {model.depth: 1}", "varies nothing"),
        ("space: {optim.lr: {loguniform: [0, 1]}}\nsamples: 2", "above 0"),
        ("space: {optim.lr: [0, 1]}\nsamples: 2", "names no distribution"),
        ("grid: {train.seed: [1]}\nseeds: [2]", "two places"),
        (f"grid: {{a: {list(range(99))}, b: {list(range(99))}}}", "9,801 trials"),
    ],
)
def test_a_bad_sweep_is_explained(sweep, text, said):
    with pytest.raises(UsageError, match=said):
        sweep(text)
