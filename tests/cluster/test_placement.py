import pytest

from pipeline.cluster import compute
from pipeline.cluster import placement as placing
from pipeline.cluster.placement import ElasticPlacement
from pipeline.config import ClusterConfig, Config, TrainConfig
from pipeline.errors import UsageError
from pipeline.runtime.sizing import (
    Capacity,
    choose_placement,
    parse_limits,
    warn_of_smaller_batch_norm,
)

GPUS = [{}, *[{"GPU": 8, "CPU": 96}] * 2]  # the head offers nothing


def place(nodes, limits=None, lone=True, batch=256, **cluster):
    config = Config(train=TrainConfig(batch_size=batch), cluster=ClusterConfig(**cluster))
    return choose_placement(config, Capacity(nodes, limits), lone)


def test_work_that_does_not_train_takes_every_gpu_up_to_its_batch():
    assert (place(GPUS).workers, place(GPUS).gpu, place(GPUS).per_node) == (16, True, 8)
    assert place(GPUS, batch=6).workers == 6


def test_a_stage_takes_what_its_recipe_says_or_what_there_is():
    assert place(GPUS, lone=False, stage_workers=4).share == 0.25
    assert place([{"CPU": 2}], lone=False, stage_workers=8).workers == 2


def test_without_gpus_each_node_has_one_worker():
    placement = place([{"CPU": 4}, {"CPU": 6}])
    assert (placement.workers, placement.gpu, placement.cpus) == (2, False, 4)


def test_workers_that_can_never_come_are_refused():
    with pytest.raises(UsageError, match=r"cluster\.workers.*\b17\b.*\b16\b"):
        place(GPUS, workers=17)
    with pytest.raises(UsageError, match=r"\b33\b.*\b32\b"):
        place([{}], {"GPU": 32}, workers=33)
    with pytest.raises(UsageError, match=r"train\.batch_size"):
        place(GPUS, workers=8, batch=4)


def test_an_autoscaling_cluster_is_waited_for():
    assert place([{}], {"GPU": 32}, workers=32).gpu
    assert place(GPUS, workers=64, autoscaling=True).workers == 64


def test_a_range_takes_as_many_as_the_cluster_and_the_batch_allow():
    assert place(GPUS, workers="2-8").workers == 8
    assert place(GPUS, workers="2 - 64").workers == 16
    assert place(GPUS, workers="2-64", batch=6).workers == 6
    assert place([{}], {"GPU": 32}, workers="2-64").workers == 32
    with pytest.raises(UsageError, match=r"17-20.*\b16\b"):
        place(GPUS, workers="17-20")
    with pytest.raises(UsageError, match="2-8"):
        place(GPUS, workers="8-2")


def training(batch=256, micro=32, auto=(), **cluster):
    train = TrainConfig(batch_size=batch, device_batch_size=micro)
    return Config(train=train, cluster=ClusterConfig(**cluster), auto=auto)


@pytest.mark.parametrize(
    ("task", "config", "gpus", "workers"),
    [
        ("pretrain", training(), 16, 8),
        ("pretrain", training(), 6, 4),  # six would also take two passes, of 21 images
        ("pretrain", training(), 3, 3),
        ("pretrain", training(8), 16, 1),
        ("pretrain", training(micro=64), 16, 4),
        ("pretrain", training(8192, 256), 24, 24),
        ("pretrain", training(8192, 256), 64, 32),
        ("pretrain", training(128, 128, auto=("train.device_batch_size",)), 16, 4),
        ("pretrain", training(64, 8, auto=("train.device_batch_size",)), 16, 8),
        ("pretrain", training(workers=16), 16, 16),
        ("pretrain", training(workers="2-16"), 16, 16),
        ("imagenet", training(micro=256), 16, 8),
        ("inaturalist", training(), 16, 8),
        ("coco", training(16, 2), 16, 8),
        ("voc07", training(), 16, 16),
        ("captioning", training(), 16, 16),
    ],
)
def test_the_default_number_of_gpus_keeps_the_micro_batch(task, config, gpus, workers):
    assert choose_placement(config, Capacity([{"GPU": gpus}], None), task=task).workers == workers


@pytest.mark.parametrize("nodes", [[{}], [{}, {"GPU": 1}]], ids=["no node", "one node"])
@pytest.mark.parametrize(
    ("task", "config", "workers"),
    [("pretrain", training(), 8), ("pretrain", training(8192, 256), 32), ("voc07", training(), 32)],
)
def test_an_autoscaling_cluster_counts_at_its_largest(nodes, task, config, workers):
    placement = choose_placement(config, Capacity(nodes, {"GPU": 32, "CPU": 320}), task=task)
    assert (placement.workers, placement.gpu) == (workers, True)


def test_a_run_can_be_held_to_the_nodes_that_are_up():
    assert place(GPUS, {"GPU": 32}, autoscaling=False).workers == 16


@pytest.mark.parametrize(("nodes", "autoscaling"), [([{}], None), ([{"CPU": 4}], True)])
def test_without_its_limits_a_cluster_that_has_no_gpus_yet_names_the_variable(
    monkeypatch, nodes, autoscaling
):
    monkeypatch.setattr(compute, "connect", lambda: None)
    monkeypatch.setattr(placing, "present_capacity", lambda: Capacity(nodes, None))
    with pytest.raises(UsageError, match="VIRTEX_AUTOSCALER_LIMITS"):
        compute.RayCompute().place(training(autoscaling=autoscaling), "pretrain")


def test_a_stage_and_an_autoscaled_run_keep_the_micro_batch_too():
    stage = choose_placement(training(64, stage_workers=8), Capacity(GPUS, None), False, "pretrain")
    assert (stage.workers, stage.share) == (2, 2 / 16)
    from_zero = Capacity([{}], {"GPU": 32})
    assert choose_placement(training(stage_workers=32), from_zero, False, "pretrain").workers == 8


@pytest.mark.parametrize(
    ("task", "config", "nodes", "warning"),
    [
        ("pretrain", training(workers=16), GPUS, "cluster.workers=8"),
        ("finetune", training(workers="2-6"), GPUS, "cluster.workers=4"),
        ("pretrain", training(workers=8), GPUS, None),
        ("pretrain", training(), GPUS, None),
        ("pretrain", training(8, workers=2), [{"CPU": 2}], None),
        ("imagenet", training(micro=256, workers=16), GPUS, None),
        ("coco", training(16, 2, workers=16), GPUS, None),
    ],
)
def test_a_choice_that_shrinks_batch_norms_batch_is_warned_of(task, config, nodes, warning, caplog):
    warn_of_smaller_batch_norm(config, choose_placement(config, Capacity(nodes, None), task=task))
    assert warning in caplog.text if warning else not caplog.text


@pytest.fixture
def elastic(monkeypatch):
    """A run that was placed on two nodes of eight GPUs, which now have the given ones."""

    def build(workers, free, now=GPUS, held_by_actors=0):
        monkeypatch.setattr(placing, "present_capacity", lambda: Capacity(now, None))
        resources = {node: {"GPU": count} for node, count in free.items()}
        monkeypatch.setattr(placing, "_unreserved_resources", lambda: resources)
        available = {"GPU": sum(free.values()) - held_by_actors}
        monkeypatch.setattr(placing.ray, "available_resources", lambda: available)
        config = training(workers=workers)
        return ElasticPlacement(choose_placement(config, Capacity(GPUS, None)), config, True)

    return build


def test_a_run_that_fits_one_node_waits_for_one(elastic):
    halves = {"a": 4, "b": 4}
    assert elastic(8, halves).strategy == "STRICT_PACK"
    assert elastic(8, halves)._smaller_placement(1000) is None
    assert elastic(9, halves).strategy == "PACK"
    assert elastic("2-8", halves)._smaller_placement(1000).workers == 4


def test_gpus_that_actors_hold_may_be_on_any_node(elastic):
    run = elastic("2-8", {"a": 8, "b": 8}, held_by_actors=8)
    assert not run.fits_now()
    assert run._smaller_placement(1000).workers == 4


def test_a_run_is_split_once_no_node_can_hold_it(elastic):
    run = elastic(8, {"a": 4, "b": 4}, now=[{"GPU": 4}] * 2)
    run.placement = run._smaller_placement(0)
    assert (run.placement.workers, run.strategy) == (8, "PACK")


@pytest.mark.parametrize(
    ("allowed", "free", "grown"),
    [
        ("2-8", {"a": 0, "b": 4}, None),
        ("2-8", {"a": 2, "b": 4}, 6),
        ("2-8", {"a": 0, "b": 8}, 8),
        ("2-16", {"a": 0, "b": 8}, 12),
    ],
)
def test_a_range_grows_only_to_a_size_that_can_start(elastic, monkeypatch, allowed, free, grown):
    monkeypatch.setattr(placing, "CHECK_SECONDS", 0)
    monkeypatch.setattr(placing, "SECONDS_BEFORE_GROWING", 0)
    run = elastic(allowed, free)
    run.placement = run._with_workers(4)
    larger = run.larger_placement(lambda: ["a"] * 4)
    assert (larger and larger.workers) == grown


@pytest.mark.parametrize(
    "text", ["GPU=32,CPU=320", "cpu = 320; gpu = 32;", "GPUs: 32 CPUs: 320", " GPU=32 , CPU=320"]
)
def test_limits_are_read_as_people_type_them(text):
    assert parse_limits(text) == {"GPU": 32, "CPU": 320}


@pytest.mark.parametrize("text", ["32", ",", "GPU=1,000", "GPU=8,GPU=16", "TPU=8", "GPU=-1"])
def test_other_limits_are_refused_with_an_example(text):
    with pytest.raises(UsageError, match=r"VIRTEX_AUTOSCALER_LIMITS.*GPU=32,CPU=320"):
        parse_limits(text)
