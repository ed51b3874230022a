"""benchmarks/gpu_server.py, on a CPU, in an environment like that of a stock CUDA image."""

import re
import subprocess

import pytest

from conceptserve.models import loading
from conceptserve.models.loaders import weights
from helpers import REPOSITORY, run_cli

pytestmark = pytest.mark.slow
SCRIPT = REPOSITORY / "benchmarks/gpu_server.py"


def test_gpu_server_runs_from_source_tree_on_python_3_12(explainer, tmp_path):
    subprocess.run([REPOSITORY / "scripts/install-python-3.12"], check=True)
    python = REPOSITORY / ".tools/venv-3.12/bin/python3.12"
    model_file = tmp_path / "model.safetensors"
    model_file.write_bytes(
        weights.serialize_weights(loading.restore_model(explainer.spec, None, None))
    )
    # Hide Java, Redis and the downloaded models.
    environment = dict.fromkeys(["PATH", "HF_HOME", "HF_HUB_CACHE"], str(tmp_path))
    environment["PYTHONPATH"] = str(REPOSITORY / "service")
    flags = f"--device cpu --processes 1 --count 8 --clients 4 --seconds 2 --model {model_file}"
    arguments = SCRIPT, *flags.split(), "--parts", "embedded", "stages"
    output = run_cli(*arguments, executable=python, env=environment).stdout
    assert re.findall(r"float32 over (\w+) against the CPU", output) == ["REST", "gRPC"]
    rows = re.findall(r"^\| embedded, 1 processes \| (\w+) \| float32, \w+ \| [1-9]", output, re.M)
    assert rows == ["REST", "gRPC"]
    assert len(re.findall(r"^\| [^|]+ \| [1-9][\d,]* \|$", output, re.M)) == 5
