"""The part of a model after the explained layer, extracted with torch.fx and run in PyTorch.

It computes the gradients of a head for which `head_gradient` cannot derive a graph.
torch.export is not used, since it takes seconds at every start where torch.fx takes milliseconds.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from conceptserve.core.arrays import Array, Pixels
from conceptserve.engines.base import GradOutputs, HeadOutputs
from conceptserve.engines.torch.settings import apply_torch_settings
from conceptserve.models.execution import features
from conceptserve.models.execution.hooks import create_norm_hooks, register_hooks
from conceptserve.models.execution.scores import compute_logits
from conceptserve.models.spec import ModelSpec, create_probe_pixels

# torch.fx patches nn.Module while it traces, so two traces cannot overlap.
_TRACING_LOCK = threading.Lock()


class TracedHead:
    """Computes logits and gradients from the layer's output, on one core per calling thread.

    If the head cannot be extracted, the constructor raises, and PyTorch runs the whole model.
    """

    def __init__(self, model: nn.Module, spec: ModelSpec) -> None:
        self._spec = spec
        self._replicas = features.ReplicaPool(partial(_replicate_head, _extract_head(model, spec)))

    def __call__(
        self, pixels: Pixels, layer_output: Array, grad_outputs: GradOutputs | None
    ) -> HeadOutputs:
        split, gradients = self._spec.split, None
        with (
            self._replicas.acquire_replica() as head,
            apply_torch_settings(torch.device("cpu"), 1, "float32", grad_outputs is not None),
        ):
            images = features.normalize_pixels(torch.tensor(pixels), self._spec.preprocessing)
            output = torch.from_numpy(layer_output).requires_grad_()
            with register_hooks(create_norm_hooks(head, split)):
                # The head may work in place, so it gets a clone.
                scores = compute_logits(partial(head, images, output.clone()), split, len(pixels))
            logits = scores.detach().numpy()
            if grad_outputs is not None:
                weights = scores.new_tensor(grad_outputs(logits))
                (gradient,) = torch.autograd.grad(scores, output, weights)
                gradients = features.as_grid(gradient, split.layer).contiguous().numpy()
        grid = features.as_grid(output.detach(), split.layer)
        return logits, grid.contiguous().numpy(), gradients


def _replicate_head(head: nn.Module) -> nn.Module:
    replica = features.replicate_module(head)
    for module in replica.modules():
        if type(module) is nn.Conv2d:
            module.forward = partial(_run_convolution, module)  # type: ignore[method-assign]
    return replica


def _run_convolution(layer: nn.Conv2d, images: Tensor) -> Tensor:
    """Run a convolution as a linear layer if its kernel covers the input, as in timm's VGG.

    As a convolution, its weights would be reordered in memory for every batch.
    """
    if images.shape[1:] != layer.weight.shape[1:] or layer.padding != (0, 0):
        return nn.Conv2d.forward(layer, images)
    outputs = functional.linear(images.flatten(1), layer.weight.flatten(1), layer.bias)
    return outputs[:, :, None, None]


def _extract_head(model: nn.Module, spec: ModelSpec) -> fx.GraphModule:
    """Return a module that maps the images and the layer's output to the model's output.

    It takes the images because a model may read their shape after the layer.
    """
    # The wrapper leaves the model's optional arguments at their defaults, and takes the
    # constants that tracing stores on its root.
    root, name = nn.Sequential(model), f"0.{spec.split.layer.name}"
    pixels = torch.from_numpy(create_probe_pixels(spec.preprocessing))
    with _TRACING_LOCK, torch.no_grad():
        graph = _HeadTracer(name, features.normalize_pixels(pixels, spec.preprocessing)).trace(root)
    nodes = list(graph.nodes)
    (layer,) = graph.find_nodes(op="call_module", target=name)
    with graph.inserting_after(nodes[0]):
        layer.replace_all_uses_with(graph.placeholder("layer_output"))
    # Later nodes stay even if nothing uses their result, since they may work in place.
    for node in reversed(nodes[1 : nodes.index(layer) + 1]):
        if not node.users:
            graph.erase_node(node)
        elif node.op == "call_module" and list(root.get_submodule(node.target).parameters()):
            raise ValueError(f"the output of {node.target[2:]} bypasses {spec.split.layer.name}")
    return fx.GraphModule(root, graph)


class _HeadTracer(fx.Tracer):
    """Traces only the modules that contain `layer`, so the others may contain any code.

    Branches on shapes are evaluated on `images`, an example batch of several images.
    """

    def __init__(self, layer: str, images: Tensor) -> None:
        super().__init__()
        self._layer, self._images = layer, images
        self._thread_id: int | None = threading.get_ident()

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return not self._layer.startswith(f"{module_qualified_name}.")

    # All threads call these two methods during a trace. Only the tracing thread is recorded.
    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread_id:
            return forward(*args, **kwargs)
        return super().call_module(m, forward, args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        if threading.get_ident() != self._thread_id:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)

    def to_bool(self, obj: fx.Proxy) -> bool:
        """Evaluate an `if` or an `assert` that is the same for every batch, such as on `x.ndim`."""
        if _is_shape_expression(obj.node):
            result = bool(self._evaluate_node(obj.node, self._images[:1]))
            if result == bool(self._evaluate_node(obj.node, self._images)):
                return result
        raise ValueError("its forward method branches on the images' values or on their number")

    def _evaluate_node(self, node: fx.Node, images: Tensor) -> object:
        """Run the partial graph on `images`, and return the value of `node`."""
        interpreter = fx.Interpreter(self.root, garbage_collect_values=False, graph=self.graph)
        thread_id, self._thread_id = self._thread_id, None
        try:
            interpreter.run(images.clone(), enable_io_processing=False)
        finally:
            self._thread_id = thread_id
        return interpreter.env[node]


def _is_shape_expression(node: fx.Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    if node.op == "call_method" and node.target in ("size", "dim"):
        return True
    inputs = node.all_input_nodes
    return node.op == "call_function" and bool(inputs) and all(map(_is_shape_expression, inputs))
