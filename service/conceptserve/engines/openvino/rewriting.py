"""Rewrites an OpenVINO graph into an equivalent float32 graph with fewer operations."""

import math
from typing import NamedTuple

from conceptserve.engines.openvino import nodes, strassen, winograd
from conceptserve.engines.openvino.bindings import ops, ov
from conceptserve.engines.openvino.nodes import CellTable, as_int32, get_shape, reshape_node

_CELLWISE_OPS = {"Add": ops.add, "Multiply": ops.multiply, "Relu": ops.relu}


class RewriteSummary(NamedTuple):
    """The layers whose rounding a rewrite changed."""

    tile_sizes: list[int]
    """One for each rewritten convolution."""
    dense_layer_count: int

    @property
    def is_aggressive(self) -> bool:
        """Whether any of the rewrites is one that `conservative` disables."""
        has_large_tiles = any(size > min(winograd.TILE_SIZES) for size in self.tile_sizes)
        return has_large_tiles or self.dense_layer_count > 0


def rewrite_graph(model: ov.Model, threads: int = 1, conservative: bool = False) -> RewriteSummary:
    """Rewrite a `model` of static shapes in place, for inference on `threads` threads.

    `conservative` disables the least accurate rewrites: the largest tiles and Strassen's method.
    """
    dense_layer_count = 0 if conservative else _rewrite_dense_layers(model)
    max_tile_size = min(winograd.TILE_SIZES) if conservative else max(winograd.TILE_SIZES)
    tile_sizes = _rewrite_convolutions(model, max_tile_size, threads)
    model.validate_nodes_and_infer_types()
    return RewriteSummary(tile_sizes, dense_layer_count)


def _is_static(node: ov.Node) -> bool:
    return all(value.partial_shape.is_static for value in (*node.input_values(), *node.outputs()))


def _rewrite_dense_layers(model: ov.Model) -> int:
    count, batch_size = 0, model.inputs[0].shape[0]
    static_nodes = filter(_is_static, model.get_ordered_ops())
    layers = [node for node in static_nodes if strassen.can_rewrite(node, batch_size)]
    budget = strassen.compute_weight_budget() if layers else 0
    for node in layers:
        if (budget := budget - math.prod(node.input_value(1).shape)) >= 0:
            node.output(0).replace(strassen.build_product(node).output(0))
            count += 1
    return count


def _rewrite_convolutions(model: ov.Model, max_tile_size: int, threads: int) -> list[int]:
    """Apply Winograd's method, and run cellwise operations after it, or a transpose, on tables.

    Otherwise OpenVINO would permute every cell before and after each sum, scaling and ReLU.
    """
    tables: dict[str, CellTable] = {}
    tile_sizes = []

    def get_table(source: ov.Output) -> CellTable:
        table = tables.get(source.get_node().get_name())
        return table or CellTable.from_images(nodes.transpose_node(source, nodes.CHANNELS_LAST))

    def find_input_table(node: ov.Node) -> CellTable | None:
        inputs = (value.get_node() for value in node.input_values() if value.shape == node.shape)
        return next(filter(None, (tables.get(source.get_name()) for source in inputs)), None)

    for node in list(filter(_is_static, model.get_ordered_ops())):
        _pad_stem_input(node)
        _rewrite_layer_norm(node)
        sources = node.input_values()
        if tile_size := winograd.select_tile_size(node, max_tile_size):
            kernels = nodes.get_constant_input(node, 1)
            result = winograd.build_convolution(get_table(sources[0]), kernels, tile_size, threads)
            tile_sizes.append(tile_size)
        elif _is_channels_first_transpose(node):
            result = CellTable.from_images(sources[0])
        elif _is_cellwise(node) and (reference := find_input_table(node)):
            terms = [
                get_table(source).gather_like(reference)
                if source.shape == node.shape
                else reshape_node(source, [-1])
                for source in sources
            ]
            result = CellTable(_CELLWISE_OPS[node.get_type_name()](*terms), reference.rows)
        else:
            continue
        node.output(0).replace((planes := result.to_channels_first()).output(0))
        tables[planes.get_name()] = result
    return tile_sizes


def _pad_stem_input(node: ov.Node) -> None:
    """Pad the input of a wide kernel on few channels, as in a stem. It runs a seventh faster."""
    if node.get_type_name() != "Convolution" or len(node.shape) != 4:
        return
    (images, kernels), attributes = node.input_values(), node.get_attributes()
    begin, end = attributes["pads_begin"], attributes["pads_end"]
    if images.shape[1] <= 4 and attributes["auto_pad"] == "explicit" and min(begin) > 1:
        padded = ops.pad(images, as_int32([0, 0, *begin]), as_int32([0, 0, *end]), "constant")
        strides, dilations = attributes["strides"], attributes["dilations"]
        convolution = ops.convolution(padded, kernels, strides, [0, 0], [0, 0], dilations)
        node.output(0).replace(convolution.output(0))


def _rewrite_layer_norm(node: ov.Node) -> None:
    """Run a layer norm of channels-last images on their cells, which then need no copying."""
    is_image_norm = node.get_type_name() == "MVN" and len(node.shape) == 4
    if is_image_norm and nodes.get_reduction_axes(node) == [3]:
        rows = CellTable.from_images(node.input_value(0)).values
        norm = ops.mvn(rows, as_int32([1]), **node.get_attributes())
        node.output(0).replace(reshape_node(norm, get_shape(node)).output(0))


def _is_channels_first_transpose(node: ov.Node) -> bool:
    if node.get_type_name() != "Transpose" or not nodes.is_constant(node.input_value(1)):
        return False
    return bool(nodes.get_constant_input(node, 1).tolist() == nodes.CHANNELS_FIRST)


def _is_cellwise(node: ov.Node) -> bool:
    """Return whether `node` applies one function to every cell, so that order is irrelevant."""
    if node.get_type_name() not in _CELLWISE_OPS or len(node.shape) != 4:
        return False
    shapes = get_shape(node), [1, node.shape[1], 1, 1]
    return all(get_shape(source) in shapes for source in node.input_values())
