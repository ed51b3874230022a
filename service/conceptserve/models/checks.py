"""The behavioural checks that every bake runs on its model.

They look only at what the model computes, so they hold for any architecture.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from conceptserve.core.arrays import Pixels, as_batch, as_tensor
from conceptserve.core.errors import ModelError
from conceptserve.models.execution import scores
from conceptserve.models.execution.features import FeatureExtractor, normalize_pixels
from conceptserve.models.execution.hooks import replace_layer_outputs
from conceptserve.models.spec import Layer, ModelSpec

TOLERANCE = 0.001


def check_model(model: nn.Module, spec: ModelSpec, pixels: Pixels) -> None:
    """Raise ModelError unless `model`, in evaluation mode, can be served as `spec` describes.

    - An image's output depends neither on the run nor on the other images in its batch.
    - The served probabilities equal the model's own.
    - The whole prediction flows through the explained layer.

    `pixels` is at least two different images, as uint8 (batch, height, width, channels).
    """
    split, batch = spec.split, torch.from_numpy(pixels)
    images = normalize_pixels(batch, spec.preprocessing)
    layer_outputs: dict[Layer, Tensor] = {}

    def record_output(layer: Layer, output: Tensor) -> Tensor:
        layer_outputs[layer] = output.clone()
        return output

    def run_with_hook(inputs: Tensor, replace: Callable[[Layer, Tensor], Tensor]) -> Tensor:
        with replace_layer_outputs(model, split.explained_layers, replace):
            return scores.compute_logits(lambda: model(inputs.clone()), split, len(inputs))

    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        batch_logits = run_with_hook(images, record_output)
        if not batch_logits.isfinite().all():
            raise ModelError("The model's logits are not finite on the bake's images.")
        extractor = FeatureExtractor(model, spec.preprocessing, split)
        logits = torch.cat([extractor.run(row, differentiable=False)[0] for row in batch.split(1)])
        if difference := _get_excess_difference(logits, batch_logits):
            check_independence(model, images)
            raise ModelError(
                f"An image's logits differ by {difference:.3g} between a batch of 1 and a batch of "
                f"{len(batch)}. A server batches the images of different callers, so the output "
                "must not depend on the batch."
            )
        _check_probabilities(model, spec, images, logits)
        # With the layer's output restored, other input images must not change the logits.
        patched = run_with_hook(images.roll(1, dims=0), lambda layer, _: layer_outputs[layer])
    if difference := _get_excess_difference(patched, batch_logits):
        raise ModelError(
            f"Part of the prediction bypasses the layer {split.layer.name}: with that layer's "
            f"output held fixed, the image still changes the logits by {difference:.3g}. No "
            "concept could explain that part. Bake the model without the bypassing branch."
        )


def check_independence(model: nn.Module, images: Tensor) -> None:
    """Raise ModelError, naming the operation, if an output depends on the run or on the batch.

    `images` is at least two different normalized images, (batch, channels, height, width).
    """
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        if operation := _find_divergent_operation(model, images, images):
            raise ModelError(
                "The model is random: two runs on the same images give different outputs, starting "
                f"at its operation {operation}. Disable it in evaluation mode, as with "
                "F.dropout(x, p, training=self.training)."
            )
        if operation := _find_divergent_operation(model, images, images[:1].expand_as(images)):
            raise ModelError(
                "An image's output depends on the other images in its batch, starting at the "
                f"model's operation {operation}. A server batches the images of different callers. "
                "For BatchNorm, use running statistics (track_running_stats=True)."
            )


def _check_probabilities(model: nn.Module, spec: ModelSpec, images: Tensor, logits: Tensor) -> None:
    served = as_tensor(spec.compute_probabilities(as_batch(logits)))
    forward = partial(model, images.clone())
    reference = scores.compute_reference_outputs(forward, spec.split, spec.output, len(images))
    if difference := _get_excess_difference(served, reference.probabilities):
        raise ModelError(
            f'With output = "{spec.output}", the served probabilities differ from those that the '
            f'model itself returns by {difference:.3g}. Set output = "auto", or make the model '
            "return its logits."
        )


def _get_excess_difference(actual: Tensor, expected: Tensor) -> float:
    """Return the largest absolute difference, or 0 if it is within the relative tolerance."""
    difference = float((actual - expected).abs().max())
    return 0.0 if difference <= TOLERANCE * max(1.0, float(expected.abs().max())) else difference


class _OperationRecorder(TorchFunctionMode):
    """Records each operation's name, and a checksum of its output for the first image."""

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self._batch_size = batch_size
        self.entries: list[tuple[str, float]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", str(func))
        is_batch = isinstance(result, Tensor) and result.shape[:1] == (self._batch_size,)
        if is_batch and "empty" not in name:
            values = result[0].flatten().double()
            checksum = values.abs() @ torch.linspace(1, 2, len(values)).double()
            self.entries.append((name, float(checksum)))
        return result


def _find_divergent_operation(model: nn.Module, first: Tensor, second: Tensor) -> str | None:
    """Return the first operation that differs for image 0 of two batches, if its output does."""
    traces, outputs = [], []
    for images in (first.clone(), second.clone()):
        with _OperationRecorder(len(images)) as recorder:
            output = model(images)
        traces.append(recorder.entries)
        tensors = (tensor for _, tensor in scores.iter_named_outputs(output))
        outputs.append([rows[0].double() for rows in tensors if rows.shape[:1] == images.shape[:1]])
    if not any(_get_excess_difference(*pair) > 0 for pair in zip(*outputs, strict=True)):
        return None
    pairs = zip(*traces, strict=False)
    names = (a[0] for a, b in pairs if a[0] != b[0] or abs(a[1] - b[1]) > 1e-6 * abs(a[1]))
    return next(names, "forward")
