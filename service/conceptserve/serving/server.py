"""Running one server process: bind the ports, load the models, serve and drain."""

import asyncio
import logging
import signal
import warnings
from asyncio import FIRST_COMPLETED
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import uvicorn
import uvloop
from PIL import Image

from conceptserve.core.errors import StartError
from conceptserve.serving.admission import memory
from conceptserve.serving.admission.access import open_listening_socket
from conceptserve.serving.connections import IDLE_TIMEOUT
from conceptserve.serving.gateway import Gateway
from conceptserve.serving.grpc.server import GrpcServer
from conceptserve.serving.http.app import create_app
from conceptserve.serving.http.protocol import create_http_protocol
from conceptserve.serving.observability import logs
from conceptserve.serving.registry import ModelRegistry
from conceptserve.serving.settings import Settings
from conceptserve.serving.worker_group import WorkerGroup

log = logging.getLogger(__name__)

_TRIM_INTERVAL = 5


@dataclass(frozen=True)
class ServerInfo:
    url: str
    grpc_address: str
    requires_key: bool
    engines: dict[str, str | None]
    """The engine of each model, by the model's name."""


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to `_serve`, since gRPC and the backends must drain too."""
        yield


def serve(
    bundles: Sequence[str],
    settings: Settings,
    on_ready: Callable[[ServerInfo], None],
    group: WorkerGroup | None = None,
) -> None:
    """Serve `bundles` until SIGTERM or SIGINT, then finish every accepted request and return.

    Each bundle is a path or NAME=PATH; with none, the default bundle is served. `on_ready` is
    called once every model is ready. `group` is set if other processes share the ports.
    """
    memory.limit_malloc_arenas()
    logs.configure_logging(settings.log_level)
    # The server has its own limits on pixels.
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    gateway = Gateway(ModelRegistry(bundles, settings), settings, group)
    uvloop.run(_serve(gateway, on_ready))


async def _serve(gateway: Gateway, on_ready: Callable[[ServerInfo], None]) -> None:
    registry, settings, group = gateway.registry, gateway.settings, gateway.group
    http_server = _create_http_server(gateway, settings)
    listener = open_listening_socket(settings.host, settings.http_port, "--http-port", bool(group))
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"{'https' if settings.tls_cert else 'http'}://{host}:{listener.getsockname()[1]}"
    grpc_server = GrpcServer(gateway)
    grpc_address = f"{host}:{grpc_server.bind(host)}"

    async def run_registry() -> None:
        await registry.start()
        memory.collect_and_freeze()
        while not gateway.ready:  # noqa: ASYNC110  Waits for the other processes.
            await asyncio.sleep(0.05)
        on_ready(ServerInfo(url, grpc_address, gateway.access.requires_key, registry.get_engines()))
        await registry.watch_bundles()

    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signal_number, stop.set)
    loop.add_signal_handler(signal.SIGHUP, registry.reload_requested.set)
    # Health probes are served while the models load.
    loops = [grpc_server.report_health(), _release_memory_periodically(gateway.upload_buffer)]
    loops += [group.run_heartbeat(lambda: registry.ready, stop.set)] if group else []
    background = list(map(asyncio.create_task, loops))
    await grpc_server.server.start()
    http_task = asyncio.create_task(http_server.serve([listener]))
    registry_task, stop_task = asyncio.create_task(run_registry()), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([http_task, registry_task, stop_task], return_when=FIRST_COMPLETED)
        if registry_task.done():
            registry_task.result()
        gateway.draining = True
        log.info("Draining")
        await asyncio.sleep(settings.drain_delay)
    finally:
        http_server.should_exit = True
        await asyncio.gather(http_task, grpc_server.server.stop(settings.timeout))
        for task in (registry_task, stop_task, *background):
            task.cancel()
        await asyncio.wait([registry_task])
        await registry.stop()
        gateway.close()


async def _release_memory_periodically(upload_buffer: memory.UploadBuffer) -> None:
    while True:
        await asyncio.sleep(_TRIM_INTERVAL)
        upload_buffer.collect_garbage()
        await asyncio.to_thread(memory.trim_heap)


def _create_http_server(gateway: Gateway, settings: Settings) -> _HttpServer:
    config = uvicorn.Config(
        create_app(gateway),
        http=create_http_protocol(settings.timeout),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=IDLE_TIMEOUT,
        timeout_graceful_shutdown=int(settings.timeout) + 1,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    try:
        config.load()
    except OSError as error:
        raise StartError(f"The TLS certificate or key cannot be used: {error}") from error
    return _HttpServer(config)
