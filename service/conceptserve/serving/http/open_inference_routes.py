"""The Open Inference Protocol over REST, with its extension for binary tensor data."""

import asyncio
import json
from functools import partial

from pydantic_core import to_json
from starlette.responses import JSONResponse, Response

from conceptserve.core.errors import RequestError
from conceptserve.serving import open_inference
from conceptserve.serving.admission import infer_requests
from conceptserve.serving.admission.infer_requests import InferRequest
from conceptserve.serving.http.endpoints import HttpRequest, RouteSpec, join_json_parts
from conceptserve.serving.open_inference import OutputTensor

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"


async def _describe_server(request: HttpRequest) -> Response:
    return JSONResponse(open_inference.SERVER_METADATA)


async def _check_liveness(request: HttpRequest) -> Response:
    return JSONResponse({"live": True})


async def _check_readiness(request: HttpRequest) -> Response:
    ready = request.gateway.ready
    return JSONResponse({"ready": ready}, 200 if ready else 503)


async def _describe_model(request: HttpRequest) -> Response:
    request.check_key()
    name = request.path_params["name"]
    return JSONResponse(open_inference.get_model_metadata(request.gateway, name))


async def _check_model_readiness(request: HttpRequest) -> Response:
    request.check_key()
    name = request.path_params["name"]
    ready = open_inference.is_model_ready(request.gateway, name)
    return JSONResponse({"name": name, "ready": ready}, 200 if ready else 503)


async def _infer(request: HttpRequest) -> Response:
    async with request.admit():
        request.gateway.registry.find_entry(model := request.path_params["name"])
        json_length, max_images = _get_json_length(request), request.gateway.settings.max_images
        parse = partial(infer_requests.parse_rest_request, model, json_length, max_images)
        estimate = partial(infer_requests.estimate_rest_cost, json_length)
        return await _run_inference(request, await request.parse_body(parse, estimate))


def _get_json_length(request: HttpRequest) -> int:
    """Return the length of the JSON at the start of a body. Binary data may follow it."""
    if request.headers.get("content-encoding", "identity") != "identity":
        raise RequestError("Send the request without compression.")
    length = request.headers.get(JSON_LENGTH_HEADER, str(size := len(request.body)))
    if not (length.isdecimal() and len(length) < 20 and int(length) <= size):
        raise RequestError(f"{JSON_LENGTH_HEADER} must be the length of the body's JSON.")
    return int(length)


async def _run_inference(request: HttpRequest, infer_request: InferRequest) -> Response:
    """Return the response to `infer_request` as parts, so that no large output is held twice."""
    version, tensors = await open_inference.infer(request, infer_request)
    outputs, binary_parts = [], []
    for tensor in tensors:
        fields = tensor.metadata
        default = infer_request.parameters.get("binary_data_output")
        if infer_request.outputs.get(tensor.name, {}).get("binary_data", default):
            # `result` holds a few large elements, and the other outputs many small ones.
            parts = tensor.to_raw_parts()
            binary_parts += parts if tensor.name == "result" else [b"".join(parts)]
            fields["parameters"] = {"binary_data_size": sum(map(len, parts))}
            outputs.append([to_json(fields)])
        else:
            outputs.append(_create_json_object(fields, "data", await _serialize_tensor(tensor)))
    fields = {"model_name": infer_request.model, "model_version": version}
    if infer_request.id is not None:
        fields = {"id": infer_request.id, **fields}
    json_parts = _create_json_object(fields, "outputs", join_json_parts(outputs))
    if not binary_parts:
        return request.create_response(json_parts, "application/json")
    headers = {JSON_LENGTH_HEADER: str(sum(map(len, json_parts)))}
    return request.create_response(json_parts + binary_parts, "application/octet-stream", headers)


def _create_json_object(fields: dict[str, object], key: str, value: list[bytes]) -> list[bytes]:
    """Return the parts of a JSON object that has `fields`, then `key` with the parts `value`."""
    # Unlike `to_json`, `json.dumps` accepts a lone surrogate in the caller's id.
    prefix = json.dumps(fields | {key: None}).removesuffix("null}")
    return [prefix.encode(), *value, b"}"]


async def _serialize_tensor(tensor: OutputTensor) -> list[bytes]:
    """Return the parts of `tensor`'s JSON array. Each result is replaced by its escaped copy."""
    values = tensor.values
    if tensor.name != "result":
        return [to_json(values)]
    for index, body in enumerate(values):
        values[index] = to_json(body)
        await asyncio.sleep(0)
    return join_json_parts([value] for value in values)


ROUTES: list[RouteSpec] = [
    ("GET", "/v2", _describe_server),
    ("GET", "/v2/health/live", _check_liveness),
    ("GET", "/v2/health/ready", _check_readiness),
    ("GET", "/v2/models/{name}", _describe_model),
    ("GET", "/v2/models/{name}/ready", _check_model_readiness),
    ("POST", "/v2/models/{name}/infer", _infer),
    # A name has one bundle at a time, which serves any version.
    ("GET", "/v2/models/{name}/versions/{version}", _describe_model),
    ("GET", "/v2/models/{name}/versions/{version}/ready", _check_model_readiness),
    ("POST", "/v2/models/{name}/versions/{version}/infer", _infer),
]
