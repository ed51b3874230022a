"""What several test files need."""

import json
import os
import shutil
import subprocess
import sysconfig
import threading
import venv
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import forked_cli
from processes import BIN

SUPPORT = Path(__file__).parent
REPOSITORY = SUPPORT.parent.parent
FIXTURES = REPOSITORY / "tests/fixtures"
CLI_TIMEOUT = 300


def require_program(name):
    """Return a program's path. Without it the test is skipped, except in CI, where it fails."""
    if not (path := shutil.which(name)):
        abort = pytest.fail if os.environ.get("CI") else pytest.skip
        abort(f"{name} is not installed: run scripts/install-programs")
    return path


def run_cli(*arguments, status=0, executable=None, cwd=SUPPORT, env=None):
    """Run the command line in a child process, and check its exit status.

    With `executable` or `env`, the child is a new interpreter, exactly as for a user.
    """
    arguments = [str(argument) for argument in arguments]
    if executable is None and env is None and forked_cli.can_fork():
        process = forked_cli.run_forked(arguments, cwd, CLI_TIMEOUT)
    else:
        process = subprocess.run(
            [executable or BIN / "conceptserve", *arguments],
            capture_output=True,
            text=True,
            cwd=cwd,
            env=os.environ | (env or {}),
            timeout=CLI_TIMEOUT,
        )
    assert process.returncode == status, process.stderr
    assert "Traceback" not in process.stderr, process.stderr
    return process


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_same(actual, expected, path="result"):
    """Assert that floats are within 0.001, and that all else is equal and of the same type.

    Null, zero, empty and absent all differ.
    """
    if isinstance(actual, dict) and isinstance(expected, dict):
        assert actual.keys() == expected.keys(), (
            f"{path}: only one has {actual.keys() ^ expected.keys()}"
        )
        for key in actual:
            assert_same(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(actual, list) and isinstance(expected, list):
        assert len(actual) == len(expected), f"{path}: {len(actual)} items and {len(expected)}"
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    else:
        approximation = (
            pytest.approx(expected, abs=0.001) if isinstance(expected, float) else expected
        )
        assert (type(actual), actual) == (type(expected), approximation), (
            f"{path}: {actual!r} and {expected!r}"
        )


def create_dependency_venv(directory):
    """An environment with our dependencies, but without the hook that finds the checkout."""
    venv.create(directory)
    (packages,) = directory.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return directory / "bin/python"


@contextmanager
def serve_http(respond):
    """An HTTP server on loopback. `respond` gives the status, headers and body for a request."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = respond(self)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_HEAD = do_POST = do_GET  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class RecordingProgress:
    """A `Progress` that keeps the notes, and knows which came before the first stage."""

    def __init__(self):
        self.all, self.notes_before_first_stage, self.stages = [], [], []

    def stage(self, title, total):
        self.stages.append(title)
        return lambda steps: None

    def note(self, message):
        self.all.append(message)
        if not self.stages:
            self.notes_before_first_stage.append(message)
