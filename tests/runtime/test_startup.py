"""What the processes of a run on Ray import, and which ones start. Each costs a second or more."""

import json
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from pipeline.runtime.ray.worker_launcher import plain_variables

from benchmarks.host.__main__ import main as host_benchmark
from tests.support.command import Started
from tests.support.runs import RUN, descendants

SLOW = {"torchvision", "torch._dynamo", "timm", "mlflow", "sklearn", "matplotlib"}


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("pipeline.cli, pipeline.pretrain.command, pipeline.runtime.ray.compute", {"ray"}),
        ("pipeline.runtime.ray.trainer", {"torch"}),  # Ray Train's controller
        ("pipeline.stopping.coordinator", {"torch", "ray", "numpy"}),
        ("pipeline.tracking.sync_process", {"torch", "ray"}),
        ("pipeline.runtime.ray.worker_launcher", {"ray"}),
    ],
)
def test_a_process_imports_no_slow_library_before_it_needs_it(modules, unwanted):
    code = f"import sys, {modules}; print(*sys.modules)"
    imported = set(Started([sys.executable, "-c", code], {}).finish().out.split())
    assert "pipeline" in imported
    assert not imported & (SLOW | unwanted)


@pytest.mark.cluster
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_only_the_driver_and_the_worker_load_torch_and_no_idle_process_starts(virtex):
    virtex.env = {"VIRTEX_TRACKING": "off"}
    started = virtex.start(*RUN, "cluster.cpus_per_worker=1", "--name", "r")
    names, loaded = defaultdict(set), defaultdict(set)
    while started.process.poll() is None:
        with suppress(psutil.Error, OSError):
            for process in descendants(started.process.pid):
                name = " ".join(Path(word).name for word in process.cmdline()[:3])
                names[process.pid].add(name)
                if name.startswith("ray::"):
                    maps = Path(f"/proc/{process.pid}/maps").read_text()
                    loaded[process.pid] |= {each for each in ("libtorch", "pandas") if each in maps}
        time.sleep(0.2)
    assert started.finish().json

    def named(part):
        return [pid for pid in names if any(part in name for name in names[pid])]

    assert [pid for pid in loaded if "libtorch" in loaded[pid]] == named("RayTrainWorker") != []
    assert [loaded[pid] for pid in named("ray::Coordinator")] == [set()]
    assert not any(map(named, ("dashboard.py", " monitor.py", "Autoscaling", "setup_worker")))


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ({}, {}),
        ({"env_vars": {"A": "1"}, "py_executable": sys.executable, "java_jars": []}, {"A": "1"}),
        ({"env_vars": {"A": "${B}"}}, None),
        ({"py_executable": "uv run"}, None),
        ({"command_prefix": ["cd", "there", "&&"]}, None),
    ],
)
def test_the_launcher_leaves_all_but_plain_variables_to_ray(context, expected):
    assert plain_variables(json.dumps(context)) == expected


@pytest.mark.parametrize("value", ["plain", "${EXPANDED}"])
def test_the_launcher_starts_the_worker_with_its_variables(tmp_path, value):
    (worker := tmp_path / "worker.py").write_text(
        "import os, sys; print(os.environ['A'], *sys.argv[1:])"
    )
    context = json.dumps({"env_vars": {"A": value}})
    command = [sys.executable, "-m", "pipeline.runtime.ray.worker_launcher", worker, "--port=1"]
    command += [f"--serialized-runtime-env-context={context}", "--language=PYTHON"]
    assert Started(command, {"EXPANDED": "plain"}).finish().out == "plain --port=1\n"


@pytest.mark.slow
def test_the_benchmarks_find_the_same_weights_and_tars_as_the_release(capsys):
    host_benchmark(["startup", "sharding", "--small", "--rounds", "1"])
    printed = capsys.readouterr().out
    if "not in this clone" in printed:
        pytest.skip(printed)
    assert "The weights are the same" in printed
    assert printed.count("The tars are the same") == 2
