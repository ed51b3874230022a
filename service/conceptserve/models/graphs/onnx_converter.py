"""Converting an ONNX classifier to a `Graph`, which runs on every engine and has gradients."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx.numpy_helper import to_array
from onnx.reference import ReferenceEvaluator
from pydantic import JsonValue
from torch import Tensor, nn

from conceptserve.core.arrays import Array
from conceptserve.core.errors import ModelError
from conceptserve.models.graphs import graph_model
from conceptserve.models.graphs.graph_model import INPUT_NAME, LAYER_NORM_OP, MARK_OP, GraphModel
from conceptserve.models.graphs.onnx_fusion import fuse_layer_norms, read_attributes

_MIN_OPSET = 7
_STANDARD_DOMAINS = ("", "ai.onnx")
_SAME_NAME_OPS = (
    "Abs Add Div Erf Exp Log Mish Mul Neg Pow Reciprocal Relu Sigmoid Softplus Sqrt Sub Tanh"
)
_RENAMED_OPS = {"HardSwish": "hardswish", "Max": "maximum", "Min": "minimum", "Sum": "add"}
_REDUCTIONS = {"ReduceMean": "mean", "ReduceMax": "amax", "ReduceSum": "sum"}
# These only pool or rearrange, so their outputs are never offered as the layer.
_UNMARKED_OP_PATTERN = re.compile(
    r"Pool|Reduce|Reshape|Flatten|queeze|Transpose|Pad|Identity|Dropout|Cast|Expand"
)
# Each of these changes the result of an Attention node unless it has this value.
_REQUIRED_ATTENTION_ATTRIBUTES = {
    "is_causal": 0,
    "softcap": 0,
    "left_window_size": -1,
    "right_window_size": -1,
}


class OnnxFile:
    """An ONNX model with one input: a batch of images with their channels first or last."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.model = onnx.load(path, format="protobuf")
        except Exception as error:  # protobuf and onnx share no error type.
            raise ModelError(f"Cannot read {path} as ONNX: {error}") from error
        graph = self.model.graph
        constant_names = {item.name for item in graph.initializer}
        inputs = [item for item in graph.input if item.name not in constant_names]
        # Some exporters write -1 for a dynamic axis.
        dims = [item.type.tensor_type.shape.dim for item in inputs]
        shapes = [[dim.dim_value if dim.dim_value > 0 else None for dim in axes] for axes in dims]
        shape = shapes[0] if len(inputs) == 1 else []
        if len(shape) != 4 or not {shape[1], shape[3]} & {1, 3, None}:
            listing = ", ".join(f"{i.name} {s}" for i, s in zip(inputs, shapes, strict=True))
            raise ModelError(
                f"{path} must have one input, a batch of images with 1 or 3 channels first or "
                f"last. It has: {listing or 'none'}."
            )
        self.input = inputs[0]
        if self.input.type.tensor_type.elem_type != onnx.TensorProto.FLOAT:
            raise ModelError(f"The input of {path} is not float32. Export the float32 model.")
        self.batch_size = shape[0]
        if {shape[1], shape[3]} & {1, 3}:
            self.channels_last = shape[1] not in (1, 3)
        else:
            self.channels_last = _has_leading_transpose(graph)
        self.input_size = tuple(shape[1:3] if self.channels_last else shape[2:])

    def convert(self, shape: tuple[int, int, int]) -> GraphModel:
        """Return a model for any batch size, and images of `shape`, (height, width, channels)."""
        height, width, channels = shape
        if self.input_size[0] not in (None, height) or self.input_size[1] not in (None, width):
            raise ModelError(
                f"{self.path} takes images of {self.input_size[0]}×{self.input_size[1]}, but the "
                f"preprocessing gives {height}×{width}. Check --transform or --size."
            )
        example = torch.zeros(self.batch_size or 2, channels, height, width)
        with torch.no_grad():
            return _OnnxConverter(self, example).build_model()


def iter_named_nodes(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.NodeProto]]:
    """Yield each node to convert, with the name of its submodule in the converted model."""
    used_names = set[str]()
    for index, node in enumerate(fuse_layer_norms(graph)):
        name = re.sub(r"\W+", "_", node.name).strip("_") or node.op_type
        is_taken = name in used_names or not node.name or hasattr(nn.Module(), name)
        used_names.add(name := f"{name}_{index}" if is_taken else name)
        yield name, node


def _has_leading_transpose(graph: onnx.GraphProto) -> bool:
    """Return whether the graph moves the last axis to axis 1 before its first convolution."""
    return any(
        node.op_type == "Transpose" and [list(a.ints) for a in node.attribute] == [[0, 3, 1, 2]]
        for node in itertools.takewhile(lambda node: node.op_type != "Conv", graph.node)
    )


def _to_torch_pads(pads: Any) -> Any:
    """Reorder ONNX `pads`, all starts and then all ends, as pairs from the last axis backward."""
    return np.reshape(pads, (2, -1)).T[::-1].ravel().tolist()


class _OnnxConverter:
    """Translates node by node, and runs each on an example to infer its shape.

    Values that depend only on weights and shapes are constant-folded. The first axis of a
    reshaped value is -1, which makes the batch size dynamic even if the file fixed it.
    """

    def __init__(self, file: OnnxFile, example: Tensor) -> None:
        self._file, self._batch_size = file, len(example)
        opsets = [item for item in file.model.opset_import if item.domain in _STANDARD_DOMAINS]
        self._opset = max((opset.version for opset in opsets), default=0)
        self._static_values = {item.name: to_array(item) for item in file.model.graph.initializer}
        self._examples: dict[str, object] = {INPUT_NAME: example}
        self._nodes: list[graph_model.GraphNode] = []
        self._state: dict[str, Tensor] = {}
        self._module_name = ""
        images: JsonValue = {"value": INPUT_NAME}
        if file.channels_last:
            images = self._emit("aten.permute", images, [0, 2, 3, 1])
        self._dynamic_values = {file.input.name: images}

    def build_model(self) -> GraphModel:
        graph, path = self._file.model.graph, self._file.path
        if self._opset < _MIN_OPSET:
            requirement = f"export it with {_MIN_OPSET} or later"
            raise ModelError(f"{path} has opset {self._opset}: {requirement}.")
        for index, (name, node) in enumerate(iter_named_nodes(graph)):
            self._module_name = name
            try:
                self._convert_node(node)
            except Exception as error:  # From PyTorch or from onnx, on a form that is not handled.
                cause = f" in this form ({error})" if str(error) else ""
                raise ModelError(
                    f"{path} has the operator {node.op_type} (node {node.name or index}), which "
                    f"is not supported{cause}. A float32 grid of features, followed by pooling "
                    "and dense layers, is. Export the model without this part, or bake the "
                    "PyTorch model."
                ) from error
        names = [output.name for output in graph.output if output.name in self._dynamic_values]
        outputs = {name: self._dynamic_values[name]["value"] for name in names}  # type: ignore[call-overload,index]
        if not outputs:
            raise ModelError(f"No output of {path} depends on its input.")
        return GraphModel(graph_model.Graph(nodes=self._nodes, outputs=outputs), self._state).eval()

    def _convert_node(self, node: onnx.NodeProto) -> None:
        if node.domain not in _STANDARD_DOMAINS or node.op_type in ("If", "Loop", "Scan"):
            raise NotImplementedError
        inputs = {name: self._static_values.get(name) for name in node.input if name}
        if node.op_type == "Shape" and node.input[0] in self._dynamic_values:
            inputs = {node.input[0]: self._get_example(self._dynamic_values[node.input[0]]).numpy()}
        if all(value is not None for value in inputs.values()):
            self._static_values |= dict(zip(node.output, self._evaluate(node, inputs), strict=True))
            return
        result = self._translate_node(node)
        if node.op_type == "Split":
            for index, name in enumerate(node.output):
                self._dynamic_values[name] = self._emit("operator.getitem", result, index)
            return
        if self._get_example(result).ndim > 2 and not _UNMARKED_OP_PATTERN.search(node.op_type):
            result = self._emit(MARK_OP, result, self._module_name)
        self._dynamic_values[node.output[0]] = result

    def _evaluate(self, node: onnx.NodeProto, inputs: dict[str, Any]) -> list[Array]:
        evaluator = ReferenceEvaluator(node, opsets={"": self._opset})
        return [np.asarray(result) for result in evaluator.run(None, inputs)]

    def _translate_node(self, node: onnx.NodeProto) -> JsonValue:
        """Emit the operations of one node, and return its result."""
        kind, emit = node.op_type, self._emit
        get = read_attributes(node).get

        def get_input(position: int, role: str = "") -> JsonValue:
            if position >= len(node.input) or not (name := node.input[position]):
                return None
            if name in self._dynamic_values:
                return self._dynamic_values[name]
            return self._register_weight(role or f"input{position}", self._static_values[name])

        def get_setting(position: int, attribute: str, default: JsonValue = None) -> Any:
            """Return a setting that is an attribute in older opsets, and an input in newer ones."""
            if position >= len(node.input) or not (name := node.input[position]):
                return get(attribute, default)
            if name not in self._static_values:
                raise ValueError(f"its {attribute} depends on the image")
            return self._static_values[name].tolist()

        x = get_input(0)
        shape = list(self._get_example(x).shape)
        epsilon, keeps_axes = get("epsilon", 1e-5), bool(get("keepdims", 1))
        if kind in _SAME_NAME_OPS.split() or kind in _RENAMED_OPS:
            operands = map(get_input, range(1, len(node.input)))
            return emit(f"aten.{_RENAMED_OPS.get(kind, kind.lower())}", x, *operands)
        if kind in _REDUCTIONS:
            return emit(f"aten.{_REDUCTIONS[kind]}", x, get_setting(1, "axes"), keeps_axes)
        match kind:
            case "Identity" | "Dropout":
                return x
            case "ReduceL2":
                return emit("aten.linalg_vector_norm", x, 2, get_setting(1, "axes"), keeps_axes)
            case "InstanceNormalization":
                return emit("aten.group_norm", x, shape[1], get_input(1), get_input(2), epsilon)
            case "Expand":
                expanded = np.broadcast_shapes(tuple(shape), get_setting(1, "shape"))
                pairs = zip(shape, expanded, strict=True)
                return emit("method.expand", x, [-1 if old == new else new for old, new in pairs])
            case "Attention":
                return self._emit_attention(node, *map(get_input, range(4)))
            case "Cast" if get("to") == onnx.TensorProto.FLOAT:
                return emit("aten.to", x, {"dtype": "torch.float32"})
            case "Conv" | "MaxPool" | "AveragePool":
                return self._emit_windowed_op(node, x, get_input(1, "weight"), get_input(2, "bias"))
            case "GlobalAveragePool" | "GlobalMaxPool":
                return emit("aten.amax" if "Max" in kind else "aten.mean", x, [2, 3], True)
            case "BatchNormalization":
                weights = map(get_input, range(1, 5))
                return emit("aten.batch_norm", x, *weights, False, 0.0, epsilon, True)
            case "LayerNormalization":
                weights = map(get_input, (1, 2))
                return emit(LAYER_NORM_OP, x, [*shape[get("axis", -1) :]], *weights, epsilon)
            case "Gemm" if not get("transA") and get("alpha", 1) == get("beta", 1) == 1:
                matrix = self._static_values[node.input[1]]
                weight = self._register_weight("weight", matrix if get("transB") else matrix.T)
                return emit("aten.linear", x, weight, get_input(2, "bias"))
            case "MatMul" if np.ndim(self._static_values.get(node.input[1], 0)) == 2:
                weight = self._register_weight("weight", self._static_values[node.input[1]].T)
                return emit("aten.linear", x, weight)
            case "MatMul":
                return emit("aten.matmul", x, get_input(1))
            case "Softmax" | "LogSoftmax":
                axis = get("axis", -1 if self._opset >= 13 else 1)
                # Before opset 13 it ran over all the axes from this one on.
                if self._opset < 13 and np.prod(shape[axis:]) != shape[axis]:
                    raise ValueError("it runs over several axes")
                return emit("aten.softmax" if kind == "Softmax" else "aten.log_softmax", x, axis)
            case "Clip":
                return emit("aten.clamp", x, get_setting(1, "min"), get_setting(2, "max"))
            case "LeakyRelu":
                return emit("aten.leaky_relu", x, get("alpha", 0.01))
            case "PRelu":
                negative_part = emit("aten.mul", emit("aten.clamp", x, None, 0.0), get_input(1))
                return emit("aten.add", emit("aten.relu", x), negative_part)
            case "Elu":
                return emit("aten.elu", x, get("alpha", 1.0))
            case "HardSigmoid":
                affine = emit("aten.add", emit("aten.mul", x, get("alpha", 0.2)), get("beta", 0.5))
                return emit("aten.clamp", affine, 0.0, 1.0)
            case "Gelu":
                return emit("aten.gelu", x, approximate=get("approximate", b"none").decode())
            case "Transpose":
                return emit("aten.permute", x, get("perm", [*range(len(shape))][::-1]))
            case "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze":
                arrays = self._static_values | {node.input[0]: self._get_example(x).numpy()}
                (reshaped,) = self._evaluate(node, {key: arrays[key] for key in node.input})
                if reshaped.ndim <= 1:  # Squeezing a fixed batch of one drops its axis.
                    return emit("method.reshape", x, [-1, reshaped.size // self._batch_size])
                return emit("method.reshape", x, [-1, *reshaped.shape[1:]])
            case "Concat":
                parts = [self._expand_to_batch(get_input(i)) for i in range(len(node.input))]
                return emit("aten.cat", parts, get("axis"))
            case "Split":
                axis = get("axis", 0)
                sizes = get_setting(1, "split", -(-shape[axis] // len(node.output)))
                return emit("aten.split", x, sizes, axis)
            case "Gather" if isinstance(index := get_setting(1, "index"), int):
                return emit("aten.select", x, get("axis", 0), index)
            case "Gather":
                # PyTorch's exporter writes the restriding after a channels-last pooling this way.
                indices = np.array(get_setting(1, "index"))
                if np.array_equal(indices.ravel(), np.arange(np.prod(shape))):
                    return emit("method.reshape", x, [-1, *indices.shape[1:]])
            case "Slice":
                starts, ends = get_setting(1, "starts"), get_setting(2, "ends")
                axes = get_setting(3, "axes", [*range(len(starts))])
                steps = get_setting(4, "steps", [1] * len(starts))
                for slice_args in zip(axes, starts, ends, steps, strict=True):
                    x = emit("aten.slice", x, *slice_args)
                return x
            case "Pad" if get("mode", b"constant") == b"constant" and len(node.input) < 4:
                pads = _to_torch_pads(get_setting(1, "pads"))
                return emit("aten.pad", x, pads, "constant", get_setting(2, "value", 0.0))
            case "ArgMax":
                return emit("aten.argmax", x, get("axis", 0), keeps_axes)
        raise NotImplementedError

    def _emit_windowed_op(
        self, node: onnx.NodeProto, x: JsonValue, weight: JsonValue, bias: JsonValue
    ) -> JsonValue:
        """Emit a convolution or a pooling, with its padding."""
        get = read_attributes(node).get
        kernel = get("kernel_shape") or list(self._get_example(weight).shape[2:])
        if len(kernel) != 2:
            raise ValueError("it is not two-dimensional")
        strides, dilations = get("strides", [1, 1]), get("dilations", [1, 1])
        pad_start, pad_end = np.reshape(get("pads", [0] * 4), (2, 2))
        if (auto_pad := get("auto_pad", b"")).startswith(b"SAME"):
            sides = np.array(self._get_example(x).shape[2:])
            extent = (np.array(kernel) - 1) * dilations + 1
            total = np.maximum((-(-sides // strides) - 1) * strides + extent - sides, 0)
            pad_start = total // 2 if auto_pad == b"SAME_UPPER" else total - total // 2
            pad_end = total - pad_start
        counts_padding, ceil = bool(get("count_include_pad")), bool(get("ceil_mode"))
        padding = pad_start.tolist()
        if (pad_start != pad_end).any():
            if node.op_type == "AveragePool" and not counts_padding:
                raise ValueError("its padding is uneven")
            pads = _to_torch_pads([pad_start, pad_end])
            fill = float(np.finfo(np.float32).min) if node.op_type == "MaxPool" else 0.0
            x, padding = self._emit("aten.pad", x, pads, "constant", fill), [0, 0]
        if node.op_type == "Conv":
            settings = strides, padding, dilations, get("group", 1)
            return self._emit("aten.conv2d", x, weight, bias, *settings)
        if node.op_type == "MaxPool":
            return self._emit("aten.max_pool2d", x, kernel, strides, padding, dilations, ceil)
        return self._emit("aten.avg_pool2d", x, kernel, strides, padding, ceil, counts_padding)

    def _emit_attention(self, node: onnx.NodeProto, *inputs: JsonValue) -> JsonValue:
        """Emit a scaled dot-product attention of `inputs`: query, key, value and mask or None.

        The first three are (batch, heads, tokens, width), or (batch, tokens, heads × width).
        """
        emit, attributes = self._emit, read_attributes(node)
        if any(node.input[4:]) or any(node.output[1:]):
            raise ValueError("it has a key-value cache or returns its attention weights")
        for name, required in _REQUIRED_ATTENTION_ATTRIBUTES.items():
            if attributes.get(name, required) != required:
                raise ValueError(f"{name} is {attributes[name]}; expected {required}")
        # A query may be a learned constant, as in attention pooling.
        tensors, mask = [self._expand_to_batch(value) for value in inputs[:3]], inputs[3]
        if is_packed := self._get_example(tensors[0]).ndim == 3:
            head_counts = [attributes[f"{role}_num_heads"] for role in ("q", "kv", "kv")]
            tensors = [
                emit("aten.transpose", emit("method.unflatten", tensor, 2, [head_count, -1]), 1, 2)
                for tensor, head_count in zip(tensors, head_counts, strict=True)
            ]
        is_grouped = len({self._get_example(tensor).shape[1] for tensor in tensors[:2]}) > 1
        options = {"scale": attributes.get("scale"), "enable_gqa": is_grouped}
        result = emit("aten.scaled_dot_product_attention", *tensors, mask, **options)
        if is_packed:
            result = emit("aten.flatten", emit("aten.transpose", result, 1, 2), 2)
        return result

    def _expand_to_batch(self, value: JsonValue) -> JsonValue:
        """Expand `value` to the batch size if it is a constant, such as a class token."""
        if isinstance(value, dict) and (name := value.get("weight")):
            first = self._state[str(name)] = self._state[str(name)][:1]
            batch = self._emit("method.size", {"value": INPUT_NAME}, 0)
            return self._emit("method.expand", value, [batch, *first.shape[1:]])
        return value

    def _register_weight(self, role: str, array: Array) -> JsonValue:
        self._state[name := f"{self._module_name}.{role}"] = torch.from_numpy(array.copy())
        return {"weight": name}

    def _emit(self, op: str, *args: JsonValue, **kwargs: JsonValue) -> JsonValue:
        name = f"v{len(self._nodes)}"
        self._nodes.append(graph_model.GraphNode(name=name, op=op, args=list(args), kwargs=kwargs))
        inputs = [self._resolve(arg) for arg in args]
        if op in (MARK_OP, LAYER_NORM_OP, "aten.to"):  # These keep the shape.
            self._examples[name] = inputs[0]
        else:
            self._examples[name] = graph_model.resolve_operation(op)(*inputs, **kwargs)
        return {"value": name}

    def _resolve(self, argument: JsonValue) -> object:
        return graph_model.resolve_argument(argument, self._examples, self._state.__getitem__)

    def _get_example(self, value: JsonValue) -> Tensor:
        example = self._resolve(value)
        assert isinstance(example, Tensor)
        return example
