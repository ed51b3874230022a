"""Derives the backward pass of a head's graph, as a second OpenVINO graph.

This is reverse-mode differentiation: each operation has a rule that maps the gradient of its
output to the gradient of one input. Only the operations that heads are made of have rules.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conceptserve.engines.openvino import nodes
from conceptserve.engines.openvino.bindings import ops, ov
from conceptserve.engines.openvino.nodes import as_float32, as_int32, get_shape, reshape_node


@dataclass(frozen=True)
class _BackwardStep:
    """The arguments of a rule, which derives the gradient of one input of one node."""

    node: ov.Node
    input_index: int
    gradient: ov.Node
    """The gradient of the output of `node`."""
    save_value: Callable[[ov.Output], ov.Node]
    """Makes a value of the forward pass available to the backward pass."""
    hold_norms: bool

    @property
    def shape(self) -> list[int]:
        return get_shape(self.node.input_value(self.input_index))

    def get_input(self, index: int = 0) -> ov.Node:
        return self.save_value(self.node.input_value(index))

    def get_output(self) -> ov.Node:
        return self.save_value(self.node.output(0))


def derive_backward_graph(head: ov.Model, hold_norms: bool) -> tuple[ov.Model, ov.Model]:
    """Return the forward and the backward graph of a pruned `head` with static shapes.

    The forward graph returns `(logits, *saved)`. The backward graph maps `(logit_weights, *saved)`
    to the gradient of the head's input, with length 1 on any axis that the head first averages.
    Raises ValueError if an operation has no rule.
    """
    (layer,), logits = head.get_parameters(), head.results[0].input_value(0)
    saved_values: dict[str, tuple[ov.Output, ov.Node]] = {}

    def save_value(value: ov.Output) -> ov.Node:
        if nodes.is_constant(value):
            return value.get_node()
        parameter = ops.parameter(get_shape(value), np.float32)
        return saved_values.setdefault(value.get_node().get_name(), (value, parameter))[1]

    weights = ops.parameter(get_shape(logits), np.float32)
    gradients = {logits.get_node().get_name(): weights}
    for node in reversed(head.get_ordered_ops()):
        for index, source in enumerate(node.input_values()):
            if node.get_type_name() == "Result" or nodes.is_constant(source):
                continue
            if not (rule := _GRADIENT_RULES.get(node.get_type_name())):
                raise ValueError(f"there is no rule for the gradient of {node.get_type_name()}")
            step = _BackwardStep(node, index, gradients[node.get_name()], save_value, hold_norms)
            term, name = _sum_to_shape(rule(step), step.shape), source.get_node().get_name()
            gradients[name] = ops.add(gradients[name], term) if name in gradients else term
    gradient = gradients[layer.get_name()]
    if gradient.get_type_name() == "Broadcast":
        gradient = gradient.input_value(0).get_node()
    forward = ov.Model([logits, *(value for value, _ in saved_values.values())], [layer])
    return forward, ov.Model([gradient], [weights, *(p for _, p in saved_values.values())])


def _sum_to_shape(gradient: ov.Node, shape: list[int]) -> ov.Node:
    """Sum a gradient over the axes along which an input of `shape` was broadcast."""
    gradient_shape = get_shape(gradient)
    padded = [1] * (len(gradient_shape) - len(shape)) + shape
    axes = [axis for axis, length in enumerate(gradient_shape) if length != padded[axis]]
    summed = ops.reduce_sum(gradient, as_int32(axes), True) if axes else gradient
    return reshape_node(summed, shape)


def _derive_matmul(step: _BackwardStep) -> ov.Node:
    attributes, operand = step.node.get_attributes(), step.get_input(1 - step.input_index)
    transpose_a, transpose_b = attributes["transpose_a"], attributes["transpose_b"]
    if step.input_index == 0:
        if transpose_a:
            return ops.matmul(operand, step.gradient, transpose_b, True)
        return ops.matmul(step.gradient, operand, False, not transpose_b)
    if transpose_b:
        return ops.matmul(step.gradient, operand, True, transpose_a)
    return ops.matmul(operand, step.gradient, not transpose_a, False)


def _derive_convolution(step: _BackwardStep) -> ov.Node:
    """Support only a 1×1 kernel on a single cell, which is a linear layer."""
    kernels = nodes.get_constant_input(step.node, 1)
    if {*step.shape[2:], *kernels.shape[2:], *get_shape(step.gradient)[2:]} != {1}:
        raise ValueError("there is no rule for the gradient of a convolution over several cells")
    rows = reshape_node(step.gradient, [step.shape[0], len(kernels)])
    weights = as_float32(kernels.reshape(len(kernels), -1).T)
    return reshape_node(ops.matmul(rows, weights, False, True), step.shape)


def _derive_mean(step: _BackwardStep) -> ov.Node:
    axes = nodes.get_reduction_axes(step.node)
    reduced_shape = [1 if axis in axes else length for axis, length in enumerate(step.shape)]
    scale = as_float32(math.prod(reduced_shape) / math.prod(step.shape))
    return ops.broadcast(reshape_node(step.gradient, reduced_shape) * scale, as_int32(step.shape))


def _derive_layer_norm(step: _BackwardStep) -> ov.Node:
    """Treat the divisor as a constant if `hold_norms` is set, as `create_norm_hooks` does."""
    attributes = step.node.get_attributes()
    if not attributes["normalize_variance"] or attributes["eps_mode"] != "INSIDE_SQRT":
        raise ValueError("there is no rule for the gradient of this kind of normalisation")

    def compute_mean(value: ov.Node) -> ov.Node:
        return ops.reduce_mean(value, as_int32(nodes.get_reduction_axes(step.node)), True)

    centered = step.get_input() - compute_mean(step.get_input())
    variance = compute_mean(centered * centered) + as_float32(attributes["eps"])
    gradient = step.gradient - compute_mean(step.gradient)
    if not step.hold_norms:
        gradient = gradient - centered * (compute_mean(step.gradient * centered) / variance)
    return gradient / ops.sqrt(variance)


def _derive_softmax(step: _BackwardStep) -> ov.Node:
    axis, output = as_int32([step.node.get_attributes()["axis"]]), step.get_output()
    return output * (step.gradient - ops.reduce_sum(step.gradient * output, axis, True))


def _derive_gather(step: _BackwardStep) -> ov.Node:
    zeros = ops.broadcast(as_float32(0), as_int32(step.shape))
    return ops.scatter_update(zeros, step.get_input(1), step.gradient, step.get_input(2))


def _derive_concat(step: _BackwardStep) -> ov.Node:
    axis = step.node.get_attributes()["axis"]
    start = sum(get_shape(value)[axis] for value in step.node.input_values()[: step.input_index])
    return nodes.gather_node(step.gradient, range(start, start + step.shape[axis]), axis)


def _derive_divide(step: _BackwardStep) -> ov.Node:
    gradient = step.gradient / step.get_input(1)
    return ops.negative(gradient * step.get_output()) if step.input_index else gradient


def _derive_gelu(step: _BackwardStep) -> ov.Node:
    x, half, one = step.get_input(), as_float32(0.5), as_float32(1)
    if step.node.get_attributes()["approximation_mode"] == "ERF":
        density = ops.exp(x * x * as_float32(-0.5)) * as_float32((2 * math.pi) ** -0.5)
        return step.gradient * (half * (one + ops.erf(x * as_float32(0.5**0.5))) + x * density)
    scale, cubic = as_float32((2 / math.pi) ** 0.5), 0.044715
    tanh = ops.tanh(scale * x * (one + x * x * as_float32(cubic)))
    inner = scale * (one + x * x * as_float32(3 * cubic))
    return step.gradient * half * (one + tanh + x * (one - tanh * tanh) * inner)


def _derive_hardswish(step: _BackwardStep) -> ov.Node:
    x = step.get_input()
    ramp = x / as_float32(3) + as_float32(0.5)
    slope = ops.select(ops.less(x, as_float32(3)), ramp, as_float32(1))
    return step.gradient * ops.select(ops.greater(x, as_float32(-3)), slope, as_float32(0))


def _derive_swish(step: _BackwardStep) -> ov.Node:
    x = step.get_input() * step.get_input(1) if step.node.get_input_size() > 1 else step.get_input()
    gate = ops.sigmoid(x)
    return step.gradient * gate * (as_float32(1) + x * (as_float32(1) - gate))


def _derive_relu(step: _BackwardStep) -> ov.Node:
    negative_slope = step.get_input(1) if step.node.get_type_name() == "PRelu" else as_float32(0)
    is_positive = ops.greater(step.get_input(), as_float32(0))
    return step.gradient * ops.select(is_positive, as_float32(1), negative_slope)


_GRADIENT_RULES: dict[str, Callable[[_BackwardStep], ov.Node]] = {
    **dict.fromkeys(nodes.RESHAPE_OPS, lambda step: reshape_node(step.gradient, step.shape)),
    "Add": lambda step: step.gradient,
    "Concat": _derive_concat,
    "Convolution": _derive_convolution,
    "Divide": _derive_divide,
    "Gather": _derive_gather,
    "Gelu": _derive_gelu,
    "HSwish": _derive_hardswish,
    "MatMul": _derive_matmul,
    "Multiply": lambda step: step.gradient * step.get_input(1 - step.input_index),
    "MVN": _derive_layer_norm,
    "Negative": lambda step: ops.negative(step.gradient),
    "PRelu": _derive_relu,
    "ReduceMean": _derive_mean,
    "Relu": _derive_relu,
    "Sigmoid": lambda step: step.gradient * step.get_output() * (as_float32(1) - step.get_output()),
    "Softmax": _derive_softmax,
    "Subtract": lambda step: ops.negative(step.gradient) if step.input_index else step.gradient,
    "Swish": _derive_swish,
    "Tanh": lambda step: step.gradient * (as_float32(1) - step.get_output() * step.get_output()),
    "Transpose": lambda step: nodes.transpose_node(
        step.gradient, np.argsort(nodes.get_constant_input(step.node, 1))
    ),
}
