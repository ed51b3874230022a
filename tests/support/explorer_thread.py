"""The explorer's server in the test's own process."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import uvicorn

from conceptserve.explorer.server import create_app
from conceptserve.explorer.sessions import SessionRegistry


@contextmanager
def run_explorer_in_thread(bundle, model="toy:Planted"):
    """Run the explorer in-process, which starts faster than the command, and yield its URL."""
    registry = SessionRegistry({"model": model, "device": "cpu", "engine": "torch"})
    session = registry.open(bundle)
    config = uvicorn.Config(create_app(registry, session, "t"), lifespan="off", log_config=None)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(2) as pool:
        pool.submit(server.run, [listener])
        pool.submit(registry.jobs.run_until_closed)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}{session.url_path}?token=t"
        finally:
            server.should_exit = server.force_exit = True
            registry.jobs.close()
