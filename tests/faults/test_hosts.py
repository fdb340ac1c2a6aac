"""A cluster of three hosts, joined as the compose file and the Slurm script do it.

The head also runs MinIO and MLflow. The tests share the cluster, and the last one ends it.
"""

import json
import re
import shlex
import shutil
import sys
import time

import psutil
import pytest
import yaml

from tests.support.command import REPOSITORY, wait_until
from tests.support.hosts import three_hosts
from tests.support.runs import RUN, has_traceback
from tests.support.servers import BIN, BUCKET

pytestmark = pytest.mark.slow

VIRTEX = sys.executable, "-m", "pipeline.cli"
STEPS = 30
TRAIN = *VIRTEX, *RUN, f"train.steps={STEPS}", "cluster.workers=2"

COMPARE = """
import json, os, sys, mlflow
from pipeline.io.storage import Location
from pipeline.runs.run import Run
from tests.support.runs import assert_same
cut, whole = (Run(Location.parse(os.environ["VIRTEX_STORAGE"]), n) for n in sys.argv[1:])
assert_same(cut, whole)
history = mlflow.MlflowClient().get_metric_history(cut.result()["mlflow_run_id"], "loss")
print(json.dumps(sorted(each.step for each in history)))
"""

# A command that says when it is about to enter a function of Ray, and waits for leave to go on.
PAUSING_BEFORE = """
import functools, os, sys, time, ray
from pipeline.cli import main
*path, name = sys.argv[1].split(".")
owner = functools.reduce(getattr, path[1:], ray)
original = getattr(owner, name)
def paused(*arguments, **options):
    print("paused", file=sys.stderr, flush=True)
    while not os.path.exists("/tmp/go-on"):
        time.sleep(0.05)
    return original(*arguments, **options)
setattr(owner, name, paused)
sys.exit(main(["doctor"]))
"""


def with_slurm_functions(command):
    script = (REPOSITORY / "infra/slurm/ray.sbatch").read_text()
    pattern = r"^(?:run_node|head_address_option)\(\) \{\n.*?^\}\n"
    return "bash", "-c", "".join(re.findall(pattern, script, re.M | re.S)) + command


def as_slurm_does(host, options, cpus):
    command = with_slurm_functions(f"ulimit -Sn 1024; run_node {options}")
    return host.start(*command, SLURM_CPUS_ON_NODE=str(cpus))


def as_compose_does(host):
    worker = yaml.safe_load((REPOSITORY / "docker/compose.yaml").read_text())["services"]["worker"]
    assert worker["restart"] == "unless-stopped"
    command = f"for _ in 1 2 3 4 5; do {' '.join(worker['command'])}; done"
    return host.start("bash", "-c", command, WORKER_CPUS="1")


def wait_for_port(host, port, server):
    connect = "bash", "-c", f"exec 3<>/dev/tcp/head/{port}"
    server.until(lambda: time.sleep(1) or not host.start(*connect).finish().status)


def seldom(condition):
    return lambda: time.sleep(0.2) or condition()


def started(node):
    """Nodes start one by one, because Ray gives each only seconds."""
    node.until(seldom(lambda: "Ray runtime started" in node.out))
    return node


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    if not (shutil.which("minio", path=BIN) or shutil.which("minio")):
        pytest.skip("minio is not installed; `make env` takes it from conda-forge")
    with three_hosts(tmp_path_factory.mktemp("hosts")) as network:
        head = network.head
        (head.disk / "minio" / BUCKET).mkdir(parents=True)
        mlflow = "mlflow server --host=0.0.0.0 --workers=1 --allowed-hosts=head:5000"
        stores = "--backend-store-uri=sqlite:////tmp/mlflow.db --artifacts-destination=/tmp/mlflow"
        servers = {
            9000: head.start("minio", "server", "/tmp/minio", "--address", ":9000"),
            5000: head.start(*shlex.split(f"{mlflow} {stores}")),
        }
        nodes = [
            started(as_slurm_does(head, "--head --port=6379 $(head_address_option)", cpus=0)),
            started(as_compose_does(network.a)),
            started(as_slurm_does(network.b, "--address=head:6379", cpus=1)),
        ]
        for port, server in servers.items():
            wait_for_port(network.a, port, server)
        yield network
    for process in (*servers.values(), *nodes):
        process.finish(30)


def start_and_train_a_while(network, name, *more, on=None):
    driver = (on or network.head).start(*TRAIN, "--name", name, *more)
    stored = network.head.disk / "minio" / BUCKET / "store/runs" / name / "checkpoints"
    driver.until(lambda: any(stored.glob("*.json")))
    return driver


def test_the_slurm_script_gives_ray_the_heads_address_and_more_open_files(network):
    option = network.head.run(*with_slurm_functions("head_address_option"))
    assert option.strip() == f"--node-ip-address={network.head.address}"
    soft, hard = network.b.processes("raylet")[0].rlimit(psutil.RLIMIT_NOFILE)
    assert soft == hard


def test_the_doctor_sums_across_hosts_whose_names_resolve_to_loopback(network):
    for host in (network.head, network.a, network.b):
        assert host.run("hostname", "-i").split() == ["127.0.1.1"]
    report = json.loads(
        network.head.start(*VIRTEX, "doctor", "data.cache_gb=1", "--json").finish().out
    )
    assert not report["failed"], [each for each in report["checks"] if each["status"] == "failed"]
    assert {each["node"].split()[0] for each in report["checks"]} == {
        *("head", "node-a", "node-b", "cluster")
    }
    assert "2 ranks" in report["checks"][-1]["detail"]


def test_a_run_ends_with_the_same_weights_after_a_host_was_cut_off(network):
    driver = start_and_train_a_while(network, "cut")
    network.cut_off(network.b)
    try:
        driver.until(seldom(lambda: "Waiting for room for 2 workers" in driver.err))
    finally:
        network.bring_back(network.b)
    finished = driver.finish()
    assert (finished.json["workers"], finished.json["nodes"]) == (2, 2)
    assert "Restarting from the last checkpoint" in finished.err
    assert not has_traceback(finished), finished.err

    whole = network.head.start(*TRAIN, "--name", "whole").finish()
    assert whole.json["nodes"] == 2 and "Restarting" not in whole.err
    tracked = json.loads(network.head.run(sys.executable, "-c", COMPARE, "cut", "whole"))
    assert tracked == list(range(1, STEPS + 1))
    for host in (network.a, network.b):
        assert any((host.disk / "cache").rglob("*")), "each host has its own cache"


def test_drivers_give_up_within_a_minute_of_the_death_of_their_head(network):
    host = network.a
    drivers = {"training": start_and_train_a_while(network, "long", "train.steps=9999", on=host)}
    for function in (
        "ray.init",
        "ray._private.worker.connect",
        "ray._raylet.CoreWorker",
        "ray.nodes",
    ):
        drivers[function] = paused = host.start(sys.executable, "-c", PAUSING_BEFORE, function)
        paused.until(lambda paused=paused: "paused" in paused.err)

    (gcs,) = network.head.processes("gcs_server")
    network.cut_off(host)  # so that nothing tells its drivers
    gcs.kill()
    died = time.monotonic()
    (host.disk / "go-on").touch()
    wait_until(
        seldom(lambda: all(each.process.poll() is not None for each in drivers.values())), 300
    )
    waited = time.monotonic() - died
    for name, driver in drivers.items():
        finished = driver.finish()
        assert finished.status and "has not answered" in finished.err, (name, finished.err)
        assert not has_traceback(finished), (name, finished.err)
    assert waited < 60
