"""`train.compile=auto` takes the fastest mode that agrees, and its trial leaves no trace.

Most tests replace the compiler by the eager model with a fault, and the clock by a count of passes.
"""

import logging
import threading
import time
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from pipeline.errors import UsageError, WorkerLostError
from pipeline.io.storage import Location
from pipeline.model.objectives.contrastive import differentiable_sum
from pipeline.recipes.files import read_recipe
from pipeline.recipes.keys import PRETRAIN, identity_settings, settings_of
from pipeline.recipes.resolve import resolve
from pipeline.runs.run import Run
from pipeline.stopping import hangs
from pipeline.train import auto_compile, compiled, trial
from pipeline.train.loop import train
from pipeline.train.step import TrainStep
from pipeline.train.task import FirstPass, Task
from pipeline.train.world import World
from tests.support.process_state import assert_state_unchanged
from tests.support.ranks import as_a_rank, run_two_ranks
from tests.support.small_pretraining import SMALL_WEB, small_pretraining
from tests.support.tiny import Tiny, tiny_batch, tiny_config, train_tiny

AUTO = tiny_config(compile="auto", cuda_graphs="auto", device_batch_size=3, precision="fp32")
EAGER = tiny_config(device_batch_size=3, precision="fp32")
STEPS = 3


def with_train(config=AUTO, **settings):
    return replace(config, train=replace(config.train, **settings))


class Bench:
    """Forces the trial on a CPU. A pass takes `seconds[mode]`, and ends in `faults[mode]`."""

    def __init__(self, patch):
        self.seconds = {"eager": 300, "compiled": 200, "cuda_graphs": 100}
        self.faults, self.passes, self.now = {}, Counter(), 0
        patch.setattr(auto_compile, "TRIAL_DEVICES", ("cpu",))
        patch.setattr(auto_compile, "MIN_PASSES", 2)
        for name in ("ROUNDS", "STEPS_PER_ROUND", "WARM_UP_STEPS"):
            patch.setattr(trial, name, 1)
        patch.setattr(trial, "time", SimpleNamespace(perf_counter=lambda: self.now))
        patch.setattr(compiled, "compile_model", lambda model, mode: model)
        patch.setattr(compiled, "gc", SimpleNamespace(collect=int))
        forward = compiled.ForwardPass.forward

        def timed(module, batch):
            self.now += self.seconds[module.mode]
            self.passes[module.mode] += 1
            losses = forward(module, batch)
            return self.faults.get(module.mode, lambda losses, _: losses)(losses, module.model)

        patch.setattr(compiled.ForwardPass, "forward", timed)


@pytest.fixture
def bench(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "pipeline")
    return Bench(monkeypatch)


@pytest.fixture
def other_run(run):
    return Run(run.storage, "other")


def raising(error):
    def fault(*_):
        raise error

    return fault


def wrong_loss(losses, _):
    return {name: loss + 0.05 * loss.detach() for name, loss in losses.items()}


def wrong_gradient(name, share=0.1):
    def fault(losses, model):
        weight = model.get_parameter(name)
        error = share * sum(losses.values()).detach() * (weight - weight.detach()).sum()
        return {key: loss + error for key, loss in losses.items()}

    return fault


def chosen(run, config=AUTO, steps=STEPS, **more):
    train_tiny(run, steps=steps, config=config, **more)
    return run.compilation.read_json()


@pytest.mark.parametrize(
    ("fastest", "words"),
    [("eager", "eagerly"), ("compiled", "compiled"), ("cuda_graphs", "with CUDA graphs")],
)
def test_the_fastest_mode_trains_and_is_logged_with_the_timings(bench, run, caplog, fastest, words):
    bench.seconds = {"eager": 300, "compiled": 300, "cuda_graphs": 300, fastest: 250}
    seen = []

    def batch(step, slots):
        seen.append(bench.passes.copy())
        return tiny_batch(step, slots)

    choice = chosen(run, batch=batch)
    assert (choice["format_version"], choice["mode"]) == (1, fastest)
    assert {mode: each["seconds"] for mode, each in choice["attempts"].items()} == bench.seconds
    assert bench.passes - seen[-4 * STEPS] == {fastest: 4 * STEPS}
    assert f"Training {words}. A micro-batch took" in caplog.text
    assert f"250000.0 ms {words}" in caplog.text and "WARNING" not in caplog.text


FAULTS = {
    "it failed (RuntimeError: no C compiler)": raising(RuntimeError("no C\n compiler")),
    "it ran out of memory": raising(torch.OutOfMemoryError("CUDA")),
    "its loss fit differs": wrong_loss,
    "its gradient of layers.1.bias differs": wrong_gradient("layers.1.bias"),
    "its loss fit differs from the eager one by nan": wrong_gradient("layers.0.weight", torch.nan),
}


@pytest.mark.parametrize("reason", FAULTS)
@pytest.mark.parametrize(("faulty", "left"), [("compiled", "eager"), ("cuda_graphs", "compiled")])
def test_a_faulty_mode_is_rejected_with_its_reason(
    bench, run, other_run, caplog, reason, faulty, left
):
    bench.faults[faulty] = FAULTS[reason]
    _, weights = train_tiny(run, steps=STEPS, config=AUTO)
    assert run.compilation.read_json()["mode"] == left
    (warning,) = (each.getMessage() for each in caplog.records if each.levelname == "WARNING")
    assert f"did not pass the trial: {reason}" in warning
    assert weights == train_tiny(other_run, steps=STEPS, config=EAGER)[1]


@pytest.mark.parametrize("has_first_pass", [False, True])
def test_other_dropout_is_a_disagreement_only_for_a_first_pass(
    bench, run, monkeypatch, has_first_pass
):
    def compile_model(model, _):
        return lambda batch: torch.rand(1).numel() and model(batch)

    monkeypatch.setattr(compiled, "compile_model", compile_model)
    model = Tiny()
    first = FirstPass(model, lambda _, batches: [{}] * len(batches)) if has_first_pass else None
    train(Task(model, tiny_batch, STEPS, first_pass=first), AUTO, run, World.single_process())
    assert run.compilation.read_json()["mode"] == ("eager" if has_first_pass else "cuda_graphs")
    assert model.layers[2].p == 0.1


def test_a_weight_that_starts_at_zero_does_not_hide_the_gradients_before_it(bench, run):
    def lose_a_gradient(losses, model):
        model.layers[0].weight.register_hook(torch.zeros_like)
        return losses

    model, bench.faults["compiled"] = Tiny(), lose_a_gradient
    torch.nn.init.zeros_(model.layers[1].weight)
    train(Task(model, tiny_batch, STEPS), AUTO, run, World.single_process())
    assert "layers.0.weight" in run.compilation.read_json()["attempts"]["compiled"]["problem"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_allows_rounding_and_no_more(bench, run, other_run, precision):
    def rounded(losses, _):
        return {name: loss * (1 + trial.ROUNDING[precision]) for name, loss in losses.items()}

    bench.faults = {"compiled": rounded, "cuda_graphs": wrong_gradient("layers.3.weight", 0.3)}
    _, weights = train_tiny(run, steps=12, config=with_train(precision=precision))
    assert run.compilation.read_json()["mode"] == "compiled"
    bench.faults = {"eager": rounded}  # fp16's first steps overflow, and lower the scale alike
    assert (
        weights == train_tiny(other_run, steps=12, config=with_train(EAGER, precision=precision))[1]
    )


def test_a_lost_gradient_is_found_where_rounding_decides_its_direction(bench, run):
    def chaos(losses, model):  # the sign of each entry follows the weight's last bits
        weight = model.layers[3].weight
        signs = (1e6 * weight.detach()).sin().sign()
        return losses | {"chaos": 1000 * (signs * (weight - weight.detach())).sum()}

    bench.faults["eager"] = chaos
    bench.faults["compiled"] = lambda losses, _: losses | {"chaos": torch.zeros(())}
    problem = chosen(run)["attempts"]["compiled"]["problem"]
    assert problem.startswith("its norm of the gradient of layers.3.weight differs")


def test_a_batch_whose_loss_is_not_finite_proves_nothing(bench, run):
    def batch(step, slots):
        return tiny_batch(step, slots) | {"added_to_loss": 0.0 if step else torch.inf}

    choice = chosen(run, batch=batch)
    assert choice["mode"] == "eager" and "not finite" in choice["attempts"]["eager"]["problem"]
    assert set(bench.passes) == {"eager"}


def test_the_trial_restores_generators_buffers_and_attributes(bench, run):
    def change(losses, model):
        model.calls, model.queue = model.calls + 1, model.queue + 1
        return losses

    model, bench.faults = Tiny(), dict.fromkeys(bench.seconds, change)
    model.calls = 0
    model.register_buffer("queue", torch.zeros(1).expand(3), persistent=False)
    task = Task(model, tiny_batch, STEPS)
    train_step = TrainStep(task, AUTO.train, AUTO.optim, World.single_process())
    before = {name: tensor.tolist() for name, tensor in train_step.tensors().items()}
    with assert_state_unchanged():
        auto_compile.choose_mode(train_step, task, AUTO, 0, run.compilation)
    assert train_step.forward.mode == "cuda_graphs"
    assert {name: tensor.tolist() for name, tensor in train_step.tensors().items()} == before
    assert (model.calls, model.queue.tolist()) == (0, [0, 0, 0])
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(("eager_seconds", "min_passes"), [(1, 2), (300, 1000)])
def test_a_short_run_compiles_nothing(bench, run, caplog, monkeypatch, eager_seconds, min_passes):
    monkeypatch.setattr(auto_compile, "MIN_PASSES", min_passes)
    bench.seconds["eager"] = eager_seconds
    assert chosen(run)["mode"] == "eager" and set(bench.passes) == {"eager"}
    assert (bench.passes["eager"] == 4 * STEPS) == (min_passes == 1000)
    assert "too short to repay" in caplog.text


@pytest.mark.parametrize(
    ("settings", "modes"),
    [
        ({"compile": False}, {"eager"}),
        ({"compile": True}, {"compiled"}),
        ({"cuda_graphs": True}, {"compiled"}),  # a CPU has none
        ({"compile": False, "cuda_graphs": True}, {"compiled"}),
        ({"cuda_graphs": False}, {"eager", "compiled"}),
    ],
)
def test_true_and_false_are_obeyed(bench, run, settings, modes):
    train_tiny(run, steps=STEPS, config=with_train(**settings))
    assert set(bench.passes) == modes and run.compilation.is_file() == (len(modes) > 1)


def test_a_cpu_stays_eager(run, monkeypatch):
    monkeypatch.setattr(auto_compile, "MIN_PASSES", 0)
    monkeypatch.setattr(auto_compile, "Trial", None)
    train_tiny(run, steps=STEPS, config=AUTO)
    assert not run.compilation.is_file()


def test_a_resume_reuses_the_choice(bench, run, caplog):
    first = chosen(run)
    bench.passes.clear()
    assert chosen(run, steps=STEPS + 2) == first and bench.passes == {"cuda_graphs": 8}
    assert "with CUDA graphs, as chosen at an earlier start" in caplog.text


@pytest.mark.parametrize("changed", ["torch", "devices", "micro_batch", "the file"])
def test_a_resume_under_other_conditions_chooses_again(bench, run, caplog, changed):
    first = chosen(run)
    run.compilation.write_json(first | {"conditions": first["conditions"] | {changed: "other"}})
    if changed == "the file":
        run.compilation.write_bytes(b'{"format_ver')
    bench.seconds["compiled"] = 1
    assert chosen(run, steps=2 * STEPS)["mode"] == "compiled"
    assert changed == "the file" or f"because of a change in {changed}" in caplog.text


def test_a_later_format_is_refused(bench, run):
    run.compilation.write_json({"format_version": 2})
    with pytest.raises(UsageError, match="format version 2"):
        chosen(run)


@pytest.mark.parametrize(
    ("ending", "mode"), [(WorkerLostError, "eager"), (KeyboardInterrupt, "cuda_graphs")]
)
def test_a_trial_that_crashed_twice_is_given_up_but_not_one_that_was_stopped(
    bench, run, caplog, ending, mode
):
    bench.faults["compiled"] = raising(ending())
    for _ in range(2):
        with pytest.raises(ending):
            chosen(run)
    bench.faults.clear()
    assert chosen(run)["mode"] == mode
    assert (f"To try again, delete {run.compilation}" in caplog.text) == (mode == "eager")


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_pretraining_is_tried_at_full_size_and_bucketed_only_when_compiled(
    bench, pretrained, run, other_run, mode
):
    def trained(folder, setting):
        pretraining = small_pretraining(
            pretrained,
            "web",
            SMALL_WEB | {"data.image_size": 64, "data.early_share": 0.5, "train.compile": setting},
        )
        model, shapes = pretraining.model, []
        model.register_forward_pre_hook(
            lambda _, batch: shapes.append((batch[0]["pixels"].shape[1], len(batch[0]["places"])))
        )
        train(
            replace(pretraining.task(), evaluations=()),
            pretraining.config,
            folder,
            pretraining.world,
        )
        return shapes, [tensor.tolist() for tensor in model.state_dict().values()]

    bench.seconds = dict.fromkeys(bench.seconds, 300) | {mode: 200}
    shapes, weights = trained(run, "auto")
    assert run.compilation.read_json()["mode"] == mode
    expected_shapes, expected = trained(other_run, mode == "compiled")
    assert shapes[-8:] == expected_shapes and weights == expected
    assert {side for side, _ in shapes[:-8]} == {64} and shapes[-8][0] == 32
    assert all(rows % 15 == 0 for _, rows in shapes[-8:]) == (mode == "compiled")


def test_every_recipe_is_automatic_and_keeps_its_identity():
    for name in ("paper", "fast", "smoke", "demo", "adapt", "web"):
        config, plain = (
            resolve(read_recipe(name), given)
            for given in ({}, {"train.compile": "false", "train.cuda_graphs": "false"})
        )
        assert (config.train.compile, config.train.cuda_graphs) == ("auto", "auto")
        assert (plain.train.compile, plain.train.cuda_graphs) == (False, False)
        assert identity_settings(settings_of(config, PRETRAIN)) == identity_settings(
            settings_of(plain, PRETRAIN)
        )
    assert resolve(read_recipe("paper"), {}, "inaturalist").train.compile == "auto"
    with pytest.raises(UsageError, match="true, false or auto"):
        resolve(read_recipe("paper"), {"train.compile": "maybe"})


def use_backend(patch, backend):
    """The real `compile_model` and dynamo, with this backend in Inductor's place."""
    real = torch.compile
    patch.setattr(
        torch, "compile", lambda model, options, **more: real(model, backend=backend, **more)
    )


def test_a_shape_that_fails_to_compile_after_the_trial_runs_eagerly(monkeypatch):
    use_backend(monkeypatch, raising(RuntimeError("no kernel")))
    forward, batch = compiled.ForwardPass(Tiny().eval()), tiny_batch(0, range(4))
    forward.use("compiled")
    with pytest.raises(Exception, match="no kernel") as raised:
        forward(batch)
    assert trial._describe(raised.value) == "it failed (RuntimeError: no kernel)"
    forward.use("compiled", tolerate_errors=True)
    assert forward(batch) == forward.model(batch)
    forward.use("eager")
    assert not torch._dynamo.config.suppress_errors


@pytest.mark.parametrize(("limit", "is_progress"), [(1000, True), (0, False)])
def test_a_compilation_that_waits_for_other_processes_is_no_hang_up_to_a_limit(
    monkeypatch, limit, is_progress
):
    def waiting_backend(graph, _):
        monitor, deadline = hangs.ProgressMonitor(10**6), time.monotonic() + (30 if limit else 0.1)
        while not (progress := monitor.made_progress()) and time.monotonic() < deadline:
            time.sleep(0.01)
        seen.append(progress)
        return graph

    use_backend(monkeypatch, waiting_backend)
    monkeypatch.setattr(hangs, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(compiled, "MAX_COMPILE_SECONDS", limit)
    forward, seen, threads = compiled.ForwardPass(Tiny()), [], set(threading.enumerate())
    forward.use("compiled")
    forward(tiny_batch(0, range(4)))
    forward.use("eager")
    assert seen == [is_progress]
    assert not [each for each in set(threading.enumerate()) - threads if "send" in each.name]


class Exchanging(Tiny):
    """Its loss needs the other ranks, as a contrastive one does."""

    def __init__(self, exchange):
        super().__init__()
        self.exchange = exchange

    def forward(self, batch):
        fit = super().forward(batch)["fit"]
        return {"fit": fit, "shared": 0.1 * self.exchange(fit[None]).sum()}


def own_exchange(tensor):
    dist.all_reduce(total := tensor.detach().clone())
    return tensor * total.sign()


SCENARIOS = {  # rank 1's seconds and faults, the model's exchange, and the outcome
    "slow on one rank": ({"cuda_graphs": 250}, {}, differentiable_sum, "compiled", ""),
    "fails on one rank": (
        {},
        {"compiled": raising(torch.OutOfMemoryError())},
        differentiable_sum,
        "eager",
        "on rank 1 it ran out of memory",
    ),
    "own collective": ({}, {}, own_exchange, "eager", "the model itself communicates"),
}


@pytest.mark.slow
def test_two_ranks_take_the_same_mode_and_train_as_without_a_trial(tmp_path):
    run_two_ranks("tests.train.test_auto_compile", tmp_path)
    ranks = [torch.load(tmp_path / rank) for rank in "01"]
    for number, (*_, mode, reason) in enumerate(SCENARIOS.values()):
        choice = Run(Location.parse(tmp_path), f"auto{number}").compilation.read_json()
        assert choice["mode"] == mode and reason in str(choice["attempts"])
        for rank in ranks:
            assert rank[f"auto{number}"] == (mode, rank[f"eager{number}"][1])


def train_on_a_rank(run, config, world, seconds, faults, exchange):
    """Returns the mode of the last pass, and the weights."""
    with pytest.MonkeyPatch.context() as patch:
        bench, model, modes = Bench(patch), Exchanging(exchange), []
        if world.rank == 1:
            bench.seconds, bench.faults = bench.seconds | seconds, faults
        close = TrainStep.close
        if seconds:  # dynamo and AOTAutograd inside DDP, with the planned break at the exchange
            patch.setattr(
                compiled,
                "compile_model",
                lambda model, _: torch.compile(model, backend="aot_eager"),
            )
        patch.setattr(
            TrainStep, "close", lambda step: (modes.append(step.forward.mode), close(step))
        )
        train(Task(model, tiny_batch, STEPS), config, run, world)
    return modes[0], [tensor.tolist() for tensor in model.state_dict().values()]


if __name__ == "__main__":
    with as_a_rank() as (folder, world):
        results = {
            name: train_on_a_rank(Run(Location.parse(folder), name), config, world, *given[:3])
            for number, given in enumerate(SCENARIOS.values())
            for name, config in ((f"auto{number}", AUTO), (f"eager{number}", EAGER))
        }
        torch.save(results, folder / str(world.rank))
