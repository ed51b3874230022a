"""Intercepting a forward pass, to replace a layer's output or to change the gradients."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from conceptserve.core.errors import ModelError
from conceptserve.models.spec import Layer, Split

Hook = Callable[[nn.Module, tuple[Any, ...], Any], Any]

_DETACH_FUNCTIONS = (Tensor.detach, Tensor.detach_, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


@contextmanager
def register_hooks(hooks: Iterable[tuple[nn.Module, Hook]]) -> Iterator[None]:
    """Register each (module, forward hook) pair of `hooks` for the duration of a `with` block."""
    with ExitStack() as stack:
        for module, hook in hooks:
            stack.enter_context(module.register_forward_hook(hook))
        yield


def replace_layer_outputs(
    model: nn.Module, layers: Sequence[Layer], replace: Callable[[Layer, Tensor], Tensor]
) -> AbstractContextManager[None]:
    """Send each layer's output through `replace`, for one forward pass in a `with` block."""
    call_counts = Counter[str]()
    layers_by_call = {(layer.name, layer.call_index): layer for layer in layers}

    def replace_output(name: str, module: nn.Module, inputs: Any, output: Any) -> Any:
        layer = layers_by_call.get((name, call_counts[name]))
        call_counts[name] += 1
        return output if layer is None else replace(layer, output)

    names = dict.fromkeys(layer.name for layer in layers)
    hooks = [(get_submodule(model, name), partial(replace_output, name)) for name in names]
    return register_hooks(hooks)


def get_submodule(model: nn.Module, name: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError:
        raise ModelError(f"The model has no module {name!r}.") from None


def stop_gradient(tensor: Tensor) -> Tensor:
    """Detach `tensor`, even under `ForceGradients`."""
    detached: Tensor = torch.ops.aten.detach.default(tensor)
    return detached


class ForceGradients(TorchFunctionMode):
    """Overrides `no_grad`, `inference_mode`, `detach` and `.data`. No value changes."""

    def __init__(self) -> None:
        super().__init__()
        self.has_overridden = False
        """Whether the model would otherwise have dropped a gradient."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, is_detach = getattr(func, "__name__", ""), func in _DETACH_FUNCTIONS
        if name == "_set_grad_enabled":
            return func(*args, **(kwargs or {}))
        if is_detach or not torch.is_grad_enabled():
            self.has_overridden |= any(getattr(arg, "requires_grad", False) for arg in args)
        if is_detach:
            return args[0]
        if name in ("numpy", "__array__"):
            args = (args[0].detach(), *args[1:])
        with torch.inference_mode(False), torch.enable_grad():
            return func(*args, **(kwargs or {}))


def create_norm_hooks(model: nn.Module, split: Split) -> list[tuple[nn.Module, Hook]]:
    """Return hooks that hold each layer norm's scale constant in gradients, if `split` says so."""
    norms = [module for module in model.modules() if isinstance(module, nn.LayerNorm)]
    return [(module, _detach_norm_scale) for module in norms] if split.hold_norms else []


def _detach_norm_scale(norm: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
    """Return `output` unchanged in value, but differentiated as if the divisor were constant.

    A layer norm is invariant to the scale of its input, so with the plain gradient the
    contributions of an image's features sum to zero (Ali et al. 2022, the LN-rule).
    """
    assert isinstance(norm, nn.LayerNorm)
    value, shape = inputs[0], norm.normalized_shape
    if not value.requires_grad or len(shape) != 1:
        return output
    # A subclass, such as ConvNeXt's, may normalize axis 1. If the shape matches both axes, the
    # output decides. torch.where selects the axis, since a CUDA graph cannot branch on values.
    candidate_axes = dict.fromkeys((value.ndim - 1, 1))
    axes = [axis for axis in candidate_axes if value.shape[axis : axis + 1] == shape]
    if not axes:
        return output
    candidates = [_compute_detached_output(norm, value, output, axis) for axis in axes]
    (first, first_error), (last, last_error) = candidates[0], candidates[-1]
    return first if len(axes) == 1 else torch.where(first_error <= last_error, first, last)


def _compute_detached_output(
    norm: nn.LayerNorm, value: Tensor, output: Tensor, axis: int
) -> tuple[Tensor, Tensor]:
    """Return `output` with its scale held along `axis`, and its distance from a norm over it."""
    variance, mean = torch.var_mean(value, axis, correction=0, keepdim=True)
    scale = (variance + norm.eps).sqrt()
    shape = (-1, *[1] * (value.ndim - axis - 1))
    unshifted = stop_gradient(output if norm.bias is None else output - norm.bias.view(shape))
    expected = (value - mean) / scale * (1 if norm.weight is None else norm.weight.view(shape))
    error = stop_gradient(expected - unshifted).abs().sum()
    return output + unshifted * (scale / stop_gradient(scale) - 1), error
