"""Third-party telemetry is disabled: it writes no file and opens no connection."""

import ipaddress
import re
import subprocess
from pathlib import Path

import httpx
import pytest

import project
import synthetic
import toy
from helpers import require_program
from processes import BIN, Gateway

pytestmark = pytest.mark.slow


def read_destinations(trace_file):
    """Return every IP address that the traced processes connected or sent to."""
    pattern = r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"'
    addresses = [
        ipaddress.ip_address(a or b) for a, b in re.findall(pattern, trace_file.read_text())
    ]
    return {getattr(address, "ipv4_mapped", None) or address for address in addresses}


def test_bake_and_server_leave_no_telemetry_file_and_connect_nowhere(toy_data, tmp_path):
    (home := tmp_path / "home").mkdir()
    # Not inherited: some libraries turn their telemetry off when they see a variable such as CI.
    variables = {"HOME": home, "TMPDIR": home, "CONCEPTSERVE_CACHE_DIR": tmp_path / "cache"}
    variables["MPLCONFIGDIR"] = tmp_path / "fonts"
    command = [
        *(require_program("strace"), "--daemonize", "--follow-forks", "--seccomp-bpf"),
        *("--output-append-mode", "--output", trace_file := tmp_path / "trace"),
        "--trace=bind,connect,sendto,sendmsg,sendmmsg",
        *("env", "-i", *(f"{name}={value}" for name, value in variables.items())),
        BIN / "conceptserve",
    ]
    model_file = project.export_onnx(toy.Planted(), tmp_path / "model.onnx")
    (labels_file := tmp_path / "labels.txt").write_text("\n".join(toy.LABELS))
    bake_arguments = [
        *("bake", "--model", model_file, "--labels", labels_file, "--out", tmp_path / "bundle"),
        *("--concepts", toy_data / "patches", "--reference", toy_data / "reference"),
        *("--transform", "toy:transform"),
    ]
    subprocess.run([*command, *bake_arguments], check=True, cwd=Path(toy.__file__).parent)
    with Gateway(tmp_path / "bundle", command=[*command, "serve"]) as server:
        response = httpx.post(f"{server.url}/v1/explain", content=synthetic.make_jpeg(0))
    assert response.json()["model"]["engine"] == "openvino"
    # The server's own bind shows that the trace works.
    assert {address.is_loopback for address in read_destinations(trace_file)} == {True}
    assert [path for path in home.rglob("*") if path.is_file()] == []
