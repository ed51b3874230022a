"""The engine and provider interfaces, their argument and result types, and batching."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import numpy as np

from conceptserve.core.arrays import Array, Batch, cast, is_on_host
from conceptserve.core.errors import ModelError
from conceptserve.core.options import Runtime
from conceptserve.core.threads import map_streaming
from conceptserve.images.preprocessing.preprocessor import CpuPreprocessor, Preprocessor
from conceptserve.models.spec import ModelSpec

if TYPE_CHECKING:
    import torch
    from torch import Tensor

log = logging.getLogger(__name__)

GradOutputs = Callable[[Batch], Batch]
"""Maps a batch's logits to the weight of each logit in the sum that is differentiated."""
HeadOutputs = tuple[Array, Array, Array | None]
"""The `logits`, `features` and `gradients` of `ModelOutputs`."""
ModuleFactory = Callable[[], "torch.nn.Module"]
"""Builds the PyTorch model. That takes seconds, so it is called only when needed."""
RECOVERY_BATCHES = 32
"""After this many batches without an out-of-memory error, a reduced batch size doubles."""


@dataclass(eq=False)
class Batcher:
    """Splits work into batches, and halves their size after any of `out_of_memory_errors`."""

    size: int
    concurrency: int
    """The number of batches to run concurrently."""
    out_of_memory_errors: tuple[type[BaseException], ...] = ()

    def __post_init__(self) -> None:
        self._max_size, self._success_count = self.size, 0

    def map[T, R](self, function: Callable[[list[T]], R], items: Iterable[T]) -> Iterator[R]:
        """Apply `function` to batches of `items` on a thread pool, yielding results in order."""
        remaining = iter(items)
        batches = iter(lambda: list(islice(remaining, self.size)), [])
        return map_streaming(function, batches, self.concurrency)

    def run[T, R](
        self,
        function: Callable[[Sequence[T]], list[R]],
        items: Sequence[T],
        on_failure: Callable[[ModelError], R] | None = None,
    ) -> list[R]:
        """Apply `function`, which returns one result per item, to batches of `items` in sequence.

        A batch that runs out of memory is retried at half the size. If a single item runs out of
        memory, its result is `on_failure(error)`; without `on_failure`, the error is raised.
        """
        results: list[R] = []
        initial_size = self.size
        while len(results) < len(items):
            size = self.size
            try:
                results += function(items[len(results) : len(results) + size])
            except self.out_of_memory_errors as error:
                self._success_count = 0
                if size > 1:
                    self.size = min(self.size, size // 2)
                    log.warning("Out of memory; the batch size is reduced to %d.", self.size)
                    continue
                # Smaller batches did not help, so the size is restored.
                self.size = initial_size
                failure = ModelError(f"There is no memory for even one image: {error}")
                if on_failure is None:
                    raise failure from None
                results.append(on_failure(failure))
            else:
                self._success_count += 1
                if self._success_count >= RECOVERY_BATCHES:
                    self.size, self._success_count = min(2 * self.size, self._max_size), 0
        return results


def make_one_hot_grad_outputs(class_indices: Sequence[int] | Array) -> GradOutputs:
    """Return a `GradOutputs` that selects the logit `class_indices[i]` for image `i`."""
    return lambda logits: np.equal.outer(class_indices, range(logits.shape[1])).astype(np.float32)


class Mode(NamedTuple):
    """The precision and the decoding that a model runs with. The default is exact."""

    precision: str = "float32"
    fast: bool = False
    """Whether JPEGs may be decoded by a fast path that changes their pixels slightly."""

    @property
    def decoding(self) -> Literal["exact", "fast"]:
        return "fast" if self.fast else "exact"


@dataclass(frozen=True)
class ModelOutputs:
    """The results of one forward pass. Feature maps are `(batch, height, width, channels)`."""

    logits: Batch
    features: Batch
    """The output of the layer that concepts are read from."""
    early_features: Batch
    """The earlier layers, concatenated on the heat map's grid. It may have zero channels."""
    gradients: Batch | None
    """With respect to `features`. With global average pooling, it may be a 1 × 1 grid."""


@dataclass(frozen=True)
class LinearHead:
    """A head that averages the layer's cells and applies one linear map.

    Its gradient is the same for every image and every cell, so it is given as a 1 × 1 grid.
    """

    weights: Batch
    """`(classes, channels)`, on the device of the arrays that the methods receive."""
    grid: tuple[int, int]

    def compute_class_gradients(self, class_indices: Array) -> Array:
        """Return the `(classes, 1, 1, channels)` gradients of the logits at `class_indices`."""
        return np.asarray(self.weights[class_indices, None, None] / math.prod(self.grid))

    def compute_gradients(self, logit_weights: Batch) -> Batch:
        """Map `(batch, classes)` `logit_weights` to `(batch, 1, 1, channels)` gradients."""
        # Most columns are zero. A CUDA graph cannot skip them, since its shapes are fixed.
        columns = logit_weights.any(axis=0) if is_on_host(logit_weights) else slice(None)
        gradients = logit_weights[:, columns] @ self.weights[columns] / math.prod(self.grid)
        return cast(gradients, "float32")[:, None, None]


class Engine(Protocol):
    """Runs one model: pixels in; logits, features and gradients out.

    An engine must:

    - accept any batch size of at least one, and preserve the order of the images;
    - return float32 NumPy arrays that it will not write to again, whatever its precision;
    - return the logits from before any final softmax or sigmoid, and the layers that
      `ModelSpec.split` names, as `FeatureExtractor` does;
    - be thread-safe;
    - leave the pixels, the model's weights and the process's settings unchanged.

    It does not decode images or form batches: see `Inference`.

    A `Provider` in `selection.PROVIDERS` opens it, and `EngineName` lists its library. An engine
    is used only after it has reproduced the bundle's probe logits.
    """

    def run(
        self, pixels: Batch, grad_outputs: GradOutputs | None = None, cores: int = 1
    ) -> ModelOutputs:
        """Run the model on resized, unnormalized uint8 `(batch, height, width, channels)` pixels.

        Without `grad_outputs`, `gradients` is None. `cores` is the number of idle cores, which a
        batch of one image may use.
        """


def has_probe_logits(
    logits: Array, spec: ModelSpec, precision: str, tolerance: float | None = None
) -> bool:
    """Return whether each row of `logits` is within `tolerance` of `spec.probe_logits`."""
    expected = np.array(spec.probe_logits)
    if tolerance is None:
        tolerance = (2e-3 if precision == "float32" else 0.2) * max(1, np.abs(expected).max())
    return bool(np.abs(logits[:, : len(expected)] - expected).max() <= tolerance)


class DeviceEngine(Protocol):
    """An engine whose outputs can stay on its device, so that concepts are scored there too."""

    device: "torch.device"

    def run_on_device(self, pixels: "Tensor", grad_outputs: GradOutputs | None) -> ModelOutputs:
        """Run like `Engine.run`, with every array a tensor on `device`."""


@dataclass(frozen=True)
class EngineSettings:
    """An engine's settings, with every `auto` resolved."""

    device: str
    mode: Mode
    threads: int
    is_bulk: bool = False
    """Whether the workload is bulk, so that single-image latency does not matter."""
    stored_model_digest: str | None = None
    """The digest of the bundle's weights file, if the model is built from that file alone."""


@dataclass(frozen=True)
class Inference:
    """An opened engine, with its preprocessor and its batcher."""

    provider: "Provider"
    settings: EngineSettings
    engine: Engine
    preprocess: Preprocessor
    batcher: Batcher
    linear_head: LinearHead | None
    """Computes gradients without a backward pass. If None, `engine` computes them."""
    device_engine: DeviceEngine | None = None
    """The same engine, if its outputs should stay on its device."""
    exact: "Inference | None" = None
    """In a faster mode with a measured error: the same model in exact float32, for near ties."""
    tie_margin: float = 0
    """An image whose margin is at most this is run again on `exact`."""

    @property
    def name(self) -> str:
        """The name under which agreements and activations are stored, such as "openvino-cpu"."""
        return self.provider.name

    @property
    def mode(self) -> Mode:
        return self.settings.mode

    def to_runtime(self, threads: int) -> Runtime:
        """Return the `Runtime` that opens the same engine and mode in another process."""
        return Runtime(
            engine=self.provider.library,
            device=self.provider.device_type,
            precision=self.mode.precision,
            decoding=self.mode.decoding,
            threads=threads,
        )


class Provider(ABC):
    """Opens one kind of engine, and lists its modes.

    A subclass must define `open`. The defaults suit an engine that runs in float32 on a CPU.
    Each is listed in `selection.PROVIDERS`, and is imported only when it is chosen.
    """

    fast_decoding_needs_large_images = True
    """Whether fast decoding applies only to JPEGs much larger than the model's input."""

    def __init__(self, library: str, device_type: str) -> None:
        self.library, self.device_type = library, device_type
        self.name = f"{library}-{device_type}"

    @abstractmethod
    def open(self, spec: ModelSpec, module: ModuleFactory, settings: EngineSettings) -> Inference:
        """Prepare the model.

        A `ConceptServeError` aborts startup. After any other error, `engine="auto"` logs it
        and tries the next provider.
        """

    def has_bfloat16(self) -> bool:
        """Return whether the engine can use bfloat16 instructions on this CPU."""
        return False

    def list_faster_modes(self, spec: ModelSpec) -> list[Mode]:
        """Return the modes that are faster than exact float32 on this machine, fastest first."""
        bfloat16_modes = [Mode("bfloat16", fast=True), Mode("bfloat16")]
        return [*(bfloat16_modes if self.has_bfloat16() else []), Mode(fast=True)]

    def check_mode(self, mode: Mode, spec: ModelSpec) -> None:
        """Raise `ModelError` if `mode` is unsupported. An engine never substitutes another."""
        if mode.precision == "float16":
            raise ModelError("float16 needs a GPU; on a CPU the lower precision is bfloat16.")
        if mode.precision == "bfloat16" and not self.has_bfloat16():
            raise ModelError(f"This CPU has no bfloat16 instructions that {self.library} can use.")

    def on_cpu(
        self,
        engine: Engine,
        spec: ModelSpec,
        settings: EngineSettings,
        batcher: Batcher,
        linear_head: LinearHead | None = None,
    ) -> Inference:
        """Combine `engine` with CPU preprocessing into the result of `open`."""
        preprocess = CpuPreprocessor(spec.preprocessing, settings.mode.fast)
        return Inference(self, settings, engine, preprocess, batcher, linear_head)
