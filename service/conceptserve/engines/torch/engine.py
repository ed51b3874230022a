"""The PyTorch engine, which runs any model on a CPU or a GPU."""

import threading
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from conceptserve.core.arrays import Array, Batch, as_batch, as_tensor
from conceptserve.engines import base
from conceptserve.engines.base import EngineSettings, GradOutputs, Inference, Mode, ModuleFactory
from conceptserve.engines.torch.settings import apply_torch_settings
from conceptserve.models.execution import features
from conceptserve.models.spec import ModelSpec, create_probe_pixels

_BATCH_SIZE = 4


class CpuProvider(base.Provider):
    def has_bfloat16(self) -> bool:
        # Emulated bfloat16 is slower than float32.
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))

    def check_mode(self, mode: Mode, spec: ModelSpec) -> None:
        if mode.precision != "bfloat16":  # PyTorch can emulate it on any CPU.
            super().check_mode(mode, spec)

    def open(self, spec: ModelSpec, module: ModuleFactory, settings: EngineSettings) -> Inference:
        engine = _open_channels_last(module(), spec, settings)
        # One single-threaded batch for each core is faster than one batch on all of them.
        batcher = base.Batcher(_BATCH_SIZE, settings.threads, (torch.OutOfMemoryError,))
        return self.on_cpu(engine, spec, settings, batcher, engine.linear_head)


def _open_channels_last(
    model: nn.Module, spec: ModelSpec, settings: EngineSettings
) -> "TorchEngine":
    """Open a replica of `model` with channels-last kernels, or `model` itself if that fails.

    With PyTorch's default layout, oneDNN reorders the input and the output of every convolution.
    """
    replica = features.replicate_module(model)
    for layer in replica.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight.ndim == 4:
                reordered = weight.detach().to(memory_format=torch.channels_last)
                layer.register_parameter(name, nn.Parameter(reordered, requires_grad=False))
    engine = TorchEngine(replica, spec, settings.device, settings.mode, settings.threads)
    try:
        engine.run_on_device(torch.from_numpy(create_probe_pixels(spec.preprocessing)), None)
    except RuntimeError:  # Such as from Tensor.view, which needs the default layout.
        return TorchEngine(model, spec, settings.device, settings.mode, settings.threads)
    return engine


class TorchEngine:
    """Runs a model in PyTorch: a batch for each of `threads` cores, or one at a time on a GPU."""

    def __init__(
        self, model: nn.Module, spec: ModelSpec, device: str, mode: Mode, threads: int
    ) -> None:
        self.device = torch.device(device)
        extractor = features.FeatureExtractor(model, spec.preprocessing, spec.split).to(self.device)
        self._extractors = features.ReplicaPool(partial(features.replicate_module, extractor))
        self._semaphore = threading.Semaphore(threads if self.device.type == "cpu" else 1)
        self._split, self._threads, self._precision = spec.split, threads, mode.precision
        self.linear_head: base.LinearHead | None = None
        self._device_head: base.LinearHead | None = None
        if (weights := extractor.get_head_weights()) is not None:
            self.linear_head = base.LinearHead(weights.cpu().numpy(), spec.split.layer.grid)
            self._device_head = base.LinearHead(as_batch(weights), spec.split.layer.grid)

    def run(
        self, pixels: Batch, grad_outputs: GradOutputs | None = None, cores: int = 1
    ) -> base.ModelOutputs:
        def compute_logit_weights(logits: Batch) -> Batch:
            assert grad_outputs is not None
            return as_batch(as_tensor(logits).new_tensor(grad_outputs(_copy_to_numpy(logits))))

        batch = pixels if isinstance(pixels, Tensor) else torch.tensor(pixels, device=self.device)
        outputs = self.run_on_device(batch, grad_outputs and compute_logit_weights, cores)
        tensors = {name: value for name, value in vars(outputs).items() if value is not None}
        return replace(outputs, **{name: _copy_to_numpy(value) for name, value in tensors.items()})

    def run_on_device(
        self, pixels: Tensor, grad_outputs: GradOutputs | None, cores: int = 1
    ) -> base.ModelOutputs:
        split, threads = self._split, min(cores, self._threads)
        needs_backward = grad_outputs is not None and self._device_head is None
        with (
            self._semaphore,
            self._extractors.acquire_replica() as extractor,
            apply_torch_settings(self.device, threads, self._precision, needs_backward),
        ):
            scores, output, early_outputs = extractor.run(pixels, differentiable=needs_backward)
            logits, gradients = as_batch(scores.detach().float()), None
            with torch.autocast(self.device.type, enabled=False):
                if grad_outputs and self._device_head:
                    gradients = self._device_head.compute_gradients(grad_outputs(logits))
                elif grad_outputs:
                    logit_weights = as_tensor(grad_outputs(logits)).to(scores.dtype)
                    (gradient,) = torch.autograd.grad(scores, output, logit_weights)
                    gradients = _make_float_batch(features.as_grid(gradient, split.layer))
        grid = _make_float_batch(features.as_grid(output, split.layer))
        empty_shape = len(pixels), *split.map_grid, 0
        early = early_outputs[0] if early_outputs else scores.new_zeros(empty_shape)
        return base.ModelOutputs(logits, grid, _make_float_batch(early), gradients)


def _make_float_batch(tensor: Tensor) -> Batch:
    return as_batch(tensor.detach().float().contiguous())


def _copy_to_numpy(tensor: Batch) -> Array:
    return as_tensor(tensor).cpu().numpy()
