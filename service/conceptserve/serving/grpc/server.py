"""The gRPC server."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.descriptor_pool import Default, DescriptorPool
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from conceptserve.core.errors import StartError
from conceptserve.serving.admission.memory import MB
from conceptserve.serving.connections import IDLE_TIMEOUT, get_header_timeout
from conceptserve.serving.gateway import Gateway
from conceptserve.serving.grpc.calls import GrpcCall, GrpcService, GrpcTransport, ReceiveLimiter
from conceptserve.serving.grpc.services import EXPLAIN_SERVICE, INFERENCE_SERVICE


class GrpcServer:
    """The gRPC server of a gateway, with the standard health and reflection services."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, timeout = gateway, gateway.settings.timeout
        options = [
            # The first covers TLS and the HTTP/2 preface, and the second a call's headers.
            ("grpc.server_handshake_timeout_ms", math.ceil(1000 * get_header_timeout(timeout))),
            ("grpc.max_connection_idle_ms", int(min(1000 * max(IDLE_TIMEOUT, timeout), 2**31 - 1))),
            ("grpc.max_receive_message_length", gateway.settings.max_bytes + 2**16),
            # BDP probing would grow each call's window until it buffers entire unread messages,
            # outside any budget.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", MB),
            ("grpc.http2.max_frame_size", MB // 4),
            # If enabled, a second server would silently share the port.
            ("grpc.so_reuseport", int(gateway.group is not None)),
        ]
        logging.getLogger("grpc._cython.cygrpc").addFilter(_should_log)
        self.server = grpc.aio.server(options=options)
        self._health: Any = health.aio.HealthServicer()
        find_service = Default().FindServiceByName
        health_methods = {"Check": self._check_health, "Watch": self._watch_health}
        reflection_methods = {"ServerReflectionInfo": self._serve_reflection}
        health_service = GrpcService(find_service(health.SERVICE_NAME), health_methods)
        reflection_service = GrpcService(find_service(reflection.SERVICE_NAME), reflection_methods)
        services = [EXPLAIN_SERVICE, INFERENCE_SERVICE, health_service, reflection_service]
        limiter = ReceiveLimiter(gateway.upload_buffer, lambda: gateway.registry.is_loading)
        self._transport = GrpcTransport(gateway, limiter)
        pool = DescriptorPool()  # The default pool lacks one of our proto files.
        for service in services:
            pool.AddSerializedFile(service.descriptor.file.serialized_pb)
            self.server.add_generic_rpc_handlers([service.create_handler(self._transport)])
        names = [service.descriptor.full_name for service in services]
        self._reflection: Any = reflection.aio.ReflectionServicer(names, pool)

    def bind(self, host: str) -> int:
        """Listen on `host` at --grpc-port and return the bound port, or raise StartError."""
        settings = self._gateway.settings
        address = f"{host}:{settings.grpc_port}"
        try:
            if settings.tls_key and settings.tls_cert:
                pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
                port = self.server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
            else:
                port = self.server.add_insecure_port(address)
        except RuntimeError as error:
            message = f"Cannot listen on port {settings.grpc_port}: it may be in use."
            raise StartError(f"{message} See --grpc-port.") from error
        self._transport.port = port
        return port

    async def report_health(self) -> None:
        """Mirror /readyz in the health service, until cancelled."""
        names = "", EXPLAIN_SERVICE.descriptor.full_name, INFERENCE_SERVICE.descriptor.full_name
        statuses, reported = health_pb2.HealthCheckResponse, None
        while True:
            status = statuses.SERVING if self._gateway.ready else statuses.NOT_SERVING
            if status != reported:
                reported = status
                for name in names:
                    await self._health.set(name, status)
            await asyncio.sleep(0.05)

    async def _check_health(self, call: GrpcCall) -> Any:
        request = await call.read_message(health_pb2.HealthCheckRequest)
        return await self._health.Check(request, call.context)

    async def _watch_health(self, call: GrpcCall) -> None:
        request = await call.read_message(health_pb2.HealthCheckRequest)
        await self._health.Watch(request, call.context)

    async def _serve_reflection(self, call: GrpcCall) -> None:
        async def iter_requests() -> AsyncIterator[object]:
            while (request := await call.read_next(ServerReflectionRequest)) is not None:
                yield request

        async for response in self._reflection.ServerReflectionInfo(iter_requests(), call.context):
            await call.write(response.SerializeToString())


def _should_log(record: logging.LogRecord) -> bool:
    """Drop gRPC's error record for a send that failed because its connection had closed."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")
