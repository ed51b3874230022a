"""The errors that conceptserve raises. Each has a code, an HTTP status and a gRPC status."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import ClassVar

_MAX_SUGGESTIONS = 8


class ConceptServeError(Exception):
    """The base class of every error that conceptserve raises."""

    code: ClassVar[str] = "internal"
    http_status: ClassVar[int] = 500
    grpc_status: ClassVar[str] = "INTERNAL"
    retryable: ClassVar[bool] = False
    _by_code: ClassVar[dict[str, type["ConceptServeError"]]] = {}

    def __init_subclass__(cls) -> None:
        cls._by_code.setdefault(cls.code, cls)

    @staticmethod
    def from_code(code: str, message: str) -> "ConceptServeError":
        """Rebuild an error from the `code` and `message` that another process sent."""
        return ConceptServeError._by_code.get(code, ConceptServeError)(message)


class RequestError(ConceptServeError):
    """The request is malformed."""

    code = "invalid_request"
    http_status = 400
    grpc_status = "INVALID_ARGUMENT"


class OptionError(RequestError):
    """An option or a setting has an invalid value."""

    code = "invalid_option"


class ImageError(RequestError):
    """An image is empty, corrupt or in an unsupported format."""

    code = "invalid_image"


class TooLargeError(ImageError):
    """An image or a request exceeds a size limit."""

    code = "too_large"
    http_status = 413
    # The status that gRPC returns for a message over its size limit.
    grpc_status = "RESOURCE_EXHAUSTED"


class UnauthenticatedError(ConceptServeError):
    """The API key is missing or wrong."""

    code = "unauthenticated"
    http_status = 401
    grpc_status = "UNAUTHENTICATED"


class ForbiddenError(ConceptServeError):
    """A web page from another origin sent the request."""

    code = "forbidden"
    http_status = 403
    grpc_status = "PERMISSION_DENIED"


class NotFoundError(ConceptServeError):
    """The server has no such path or model."""

    code = "not_found"
    http_status = 404
    grpc_status = "NOT_FOUND"


class MethodError(RequestError):
    """The path does not support this HTTP method."""

    code = "method_not_allowed"
    http_status = 405


class ConflictError(RequestError):
    """The resource was modified concurrently, or is busy."""

    code = "conflict"
    http_status = 409
    grpc_status = "ABORTED"


class OverloadedError(ConceptServeError):
    """The server's queue is full."""

    code = "overloaded"
    http_status = 429
    grpc_status = "RESOURCE_EXHAUSTED"
    retryable = True


class UnavailableError(ConceptServeError):
    """The server is starting, stopping or recovering, or cannot be reached."""

    code = "unavailable"
    http_status = 503
    grpc_status = "UNAVAILABLE"
    retryable = True


class DeadlineError(ConceptServeError):
    """The deadline expired before a response was ready."""

    code = "deadline_exceeded"
    http_status = 504
    grpc_status = "DEADLINE_EXCEEDED"


class StartError(ConceptServeError):
    """The server cannot start."""

    code = "cannot_start"


class BundleError(ConceptServeError):
    """A bundle is missing, corrupt or cannot be written."""

    code = "invalid_bundle"


class ModelError(ConceptServeError):
    """A model cannot be loaded, split or run."""

    code = "invalid_model"


class DataError(ConceptServeError):
    """A dataset cannot be read, or is too small to train on."""

    code = "invalid_data"


class RecipeError(ConceptServeError):
    """A recipe cannot be read, or has invalid settings."""

    code = "invalid_recipe"


def format_suggestions(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the `known_names` closest to `name`, or "" if none is.

    Names that contain its words, as "cocker spaniel" does "spaniel", precede similar spellings.
    """
    name, candidates = name[:200], sorted(set(known_names))
    words = set(re.findall(r"[^\W_]+", name.casefold()))
    matches = [c for c in candidates if words <= set(re.findall(r"[^\W_]+", c.casefold()))]
    if not words or not matches:
        matches = get_close_matches(name, candidates, n=3, cutoff=0.5)
    matches = matches[:_MAX_SUGGESTIONS]
    return f" Did you mean {' or '.join(map(repr, matches))}?" if matches else ""
