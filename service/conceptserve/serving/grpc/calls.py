"""What all gRPC services share: a call's headers and messages, memory limits and error statuses."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message

from conceptserve.core.errors import ConceptServeError, DeadlineError, OverloadedError, RequestError
from conceptserve.core.result import Problem
from conceptserve.serving.admission import memory
from conceptserve.serving.admission.memory import MB, UploadBuffer
from conceptserve.serving.admission.response_memory import ResponseReservation
from conceptserve.serving.admission.uploads import parse_protobuf
from conceptserve.serving.connections import reset_grpc_connection
from conceptserve.serving.gateway import Gateway
from conceptserve.serving.request import ClientRequest

Context = grpc.aio.ServicerContext[Any, Any]
Method = Callable[["GrpcCall"], Awaitable[Message | None]]

_MAX_DETAIL_LENGTH = 1000
_MAX_INLINE_COPY_BYTES = 8 * MB
# gRPC copies a serialised message, and holds both until it is sent.
_RESPONSE_COPY_COUNT = 2
# The minimum time to send a response that is ready just before the timeout, because a reset also
# fails the connection's other calls.
_MIN_SEND_SECONDS = 5

_POLL_INTERVAL = 0.02
# A small message arrives within this time and this number of event loop iterations.
_GRACE_SECONDS, _GRACE_ITERATIONS = 0.1, 6
# The total also varies with the backend's allocations, so growth below this is ignored.
_NOISE_BYTES = 48 * MB
# The baseline's maximum growth in bytes per second. Without a limit, it would absorb the buffers of
# calls that were just rejected.
_MAX_BASELINE_GROWTH_RATE = 8 * MB
_LARGE_MESSAGE_BYTES = 16 * MB


@dataclass(eq=False)
class _PendingRead:
    """A read in progress. `completion` is True once it is received, or False if rejected."""

    completion: asyncio.Future[bool]
    in_stream: bool
    start_time: float

    def finish(self, is_received: bool) -> None:
        if not self.completion.done():
            self.completion.set_result(is_received)


class ReceiveLimiter:
    """Limits the memory of incomplete messages to the free capacity of `upload_buffer`.

    gRPC exposes a message and its size only once it is complete. Limiting concurrent reads would
    let slow senders and idle streams block all others. So all reads run concurrently and the
    allocator's total is polled. If it exceeds the budget, calls that are still receiving are
    rejected. Memory growth is ignored while `is_loading()`, since loading a model also allocates.
    """

    def __init__(self, upload_buffer: UploadBuffer, is_loading: Callable[[], bool]) -> None:
        self._upload_buffer, self._is_loading = upload_buffer, is_loading
        self._pending_reads: dict[_PendingRead, None] = {}
        self._watcher: asyncio.Task[None] | None = None
        self._baseline_bytes, self._baseline_time = 0.0, -math.inf

    async def receive(self, message: Awaitable[object], in_stream: bool) -> bytes | None:
        """Await `message`, or raise OverloadedError. Return None at the end of a stream.

        Reads `in_stream` are rejected last, because their sender may only be idle.
        """
        read = _PendingRead(asyncio.get_running_loop().create_future(), in_stream, time.monotonic())

        def finish_read(task: asyncio.Future[object]) -> None:
            read.finish(True)
            if not task.cancelled():
                task.exception()  # Marks it as retrieved, in case the call has ended.

        # It is never cancelled: gRPC frees a message only when its read returns.
        task = asyncio.ensure_future(message)
        task.add_done_callback(finish_read)
        self._pending_reads[read] = None
        if len(self._pending_reads) > 1 and (self._watcher is None or self._watcher.done()):
            self._measure_baseline()
            self._watcher = asyncio.create_task(self._watch_memory())
        try:
            if not await read.completion:
                raise OverloadedError("Receive buffer full (--request-memory-mb); try again.")
            if not isinstance(data := task.result(), bytes):
                return None
            if len(data) > _LARGE_MESSAGE_BYTES:  # gRPC's own copy has just been freed.
                memory.schedule_heap_trim()
            return data
        finally:
            del self._pending_reads[read], task  # A traceback must not keep the message.

    def _get_untracked_bytes(self) -> int:
        return memory.get_allocated_bytes() - self._upload_buffer.used_bytes

    def _measure_baseline(self) -> None:
        """Record the allocated bytes while at most one message is arriving."""
        now = time.monotonic()
        max_bytes = self._baseline_bytes + _MAX_BASELINE_GROWTH_RATE * (now - self._baseline_time)
        allocated = self._get_untracked_bytes()
        self._baseline_bytes = allocated if self._is_loading() else min(allocated, max_bytes)
        self._baseline_time = now

    async def _watch_memory(self) -> None:
        buffer = self._upload_buffer
        while len(self._pending_reads) > 1:
            await asyncio.sleep(_POLL_INTERVAL)
            if len(self._list_slow_reads(_POLL_INTERVAL)) <= 1 or self._is_loading():
                self._measure_baseline()
                continue
            free_bytes = max(buffer.capacity - buffer.used_bytes, _NOISE_BYTES)
            if (excess := self._get_untracked_bytes() - self._baseline_bytes - free_bytes) > 0:
                await self._reject_slow_reads(is_urgent=excess > _NOISE_BYTES)

    async def _reject_slow_reads(self, is_urgent: bool) -> None:
        """Reject all slow reads except the oldest, so that large messages still make progress."""
        slow_reads = self._list_slow_reads(_POLL_INTERVAL if is_urgent else _GRACE_SECONDS)
        for _ in range(_GRACE_ITERATIONS):
            await asyncio.sleep(0)
        calls = [read for read in slow_reads if not read.in_stream][1:]
        streams = [read for read in slow_reads if read.in_stream][1:]
        for read in (rejected := calls or (streams if is_urgent else [])):
            read.finish(False)
        if rejected:
            memory.schedule_heap_trim()

    def _list_slow_reads(self, min_seconds: float) -> list[_PendingRead]:
        """Return the reads that have waited for `min_seconds` or longer, the oldest first."""
        cutoff = time.monotonic() - min_seconds
        unfinished = (read for read in self._pending_reads if not read.completion.done())
        return [read for read in unfinished if read.start_time <= cutoff]


@dataclass
class GrpcTransport:
    """What all calls to one gRPC server share."""

    gateway: Gateway
    receive_limiter: ReceiveLimiter
    port: int = 0
    """The port that the server is bound to."""


def create_response_reservation(gateway: Gateway) -> ResponseReservation:
    """Return an empty reservation for one response message."""
    return ResponseReservation(gateway.response_buffer, _RESPONSE_COPY_COUNT)


class GrpcCall(ClientRequest):
    """One call and its messages. A method may add to `response_headers`."""

    def __init__(self, context: Context, transport: GrpcTransport) -> None:
        metadata: Any = context.invocation_metadata() or ()
        headers = {key: value for key, value in metadata if isinstance(value, str)}
        gateway = transport.gateway
        super().__init__(gateway, "grpc", headers, create_response_reservation(gateway))
        self.context, self._transport = context, transport
        self._loop, self._timeout = asyncio.get_running_loop(), gateway.settings.timeout
        self._deadline = self._loop.time() + self._timeout
        self.response_headers = {"x-request-id": self.id}
        self._send_timer: asyncio.TimerHandle | None = None
        # The stubs declare the callback as a nominal class.
        context.add_done_callback(self._release)  # type: ignore[arg-type]

    async def read_bytes(self) -> bytes:
        """Receive the one message of a unary call, without parsing it."""
        data = await self._transport.receive_limiter.receive(self.context.read(), in_stream=False)
        if data is None:
            raise RequestError("The call has no message.")
        return data

    async def read_message[M: Message](self, message_type: type[M]) -> M:
        """Receive the one message of a unary call, within the server's timeout."""
        try:
            async with asyncio.timeout_at(self._deadline):
                return parse_protobuf(message_type, await self.read_bytes())
        except TimeoutError:
            message = f"No message arrived within {self._timeout:g} s (--timeout)."
            raise DeadlineError(message) from None

    async def read_image_message[M: Message, T](
        self, message_type: type[M], extract_fields: Callable[[M], T]
    ) -> T:
        """Receive a large message, reserve its bytes, and return `extract_fields(message)`."""
        data = await self.read_bytes()
        self.upload_reservation.reserve(len(data))
        if len(data) <= _MAX_INLINE_COPY_BYTES:
            return extract_fields(parse_protobuf(message_type, data))
        # Each step copies the image, so yield to the event loop between them.
        await asyncio.sleep(0)
        message = parse_protobuf(message_type, data)
        del data
        await asyncio.sleep(0)
        return extract_fields(message)

    async def read_next[M: Message](self, message_type: type[M]) -> M | None:
        """Receive a stream's next message, or None at its end."""
        data = await self._transport.receive_limiter.receive(self.context.read(), in_stream=True)
        return None if data is None else parse_protobuf(message_type, data)

    async def write(self, data: bytes) -> None:
        """Send a serialised message on a stream, or reset the connection after the timeout."""
        timer = self._loop.call_later(self._timeout, self._reset_connection)
        try:
            await self.context.write(data)
        except grpc.aio.InternalError:  # The connection is closed.
            raise asyncio.CancelledError from None
        finally:
            timer.cancel()

    def start_response(self, size: int) -> None:
        """Account for a unary response of `size` bytes, and start the timer for sending it."""
        self.response_reservation.resize(size)
        min_seconds = min(_MIN_SEND_SECONDS, self._timeout)
        delay = max(self._deadline - self._loop.time(), min_seconds)
        self._send_timer = self._loop.call_later(delay, self._reset_connection)

    def _reset_connection(self) -> None:
        peer, port = self.context.peer(), self._transport.port
        self._loop.run_in_executor(None, reset_grpc_connection, peer, port)

    def _release(self, context: object) -> None:
        self.response_reservation.close()
        if self._send_timer:
            self._send_timer.cancel()


@dataclass(frozen=True)
class GrpcService:
    """A service's description and its methods, by name.

    A method reads its own messages, so it can check the key before gRPC buffers any. A unary one
    returns its response, and a streaming one writes to the call. A ConceptServeError that it
    raises becomes the call's status.
    """

    descriptor: ServiceDescriptor
    methods: Mapping[str, Method]

    def create_handler(self, transport: GrpcTransport) -> grpc.GenericRpcHandler:
        """Return the handler to add to a server."""
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
        for name, method in self.methods.items():
            # On the wire, a unary request is a stream of one message.
            create = grpc.stream_unary_rpc_method_handler
            if self.descriptor.methods_by_name[name].server_streaming:
                create = grpc.stream_stream_rpc_method_handler
            handlers[name] = create(_wrap_method(method, transport), None, _serialize_message)
        return grpc.method_handlers_generic_handler(self.descriptor.full_name, handlers)


def _wrap_method(method: Method, transport: GrpcTransport) -> Callable[..., Any]:
    async def handle(requests: object, context: Context) -> bytes | None:
        call = GrpcCall(context, transport)
        try:
            response = await method(call)
        except ConceptServeError as error:
            await _abort_call(context, error, call.id)
        if response is None:
            return None
        data = response.SerializeToString()
        del response
        call.start_response(len(data))
        await context.send_initial_metadata(tuple(call.response_headers.items()))
        return data

    return handle


def _serialize_message(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()


async def _abort_call(context: Context, error: ConceptServeError, request_id: str) -> NoReturn:
    """End a call with the error's status, and its code in the trailers."""
    trailers = [("x-request-id", request_id), ("x-error-code", error.code)]
    if error.retryable:
        trailers.append(("grpc-retry-pushback-ms", "1000"))
    detail = Problem.from_error(error).detail[:_MAX_DETAIL_LENGTH]
    await context.abort(grpc.StatusCode[error.grpc_status], detail, tuple(trailers))
