"""Checking a bake's model on real images, and converting a custom model to a graph."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from conceptserve.baking.inputs import BakeInputs
from conceptserve.baking.validation.input_checks import preprocess_readable, sample_evenly
from conceptserve.core.arrays import Pixels
from conceptserve.core.errors import ModelError
from conceptserve.core.progress import Progress
from conceptserve.engines.base import Inference
from conceptserve.models import loading
from conceptserve.models.checks import TOLERANCE, check_model
from conceptserve.models.execution.features import FeatureExtractor, normalize_pixels
from conceptserve.models.execution.scores import compute_reference_outputs
from conceptserve.models.graphs.graph_model import GraphModel
from conceptserve.models.graphs.torch_export import export_graph, summarize_error
from conceptserve.models.loaders import weights
from conceptserve.models.loaders.base import LoadedClassifier
from conceptserve.models.loaders.saved_config import create_stored_config
from conceptserve.models.spec import ModelSpec, create_probe_pixels

_SAMPLE_SIZE = 5


def prepare_stored_model(
    loaded: LoadedClassifier, spec: ModelSpec, inputs: BakeInputs, progress: Progress
) -> nn.Module:
    """Return the module that the bundle stores, which is a graph for a custom architecture.

    Raises:
        ModelError: The model fails `check_model`, or it can be served only as a graph, and the
            graph gives other outputs.
    """
    module, pixels = loaded.module, _sample_pixels(inputs, spec)
    check_model(module, spec, pixels)
    if branches := spec.split.branches:
        progress.note(
            f"The prediction flows through {len(branches)} parallel branches, which are explained "
            f"together: {', '.join(branch.label for branch in branches)}."
        )
    if spec.architecture.library == "custom":
        module = _convert_to_graph(loaded, spec, pixels, progress)
    weights.attach_config(module, create_stored_config(spec.architecture, loaded.output))
    return module


def _convert_to_graph(
    loaded: LoadedClassifier, spec: ModelSpec, pixels: Pixels, progress: Progress
) -> nn.Module:
    """Return the model as a graph, or the module itself if it cannot be exported."""
    if isinstance(loaded.module, GraphModel):
        if loaded.original is not None:
            _check_onnx_conversion(loaded.module, loaded.original, spec, pixels)
        return loaded.module
    try:
        exported = export_graph(loaded.module, spec)
        graph = loading.build_graph_model(exported.serialize_graph(), exported.state_dict())
        for batch in (pixels[:1], pixels):
            expected = _compute_outputs(loaded.module, spec, batch)
            actual = _compute_outputs(graph, spec, batch)
            # The tolerance is absolute for logits, and relative for features and gradients.
            scales = [1.0, *(tensor.abs().max().item() for tensor in expected[1:])]
            triples = zip(expected, actual, scales, strict=True)
            if not all((a - b).abs().max() <= TOLERANCE * scale for a, b, scale in triples):
                raise ValueError("its graph gives different outputs on the bake's images")
    except Exception as error:  # Exporting runs the model's own code, which can raise anything.
        problem = f"{spec.name} cannot be stored as a graph: {summarize_error(error)}."
        if loaded.needs_graph:
            raise ModelError(
                f"{problem} Write a function that returns the model, and give it as --model "
                "MODULE:FACTORY with --transform."
            ) from error
        progress.note(f"{problem} Later commands will need --model MODULE:FACTORY.")
        return loaded.module
    return graph


def check_engine(
    inference: Inference, module: nn.Module, spec: ModelSpec, inputs: BakeInputs
) -> None:
    """Raise ModelError if OpenVINO's copy of a model gives other logits than the model."""
    if inference.provider.library == "torch":
        return
    pixels = _sample_pixels(inputs, spec)
    extractor = FeatureExtractor(module, spec.preprocessing, spec.split)
    with torch.no_grad():
        expected = extractor.run(torch.from_numpy(pixels), differentiable=False)[0].numpy()
    difference = np.abs(inference.engine.run(pixels).logits - expected).max()
    if not difference <= TOLERANCE * max(1, np.abs(expected).max()):
        raise ModelError(
            f"On the bake's images, the {inference.provider.library} engine changes the logits of "
            f"{spec.name} by {difference:.3g}. Bake and serve it with --engine torch."
        )


def _sample_pixels(inputs: BakeInputs, spec: ModelSpec) -> Pixels:
    """Return a probe image and a few of the bake's images, or two probes if it has none."""
    probes = create_probe_pixels(spec.preprocessing)
    candidates = [e for source in inputs.real_sources for e in sample_evenly(source, _SAMPLE_SIZE)]
    sample = sample_evenly(candidates, _SAMPLE_SIZE)
    images = [pixels for _, pixels in preprocess_readable(sample, spec)]
    return np.stack([probes[0], *images]) if images else probes


def _compute_outputs(module: nn.Module, spec: ModelSpec, pixels: Pixels) -> list[Tensor]:
    """Return the tensors that an explanation uses: logits, activations and a gradient."""
    extractor = FeatureExtractor(module, spec.preprocessing, spec.split)
    with torch.enable_grad():
        logits, output, early = extractor.run(torch.from_numpy(pixels), differentiable=True)
        return [logits, output, *early, *torch.autograd.grad(logits[:, 0].sum(), output)]


def _check_onnx_conversion(
    graph: nn.Module, original: nn.Module, spec: ModelSpec, pixels: Pixels
) -> None:
    images = normalize_pixels(torch.from_numpy(pixels), spec.preprocessing)
    actual, expected = (
        compute_reference_outputs(partial(model, images), spec.split, spec.output, len(images))
        for model in (graph, original)
    )
    differences = [actual.probabilities - expected.probabilities]
    if actual.has_logits and expected.has_logits:
        differences.append(actual.logits - expected.logits)
    if not (difference := float(torch.stack(differences).abs().max())) <= TOLERANCE:
        raise ModelError(
            f"Once converted, {spec.name} gives outputs that differ from ONNX Runtime's by "
            f"{difference:.3g} on the bake's images. Bake the PyTorch model instead."
        )
