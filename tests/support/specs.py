"""Build a `ModelSpec` without baking, for engine tests."""

import torch

from conceptserve.core.options import Runtime
from conceptserve.engines.selection import open_engine
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.models.execution.features import FeatureExtractor
from conceptserve.models.loaders import weights
from conceptserve.models.spec import Architecture, ModelSpec, create_probe_pixels
from conceptserve.models.split import find_split


def build_spec(model, layer=None, size=64, library="custom"):
    """Freeze `model` and return its spec. The graph is cached unless `library` is "custom"."""
    preprocessing = Preprocessing(size=size)
    split = find_split(model.eval().requires_grad_(False), preprocessing, layer).split
    pixels = torch.from_numpy(create_probe_pixels(preprocessing, 1))
    logits = FeatureExtractor(model, preprocessing, split).run(pixels, differentiable=False)[0][0]
    return ModelSpec(
        name="test",
        architecture=Architecture(library=library, name="test"),
        weights_digest=weights.compute_weights_digest(model),
        preprocessing=preprocessing,
        split=split,
        output="softmax",
        labels=[str(index) for index in range(len(logits))],
        probe_logits=logits[:16].tolist(),
    )


def open_cpu_engine(model, spec, **runtime):
    return open_engine(spec, lambda: model, Runtime(device="cpu", **runtime))
