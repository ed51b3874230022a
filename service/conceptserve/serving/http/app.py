"""The REST application, with our own routes and those of KServe's V1 protocol."""

import asyncio
from functools import cache, partial
from importlib.resources import files

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.convertors import StringConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from conceptserve.core.errors import ConceptServeError, NotFoundError, UnavailableError
from conceptserve.core.options import Options
from conceptserve.explain.result_structs import truncate_result_json
from conceptserve.serving.admission import uploads
from conceptserve.serving.gateway import Gateway, GatewayResponse
from conceptserve.serving.http import open_inference_routes, torchserve_routes
from conceptserve.serving.http.endpoints import EndpointApp, HttpRequest, RouteSpec
from conceptserve.serving.http.errors import handle_routing_error
from conceptserve.serving.http.open_inference_routes import JSON_LENGTH_HEADER
from conceptserve.serving.http.openapi import ModelStatus, build_document
from conceptserve.serving.observability.metrics import REGISTRY

_PAGE_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src blob: data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class _ModelNameConvertor(StringConvertor):
    regex = "[^/:]+"  # Otherwise a GET of `name:predict` would be read as a model's name.


register_url_convertor("name", _ModelNameConvertor())


def create_app(gateway: Gateway) -> Starlette:
    """Return the ASGI application with the routes of every HTTP protocol."""
    routes: list[RouteSpec] = [
        ("POST", "/v1/explain", _explain),
        ("POST", "/v1/batch", partial(_explain, as_list=True)),
        ("POST", "/v1/overlay", _draw_overlay),
        ("GET", "/v1/models", _list_models),
        ("GET", "/v1/models/{name:name}", _describe_model),
        ("GET", "/healthz", _check_liveness),
        ("GET", "/readyz", _check_readiness),
        ("GET", "/metrics", _get_metrics),
        ("GET", "/openapi.json", _get_openapi_document),
        ("GET", "/", _get_page_file),
        ("GET", "/page/{file:path}", _get_page_file),
        ("POST", "/page/preview", _draw_preview),
        ("POST", "/v1/models/{name}:predict", partial(_predict_kserve, explain=False)),
        ("POST", "/v1/models/{name}:explain", partial(_predict_kserve, explain=True)),
        *open_inference_routes.ROUTES,
        *torchserve_routes.ROUTES,
    ]
    app = Starlette(exception_handlers={HTTPException: handle_routing_error})
    app.router.redirect_slashes = False
    for methods, path, endpoint in routes:
        app.routes.append(Route(path, EndpointApp(gateway, endpoint), methods=methods.split()))
    if gateway.access.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=sorted(gateway.access.allowed_origins),
            allow_methods=("GET", "POST", "PUT"),
            allow_headers=("*",),
            expose_headers=("X-Cache", "X-Request-Id", "Retry-After", JSON_LENGTH_HEADER),
        )
    return app


async def _explain(request: HttpRequest, as_list: bool = False) -> Response:
    async with request.admit():
        upload = (await _read_upload(request)).with_defaults(request.query)
        model = upload.pop_model()
        if as_list or len(upload.images) > 1:
            return request.create_list_response(results=await request.explain_many(model, upload))
        response = await request.explain(model, upload)
        return request.create_result_response([response.body], response.is_cache_hit)


async def _draw_overlay(request: HttpRequest) -> Response:
    async with request.admit():
        upload = (await _read_upload(request)).with_defaults(request.query)
        overlay, media_type, response = await request.draw_overlay(upload.pop_model(), upload)
        return request.create_result_response([overlay], response.is_cache_hit, media_type)


async def _draw_preview(request: HttpRequest) -> Response:
    async with request.admit():
        reservation, model = request.response_reservation, request.query.get("model")
        preview = await request.gateway.render_preview(reservation, model, request.body)
        return request.create_response([preview], "image/jpeg")


async def _predict_kserve(request: HttpRequest, explain: bool) -> Response:
    async with request.admit():
        max_images = request.gateway.settings.max_images
        upload = await request.parse_body(partial(uploads.parse_kserve_upload, max_images))
        upload = upload.with_defaults(request.query)
        outcomes = await request.explain_many(request.path_params["name"], upload, explain=explain)
        errors = [outcome for outcome in outcomes if isinstance(outcome, ConceptServeError)]
        if len(errors) == len(outcomes):  # V1 clients detect a failure by the status alone.
            raise next((error for error in errors if error.retryable), errors[0])
        if not explain:
            return request.create_list_response(predictions=outcomes)
        predictions = list(outcomes)  # What `:predict` returns for the same images.
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, GatewayResponse):
                body = truncate_result_json(outcome.body, Options(explain=False))
                predictions[index] = GatewayResponse(body, outcome.is_cache_hit)
            await asyncio.sleep(0)
        return request.create_list_response(predictions=predictions, explanations=outcomes)


async def _read_upload(request: HttpRequest) -> uploads.Upload:
    """Read a JSON object, a data URI, a form or, failing those, one image file."""
    max_images = request.gateway.settings.max_images
    if uploads.is_text_body(request.body):
        return await request.parse_body(partial(uploads.parse_text_upload, max_images))
    if uploads.is_form(request.headers, request.body):
        parse_form = partial(uploads.parse_form_upload, request.headers, max_images)
        return await request.convert_body(parse_form)
    uploads.check_image_count(1 if request.body else 0, max_images)
    return uploads.Upload([request.body])


async def _list_models(request: HttpRequest) -> Response:
    request.check_key()
    return JSONResponse({"models": list(request.gateway.registry.entries)})


async def _describe_model(request: HttpRequest) -> Response:
    request.check_key()
    entry = request.gateway.registry.find_entry(request.path_params["name"])
    loaded = entry.require_loaded()
    backend, labels = loaded.backend, list(loaded.bundle.manifest.model.labels)
    has_examples = bool(loaded.example_finder and loaded.example_finder.gallery)
    status = ModelStatus(
        name=entry.name,
        ready=backend.ready,
        model=backend.info,
        labels=labels,
        examples=has_examples,
    )
    return JSONResponse(status.model_dump())


async def _check_liveness(request: HttpRequest) -> Response:
    return JSONResponse({"status": "alive"})


async def _check_readiness(request: HttpRequest) -> Response:
    if not request.gateway.ready:
        raise UnavailableError("The server is starting, stopping or recovering.")
    return JSONResponse({"status": "ready"})


async def _get_metrics(request: HttpRequest) -> Response:
    group = request.gateway.group
    text = await asyncio.to_thread(group.render_metrics) if group else generate_latest(REGISTRY)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


async def _get_openapi_document(request: HttpRequest) -> Response:
    return JSONResponse(build_document(request.gateway.access.requires_key))


async def _get_page_file(request: HttpRequest) -> Response:
    name = request.path_params.get("file", "index.html")
    if name not in _load_page_files():
        raise NotFoundError("No such file.")
    media_type = _PAGE_MEDIA_TYPES[name.rpartition(".")[2]]
    return Response(_load_page_files()[name], headers=_PAGE_HEADERS, media_type=media_type)


@cache
def _load_page_files() -> dict[str, bytes]:
    page = files("conceptserve.serving") / "page"
    return {
        f"{prefix}{file.name}": file.read_bytes()
        for prefix, directory in (("", page), ("shared/", page / "shared"))
        for file in directory.iterdir()
        if file.name.endswith(tuple(_PAGE_MEDIA_TYPES))
    }
