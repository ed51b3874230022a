"""uvicorn's HTTP/1.1 protocol, with limits on receiving headers and on sending a response.

uvicorn itself times only the idle period between two requests, and any received byte cancels that
timer. An ASGI application can neither see incomplete headers nor discard a write buffer.
"""

import asyncio
import resource
from typing import ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from conceptserve.serving import connections
from conceptserve.serving.connections import IDLE_TIMEOUT, ResetReason

_MAX_HEADER_BYTES = 64 * 2**10
_MAX_PENDING_CONNECTIONS = 4096
# Leaves time to send the 504 response of a request that has just timed out.
_SEND_GRACE_SECONDS = 1.0


class _TimedHttpProtocol(HttpToolsProtocol):
    """Resets a connection whose headers, or whose response, exceed their timeout."""

    request_timeout: ClassVar[float]
    max_pending: ClassVar[int]
    pending: ClassVar[dict["_TimedHttpProtocol", asyncio.TimerHandle]]
    """The timer of each connection whose headers are incomplete, oldest first."""

    _header_bytes: int | None = None
    _send_deadline = 0.0
    _send_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_header_timer()
        if self._send_timer:
            self._send_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        if self.transport.is_closing():
            return
        if (self._header_bytes or 0) > _MAX_HEADER_BYTES:
            self.send_400_response(f"The request's headers exceed {_MAX_HEADER_BYTES:,} bytes.")
        elif self.cycle and self.cycle.response_complete and not self.timeout_keep_alive_task:
            self._start_header_timer()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._cancel_header_timer()
        self._unset_keepalive_if_required()
        self._send_deadline = self.loop.time() + self.request_timeout + _SEND_GRACE_SECONDS
        if self._send_timer is None:
            self._send_timer = self.loop.call_at(self._send_deadline, self._check_send_deadline)
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self.cycle.response_complete:  # The body ended after its response: the client is idle.
            self._cancel_header_timer()
            on_timeout = self.timeout_keep_alive_handler
            self.timeout_keep_alive_task = self.loop.call_later(IDLE_TIMEOUT, on_timeout)

    def _start_header_timer(self) -> None:
        if self in self.pending:
            return
        if len(self.pending) >= self.max_pending:
            next(iter(self.pending))._reset_connection("connection_limit")
        timeout = connections.get_header_timeout(self.request_timeout)
        self.pending[self] = self.loop.call_later(timeout, self._reset_connection, "header_timeout")

    def _cancel_header_timer(self) -> None:
        if timer := self.pending.pop(self, None):
            timer.cancel()

    def _check_send_deadline(self) -> None:
        """Reset the connection if data is unsent at the latest request's deadline."""
        self._send_timer, remaining = None, self._send_deadline - self.loop.time()
        if remaining <= 0 and (self.flow.write_paused or self.transport.get_write_buffer_size()):
            self._reset_connection("response_timeout")
        elif remaining > 0 or (self.cycle and not self.cycle.response_complete):
            delay = remaining if remaining > 0 else _SEND_GRACE_SECONDS
            self._send_timer = self.loop.call_later(delay, self._check_send_deadline)

    def _reset_connection(self, reason: ResetReason) -> None:
        self._cancel_header_timer()
        connections.record_reset("rest", reason)
        if connection := self.transport.get_extra_info("socket"):
            connections.discard_unsent_data(connection)
        self.transport.abort()  # `close` would wait for the client to read the write buffer.


def create_http_protocol(timeout: float) -> type[asyncio.Protocol]:
    """Return the protocol class for one server whose requests may take `timeout` seconds.

    Connections with incomplete headers get at most half of the process's file descriptors.
    """
    descriptor_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    class HttpProtocol(_TimedHttpProtocol):
        request_timeout = timeout
        max_pending = min(descriptor_limit // 2, _MAX_PENDING_CONNECTIONS)
        pending = {}

    return HttpProtocol
