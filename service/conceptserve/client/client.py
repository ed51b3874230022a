"""Clients for a server's REST interface. They need only httpx and pydantic."""

import asyncio
import ssl
import time
from collections.abc import Iterable
from typing import Literal, Self

import httpx

from conceptserve.client import request_plan
from conceptserve.client.request_plan import ClientRoute, ImageFile, Outcome, RequestPlan
from conceptserve.core.errors import ConceptServeError, OptionError
from conceptserve.core.options import Options, OverlayFormat
from conceptserve.core.result import Result

_RESULTS_ROUTE = request_plan.create_results_route()


class _BaseClient[Http: (httpx.Client, httpx.AsyncClient)]:
    _http_type: type[Http]

    def __init__(
        self,
        url: str = "http://127.0.0.1:8080",
        *,
        api_key: str | None = None,
        timeout: float = 30,
        retries: int = 3,
        verify: ssl.SSLContext | bool = True,
    ) -> None:
        """Set up a client. It connects on first use.

        Args:
            url: The server's REST address.
            api_key: The key to send, if the server needs one.
            timeout: The seconds allowed for one request with its retries. A long list takes
                several requests, and each gets this much time.
            retries: The maximum number of retries while the server is overloaded or unavailable.
            verify: An SSL context for a private CA, or False to skip certificate verification.
        """
        self._timeout, self._retries = timeout, retries
        key = (api_key or "").strip()  # A key read from a file ends in a newline.
        if not (key.isascii() and key.isprintable()):
            raise OptionError("api_key: it must be printable ASCII on one line.")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._http: Http = self._http_type(base_url=url, headers=headers, verify=verify)

    def _create_plan[T](
        self,
        route: ClientRoute[T],
        images: Iterable[ImageFile],
        options: Options,
        model: str | None,
        caller_id: str | None,
        timeout: float | None,
    ) -> RequestPlan[T]:
        seconds = self._timeout if timeout is None else timeout
        return RequestPlan(route, images, options, model, caller_id, seconds, self._retries)


class Client(_BaseClient[httpx.Client]):
    """Explains images on a conceptserve server."""

    _http_type = httpx.Client

    def explain(
        self,
        image: ImageFile,
        *,
        target: str | int | None = None,
        versus: str | int | None = None,
        top_k: int | None = None,
        concepts: int | Literal["all"] | None = None,
        heatmaps: bool | None = None,
        explain: bool | None = None,
        examples: int | None = None,
        model: str | None = None,
        caller_id: str | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Explain one image, or raise a ConceptServeError.

        Args:
            image: An image file's path or bytes.
            target: The class to explain: an integer index, or a label. Default: the top class.
            versus: Explain why the target and not this class.
            top_k: How many predictions to list. Default: 5.
            concepts: The maximum length of each list of concepts, or "all". Default: 10.
            heatmaps: Add a heat map to each detected concept.
            explain: False requests only the predictions. True overrides `--explain-share`.
            examples: How many patches of each concept, and similar training images, to add. The
                server needs `--examples`.
            model: Which of the server's bundles to use. Default: the first.
            caller_id: Your own id for the call, which the server's result log keeps.
            timeout: Replaces the client's timeout for this call.
        """
        options = Options.from_arguments(
            target, versus, top_k, concepts, heatmaps, explain, examples
        )
        plan = self._create_plan(_RESULTS_ROUTE, [image], options, model, caller_id, timeout)
        return _unwrap_single(self._execute_plan(plan))

    def explain_many(
        self,
        images: Iterable[ImageFile],
        *,
        target: str | int | None = None,
        versus: str | int | None = None,
        top_k: int | None = None,
        concepts: int | Literal["all"] | None = None,
        heatmaps: bool | None = None,
        explain: bool | None = None,
        examples: int | None = None,
        model: str | None = None,
        caller_id: str | None = None,
        timeout: float | None = None,
    ) -> list[Outcome]:
        """Explain any number of images, and return a result or an error for each, in order.

        The parameters are those of `explain`. The images go in as many requests as the server's
        limits need, and files are read as they are sent. If a request fails as a whole (an invalid
        key, a timeout, an unavailable server), the remaining images get that error too.
        """
        options = Options.from_arguments(
            target, versus, top_k, concepts, heatmaps, explain, examples
        )
        plan = self._create_plan(_RESULTS_ROUTE, images, options, model, caller_id, timeout)
        return self._execute_plan(plan)

    def overlay(
        self,
        image: ImageFile,
        *,
        format: OverlayFormat | None = None,
        size: int | None = None,
        chart: bool | None = None,
        target: str | int | None = None,
        versus: str | int | None = None,
        concepts: int | Literal["all"] | None = None,
        examples: int | None = None,
        model: str | None = None,
        caller_id: str | None = None,
        timeout: float | None = None,
    ) -> bytes:
        """Explain one image and return the encoded overlay, or raise a ConceptServeError.

        The other parameters are those of `explain`.

        Args:
            format: "jpeg", "png" or "webp". Default: "jpeg".
            size: The overlay's longer side in pixels, from 256 to 2048. Default: 960.
            chart: False returns only the annotated image, without the summary and the chart.
            concepts: The maximum number of concepts to draw.
        """
        route = request_plan.create_overlay_route(format=format, size=size, chart=chart)
        options = Options.from_arguments(target, versus, None, concepts, None, None, examples)
        plan = self._create_plan(route, [image], options, model, caller_id, timeout)
        return _unwrap_single(self._execute_plan(plan))

    def close(self) -> None:
        """Close the connections."""
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _execute_plan[T](self, plan: RequestPlan[T]) -> list[T | ConceptServeError]:
        while request := plan.build_next_request():
            try:
                delay = plan.record_response(self._http.post(**request))
            except httpx.TransportError as error:
                delay = plan.record_response(error)
            time.sleep(delay)
        return plan.outcomes


class AsyncClient(_BaseClient[httpx.AsyncClient]):
    """Explains images on a conceptserve server, from asyncio."""

    _http_type = httpx.AsyncClient

    async def explain(
        self,
        image: ImageFile,
        *,
        target: str | int | None = None,
        versus: str | int | None = None,
        top_k: int | None = None,
        concepts: int | Literal["all"] | None = None,
        heatmaps: bool | None = None,
        explain: bool | None = None,
        examples: int | None = None,
        model: str | None = None,
        caller_id: str | None = None,
        timeout: float | None = None,  # noqa: ASYNC109
    ) -> Result:
        """Explain one image. `Client.explain` describes the parameters."""
        options = Options.from_arguments(
            target, versus, top_k, concepts, heatmaps, explain, examples
        )
        plan = self._create_plan(_RESULTS_ROUTE, [image], options, model, caller_id, timeout)
        return _unwrap_single(await self._execute_plan(plan))

    async def explain_many(
        self,
        images: Iterable[ImageFile],
        *,
        target: str | int | None = None,
        versus: str | int | None = None,
        top_k: int | None = None,
        concepts: int | Literal["all"] | None = None,
        heatmaps: bool | None = None,
        explain: bool | None = None,
        examples: int | None = None,
        model: str | None = None,
        caller_id: str | None = None,
        timeout: float | None = None,  # noqa: ASYNC109
    ) -> list[Outcome]:
        """Explain any number of images, as `Client.explain_many` does."""
        options = Options.from_arguments(
            target, versus, top_k, concepts, heatmaps, explain, examples
        )
        plan = self._create_plan(_RESULTS_ROUTE, images, options, model, caller_id, timeout)
        return await self._execute_plan(plan)

    async def overlay(
        self,
        image: ImageFile,
        *,
        format: OverlayFormat | None = None,
        size: int | None = None,
        chart: bool | None = None,
        target: str | int | None = None,
        versus: str | int | None = None,
        concepts: int | Literal["all"] | None = None,
        examples: int | None = None,
        model: str | None = None,
        caller_id: str | None = None,
        timeout: float | None = None,  # noqa: ASYNC109
    ) -> bytes:
        """Return one image's encoded overlay. `Client.overlay` describes the parameters."""
        route = request_plan.create_overlay_route(format=format, size=size, chart=chart)
        options = Options.from_arguments(target, versus, None, concepts, None, None, examples)
        plan = self._create_plan(route, [image], options, model, caller_id, timeout)
        return _unwrap_single(await self._execute_plan(plan))

    async def close(self) -> None:
        """Close the connections."""
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def _execute_plan[T](self, plan: RequestPlan[T]) -> list[T | ConceptServeError]:
        while request := await asyncio.to_thread(plan.build_next_request):
            try:
                response = await asyncio.wait_for(self._http.post(**request), plan.seconds_left)
                delay = plan.record_response(response)
            except (httpx.TransportError, TimeoutError) as error:
                delay = plan.record_response(error)
            await asyncio.sleep(delay)
        return plan.outcomes


def _unwrap_single[T](outcomes: list[T | ConceptServeError]) -> T:
    if isinstance(outcome := outcomes[0], ConceptServeError):
        raise outcome
    return outcome
