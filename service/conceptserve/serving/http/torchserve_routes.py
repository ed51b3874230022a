"""TorchServe's inference routes, including those for SageMaker."""

from collections.abc import Mapping
from functools import partial

from starlette.responses import JSONResponse, Response

from conceptserve.core.errors import RequestError
from conceptserve.core.options import Options
from conceptserve.explain.result_structs import parse_without_concept_lists
from conceptserve.serving.admission import uploads
from conceptserve.serving.backends.handler_settings import IMAGE_FIELDS
from conceptserve.serving.http.endpoints import HttpRequest, RouteSpec, serialize_outcome

_MAX_FILES = 64
_MODEL_PARAMETER = "model_name"
# TorchServe's stock handler ignores all other query parameters and form fields.
_OPTION_NAMES = {*Options.model_fields, _MODEL_PARAMETER}


async def _check_readiness(request: HttpRequest) -> Response:
    if request.gateway.ready:
        return JSONResponse({"status": "Healthy"})
    return JSONResponse({"status": "Unhealthy"}, 500)


async def _predict(request: HttpRequest, explain: bool = False) -> Response:
    """Respond with the full result, as an exported archive does, or else as the stock handler."""
    is_full_result = explain or request.gateway.settings.torchserve_answer == "result"
    # As a caller's option, `explain` overrides --explain-share.
    defaults = {"explain": "true"} if explain else {}
    defaults |= _select_fields(request.query, _OPTION_NAMES)
    try:
        async with request.admit():
            upload = (await _read_upload(request)).with_defaults(defaults)
            name = upload.pop_option(_MODEL_PARAMETER)
            model = request.path_params.get("name") or (str(name) if name else None)
            response = await request.explain(model, upload)
    except RequestError as error:
        if not is_full_result:
            raise
        return Response(serialize_outcome(error), error.http_status, media_type="application/json")
    if is_full_result:
        return request.create_result_response([response.body], response.is_cache_hit)
    scores: dict[str, float | None] = {}
    for prediction in parse_without_concept_lists(response.body).predictions:
        score = prediction.probability if prediction.value is None else prediction.value
        scores.setdefault(prediction.label, score)  # Two classes may share a label.
    return request.create_result_response([bytes(JSONResponse(scores).body)], response.is_cache_hit)


async def _read_upload(request: HttpRequest) -> uploads.Upload:
    """Read one image from a form, from base64, or as raw bytes."""
    if uploads.is_form(request.headers, request.body):
        return await request.convert_body(partial(_read_form, request.headers))
    if uploads.has_base64_prefix(request.body):
        return await request.parse_body(uploads.parse_torchserve_upload)
    return uploads.Upload([request.body])


async def _read_form(headers: Mapping[str, str], body: bytes) -> uploads.Upload:
    """Select the image by its part's name, whether or not it is a file, as TorchServe does."""
    form = await uploads.read_form(headers, body, _MAX_FILES)
    parts = {part.name: part.content for part in form}
    image = next((parts[name] for name in IMAGE_FIELDS if name in parts), None)
    if image is None:
        raise RequestError("Send the image's bytes as the body, or in a field named data.")
    return uploads.Upload.from_form([image], _select_fields(parts, _OPTION_NAMES | {"options"}))


def _select_fields[T](values: Mapping[str, T], names: set[str]) -> dict[str, T]:
    return {name: value for name, value in values.items() if name.replace("-", "_") in names}


# `curl -T` sends PUT. A name has one bundle at a time, which serves any version.
ROUTES: list[RouteSpec] = [
    ("GET POST", "/ping", _check_readiness),
    ("POST PUT", "/invocations", _predict),
    ("POST PUT", "/models/{name}/invoke", _predict),
    ("POST PUT", "/predictions/{name}", _predict),
    ("POST PUT", "/predictions/{name}/{version}", _predict),
    ("POST PUT", "/explanations/{name}", partial(_predict, explain=True)),
    ("POST PUT", "/explanations/{name}/{version}", partial(_predict, explain=True)),
]
