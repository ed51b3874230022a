"""Rewrites 3×3 convolutions by Winograd's method (Lavin and Gray 2016).

A 4×4 tile of outputs then takes 36 multiplications for each pair of channels instead of 144, and
a 7×7 one 81 instead of 441. Float32 convolution on a CPU is bound by multiplications, and OpenVINO
has no such kernel for x86, so it is built here from gathers and matrix products. Logits move by
about 1e-4.
"""

import math

import numpy as np

from conceptserve.core.arrays import Array
from conceptserve.engines.openvino import nodes
from conceptserve.engines.openvino.bindings import ops, ov
from conceptserve.engines.openvino.nodes import CellTable, as_float32, reshape_node

# For each tile size, the points at which its polynomials are evaluated. Those for 7 were
# found by a search for the least rounding error.
_INTERPOLATION_POINTS = {
    4: (0, 1, -1, 2, -2),
    7: (-2.8125, -1.125, -0.75, -0.1875, 0.25, 0.625, 1.125, 2),
}
TILE_SIZES = sorted(_INTERPOLATION_POINTS, reverse=True)
"""The supported tile sizes. A larger tile is faster, and has more rounding error."""
# With fewer channels, the transforms cost more than the products save.
_MIN_CHANNELS = 64
# With fewer tiles, reading the larger weights from memory costs as much as the products save.
_MIN_TILES = 16
_MAX_GROUPED_CHANNELS = 128
_UNIT_ATTRIBUTES = ("strides", "dilations", "pads_begin", "pads_end")


def select_tile_size(node: ov.Node, max_tile_size: int) -> int | None:
    """Return the tile size with the fewest multiplications, or None if `node` is ineligible."""
    if node.get_type_name() != "Convolution":
        return None
    kernels, attributes = node.input_value(1).get_node(), node.get_attributes()
    if (
        kernels.get_type_name() != "Constant"
        or list(kernels.shape)[2:] != [3, 3]
        or min(list(kernels.shape)[:2]) < _MIN_CHANNELS
        or attributes["auto_pad"] != "explicit"
        or any(attributes[name] != [1, 1] for name in _UNIT_ATTRIBUTES)
    ):
        return None
    batch_size, _, height, width = node.input_value(0).shape
    sizes = [size for size in _INTERPOLATION_POINTS if size <= max_tile_size]
    counts = {n: batch_size * math.ceil(height / n) * math.ceil(width / n) for n in sizes}
    eligible = [size for size in sizes if counts[size] >= _MIN_TILES]
    return min(eligible, key=lambda size: counts[size] * (size + 2) ** 2, default=None)


def _build_transform_matrices(tile_size: int) -> tuple[Array, Array, Array]:
    """Return the Toom-Cook transforms of an input tile, of a kernel and of an output tile."""
    points = _INTERPOLATION_POINTS[tile_size]

    def build_vandermonde(count: int) -> Array:  # The last row is the point at infinity.
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    inputs = np.linalg.inv(build_vandermonde(tile_size + 2)).T.round(12)
    scales = np.array([[row[np.flatnonzero(row)[-1]]] for row in inputs])
    return inputs / scales, build_vandermonde(3) * scales, build_vandermonde(tile_size).T


def build_convolution(cells: CellTable, kernels: Array, tile_size: int, threads: int) -> CellTable:
    """Convolve `cells` with `(out, in, 3, 3)` `kernels`, in square output tiles of `tile_size`."""
    out_channels, in_channels = kernels.shape[:2]
    batch_size, height, width = cells.rows.shape
    tiles_y, tiles_x = math.ceil(height / tile_size), math.ceil(width / tile_size)
    span = tile_size + 2
    input_matrix, kernel_matrix, output_matrix = _build_transform_matrices(tile_size)
    weights = np.kron(kernel_matrix, kernel_matrix).astype(np.float32) @ kernels.reshape(-1, 9).T
    weights = weights.reshape(span**2, out_channels, in_channels)

    padding = [(0, 0), (1, tile_size), (1, tile_size)]
    padded = np.pad(cells.rows, padding, constant_values=cells.row_count)
    tile_row, tile_column, i, j = np.ogrid[:tiles_y, :tiles_x, :span, :span]
    rows = padded[:, tile_size * tile_row + i, tile_size * tile_column + j].reshape(-1, span**2)
    tile_count = len(rows)

    image, row, column = np.ogrid[:batch_size, :height, :width]
    tile = (image * tiles_y + row // tile_size) * tiles_x + column // tile_size
    offset = row % tile_size * tile_size + column % tile_size
    # One grouped convolution keeps each tile together in the cache, and is one task for several
    # threads to share. But large weights are read faster by separate matrix products.
    if threads > 1 or out_channels <= _MAX_GROUPED_CHANNELS:
        tiles = _transform_tiles(input_matrix, cells.gather_rows(rows), tile_count)
        products = _build_grouped_products(tiles, weights)
        values = _transform_tiles(output_matrix, products, tile_count)
        return CellTable(values, tile * tile_size**2 + offset)
    tiles = _transform_tiles(input_matrix, cells.gather_rows(rows.T))
    values = _transform_tiles(output_matrix, _build_separate_products(tiles, weights))
    return CellTable(reshape_node(values, [-1, out_channels]), offset * tile_count + tile)


def _build_grouped_products(tiles: ov.Node, weights: Array) -> ov.Node:
    """Multiply `(tiles, points, channels)` values by each point's `weights`."""
    points, _, channels = weights.shape
    image = reshape_node(tiles, [1, 1, -1, points * channels])
    planes = nodes.transpose_node(image, nodes.CHANNELS_FIRST)
    kernels = as_float32(weights[..., None, None])
    products = ops.group_convolution(planes, kernels, [1, 1], [0, 0], [0, 0], [1, 1])
    return nodes.transpose_node(products, nodes.CHANNELS_LAST)


def _build_separate_products(tiles: ov.Node, weights: Array) -> ov.Node:
    """Multiply `(points, tiles, channels)` values by each point's `weights`, packed only once."""
    points, _, channels = weights.shape
    slices = ops.split(reshape_node(tiles, [points, -1, channels]), nodes.as_int32(0), points)
    pairs = zip(slices.outputs(), weights, strict=True)
    return ops.concat([ops.matmul(x, as_float32(w), False, True) for x, w in pairs], 0)


def _transform_tiles(matrix: Array, values: ov.Node, count: int = 1) -> ov.Node:
    """Compute `matrix @ tile @ matrix.T`, for `values` of shape `(count, span, span, ...)`."""
    size, span = matrix.shape
    for shape in ([count, span, -1], [count * size, span, -1]):
        values = ops.matmul(as_float32(matrix), reshape_node(values, shape), False, False)
    return values
