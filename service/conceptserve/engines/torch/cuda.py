"""The CUDA provider, streams and graphs."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from conceptserve.core.errors import ModelError
from conceptserve.engines import base
from conceptserve.engines.base import Batcher, EngineSettings, Inference, Mode, ModuleFactory
from conceptserve.engines.torch.engine import TorchEngine
from conceptserve.images.preprocessing.gpu_preprocessor import GpuPreprocessor, can_decode_on_gpu
from conceptserve.models.spec import ModelSpec

log = logging.getLogger(__name__)

_BATCH_SIZE = 128
# One batch each for decoding, inference and reporting, plus one spare.
_CONCURRENCY = 4
_WARMUP_RUNS = 2
_Function = Callable[..., Tensor]


class CudaProvider(base.Provider):
    """Opens `TorchEngine` on a GPU, with decoding on the same GPU."""

    fast_decoding_needs_large_images = False

    def list_faster_modes(self, spec: ModelSpec) -> list[Mode]:
        # On a GPU, float16 is as fast as bfloat16, with a seventh of its error.
        return [Mode("float16", True)] * can_decode_on_gpu(spec.preprocessing) + [Mode("float16")]

    def check_mode(self, mode: Mode, spec: ModelSpec) -> None:
        if mode.fast and not can_decode_on_gpu(spec.preprocessing):
            raise ModelError(
                "Fast decoding on a GPU needs the torchcodec package, and a model that resizes "
                "with Pillow's bilinear or bicubic filter."
            )

    def open(self, spec: ModelSpec, module: ModuleFactory, settings: EngineSettings) -> Inference:
        engine = TorchEngine(module(), spec, settings.device, settings.mode, settings.threads)
        streams = StreamPool(engine.device, _CONCURRENCY)
        preprocess = GpuPreprocessor(
            spec.preprocessing, settings.mode.fast, engine.device, settings.threads, streams
        )
        batcher = Batcher(_BATCH_SIZE, _CONCURRENCY, (torch.OutOfMemoryError,))
        return Inference(self, settings, engine, preprocess, batcher, engine.linear_head, engine)


class StreamPool:
    """Assigns each batch an exclusive CUDA stream for decoding, and synchronizes it on exit."""

    def __init__(self, device: torch.device, count: int) -> None:
        self._idle_streams: queue.LifoQueue[torch.cuda.Stream] = queue.LifoQueue()
        for _ in range(count):
            self._idle_streams.put(torch.cuda.Stream(device))

    @contextmanager
    def __call__(self) -> Iterator[None]:
        stream = self._idle_streams.get()
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            stream.synchronize()
            self._idle_streams.put(stream)


def record_graphs(
    function: _Function, example_inputs: Sequence[Tensor], batch_sizes: Sequence[int]
) -> "CudaGraphs | None":
    """Return the `CudaGraphs` of `function`, or None if `example_inputs` are not on a GPU."""
    return CudaGraphs(function, example_inputs, batch_sizes) if example_inputs[0].is_cuda else None


class CudaGraphs:
    """Records `function` at each of `batch_sizes`, so that its kernels replay in one launch.

    `example_inputs` are its arguments for one image. Recording stops at the first size that fails.
    """

    def __init__(
        self, function: _Function, example_inputs: Sequence[Tensor], batch_sizes: Sequence[int]
    ) -> None:
        self._lock, self._device = threading.Lock(), example_inputs[0].device
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}
        # torch reuses streams of equal priority, and no decoder may share the recording stream.
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device, priority=-1)
        for size in sorted(batch_sizes):
            try:
                with torch.cuda.stream(stream):
                    inputs = [tensor.repeat_interleave(size, dim=0) for tensor in example_inputs]
                    for _ in range(_WARMUP_RUNS):
                        function(*inputs)
                    graph = torch.cuda.CUDAGraph()
                    # Another bundle may be serving meanwhile.
                    with torch.cuda.graph(graph, pool, stream, "thread_local"):
                        self._graphs[size] = graph, inputs, function(*inputs)
            except RuntimeError as error:  # No memory, or a model that branches on its values.
                self._graphs.pop(size, None)
                log.warning("Batches of %d run without a CUDA graph: %s", size, str(error)[:200])
                break
        self.max_batch_size = max(self._graphs, default=0)

    def __call__(self, *batches: Tensor) -> Tensor:
        """Replay the function, and return its result in host memory.

        Another thread can queue the next batch while this one runs.
        """
        count = len(batches[0])
        graph, inputs, output = self._graphs[min(size for size in self._graphs if size >= count)]
        result = torch.empty((count, *output.shape[1:]), dtype=output.dtype, pin_memory=True)
        sources = [tensor if tensor.is_cuda else tensor.pin_memory() for tensor in batches]
        event = torch.cuda.Event(blocking=True)
        with self._lock, torch.cuda.device(self._device):
            for static_input, source in zip(inputs, sources, strict=True):
                static_input[:count].copy_(source, non_blocking=True)
            graph.replay()
            result.copy_(output[:count], non_blocking=True)
            event.record()
        event.synchronize()
        return result
