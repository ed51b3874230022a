"""A model's architecture as data: a list of PyTorch operations, and the module that runs it.

A bundle stores the graph with its weights, so it needs none of the code that built the model.
A graph may come from an untrusted bundle, so it can call only the operations allowlisted here.
"""

import base64
import operator
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, Literal

import safetensors.torch
import torch
from pydantic import ConfigDict, JsonValue
from torch import Tensor, nn

from conceptserve.core.records import Record

INPUT_NAME = "input"
"""The name of the value that holds the normalized images."""
MARK_OP = "mark"
"""An operation that passes a value through the submodule that it names, to trigger its hooks."""
LAYER_NORM_OP = "layer_norm_module"
"""A layer norm that runs as `nn.LayerNorm`, so that `Split.hold_norms` applies to it."""

_ALLOWED_ATEN_OPS = """
    _convolution _upsample_bicubic2d_aa _upsample_bilinear2d_aa adaptive_avg_pool1d
    adaptive_avg_pool2d adaptive_max_pool2d addmm alias all amax amin any argmax avg_pool1d
    avg_pool2d baddbmm batch_norm bmm cat chunk clone concat contiguous conv1d conv2d
    conv_transpose2d copy cosine_similarity cumsum detach dropout einsum embedding expand_as
    feature_dropout fill flatten flip full_like gather gelu glu group_norm hardsigmoid hardswish
    hardtanh im2col index index_select instance_norm layer_norm leaky_relu lift_fresh_copy
    linalg_vector_norm linear log_softmax masked_fill matmul max max_pool1d max_pool2d
    max_pool2d_with_indices mean meshgrid min mish mm movedim narrow norm numpy_T ones_like pad
    permute pixel_shuffle pixel_unshuffle prelu relu6 reshape_as rms_norm roll
    scaled_dot_product_attention select slice softmax softplus split split_with_sizes squeeze stack
    std sum swapaxes t to transpose type_as unbind unfold unsqueeze upsample_bicubic2d
    upsample_bilinear2d upsample_nearest2d var var_mean view_as where zeros_like
"""
_ALLOWED_PYTHON_OPS = {
    # A trace keeps the batch size dynamic only if sizes pass through these methods and functions.
    "method": ("size", "view", "reshape", "expand", "repeat", "unflatten", "new_zeros", "new_ones"),
    "torch": ("arange", "zeros", "ones", "full"),
    "operator": ("getitem", "add", "sub", "mul", "floordiv"),
}
_DTYPE_NAMES = ("float32", "float64", "int64", "int32", "uint8", "bool")
_DTYPES = {f"torch.{name}": getattr(torch, name) for name in _DTYPE_NAMES}


class GraphNode(Record):
    """One operation.

    An argument is a JSON value, or an object with one key: `value` names the result of an earlier
    node, `weight` a weight or a constant, `dtype` a type, and `device` the images' device.
    """

    model_config = ConfigDict(allow_inf_nan=True, ser_json_inf_nan="constants")

    name: str
    op: str
    args: list[JsonValue] = []
    kwargs: dict[str, JsonValue] = {}


class Graph(Record):
    """The operations from normalized images to class scores."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    version: Literal[1] = 1
    nodes: list[GraphNode]
    outputs: dict[str, str]
    """The node that gives each output."""
    constants: str = ""
    """The tensors that are not in the state dict, as a safetensors file in Base64."""


def pack_constants(constants: Mapping[str, Tensor]) -> str:
    """Encode `constants` as the value of `Graph.constants`."""
    copies = {name: value.detach().contiguous().clone() for name, value in constants.items()}
    return base64.b64encode(safetensors.torch.save(copies)).decode()


@cache
def resolve_operation(name: str) -> Any:
    """Look up `name`: "aten.NAME[.OVERLOAD]", "method.NAME", "torch.NAME" or "operator.NAME"."""
    kind, _, target = name.partition(".")
    if target in _ALLOWED_PYTHON_OPS.get(kind, ()):
        module = torch if kind == "torch" else operator
        return partial(_call_method, target) if kind == "method" else getattr(module, target)
    base_name, _, overload = target.partition(".")
    # A trailing underscore marks the in-place variant.
    packet = getattr(torch.ops.aten, base_name.removesuffix("_"), None) if kind == "aten" else None
    if isinstance(packet, torch._ops.OpOverloadPacket):
        tags = (tag for variant in packet.overloads() for tag in getattr(packet, variant).tags)
        if packet.__name__ in _ALLOWED_ATEN_OPS.split() or torch.Tag.pointwise in tags:
            operation = getattr(torch.ops.aten, base_name)
            if not overload or overload in operation.overloads():
                return getattr(operation, overload) if overload else operation
    raise ValueError(f"the operation {name} is not supported")


def to_graph_op_name(aten_name: str) -> str:
    """Return the `GraphNode.op` for `aten_name`, an ATen operation such as "view.default"."""
    base_name = aten_name.partition(".")[0]
    base_name = {"sym_size": "size", "_unsafe_view": "reshape"}.get(base_name, base_name)
    for kind in ("torch", "method"):
        if base_name in _ALLOWED_PYTHON_OPS[kind]:
            return f"{kind}.{base_name}"
    return f"aten.{aten_name}"


def resolve_argument(
    argument: JsonValue, values: Mapping[str, Any], get_weight: Callable[[str], object]
) -> object:
    """Resolve the references in `argument`. `values` holds the input and the earlier results."""
    match argument:
        case list():
            return [resolve_argument(item, values, get_weight) for item in argument]
        case {"value": str(name)}:
            return values[name]
        case {"weight": str(name)}:
            return get_weight(name)
        case {"dtype": str(name)}:
            return _DTYPES[name]
        case {"device": _}:
            return values[INPUT_NAME].device
    return argument


def _call_method(name: str, tensor: Tensor, *args: object, **kwargs: object) -> object:
    return getattr(tensor, name)(*args, **kwargs)


class _PlaceholderModule(nn.Identity):
    """Holds the name and the weights of an original submodule."""

    # `find_split` ignores a module that returns its input, unless it has this attribute.
    inplace = False


class GraphModel(nn.Module):
    """Runs a graph. Its state dict and its marked submodules have the original's names.

    Raises:
        ValueError: The graph has an operation that is not supported.
    """

    def __init__(self, graph: Graph, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._graph, self._norms = graph, nn.ModuleDict()
        self._tensor_locations: dict[str, tuple[Mapping[str, Tensor | None], str]] = {}
        for name, value in state.items():
            path, _, leaf = name.rpartition(".")
            owner = self._ensure_submodule(path)
            owner.register_parameter(leaf, nn.Parameter(value, requires_grad=False))
            self._tensor_locations[name] = owner._parameters, leaf
        packed = base64.b64decode(graph.constants)
        constants = safetensors.torch.load(packed) if packed else {}
        for index, (name, value) in enumerate(constants.items()):
            self.register_buffer(leaf := f"_constant_{index}", value, persistent=False)
            self._tensor_locations[name] = self._buffers, leaf
        last_use: dict[str, int] = {}
        for index, node in enumerate(graph.nodes):
            if node.op == MARK_OP:
                self._ensure_submodule(str(node.args[1]))
            elif node.op == LAYER_NORM_OP:
                shape, epsilon = node.args[1], node.args[4]
                self._norms[str(index)] = nn.LayerNorm(shape, epsilon, False)  # type: ignore[arg-type]
            else:
                resolve_operation(node.op)
            references = _list_value_references([*node.args, *node.kwargs.values()])
            last_use |= dict.fromkeys(references, index)
        self._values_to_free: list[list[str]] = [[] for _ in graph.nodes]
        for name in last_use.keys() - {INPUT_NAME, *graph.outputs.values()}:
            self._values_to_free[last_use[name]].append(name)

    def serialize_graph(self) -> str:
        return self._graph.model_dump_json()

    def forward(self, images: Tensor) -> object:
        values: dict[str, object] = {INPUT_NAME: images}
        resolve = partial(resolve_argument, values=values, get_weight=self._get_weight)
        for index, node in enumerate(self._graph.nodes):
            args = [resolve(arg) for arg in node.args]
            if node.op == MARK_OP:
                result = self.get_submodule(str(args[1]))(args[0])
            elif node.op == LAYER_NORM_OP:
                result = self._norms[str(index)](args[0])
                result = result if args[2] is None else result * args[2]
                result = result if args[3] is None else result + args[3]
            else:
                kwargs = {key: resolve(arg) for key, arg in node.kwargs.items()}
                result = resolve_operation(node.op)(*args, **kwargs)
            values[node.name] = result
            for name in self._values_to_free[index]:
                del values[name]
        outputs = {key: values[name] for key, name in self._graph.outputs.items()}
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    def _get_weight(self, name: str) -> Tensor | None:
        table, leaf = self._tensor_locations[name]
        return table[leaf]

    def _ensure_submodule(self, path: str) -> nn.Module:
        module: nn.Module = self
        for part in filter(None, path.split(".")):
            if part not in module._modules:
                module.add_module(part, _PlaceholderModule())
            module = module.get_submodule(part)
        return module


def _list_value_references(argument: JsonValue) -> list[str]:
    if isinstance(argument, list):
        return [name for item in argument for name in _list_value_references(item)]
    return [str(argument["value"])] if isinstance(argument, dict) and "value" in argument else []
