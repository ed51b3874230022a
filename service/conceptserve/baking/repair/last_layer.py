"""Finding a model's last linear layer, reading its input, and changing its weights.

No module name or type is trusted. A tensor is the last layer only if random changes to it move
the logits exactly as a linear map of the recorded input predicts.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from conceptserve.core.arrays import Array, Batch
from conceptserve.core.errors import ModelError
from conceptserve.engines.base import Engine, GradOutputs, ModelOutputs
from conceptserve.methods.grids import flatten_grid
from conceptserve.methods.repair import LayerUpdate
from conceptserve.models.execution.features import FeatureExtractor, as_grid
from conceptserve.models.loaders.weights import StateDict
from conceptserve.models.spec import ModelSpec, create_probe_pixels

# For each linear operation, the position of its input. The weight follows it.
_INPUT_POSITIONS = {"addmm": 1} | dict.fromkeys(
    ("linear", "matmul", "__matmul__", "mm", "conv1d", "conv2d", "_convolution"), 0
)
_MAX_CANDIDATES = 4
_PROBE_IMAGE_COUNT = 3
_RELATIVE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class LastLayer:
    """The tensors for which logits = scale × (weight · input + bias) + a term without them."""

    weight_key: str
    bias_key: str | None
    weight: Tensor
    """A copy of the tensor `weight_key`."""
    is_transposed: bool = False
    """Whether `weight` is (inputs, outputs), and not (outputs, inputs, ...)."""
    scale: float = 1.0
    """Differs from 1 with a temperature, or if the model averages several heads."""
    is_pooled: bool = False
    """Whether its input is the mean of the explained layer, which every engine returns."""

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.weight_key, self.bias_key) if self.bias_key else (self.weight_key,)

    @property
    def matrix(self) -> Array:
        """The (outputs, inputs) gradient of the model's outputs with respect to the input."""
        weight = self.weight.T if self.is_transposed else self.weight.flatten(1)
        return np.asarray(self.scale * weight.double().numpy())

    def compute_tensors(self, state: StateDict, update: LayerUpdate) -> StateDict:
        """Return this layer's tensors of `state`, changed so that `update` adds to the outputs."""
        weights = update.weights.T if self.is_transposed else update.weights
        changes = zip(self.keys, (weights, update.bias), strict=False)
        return {
            key: state[key] + torch.tensor(change / self.scale).float().reshape(state[key].shape)
            for key, change in changes
        }

    def is_weight(self, operand: Tensor) -> bool:
        """Compare by value, since an engine may copy the weights to another layout or device."""
        return operand.shape == self.weight.shape and torch.equal(operand.cpu(), self.weight)


def select_model_outputs(logits: Array, spec: ModelSpec) -> Array:
    """Return the model's own columns of (batch, labels) `logits`: z alone for -z and z."""
    return logits[:, 1:] if spec.split.mirrored else logits


class _LinearCallRecorder(TorchFunctionMode):
    """Records the weight and the input of each linear operation whose weight is selected."""

    def __init__(self, is_selected: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._is_selected = is_selected
        self.calls: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        position = _INPUT_POSITIONS.get(name, len(args))
        if position + 1 < len(args):
            inputs, operand = args[position : position + 2]
            # The operand may be a view of the weight, as in `x @ weight.T`.
            for weight in (operand._base, operand):
                if weight is not None and self._is_selected(weight):
                    inputs = inputs.detach().movedim(1, -1) if "conv" in name else inputs.detach()
                    self.calls.append((weight, inputs))
                    break
        return func(*args, **(kwargs or {}))


def _average_inputs(inputs: list[Tensor], batch_size: int) -> Array:
    """Return the (batch, channels) mean of a layer's `inputs` over its calls and positions."""
    rows = [tensor.reshape(batch_size, -1, tensor.shape[-1]) for tensor in inputs]
    return torch.cat(rows, dim=1).mean(dim=1).float().cpu().numpy()


class LayerInputEngine:
    """Wraps an engine, and provides the last layer's input for each batch that it runs.

    Unless `layer.is_pooled`, `engine` must run PyTorch on the calling thread.
    """

    def __init__(self, engine: Engine, layer: LastLayer) -> None:
        self._engine, self._layer, self._thread_state = engine, layer, threading.local()

    def run(
        self, pixels: Batch, grad_outputs: GradOutputs | None = None, cores: int = 1
    ) -> ModelOutputs:
        if self._layer.is_pooled:
            return self._engine.run(pixels, grad_outputs, cores)
        with _LinearCallRecorder(self._layer.is_weight) as recorder:
            outputs = self._engine.run(pixels, grad_outputs, cores)
        self._thread_state.inputs = _average_inputs([x for _, x in recorder.calls], len(pixels))
        return outputs

    def get_layer_inputs(self, outputs: ModelOutputs) -> Array:
        """Return the (batch, inputs) input for `outputs`, the calling thread's latest result."""
        if self._layer.is_pooled:
            return np.asarray(flatten_grid(outputs.features).mean(axis=1))
        return np.asarray(self._thread_state.inputs)


def find_last_layer(module: nn.Module, spec: ModelSpec) -> LastLayer:
    """Return the last linear layer of `module`, or raise ModelError if it ends in anything else."""
    probe = _LayerProbe(module, spec)
    for layer, inputs in probe.list_candidates():
        if verified := probe.verify_weight(layer, inputs):
            return replace(verified, bias_key=probe.find_bias(verified, inputs))
    raise ModelError(
        f"{spec.name} does not end in a linear layer: no weight matrix moves its logits in "
        "proportion to one input. An activation after the last layer, normalized weights and "
        "averaged probabilities all prevent that. `repair` changes only such a layer, so this "
        "model must be retrained on data without the shortcut."
    )


class _LayerProbe:
    """Runs a model on the probe images, with temporary changes to its tensors."""

    def __init__(self, module: nn.Module, spec: ModelSpec) -> None:
        self._spec, self._state = spec, module.state_dict(keep_vars=True)
        self._extractor = FeatureExtractor(module, spec.preprocessing, spec.split)
        self._pixels = torch.from_numpy(create_probe_pixels(spec.preprocessing, _PROBE_IMAGE_COUNT))
        self._keys_by_id = {id(tensor): key for key, tensor in self._state.items()}
        self._rng = np.random.default_rng(0)
        with _LinearCallRecorder(lambda weight: id(weight) in self._keys_by_id) as recorder:
            self._outputs, self._features = self._run_model({})
        self._calls = recorder.calls

    def list_candidates(self) -> list[tuple[LastLayer, Array]]:
        """Return the last layers that have one row for each output, with their inputs."""
        output_count, candidates = self._outputs.shape[1], []
        for weight in {id(weight): weight for weight, _ in reversed(self._calls)}.values():
            tensors = [inputs for operand, inputs in self._calls if operand is weight]
            shape = output_count, tensors[0].shape[-1]
            has_batch = all(len(tensor) == _PROBE_IMAGE_COUNT for tensor in tensors)
            if weight.ndim < 2 or weight.numel() != shape[0] * shape[1] or not has_batch:
                continue
            layer = LastLayer(self._keys_by_id[id(weight)], None, weight.detach().clone())
            inputs = _average_inputs(tensors, _PROBE_IMAGE_COUNT)
            if len(weight) == output_count:
                candidates.append((layer, inputs))
            if weight.shape == shape[::-1]:
                candidates.append((replace(layer, is_transposed=True), inputs))
        return candidates[:_MAX_CANDIDATES]

    def verify_weight(self, layer: LastLayer, inputs: Array) -> LastLayer | None:
        """Return `layer` with its measured scale, or None if the outputs are not linear in it."""
        weights = self._draw_change(inputs.shape[1])
        weights /= np.abs(inputs @ weights.T).max() + 1e-12
        # Changes of both signs that exceed the outputs expose any clipping after the layer.
        magnitudes = 3 * (1 + np.abs(self._outputs).max()) * np.array([1, -1])
        updates = [LayerUpdate(m * weights, np.zeros(len(weights))) for m in magnitudes]
        results = [self._run_model(layer.compute_tensors(self._state, u)) for u in updates]
        actual = np.array([outputs - self._outputs for outputs, _ in results])
        expected = np.array([update.compute_change(inputs) for update in updates])
        scale = float((actual * expected).sum() / (np.square(expected).sum() + 1e-30))
        if abs(scale) < 1e-6 or not _is_close(actual, scale * expected):
            return None
        if not _is_close(results[0][1], self._features):
            raise ModelError(
                f"The concepts are read from {self._spec.split.layer.name}, which depends on the "
                f"last linear layer, {layer.weight_key}. Bake again with an earlier --layer."
            )
        pooled = flatten_grid(self._features).mean(axis=1)
        is_pooled = bool(self._spec.split.linear_head) and _is_close(pooled, inputs)
        return replace(layer, scale=float(f"{scale:.5g}"), is_pooled=is_pooled)

    def find_bias(self, layer: LastLayer, inputs: Array) -> str | None:
        """Return the key of the tensor that is added to the output of `layer`, if there is one."""
        output_count, parent = self._outputs.shape[1], layer.weight_key.rpartition(".")[0]
        keys = [
            key
            for key, tensor in reversed(self._state.items())
            if tensor.numel() == output_count and tensor.is_floating_point()
        ]
        # In an ONNX graph, the bias may belong to a separate Add node.
        keys.sort(key=lambda key: (key.rpartition(".")[0] != parent, "add" not in key.lower()))
        bias = (1 + np.abs(self._outputs).max()) * self._draw_change(1)[:, 0]
        update = LayerUpdate(np.zeros_like(layer.matrix), bias)
        for key in keys[:_MAX_CANDIDATES]:
            tensors = replace(layer, bias_key=key).compute_tensors(self._state, update)
            outputs, _ = self._run_model(tensors)
            if _is_close(outputs - self._outputs, update.compute_change(inputs)):
                return key
        return None

    def _draw_change(self, column_count: int) -> Array:
        """Return a random (outputs, `column_count`) matrix that a softmax does not cancel."""
        change = self._rng.standard_normal((self._outputs.shape[1], column_count))
        return change - change.mean(axis=0) if self._spec.output == "softmax" else change

    def _run_model(self, tensors: StateDict) -> tuple[Array, Array]:
        """Return the model's outputs and explained layer, with `tensors` in its state."""
        originals = {key: self._state[key].detach().clone() for key in tensors}
        with torch.no_grad():
            try:
                for key, tensor in tensors.items():
                    self._state[key].copy_(tensor)
                logits, output, _ = self._extractor.run(self._pixels, differentiable=False)
            finally:
                for key, tensor in originals.items():
                    self._state[key].copy_(tensor)
        features = as_grid(output, self._spec.split.layer).numpy()
        return select_model_outputs(logits.double().numpy(), self._spec), features


def _is_close(actual: Array, expected: Array) -> bool:
    tolerance = _RELATIVE_TOLERANCE * np.abs(expected).max()
    return actual.shape == expected.shape and bool(np.abs(actual - expected).max() <= tolerance)
