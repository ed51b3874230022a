"""Fusing the layer norms that ONNX files decompose into nine operators, as before opset 17.

Only a fused norm can have its scale held constant in gradients. Without that, the contributions
in a transformer sum to zero.
"""

from collections import Counter
from typing import Any

import numpy as np
import onnx

from conceptserve.core.arrays import Array

# Each takes the output of the one before. The Div also takes the Sub's.
_LAYER_NORM_PATTERN = ["ReduceMean", "Sub", "Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul", "Add"]


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}


def fuse_layer_norms(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes of `graph`, with each decomposed layer norm as one LayerNormalization."""
    nodes = list(graph.node)
    constants = {item.name: item for item in graph.initializer}
    for node in nodes:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
    use_counts = Counter(name for node in nodes for name in node.input)
    use_counts.update(output.name for output in graph.output)
    computed = [node for node in nodes if node.output[0] not in constants]
    replacements: dict[str, onnx.NodeProto | None] = {}
    for start in range(len(computed)):
        window = computed[start : start + len(_LAYER_NORM_PATTERN)]
        is_match = [node.op_type for node in window] == _LAYER_NORM_PATTERN
        if is_match and (norm := _match_layer_norm(window, constants, use_counts)):
            replacements |= {node.output[0]: None for node in window} | {norm.output[0]: norm}
    return [fused for node in nodes if (fused := replacements.get(node.output[0], node))]


def _match_layer_norm(
    nodes: list[onnx.NodeProto], constants: dict[str, onnx.TensorProto], use_counts: Counter[str]
) -> onnx.NodeProto | None:
    """Return a node equivalent to `nodes`, if they are a layer norm over the last axis."""
    mean, centered, squares, variance, padded, _, divided, scaled, shifted = nodes
    outputs = [node.output[0] for node in nodes]
    expected_inputs = [
        (centered, [mean.input[0], outputs[0]]),
        (divided, [outputs[1], outputs[5]]),
        *((nodes[i], [outputs[i - 1]]) for i in (2, 3, 4, 5, 7, 8)),
    ]

    def get_constant(node: onnx.NodeProto) -> Array:
        constant = constants.get(node.input[-1])
        return np.zeros(0) if constant is None else onnx.numpy_helper.to_array(constant)

    def is_over_last_axis(node: onnx.NodeProto) -> bool:
        attributes = read_attributes(node)
        # From opset 18, the axes are an input.
        axes = attributes.get("axes") or get_constant(node).tolist()
        return axes == [-1] and bool(attributes.get("keepdims", 1))

    exponent, epsilon, weight, bias = map(get_constant, (squares, padded, scaled, shifted))
    if not (
        all(node.input[: len(inputs)] == inputs for node, inputs in expected_inputs)
        and [use_counts[name] for name in outputs[:-1]] == [1, 2, 1, 1, 1, 1, 1, 1]
        and all(map(is_over_last_axis, (mean, variance)))
        and exponent.tolist() == 2
        and epsilon.size == 1
        and weight.shape == bias.shape == (max(weight.size, 2),)
    ):
        return None
    inputs = [mean.input[0], scaled.input[1], shifted.input[1]]
    return onnx.helper.make_node(
        "LayerNormalization", inputs, outputs[-1:], shifted.name, epsilon=epsilon.item()
    )
