"""Serve on each backend and explain one image. scripts/test-image runs this in the container."""

import os
import re
import subprocess
import sys
from importlib.resources import files

from conceptserve import Client


def check_backend(entrypoint: str, backend: str) -> None:
    command = [entrypoint, "serve", "--backend", backend, "--host", "127.0.0.1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            matches = (re.search(r"page at (\S+),", line) for line in server.stdout)
            url = next(filter(None, matches))[1]
            result = Client(url).explain((files("skimage") / "data/chelsea.png").read_bytes())
        finally:
            server.terminate()
        server.communicate()
    print(f"{backend} backend, {result.model.engine} engine, uid {os.geteuid()}: {result.summary}")
    assert (server.returncode, result.model.engine) == (0, "openvino")
    assert "cat" in result.concepts[0].name


assert os.geteuid() != 0, "The image runs as root."
for backend in ("embedded", "torchserve"):
    check_backend(sys.argv[1], backend)
