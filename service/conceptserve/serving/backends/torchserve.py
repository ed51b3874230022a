"""The backend that starts, probes and restarts a TorchServe behind the gateway."""

import asyncio
import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

from conceptserve.bundle.storage import Bundle
from conceptserve.core.errors import ConceptServeError, StartError, UnavailableError
from conceptserve.core.limits import MAX_BYTES
from conceptserve.core.options import Options
from conceptserve.core.result import Failure, ModelInfo, Result
from conceptserve.engines import hardware
from conceptserve.images.geometry import PreprocessedImage
from conceptserve.models.spec import create_probe_jpeg
from conceptserve.serving.backends import archive
from conceptserve.serving.backends.gpu_sharing import assign_worker_gpus
from conceptserve.serving.backends.handler_settings import BatchReport, HandlerSettings
from conceptserve.serving.backends.jvm import MODEL_NAME, Jvm, TorchServeClient
from conceptserve.serving.observability import metrics
from conceptserve.serving.settings import Settings

log = logging.getLogger(__name__)

_START_TIMEOUT = 900
_PROBE_INTERVAL = 1.0
_IDLE_TIMEOUT = _PROBE_INTERVAL + 2.0
_BUSY_TIMEOUT = 30.0
_START_PROBE_TIMEOUT = 30.0
_GPU_BATCH_SIZE = 64


class TorchServeBackend:
    """A `Backend` that runs a private TorchServe, and restarts it when it fails."""

    def __init__(self, name: str, bundle: Bundle, settings: Settings) -> None:
        self._name, self._settings = name, settings
        cores = settings.threads or hardware.count_cpus()
        # Each worker takes the next GPU.
        gpu_count = len(assign_worker_gpus(settings))
        worker_count = gpu_count or cores
        batch_size = _GPU_BATCH_SIZE if gpu_count else archive.BATCH_SIZE
        model = settings.model
        handler = HandlerSettings(
            **dict(settings.runtime) | {"threads": max(1, cores // worker_count)},
            bundle=str(bundle.path),
            model=str(Path(model).resolve()) if model and Path(model).is_file() else model,
            working_folder=str(Path.cwd()),
            lone_threads=None if gpu_count else cores,
            supervised=True,
        )
        config = {"minWorkers": worker_count, "maxWorkers": worker_count}
        config |= {"batchSize": batch_size, "startupTimeout": _START_TIMEOUT}
        self._files = archive.build_descriptor_files(MODEL_NAME, handler, config)
        # TorchServe runs even cancelled requests, so it gets only enough to keep batches full.
        self.capacity, self.on_gpu = 2 * worker_count * batch_size, bool(gpu_count)
        # A file is copied six times on its way to a worker, which pays off only with GPU decoding.
        self.max_file_bytes = (8 if gpu_count else 2) * 2**20
        self._jvm: Jvm | None = None
        self._client: TorchServeClient | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._last_success_time = self._last_failure_time = 0.0
        self._active_calls = self._active_requests = 0
        self._probe_image = create_probe_jpeg()
        self.ready = False

    async def start(self) -> None:
        await self._launch()
        self._supervisor = asyncio.create_task(self._run_supervisor())

    async def run(
        self, image: bytes | PreprocessedImage, options: Options, arrival_time: float
    ) -> bytes:
        call = asyncio.create_task(self._run_with_retry(image, options))
        self._active_requests += 1
        call.add_done_callback(self._finish_request)
        try:
            report, body = await asyncio.shield(call)
        except asyncio.CancelledError:
            # TorchServe cannot cancel the call, so hold the queue slots until it finishes.
            await asyncio.wait([call])
            raise
        wait_seconds = time.perf_counter() - arrival_time - sum(report.stages.values())
        metrics.QUEUE_SECONDS.labels(self._name).observe(max(wait_seconds, 0))
        return _unwrap_result(report, body)

    async def stop(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()
            await asyncio.wait([self._supervisor])
        await self._stop_jvm()

    def _finish_request(self, call: asyncio.Task[Any]) -> None:
        self._active_requests -= 1
        if not call.cancelled():
            call.exception()  # Marks it as retrieved, in case the caller was cancelled.

    async def _run_with_retry(
        self, image: bytes | PreprocessedImage, options: Options
    ) -> tuple[BatchReport, bytes]:
        """Call TorchServe, and try once more if it fails: a worker that dies loses its batch."""
        for _ in range(2):
            if self._client is None:
                break
            try:
                return await self._call(self._client, image, options)
            except grpc.aio.AioRpcError as error:
                log.warning("TorchServe failed a request: %s", error.details())
            except asyncio.CancelledError:  # gRPC cancels the calls of a closed channel.
                break
        raise UnavailableError("TorchServe is recovering from a failure; try again.")

    async def _call(
        self, client: TorchServeClient, image: bytes | PreprocessedImage, options: Options
    ) -> tuple[BatchReport, bytes]:
        inputs = {"options": options.model_dump_json().encode()}
        if isinstance(image, PreprocessedImage):
            inputs |= {"data": image.pixels.tobytes(), "prepared": image.metadata.to_json()}
        else:
            inputs["data"] = image
        if image is self._probe_image:
            inputs["probe"] = b"1"
        if not self._active_calls:
            inputs["alone"] = b"1"
        self._active_calls += 1
        try:
            response = await client(**inputs)
        except grpc.aio.AioRpcError:
            self._last_failure_time = time.monotonic()
            raise
        finally:
            self._active_calls -= 1
        line, _, body = response.partition(b"\n")
        report = BatchReport.model_validate_json(line)
        if report.first:
            metrics.observe_batch(self._name, report.size, report.stages)
        if report.stages:
            self._last_success_time = time.monotonic()
        else:  # A worker that failed to load the model reports no stages.
            self._last_failure_time = time.monotonic()
        return report, body

    async def _probe(self, client: TorchServeClient) -> ModelInfo:
        """Run a real inference. TorchServe's own ping succeeds even without a working model."""
        report, body = await self._call(client, self._probe_image, Options())
        Result.model_validate_json(_unwrap_result(report, body))
        assert report.model is not None
        return report.model

    async def _launch(self) -> None:
        self._jvm = jvm = await Jvm.start(self._files, MAX_BYTES, 4 * self.capacity)
        client = TorchServeClient(jvm.port, MODEL_NAME)
        deadline = time.monotonic() + _START_TIMEOUT
        try:
            while not jvm.exit_task.done() and time.monotonic() < deadline:
                # Calls have no deadline, so a lost one would block startup indefinitely.
                with suppress(grpc.aio.AioRpcError, TimeoutError):
                    self.info = await asyncio.wait_for(self._probe(client), _START_PROBE_TIMEOUT)
                    self._client, self.ready = client, True
                    return
                await asyncio.sleep(0.2)
            raise StartError("\n".join(["TorchServe did not start.", *jvm.last_lines]))
        finally:
            if self._client is None:
                await client.close()

    async def _stop_jvm(self) -> None:
        client, self._client, self.ready = self._client, None, False
        if self._jvm:
            await self._jvm.stop()
        if client:
            await client.close()

    async def _run_supervisor(self) -> None:
        while True:
            if self._jvm and self._client:
                await self._watch_health(self._jvm, self._client)
            await self._stop_jvm()
            log.error("TorchServe is unresponsive; restarting it")
            metrics.RESTARTS.labels(self._name).inc()
            try:
                await self._launch()
            except ConceptServeError as error:
                log.error("%s", error)
                await asyncio.sleep(5)

    async def _watch_health(self, jvm: Jvm, client: TorchServeClient) -> None:
        """Update `ready` until `jvm` exits or stops responding."""
        probe: asyncio.Task[Any] | None = None
        while not (await asyncio.wait([jvm.exit_task], timeout=_PROBE_INTERVAL / 4))[0]:
            idle_seconds = time.monotonic() - self._last_success_time
            if idle_seconds > _PROBE_INTERVAL and (probe is None or probe.done()):
                probe = asyncio.create_task(self._try_probe(client))
            # A slow batch also delays the probe, which is not a failure.
            is_healthy = self.ready and self._last_failure_time < self._last_success_time
            is_busy = is_healthy and self._active_requests
            self.ready = idle_seconds < (_BUSY_TIMEOUT if is_busy else _IDLE_TIMEOUT)
            if idle_seconds > max(self._settings.timeout, 60):
                return

    async def _try_probe(self, client: TorchServeClient) -> None:
        with suppress(grpc.aio.AioRpcError, ConceptServeError):
            await self._probe(client)


def _unwrap_result(report: BatchReport, body: bytes) -> bytes:
    """Return `body`, or raise the error that it holds."""
    if report.is_error:
        raise Failure.model_validate_json(body).error.to_error()
    return body
