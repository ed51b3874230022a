"""A nonlinear head in OpenVINO, without torch: its pruning and its forward and backward passes."""

import math
from typing import NamedTuple

import numpy as np

from conceptserve.core.arrays import Array, Pixels
from conceptserve.engines.base import GradOutputs, HeadOutputs
from conceptserve.engines.openvino import compilation, nodes
from conceptserve.engines.openvino.bindings import NodeFactory, ops, ov
from conceptserve.engines.openvino.compilation import CompiledGraph, compile_lazily, join_batches
from conceptserve.engines.openvino.head_gradient import derive_backward_graph
from conceptserve.engines.openvino.nodes import Value, get_shape, reshape_node
from conceptserve.models.spec import ModelSpec

_SELECTION_OPS = ("Gather", "Slice", "StridedSlice", "Split", "VariadicSplit")
_ACTIVATION_OPS = ("Gelu", "Relu", "Sigmoid", "Swish", "Tanh")
_ELEMENTWISE_OPS = ("Add", "Subtract", "Multiply", "Divide", *_ACTIVATION_OPS)


class GraphHead:
    """Computes logits and gradients from the layer's output, in float32 on one core per thread.

    `model` is a converted `FeatureExtractor`, whose outputs begin with the logits and the layer.
    Up to `streams` threads run it concurrently. With `pad`, short batches are padded.
    """

    def __init__(self, model: ov.Model, spec: ModelSpec, streams: int, pad: bool) -> None:
        self._model, self._spec, self._streams, self._pad = model, spec, streams, pad
        self._get_passes = compile_lazily(self._compile_passes)

    def __call__(
        self, pixels: Pixels, layer_output: Array, grad_outputs: GradOutputs | None
    ) -> HeadOutputs:
        layer, count = self._spec.split.layer, len(layer_output)
        batches = compilation.split_fixed_batches(layer_output, self._pad)
        passes = [self._get_passes(len(batch)) for batch in batches]
        results = [forward(batch) for (forward, _), batch in zip(passes, batches, strict=True)]
        logits = join_batches([result[0] for result in results], count)
        features = layer.as_grid(layer_output).copy()
        if grad_outputs is None:
            return logits, features, None
        weights = compilation.split_fixed_batches(grad_outputs(logits), self._pad)
        steps = zip(passes, weights, results, strict=True)
        outputs = [backward(weight, *saved)[0] for (_, backward), weight, (_, *saved) in steps]
        gradients = join_batches(outputs, count)
        if layer.layout == "tokens" and gradients.shape[1] == 1:
            return logits, features, gradients[:, None]
        return logits, features, layer.as_grid(gradients).copy()

    def _compile_passes(self, batch_size: int) -> tuple[CompiledGraph, CompiledGraph]:
        model = self._model.clone()
        model.reshape([batch_size, *self._spec.preprocessing.shape])
        nodes.fold_constants(model)
        logits, layer_output = model.results[0], model.results[1].input_value(0)
        parameter = ops.parameter(get_shape(layer_output), ov.Type.f32)
        layer_output.replace(parameter.output(0))
        prune_head(head := ov.Model([logits], [parameter]))
        graphs = derive_backward_graph(head, self._spec.split.hold_norms)
        forward, backward = (CompiledGraph(graph, "float32", self._streams, 1) for graph in graphs)
        return forward, backward


class _AxisSelection(NamedTuple):
    axis: int
    indices: tuple[int, ...]


def prune_head(model: ov.Model) -> None:
    """Rewrite a `model` of static shapes in place, to compute only what reaches the logits.

    A vision transformer classifies by its class token alone. Moving that selection towards the
    input leaves one row of the last block's attention and MLP, and only keys and values in full.
    Afterwards attention is decomposed into products, and each selection is a Gather along one axis.
    """
    for node in model.get_ordered_ops():
        if node.get_type_name() == "ScaledDotProductAttention":
            node.output(0).replace(_decompose_attention(node).output(0))
    selector = _SelectionBuilder()
    for node in model.get_ordered_ops():
        if node.get_type_name() in _SELECTION_OPS:
            source, source_indices = node.input_value(0), _trace_source_indices(node)
            for output, flat_indices in zip(node.outputs(), source_indices, strict=True):
                if (selection := _find_axis_selection(flat_indices, get_shape(source))) is None:
                    raise ValueError(f"its {node.get_type_name()} selects along several axes")
                selected = reshape_node(selector(source, selection), get_shape(output))
                output.replace(_get_output(selected))
    nodes.fold_constants(model)


def _decompose_attention(node: ov.Node) -> ov.Node:
    if node.get_attributes()["causal"]:
        raise ValueError("its attention is causal")
    queries, keys, values, *optional = node.input_values()
    head_size = get_shape(queries)[-1]
    scale = optional[1] if len(optional) > 1 else nodes.as_float32(head_size**-0.5)
    scores = ops.matmul(ops.multiply(queries, scale), keys, False, True)
    if optional and get_shape(optional[0]):  # A scalar means no mask.
        scores = ops.add(scores, optional[0])
    return ops.matmul(ops.softmax(scores, -1), values, False, False)


def _trace_source_indices(node: ov.Node) -> list[Array]:
    """Return, for each output of `node`, the flat input index of each of its values."""
    shape = get_shape(node.input_value(0))
    indices = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    arguments = [nodes.get_constant_input(node, i) for i in range(1, node.get_input_size())]
    inputs = [ov.Tensor(np.array(value)) for value in (indices, *arguments)]
    outputs = [ov.Tensor(ov.Type.i32, value.shape) for value in node.outputs()]
    if not node.evaluate(outputs, inputs):
        raise ValueError(f"its {node.get_type_name()} cannot be evaluated")
    return [value.data.copy() for value in outputs]


def _find_axis_selection(flat_indices: Array, shape: list[int]) -> _AxisSelection | None:
    """Return the single-axis selection of `shape` that yields `flat_indices` in order, if any."""
    source_indices = np.arange(math.prod(shape)).reshape(shape)
    for axis, coordinates in enumerate(np.unravel_index(flat_indices.ravel(), shape)):
        indices = np.flatnonzero(np.bincount(coordinates))
        if np.array_equal(source_indices.take(indices, axis).ravel(), flat_indices.ravel()):
            return _AxisSelection(axis, tuple(indices.tolist()))
    return None


class _SelectionBuilder:
    """Builds the nodes that compute a selection of a tensor, without computing the rest of it."""

    def __init__(self) -> None:
        self._cache: dict[tuple[str, int, _AxisSelection], ov.Output] = {}
        self._factory = NodeFactory("opset13")

    def __call__(self, value: ov.Output, selection: _AxisSelection | None) -> ov.Output:
        if selection is None or len(selection.indices) == get_shape(value)[selection.axis]:
            return value
        key = value.get_node().get_name(), value.get_index(), selection
        if key not in self._cache:
            self._cache[key] = _get_output(self._build(value, selection))
        return self._cache[key]

    def _build(self, value: ov.Output, selection: _AxisSelection) -> Value:
        node, shape, (axis, indices) = value.get_node(), get_shape(value), selection
        if node.get_type_name() in nodes.RESHAPE_OPS:
            flat_indices = np.arange(math.prod(shape)).reshape(shape).take(indices, axis)
            source = node.input_value(0)
            if source_selection := _find_axis_selection(flat_indices, get_shape(source)):
                return reshape_node(self(source, source_selection), list(flat_indices.shape))
        elif axes := _map_axis_to_inputs(node, axis):
            selections = (None if a is None else _AxisSelection(a, indices) for a in axes)
            inputs = list(map(self, node.input_values(), selections))
            return self._factory.create(node.get_type_name(), inputs, node.get_attributes())
        return nodes.gather_node(value, indices, axis)


def _map_axis_to_inputs(node: ov.Node, axis: int) -> list[int | None] | None:
    """Return each input's axis that maps to output `axis`, with None for an input needed in full.

    Return None if the operation is unknown, or mixes the values along `axis`.
    """
    op_type, attributes = node.get_type_name(), node.get_attributes()
    shapes = [get_shape(value) for value in node.input_values()]
    rank = len(node.output(0).shape)

    def map_broadcast_axis(shape: list[int]) -> int | None:
        input_axis = axis - rank + len(shape)
        return input_axis if input_axis >= 0 and shape[input_axis] > 1 else None

    if op_type in _ELEMENTWISE_OPS:
        return list(map(map_broadcast_axis, shapes))
    if op_type == "Transpose":
        return [int(nodes.get_constant_input(node, 1)[axis]), None]
    if op_type == "MVN" and axis not in nodes.get_reduction_axes(node):
        return [axis, None]
    if op_type == "Softmax" and axis != attributes["axis"] % rank:
        return [axis]
    if op_type == "MatMul" and min(map(len, shapes)) > 1:
        if axis == rank - 2:
            return [len(shapes[0]) - (1 if attributes["transpose_a"] else 2), None]
        if axis == rank - 1:
            return [None, len(shapes[1]) - (2 if attributes["transpose_b"] else 1)]
        return list(map(map_broadcast_axis, shapes))
    return None


def _get_output(value: Value) -> ov.Output:
    return value if isinstance(value, ov.Output) else value.output(0)
