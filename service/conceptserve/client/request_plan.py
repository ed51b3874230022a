"""Splitting a list of images into requests, and deciding which to retry.

This module does no network I/O, so the blocking and the asyncio client share it.
"""

import json
import os
import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from pydantic import TypeAdapter, ValidationError

from conceptserve.core import errors, limits
from conceptserve.core.errors import ConceptServeError
from conceptserve.core.options import CLASS_OPTIONS, Options, OverlayOptions
from conceptserve.core.result import Failure, Problem, Result

ImageFile = bytes | bytearray | memoryview | str | os.PathLike[str]
Outcome = Result | ConceptServeError

# Below the server's default limits, so that one request is quick and takes little memory.
MAX_IMAGES = 32
MAX_BYTES = 16 * 2**20

_PART_HEADER_BYTES = 200
_INITIAL_BACKOFF, _MAX_BACKOFF = 0.1, 5.0
_BATCH_RESPONSE = TypeAdapter(dict[str, list[Result | Failure]])


@dataclass(frozen=True)
class ClientRoute[T]:
    """Where images are sent, and how a successful response is read."""

    path: str
    parse_response: Callable[[httpx.Response], list[T | ConceptServeError]]
    """Returns an outcome for each image, or an empty list if the response is not conceptserve's."""
    query: Mapping[str, object] = field(default_factory=dict)


def create_results_route() -> ClientRoute[Result]:
    """Return the route that responds with a result for each image."""

    def parse_response(response: httpx.Response) -> list[Outcome]:
        results = _BATCH_RESPONSE.validate_json(response.content).get("results", [])
        return [item.error.to_error() if isinstance(item, Failure) else item for item in results]

    return ClientRoute("v1/batch", parse_response)


def create_overlay_route(**arguments: object) -> ClientRoute[bytes]:
    """Return the route that responds with one image's overlay, given its `OverlayOptions`."""
    options = OverlayOptions.parse(arguments)

    def parse_response(response: httpx.Response) -> list[bytes | ConceptServeError]:
        is_image = response.headers.get("content-type") == options.media_type
        return [response.content] if is_image else []

    return ClientRoute("v1/overlay", parse_response, options.model_dump(exclude_unset=True))


class _PendingImage(NamedTuple):
    input_index: int
    data: bytes

    @property
    def size(self) -> int:
        """The bytes that it adds to a request."""
        return len(self.data) + _PART_HEADER_BYTES


class RequestPlan[T]:
    """The requests of one call. Send each `build_next_request()`, then call `record_response`.

    Files are read lazily. The server's limits are inferred from its 413 and 504 responses, which
    also works behind a proxy with lower limits.
    """

    def __init__(
        self,
        route: ClientRoute[T],
        images: Iterable[ImageFile],
        options: Options,
        model: str | None,
        caller_id: str | None,
        timeout: float,
        retries: int,
    ) -> None:
        if isinstance(images, str | bytes | bytearray | memoryview):
            raise TypeError("explain_many takes a list of images; use explain for one.")
        if caller_id and not caller_id.isprintable():
            raise errors.OptionError("caller_id: it must be printable text on one line.")
        self._headers = {"X-Caller-Id": caller_id.strip().encode()} if caller_id else {}
        self.outcomes: list[T | ConceptServeError] = []
        self._route = route
        self._unread = iter(images)
        self._queued: deque[_PendingImage] = deque()
        self._in_flight: list[_PendingImage] = []
        self._rejected_sizes: list[tuple[int, int]] = []
        """The image count and the byte size of each request that exceeded the server's limits."""
        self._timeout, self._retries = timeout, retries
        self._deadline, self._retries_left, self._backoff = 0.0, retries, _INITIAL_BACKOFF
        self._query = options.model_dump(exclude_unset=True) | ({"model": model} if model else {})
        # A query string cannot distinguish 1 from "1", so such a class is sent as JSON.
        names = [name for name in CLASS_OPTIONS if _should_send_as_json(self._query.get(name))]
        typed = {name: self._query.pop(name) for name in names}
        self._form = {"options": json.dumps(typed)} if typed else {}

    @property
    def seconds_left(self) -> float:
        """The time until the current request's deadline."""
        return max(self._deadline - time.monotonic(), 0.001)

    def build_next_request(self) -> dict[str, Any] | None:
        """Return the arguments for httpx's `post`, or None once every image has its outcome."""
        if not self._in_flight:
            self._in_flight = self._take_batch()
            self._deadline = time.monotonic() + self._timeout
            self._retries_left, self._backoff = self._retries, _INITIAL_BACKOFF
        if not self._in_flight:
            return None
        return {
            "url": self._route.path,
            "params": {**self._query, **self._route.query},
            "headers": self._headers,
            "data": self._form,
            "files": [("image", ("image", image.data)) for image in self._in_flight],
            "timeout": self.seconds_left,
        }

    def record_response(self, response: httpx.Response | Exception) -> float:
        """Record the last request's `response`, and return the delay in seconds before the next."""
        sent, self._in_flight = self._in_flight, []
        http_response = response if isinstance(response, httpx.Response) else None
        if http_response and http_response.status_code in (413, 504) and len(sent) > 1:
            self._rejected_sizes.append((len(sent), sum(image.size for image in sent)))
            self._queued.extendleft(reversed(sent))
            return 0
        parsed = _parse_response(self._route, response, len(sent))
        outcomes = parsed if isinstance(parsed, list) else [parsed] * len(sent)
        retryable = []
        for image, outcome in zip(sent, outcomes, strict=True):
            self.outcomes[image.input_index] = outcome
            if isinstance(outcome, ConceptServeError) and outcome.retryable:
                retryable.append(image)
        retry_after = http_response.headers.get("retry-after", "") if http_response else ""
        min_delay = int(retry_after) if retry_after.isdecimal() else 0
        # Jitter keeps rejected clients from retrying simultaneously.
        delay = max(self._backoff, min_delay) * random.uniform(1, 1.5)
        if retryable and self._retries_left > 0 and delay < self.seconds_left:
            # A short queue accepts a few images per attempt. Only attempts without progress count.
            if len(retryable) == len(sent):
                self._retries_left -= 1
                self._backoff = min(2 * self._backoff, _MAX_BACKOFF)
            self._in_flight = retryable
            return delay
        if isinstance(parsed, ConceptServeError) and not isinstance(parsed, errors.ImageError):
            self._reject_remaining(parsed)
        return 0

    def _take_batch(self) -> list[_PendingImage]:
        batch: list[_PendingImage] = []
        size = 0
        while len(batch) < MAX_IMAGES and (self._queued or self._enqueue_next_image()):
            size += self._queued[0].size
            if batch and not self._is_within_limits(len(batch) + 1, size):
                break
            batch.append(self._queued.popleft())
        return batch

    def _is_within_limits(self, count: int, size: int) -> bool:
        """Check a request's limits. It must halve the count or the size of each rejected one."""
        return size <= MAX_BYTES and all(
            2 * count <= rejected_count or 2 * size <= rejected_size
            for rejected_count, rejected_size in self._rejected_sizes
        )

    def _enqueue_next_image(self) -> bool:
        """Queue the next image that can be read. Return False if there is none."""
        for source in self._unread:
            try:
                self._queued.append(_PendingImage(len(self.outcomes), _read_image_file(source)))
            except errors.ImageError as error:
                self.outcomes.append(error)
            else:
                self.outcomes.append(errors.UnavailableError("The image was not sent."))
                return True
        return False

    def _reject_remaining(self, error: ConceptServeError) -> None:
        """Fail the remaining images too, or each request to a dead server would wait in turn."""
        while self._queued:
            self.outcomes[self._queued.pop().input_index] = error
        self.outcomes += [error for _ in self._unread]


def _should_send_as_json(name: str | int | None) -> bool:
    if isinstance(name, str):
        return name.strip().isdecimal() or ":" in name
    return name is not None


def _read_image_file(source: ImageFile) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)  # Copies a mutable buffer, which the iterator may reuse.
    try:
        limits.check_bytes(Path(source).stat().st_size)
        return Path(source).read_bytes()
    except OSError as error:
        raise errors.ImageError(f"Cannot read {source}: {error.strerror}.") from error


def _parse_response[T](
    route: ClientRoute[T], response: httpx.Response | Exception, count: int
) -> list[T | ConceptServeError] | ConceptServeError:
    """Return an outcome for each of `count` images, or the error of the request as a whole."""
    if isinstance(response, httpx.TimeoutException | TimeoutError):
        return errors.DeadlineError("The server did not respond before the timeout.")
    if isinstance(response, Exception):
        return errors.UnavailableError(f"The server cannot be reached: {response!r}")
    status = response.status_code
    try:
        if not response.is_success:
            return Problem.model_validate_json(response.content).to_error()
        if len(outcomes := route.parse_response(response)) == count:
            return outcomes
    except ValidationError:  # From a proxy, or from some other server.
        if status == errors.TooLargeError.http_status:
            return errors.TooLargeError("The image is too large for a proxy (HTTP 413).")
    error_type = errors.UnavailableError if status in (429, 502, 503) else ConceptServeError
    return error_type(f"The server's response (HTTP {status}) is not conceptserve's.")
