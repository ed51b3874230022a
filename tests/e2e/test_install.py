"""The installed package, run from outside the checkout."""

import json
import re
import subprocess
import sys
import venv

import httpx
import pytest

import synthetic
from helpers import create_dependency_venv, require_program, run_cli
from processes import Explorer, Gateway

pytestmark = pytest.mark.slow


def run_pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


@pytest.mark.parametrize("install_method", ["wheel", "git"])
def test_installed_package_explains_and_serves(explainer, clone, tmp_path, install_method):
    source = f"git+file://{clone}"
    if install_method == "wheel":
        run_pip("wheel", "--no-deps", "--wheel-dir", tmp_path, clone)
        (source,) = tmp_path.glob("*.whl")
    run_pip(
        "--python",
        create_dependency_venv(venv_directory := tmp_path / "venv"),
        "install",
        "--no-deps",
        source,
    )
    command = venv_directory / "bin/conceptserve"

    process = run_cli(
        "explain", synthetic.IMAGE_PATHS[0], "--json", executable=command, cwd=tmp_path
    )
    assert json.loads(process.stdout)["concepts"][0]["name"] == "cat's face"
    require_program("java" if install_method == "wheel" else "curl")
    backend = ("--backend", "torchserve", "--threads", 1) if install_method == "wheel" else ()
    with Gateway(*backend, command=(command, "serve"), cwd=tmp_path) as server:
        curl_command = re.search("curl .*", server.output)[0]
        curl_process = subprocess.run(curl_command, shell=True, capture_output=True, check=True)
        assert "because of a cat" in json.loads(curl_process.stdout)["summary"]
        for path in ("main.js", "shared/photo-explainer.js", "shared/report.css"):
            assert httpx.get(f"{server.url}/page/{path}").is_success
    with Explorer(command=command, cwd=tmp_path) as explorer:
        for path in ("plotly.js", "page/main.js", "page/views/cards.js", "page/views.css"):
            assert explorer.http.get(f"{explorer.origin}/{path}").is_success


def test_client_installs_without_torch(clone, embedded, tmp_path):
    venv.create(tmp_path)
    python = tmp_path / "bin/python"
    run_pip("--python", python, "install", f"git+file://{clone}#subdirectory=deploy/client")
    code = f"import conceptserve; print(conceptserve.Client({embedded.url!r}).explain({str(synthetic.IMAGE_PATHS[0])!r}).summary)"  # noqa: E501
    assert "because of a cat" in run_cli("-c", code, executable=python, cwd=tmp_path).stdout
    assert not {"torch", "numpy"} & {path.name for path in tmp_path.glob("lib/*/site-packages/*")}
