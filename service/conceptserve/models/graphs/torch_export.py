"""Capturing a module with torch.export, and converting it to a `Graph` that needs no code."""

import io
import operator
import threading
import warnings
from collections.abc import Iterator
from contextlib import redirect_stderr
from functools import partial
from typing import Any

import torch
from pydantic import JsonValue
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from conceptserve.models.execution.features import create_probe_inputs, replicate_module
from conceptserve.models.execution.hooks import register_hooks
from conceptserve.models.execution.scores import select_output
from conceptserve.models.graphs import graph_model
from conceptserve.models.graphs.graph_model import LAYER_NORM_OP, Graph, GraphModel, GraphNode
from conceptserve.models.spec import ModelSpec

_IGNORED_ARGUMENTS = ("layout", "pin_memory", "memory_format")
_ASSERTION_PREFIXES = ("_assert", "sym_constrain")
# An export patches process-wide state, such as builtins and backend flags, so two cannot overlap.
_EXPORT_LOCK = threading.Lock()


class _LayerOutputWrapper(nn.Module):
    """Returns the scores, and then every output of the split's modules, to locate those nodes."""

    def __init__(self, model: nn.Module, spec: ModelSpec) -> None:
        super().__init__()
        self.model, self.scores_name = model, spec.split.scores
        layers = (*spec.split.explained_layers, *spec.split.early_layers)
        self.layer_names = list(dict.fromkeys(layer.name for layer in layers))

    def forward(self, images: Tensor) -> tuple[Tensor, dict[str, list[Tensor]]]:
        outputs: dict[str, list[Tensor]] = {name: [] for name in self.layer_names}

        def record_output(name: str, module: nn.Module, inputs: object, output: Tensor) -> Tensor:
            outputs[name].append(output.clone())
            return outputs[name][-1].clone()

        hooks = [(self.model.get_submodule(name), partial(record_output, name)) for name in outputs]
        with register_hooks(hooks):
            scores = select_output(self.model(images), self.scores_name)
        return scores, outputs


def export_graph(model: nn.Module, spec: ModelSpec) -> GraphModel:
    """Return a `GraphModel` that computes the same as `model`, and shares its weights.

    Raises:
        ValueError: The model cannot be exported, or has an operation that a graph cannot hold.
    """
    wrapper = _LayerOutputWrapper(model, spec)
    program = export_module(wrapper, create_probe_inputs(spec.preprocessing))
    state, constants = model.state_dict(), {}
    references: dict[str, JsonValue] = {}
    for item in program.graph_signature.input_specs:
        if item.target is None:
            references[item.arg.name] = {"value": graph_model.INPUT_NAME}
            continue
        references[item.arg.name] = {"weight": (name := item.target.removeprefix("model."))}
        if name not in state:
            constants[name] = (program.state_dict | program.constants)[item.target]

    def serialize(argument: object) -> JsonValue:
        match argument:
            case fx.Node():
                return references.get(argument.name, {"value": argument.name})
            case list() | tuple():
                return [serialize(item) for item in argument]
            case torch.dtype():
                return {"dtype": str(argument)}
            case torch.device():
                return {"device": None}
            case None | bool() | int() | float() | str():
                return argument
        raise ValueError(f"the argument {argument} is not supported")

    scores, layers = program.call_spec.out_spec.unflatten(program.graph.output_node().args[0])
    # Every call is marked, so that the graph has the same call indices.
    marks, nodes = {node: name for name, calls in layers.items() for node in calls}, []
    for node in _prune_assertions(program.graph):
        args = [serialize(item) for item in node.args]
        kwargs = {k: serialize(v) for k, v in node.kwargs.items() if k not in _IGNORED_ARGUMENTS}
        op = _get_op_name(node)
        if node in marks:
            op, args = graph_model.MARK_OP, [args[0], marks[node]]
        elif spec.split.force_gradients and op in ("aten.detach.default", "aten.detach_.default"):
            op = "aten.alias.default"
        elif op == "aten.layer_norm.default" and _is_from_layer_norm(node, wrapper):
            op, args = LAYER_NORM_OP, [*args, *[None, None, 1e-5][len(args) - 2 :]][:5]
        nodes.append(GraphNode(name=node.name, op=op, args=args, kwargs=kwargs))
    packed = graph_model.pack_constants(constants)
    graph = Graph(nodes=nodes, outputs={"scores": scores.name}, constants=packed)
    return GraphModel(graph, state).eval()


def _prune_assertions(graph: fx.Graph) -> list[fx.Node]:
    """Return the operations of `graph`, without run-time assertions and their size arithmetic."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users:
            is_assertion = getattr(node.target, "__name__", "").startswith(_ASSERTION_PREFIXES)
            if is_assertion or not isinstance(node.target, torch._ops.OperatorBase):
                graph.erase_node(node)
    return [node for node in graph.nodes if node.op not in ("placeholder", "output")]


def _get_op_name(node: fx.Node) -> str:
    if isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten":
        return graph_model.to_graph_op_name(node.target.__name__)
    if getattr(operator, name := getattr(node.target, "__name__", ""), None) is node.target:
        return f"operator.{name}"
    raise ValueError(f"the operation {node.target} is not supported")


def _is_from_layer_norm(node: fx.Node, root: nn.Module) -> bool:
    """Return whether the innermost module of `root` that produced `node` is an `nn.LayerNorm`."""
    *_, (path, _) = node.meta["nn_module_stack"].values()
    return isinstance(root.get_submodule(path), nn.LayerNorm)


def export_module(module: nn.Module, example: Tensor) -> torch.export.ExportedProgram:
    """Export `module`, which takes one batch. If `example` has several rows, any batch size works.

    An export swaps in fake weights, so it runs on a replica and leaves `module` unchanged.

    Raises:
        ValueError: The module cannot be exported. The message gives the cause in one line.
    """
    shapes = ({0: torch.export.Dim.DYNAMIC},) if len(example) > 1 else None
    try:
        with (
            _EXPORT_LOCK,
            warnings.catch_warnings(action="ignore"),
            redirect_stderr(io.StringIO()),  # A failed export prints its partial graph.
            torch.no_grad(),
        ):
            _resolve_constant_branches(replica := replicate_module(module), example)
            return torch.export.export(replica, (example,), dynamic_shapes=shapes, strict=False)
    except Exception as error:  # It runs the model's own code, which can raise anything.
        cause = summarize_error(error)
        if "data-dependent" in cause.lower():
            cause = "it branches on the values of its input"
        elif "specialized" in str(error):
            cause = "it reads the batch size as a Python integer, as len() does"
        raise ValueError(cause) from error


def summarize_error(error: Exception) -> str:
    """Return at most 200 characters of the first line of `error`, without a final period."""
    return (str(error).strip() or repr(error)).splitlines()[0][:200].rstrip(".")


def _resolve_constant_branches(module: nn.Module, example: Tensor) -> None:
    """Make `module` take its constant branches without reading tensors. It changes `forward`.

    torch.export rejects every `if tensor:`, even a check of constants such as the one that
    torchvision's `Normalize` makes of its `std`. Such a branch goes the same way for every image.
    """
    inputs, forward = example.clone(), module.forward
    with torch.no_grad(), _ConditionRecorder(inputs) as recorder:
        module(inputs)

    def replay_forward(batch: Tensor) -> object:
        with _ConditionReplayer(recorder.conditions):
            return forward(batch)

    if recorder.conditions:
        module.forward = replay_forward


class _ConditionRecorder(TorchFunctionMode):
    """Records the result of each `bool(tensor)`, or None if the tensor depends on `inputs`."""

    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self._dependent = WeakIdKeyDictionary(dict.fromkeys(_iter_bases(inputs)))
        self.conditions: list[bool | None] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_dependent = any(base in self._dependent for base in _iter_bases((args, kwargs)))
        if func is Tensor.__bool__:
            self.conditions.append(None if is_dependent else result)
        elif is_dependent:
            for base in _iter_bases(args[0] if func is Tensor.__setitem__ else result):
                self._dependent[base] = None
        return result


class _ConditionReplayer(TorchFunctionMode):
    """Returns the recorded result of each `bool(tensor)`. For None, it evaluates the tensor."""

    def __init__(self, conditions: list[bool | None]) -> None:
        super().__init__()
        self._conditions = iter(conditions)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__bool__ and (condition := next(self._conditions, None)) is not None:
            return condition
        return func(*args, **(kwargs or {}))


def _iter_bases(tree: object) -> Iterator[Tensor]:
    """Yield the base of each tensor in `tree`, since a write to any view changes the base."""
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    return (tensor if tensor._base is None else tensor._base for tensor in tensors)
