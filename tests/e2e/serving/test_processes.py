"""Multi-process serving: load distribution and shutdown."""

import re
import sys

import httpx
import psutil
import pytest

import synthetic
from helpers import REPOSITORY, run_cli
from load import connect_grpc, make_unique, measure_throughput
from processes import Gateway, wait_until

pytestmark = pytest.mark.slow

CAT = synthetic.IMAGE_PATHS[0].read_bytes()


def list_workers(server):
    return [
        process
        for process in server.list_process_tree()
        if "spawn_main" in " ".join(process.cmdline())
    ]


def test_workers_share_ports_aggregate_metrics_and_drain(explainer):
    with Gateway("--processes", 2) as server:
        assert all(httpx.get(f"{server.url}/readyz").is_success for _ in range(8))
        for _ in range(24):
            assert (
                "because of a cat"
                in httpx.post(f"{server.url}/v1/explain", content=make_unique(CAT)).text
            )
        wait_until(lambda: server.metric("conceptserve_images_total") == 24, 5)
        assert 0 < server.metric("conceptserve_images_total", process="1") < 24
        assert measure_throughput(connect_grpc(server.grpc_address), [CAT], 2, 0.5).per_second > 0
        port = server.url.rpartition(":")[2]
        assert (
            "Cannot listen"
            in run_cli("serve", "--processes", 2, "--http-port", port, status=1).stderr
        )
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_workers_exit_when_sibling_or_parent_is_killed(explainer):
    with Gateway("--processes", 2) as server:
        list_workers(server)[0].kill()
        assert server.process.wait(30) == 1
    with Gateway("--processes", 2) as server:
        orphans = list_workers(server)
        server.process.kill()
        wait_until(
            lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in orphans),
            30,
        )


def test_serve_exits_1_if_one_worker_gets_sigterm(explainer):
    with Gateway("--processes", 2) as server:
        (worker := list_workers(server)[1]).terminate()
        assert server.process.wait(30) == 1
        assert f"process {worker.pid} was stopped" in server.output


def test_startup_error_is_printed_once_for_multiple_workers(tmp_path):
    process = run_cli(
        "serve", tmp_path, "--processes", 2, "--http-port", 0, "--grpc-port", 0, status=1
    )
    assert process.stderr.count("is not a bundle") == 1


def test_serve_exits_0_after_model_conversion(tmp_path):
    with Gateway(env={"CONCEPTSERVE_CACHE_DIR": tmp_path}) as server:
        assert httpx.post(f"{server.url}/v1/explain", content=CAT).is_success
        server.process.terminate()
        assert server.process.wait(30) == 0


@pytest.mark.figures
def test_gpu_server_benchmark_runs_on_cpu_without_java_redis_or_openvino(explainer, tmp_path):
    from conceptserve.models import loading
    from conceptserve.models.loaders import weights

    model = tmp_path / "model.safetensors"
    model.write_bytes(weights.serialize_weights(loading.restore_model(explainer.spec, None, None)))
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(dict.fromkeys(['openvino', 'redis', 'ts']))"
    )
    env = dict.fromkeys(["PATH", "PYTHONPATH", "HF_HOME", "HF_HUB_CACHE"], str(tmp_path))
    flags = f"--device cpu --processes 2 --count 8 --seconds 3 --model {model}".split()
    process = run_cli(
        REPOSITORY / "benchmarks/gpu_server.py", *flags, executable=sys.executable, env=env
    )
    print(process.stdout, process.stderr)
    assert re.findall(r"float32 over (\w+) against the CPU", process.stdout) == ["REST", "gRPC"]
    rows = re.findall(r"^\| 2 \| (\w+) \| float32 \| \w+ \| 100.0% \| [1-9]", process.stdout, re.M)
    assert rows == ["REST", "gRPC"]
