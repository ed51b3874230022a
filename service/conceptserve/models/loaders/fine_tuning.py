"""Inferring the class count, the channel count and any replaced head from fine-tuned weights."""

import re
from collections.abc import Callable, Sequence
from typing import get_args

from torch import Tensor, nn

from conceptserve.core.errors import ModelError
from conceptserve.models.loaders.weights import StateDict, match_state_keys
from conceptserve.models.spec import Architecture, HeadLayer

PROBE_CLASS_COUNT = 997
"""A probe is built with this many classes. No other layer has that width, so it marks the head."""

_PARAMETERLESS_LAYERS: dict[str, Callable[[], nn.Module]] = {
    "dropout": nn.Dropout,
    "flatten": nn.Flatten,
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "hardswish": nn.Hardswish,
    "tanh": nn.Tanh,
}


def infer_architecture(
    architecture: Architecture, probe: nn.Module, state: StateDict, head: Sequence[HeadLayer]
) -> Architecture:
    """Return `architecture` with the classes, the input channels and the head that `state` has.

    `probe` is an instance of `architecture` with `PROBE_CLASS_COUNT` classes. `head` is the layers
    of a replaced head, if the user listed them.
    """
    state, output_layer = match_state_keys(state, probe), _find_output_layer(probe)
    matrices = [key for key, value in probe.state_dict().items() if value.ndim > 1 and key in state]
    if not matrices:
        return architecture
    if path := find_replaced_head(probe, state):
        head = head or _infer_head_layers(path, state)
        build_head(path, head, state)  # Raises ModelError if `head` does not fit `state`.
        linear_indices = (index for index, kind in enumerate(head) if kind == "linear")
        output_layer = f"{path}.{max(linear_indices, default=0)}"
    elif head:
        raise ModelError("--head is for a head that was replaced, and these weights have none.")
    output_weights = state.get(f"{output_layer}.weight" if output_layer else matrices[-1])
    if output_weights is None:
        raise ModelError(
            f"The weights have no {output_layer}.weight, so they are not those of "
            f"{architecture.name} as a classifier. If they have a head of your own, give --model "
            "MODULE:FACTORY."
        )
    first_kernel = next((state[name] for name in matrices if state[name].ndim == 4), None)
    channels = 1 if first_kernel is not None and first_kernel.shape[1] == 1 else 3
    inferred = {"outputs": len(output_weights), "channels": channels, "head": tuple(head)}
    return architecture.model_copy(update=inferred | {"revision": None})


def _find_output_layer(probe: nn.Module) -> str:
    """Return the name of the last layer with `PROBE_CLASS_COUNT` outputs, or "" if it has none."""
    for name, module in reversed(list(probe.named_modules())):
        weight = getattr(module, "weight", None)
        if isinstance(weight, Tensor) and weight.shape[:1] == (PROBE_CLASS_COUNT,):
            return str(name)
    return ""


def find_replaced_head(probe: nn.Module, state: StateDict) -> str | None:
    """Return the name of the module that `state` has replaced with a Sequential, if any.

    The head is the output layer of `probe`, or a module around it.
    """
    output_layer = _find_output_layer(probe)
    parts = output_layer.split(".")
    for path in (".".join(parts[:end]) for end in range(len(parts), 0, -1)):
        if layers := _group_layer_states(path, state):
            saved = {f"{path}.{i}.{key}": layers[i][key] for i in layers for key in layers[i]}
            expected = {k: v for k, v in probe.state_dict().items() if k.startswith(f"{path}.")}
            is_unchanged = saved.keys() == expected.keys() and all(
                value.shape == expected[name].shape or name.startswith(f"{output_layer}.")
                for name, value in saved.items()
            )
            return None if is_unchanged else path
    return None


def _infer_head_layers(path: str, state: StateDict) -> tuple[HeadLayer, ...]:
    """Return the layers of the head at `path`, or raise ModelError if `state` is ambiguous."""
    layers = _group_layer_states(path, state)
    kinds = [_infer_layer_kind(layers[i]) if i in layers else None for i in range(max(layers) + 1)]
    # A leading layer without weights is assumed to be dropout. A later one could be any kind.
    if None in kinds[min(layers) :]:
        listing = ",".join(kind or "?" for kind in kinds)
        raise ModelError(
            f"The weights replace {path} with the layers {listing}. Those marked ? have no "
            f"weights, so the file does not say what they are. Add --head {listing} with each ? "
            f"as one of: {', '.join(_PARAMETERLESS_LAYERS)}."
        )
    return tuple(kind or "dropout" for kind in kinds)


def build_head(path: str, kinds: Sequence[str], state: StateDict) -> nn.Sequential:
    """Return a Sequential of the layers `kinds`, sized to match `state` under `path`."""
    layers, modules = _group_layer_states(path, state), []
    expected = {i: kind for i, kind in enumerate(kinds) if kind not in _PARAMETERLESS_LAYERS}
    if expected != (actual := {i: _infer_layer_kind(layers[i]) for i in sorted(layers)}):
        listing = ", ".join(f"{kind} at {index}" for index, kind in actual.items())
        raise ModelError(
            f"--head does not fit the weights of {path}, which have {listing}, counting from 0. "
            f"The kinds of layer are {', '.join(get_args(HeadLayer))}."
        )
    for index, kind in enumerate(kinds):
        if kind in _PARAMETERLESS_LAYERS:
            modules.append(_PARAMETERLESS_LAYERS[kind]())
        elif kind == "linear":
            outputs, inputs = layers[index]["weight"].shape
            modules.append(nn.Linear(inputs, outputs, "bias" in layers[index]))
        else:
            norm = nn.BatchNorm1d if kind == "batch_norm" else nn.LayerNorm
            modules.append(norm(len(layers[index]["weight"])))
    return nn.Sequential(*modules)


def _group_layer_states(path: str, state: StateDict) -> dict[int, StateDict]:
    layers: dict[int, StateDict] = {}
    for name, value in state.items():
        if match := re.fullmatch(rf"{re.escape(path)}\.(\d{{1,2}})\.(\w+)", name):
            layers.setdefault(int(match[1]), {})[match[2]] = value
    return layers


def _infer_layer_kind(layer_state: StateDict) -> HeadLayer:
    weight = layer_state.get("weight")
    if weight is None or weight.ndim > 2 or len(layer_state) == weight.ndim == 1:
        raise ModelError("The head has an unsupported layer: use --model MODULE:FACTORY.")
    if weight.ndim == 2:
        return "linear"
    return "batch_norm" if "running_mean" in layer_state else "layer_norm"
