"""The files in deploy/, validated by the programs that consume them."""

import json
import math
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import pytest
import yaml

import synthetic
from conceptserve.images import text as fonts
from conceptserve.serving.settings import Settings
from helpers import REPOSITORY, create_dependency_venv, require_program
from load import make_unique
from processes import ChildProcess, Gateway, find_free_port, wait_until

DEPLOY = REPOSITORY / "deploy"
CHART = DEPLOY / "helm/conceptserve"
CAT = synthetic.IMAGE_PATHS[0].read_bytes()
VARIABLES = {f"CONCEPTSERVE_{name.upper()}" for name in (*Settings.model_fields, "bundles")}

VALUES = {
    "default": {},
    "everything": {
        "bundle": {"source": "volume", "claim": "bundles", "path": "current"},
        "settings": {"max_bytes": 20_000_000, "explain_share": 0},
        "tls": {"existingSecret": "certificate"},
        "gpus": 1,
        "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}, {"name": "HF_TOKEN", "value": "t"}],
        "autoscaling": {"enabled": True, "metric": "queue"},
        "serviceMonitor": {"enabled": True},
        "networkPolicy": {"from": [{"podSelector": {}}]},
        "bake": {"enabled": True, "claim": "data", "args": ["recipe.toml", "--out", "new"]},
    },
    "external": {
        "backend": "embedded",
        "bundle": {"source": "url", "url": "s3://models/cats"},
        "envFrom": [{"secretRef": {"name": "s3"}}],
        "auth": {"existingSecret": "keys"},
        "redis": {"externalSecret": "our-redis"},
        "autoscaling": {"enabled": True},
    },
}
SERVICE_MONITOR_CRD = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {plural: servicemonitors, kind: ServiceMonitor}
  versions:
    - {name: v1, served: true, storage: true,
       schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
"""


def run_program(name, *arguments, text=None, check=True, **kwargs):
    command = [require_program(name), *map(str, arguments)]
    process = subprocess.run(command, input=text, capture_output=True, text=True, **kwargs)
    assert not check or process.returncode == 0, process.stdout + process.stderr
    return process


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    etcd_url, peer_url, port = (
        f"http://127.0.0.1:{find_free_port()}",
        f"http://127.0.0.1:{find_free_port()}",
        find_free_port(),
    )
    run_program("openssl", "genrsa", "-out", directory / "key", 2048)
    (directory / "tokens").write_text("token,admin,admin,system:masters")
    etcd_flags = (
        f"--listen-client-urls {etcd_url} --advertise-client-urls {etcd_url} "
        f"--listen-peer-urls {peer_url}"
    )
    api_flags = f"""--etcd-servers {etcd_url} --bind-address 127.0.0.1 --advertise-address 127.0.0.1
        --secure-port {port} --endpoint-reconciler-type none --cert-dir . --token-auth-file tokens
        --service-account-key-file key --service-account-signing-key-file key
        --service-account-issuer test --service-cluster-ip-range 10.0.0.0/24"""
    access_flags = (
        f"--server https://127.0.0.1:{port} --token token --insecure-skip-tls-verify".split()
    )

    def run(*arguments, **kwargs):
        return run_program("kubectl", *access_flags, "--cache-dir", directory, *arguments, **kwargs)

    with (
        ChildProcess([require_program("etcd"), *etcd_flags.split()], cwd=directory),
        ChildProcess([require_program("kube-apiserver"), *api_flags.split()], cwd=directory) as api,
    ):
        api.wait_for(lambda: run("get", "namespace", "default", check=False).returncode == 0)
        run("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
        run("apply", "-f", "-", text=SERVICE_MONITOR_CRD)
        api.wait_for(lambda: run("get", "servicemonitors", check=False).returncode == 0)
        yield run
        api.process.kill()


def render_chart(name, values, **kwargs):
    return run_program(
        "helm", "template", name, CHART, "-f", "-", text=json.dumps(values), **kwargs
    )


@pytest.mark.parametrize("name", VALUES)
@pytest.mark.slow
def test_kubernetes_accepts_rendered_chart(kubectl, name):
    text = render_chart(name, VALUES[name]).stdout
    kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f", "-", text=text)
    deployment = json.loads(
        kubectl("get", "deployment", f"{name}-conceptserve", "-o", "json").stdout
    )
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    env = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert (
        {"CONCEPTSERVE_API_KEYS", "CONCEPTSERVE_REDIS"}
        <= env.keys()
        <= VARIABLES | {"REDIS_PASSWORD", "HF_HUB_OFFLINE", "HF_TOKEN"}
    )
    kinds = [manifest["kind"] for manifest in yaml.safe_load_all(text) if manifest]
    assert kinds.count("Deployment") == (1 if name == "external" else 2)
    if name == "everything":
        assert {"Job", "HorizontalPodAutoscaler", "ServiceMonitor", "PodDisruptionBudget"} < set(
            kinds
        )
        assert (env["CONCEPTSERVE_MAX_BYTES"], env["CONCEPTSERVE_EXPLAIN_SHARE"]) == (
            "20000000",
            "0",
        )
        assert container["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert env.get("CONCEPTSERVE_DEVICE") == ("cuda" if name == "everything" else None)


def test_bake_job_inherits_env_and_requires_gpu():
    def render_job(**changes):
        manifests = yaml.safe_load_all(render_chart("cats", VALUES["everything"] | changes).stdout)
        (job,) = (manifest for manifest in manifests if manifest and manifest["kind"] == "Job")
        return job["metadata"]["name"], job["spec"]["template"]["spec"]["containers"][0]

    name, container = render_job()
    assert container["args"] == ["bake", "--device", "cuda", "recipe.toml", "--out", "new"]
    assert container["env"][1:] == VALUES["everything"]["env"]
    assert render_job(gpus=0)[1]["args"] == ["bake", "recipe.toml", "--out", "new"]
    # A Job is immutable, and a new name reruns it, so the name changes only with the spec.
    assert render_job(env=[])[0] != name == render_job(replicas=5)[0]


@pytest.mark.parametrize(
    "values", [{"backend": "triton"}, {"replica": 3}, {"bundle": {"source": "url"}}]
)
def test_chart_schema_rejects_invalid_values(values):
    assert "schema" in render_chart("wrong", values, check=False).stderr


def test_compose_file_matches_chart_limits_and_binds_loopback():
    process = run_program(
        "docker-compose", "-f", DEPLOY / "compose.yaml", "config", env=os.environ | {"API_KEY": "k"}
    )
    services = yaml.safe_load(process.stdout)["services"]
    assert services["conceptserve"]["environment"].keys() <= VARIABLES
    limits = yaml.safe_load((CHART / "values.yaml").read_text())["resources"]["limits"]
    assert float(services["conceptserve"]["cpus"]) == float(limits["cpu"])
    assert int(services["conceptserve"]["mem_limit"]) == int(limits["memory"][:-2]) * 2**30
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert all(Path(volume["source"]).exists() for volume in service.get("volumes", []))


def test_alert_rules_pass_promtool():
    run_program("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    run_program("promtool", "test", "rules", DEPLOY / "prometheus/rules.test.yaml")


@pytest.mark.slow
def test_dashboard_queries_all_return_data(embedded, tmp_path):
    target = {"job_name": "conceptserve", "static_configs": [{"targets": [embedded.url[7:]]}]}
    config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [target]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$__rate_interval", "1m")
        for panel in panels
        for target in panel["targets"]
    ]
    address = f"127.0.0.1:{find_free_port()}"

    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data"

    def find_empty_queries():
        for image in (CAT, make_unique(CAT)):
            httpx.post(f"{embedded.url}/v1/explain", content=image)
        responses = {
            q: httpx.get(f"http://{address}/api/v1/query", params={"query": q}).json()
            for q in queries
        }
        return [
            query
            for query, response in responses.items()
            if not any(
                math.isfinite(float(sample["value"][1])) for sample in response["data"]["result"]
            )
        ]

    with ChildProcess(
        [require_program("prometheus"), f"--web.listen-address={address}", *flags], cwd=tmp_path
    ) as prometheus:
        prometheus.wait_for(lambda: httpx.get(f"http://{address}/-/ready").is_success)
        deadline = time.monotonic() + 40
        while (missing := find_empty_queries()) and time.monotonic() < deadline:
            time.sleep(0.3)
    assert len(queries) > 12
    assert missing == []
    run_program("promtool", "check", "metrics", text=httpx.get(f"{embedded.url}/metrics").text)


def test_entrypoint_preserves_user_env_and_appends_gke_driver_path(tmp_path):
    for directory in ("bin", "seed"):
        (tmp_path / directory).mkdir()
    entrypoint = shutil.copy(DEPLOY / "image/entrypoint", tmp_path / "bin")
    (tmp_path / "bin/conceptserve").write_text("#!/bin/sh\nexec env\n")
    (tmp_path / "bin/conceptserve").chmod(0o755)

    def get_environment(**overrides):
        base = {"PATH": os.environ["PATH"], "TMPDIR": str(tmp_path)}
        lines = run_program("sh", entrypoint, env=base | overrides).stdout.splitlines()
        return dict(line.split("=", 1) for line in lines)

    default_env, custom_env = (
        get_environment(),
        get_environment(HF_HUB_CACHE="/models", LD_LIBRARY_PATH="/mine"),
    )
    assert default_env["HF_HUB_CACHE"] == f"{tmp_path}/conceptserve/hub"
    assert default_env["LD_LIBRARY_PATH"] == "/usr/local/nvidia/lib64"
    assert custom_env["HF_HUB_CACHE"] == "/models"
    assert custom_env["LD_LIBRARY_PATH"] == "/mine:/usr/local/nvidia/lib64"
    assert "HF_HUB_CACHE" not in get_environment(HF_HOME="/models")


@pytest.mark.figures
def test_docker_image_font_covers_cjk(tmp_path, monkeypatch, request):
    packages = re.findall(r"fonts-[\w-]+", (REPOSITORY / "Dockerfile").read_text())
    run_program("apt-get", "download", *packages, cwd=tmp_path)
    for package in tmp_path.glob("*.deb"):
        run_program("dpkg", "-x", package, tmp_path)
    monkeypatch.setenv("XDG_DATA_DIRS", str(tmp_path / "usr/share"))
    fonts._find_system_fonts.cache_clear()
    request.addfinalizer(fonts._find_system_fonts.cache_clear)
    for name in ("斑马条纹", "しま模様", "줄무늬"):
        font = fonts.TextBlock.fit(name, 200, 40, 16).font
        assert font.path.startswith(str(tmp_path))
        assert len({bytes(font.getmask(letter)) for letter in name}) == len(name)


@pytest.mark.slow
def test_docker_image_scripts_serve_offline_and_unprivileged(clone):
    require_program("java")
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (directory := Path(name)).chmod(0o755)
        create_dependency_venv(prefix := directory / "prefix")
        subprocess.run([clone / "deploy/image/install", prefix], check=True, capture_output=True)
        (temp_directory := directory / "tmp").mkdir()
        temp_directory.chmod(0o777)
        # Grant read access everywhere, since Python may be installed in root's home directory.
        capability_flags = "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"
        setpriv_command = [
            shutil.which("setpriv"),
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
            *capability_flags,
        ]
        command = [
            *(setpriv_command if os.geteuid() == 0 else []),
            prefix / "bin/entrypoint",
            "serve",
        ]
        env = {
            "TMPDIR": temp_directory,
            "CONCEPTSERVE_CACHE_DIR": "",
            "HF_ENDPOINT": "http://127.0.0.1:1",
        }
        # No GPU has this UUID, and TorchServe's JVM cannot parse UUIDs.
        env |= {"CUDA_VISIBLE_DEVICES": "GPU-00000000", "HF_HUB_CACHE": "", "HF_HOME": ""}
        # The torch engine loads the weights file, as in a CUDA image.
        arguments = "--backend", "torchserve", "--engine", "torch", "--threads", 1
        with Gateway(*arguments, command=command, env=env, cwd="/") as server:
            assert "because of a cat" in httpx.post(f"{server.url}/v1/explain", content=CAT).text
            assert {process.uids().effective for process in server.list_process_tree()} == {
                os.geteuid() or 65534
            }
        wait_until(lambda: not list(temp_directory.glob("ts-*")))
