"""Running several server processes on the same ports, to scale beyond one event loop."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_byte
from multiprocessing.connection import Connection, wait
from pathlib import Path

from conceptserve.core.errors import ConceptServeError, StartError
from conceptserve.engines import hardware
from conceptserve.serving import server
from conceptserve.serving.admission.access import open_listening_socket
from conceptserve.serving.backends.gpu_sharing import assign_worker_gpus
from conceptserve.serving.server import ServerInfo
from conceptserve.serving.settings import Settings
from conceptserve.serving.worker_group import WorkerGroup


def serve(
    bundles: Sequence[str], settings: Settings, on_ready: Callable[[ServerInfo], None]
) -> None:
    """Run `server.serve` in one process or several.

    If one process exits, with any status, the others drain and this raises StartError.
    """
    # TorchServe assigns GPUs to its own workers.
    gpus = assign_worker_gpus(settings) if settings.backend == "embedded" else []
    if (count := settings.processes or len(gpus) or 1) == 1:
        server.serve(bundles, settings, on_ready)
        return
    spawn = multiprocessing.get_context("spawn")
    readiness, (receiver, sender) = spawn.RawArray(c_byte, count), spawn.Pipe(duplex=False)
    with (
        _reserve_port(settings.host, settings.http_port, "--http-port") as http_port,
        _reserve_port(settings.host, settings.grpc_port, "--grpc-port") as grpc_port,
        tempfile.TemporaryDirectory() as directory,
    ):
        threads = max(1, (settings.threads or hardware.count_cpus()) // count)
        ports = {"http_port": http_port, "grpc_port": grpc_port}
        settings = settings.model_copy(update=ports | {"threads": threads, "processes": count})
        workers = []
        received_signals: set[int] = set()
        for index in range(count):
            device = gpus[index % len(gpus)] if gpus else settings.device
            group = WorkerGroup(index, readiness, Path(directory))
            args = bundles, settings.model_copy(update={"device": device}), group, sender
            workers.append(spawn.Process(target=_run_worker, args=args))
            workers[-1].start()

        def send_signal(signal_number: int) -> None:
            for worker in workers:
                if worker.pid and worker.is_alive():
                    os.kill(worker.pid, signal_number)

        def handle_signal(signal_number: int, frame: object) -> None:
            received_signals.add(signal_number)
            send_signal(signal_number)

        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(signal_number, handle_signal)
        try:
            sentinels = [worker.sentinel for worker in workers]
            while receiver in (ready := wait([receiver, *sentinels])):
                if isinstance(message := receiver.recv(), ConceptServeError):
                    raise message
                on_ready(message)
        finally:
            send_signal(signal.SIGTERM)
            for worker in workers:
                worker.join()
    for worker in workers:
        if worker.exitcode not in (0, -signal.SIGTERM, -signal.SIGINT):
            raise StartError(f"One of the server's processes ended with {worker.exitcode}.")
    # Checked last, because a signal to the whole process group may reach a worker first.
    if received_signals.isdisjoint((signal.SIGTERM, signal.SIGINT)):
        pid = next(worker.pid for worker in workers if worker.sentinel in ready)
        raise StartError(
            f"The server's process {pid} was stopped, so the others have drained. To stop the "
            f"server with exit status 0, send SIGTERM to its parent process, {os.getpid()}."
        )


def _run_worker(
    bundles: Sequence[str], settings: Settings, group: WorkerGroup, sender: Connection
) -> None:
    try:
        server.serve(bundles, settings, sender.send if group.index == 0 else lambda _: None, group)
    except ConceptServeError as error:
        sender.send(error)
        sys.exit(1)


@contextmanager
def _reserve_port(host: str, port: int, flag: str) -> Iterator[int]:
    """Reserve `port` for the workers to share. An exclusive bind first checks that it is free."""
    with open_listening_socket(host, port, flag) as probe:
        family, address = probe.family, probe.getsockname()
    with socket.socket(family) as reservation:
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            reservation.setsockopt(socket.SOL_SOCKET, option, 1)
        reservation.bind(address)
        yield address[1]
