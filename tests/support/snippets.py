"""Extract code blocks from the docs, so that tests run them verbatim."""

import re
import subprocess

from helpers import REPOSITORY, require_program


def read_snippet(page, containing):
    """Return the only code block of docs/`page` that includes the text `containing`."""
    blocks = re.findall(r"```\w+\n(.*?)\n```", (REPOSITORY / "docs" / page).read_text(), re.S)
    (block,) = (candidate for candidate in blocks if containing in candidate)
    return block


def read_serve_flags(page, containing):
    """Return the flags of a documented `conceptserve serve my-bundle` command."""
    return read_snippet(page, containing).removeprefix("conceptserve serve my-bundle ")


def read_snippet_for_server(page, containing, server):
    """Return a code block with the default addresses replaced by those of `server`."""
    code = read_snippet(page, containing).replace("http://127.0.0.1:8080", server.url)
    return code.replace("127.0.0.1:50051", server.grpc_address)


def run_shell(page, containing, server):
    """Run a block of curl commands against `server`, and return their standard output."""
    require_program("curl")
    command = ["bash", "-ec", read_snippet_for_server(page, containing, server)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
