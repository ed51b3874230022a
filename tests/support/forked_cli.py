"""Runs the command line in a process forked from one that has already imported PyTorch.

Those imports take about six seconds, which is most of the time of a typical command in a test.
"""

import multiprocessing.forkserver
import os
import sys
import tempfile
from functools import cache
from pathlib import Path
from subprocess import CompletedProcess, check_output

PRELOADED_MODULES = ["torch", "timm", "scipy.stats", "sklearn.cluster", "sklearn.linear_model"]


def get_library_environment():
    """Return the environment variables that the preloaded modules read when they are imported."""
    prefixes = ("HF_", "HOME", "XDG_", "OMP_", "OPENBLAS_", "MKL_", "ONEDNN_", "CUDA_", "PYTHON")
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


@cache
def start_fork_server():
    """Return a multiprocessing context, and the environment in which its server started."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    multiprocessing.forkserver.ensure_running()
    return context, get_library_environment()


@cache
def read_default_import_path():
    """Return the `sys.path` of a new interpreter."""
    code = "import sys; print(*sys.path, sep='\\n')"
    return check_output([sys.executable, "-P", "-c", code], text=True).splitlines()


def can_fork():
    return start_fork_server()[1] == get_library_environment()


def run_forked(arguments, cwd, timeout):
    """Return the `CompletedProcess` of `conceptserve` with `arguments`."""
    with tempfile.TemporaryDirectory() as directory:
        stdout, stderr = Path(directory, "stdout"), Path(directory, "stderr")
        context = cwd, dict(os.environ), read_default_import_path()
        process = start_fork_server()[0].Process(
            target=_run_main, args=(arguments, *context, stdout, stderr)
        )
        process.start()
        process.join(timeout)
        if process.is_alive():
            process.kill()
            raise TimeoutError(f"conceptserve {arguments} did not exit within {timeout} s")
        return CompletedProcess(arguments, process.exitcode, stdout.read_text(), stderr.read_text())


def _run_main(arguments, cwd, environment, import_path, stdout, stderr):
    for stream, path in ((sys.stdout, stdout), (sys.stderr, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), stream.fileno())
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    # The child inherits what pytest and earlier tests added, which the installed command lacks.
    sys.path = import_path
    sys.argv = ["conceptserve", *arguments]

    from conceptserve.cli import main

    main()
