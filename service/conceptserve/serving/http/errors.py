"""Errors as HTTP responses, in the format of the protocol that a path belongs to."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from conceptserve.core import errors
from conceptserve.core.errors import ConceptServeError
from conceptserve.core.result import Problem

_TORCHSERVE_EXCEPTIONS = {
    400: "BadRequestException",
    401: "InvalidKeyException",
    403: "InvalidKeyException",
    404: "ModelNotFoundException",
    405: "MethodNotAllowedException",
    413: "BadRequestException",
    429: "ServiceUnavailableException",
    503: "ServiceUnavailableException",
    504: "RequestTimeoutException",
}


def create_problem_response(error: ConceptServeError) -> Response:
    """Return an error as an RFC 9457 response."""
    body = Problem.from_error(error).model_dump_json()
    return Response(body, error.http_status, _get_error_headers(error), "application/problem+json")


def create_error_response(request: Request, error: ConceptServeError) -> Response:
    """Return `error` in the format that the first segment of the request's path implies."""
    status, detail = error.http_status, Problem.from_error(error).detail
    body: dict[str, object]
    match request.scope["path"].removeprefix("/").partition("/")[0]:
        case "v2":
            body = {"error": detail}
        case "predictions" | "explanations" | "invocations" | "models":
            exception = _TORCHSERVE_EXCEPTIONS.get(status, "InternalServerException")
            body = {"code": status, "type": exception, "message": detail}
        case _:
            return create_problem_response(error)
    return JSONResponse(body, status, _get_error_headers(error))


async def handle_routing_error(request: Request, error: Exception) -> Response:
    """Convert the 404 or 405 that Starlette's router raises."""
    assert isinstance(error, HTTPException)
    cause: ConceptServeError = errors.NotFoundError("No such path; /openapi.json lists them.")
    if error.status_code == errors.MethodError.http_status:
        cause = errors.MethodError("This path does not take that method.")
    response = create_error_response(request, cause)
    response.headers.update(error.headers or {})
    return response


def _get_error_headers(error: ConceptServeError) -> dict[str, str]:
    if isinstance(error, errors.UnauthenticatedError):
        return {"WWW-Authenticate": "Bearer"}
    return {"Retry-After": "1"} if error.retryable else {}
