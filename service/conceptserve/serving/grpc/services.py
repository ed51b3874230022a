"""The gRPC services: conceptserve.v1.ExplainService and the Open Inference Protocol."""

import asyncio
from collections import deque
from functools import partial
from typing import Any

from google.protobuf.message import Message
from pydantic_core import from_json

from conceptserve.core.errors import ConceptServeError, OptionError
from conceptserve.core.options import CLASS_OPTIONS
from conceptserve.core.result import Problem
from conceptserve.serving import open_inference
from conceptserve.serving.admission.infer_requests import estimate_grpc_cost, parse_grpc_request
from conceptserve.serving.admission.memory import MB
from conceptserve.serving.admission.response_memory import ResponseReservation
from conceptserve.serving.admission.uploads import Upload
from conceptserve.serving.gateway import GatewayResponse
from conceptserve.serving.grpc.calls import GrpcCall, GrpcService, create_response_reservation
from conceptserve.serving.observability.logs import set_caller_id
from conceptserve.serving.request import ClientRequest
from conceptserve.v1 import explain_pb2
from conceptserve.v1 import open_inference_pb2 as inference_pb2

# The limits of a stream's pending requests. Beyond them, flow control blocks the sender.
_MAX_PENDING_ITEMS, _MAX_PENDING_IMAGE_BYTES = 16, 32 * MB
_STREAM_RESPONSE_FRACTION = 0.25


class _StreamState:
    """The items of one stream that are read and not yet sent, in the order of their requests."""

    def __init__(self) -> None:
        self.tasks: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue(_MAX_PENDING_ITEMS)
        """Each returns a serialised response. None marks the end of the stream."""
        self.reservations: deque[ResponseReservation] = deque()
        self.item_sent = asyncio.Event()

    async def wait_for_capacity(self, max_bytes: float) -> None:
        """Wait until the unsent responses have at most `max_bytes` reserved."""
        while sum(reservation.reserved_bytes for reservation in self.reservations) > max_bytes:
            self.item_sent.clear()
            await self.item_sent.wait()


async def _explain(call: GrpcCall) -> explain_pb2.ExplainResponse:
    async with call.admit():
        fields = await call.read_image_message(explain_pb2.ExplainRequest, _flatten_fields)
        response = await call.explain(*_split_fields(fields))
    return explain_pb2.ExplainResponse(**_unpack_result(response, call))


async def _draw_overlay(call: GrpcCall) -> explain_pb2.OverlayResponse:
    async with call.admit():
        fields = await call.read_image_message(explain_pb2.OverlayRequest, _flatten_fields)
        overlay, media_type, response = await call.draw_overlay(*_split_fields(fields))
    result = _unpack_result(response, call)
    return explain_pb2.OverlayResponse(image=overlay, media_type=media_type, result=result)


async def _explain_stream(call: GrpcCall) -> None:
    """Respond to a stream's requests in order, each with a result or an error."""
    call.check_key()
    stream = _StreamState()
    try:
        async with asyncio.TaskGroup() as tasks:
            reader = tasks.create_task(_read_stream(call, tasks, stream))
            while task := await stream.tasks.get():
                await call.write(await task)
                del task  # An idle stream must not hold its last response.
                stream.reservations.popleft().close()
                stream.item_sent.set()
    finally:
        for reservation in stream.reservations:
            reservation.close()
    if error := reader.result():
        raise error


async def _read_stream(
    call: GrpcCall, tasks: asyncio.TaskGroup, stream: _StreamState
) -> ConceptServeError | None:
    """Start a task for each request. Return the error that ends the stream early, if any."""
    image_sizes: dict[asyncio.Task[Any], int] = {}
    item_count, failure = 0, None
    max_response_bytes = _STREAM_RESPONSE_FRACTION * call.gateway.response_buffer.capacity
    try:
        while (item := await call.read_next(explain_pb2.ExplainStreamRequest)) is not None:
            item_count, fields = item_count + 1, _flatten_fields(item.request)
            reservation = create_response_reservation(call.gateway)
            reservation.is_pipelined = bool(stream.reservations)
            stream.reservations.append(reservation)
            request = ClientRequest(call.gateway, "grpc", call.headers, reservation)
            request.id = f"{call.id}.{item_count}"
            task = tasks.create_task(_explain_item(request, item.id, fields))
            image_sizes[task] = len(fields.get("image", b""))
            task.add_done_callback(image_sizes.pop)
            del item, fields  # An idle stream must not hold its last image.
            await stream.tasks.put(task)
            del task
            await asyncio.sleep(0)  # Lets the new task reserve its response.
            await stream.wait_for_capacity(max_response_bytes)
            while sum(image_sizes.values()) > _MAX_PENDING_IMAGE_BYTES:
                await asyncio.wait(image_sizes, return_when=asyncio.FIRST_COMPLETED)
    except ConceptServeError as error:
        failure = error
    await stream.tasks.put(None)
    return failure


async def _explain_item(request: ClientRequest, item_id: str, fields: dict[str, Any]) -> bytes:
    """Return the serialised ExplainStreamResponse for one request of a stream."""
    try:
        async with request.admit():
            set_caller_id(item_id)
            request.upload_reservation.reserve(len(fields.get("image", b"")))
            response = await request.explain(*_split_fields(fields))
        outcome = {"result": from_json(response.body)}
    except ConceptServeError as error:
        outcome = {"error": Problem.from_error(error).model_dump()}
    data = explain_pb2.ExplainStreamResponse(id=item_id, **outcome).SerializeToString()
    request.response_reservation.resize(len(data))
    return data


def _flatten_fields(message: Message) -> dict[str, Any]:
    """Return the fields that are set in `message` and in its nested `request`.

    The caller drops the message, which holds a second copy of the image.
    """
    fields = {field.name: value for field, value in message.ListFields()}
    if "request" in fields:
        fields |= _flatten_fields(fields.pop("request"))
    return fields


def _split_fields(fields: dict[str, Any]) -> tuple[str | None, Upload]:
    """Split `fields` into the model name and an `Upload` with JSON-style options."""
    options = dict(fields)
    model, image = options.pop("model", None), options.pop("image", b"")
    if options.pop("all_concepts", False):
        options["concepts"] = "all"
    for name in CLASS_OPTIONS:
        if (index := options.pop(f"{name}_index", None)) is not None:
            if name in options:
                raise OptionError(f"Set `{name}` or `{name}_index`, not both.")
            options[name] = index
    return model, Upload([image], typed_options=options)


def _unpack_result(response: GatewayResponse, call: GrpcCall) -> Any:
    """Return the fields of `response`, and set the `x-cache` header of `call`."""
    call.response_headers["x-cache"] = "hit" if response.is_cache_hit else "miss"
    return from_json(response.body)


async def _check_liveness(call: GrpcCall) -> inference_pb2.ServerLiveResponse:
    await call.read_message(inference_pb2.ServerLiveRequest)
    return inference_pb2.ServerLiveResponse(live=True)


async def _check_readiness(call: GrpcCall) -> inference_pb2.ServerReadyResponse:
    await call.read_message(inference_pb2.ServerReadyRequest)
    return inference_pb2.ServerReadyResponse(ready=call.gateway.ready)


async def _describe_server(call: GrpcCall) -> inference_pb2.ServerMetadataResponse:
    await call.read_message(inference_pb2.ServerMetadataRequest)
    return inference_pb2.ServerMetadataResponse(**open_inference.SERVER_METADATA)


async def _check_model_readiness(call: GrpcCall) -> inference_pb2.ModelReadyResponse:
    call.check_key()
    request = await call.read_message(inference_pb2.ModelReadyRequest)
    is_ready = open_inference.is_model_ready(call.gateway, request.name)
    return inference_pb2.ModelReadyResponse(ready=is_ready)


async def _describe_model(call: GrpcCall) -> inference_pb2.ModelMetadataResponse:
    call.check_key()
    request = await call.read_message(inference_pb2.ModelMetadataRequest)
    metadata = open_inference.get_model_metadata(call.gateway, request.name)
    return inference_pb2.ModelMetadataResponse(**metadata)


async def _infer(call: GrpcCall) -> inference_pb2.ModelInferResponse:
    async with call.admit():
        call.body = await call.read_bytes()
        call.upload_reservation.reserve(len(call.body))
        max_images = call.gateway.settings.max_images
        request = await call.parse_body(partial(parse_grpc_request, max_images), estimate_grpc_cost)
        version, tensors = await open_inference.infer(call, request)
    # tritonclient reads outputs only in the raw form, and KServe's client reads both forms.
    response = inference_pb2.ModelInferResponse(
        model_name=request.model, model_version=version, id=request.id
    )
    for tensor in tensors:
        response.outputs.add(**tensor.metadata)
        contents = b"".join(tensor.to_raw_parts())
        tensor.values.clear()  # At most two copies of the results exist at a time.
        response.raw_output_contents.append(contents)
    return response


EXPLAIN_SERVICE = GrpcService(
    explain_pb2.DESCRIPTOR.services_by_name["ExplainService"],
    {"Explain": _explain, "Overlay": _draw_overlay, "ExplainStream": _explain_stream},
)
INFERENCE_SERVICE = GrpcService(
    inference_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"],
    {
        "ServerLive": _check_liveness,
        "ServerReady": _check_readiness,
        "ServerMetadata": _describe_server,
        "ModelReady": _check_model_readiness,
        "ModelMetadata": _describe_model,
        "ModelInfer": _infer,
    },
)
