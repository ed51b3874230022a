"""Rewrites a large dense layer by one level of Strassen's method (1969).

A product of two matrices of 2×2 blocks then takes seven products of blocks instead of eight. The
sums of the weights' blocks are made once, so the layer holds 1.75 times its weights.
"""

import math

import numpy as np

from conceptserve.engines import hardware
from conceptserve.engines.openvino import nodes
from conceptserve.engines.openvino.bindings import ops, ov
from conceptserve.engines.openvino.nodes import CellTable, as_float32, get_shape, reshape_node

# In a smaller layer, the sums cost as much as the product saves.
_MIN_ROWS, _MIN_CHANNELS, _MIN_WEIGHTS = 192, 384, 500_000
# OpenVINO stores the sums twice, unpacked and packed, but the original weights only once.
_ADDED_BYTES_PER_WEIGHT = 10
_MAX_ADDED_BYTES = 2**30
_MEMORY_FRACTION = 1 / 8


def compute_weight_budget() -> int:
    """Return how many weights may be rewritten, allowing for one copy of the model per core."""
    available_bytes = _MEMORY_FRACTION * hardware.get_memory_bytes() / hardware.count_cpus()
    return int(min(available_bytes, _MAX_ADDED_BYTES) / _ADDED_BYTES_PER_WEIGHT)


def can_rewrite(node: ov.Node, batch_size: int) -> bool:
    """Return whether `node` is a dense layer on `(batch, ..., channels)` that would run faster."""
    if node.get_type_name() != "MatMul" or not nodes.is_constant(node.input_value(1)):
        return False
    input_shape, weight_shape = map(get_shape, node.input_values())
    return (
        node.get_attributes() == {"transpose_a": False, "transpose_b": True}
        # Single images have separate graphs, each of which would store the larger weights too.
        and input_shape[0] == batch_size > 1
        and math.prod(input_shape[:-1]) >= _MIN_ROWS
        and len(weight_shape) == 2
        and math.prod(weight_shape) >= _MIN_WEIGHTS
        and all(length >= _MIN_CHANNELS and length % 2 == 0 for length in weight_shape)
    )


def build_product(node: ov.Node) -> nodes.Value:
    """Build the nodes that compute the output of the dense layer `node`."""
    batch_size, *grid, channels = get_shape(node.input_value(0))
    cell_count = math.prod(grid)
    half = math.ceil(cell_count / 2)
    # The blocks are halves of each image's cells, so that no image affects another's rounding.
    block_row, block_column, image, offset = np.ogrid[:2, :2, :batch_size, :half]
    cell = block_row * half + offset
    inputs = reshape_node(node.input_value(0), [batch_size, cell_count, 2, channels // 2])
    halves = CellTable.from_images(inputs)
    rows = (image * cell_count + cell) * 2 + block_column
    padded = halves.gather_rows(np.where(cell < cell_count, rows, halves.row_count))
    a11, a12, a21, a22 = ops.split(padded, nodes.as_int32(0), 4).outputs()
    weights = nodes.get_constant_input(node, 1)
    (b11, b21), (b12, b22) = (np.hsplit(block, 2) for block in np.vsplit(weights, 2))

    add, subtract = ops.add, ops.subtract
    factors = [
        (add(a11, a22), b11 + b22),
        (add(a21, a22), b11),
        (a11, b12 - b22),
        (a22, b21 - b11),
        (add(a11, a12), b22),
        (subtract(a21, a11), b11 + b12),
        (subtract(a12, a22), b21 + b22),
    ]
    m1, m2, m3, m4, m5, m6, m7 = (ops.matmul(a, as_float32(b), False, True) for a, b in factors)
    c11, c22 = add(subtract(add(m1, m4), m5), m7), add(add(subtract(m1, m2), m3), m6)
    blocks = ops.concat([c11, add(m3, m5), add(m2, m4), c22], 0)

    image, cell, block_column = np.ogrid[:batch_size, :cell_count, :2]
    rows = ((cell // half * 2 + block_column) * batch_size + image) * half + cell % half
    return reshape_node(nodes.gather_node(blocks, rows.ravel(), 0), get_shape(node))
