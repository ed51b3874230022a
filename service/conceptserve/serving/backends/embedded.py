"""The backend that runs the model in the gateway's process, with one thread per core."""

import asyncio
import logging
import queue
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from conceptserve.bundle.storage import Bundle
from conceptserve.core.errors import ConceptServeError
from conceptserve.core.options import Options
from conceptserve.core.threads import get_blas_controller
from conceptserve.explain.explainer import Explainer
from conceptserve.images.geometry import PreprocessedImage
from conceptserve.serving.observability import metrics
from conceptserve.serving.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _QueuedImage:
    image: bytes | PreprocessedImage
    options: Options
    arrival_time: float
    future: Future[bytes] = field(default_factory=Future)


class EmbeddedBackend:
    """A `Backend` whose worker threads share one Explainer."""

    max_file_bytes = 12 * 2**20

    def __init__(self, name: str, bundle: Bundle, settings: Settings) -> None:
        self._name, self._bundle, self._settings = name, bundle, settings
        self._queue: queue.SimpleQueue[_QueuedImage | None] = queue.SimpleQueue()
        self._workers: list[threading.Thread] = []
        self.ready = False

    async def start(self) -> None:
        explainer = await asyncio.to_thread(self._load_explainer)
        self.info = explainer.info
        self.capacity = 2 * explainer.batcher.concurrency * explainer.batcher.size
        self.on_gpu = explainer.inference.settings.device != "cpu"
        # An extra thread would add 2% to the throughput, and a sixth to the tail latency.
        for _ in range(explainer.batcher.concurrency):
            worker = threading.Thread(target=self._run_worker, args=[explainer], daemon=True)
            self._workers.append(worker)
            worker.start()
        self.ready = True

    async def run(
        self, image: bytes | PreprocessedImage, options: Options, arrival_time: float
    ) -> bytes:
        self._queue.put(item := _QueuedImage(image, options, arrival_time))
        return await asyncio.wrap_future(item.future)

    async def stop(self) -> None:
        self.ready = False
        self._queue.put(None)
        # The last worker frees the model, which can crash during interpreter shutdown.
        for worker in self._workers:
            await asyncio.to_thread(worker.join)

    def _load_explainer(self) -> Explainer:
        settings = self._settings
        explainer = Explainer.load(self._bundle, model=settings.model, **dict(settings.runtime))
        get_blas_controller().limit(limits=1)
        explainer.warm_up()
        return explainer

    def _run_worker(self, explainer: Explainer) -> None:
        while self._run_batch(explainer, self._take_batch(explainer.batcher.size)):
            pass

    def _run_batch(self, explainer: Explainer, batch: list[_QueuedImage]) -> bool:
        """Run `batch`, or return False if it is empty. An idle thread references no images."""
        if not batch:
            return False
        stages: dict[str, float] = {}
        try:
            requests = [(item.image, item.options) for item in batch]
            outcomes = explainer.run_json(requests, stages.__setitem__)
        except Exception:
            log.exception("A batch failed")
            failure = ConceptServeError("The model failed; see the server's log.")
            outcomes = [failure] * len(batch)
        metrics.observe_batch(self._name, len(batch), stages)
        for item, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, ConceptServeError):
                # A copy, since the original's traceback and cause hold the decoded pixels.
                item.future.set_exception(type(outcome)(str(outcome)))
            else:
                item.future.set_result(outcome)
        return True

    def _take_batch(self, size: int) -> list[_QueuedImage]:
        """Wait for one image, and add queued ones up to `size`. An empty list means stop."""
        batch: list[_QueuedImage] = []
        while len(batch) < size:
            try:
                item = self._queue.get(block=not batch)
            except queue.Empty:
                break
            if item is None:
                self._queue.put(None)  # For the other threads.
                break
            if item.future.set_running_or_notify_cancel():
                wait_seconds = time.perf_counter() - item.arrival_time
                metrics.QUEUE_SECONDS.labels(self._name).observe(wait_seconds)
                batch.append(item)
        return batch
