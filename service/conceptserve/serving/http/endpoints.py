"""The request and response classes that all REST routes share."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import override

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from conceptserve.core.errors import ConceptServeError, OptionError
from conceptserve.core.result import Failure, Problem
from conceptserve.serving.admission.response_memory import ResponseReservation
from conceptserve.serving.admission.uploads import read_body
from conceptserve.serving.gateway import Gateway, GatewayResponse
from conceptserve.serving.http.errors import create_error_response
from conceptserve.serving.request import ClientRequest, Outcome

Endpoint = Callable[["HttpRequest"], Awaitable[Response]]
RouteSpec = tuple[str, str, Endpoint]
"""A route's space-separated methods, its path and its endpoint."""

_DRAIN_TIMEOUT, _DRAIN_IDLE_TIMEOUT = 30, 0.25
_CHUNK_BYTES = 256 * 2**10


class HttpRequest(ClientRequest):
    """A request over REST."""

    def __init__(self, gateway: Gateway, request: Request) -> None:
        reservation = ResponseReservation(gateway.response_buffer)
        super().__init__(gateway, "rest", request.headers, reservation)
        self._request, self._has_unread_body = request, False
        self.path_params: Mapping[str, str] = request.path_params
        self.query: Mapping[str, str] = request.query_params

    @override
    @asynccontextmanager
    async def admit(self) -> AsyncIterator[None]:
        """Also read `body`, and cancel the block if the client disconnects."""
        self._has_unread_body = True
        async with super().admit():
            max_bytes = self.gateway.settings.max_bytes
            self.body = await read_body(self._request, max_bytes, self.upload_reservation.reserve)
            self._has_unread_body = False
            # After the body, the only possible ASGI message is a disconnect.
            task, is_active = asyncio.current_task(), True
            watcher = asyncio.ensure_future(self._request.receive())
            watcher.add_done_callback(lambda _: is_active and task is not None and task.cancel())
            try:
                yield
            finally:
                is_active = False
                watcher.cancel()

    async def call_endpoint(self, endpoint: Endpoint) -> Response:
        """Check the origin, and return the response of `endpoint` or that for its error."""
        try:
            self.gateway.access.check_origin(self.headers)
            return await endpoint(self)
        except ConceptServeError as error:
            response = create_error_response(self._request, error)
            if self._has_unread_body:
                return _EarlyResponse(response.body, response.status_code, response.headers)
            return response
        except asyncio.CancelledError:  # The client has disconnected.
            return Response(status_code=499)

    def create_response(
        self, parts: Iterable[bytes], media_type: str, headers: Mapping[str, str] | None = None
    ) -> Response:
        """Return a 200 response whose body, `parts`, counts against the response buffer."""
        return _BufferedResponse(self.response_reservation, parts, media_type, headers or {})

    def create_result_response(
        self, parts: Iterable[bytes], is_cache_hit: bool, media_type: str = "application/json"
    ) -> Response:
        """Return `create_response(parts)` with the `X-Cache` header."""
        headers = {"X-Cache": "hit" if is_cache_hit else "miss"}
        return self.create_response(parts, media_type, headers)

    def create_list_response(self, **lists: Sequence[Outcome]) -> Response:
        """Return a JSON object with an array of results and errors for each of `lists`."""
        outcomes = [outcome for values in lists.values() for outcome in values]
        errors = [outcome for outcome in outcomes if isinstance(outcome, ConceptServeError)]
        # If every image was rejected for an option or for load, fail so that clients back off.
        is_rejected = all(error.retryable or isinstance(error, OptionError) for error in errors)
        if is_rejected and len(errors) == len(outcomes):
            raise errors[0]
        members = [
            [b'"%b":' % key.encode(), *join_json_parts([serialize_outcome(v)] for v in values)]
            for key, values in lists.items()
        ]
        is_cache_hit = all(isinstance(x, GatewayResponse) and x.is_cache_hit for x in outcomes)
        return self.create_result_response(join_json_parts(members, b"{}"), is_cache_hit)


class EndpointApp:
    """An endpoint as an ASGI application.

    It owns the response's memory reservation, which must outlive the endpoint.
    """

    def __init__(self, gateway: Gateway, endpoint: Endpoint) -> None:
        self._gateway, self._endpoint = gateway, endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HttpRequest(self._gateway, Request(scope, receive, send))
        with request.response_reservation as reservation:
            response = await request.call_endpoint(self._endpoint)
            reservation.resize(0)  # A _BufferedResponse replaces the estimate with its own size.
            response.headers["X-Request-Id"] = request.id
            await response(scope, receive, send)


class _EarlyResponse(Response):
    """A response that is sent while the request body is still arriving.

    It discards the remaining body one chunk at a time. uvicorn would read it at full speed, so with
    many large uploads rejected at once, each event loop iteration would take most of a second.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **start})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_TIMEOUT):
                while (await asyncio.wait_for(receive(), _DRAIN_IDLE_TIMEOUT)).get("more_body"):
                    pass
        await send({"type": "http.response.body"})


class _BufferedResponse(Response):
    """A response whose body counts against the response buffer until the client has read it.

    The body is the concatenation of `parts`. A large one is never joined: it is sent in chunks, at
    the client's pace, and each part is released once it is sent.
    """

    def __init__(
        self,
        reservation: ResponseReservation,
        parts: Iterable[bytes],
        media_type: str,
        headers: Mapping[str, str],
    ) -> None:
        self._reservation, self._parts = reservation, deque(parts)
        self._unsent_bytes = sum(map(len, self._parts))
        headers = {**headers, "Content-Length": str(self._unsent_bytes)}
        super().__init__(headers=headers, media_type=media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._reservation.resize(self._unsent_bytes)
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        while self._unsent_bytes > _CHUNK_BYTES:
            part = self._parts.popleft()
            for start in range(0, len(part), _CHUNK_BYTES):
                chunk = part[start : start + _CHUNK_BYTES]
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                await asyncio.sleep(0)  # `send` yields only while the write buffer is full.
            self._unsent_bytes -= len(part)
            self._reservation.resize(self._unsent_bytes)
            del part
        await send({"type": "http.response.body", "body": b"".join(self._parts)})


def join_json_parts(elements: Iterable[Iterable[bytes]], brackets: bytes = b"[]") -> list[bytes]:
    """Join the parts of each of `elements` into a JSON array or object, without copying them."""
    parts = [part for element in elements for part in (b",", *element)]
    return [brackets[:1], *parts[1:], brackets[1:]]


def serialize_outcome(outcome: Outcome) -> bytes:
    """Return the JSON of a result, or {"error": problem}."""
    if isinstance(outcome, GatewayResponse):
        return outcome.body
    return Failure(error=Problem.from_error(outcome)).model_dump_json().encode()
