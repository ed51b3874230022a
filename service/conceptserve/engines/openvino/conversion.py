"""Converting a PyTorch module to an OpenVINO graph, through torch.export."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from conceptserve.core.arrays import Array, Pixels
from conceptserve.engines.openvino.bindings import ov
from conceptserve.engines.openvino.compilation import BATCH_SIZE
from conceptserve.engines.openvino.graph_head import GraphHead
from conceptserve.engines.torch.settings import apply_torch_settings
from conceptserve.models.execution.features import FeatureExtractor
from conceptserve.models.graphs.torch_export import export_module
from conceptserve.models.spec import ModelSpec, create_probe_pixels

log = logging.getLogger(__name__)

# A conversion saves and restores process-wide warning filters and logging, so two cannot overlap.
_CONVERSION_LOCK = threading.Lock()
_HEAD_TOLERANCE = 1e-3


def convert_classifier(module: nn.Module, spec: ModelSpec) -> tuple[ov.Model, Array]:
    """Return the graph of `module`'s `FeatureExtractor`, and the weights of its linear head.

    The weights are `(classes, channels)`, or empty for any other head. The graph ends at the layer
    if the head's derived gradients differ from autograd's.
    """
    extractor = FeatureExtractor(module, spec.preprocessing, spec.split)
    example = create_probe_pixels(spec.preprocessing)
    if (head_weights := extractor.get_head_weights()) is not None:
        return convert_module(extractor, example), head_weights.numpy()
    try:
        model = convert_module(extractor, example)
        head = GraphHead(model, spec, streams=1, pad=False)
        for batch_size in (1, BATCH_SIZE):
            _check_head(head, extractor, spec, batch_size)
    except Exception as error:  # OpenVINO raises many types for what it cannot convert or run.
        log.info("The head of %s runs in PyTorch: %s", spec.name, str(error)[:300])
        trunk = FeatureExtractor(module, spec.preprocessing, spec.split, with_head=False)
        model = convert_module(trunk, example)
    return model, np.zeros(0)


def _check_head(
    head: GraphHead, extractor: FeatureExtractor, spec: ModelSpec, batch_size: int
) -> None:
    """Raise ValueError unless the logits and the gradients of `head` match autograd's."""
    pixels = create_probe_pixels(spec.preprocessing, batch_size)
    weights = np.random.default_rng(0).standard_normal((batch_size, len(spec.labels)), np.float32)
    with apply_torch_settings(torch.device("cpu"), 1, "float32", enable_grad=True):
        logits, output, _ = extractor.run(torch.from_numpy(pixels), differentiable=True)
        (gradients,) = torch.autograd.grad(logits, output, torch.from_numpy(weights))
    actual_logits, _, actual_gradients = head(pixels, output.detach().numpy(), lambda _: weights)
    for name, actual, expected in (
        ("logits", actual_logits, logits.detach().numpy()),
        ("gradients", actual_gradients, spec.split.layer.as_grid(gradients.numpy())),
    ):
        if not np.abs(actual - expected).max() <= _HEAD_TOLERANCE * np.abs(expected).max():
            raise ValueError(f"in OpenVINO its {name} differ for a batch of {batch_size}")


def convert_module(module: nn.Module, example: Pixels) -> ov.Model:
    """Convert `module`, with a dynamic batch size if the input `example` has several images."""
    shape = [-1 if len(example) > 1 else 1, *example.shape[1:]]
    with _CONVERSION_LOCK, warnings.catch_warnings(action="ignore"), _preserve_root_logger():
        program = export_module(module, torch.from_numpy(example))
        # A no_grad or autocast block is exported as a subgraph, whose inputs OpenVINO confuses.
        children = program.graph_module.children()
        if any(isinstance(child, torch.fx.GraphModule) for child in children):
            program = program.run_decompositions({})
        try:
            return ov.convert_model(program, input=shape)
        except ov.frontend.OpConversionFailure as error:
            # Decomposing every operation would remove the patterns that the rewrites look for.
            rules = torch.export.default_decompositions().items()
            table = {operation: rule for operation, rule in rules if str(operation) in str(error)}
        # Even with an empty table, this replaces aliases such as split.sizes and in-place forms.
        return ov.convert_model(program.run_decompositions(table), input=shape)


@contextmanager
def _preserve_root_logger() -> Iterator[None]:
    """Undo the converter's changes to the root logger's level, handlers and filters."""
    root = logging.getLogger()
    level, handlers, filters = root.level, root.handlers[:], root.filters[:]
    try:
        yield
    finally:
        root.setLevel(level)
        root.handlers, root.filters = handlers, filters
