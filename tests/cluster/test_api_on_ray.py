"""Several calls of the API on real Ray, in one process. Each scenario runs as this module."""

import asyncio
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from pipeline import api
from pipeline.cluster.compute import RayCompute
from pipeline.io.storage import Location
from pipeline.runs.run import Run
from pipeline.runtime import process
from tests.support.command import Started, wait_until
from tests.support.process_state import assert_state_unchanged
from tests.support.runs import descendants, last_checkpoint, last_row

SHORT = {"data.image_size": 32, "caption.previews": 0, "cluster.workers": 1, "train.steps": 2}
ENDLESS = SHORT | {"train.steps": 10**5, "train.checkpoint_every": 10**5}


def run_scenario(scenario, folder):
    command = [sys.executable, "-m", "tests.cluster.test_api_on_ray", scenario.__name__, folder]
    finished = Started(command, {}).finish()
    assert finished.status == 0 and "The scenario has ended." in finished.out, finished.err


def assert_interrupt_saves(storage, call, *arguments, settings=ENDLESS):
    def training():
        return [run for run in Run.all(Location.parse(storage)) if last_row(run)]

    def interrupt():
        wait_until(training, 600)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with assert_state_unchanged(), pytest.raises(KeyboardInterrupt):
        call(*arguments, recipe="smoke", settings=settings, storage=storage)
    assert training() and all(last_checkpoint(run) >= last_row(run) for run in training())


def assert_ray_has_ended(ray):
    assert not ray.is_initialized()
    wait_until(lambda: all(each.status() == psutil.STATUS_ZOMBIE for each in descendants()), 60)


def assert_nothing_is_reserved(ray):
    def reserved():
        return [g for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]

    wait_until(lambda: not reserved(), 60)


async def own_ray_twice_and_then_the_users(folder):
    (folder / "only_on_this_path.py").write_text("def double(number): return 2 * number")
    sys.path.append(str(folder))
    from only_on_this_path import double

    def job():
        with process.preserve_process_state(), process.exclusive_job(handle_signals=True):
            doubled = list(RayCompute().map(double, [21]))
            return doubled, sys.modules["ray"].nodes()[0]["NodeManagerAddress"]

    with assert_state_unchanged(), ThreadPoolExecutor(1) as thread:
        assert thread.submit(job).result() == ([42], "127.0.0.1")
    import ray

    assert_ray_has_ended(ray)

    os.environ["RAY_ADDRESS"] = "local"
    assert_interrupt_saves(folder / "store", api.pretrain)
    assert_ray_has_ended(ray)

    del os.environ["RAY_ADDRESS"]
    ray.init(address="local", num_cpus=1, include_dashboard=False)
    with assert_state_unchanged():
        assert api.pretrain(recipe="smoke", settings=SHORT, storage=folder / "store")["step"] == 2
    assert_nothing_is_reserved(ray)
    assert ray.get(ray.remote(lambda: "still running").remote()) == "still running"


async def interrupted_sweep_and_study_on_the_users_ray(folder):
    import ray

    ray.init(address="local", num_cpus=1, include_dashboard=False)
    assert_interrupt_saves(folder / "sweep", api.sweep, "depth")
    assert_nothing_is_reserved(ray)
    no_tasks = {"study.tasks": []}
    assert_interrupt_saves(folder / "study", api.run, settings=ENDLESS | no_tasks)
    assert_nothing_is_reserved(ray)
    with assert_state_unchanged():  # its stages reuse the processes of the interrupted ones
        result = api.run(recipe="smoke", settings=SHORT | no_tasks, storage=folder / "study")
    assert result["report"] and not result["failed"], result


@pytest.mark.cluster
def test_calls_start_and_end_their_own_ray_and_leave_the_users_running(tmp_path):
    run_scenario(own_ray_twice_and_then_the_users, tmp_path)


@pytest.mark.slow
def test_an_interrupted_sweep_or_study_leaves_the_users_ray_usable(tmp_path):
    run_scenario(interrupted_sweep_and_study_on_the_users_ray, tmp_path)


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](Path(sys.argv[2])))
    print("The scenario has ended.")
