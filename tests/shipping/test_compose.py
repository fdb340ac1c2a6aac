import json
import shutil
import subprocess
import urllib.request

import pytest
from mlflow import MlflowClient

from pipeline.io.storage import Location
from pipeline.runs.run import Run
from tests.support.command import REPOSITORY
from tests.support.servers import BIN, free_port, serving
from tests.support.tiny import execute_tiny, tiny_batch

SECRETS = (
    "RAY_AUTH_TOKEN",
    "S3_PASSWORD",
    "POSTGRES_PASSWORD",
    "MLFLOW_PASSWORD",
    "MLFLOW_SECRET_KEY",
)
ON_CPUS = ["-f", "docker/compose.yaml"]
ON_GPUS = [*ON_CPUS, "-f", "docker/compose.gpu.yaml"]


@pytest.fixture
def env_file(tmp_path):
    subprocess.run([shutil.copy(REPOSITORY / "docker/write-env", tmp_path)], check=True)
    return tmp_path / ".env"


def secrets_in(env_file):
    return dict(line.split("=") for line in env_file.read_text().split())


@pytest.fixture(params=[ON_CPUS, ON_GPUS], ids=["cpu", "gpu"])
def services(request, program, env_file):
    arguments = *request.param, "--env-file", env_file, "config", "--format", "json"
    return json.loads(program("docker-compose", *arguments).stdout)["services"]


def test_services_are_probed_private_and_keep_secrets_off_command_lines(services, env_file):
    assert set(services) == {"head", "worker", "s3", "mlflow", "postgres"}
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        commands = json.dumps([service["command"], service["healthcheck"]["test"]])
        assert not [secret for secret in secrets_in(env_file).values() if secret in commands]
    assert services["s3"]["volumes"] and services["postgres"]["volumes"]


def test_every_ray_node_has_the_storage_mlflow_and_the_token(services, env_file):
    for name in ("head", "worker"):
        environment = services[name]["environment"]
        assert environment["VIRTEX_STORAGE"] == "s3://virtex/store"
        assert environment["MLFLOW_TRACKING_URI"] == "http://mlflow:5000"
        assert environment["RAY_AUTH_MODE"] == "token"
        assert environment["RAY_AUTH_TOKEN"] == secrets_in(env_file)["RAY_AUTH_TOKEN"]
        assert services[name]["ulimits"]["nofile"]["soft"] >= 65536
        assert services[name]["image"] == services["mlflow"]["image"]


@pytest.mark.parametrize("secret", SECRETS)
def test_no_secret_has_a_default(program, env_file, secret):
    env_file.write_text(env_file.read_text().replace(secret, "OTHER"))
    finished = program("docker-compose", *ON_CPUS, "--env-file", env_file, "config", check=False)
    assert finished.returncode and secret in finished.stderr and "write-env" in finished.stderr


def test_secrets_are_random_private_and_never_replaced(env_file):
    written = secrets_in(env_file)
    assert len(set(written.values())) == len(SECRETS) and min(map(len, written.values())) >= 32
    assert env_file.stat().st_mode & 0o077 == 0
    subprocess.run([env_file.with_name("write-env")], check=True)
    assert secrets_in(env_file) == written


def test_an_earlier_file_gets_the_secrets_that_it_lacks(env_file):
    env_file.write_text("POSTGRES_PASSWORD=kept\nWORKERS=3")
    subprocess.run([env_file.with_name("write-env")], check=True)
    written = secrets_in(env_file)
    assert set(written) == {*SECRETS, "WORKERS"}
    assert (written["POSTGRES_PASSWORD"], written["WORKERS"]) == ("kept", "3")


@pytest.mark.cluster
@pytest.mark.parametrize("services", [ON_CPUS], indirect=True)
def test_mlflow_answers_its_probe_and_the_head_but_no_stranger(
    services, virtex, tmp_path, monkeypatch
):
    """The server's own command and environment, with local files for PostgreSQL and S3."""
    server, head = services["mlflow"], services["head"]["environment"]
    port = str(free_port())
    url = f"http://127.0.0.1:{port}"

    def local(text):
        text = text.replace("postgresql+psycopg2://mlflow@postgres", f"sqlite:///{tmp_path}")
        return text.replace("s3://virtex", f"{tmp_path}/s3").replace("0.0.0.0", "127.0.0.1")

    env = {k: v.replace("/app", str(tmp_path)) for k, v in server["environment"].items()}
    users = (REPOSITORY / "docker/mlflow-auth.ini").read_text()
    (tmp_path / "mlflow-auth.ini").write_text(local(users))
    command = [BIN / "mlflow", *map(local, server["command"][1:]), f"--port={port}", "--workers=1"]
    probe = server["healthcheck"]["test"][-1].replace("5000", port)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
    with serving(command, probe, tmp_path / "log", env):
        for path in ("/", "/api/2.0/mlflow-artifacts/artifacts", "/api/2.0/mlflow/runs/get"):
            with pytest.raises(OSError, match="401"):
                urllib.request.urlopen(url + path)
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", head["MLFLOW_TRACKING_USERNAME"])
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "password1234")  # MLflow's former default
        monkeypatch.setenv("VIRTEX_TRACKING", "off")
        execute_tiny(Run(Location.parse(virtex.storage), "run"), tiny_batch)
        assert virtex("sync").status == 1
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", head["MLFLOW_TRACKING_PASSWORD"])
        (sent,) = virtex("sync", "--json").json["runs"]
        assert MlflowClient(url).get_run(sent["mlflow_run_id"]).data.metrics["step"] == 24
    assert list((tmp_path / "s3").rglob("config.yaml"))
