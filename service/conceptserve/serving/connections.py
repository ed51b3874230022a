"""Timeouts of client connections, and resetting the connections that exceed them."""

import ipaddress
import logging
import os
import socket
import stat
import struct
from contextlib import suppress
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

from conceptserve.serving.observability import metrics

log = logging.getLogger(__name__)

# Longer than the 60 s idle timeout that is common in load balancers.
IDLE_TIMEOUT = 75
_MAX_HEADER_TIMEOUT = 20
_LINGER_ZERO = struct.pack("ii", 1, 0)

ResetReason = Literal["header_timeout", "connection_limit", "response_timeout"]


def get_header_timeout(request_timeout: float) -> float:
    """Return the seconds within which a connection must send a request's headers."""
    return min(request_timeout, _MAX_HEADER_TIMEOUT)


def record_reset(interface: str, reason: ResetReason) -> None:
    """Count and log a connection that the server resets."""
    metrics.CONNECTION_RESETS.labels(interface, reason).inc()
    log.info("connection reset", extra={"fields": {"interface": interface, "reason": reason}})


def discard_unsent_data(connection: socket.socket) -> None:
    """Make closing `connection` send a TCP reset, which also frees the kernel's send buffer."""
    with suppress(OSError):  # The peer may have closed it already.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_ZERO)


def reset_grpc_connection(peer: str, server_port: int) -> None:
    """Shut down the socket between `server_port` and `peer`, as `ServicerContext.peer` names it.

    gRPC's asyncio server cannot cancel a call. `abort` queues its status behind the unsent
    message, which stays in memory for as long as the client keeps the connection open. Only a
    closed transport frees it, and gRPC does not expose its sockets.
    """
    address = urlsplit(f"//{unquote(peer.partition(':')[2])}")
    expected = _normalize_address(address.hostname or "", address.port)
    for path in Path("/dev/fd").iterdir():
        # Descriptors close during the scan, and most are not connected TCP sockets.
        with suppress(OSError, ValueError):
            if not stat.S_ISSOCK(os.fstat(descriptor := int(path.name)).st_mode):
                continue
            with socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM) as connection:
                local, remote = connection.getsockname(), connection.getpeername()
                is_grpc = isinstance(local, tuple) and local[1] == server_port
                if is_grpc and _normalize_address(*remote[:2]) == expected:
                    discard_unsent_data(connection)
                    connection.shutdown(socket.SHUT_RDWR)
                    record_reset("grpc", "response_timeout")
                    return


def _normalize_address(host: str, port: int | None) -> tuple[str, int | None]:
    """Remove an IPv6 zone, and write an IPv4-mapped address as IPv4."""
    address = ipaddress.ip_address(host.partition("%")[0])
    return str(getattr(address, "ipv4_mapped", None) or address), port
