"""Compiled OpenVINO graphs, and the fixed batch sizes that they take."""

import queue
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache

import numpy as np

from conceptserve.core.arrays import Array
from conceptserve.engines.openvino.bindings import ov

BATCH_SIZE = 4
"""Graphs are compiled for this batch size or for 1, which is 20% faster than a dynamic size."""
# OpenVINO's bindings deadlock if two threads are the first to use them at once.
COMPILATION_LOCK = threading.RLock()


class CompiledGraph:
    """A compiled graph of static shapes, with one inference request for each of its streams."""

    def __init__(self, model: ov.Model, precision: str, streams: int, threads: int) -> None:
        settings = {
            # By default OpenVINO uses bfloat16 on any CPU that supports it.
            "INFERENCE_PRECISION_HINT": "f32" if precision == "float32" else "bf16",
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": streams * threads,
            # Several processes would all pin themselves to the first cores.
            "ENABLE_CPU_PINNING": False,
            "ENABLE_HYPER_THREADING": True,
        }
        compiled = ov.Core().compile_model(model, "CPU", settings)
        self._idle_requests: queue.LifoQueue[ov.InferRequest] = queue.LifoQueue()
        for _ in range(streams):
            self._idle_requests.put(compiled.create_infer_request())

    def __call__(self, *inputs: Array) -> list[Array]:
        request = self._idle_requests.get()
        try:
            # Faster than passing the inputs as arguments, each of which the bindings inspect.
            for tensor, values in zip(request.input_tensors, inputs, strict=True):
                tensor.data[...] = values
            request.start_async()
            request.wait()
            return [tensor.data.copy() for tensor in request.output_tensors]
        finally:
            self._idle_requests.put(request)


def compile_lazily[T](compile_variant: Callable[..., T]) -> Callable[..., T]:
    """Cache `compile_variant`, which takes about a second, and run it under `COMPILATION_LOCK`."""
    compile_once = cache(compile_variant)

    @cache  # A variant that has been compiled does not wait for the lock.
    def get_variant(*args: Hashable) -> T:
        with COMPILATION_LOCK:
            return compile_once(*args)

    return get_variant


def split_fixed_batches(rows: Array, pad: bool) -> list[Array]:
    """Split `rows` into full batches. The remainder is padded if `pad`, or else split singly."""
    if pad and len(rows) % BATCH_SIZE:
        rows = np.concatenate([rows, *[rows[:1]] * (-len(rows) % BATCH_SIZE)])
    batched_count = len(rows) - len(rows) % BATCH_SIZE
    starts = [*range(0, batched_count, BATCH_SIZE), *range(batched_count, len(rows))]
    return np.split(rows, starts[1:])


def join_batches(batches: Sequence[Array], row_count: int) -> Array:
    """Concatenate the results for `split_fixed_batches`, dropping padding after `row_count`."""
    return (batches[0] if len(batches) == 1 else np.concatenate(batches))[:row_count]
