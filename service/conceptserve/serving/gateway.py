"""The request path that REST and gRPC share: sampling, the cache, the scheduler and metrics."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from conceptserve.core import limits
from conceptserve.core.errors import ConceptServeError
from conceptserve.core.options import Options, OverlayOptions
from conceptserve.engines import hardware
from conceptserve.explain.result_structs import ResultHeader, remove_report, truncate_result_json
from conceptserve.serving.admission import response_memory
from conceptserve.serving.admission.access import AccessControl
from conceptserve.serving.admission.memory import MB, MemoryBudget, UploadBuffer
from conceptserve.serving.admission.response_memory import ResponseBuffer, ResponseReservation
from conceptserve.serving.cache import result_cache
from conceptserve.serving.cache.result_cache import MemoryCache, RedisCache
from conceptserve.serving.observability import logs, metrics
from conceptserve.serving.observability.tracing import Tracing
from conceptserve.serving.registry import LoadedModel, ModelEntry, ModelRegistry
from conceptserve.serving.scheduler import Scheduler
from conceptserve.serving.settings import Settings
from conceptserve.serving.worker_group import WorkerGroup

LARGE_RESULT_BYTES = 64 * 2**10
"""At most one result above this size is processed per iteration of the event loop."""
_MAX_INLINE_HASH_BYTES = MB


@dataclass(frozen=True)
class GatewayResponse:
    """A result as JSON. `is_cache_hit` is also true if a concurrent request computed it."""

    body: bytes
    is_cache_hit: bool

    @cached_property
    def header(self) -> ResultHeader:
        """The fields of `body` that the cache and the metrics need, decoded once."""
        return ResultHeader.from_json(self.body)


class Gateway:
    """Serves each image from the cache or from a backend."""

    def __init__(
        self, registry: ModelRegistry, settings: Settings, group: WorkerGroup | None = None
    ) -> None:
        self.registry, self.settings, self.group = registry, settings, group
        self.access = AccessControl(settings)
        cores = settings.threads or hardware.count_cpus()
        memory_limit = hardware.get_container_memory_limit()
        if memory_limit and group:
            memory_limit //= len(group.readiness)
        budget = MemoryBudget.from_settings(settings, cores, memory_limit)
        self.upload_buffer = buffer = UploadBuffer(budget.upload_bytes)
        self.response_buffer = ResponseBuffer(budget.response_bytes, buffer.schedule_cleanup)
        self.scheduler = Scheduler(settings, cores, budget)
        self.draining = False
        self._single_flight = result_cache.SingleFlight[GatewayResponse]()
        self._large_result_lock = asyncio.Lock()
        ttl = settings.cache_ttl
        self._cache = (
            RedisCache(settings.redis, settings.redis_prefix, ttl, metrics.CACHE_ERRORS.inc)
            if settings.redis
            else MemoryCache(settings.cache_mb * MB, ttl)
        )
        self._redis_threads = ThreadPoolExecutor(8, "redis")
        self.tracing = Tracing(settings.otlp_endpoint)
        self._result_log = logs.ResultLog(settings.result_log) if settings.result_log else None
        metrics.READY.set_function(lambda: self.ready)
        metrics.UPLOAD_BYTES.set_function(lambda: self.upload_buffer.used_bytes)
        metrics.RESPONSE_BYTES.set_function(lambda: self.response_buffer.used_bytes)

    @property
    def ready(self) -> bool:
        return self.registry.ready and not self.draining and (not self.group or self.group.ready)

    async def explain(
        self,
        entry: ModelEntry,
        image: bytes,
        options: Options,
        from_text: Collection[str],
        batch_index: int = 0,
    ) -> GatewayResponse:
        """Explain the file `image`, which is at `batch_index` in its request, and count and log it.

        `from_text` names the `options` from a query or form, where a number could be a label.
        """
        try:
            limits.check_bytes(len(image), self.settings.max_bytes)
            digest = await _compute_sha256(image)
            # Sampling by digest makes the decision deterministic for each image.
            is_sampled = int(digest[:8], 16) < self.settings.explain_share * 16**8
            is_skipped = not is_sampled and "explain" not in options.model_fields_set
            if is_skipped:
                options = options.model_copy(update={"explain": False})
            with entry.acquire_model() as loaded:
                # Class names must be resolved against the acquired bundle.
                options = loaded.bundle.manifest.model.classes.resolve_options(options, from_text)
                if example_count := options.examples:
                    finder = loaded.require_example_finder()
                    options = options.model_copy(update={"examples": 0})
                fetch = partial(self._fetch_result, loaded, digest, image, batch_index)
                if self._result_log and (is_sampled or options.explain):
                    response, explained_body = await _fetch_with_logged_explanation(fetch, options)
                else:
                    response, explained_body = await fetch(options), None
        except ConceptServeError as error:
            metrics.IMAGES.labels(entry.name, error.code).inc()
            raise
        if len(response.body) > LARGE_RESULT_BYTES:
            # Cache hits all finish in one iteration of the event loop. The lock lets only one
            # large result be scanned, logged and converted per iteration.
            async with self._large_result_lock:
                await asyncio.sleep(0)
        if is_skipped:
            response = replace(response, body=remove_report(response.body, "not_sampled"))
        code = "explanation_failed" if response.header.has_failed else "ok"
        metrics.IMAGES.labels(entry.name, code).inc()
        metrics.CACHE_LOOKUPS.labels(entry.name, "hit" if response.is_cache_hit else "miss").inc()
        loaded.drift_meter.record_result(response.header, options)
        if self._result_log:
            await self._result_log.wait_for_capacity(len(response.body))
            self._result_log.write(entry.name, digest, response.body, explained_body, batch_index)
        if example_count:
            body = await self.scheduler.add_examples(finder, response.body, example_count)
            response = replace(response, body=body)
        return response

    async def render_overlay(
        self,
        reservation: ResponseReservation,
        model: str | None,
        image: bytes,
        options: Options,
        overlay_options: OverlayOptions,
        from_text: Collection[str] = (),
    ) -> tuple[bytes, GatewayResponse]:
        """Return the overlay of `image` and its result. `reservation` receives both sizes."""
        # An overlay needs a report regardless of --explain-share, and heat maps for its outlines.
        defaults = {"explain", "heatmaps"} - options.model_fields_set
        options = options.model_copy(update=dict.fromkeys(defaults, True))
        entry = self.registry.find_entry(model)
        overlay_bytes = response_memory.estimate_overlay_bytes(overlay_options)
        reservation.reserve(entry.estimate_result_bytes(options) + overlay_bytes)
        with entry.acquire_model() as loaded:
            response = await self.explain(entry, image, options, from_text)
        with self.tracing.start_span("overlay"):
            overlay = await self.scheduler.render(loaded, image, response.body, overlay_options)
        return overlay, response

    async def render_preview(
        self, reservation: ResponseReservation, model: str | None, image: bytes
    ) -> bytes:
        """Return `image` as the model decodes it, as a JPEG on which the page draws regions.

        The page has just requested its explanation, so it is not counted or logged again.
        """
        options = OverlayOptions(chart=False)
        reservation.reserve(response_memory.estimate_overlay_bytes(options))
        with self.registry.find_entry(model).acquire_model() as loaded:
            digest = await _compute_sha256(image)
            # These are the page's own options, so the result is usually in the cache.
            response = await self._fetch_result(loaded, digest, image, 0, Options(heatmaps=True))
        return await self.scheduler.render(loaded, image, remove_report(response.body), options)

    def close(self) -> None:
        self.scheduler.close()
        self.tracing.close()
        self._cache.close()
        if self._result_log:
            self._result_log.close()

    async def _fetch_result(
        self, loaded: LoadedModel, digest: str, image: bytes, batch_index: int, options: Options
    ) -> GatewayResponse:
        """Return the result from an identical concurrent request, the cache, or the backend."""
        key = result_cache.compute_cache_key(digest, loaded.backend.info, options)

        async def get_or_compute() -> GatewayResponse:
            if body := await self._call_cache(self._cache.get, key):
                return GatewayResponse(body, is_cache_hit=True)
            with self.tracing.start_span("model"):
                body = await self.scheduler.explain(loaded, image, options, batch_index)
            response = GatewayResponse(body, is_cache_hit=False)
            if not response.header.has_failed:
                await self._call_cache(self._cache.put, key, body)
            return response

        response, is_shared = await self._single_flight.run(key, get_or_compute)
        return GatewayResponse(response.body, is_cache_hit=True) if is_shared else response

    async def _call_cache[T](self, call: Callable[..., T], *args: Any) -> T:
        if isinstance(self._cache, MemoryCache):
            return call(*args)
        return await asyncio.get_running_loop().run_in_executor(self._redis_threads, call, *args)


async def _fetch_with_logged_explanation(
    fetch: Callable[[Options], Awaitable[GatewayResponse]], options: Options
) -> tuple[GatewayResponse, bytes | None]:
    """Return the response for `options`, and the top class's explanation for the result log."""
    log_options = logs.expand_options_for_log(options)
    response, explained_body = await fetch(log_options), None
    if logs.has_logged_contributions(response.body, log_options):
        explained_body = response.body
    else:
        with suppress(ConceptServeError):  # The caller's response is sent regardless.
            explained_body = (await fetch(logs.LOGGED_OPTIONS)).body
    if log_options != options:
        response = replace(response, body=truncate_result_json(response.body, options))
    return response, explained_body


async def _compute_sha256(image: bytes) -> str:
    if len(image) > _MAX_INLINE_HASH_BYTES:
        return (await asyncio.to_thread(hashlib.sha256, image)).hexdigest()
    return hashlib.sha256(image).hexdigest()
