"""Restricted host environments: closed streams, read-only caches and killed jobs."""

import json
import os
import signal
import subprocess
import sys
import zipfile

import httpx
import pytest
from PIL import Image

import toy
from conceptserve.bundle import storage
from conceptserve.core.errors import DataError, OptionError
from conceptserve.core.storage.staging import create_staging_directory
from conceptserve.serving.backends import archive, handler_settings
from conceptserve.serving.backends.handler_settings import HandlerSettings
from conceptserve.sources.class_labels.python_dataset import write_dataset
from helpers import SUPPORT, run_cli
from processes import BIN, find_free_port, wait_until

# Runs `cli.main` with an extra command, `trial`, whose body the test supplies.
SCRIPT_TEMPLATE = """
import logging, os, signal, sys, time, warnings
from pathlib import Path
from conceptserve import cli
from conceptserve.core.storage.staging import create_staging_directory

@cli.app.command()
def trial():
    {}

cli.main()
"""


def run_test_command(code, status=0, cwd=SUPPORT):
    script = SCRIPT_TEMPLATE.format(code)
    env = {"FORCE_COLOR": "1", "NO_COLOR": "1", "TERM": "xterm"}
    return run_cli(
        "-c", script, "trial", executable=sys.executable, status=status, cwd=cwd, env=env
    )


@pytest.mark.parametrize("redirection", [">&-", pytest.param("", id="a pipe with no reader")])
@pytest.mark.slow
def test_serve_runs_and_exits_0_with_closed_stdout(explainer, redirection):
    port, (reader, writer) = find_free_port(), os.pipe()
    os.close(reader)
    script = f'exec "$0" serve --threads 1 --http-port {port} --grpc-port 0 {redirection}'
    with subprocess.Popen(["sh", "-c", script, BIN / "conceptserve"], stdout=writer) as server:
        os.close(writer)
        try:
            wait_until(lambda: httpx.get(f"http://127.0.0.1:{port}/readyz").is_success)
            assert httpx.post(f"http://127.0.0.1:{port}/v1/explain").status_code == 400
        finally:
            server.terminate()
        assert server.wait(30) == 0


def test_unwritable_cache_error_names_environment_variable(bake_toy, tmp_path, monkeypatch):
    # Even root cannot create a directory under a regular file.
    (tmp_path / "file").touch()
    monkeypatch.setenv("CONCEPTSERVE_CACHE_DIR", str(tmp_path / "file/cache"))
    for operation in (bake_toy, lambda: write_dataset([(Image.new("RGB", (9, 9)), "warm")])):
        with pytest.raises(DataError, match="CONCEPTSERVE_CACHE_DIR"):
            operation()


def test_warnings_and_progress_escape_terminal_control_sequences():
    process = run_test_command(
        'name = "[/x]\\x1b]0;title\\x07"; warnings.warn(name); logging.getLogger("a").warning(name)'
        "\n    with cli.terminal.open_progress() as progress: progress.stage(name, 1)(1)"
    )
    assert "\x1b]" not in process.stderr
    assert process.stderr.count(r"[/x]\x1b]0;title\x07") >= 3


@pytest.mark.parametrize("kill_signal", [signal.SIGTERM, signal.SIGKILL])
def test_killed_command_staging_directory_is_cleaned_up(toy_bundle, tmp_path, kill_signal):
    code = (
        "with create_staging_directory(Path()): "
        f"os.kill(os.getpid(), {kill_signal.value}); time.sleep(9)"
    )
    run_test_command(code, -kill_signal, tmp_path)
    assert len(list(tmp_path.iterdir())) == (kill_signal == signal.SIGKILL)
    with create_staging_directory(tmp_path) as in_use:
        storage.rewrite_bundle(toy_bundle, tmp_path / "new", toy_bundle.manifest, gallery=False)
        assert set(tmp_path.iterdir()) == {in_use.parent, tmp_path / "new"}
    assert list(tmp_path.iterdir()) == [tmp_path / "new"]


def test_rewrite_bundle_removes_stale_staging_directory(toy_bundle, tmp_path):
    def copy_staging_directory(staging_directory):
        (staging_root,) = tmp_path.iterdir()
        assert staging_directory.is_relative_to(staging_root)
        subprocess.run(["cp", "-r", staging_root, f"{staging_root}-killed"], check=True)

    storage.rewrite_bundle(
        toy_bundle, tmp_path / "a", toy_bundle.manifest, update_extras=copy_staging_directory
    )
    assert len(list(tmp_path.iterdir())) == 2
    storage.rewrite_bundle(toy_bundle, tmp_path / "b", toy_bundle.manifest)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_export_archive_declares_requirements_and_rejects_invalid_redis_url(toy_bundle, tmp_path):
    out, model = tmp_path / "toy.mar", f"{toy.__name__}:Planted"
    with pytest.raises(OptionError, match="rediss://"):
        archive.export_archive(
            toy_bundle, out, HandlerSettings(model=model, redis="redis://a?ssl=true")
        )
    archive.export_archive(toy_bundle, out, HandlerSettings(model=model))
    with zipfile.ZipFile(out) as files:
        declared = json.loads(files.read("MAR-INF/MANIFEST.json"))["model"]["requirementsFile"]
        assert b"timm" in files.read(declared)
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("visible", [None, "", "-1", "GPU-8932f937,MIG-1c5e", "2,3"])
def test_jvm_gets_numeric_gpu_ids_and_workers_restore_original(monkeypatch, visible):
    original_env = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    monkeypatch.setattr(os, "environ", dict(original_env))
    os.environ.update(handler_settings.get_jvm_gpu_environment())
    assert all(map(str.isdecimal, os.environ["CUDA_VISIBLE_DEVICES"].split(",")))
    for _ in range(2):
        handler_settings.restore_visible_gpus()
        assert os.environ == original_env
