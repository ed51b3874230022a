"""Choosing the layer at which to split a model, from the autograd graph of a forward pass.

The weights are frozen, so the only leaf of the graph is the input.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, dropwhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from conceptserve.core.errors import ModelError, format_suggestions
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.models.checks import check_independence
from conceptserve.models.execution import features, hooks
from conceptserve.models.execution.scores import (
    ActivationRecorder,
    classify_scores,
    iter_named_outputs,
    select_output,
)
from conceptserve.models.spec import Activation, Branch, Layer, Split, create_probe_pixels

_MAX_EXTRA_TOKENS = 8
_IMAGE_CHANNELS = 3
# A grid with fewer cells than this is too coarse to locate a concept by itself.
_MIN_FINE_CELL_COUNT = 12 * 12
_NOISE_SCALES = (0.0, 3.0, 100.0)


@dataclass(frozen=True)
class LayerOutput:
    """A grid that one module returned, and its edge in the autograd graph."""

    layer: Layer
    edge: GradientEdge | None
    is_pooling: bool
    """Whether the module only pools an earlier module's output."""

    @property
    def node(self) -> Node | None:
        return self.edge.node if self.edge else None


@dataclass(frozen=True)
class ForwardTrace:
    """One forward pass, with gradients recorded even where the model disables them."""

    grids: list[LayerOutput]
    """In the order in which the modules finished."""
    candidates: list[LayerOutput]
    """The grids that may be chosen automatically, one for each node."""
    output: object
    activations: ActivationRecorder
    disables_gradients: bool
    view_count: int
    """The largest batch that a module saw, as a multiple of the input batch."""

    def get_trunk(self, node: Node | None) -> list[Layer]:
        """Return the candidates that every path from the input to `node` passes through."""
        return [grid.layer for grid in self.candidates if grid.node and is_cut({grid.node}, node)]

    def infer_scores_name(self, batch_size: int, class_count: int | None) -> str | None:
        """Return the name of the only output that can be the class scores, or raise ModelError."""
        outputs = dict(iter_named_outputs(self.output))
        if isinstance(self.output, Tensor) or not outputs:
            return None
        rows = {
            name: value
            for name, value in outputs.items()
            if value.is_floating_point()
            and value.shape[:1] == (batch_size,)
            and value.shape[2:].numel() == 1
        }
        widths = {class_count, 1} if class_count == 2 else {class_count}
        matches = {name: row for name, row in rows.items() if row[0].numel() in widths} or rows
        if "logits" in matches:
            return "logits"
        # Prefer probabilities to their own logits, since they also identify the activation.
        calls = filter(None, map(self.activations.find_final_call, matches.values()))
        logit_ids = {id(call.logits) for call in calls}
        names = [name for name, value in matches.items() if id(value) not in logit_ids]
        if len(names) == 1:
            return names[0]
        listing = ", ".join(f"{name} {tuple(value.shape[1:])}" for name, value in outputs.items())
        raise ModelError(
            f"The model has several outputs, and it is not clear which holds the class scores: "
            f"{listing}. Name it, as in --scores {(names or [*outputs])[0]}."
        )


def trace_model(model: nn.Module, images: Tensor) -> ForwardTrace:
    """Run `model` on `images`, (batch, channels, height, width), and record its grids."""
    grids: list[LayerOutput] = []
    call_counts = Counter[str]()
    batch_sizes = {len(images)}

    def record_output(name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        call_index = call_counts[name]
        call_counts[name] += 1
        if not isinstance(output, Tensor):
            return
        if output.ndim == 4:
            batch_sizes.add(len(output))
        is_leaf = not any(module.children())
        is_identity = is_leaf and inputs and output is inputs[0] and not hasattr(module, "inplace")
        if not is_identity and (layer := _infer_layer(name, output, images)):
            edge = get_gradient_edge(output) if output.requires_grad else None
            layer = layer.model_copy(update={"call_index": call_index})
            grids.append(LayerOutput(layer, edge, is_leaf and "Pool" in type(module).__name__))

    activations, mode = ActivationRecorder(), hooks.ForceGradients()
    modules = {name: module for name, module in model.named_modules() if name}
    recorders = [(module, partial(record_output, name)) for name, module in modules.items()]
    inputs = images.detach().requires_grad_()
    try:
        with hooks.register_hooks(recorders), mode, activations:
            # Cloned, since a model may normalize its input in place.
            output = model(inputs.clone())
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        _, channels, height, width = images.shape
        raise ModelError(
            f"The model fails on images of {height}×{width} with {channels} channels: {error}\n"
            "Check --transform, or --size, --mean and --std."
        ) from error
    # Resized or normalized copies of the image hold no features.
    feature_grids = list(dropwhile(lambda grid: grid.layer.channels <= _IMAGE_CHANNELS, grids))
    view_count = max(batch_sizes) // len(images)
    if not feature_grids and view_count == 1:
        feature_grids = grids
    pooling_nodes = {grid.node for grid in grids if grid.is_pooling} - {None}
    # Modules finish from the inside out, so the outermost name for a tensor comes last.
    by_node = {
        grid.node or grid.layer: grid
        for grid in feature_grids
        if grid.node not in pooling_nodes
        # An activation function that a model reuses is not a layer of its own.
        and (call_counts[grid.layer.name] == 1 or modules[grid.layer.name].state_dict())
    }
    candidates = list(by_node.values())
    return ForwardTrace(grids, candidates, output, activations, mode.has_overridden, view_count)


def _infer_layer(name: str, output: Tensor, images: Tensor) -> Layer | None:
    """Return the layout of `output` as a grid over `images`, or None if it is not one."""
    batch_size, _, height, width = images.shape
    if output.ndim not in (3, 4) or len(output) != batch_size or not output.is_floating_point():
        return None

    def has_image_aspect(rows: int, columns: int) -> bool:
        return rows * columns > 1 and abs(rows * width - columns * height) <= max(height, width)

    if output.ndim == 4:
        _, a, b, c = output.shape
        if has_image_aspect(b, c):
            return Layer(name=name, layout="channels_first", grid=(b, c), channels=a)
        if has_image_aspect(a, b):
            return Layer(name=name, layout="channels_last", grid=(a, b), channels=c)
        return None
    _, token_count, channels = output.shape
    for patch_count in range(token_count, max(token_count - _MAX_EXTRA_TOKENS - 1, 1), -1):
        rows = max(1, round(math.sqrt(patch_count * height / width)))
        if patch_count % rows == 0 and rows * width == patch_count // rows * height:
            grid = rows, patch_count // rows
            return Layer(name=name, layout="tokens", grid=grid, channels=channels)
    return None


def _iter_ancestors(start: Node | None, barriers: Collection[Node | None] = ()) -> Iterator[Node]:
    """Yield `start` and the nodes that it depends on. No path continues past a barrier."""
    visited, stack = set[Node](), [start]
    while stack:
        if (node := stack.pop()) is not None and node not in visited:
            visited.add(node)
            yield node
            if node not in barriers:
                stack.extend(parent for parent, _ in node.next_functions)


def is_cut(nodes: Collection[Node | None], output: Node | None) -> bool:
    """Return whether every path from the input to `output` passes through one of `nodes`."""
    ancestors = _iter_ancestors(output, nodes)
    return output is not None and all(node in nodes or node.next_functions for node in ancestors)


def find_cut(
    output: Node | None, candidates: Sequence[Node], required: Sequence[Node]
) -> list[Node] | None:
    """Return `required` plus the latest `candidates` that complete a cut, or None.

    `candidates` are in execution order, and so are those in the result.
    """
    usable = [node for node in candidates if not set(required) & set(_iter_ancestors(node))]
    reached = set(_iter_ancestors(output, {*required, *usable}))
    selected = [node for node in usable if node in reached]
    if not is_cut({*required, *selected}, output):
        return None
    # A node inside a residual block is redundant beside that block's input.
    for node in selected[::-1]:
        if is_cut({*required, *selected} - {node}, output):
            selected.remove(node)
    return [*required, *selected]


@dataclass(frozen=True)
class SplitResult:
    split: Split
    output_count: int
    activation: Activation | None
    """The kind of probabilities that the model computes itself, if any."""


def find_split(
    model: nn.Module,
    preprocessing: Preprocessing,
    layer_name: str | None = None,
    scores_name: str | None = None,
    class_count: int | None = None,
    is_regression: bool = False,
) -> SplitResult:
    """Split `model` at `layer_name`, or at the last grid that the whole prediction flows through.

    Where no single grid carries the prediction, the layer joins the last grid of each branch. Of
    several outputs, the scores are `scores_name`, or else the only one that matches `class_count`.
    With `is_regression`, the scores are taken as the model returns them.
    """
    pixels = torch.from_numpy(create_probe_pixels(preprocessing))
    images = features.normalize_pixels(pixels, preprocessing)

    def compute_gradient(split: Split) -> Tensor | None:
        return _compute_gradient(features.FeatureExtractor(model, preprocessing, split), pixels)

    with torch.enable_grad():
        trace = trace_model(model, images)
        scores_name = scores_name or trace.infer_scores_name(len(pixels), class_count)
        scores = select_output(trace.output, scores_name)
        if scores.shape[:1] != pixels.shape[:1] or not scores.is_floating_point():
            raise ModelError(
                f"For {len(pixels)} images the model returns {scores.dtype} of the shape "
                f"{tuple(scores.shape)}, not a row of class scores for each."
            )
        activation = None if is_regression else trace.activations.get_final_activation(scores)
        has_raw_scores = not (is_regression or activation)
        rows = scores.detach().reshape(len(pixels), -1)
        candidates = _iter_candidate_layers(model, trace, scores, layer_name, images[0])
        try:
            for layer, branches, trunk in candidates:
                early_layers = _select_early_layers(layer, trunk)
                split = Split(
                    layer=layer,
                    branches=branches,
                    early_layers=early_layers,
                    map_grid=early_layers[0].grid if early_layers else layer.grid,
                    scores=scores_name,
                    squashed=activation is not None,
                    returned_probabilities=classify_scores(rows) if has_raw_scores else None,
                )
                gradient = compute_gradient(split)
                if trace.disables_gradients:
                    forced_split = split.model_copy(update={"force_gradients": True})
                    forced = compute_gradient(forced_split)
                    if forced is not None and (gradient is None or not forced.allclose(gradient)):
                        split, gradient = forced_split, forced
                if gradient is not None:
                    break
            else:
                raise ModelError(_format_split_failure(layer_name, trace, scores))
        except ModelError:
            # A random or batch-dependent model also fails here, and that is the true cause.
            check_independence(model, images)
            raise
        if split.returned_probabilities:
            activation = _detect_probabilities(model, split, images)
            split = split.model_copy(update={"returned_probabilities": activation})
            gradient = compute_gradient(split)
    output_count = rows.shape[1]
    if gradient is not None and not (split.branches or split.returned_probabilities):
        linear_head = _find_linear_head(model, gradient, output_count)
        split = split.model_copy(update={"linear_head": linear_head or False})
    return SplitResult(split, output_count, activation)


def _detect_probabilities(model: nn.Module, split: Split, images: Tensor) -> Activation | None:
    """Return the kind of probabilities that `model` returns, or None if it returns logits.

    Logits may lie between 0 and 1 on a few images. Only probabilities stay there when large noise
    is added to the explained layer.
    """
    generator = torch.Generator().manual_seed(0)

    def compute_scores(scale: float) -> Tensor:
        def add_noise(layer: Layer, output: Tensor) -> Tensor:
            # Constant over the cells, so that pooling does not average it away.
            shape = (-1, 1, 1) if layer.layout == "channels_first" else (-1,)
            noise = torch.randn(len(output), layer.channels, generator=generator)
            noise = noise.view(len(output), *[1] * (output.ndim - 1 - len(shape)), *shape)
            return output + scale * output.abs().max() * noise

        with torch.no_grad(), hooks.replace_layer_outputs(model, split.explained_layers, add_noise):
            output = model(images.repeat(4, 1, 1, 1))
        return select_output(output, split.scores).reshape(4 * len(images), -1)

    scores = torch.cat([compute_scores(scale) for scale in _NOISE_SCALES])
    return classify_scores(scores[scores.isfinite().all(dim=1)])


def _iter_candidate_layers(
    model: nn.Module, trace: ForwardTrace, scores: Tensor, layer_name: str | None, image: Tensor
) -> Iterator[tuple[Layer, tuple[Branch, ...], list[Layer]]]:
    """Yield layers to try, best first, each with its branches and the trunk that leads to it."""
    names = [part.partition("@")[0] for part in layer_name.split("+")] if layer_name else []
    named = [grid for grid in trace.grids if grid.layer.name in (layer_name, *names)]
    trunk = trace.get_trunk(scores.grad_fn)
    for grid in reversed(named if layer_name else trace.candidates):
        # Autograd cannot follow a model that converts its input to integers or to NumPy.
        if scores.grad_fn is None or (grid.node and is_cut({grid.node}, scores.grad_fn)):
            yield grid.layer, (), trunk
    required = _select_influential(named, scores)
    if scores.grad_fn is None or (layer_name and not required):
        return
    candidates = _select_influential(trace.candidates, scores)
    if not (cut := find_cut(scores.grad_fn, list(candidates), list(required))):
        return
    layers = [(candidates | required)[node] for node in cut]
    joint, branches = features.create_joint_layer(model, layers, image)
    # Early layers must be oriented as the image is.
    is_upright = [not (branch.transposed or branch.flipped_axes) for branch in branches]
    yield joint, branches, trace.get_trunk(next(compress(cut, is_upright), None))


def _select_influential(grids: Sequence[LayerOutput], scores: Tensor) -> dict[Node, Layer]:
    """Return the grids whose cells have a gradient. A ViT's last blocks, for one, have none."""
    edges = {grid.edge: grid.layer for grid in grids if grid.edge}
    if not edges or not scores.requires_grad:
        return {}
    total = _sum_weighted_scores(scores.reshape(len(scores), -1))
    gradients = torch.autograd.grad(total, list(edges), allow_unused=True, retain_graph=True)
    return {
        edge.node: layer
        for (edge, layer), gradient in zip(edges.items(), gradients, strict=True)
        if gradient is not None and features.as_grid(gradient, layer).any()
    }


def _get_probe_weights(output_count: int) -> Tensor:
    return torch.linspace(1, 2, output_count)


def _sum_weighted_scores(scores: Tensor) -> Tensor:
    return (scores * _get_probe_weights(scores.shape[1])).sum()


def _compute_gradient(extractor: features.FeatureExtractor, pixels: Tensor) -> Tensor | None:
    """Return the gradient of the weighted logits on the layer's grid, or None if it is zero."""
    logits, output, _ = extractor.run(pixels, differentiable=True)
    if not logits.requires_grad:
        return None
    (gradient,) = torch.autograd.grad(_sum_weighted_scores(logits), output, materialize_grads=True)
    gradient = features.as_grid(gradient, extractor.split.layer)
    return gradient if gradient.any() else None


def _find_linear_head(model: nn.Module, gradient: Tensor, output_count: int) -> str | None:
    """Return the linear module that, after average pooling, accounts for `gradient`, if any."""
    cell_count = math.prod(gradient.shape[1:3])
    head_shape = (output_count, gradient.shape[3])
    for name, module in model.named_modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is not None and weight.ndim > 1 and weight.flatten(1).shape == head_shape:
            expected = _get_probe_weights(output_count) @ weight.flatten(1) / cell_count
            if (gradient - expected).abs().max() <= 1e-3 * expected.abs().max():
                return str(name)
    return None


def _select_early_layers(layer: Layer, trunk: list[Layer]) -> tuple[Layer, ...]:
    """Return the last layers of the two stages of `trunk` before `layer`, if its grid is coarse."""
    if math.prod(layer.grid) >= _MIN_FINE_CELL_COUNT:
        return ()
    finer = [other for other in trunk if math.prod(other.grid) > math.prod(layer.grid)]
    # For each grid size, keep the last outermost module: a stage, not a block of the next one.
    finer.sort(key=lambda stage: -stage.name.count("."))
    stages = {stage.grid: stage for stage in finer}
    return tuple(stages[grid] for grid in sorted(stages, key=math.prod)[:2])


def _format_split_failure(layer_name: str | None, trace: ForwardTrace, scores: Tensor) -> str:
    trunk = trace.get_trunk(scores.grad_fn)
    if trace.view_count > 1 and not trace.candidates:
        return (
            f"The model runs more than once on each image: it stacks {trace.view_count} views of "
            "it along the batch axis. Call the network once for each view, as in "
            "net(x) + net(x.flip(3)), or bake it without this test-time augmentation."
        )
    if not trace.grids:
        return "No module of the model gives a grid of features to read concepts from."
    all_names = dict.fromkeys(grid.layer.name for grid in trace.grids)
    names = ", ".join(dict.fromkeys(layer.name for layer in trunk) or all_names)
    named = [grid for grid in trace.grids if layer_name in (None, grid.layer.name)]
    if not named:
        hint = f"{format_suggestions(str(layer_name), all_names)} The main ones: {names}."
        return f"{layer_name!r} is not a layer with a grid of features.{hint}"
    if _select_influential(named, scores):
        return (
            f"Part of the prediction bypasses {repr(layer_name) if layer_name else 'every layer'}: "
            "it is computed from the image without passing through a grid of features, so no "
            "concept could explain it. Bake the model without the bypassing branch."
        )
    if layer_name is None:
        return "No grid of features reaches the model's output through autograd."
    return f"The positions of {layer_name!r} do not reach the output. Try an earlier one: {names}."
