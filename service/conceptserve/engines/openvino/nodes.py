"""Helpers for reading and building the nodes of an OpenVINO graph with static shapes."""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from conceptserve.core.arrays import Array
from conceptserve.engines.openvino.bindings import ops, ov

type Value = ov.Output | ov.Node
CHANNELS_FIRST, CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]
RESHAPE_OPS = ("Reshape", "Squeeze", "Unsqueeze")
"""The operations that preserve the order of the values in memory."""
_DISABLE_FOLDING_KEY = "DisableConstantFolding_0"


def as_int32(values: ArrayLike) -> ov.Node:
    return ops.constant(np.array(values, np.int32))


def as_float32(values: ArrayLike) -> ov.Node:
    return ops.constant(np.array(values, np.float32, order="C"))


def get_shape(value: Value) -> list[int]:
    return list(value.shape)


def reshape_node(value: Value, shape: list[int]) -> Value:
    if get_shape(value) == shape:
        return value
    return ops.reshape(value, as_int32(shape), False)


def transpose_node(value: Value, order: ArrayLike) -> ov.Node:
    return ops.transpose(value, as_int32(order))


def gather_node(value: Value, indices: ArrayLike, axis: int) -> ov.Node:
    return ops.gather(value, as_int32(indices), as_int32(axis))


def is_constant(value: ov.Output) -> bool:
    return bool(value.get_node().get_type_name() == "Constant")


def get_constant_input(node: ov.Node, index: int) -> Array:
    """Return the value of input `index` of `node`. Raise ValueError if it is not a constant."""
    if not is_constant(source := node.input_value(index)):
        raise ValueError(f"input {index} of {node.get_type_name()} is not a constant")
    return np.asarray(source.get_node().get_data())


def get_reduction_axes(node: ov.Node) -> list[int]:
    """Return the sorted, non-negative axes of a reduction or a normalization."""
    return sorted((get_constant_input(node, 1).ravel() % len(node.input_value(0).shape)).tolist())


def fold_constants(model: ov.Model) -> None:
    """Precompute the nodes of `model` that do not depend on its input, such as shapes."""
    for node in model.get_ops():
        # The converter exempts shapes, so that they can still be changed.
        if _DISABLE_FOLDING_KEY in (runtime_info := node.get_rt_info()):
            del runtime_info[_DISABLE_FOLDING_KEY]
    manager = ov.passes.Manager()
    manager.register_pass(ov.passes.ConstantFolding())
    manager.run_passes(model)


class CellTable(NamedTuple):
    """Feature maps as one row per cell, in any order, so that rewrites need not permute them."""

    values: Value
    """`(..., channels)`."""
    rows: Array
    """`(batch, height, width)`: the row of `values` that holds each cell."""

    @classmethod
    def from_images(cls, images: Value) -> Self:
        """Build a table from `images` of shape `(batch, height, width, channels)`."""
        *grid, channels = get_shape(images)
        rows = np.arange(math.prod(grid)).reshape(grid)
        # OpenVINO lays out any array of four axes as if its second held the channels.
        return cls(reshape_node(images, [rows.size, channels]), rows)

    @property
    def row_count(self) -> int:
        return math.prod(get_shape(self.values)[:-1])

    def gather_rows(self, rows: Array) -> Value:
        """Gather `rows`. Gather-8 yields zeros for an out-of-range index, such as `row_count`."""
        if np.array_equal(rows.ravel(), np.arange(self.row_count)):
            return self.values
        table = reshape_node(self.values, [self.row_count, get_shape(self.values)[-1]])
        return gather_node(table, rows.ravel(), 0)

    def to_channels_first(self) -> ov.Node:
        """Return the values as `(batch, channels, height, width)`."""
        shape = [*self.rows.shape, get_shape(self.values)[-1]]
        return transpose_node(reshape_node(self.gather_rows(self.rows), shape), CHANNELS_FIRST)

    def gather_like(self, other: Self) -> Value:
        """Return the values in the row order and the shape of `other`."""
        rows = np.arange(other.row_count) % self.row_count
        rows[other.rows] = self.rows
        return reshape_node(self.gather_rows(rows), get_shape(other.values))
