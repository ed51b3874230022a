"""The OpenAPI document, built from the classes that parse requests and serialise responses."""

from functools import cache
from typing import Any, get_args

from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema

from conceptserve.core.options import CLASS_OPTIONS, Options, OverlayFormat, OverlayOptions
from conceptserve.core.result import Failure, ModelInfo, Problem, Result
from conceptserve.core.version import VERSION
from conceptserve.serving.admission.uploads import IMAGE_KEYS

Schema = dict[str, Any]


class ModelStatus(BaseModel):
    """A served model's readiness and labels."""

    name: str
    ready: bool
    model: ModelInfo
    labels: list[str]
    examples: bool = Field(description="Whether a request may set `examples`.")


class Instance(BaseModel):
    """One image of a KServe request."""

    b64: str = Field(description="An image file, in base64.")


_REF_TEMPLATE = "#/components/schemas/{model}"
_FILE_SCHEMA = {"type": "string", "format": "binary"}
_BASE64_SCHEMA = {"type": "string", "description": "An image file, in base64 or as a data URI."}
_CLASS_QUERY_DESCRIPTIONS = {
    "target": "The class to explain: a label, a synonym or an index. Default: the top class. "
    "Where a number could be either, write `label:1` or `index:1`.",
    "versus": "Explain why the target and not this class. It is written like `target`.",
}
_API_DESCRIPTION = (
    "The server also has TorchServe's /predictions/NAME, /explanations/NAME, /invocations and "
    "/ping, and the Open Inference Protocol under /v2. Their own specifications describe them."
)
_ERROR_DESCRIPTIONS = {
    "400": "A bad option, or an empty, damaged or unknown kind of image.",
    "401": "The API key is missing or wrong.",
    "403": "The request came from a page of an origin that is not allowed.",
    "404": "No such model.",
    "413": "Past a limit on bytes, pixels, aspect ratio, images or the size of the response.",
    "429": "The queue or a buffer is full. Retry after `Retry-After` seconds.",
    "503": "Starting, stopping or recovering. Retry after `Retry-After` seconds.",
    "504": "The server's time limit passed.",
}


@cache
def build_document(requires_key: bool) -> Schema:
    """Return the OpenAPI document. `requires_key` says whether the server has API keys."""
    models = (Result, Failure, Problem, ModelStatus, Instance, Options)
    _, schemas = models_json_schema([(m, "validation") for m in models], ref_template=_REF_TEMPLATE)
    return {
        "openapi": "3.1.0",
        "info": {"title": "conceptserve", "version": VERSION, "description": _API_DESCRIPTION},
        "paths": _build_paths(),
        "security": [{"key": []}] if requires_key else [],
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _build_paths() -> Schema:
    model = {"name": "model", "in": "query", "schema": {"type": "string", "examples": ["default"]}}
    name = {**model, "name": "name", "in": "path", "required": True}
    options = _build_query_parameters(Options)
    images, kserve = _build_request_bodies()
    outcomes = _build_array({"anyOf": [_build_ref("Result"), _build_ref("Failure")]})
    results = _build_object("results", outcomes)
    predictions = _build_object("predictions", outcomes)
    one_or_many = {"anyOf": [_build_ref("Result"), results]}
    explanations = {"allOf": [predictions, _build_object("explanations", outcomes)]}
    names = _build_object("models", {"type": "array", "items": {"type": "string"}})
    describe = _build_operation("Describe a model", _build_ref("ModelStatus"), "401 403 404 503")
    overlay_parameters = [*options, *_build_query_parameters(OverlayOptions), model]
    overlay = _build_post("Draw an image's explanation", overlay_parameters, images, {})
    subtypes = get_args(OverlayFormat)
    media_types = {f"image/{subtype}": {"schema": _FILE_SCHEMA} for subtype in subtypes}
    overlay["post"]["responses"]["200"]["content"] = media_types
    return {
        "/v1/explain": _build_post("Explain an image", [*options, model], images, one_or_many),
        "/v1/batch": _build_post("Explain several images", [*options, model], images, results),
        "/v1/overlay": overlay,
        "/v1/models/{name}:predict": _build_post("Predict", [name], kserve, predictions),
        "/v1/models/{name}:explain": _build_post("Explain", [name], kserve, explanations),
        "/v1/models": {"get": _build_operation("List the models", names, "401 403")},
        "/v1/models/{name}": {"get": describe | {"parameters": [name]}},
        "/healthz": _build_probe("Whether the process is alive", "403"),
        "/readyz": _build_probe("Whether every model answers", "403 503"),
    }


def _build_query_parameters(model: type[BaseModel]) -> list[Schema]:
    parameters = []
    for name, schema in model.model_json_schema()["properties"].items():
        description = _CLASS_QUERY_DESCRIPTIONS.get(name) or schema["description"]
        if name in CLASS_OPTIONS:
            schema = schema["anyOf"][0]
        elif "anyOf" in schema:  # Drop null, since a query can only omit an option.
            types = [variant for variant in schema["anyOf"] if variant.get("type") != "null"]
            schema = types[0] if len(types) == 1 else {"anyOf": types, "default": schema["default"]}
        parameter = {"name": name, "in": "query", "description": description, "schema": schema}
        parameters.append(parameter)
    return parameters


def _build_request_bodies() -> tuple[Schema, Schema]:
    """Return the request content of our own routes and of KServe's, by media type."""
    nested = {"type": "object", "description": "The image is under `data`, or one object deeper."}
    image = {"anyOf": [_BASE64_SCHEMA, _build_ref("Instance"), nested]}
    one_or_many, options = {"anyOf": [image, _build_array(image)]}, _build_ref("Options")
    json_bodies = [_build_object(key, one_or_many, options=options) for key in IMAGE_KEYS]
    images = {
        "application/octet-stream": {"schema": _FILE_SCHEMA},
        "multipart/form-data": {"schema": _build_object("image", _build_array(_FILE_SCHEMA))},
        "application/json": {"schema": {"anyOf": json_bodies}},
    }
    instances = _build_object("instances", _build_array(image), parameters=options)
    return images, {"application/json": {"schema": instances}}


def _build_post(summary: str, parameters: list[Any], body: Schema, response: Schema) -> Schema:
    request = {"parameters": parameters, "requestBody": {"required": True, "content": body}}
    return {"post": _build_operation(summary, response, " ".join(_ERROR_DESCRIPTIONS)) | request}


def _build_probe(summary: str, error_statuses: str) -> Schema:
    response = _build_object("status", {"type": "string"})
    return {"get": _build_operation(summary, response, error_statuses) | {"security": []}}


def _build_operation(summary: str, response: Schema, error_statuses: str) -> Schema:
    problem = {"application/problem+json": {"schema": _build_ref("Problem")}}
    success = {"application/json": {"schema": response}}
    responses = {"200": {"description": "Done.", "content": success}}
    for status in error_statuses.split():
        responses[status] = {"description": _ERROR_DESCRIPTIONS[status], "content": problem}
    return {"summary": summary, "responses": responses}


def _build_ref(model: str) -> Schema:
    return {"$ref": _REF_TEMPLATE.format(model=model)}


def _build_array(items: Schema) -> Schema:
    return {"type": "array", "items": items, "minItems": 1}


def _build_object(key: str, schema: Schema, **optional: Schema) -> Schema:
    return {"type": "object", "properties": {key: schema, **optional}, "required": [key]}
