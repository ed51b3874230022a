"""The protocol-independent part of a request: admission, parsing, and calling the gateway."""

import asyncio
import logging
import re
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Literal

from conceptserve.core.errors import ConceptServeError, DeadlineError, RequestError
from conceptserve.core.options import OverlayOptions
from conceptserve.serving.admission.memory import UploadReservation
from conceptserve.serving.admission.response_memory import ResponseReservation
from conceptserve.serving.admission.uploads import Upload, estimate_text_cost
from conceptserve.serving.gateway import Gateway, GatewayResponse
from conceptserve.serving.observability import logs, metrics
from conceptserve.serving.scheduler import CostEstimator

log = logging.getLogger(__name__)

Outcome = GatewayResponse | ConceptServeError

# A caller's id is used only if it is safe in a header and a log.
_REQUEST_ID_PATTERN = re.compile(r"[A-Za-z0-9_.:\-]{1,128}")


class ClientRequest:
    """One REST request, gRPC call or item of a gRPC stream.

    Its creator closes `response_reservation` once the response is sent. The methods that parse
    or explain must be called inside `admit`. A `model` of None is the default model.
    """

    def __init__(
        self,
        gateway: Gateway,
        interface: Literal["rest", "grpc"],
        headers: Mapping[str, str],
        response_reservation: ResponseReservation,
    ) -> None:
        self.gateway, self._interface, self.headers = gateway, interface, headers
        self.upload_reservation = UploadReservation(gateway.upload_buffer)
        self.response_reservation = response_reservation
        header_id = headers.get("x-request-id", "")
        self.id = header_id if _REQUEST_ID_PATTERN.fullmatch(header_id) else uuid.uuid4().hex
        self.body = b""
        """Parsing empties it, so that a request holds its images only once."""

    def check_key(self) -> None:
        """Raise UnauthenticatedError if the API key is missing or wrong. `admit` also does."""
        self.gateway.access.check_key(self.headers)

    @asynccontextmanager
    async def admit(self) -> AsyncIterator[None]:
        """Authenticate, time and count the block. Any failure is raised as a ConceptServeError."""
        tracing, timeout = self.gateway.tracing, self.gateway.settings.timeout
        start_time, code = time.perf_counter(), "cancelled"
        logs.set_request_context(self.id, self.headers)
        try:
            with tracing.start_span(f"{self._interface} explain", self.headers, request_id=self.id):
                self.check_key()
                async with asyncio.timeout(timeout):
                    yield
            code = "ok"
        except Exception as failure:
            error = _convert_error(failure, timeout)
            code = error.code
            raise error from None
        finally:
            self.body = b""
            self.upload_reservation.close(failed=code != "ok")
            seconds = time.perf_counter() - start_time
            metrics.REQUESTS.labels(self._interface, code).inc()
            if code == "ok":
                metrics.REQUEST_SECONDS.labels(self._interface).observe(seconds)
            fields = {"interface": self._interface, "code": code, "seconds": round(seconds, 4)}
            log.info("request", extra={"fields": fields})

    async def parse_body[T](
        self, parse: Callable[[bytes], T], estimate: CostEstimator = estimate_text_cost
    ) -> T:
        """Return `parse(body)`, computed in a child process if `estimate(body)` is high."""
        scheduler = self.gateway.scheduler
        return await self.convert_body(lambda body: scheduler.parse_body(parse, body, estimate))

    async def convert_body[T](self, convert: Callable[[bytes], Awaitable[T]]) -> T:
        """Return `await convert(body)`, with memory reserved for the copy that it makes."""
        self.upload_reservation.reserve(size := len(self.body))
        value, self.body = await convert(self.body), b""
        self.upload_reservation.release(size)
        return value

    async def explain(self, model: str | None, upload: Upload) -> GatewayResponse:
        """Explain the first image of `upload`."""
        entry, options = self.gateway.registry.find_entry(model), upload.parse_options()
        self.response_reservation.reserve(entry.estimate_result_bytes(options))
        return await self.gateway.explain(entry, upload.images[0], options, upload.text_names)

    async def explain_many(
        self, model: str | None, upload: Upload, **overrides: object
    ) -> list[Outcome]:
        """Explain every image of `upload`. `overrides` replace the caller's options."""
        entry, text_names = self.gateway.registry.find_entry(model), upload.text_names
        options = upload.parse_options().model_copy(update=overrides)
        self.response_reservation.reserve(len(upload.images) * entry.estimate_result_bytes(options))

        async def try_explain(index: int, image: bytes) -> Outcome:
            try:
                return await self.gateway.explain(entry, image, options, text_names, index)
            except ConceptServeError as error:
                return error

        return await asyncio.gather(*map(try_explain, range(len(upload.images)), upload.images))

    async def draw_overlay(
        self, model: str | None, upload: Upload
    ) -> tuple[bytes, str, GatewayResponse]:
        """Return the overlay of the one image of `upload`, its media type and its result."""
        if len(upload.images) > 1:
            raise RequestError("An overlay is of one image; send each in its own request.")
        values = {name: upload.pop_option(name) for name in OverlayOptions.model_fields}
        overlay_options = OverlayOptions.parse(values)
        model, options = self.gateway.registry.find_entry(model).name, upload.parse_options()
        reservation, image = self.response_reservation, upload.images[0]
        overlay, response = await self.gateway.render_overlay(
            reservation, model, image, options, overlay_options, upload.text_names
        )
        return overlay, overlay_options.media_type, response


def _convert_error(failure: Exception, timeout: float) -> ConceptServeError:
    if isinstance(failure, ConceptServeError):
        return failure
    if isinstance(failure, TimeoutError):
        return DeadlineError(f"The request took longer than the server's limit of {timeout:g} s.")
    log.error("A request failed", exc_info=failure)
    return ConceptServeError("The request failed; see the server's log.")
