"""Selection of a device, an engine and a mode, for a classifier or for an encoder."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Literal, NamedTuple

import numpy as np

from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.errors import ConceptServeError, ModelError
from conceptserve.core.options import Runtime
from conceptserve.core.progress import StageCallback
from conceptserve.engines import agreement, base, hardware
from conceptserve.engines.agreement import Agreement, ProbeOutput
from conceptserve.engines.base import EngineSettings, Inference, Mode, ModuleFactory, Provider
from conceptserve.models.spec import ModelSpec, create_probe_pixels

log = logging.getLogger(__name__)

# At startup, the bfloat16 error on the probe image may be this multiple of the recorded error.
_STARTUP_ERROR_FACTOR = 2
_ENCODER_GPU_BATCH_SIZE = 32

Encoder = Callable[[Pixels], Array]
"""Runs a model on uint8 `(batch, height, width, channels)` pixels. It is thread-safe."""


class Registration(NamedTuple):
    """Describes an engine without importing its library, which can take seconds."""

    library: str
    """The package that it needs, which is also its name for `--engine`."""
    device_type: Literal["cpu", "cuda"]
    import_provider: Callable[[], type[Provider]]


def _import_cuda_provider() -> type[Provider]:
    from conceptserve.engines.torch.cuda import CudaProvider

    return CudaProvider


def _import_openvino_provider() -> type[Provider]:
    from conceptserve.engines.openvino.engine import OpenVinoProvider

    return OpenVinoProvider


def _import_torch_cpu_provider() -> type[Provider]:
    from conceptserve.engines.torch.engine import CpuProvider

    return CpuProvider


PROVIDERS = [
    Registration("torch", "cuda", _import_cuda_provider),
    Registration("openvino", "cpu", _import_openvino_provider),
    Registration("torch", "cpu", _import_torch_cpu_provider),
]
"""Every engine, in the order in which `auto` tries them."""


class _EngineError(Exception):
    """An engine cannot run a model in one mode. Another engine or mode may."""


@contextmanager
def _wrap_engine_errors() -> Iterator[None]:
    """Raise `_EngineError` for any error except a `ConceptServeError`, which aborts startup."""
    try:
        yield
    except (ConceptServeError, _EngineError):
        raise
    except Exception as error:  # Tracing runs the model's own code, which can raise anything.
        raise _EngineError(str(error)[:300]) from error


def open_engine(
    spec: ModelSpec,
    module: ModuleFactory,
    runtime: Runtime,
    agreements: Sequence[Agreement] = (),
    is_bulk: bool = False,
    stored_model_digest: str | None = None,
) -> Inference:
    """Open the fastest engine that `runtime` allows and that reproduces `spec.probe_logits`.

    `module` is called only if the engine needs the PyTorch model. `agreements` are the bundle's
    records, by which `auto` may select a faster mode. `EngineSettings` documents the rest.
    """
    device, (*candidates, fallback) = select_device_and_engines(runtime)
    threads = runtime.threads or hardware.count_cpus()
    settings = EngineSettings(device, Mode(), threads, is_bulk, stored_model_digest)
    effective_agreements = agreement.select_effective_agreements(agreements)

    @_wrap_engine_errors()
    def open_registered(registration: Registration) -> Inference:
        provider = registration.import_provider()(registration.library, registration.device_type)
        records = [record for record in effective_agreements if record.engine == provider.name]
        return _EngineOpener(provider, spec, module, settings, records).open(runtime)

    for registration in candidates:
        try:
            return open_registered(registration)
        except _EngineError as error:
            message = "The %s engine cannot run %s, so the next is tried: %s"
            log.warning(message, registration.library, spec.name, str(error))
    try:
        return open_registered(fallback)
    except _EngineError as error:
        message = f"The {fallback.library} engine cannot run {spec.name}: {error}"
        raise ModelError(message) from error


def select_device_and_engines(runtime: Runtime) -> tuple[str, list[Registration]]:
    """Return the device, and the installed engines that `runtime` allows on it, in order."""
    requested = (entry for entry in PROVIDERS if runtime.engine in ("auto", entry.library))
    allowed = [entry for entry in requested if find_spec(entry.library)]
    device = runtime.device
    if device == "auto":
        has_gpu = any(entry.device_type == "cuda" for entry in allowed) and hardware.count_gpus()
        device = "cuda" if has_gpu else "cpu"
    device_type, _, device_index = device.partition(":")
    if device_type == "cuda" and int(device_index or 0) >= (count := hardware.count_gpus()):
        cause = hardware.describe_missing_gpu()
        raise ModelError(f"There is no {device}: PyTorch finds {count} CUDA devices here. {cause}")
    matches = [entry for entry in allowed if entry.device_type == device_type]
    if not matches:
        message = f"The {runtime.engine} engine is not installed, or does not run on {device_type}."
        raise ModelError(message)
    return device, matches


@dataclass(frozen=True)
class EngineTrial:
    """An engine in a faster mode, whose agreement with exact float32 can be measured here."""

    provider: Provider
    settings: EngineSettings

    @property
    def needs_large_images(self) -> bool:
        """Whether the mode changes the decoding only of JPEGs much larger than the input."""
        return self.settings.mode.fast and self.provider.fast_decoding_needs_large_images

    def measure(
        self,
        exact: Inference,
        spec: ModelSpec,
        module: ModuleFactory,
        readers: Sequence[Callable[[], bytes]],
        stage: StageCallback,
        get_stored_output: Callable[[int], ProbeOutput] | None = None,
    ) -> Agreement | None:
        """Open the engine, and compare it with `exact` through `measure_agreement`.

        If the model does not run in this mode, log the cause and return None.
        """
        try:
            with _wrap_engine_errors():
                faster = self.provider.open(spec, module, self.settings)
                logits = faster.engine.run(create_probe_pixels(spec.preprocessing, 1)).logits
        except _EngineError as error:
            subject = f"{self.settings.mode.precision} on the {self.provider.library} engine"
            log.warning("%s cannot be measured for %s: %s", subject, spec.name, str(error))
            return None
        result = agreement.measure_agreement(exact, faster, spec, readers, stage, get_stored_output)
        if not result.logit_error:
            return result
        # The startup check uses the probe image, whose error may exceed that of any sample.
        max_error = max(result.logit_error, _compute_probe_error(logits, spec))
        return result.model_copy(update={"logit_error": max_error})


def list_engine_trials(exact: Inference, spec: ModelSpec) -> list[EngineTrial]:
    """Return a trial for each faster mode that this machine supports, fastest first.

    A regression model has none, since it has no top class by which to measure agreement.
    """
    modes = [] if spec.output == "regression" else exact.provider.list_faster_modes(spec)
    settings = replace(exact.settings, is_bulk=True)
    return [EngineTrial(exact.provider, replace(settings, mode=mode)) for mode in modes]


@dataclass(frozen=True)
class _EngineOpener:
    """Opens a model on one provider. `records` are that provider's effective agreements."""

    provider: Provider
    spec: ModelSpec
    module: ModuleFactory
    settings: EngineSettings
    records: Sequence[Agreement]

    def open(self, runtime: Runtime) -> Inference:
        """Open the fastest mode that `runtime` allows and that passes the probe check."""
        modes = self._list_allowed_modes(runtime)
        if runtime.precision == "auto" and modes[0].precision == "bfloat16":
            if inference := self._try_open_bfloat16(modes[0]):
                return self._add_exact_mode(inference)
            modes = [mode for mode in modes if mode.precision != "bfloat16"]
        return self._add_exact_mode(self._open_verified(modes[0]))

    def _list_allowed_modes(self, runtime: Runtime) -> list[Mode]:
        """Return the acceptable faster modes if precision is `auto`, then the requested mode."""
        is_auto = runtime.precision == "auto"
        requested = Mode("float32" if is_auto else runtime.precision, runtime.decoding == "fast")
        self.provider.check_mode(requested, self.spec)
        if not is_auto:
            return [requested]
        supported = self.provider.list_faster_modes(self.spec)
        if Mode("bfloat16") in supported and all(r.precision != "bfloat16" for r in self.records):
            log.info("This CPU has bfloat16; `conceptserve precision` can allow it for the bundle.")
        acceptable = {record.mode for record in self.records if record.is_acceptable}
        modes = [mode for mode in supported if runtime.decoding in ("auto", mode.decoding)]
        return [mode for mode in modes if mode in acceptable] + [requested]

    def _add_exact_mode(self, faster: Inference) -> Inference:
        """Set `exact` and `tie_margin` if the error of the mode of `faster` was measured."""
        margin = next((r.margin_error for r in self.records if r.mode == faster.mode), None)
        if margin is None:
            return faster
        if faster.mode.precision == "float32" and self.provider.device_type == "cpu":
            exact = self.provider.on_cpu(
                faster.engine, self.spec, self.settings, faster.batcher, faster.linear_head
            )
        else:
            exact = self._open_verified(Mode())
        return replace(faster, exact=exact, tie_margin=margin)

    def _try_open_bfloat16(self, mode: Mode) -> Inference | None:
        """Open a bfloat16 `mode`, or return None if it fails the check against `records`."""
        spec = self.spec
        errors = [r.logit_error for r in self.records if r.precision == "bfloat16"]
        limit = _STARTUP_ERROR_FACTOR * min(filter(None, errors), default=np.inf)
        try:
            with _wrap_engine_errors():
                inference = self.provider.open(spec, self.module, replace(self.settings, mode=mode))
                # A full batch and a single image, which may run on different kernels.
                logits = _run_probe(inference, spec, inference.batcher.size + 1)
        except _EngineError as error:  # If float32 fails too, that is reported.
            cause = str(error)
        else:
            probe_error = _compute_probe_error(logits, spec)
            if probe_error <= limit and base.has_probe_logits(logits, spec, "bfloat16"):
                return inference
            cause = f"it moves the logits of the probe image too far, by {probe_error:.3g}"
        log.warning("%s runs in float32, since bfloat16 fails its check here: %s", spec.name, cause)
        return None

    def _open_verified(self, mode: Mode) -> Inference:
        """Open `mode`, or raise `_EngineError` if it does not reproduce the probe logits."""
        inference = self.provider.open(self.spec, self.module, replace(self.settings, mode=mode))
        if base.has_probe_logits(_run_probe(inference, self.spec, 1), self.spec, mode.precision):
            return inference
        raise _EngineError("the architecture loads, but gives other logits than the baked model.")


def _compute_probe_error(logits: Array, spec: ModelSpec) -> float:
    expected = np.array(spec.probe_logits)
    return agreement.compute_logit_error(logits[:, : len(expected)], expected)


def _run_probe(inference: Inference, spec: ModelSpec, batch_size: int) -> Array:
    """Return the `(batch_size, classes)` logits for copies of the probe image."""
    pixels = create_probe_pixels(spec.preprocessing, 1).repeat(batch_size, axis=0)
    return inference.engine.run(pixels, cores=inference.batcher.concurrency).logits


def open_encoder(
    module: ModuleFactory, identity: str, shape: tuple[int, int, int], runtime: Runtime
) -> Encoder:
    """Open `module` in float32 on the preferred engine, for `(height, width, channels)` `shape`.

    `identity` is the cache key of the converted graph, and must change whenever the model does.
    `module` is not called on a cache hit.
    """
    device, (preferred, *_) = select_device_and_engines(runtime)
    if preferred.library == "openvino":
        threads = runtime.threads or hardware.count_cpus()
        return _open_openvino_encoder(module, identity, shape, threads)
    return _open_torch_encoder(module, device)


def _open_openvino_encoder(
    module: ModuleFactory, identity: str, shape: tuple[int, int, int], threads: int
) -> Encoder:
    from conceptserve.engines.openvino.compilation import COMPILATION_LOCK, CompiledGraph
    from conceptserve.engines.openvino.graph_cache import ConvertedGraph, load_cached_graph

    def convert_encoder() -> ConvertedGraph:
        from conceptserve.engines.openvino.conversion import convert_module

        # One image saturates a core's matrix units, and a fixed batch size rounds reproducibly.
        model = convert_module(module(), np.zeros((1, *shape), np.uint8))
        return ConvertedGraph(model, np.zeros(0))

    graph = load_cached_graph(identity, convert_encoder)
    with COMPILATION_LOCK:
        compiled = CompiledGraph(graph.model, "float32", threads, 1)
    return lambda pixels: np.concatenate([compiled(image[None])[0] for image in pixels])


def _open_torch_encoder(module: ModuleFactory, device_name: str) -> Encoder:
    import torch

    from conceptserve.engines.torch.settings import apply_torch_settings

    device = torch.device(device_name)
    model = module().eval().to(device)
    batch_size = _ENCODER_GPU_BATCH_SIZE if device.type == "cuda" else 1

    def encode(pixels: Pixels) -> Array:
        with apply_torch_settings(device, 1, "float32", enable_grad=False):
            batches = torch.tensor(pixels).split(batch_size)
            return np.concatenate([model(batch.to(device)).cpu().numpy() for batch in batches])

    return encode
