"""Cost-based admission control and scheduling.

An image's cost is estimated from its header. An ordinary image goes directly to the backend. A
large one is first resized to the model's input in a child process, within the memory budget, so
that it blocks neither the backend nor small images and probes.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from enum import Enum
from functools import partial

from conceptserve.core.errors import BundleError, OverloadedError, TooLargeError, UnavailableError
from conceptserve.core.options import Options, OverlayOptions
from conceptserve.explain.examples import ExampleFinder
from conceptserve.explain.result_structs import ResultStruct
from conceptserve.images.geometry import PreprocessedImage
from conceptserve.images.preprocessing import cost as costs
from conceptserve.images.preprocessing.cost import JpegDecoding, PreprocessingCost
from conceptserve.images.preprocessing.fast_jpeg import JPEG_SIGNATURE
from conceptserve.images.preprocessing.preprocessor import preprocess_file
from conceptserve.serving.admission.deadline_queue import DeadlineQueue, compute_deadline
from conceptserve.serving.admission.memory import MB, MemoryBudget
from conceptserve.serving.admission.overlay_job import render_overlay_from_json
from conceptserve.serving.admission.process_pool import ProcessPool
from conceptserve.serving.admission.uploads import COPY_COST
from conceptserve.serving.observability import metrics
from conceptserve.serving.registry import LoadedModel
from conceptserve.serving.settings import Settings

log = logging.getLogger(__name__)

CostEstimator = Callable[[bytes], PreprocessingCost]

# The limits of decoding in the backend. A 12-megapixel JPEG is within both.
_MAX_BACKEND_BYTES, _MAX_BACKEND_SECONDS = 80 * MB, 0.2
_MAX_SMALL_SECONDS = 0.03
# The decoding time of medium images, per core, that may be queued ahead of a small image.
_MEDIUM_BACKLOG_SECONDS = 0.3
# A worker batches up to four images, so fewer than this per core would leave one idle.
_MIN_MEDIUM_PER_CORE = 3.4
_MODEL_SECONDS = 0.01
# Under CPU contention, the model gets three times the CPU time of large-image decoding.
_NICENESS = 5
# A large image is admitted only if it should finish within this fraction of the timeout.
_TIMEOUT_FRACTION = 0.75
_MAX_INLINE_BYTES, _MAX_INLINE_SECONDS = MB, 0.005
_MAX_SMALL_PARSE_BYTES = 48 * MB
_MAX_THREAD_SIZE = 1024  # Larger overlays are rendered in a child process.
_CANVAS_PIXEL_BYTES, _CANVAS_PIXEL_SECONDS = 24, 100e-9


class SizeClass(Enum):
    """An image's decoding cost. Each class has its own admission limit."""

    SMALL = "small"
    MEDIUM = "medium"
    LARGE = "large"


class Scheduler:
    """Runs the costly parts of requests, for all the models of one server process."""

    def __init__(self, settings: Settings, cores: int, budget: MemoryBudget) -> None:
        self._queue_size = settings.queue_size or max(128, 32 * cores)
        self._decoding_bytes, self._cores = budget.decoding_bytes, cores
        self._image_counts = Counter[SizeClass]()
        self._first_image_counts = Counter[SizeClass]()
        self._backlog_seconds, self._max_backlog_seconds = 0.0, _TIMEOUT_FRACTION * settings.timeout
        self._medium_queue = DeadlineQueue(capacity=cores)
        self._large_pool = ProcessPool(cores, budget.decoding_bytes, _NICENESS)
        # A separate pool, so that parsing base64 does not wait for a large image.
        parser_count = max(1, cores // 2)
        self._parse_pool = ProcessPool(parser_count, parser_count * _MAX_SMALL_PARSE_BYTES)
        self._overlay_threads = ThreadPoolExecutor(cores, "overlay")
        metrics.QUEUE_DEPTH.set_function(self._image_counts.total)
        metrics.DECODING_BYTES.set_function(lambda: self._large_pool.queue.used)

    async def explain(
        self, loaded: LoadedModel, image: bytes, options: Options, batch_index: int
    ) -> bytes:
        """Return the result of `image` as JSON. `batch_index` is its index in the request."""
        arrival_time, backend = time.perf_counter(), loaded.backend
        jpeg_decoding: JpegDecoding = "exact"
        if backend.info.decoding == "fast":
            jpeg_decoding = "gpu" if backend.on_gpu else "fast"
        cost = await _estimate_decoding_cost(loaded, image, jpeg_decoding)
        size_class = _classify_size(image, cost)
        if len(image) > backend.max_file_bytes:
            size_class = SizeClass.LARGE
        if size_class is SizeClass.LARGE and jpeg_decoding != "exact":
            # Without the file, the backend cannot repeat a near tie with exact decoding.
            cost = await _estimate_decoding_cost(loaded, image, "exact")
        seconds = cost.seconds + _MODEL_SECONDS
        deadline = compute_deadline(seconds, batch_index)
        with self._reserve_admission(size_class, cost, batch_index):
            model_input: bytes | PreprocessedImage = image
            if size_class is SizeClass.LARGE:
                job = partial(preprocess_file, image, loaded.bundle.manifest.model.preprocessing)
                model_input = await self._large_pool.run(job, cost.memory_bytes, deadline)
                deadline = compute_deadline(0)
            medium_slot: AbstractAsyncContextManager[None] = nullcontext()
            if size_class is SizeClass.MEDIUM:
                fraction = min(seconds / _MEDIUM_BACKLOG_SECONDS, 1 / _MIN_MEDIUM_PER_CORE)
                medium_slot = self._medium_queue.acquire_slot(deadline, fraction)
            async with medium_slot, loaded.queue.acquire_slot(deadline):
                return await backend.run(model_input, options, arrival_time)

    async def render(
        self, loaded: LoadedModel, image: bytes, result: bytes, options: OverlayOptions
    ) -> bytes:
        """Return the encoded overlay of `image` for `result`, which is JSON."""
        preprocessing = loaded.bundle.manifest.model.preprocessing
        job = partial(render_overlay_from_json, image, result, options, preprocessing)
        cost = await _estimate_decoding_cost(loaded, image, "fast")
        size_class = _classify_size(image, cost)
        # A JPEG is downscaled during decoding, so even a medium one needs little memory.
        is_medium_jpeg = size_class is SizeClass.MEDIUM and image.startswith(JPEG_SIGNATURE)
        if (size_class is SizeClass.SMALL or is_medium_jpeg) and options.size <= _MAX_THREAD_SIZE:
            with self._reserve_admission(SizeClass.MEDIUM, cost):
                return await asyncio.get_running_loop().run_in_executor(self._overlay_threads, job)
        # The canvas and the decoded image coexist, after the decoder's buffers are freed.
        image_bytes = 4 * math.prod(cost.image_size) + len(image)
        memory_bytes = max(cost.memory_bytes, image_bytes + _CANVAS_PIXEL_BYTES * options.size**2)
        seconds = cost.seconds + _CANVAS_PIXEL_SECONDS * options.size**2
        cost = PreprocessingCost(memory_bytes, seconds, cost.image_size)
        with self._reserve_admission(SizeClass.LARGE, cost):
            return await self._large_pool.run(job, memory_bytes, compute_deadline(seconds))

    async def add_examples(self, finder: ExampleFinder, result: bytes, count: int) -> bytes:
        """Return the JSON `result` with `count` examples of each kind, computed in a thread."""

        def add_to_json() -> bytes:
            return finder.add_examples(ResultStruct.from_json(result), count).to_json()

        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._overlay_threads, add_to_json)
        except BundleError as error:  # Its message may have a local path.
            log.error("The gallery cannot be read: %s", error)
            raise UnavailableError("The bundle's gallery cannot be read; try again.") from None

    async def parse_body[T](
        self, parse: Callable[[bytes], T], body: bytes, estimate: CostEstimator
    ) -> T:
        """Return `parse(body)`, computed in a child process unless `estimate(body)` is low."""
        is_short = len(body) <= _MAX_INLINE_BYTES
        cost = estimate(body) if is_short else await asyncio.to_thread(estimate, body)
        memory_bytes, seconds = cost.memory_bytes, cost.seconds
        # Sending a body to a child process takes several copies.
        if cost == COPY_COST or (is_short and seconds <= _MAX_INLINE_SECONDS):
            return parse(body)
        if memory_bytes > self._decoding_bytes:
            raise TooLargeError(
                f"The request is too large: parsing it {self._describe_excess(memory_bytes)} "
                "Send image files or raw tensors, or raise the server's --request-memory-mb."
            )
        pool = self._parse_pool if memory_bytes <= _MAX_SMALL_PARSE_BYTES else self._large_pool
        return await pool.run(partial(parse, body), memory_bytes, compute_deadline(seconds))

    def close(self) -> None:
        self._large_pool.close()
        self._parse_pool.close()

    @contextmanager
    def _reserve_admission(
        self, size_class: SizeClass, cost: PreprocessingCost, batch_index: int = 0
    ) -> Iterator[None]:
        """Count an image as admitted during the block, or raise the error that rejects it."""
        if size_class is SizeClass.LARGE and cost.memory_bytes > self._decoding_bytes:
            width, height = cost.image_size
            raise TooLargeError(
                f"The image is too large: at {width}×{height} in this format, decoding it "
                f"{self._describe_excess(cost.memory_bytes)} Send it smaller or as a JPEG, or "
                "raise the server's --request-memory-mb."
            )
        # `seconds` is the delay that this image adds for other large images.
        fraction = max(cost.memory_bytes / self._decoding_bytes, 1 / self._cores)
        seconds = cost.seconds * fraction if size_class is SizeClass.LARGE else 0
        is_late = seconds > 0 and self._backlog_seconds + seconds > self._max_backlog_seconds
        # A request's first image may exceed the limits, so that batches cannot starve others.
        is_first = batch_index == 0
        is_exempt = is_first and self._first_image_counts[size_class] < self._queue_size // 4
        if (is_late or self._image_counts[size_class] >= self._queue_size) and not is_exempt:
            raise OverloadedError("The server's queue is full; try again.")
        self._image_counts[size_class] += 1
        self._first_image_counts[size_class] += is_first
        self._backlog_seconds += seconds
        try:
            yield
        finally:
            self._image_counts[size_class] -= 1
            self._first_image_counts[size_class] -= is_first
            self._backlog_seconds -= seconds

    def _describe_excess(self, memory_bytes: int) -> str:
        limit = self._decoding_bytes // MB
        return f"takes {memory_bytes // MB + 1:,} MB, and the limit is {limit:,} MB."


async def _estimate_decoding_cost(
    loaded: LoadedModel, image: bytes, jpeg_decoding: JpegDecoding
) -> PreprocessingCost:
    """Estimate the cost of decoding `image`, including the decoder's copy of the file."""
    preprocessing = loaded.bundle.manifest.model.preprocessing
    estimate = partial(costs.estimate_preprocessing_cost, image, preprocessing, jpeg_decoding)
    # Parsing a JPEG header is faster than dispatching to a thread.
    is_inline = image.startswith(JPEG_SIGNATURE) and len(image) <= _MAX_INLINE_BYTES
    cost = estimate() if is_inline else await asyncio.to_thread(estimate)
    return cost._replace(memory_bytes=cost.memory_bytes + len(image))


def _classify_size(image: bytes, cost: PreprocessingCost) -> SizeClass:
    if cost.memory_bytes - len(image) > _MAX_BACKEND_BYTES or cost.seconds > _MAX_BACKEND_SECONDS:
        return SizeClass.LARGE
    return SizeClass.SMALL if cost.seconds <= _MAX_SMALL_SECONDS else SizeClass.MEDIUM
