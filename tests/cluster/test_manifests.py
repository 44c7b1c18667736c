"""The files of cluster/, against their schemas and each other. None of them is run here."""

import json
import os
import re
import subprocess
from importlib.metadata import distribution, version

import jsonschema
import pytest
import yaml

from serve_app import AppConfig, build
from serve_app.cli.config_file import load_config
from tests.cluster.files import CONFIGS, ROOT, node_settings, read_yaml

PAGE = (ROOT / "docs/cluster.md").read_text()
SERVICE = read_yaml("cluster/kuberay.yaml")
CLUSTER = SERVICE["spec"]["rayClusterConfig"]
HEAD, *WORKERS = (
    group["template"]["spec"] for group in [CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]]
)


def without_unknown_fields(schema):
    """Kubernetes refuses a field that a CRD does not list; JSON Schema must be told to."""
    if not isinstance(schema, dict):
        return schema
    strict = {key: without_unknown_fields(value) for key, value in schema.items()}
    if schema.get("type") == "object" and "properties" in schema:
        strict.setdefault("additionalProperties", False)
    return strict


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="needs the path of KubeRay's CRD")
def test_the_ray_service_fits_kuberays_crd():
    versions = read_yaml(os.path.abspath(os.environ["KUBERAY_CRD"]))["spec"]["versions"]
    (served,) = (each for each in versions if SERVICE["apiVersion"] == f"ray.io/{each['name']}")
    validator = jsonschema.Draft4Validator(
        without_unknown_fields(served["schema"]["openAPIV3Schema"])
    )
    validator.validate(SERVICE)
    assert not validator.is_valid(SERVICE | {"spec": SERVICE["spec"] | {"serveConfig": ""}})


def test_the_ray_service_holds_the_autoscaled_application():
    assert yaml.safe_load(SERVICE["spec"]["serveConfigV2"]) == read_yaml("configs/autoscaled.yaml")


def test_every_pod_has_the_nodes_settings():
    for pod in (HEAD, *WORKERS):
        settings = {each["name"]: each["value"] for each in pod["containers"][0]["env"]}
        assert settings.pop("RAY_SERVE_HAPROXY_BINARY_PATH").endswith("/cluster/run-haproxy")
        assert settings | {"RAY_AUTH_MODE": CLUSTER["authOptions"]["mode"]} == node_settings()


def test_only_the_head_takes_connections():
    (port,) = SERVICE["spec"]["serveService"]["spec"]["ports"]

    def declares_it(pod):
        return port["targetPort"] in [
            each["name"] for each in pod["containers"][0].get("ports", [])
        ]

    assert declares_it(HEAD) and not any(map(declares_it, WORKERS))


@pytest.mark.skipif(version("ray") < "2.61", reason="the files are for the Ray of our image")
def test_the_installed_ray_knows_every_setting():
    ray = distribution("ray").locate_file("ray")
    readers = ["serve/_private/constants.py", "_private/ray_constants.py"]
    known = "".join((ray / file).read_text() for file in readers)
    core = {"RAY_AUTH_MODE", "RAY_worker_niceness"}  # read by its C++
    assert [name for name in node_settings().keys() - core if f'"{name}"' not in known] == []


def test_the_launchers_file_fits_rays_schema():
    schema = distribution("ray").locate_file("ray/autoscaler/ray-schema.json")
    jsonschema.validate(read_yaml("cluster/aws.yaml"), json.loads(schema.read_text()))


def test_the_image_and_the_ray_service_name_one_ray():
    assert f"ray[serve]=={CLUSTER['rayVersion']}'" in (ROOT / "cluster/Dockerfile").read_text()


def test_the_image_copies_only_what_its_build_is_given():
    given = re.findall(r"^!(.+)", (ROOT / "cluster/Dockerfile.dockerignore").read_text(), re.M)
    for sources in re.findall(r"^COPY (.+) \S+$", (ROOT / "cluster/Dockerfile").read_text(), re.M):
        for source in sources.split():
            assert (ROOT / source).exists() and source.partition("/")[0] in given


def test_grace_periods_outlast_every_drain(weightless_model):
    longest_s = max(
        model.drain_timeout_s for file in CONFIGS for model in load_config(file, {}, {})[0].models
    )
    ingress = build(AppConfig(models=[{"model": weightless_model, "drain_timeout_s": longest_s}]))
    replica_s = ingress._bound_deployment._deployment_config.graceful_shutdown_timeout_s
    node_s = int(node_settings()["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
    slurm = re.search(r"--signal=B:TERM@(\d+)", (ROOT / "cluster/slurm.sbatch").read_text())
    outer_s = [
        *(pod["terminationGracePeriodSeconds"] for pod in (HEAD, *WORKERS)),
        SERVICE["spec"]["rayClusterDeletionDelaySeconds"],
        int(node_settings()["RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S"]),
        int(slurm[1]),
    ]
    assert longest_s < replica_s < node_s < min(outer_s)


@pytest.mark.parametrize("script", ["start-node", "run-haproxy", "slurm.sbatch"])
def test_scripts_parse(script):
    subprocess.run(["bash", "-n", ROOT / "cluster" / script], check=True)


def test_the_manual_names_every_config_and_no_missing_file():
    named = set(re.findall(r"(?<![\w/])(?:configs|cluster|benchmarks)/[\w./-]*\w", PAGE))
    assert [path for path in named if not (ROOT / path).exists()] == []
    ours = {f"configs/{file.name}" for file in CONFIGS if not file.name.startswith("trtllm-")}
    assert ours <= named
