import copy
import functools
import shlex
from importlib import metadata

import pytest
import yaml
from jsonschema import Draft4Validator

from pipeline.cli import build_parsers
from pipeline.config import DataConfig
from pipeline.manage.doctor.checks import SHARED_GB_PER_GPU
from pipeline.recipes.files import read_recipe
from pipeline.recipes.resolve import parse_overrides, resolve
from pipeline.runtime.sizing import LIMITS_VARIABLE, parse_limits
from tests.support.command import REPOSITORY

ROOT = REPOSITORY / "infra/kubernetes"
FOLDERS = sorted(
    str(file.parent.relative_to(ROOT))
    for file in ROOT.rglob("kustomization.yaml")
    if yaml.safe_load(file.read_text())["kind"] == "Kustomization"
)
JOBS = ["jobs/base", "jobs/pretrain", "jobs/study", "jobs/sweep", "kueue"]
WITH_RAY = ["cluster", *JOBS]


@pytest.fixture(scope="module")
def rendered(program):
    @functools.cache
    def render(folder):
        return list(yaml.safe_load_all(program("kustomize", "build", ROOT / folder).stdout))

    return render


@pytest.fixture(scope="module")
def schemas(real_data):
    found = {}
    for file in real_data("kuberay").glob("*.yaml"):
        crd = yaml.load(file.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))["spec"]
        (v1,) = (version for version in crd["versions"] if version["name"] == "v1")
        found[crd["names"]["kind"]] = strict(v1["schema"]["openAPIV3Schema"])
    return found


def strict(schema):
    """Kubernetes would drop an unknown field, so that a misspelt setting did nothing."""
    if "properties" in schema:
        inner = {name: strict(value) for name, value in schema["properties"].items()}
        return schema | {"properties": inner, "additionalProperties": False}
    children = ("items", "additionalProperties")
    return schema | {k: strict(schema[k]) for k in children if isinstance(schema.get(k), dict)}


def faults(value, schema):
    errors = Draft4Validator(schema).iter_errors(value)
    return [f"{error.json_path}: {error.message}" for error in errors]


def cluster_spec(manifest):
    return manifest["spec"].get("rayClusterSpec", manifest["spec"])


def groups(manifest):
    spec = cluster_spec(manifest)
    return [spec["headGroupSpec"], *spec["workerGroupSpecs"]]


def gigabytes(quantity):
    return int(quantity.removesuffix("Gi")) * 2**30 / 1e9


def test_every_ray_manifest_is_among_those_tested(rendered):
    with_ray = [f for f in FOLDERS if any("ray.io" in m["apiVersion"] for m in rendered(f))]
    assert with_ray == WITH_RAY


@pytest.mark.parametrize("folder", WITH_RAY)
def test_ray_manifests_fit_kuberays_schemas_strictly(rendered, schemas, folder):
    (manifest,) = rendered(folder)
    assert manifest["apiVersion"] == "ray.io/v1" and len(manifest["metadata"]["name"]) <= 47
    assert faults(manifest, schemas[manifest["kind"]]) == []

    misspelt = copy.deepcopy(manifest)
    groups(misspelt)[1]["template"]["spec"]["containers"][0]["envfrom"] = []
    assert "envfrom" in faults(misspelt, schemas[manifest["kind"]])[0]


def test_the_services_pods_fit_the_same_pod_schema(rendered, schemas):
    head = schemas["RayCluster"]["properties"]["spec"]["properties"]["headGroupSpec"]
    pods = [m["spec"]["template"] for m in rendered("services") if "template" in m.get("spec", {})]
    assert [faults(pod, head["properties"]["template"]) for pod in pods] == [[], []]


@pytest.mark.parametrize("folder", WITH_RAY)
def test_every_node_has_the_storage_mlflow_and_room(rendered, folder):
    services = {(m["kind"], m["metadata"]["name"]): m for m in rendered("services")}
    (manifest,) = rendered(folder)
    for group in groups(manifest):
        pod = group["template"]["spec"]
        (container,) = pod["containers"]
        assert ("ServiceAccount", pod["serviceAccountName"]) in services
        settings = services["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]
        assert settings["metadata"]["namespace"] == manifest["metadata"]["namespace"]
        assert settings["data"]["VIRTEX_STORAGE"].startswith("s3://")
        (port,) = services["Service", "mlflow"]["spec"]["ports"]
        assert settings["data"]["MLFLOW_TRACKING_URI"] == f"http://mlflow:{port['port']}"

        sizes = {v["name"]: gigabytes(v["emptyDir"]["sizeLimit"]) for v in pod["volumes"]}
        room = {mount["mountPath"]: sizes[mount["name"]] for mount in container["volumeMounts"]}
        gpus = int(container["resources"]["limits"].get("nvidia.com/gpu", 1))
        assert room["/dev/shm"] > gpus * SHARED_GB_PER_GPU
        assert room["/cache"] > DataConfig.cache_gb


@pytest.mark.parametrize("folder", WITH_RAY)
def test_ray_wants_a_token_and_stays_inside_the_cluster(rendered, folder):
    spec = cluster_spec(rendered(folder)[0])
    assert spec["authOptions"] == {"mode": "token"}
    assert spec["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert not spec["headGroupSpec"].get("enableIngress")
    assert spec["rayVersion"].split(".")[:2] == metadata.version("ray").split(".")[:2]


@pytest.mark.parametrize("folder", WITH_RAY)
def test_mlflow_is_the_server_of_compose_and_the_head_has_its_login(rendered, folder):
    services = {m["kind"]: m for m in rendered("services")}
    (server,) = services["Deployment"]["spec"]["template"]["spec"]["containers"]
    tested = yaml.safe_load((REPOSITORY / "docker/compose.yaml").read_text())["services"]["mlflow"]
    command = [each.replace("$(VIRTEX_STORAGE)", "s3://virtex") for each in server["args"]]
    assert command == tested["command"]
    env = {v["name"]: v.get("value") or v["valueFrom"]["secretKeyRef"] for v in server["env"]}
    assert set(env) == {name for name in tested["environment"] if not name.startswith("AWS_")}
    assert env["MLFLOW_AUTH_CONFIG_PATH"] == tested["environment"]["MLFLOW_AUTH_CONFIG_PATH"]

    (head,) = groups(rendered(folder)[0])[0]["template"]["spec"]["containers"]
    login = env["MLFLOW_AUTH_ADMIN_PASSWORD"]
    assert login == {"name": "mlflow-login", "key": "MLFLOW_TRACKING_PASSWORD"}
    assert {"secretRef": {"name": "mlflow-login"}} in head["envFrom"]
    assert services["ConfigMap"]["data"]["MLFLOW_TRACKING_USERNAME"] == "admin"


def test_nothing_else_is_exposed_and_no_secret_is_written_down(rendered):
    for manifest in (manifest for folder in FOLDERS for manifest in rendered(folder)):
        assert manifest["kind"] not in ("Ingress", "Secret")
        if manifest["kind"] == "Service":
            assert manifest["spec"].get("type", "ClusterIP") == "ClusterIP"


@pytest.mark.parametrize("folder", JOBS)
def test_entry_points_are_commands_that_we_accept(rendered, folder):
    _, script, *arguments = shlex.split(rendered(folder)[0]["spec"]["entrypoint"])
    assert (REPOSITORY / script).is_file()
    args = build_parsers()[1][(REPOSITORY / script).stem].parse_intermixed_args(arguments)
    resolve(read_recipe(args.recipe or "demo"), parse_overrides(args.settings), "pretrain")


@pytest.mark.parametrize("folder", WITH_RAY)
def test_the_head_knows_how_far_its_autoscaler_may_go(rendered, folder):
    (manifest,) = rendered(folder)
    head, workers = groups(manifest)
    env = {v["name"]: v["value"] for v in head["template"]["spec"]["containers"][0]["env"]}
    if not cluster_spec(manifest)["enableInTreeAutoscaling"]:
        assert LIMITS_VARIABLE not in env
        return
    pod = workers["template"]["spec"]["containers"][0]["resources"]["requests"]
    assert parse_limits(env[LIMITS_VARIABLE]) == {
        "GPU": workers["maxReplicas"] * int(pod["nvidia.com/gpu"]),
        "CPU": workers["maxReplicas"] * int(pod["cpu"]),
    }


def test_kueue_gets_a_job_of_fixed_size_whose_resources_its_queue_covers(rendered):
    (job,), queues = rendered("kueue"), {m["kind"]: m for m in rendered("kueue/queues")}
    label = job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"]
    assert label == queues["LocalQueue"]["metadata"]["name"]
    assert job["spec"]["shutdownAfterJobFinishes"]
    assert not cluster_spec(job)["enableInTreeAutoscaling"]
    workers = groups(job)[1]
    assert workers["minReplicas"] == workers["replicas"] == workers["maxReplicas"] > 0
    requests = workers["template"]["spec"]["containers"][0]["resources"]["requests"]
    (quota,) = queues["ClusterQueue"]["spec"]["resourceGroups"]
    assert set(requests) == set(quota["coveredResources"])
