"""Selecting the class scores among a model's outputs, and detecting logits or probabilities."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from conceptserve.core.errors import ModelError
from conceptserve.models.execution.hooks import ForceGradients
from conceptserve.models.spec import Activation, OutputType, Split

# Added to a probability before its logarithm. Near 1, float32 resolves only 6e-8.
_SOFTMAX_EPSILON, _SIGMOID_EPSILON = 1e-30, 1e-5
# How far a probability may lie outside [0, 1].
_TOLERANCE = 1e-5


class ActivationCall(NamedTuple):
    name: str
    logits: Tensor
    output: Tensor


class ActivationRecorder(TorchFunctionMode):
    """Records each softmax and sigmoid call, whether from a module or a function."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[ActivationCall] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        if not args or name not in ("softmax", "log_softmax", "sigmoid", "sigmoid_"):
            return func(*args, **(kwargs or {}))
        logits = args[0].clone() if name == "sigmoid_" else args[0]
        result = func(*args, **(kwargs or {}))
        self._calls.append(ActivationCall(name.removesuffix("_"), logits, result))
        return result

    def find_source_call(self, scores: Tensor) -> ActivationCall | None:
        """Return the call that `scores` is a view of, or else the last call."""
        for call in self._calls:
            if call.output is scores or call.output is scores._base:
                return call
        return self._calls[-1] if self._calls else None

    def find_final_call(self, scores: Tensor) -> ActivationCall | None:
        """Return the call whose output equals `scores`, if there is one."""
        call = self.find_source_call(scores)
        return call if call and torch.equal(call.output.flatten(), scores.flatten()) else None

    def get_final_activation(self, scores: Tensor) -> Activation | None:
        """Return the activation that maps one row of logits to each row of `scores`, if any."""
        if not (call := self.find_final_call(scores)):
            return None
        if call.name == "sigmoid":
            return "sigmoid"
        # A softmax may run over each of several groups of outputs.
        probabilities = scores.detach().exp() if call.name == "log_softmax" else scores.detach()
        sums = probabilities.reshape(len(scores), -1).sum(dim=1)
        return "softmax" if ((sums - 1).abs() < 1e-3).all() else None


def iter_named_outputs(output: object, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in nested tuples, dicts and dataclasses, named like "1" or "heads.kind"."""
    children: Mapping[object, object] = {}
    if isinstance(output, Tensor):
        yield path, output
    elif isinstance(output, Mapping):
        children = output
    elif isinstance(output, tuple | list):
        children = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    elif dataclasses.is_dataclass(output):
        children = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    elif hasattr(output, "logits"):
        children = {"logits": output.logits}
    for key, child in children.items():
        yield from iter_named_outputs(child, f"{path}.{key}" if path else str(key))


def select_output(output: object, name: str | None) -> Tensor:
    """Return the tensor `name` of `output`. For None, return "logits", or else the first."""
    if isinstance(output, Tensor):
        return output
    if not (outputs := dict(iter_named_outputs(output))):
        raise ModelError(f"The model returns a {type(output).__name__}, not class scores.")
    if name is None:
        return outputs.get("logits", next(iter(outputs.values())))
    if name not in outputs:
        raise ModelError(f"The model has no output {name!r}. It has {', '.join(outputs)}.")
    return outputs[name]


def _convert_to_logits(probabilities: Tensor, activation: Activation) -> Tensor:
    """Return logits from which `activation` gives back `probabilities`, (batch, outputs)."""
    probabilities = probabilities.float().clamp(min=0)
    if activation == "sigmoid":
        complements = (1 - probabilities).clamp(min=0)
        return (probabilities + _SIGMOID_EPSILON).log() - (complements + _SIGMOID_EPSILON).log()
    # Without centring, the gradient of the top class would vanish as its probability nears 1.
    logarithms = (probabilities + _SOFTMAX_EPSILON).log()
    return logarithms - logarithms.mean(dim=1, keepdim=True)


def compute_logits(forward: Callable[[], object], split: Split, batch_size: int) -> Tensor:
    """Call `forward`, and return the (batch, outputs) logits before a final softmax or sigmoid."""
    activations = ActivationRecorder()
    with (
        ForceGradients() if split.force_gradients and torch.is_grad_enabled() else nullcontext(),
        activations if split.squashed else nullcontext(),
    ):
        output = forward()
    scores = select_output(output, split.scores)
    if call := activations.find_source_call(scores):
        scores = call.logits
    # A model that ends in squeeze() drops the batch axis for a single image.
    logits = scores.reshape(batch_size, -1)
    if split.returned_probabilities:
        logits = _convert_to_logits(logits, split.returned_probabilities)
    return torch.cat([-logits, logits], dim=1) if split.mirrored else logits


def classify_scores(scores: Tensor) -> Activation | None:
    """Return the activation whose range holds every row of `scores`, (batch, outputs), if any."""
    if not bool((scores >= -_TOLERANCE).all()):
        return None
    sums = scores.double().sum(dim=1)
    spread = sums.max() - sums.min()
    is_sum_constant = scores.shape[1] > 1 and bool(spread < _TOLERANCE * sums.max())
    if is_sum_constant and abs(float(sums[0]) - 1) < 10 * _TOLERANCE:
        return "softmax"
    if bool(scores.max() <= 1 + _TOLERANCE):
        return "sigmoid"
    # Percentages, or a sum of several distributions.
    return "softmax" if is_sum_constant else None


@dataclasses.dataclass(frozen=True)
class ReferenceOutputs:
    """A model's own outputs for a batch. Both tensors are (batch, labels)."""

    logits: Tensor
    probabilities: Tensor
    """For a regression model, its values."""
    has_logits: bool
    """False if the model gives only probabilities, from which `logits` were derived."""


def compute_reference_outputs(
    forward: Callable[[], object], split: Split, output_type: OutputType, batch_size: int
) -> ReferenceOutputs:
    """Call `forward`, and return the model's own logits and probabilities.

    Probabilities that the model computes are taken as it returns them, whatever `split` records.
    `output_type` gives the activation only for a model that returns logits.
    """
    with torch.no_grad(), ActivationRecorder() as activations:
        output = select_output(forward(), split.scores)
    scores = logits = output.reshape(batch_size, -1)
    if output_type == "regression":
        return ReferenceOutputs(scores, scores, has_logits=True)
    final_call = None if split.returned_probabilities else activations.find_final_call(output)
    is_distribution = classify_scores(scores) == "softmax" and bool(scores.max() <= 1)
    is_distribution &= bool(((scores.sum(dim=1) - 1).abs() < _TOLERANCE).all())
    returned = split.returned_probabilities or ("softmax" if is_distribution else None)
    if final_call:
        logits = final_call.logits.reshape(batch_size, -1)
        probabilities = scores.exp() if final_call.name == "log_softmax" else scores
    elif returned:
        logits = _convert_to_logits(scores, returned)
        probabilities = scores / scores.sum(1, keepdim=True) if returned == "softmax" else scores
    else:
        probabilities = scores.sigmoid() if output_type == "sigmoid" else scores.softmax(dim=1)
    if split.mirrored:
        logits = torch.cat([-logits, logits], dim=1)
        probabilities = torch.cat([1 - probabilities, probabilities], dim=1)
    return ReferenceOutputs(logits, probabilities, has_logits=bool(final_call or not returned))
