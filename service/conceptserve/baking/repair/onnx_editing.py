"""Writing a copy of an ONNX file in which some weights are replaced."""

from collections.abc import Mapping
from pathlib import Path

import onnx
from onnx.numpy_helper import from_array

from conceptserve.core.arrays import Array
from conceptserve.models.graphs.onnx_converter import OnnxFile, iter_named_nodes
from conceptserve.models.graphs.onnx_fusion import read_attributes

_INPUT_POSITIONS = {"weight": 1, "bias": 2}


def edit_onnx_file(source: Path, target: Path, arrays: Mapping[str, Array]) -> None:
    """Copy `source` to `target` with `arrays`, which are keyed like the converted model's state."""
    model = OnnxFile(source).model
    graph, nodes = model.graph, dict(iter_named_nodes(model.graph))
    for key, array in arrays.items():
        module_name, _, role = key.rpartition(".")
        node = nodes[module_name]
        position = _INPUT_POSITIONS.get(role) or int(role.removeprefix("input"))
        is_transposed = node.op_type in ("Gemm", "MatMul") and role == "weight"
        is_transposed &= not read_attributes(node).get("transB")
        _replace_input(graph, node, position, array.T if is_transposed else array)
    onnx.save(model, target, format="protobuf")


def _replace_input(
    graph: onnx.GraphProto, node: onnx.NodeProto, position: int, array: Array
) -> None:
    """Make `array` the value of the input `position` of `node`, and of no other input."""
    name = node.input[position]
    use_count = sum(list(other.input).count(name) for other in graph.node)
    for initializer in graph.initializer if use_count == 1 else ():
        if initializer.name == name:
            initializer.CopyFrom(from_array(array, name))
            return
    # The value is computed, as by a Transpose, or an exporter shares it between equal tensors.
    node.input[position] = f"{node.output[0]}_repaired_{position}"
    graph.initializer.append(from_array(array, node.input[position]))
