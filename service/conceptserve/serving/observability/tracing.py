"""Optional OpenTelemetry tracing."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from conceptserve.core.errors import StartError


class Tracing:
    """Sends spans to an OTLP/HTTP collector. Without an endpoint it does nothing."""

    def __init__(self, endpoint: str | None) -> None:
        self._provider = None
        if endpoint is None:
            return
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError:
            packages = "opentelemetry-sdk opentelemetry-exporter-otlp-proto-http"
            raise StartError(f"Traces need the tracing extra: pip install {packages}.") from None
        url = endpoint.removesuffix("/").removesuffix("/v1/traces") + "/v1/traces"
        self._provider = TracerProvider(resource=Resource.create({"service.name": "conceptserve"}))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))

    def start_span(
        self, name: str, headers: Mapping[str, str] | None = None, **attributes: str
    ) -> AbstractContextManager[Any]:
        """Open a span. With `headers`, it is a server span that continues the caller's trace."""
        if self._provider is None:
            return nullcontext()
        from opentelemetry import propagate, trace

        return self._provider.get_tracer("conceptserve").start_as_current_span(
            name,
            context=None if headers is None else propagate.extract(headers),
            kind=trace.SpanKind.INTERNAL if headers is None else trace.SpanKind.SERVER,
            attributes=attributes,
        )

    def close(self) -> None:
        if self._provider is not None:
            self._provider.shutdown()
