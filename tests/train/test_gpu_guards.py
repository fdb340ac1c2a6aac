"""What would slow or break a step on a GPU, found without one. Each guard is also shown to fail."""

import os
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipeline.data.order import micro_batches
from pipeline.model.objectives import OBJECTIVES
from pipeline.runs.run import Run
from pipeline.train import compiled
from pipeline.train.loop import train
from pipeline.train.step import TrainStep
from pipeline.train.world import World
from tests.support.small_pretraining import SMALL_VIT, SMALL_WEB, small_pretraining

NO_JITTER = {"data.jitter": 0}
CASES = {
    name: ("paper", SMALL_VIT | NO_JITTER | {"model.objective": name}) for name in OBJECTIVES
} | {
    "bicaptioning": ("paper", {"model.backbone": "resnet18"}),
    "web": ("web", SMALL_WEB),
}
ONE_PASS = {"train.batch_size": 4}


def batches_of(pretraining, step=0, **shapes):
    settings = pretraining.config.train
    passes = micro_batches(settings.batch_size, settings.device_batch_size, 1, 0)
    return [pretraining.batch(step, slots, **shapes) for slots in passes]


class RefuseHostTensors(TorchDispatchMode):
    """The meta device itself accepts indices on the host, and copies that would block."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs, result)) if torch.is_tensor(each)]
        is_mixed = len({each.device.type for each in tensors if each.ndim}) > 1
        if is_mixed and not (kwargs or {}).get("non_blocking"):
            raise RuntimeError(f"{operator} takes a tensor from the host")
        return result


def step_on_meta(pretraining, patch):
    """A meta tensor has no values, so whatever would wait for the device raises."""
    patch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    patch.setattr(torch, "_fused_sgd_", lambda *_, **__: None)  # it has no meta kernel
    for optimizer in (torch.optim.SGD, torch.optim.Adam):
        patch.setitem(
            optimizer.__init__.__globals__, "_device_dtype_check_for_fused", lambda *_, **__: None
        )
    config, batches = pretraining.config, batches_of(pretraining)
    train_step = TrainStep(
        pretraining.task(), config.train, config.optim, World(torch.device("meta"))
    )
    with RefuseHostTensors():
        return train_step.step(4, batches)  # a step at which Lookahead synchronises


@pytest.mark.parametrize("case", CASES)
def test_a_step_never_waits_for_the_device_or_uses_a_host_tensor(pretrained, monkeypatch, case):
    recipe, settings = CASES[case]
    settings = settings | {"train.steps": 10} | ({} if case == "web" else ONE_PASS)
    losses, norm = step_on_meta(small_pretraining(pretrained, recipe, settings), monkeypatch)
    assert losses and all(each.is_meta for each in (*losses.values(), norm))


def with_fault(pretraining, fault):
    """Passes the pooled features of a classification objective through `fault`."""
    pretraining.model.head.register_forward_pre_hook(lambda _, inputs: fault(inputs[0]))
    return pretraining


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x / x.max().item(),
        lambda x: x + x[x > 0].sum(),
        lambda x: x + torch.ones(x.shape[1]),
        lambda x: x[torch.arange(len(x))],
        lambda x: x + torch.ones(x.shape[1]).to(x.device),
    ],
    ids=["item", "boolean mask", "host tensor", "host indices", "blocking copy"],
)
def test_the_meta_guard_can_fail(pretrained, monkeypatch, fault):
    pretraining = with_fault(small_pretraining(pretrained, *CASES["token_classification"]), fault)
    with pytest.raises(RuntimeError) as raised:  # NotImplementedError is one
        step_on_meta(pretraining, monkeypatch)
    assert any(
        entry.name == "<lambda>" and entry.path.name == "test_gpu_guards.py"
        for entry in raised.traceback
    )


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that dynamo hands to the compiler, under the project's own compiler settings."""
    found, real = [], torch.compile

    def backend(graph, _):
        found.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda model, options, **more: real(model, backend=backend, **more)
    )
    counters.clear()
    yield found
    torch.compiler.reset()


def trace(model, batches):
    """Returns the reasons of the graph breaks that were not planned."""
    forward = compiled.ForwardPass(model)
    forward.use("compiled")
    for batch in batches:
        forward(batch)
    return [
        reason for reason in counters["graph_break"] if "torch._dynamo.graph_break()" not in reason
    ]


@pytest.mark.parametrize("case", CASES)
def test_the_only_graph_break_is_between_the_backbone_and_the_head(pretrained, graphs, case):
    pretraining = small_pretraining(pretrained, *CASES[case])
    config = pretraining.config
    train_step = TrainStep(pretraining.task(), config.train, config.optim, pretraining.world)
    batch = train_step.prepare(0, batches_of(pretraining, bucketed=True))[0]
    assert not trace(pretraining.model, [batch, batch | {"replaced": 1}])
    assert len(graphs) == 2


def test_the_graph_break_guard_can_fail(pretrained, graphs):
    pretraining = small_pretraining(pretrained, *CASES["token_classification"])
    with_fault(pretraining, lambda x: x if x.sum() > 0 else -x)
    assert trace(pretraining.model, batches_of(pretraining)[:1]) and len(graphs) > 2


def test_a_second_image_size_compiles_for_that_size_alone(pretrained, graphs):
    recipe, settings = CASES["token_classification"]
    growing = {"data.image_size": 64, "data.early_scale": 0.5}
    pretraining = small_pretraining(pretrained, recipe, settings | growing)
    assert not trace(pretraining.model, [pretraining.batch(step, range(2)) for step in (0, 3)])
    inputs = [
        node.meta["example_value"]
        for graph in graphs
        for node in graph.graph.find_nodes(op="placeholder")
    ]
    assert all(torch.is_tensor(each) and all(type(n) is int for n in each.shape) for each in inputs)
    assert {each.shape[1] for each in inputs if each.dtype == torch.uint8} == {32, 64}


def trained_with_loaders(pretrained, storage, workers, fault=dict):
    """Returns the weights and scores, and whether the trainer itself built any batch."""
    pretraining = small_pretraining(
        pretrained, "fast", {"data.loader_workers": workers, "train.min_evaluations": 1}
    )
    task, builders = pretraining.task(), set()
    task.model.register_forward_pre_hook(lambda _, inputs: builders.add(inputs[0]["builder"]))

    def batch(*place, **shapes):
        built = pretraining.batch(*place, **shapes)
        return fault(built) | {"builder": os.getpid()}

    run = Run(storage, f"{workers}-{fault.__name__}")
    state = train(replace(task, batch=batch), pretraining.config, run, pretraining.world)
    assert len(builders - {os.getpid()}) == workers
    return state.metrics, [tensor.tolist() for tensor in task.model.state_dict().values()]


def test_loader_processes_change_no_weight_or_score(pretrained, run):
    assert trained_with_loaders(pretrained, run.storage, 2) == trained_with_loaders(
        pretrained, run.storage, 0
    )


def test_the_loader_guard_can_fail(pretrained, run):
    def with_state(batch):  # each process counts its own calls
        calls.append(1)
        return batch | {"pixels": batch["pixels"] + len(calls)}

    results = []
    for workers in (2, 0):
        calls = []
        results.append(trained_with_loaders(pretrained, run.storage, workers, with_state))
    assert results[0] != results[1]
