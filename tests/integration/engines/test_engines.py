"""Engine selection and start-up validation."""

from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import numpy as np
import pytest
import timm
import torch
from torch import nn

import toy
from conceptserve.core.errors import ModelError
from conceptserve.core.options import EngineName
from conceptserve.engines import selection
from conceptserve.engines.base import Batcher, Mode, Provider
from conceptserve.engines.openvino import winograd
from conceptserve.engines.torch.engine import TorchEngine
from conceptserve.models.execution.features import normalize_pixels
from conceptserve.models.graphs.torch_export import export_module
from conceptserve.models.spec import create_probe_jpeg, create_probe_pixels
from specs import build_spec, open_cpu_engine


class NewProvider(Provider):
    def open(self, spec, module, settings):
        engine = TorchEngine(module(), spec, "cpu", settings.mode, settings.threads)
        return self.on_cpu(engine, spec, settings, Batcher(2, 1))


def test_engine_names_match_registered_providers():
    libraries = {registration.library for registration in selection.PROVIDERS}
    assert set(get_args(EngineName)) == {"auto", *libraries}


def test_open_engine_rejects_probe_logit_mismatch_on_every_engine(caplog):
    spec = build_spec(model := toy.Planted())
    spec = spec.model_copy(update={"probe_logits": [logit + 1 for logit in spec.probe_logits]})
    with pytest.raises(ModelError, match=r"torch engine cannot run test: .* other logits"):
        open_cpu_engine(model, spec)
    assert "openvino engine cannot run test, so the next is tried" in caplog.text


def test_open_engine_uses_newly_registered_provider(monkeypatch):
    registration = selection.Registration("numpy", "cpu", lambda: NewProvider)
    monkeypatch.setattr(selection, "PROVIDERS", [registration, *selection.PROVIDERS])
    model = toy.Planted()
    inference = open_cpu_engine(model, build_spec(model))
    assert (inference.name, inference.batcher.size) == ("numpy-cpu", 2)


@pytest.mark.parametrize(
    ("kernel", "stride", "errors", "should_warn"),
    [(8, 8, {}, False), (8, 8, {4: 1}, True), (12, 4, {7: 0.01}, False)],
)
def test_winograd_is_validated_per_batch_size_and_tile(
    monkeypatch, caplog, kernel, stride, errors, should_warn
):
    """The layer has enough tiles for the rewrite at batch size 4, but not at batch size 1."""
    torch.manual_seed(0)
    convolutions = (
        nn.Conv2d(3, 64, kernel, stride),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3, padding=1),
        nn.ReLU(),
    )
    model = nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 3))
    spec, build_matrices, tile_sizes = build_spec(model), winograd._build_transform_matrices, set()

    def build_perturbed_matrices(tile_size):
        tile_sizes.add(tile_size)
        return [matrix * (1 + errors.get(tile_size, 0)) for matrix in build_matrices(tile_size)]

    monkeypatch.setattr(winograd, "_build_transform_matrices", build_perturbed_matrices)
    pixels = create_probe_pixels(spec.preprocessing, 4)
    expected = TorchEngine(model, spec, "cpu", Mode(), 1).run(pixels).logits
    logits = open_cpu_engine(model, spec, engine="openvino").engine.run(pixels).logits
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert tile_sizes == {4, *errors}
    assert ("batches of 4 run without it" in caplog.text) == should_warn


def test_default_bundle_runs_on_openvino_with_rewrites(explainer):
    assert explainer.explain(create_probe_jpeg()).model.engine == "openvino"
    for batch_size in (1, 4):
        explainer.engine.run(create_probe_pixels(explainer.spec.preprocessing, batch_size))
    # ResNet18 has 13 convolutions of 3×3 with stride 1. One image has too few tiles for the last 3.
    assert explainer.engine.rewrites[4, 1].tile_sizes == [7] * 10 + [4] * 3
    assert len(explainer.engine.rewrites[1, 1].tile_sizes) == 10


@pytest.mark.parametrize(
    ("name", "arguments", "dense_layer_count"),
    [
        ("vit_base_patch16_224", {"depth": 2, "img_size": 112}, 4),
        ("convnext_tiny", {"depths": (1, 1, 1, 1)}, 2),
    ],
)
@pytest.mark.slow
def test_strassen_finds_dense_layers_of_exported_graph(name, arguments, dense_layer_count):
    model = timm.create_model(name, num_classes=3, **arguments)
    spec = build_spec(model, size=112)
    engine = open_cpu_engine(model, spec, engine="openvino", threads=1).engine
    engine.run(create_probe_pixels(spec.preprocessing, 4))
    assert engine.rewrites[4, 1].dense_layer_count == dense_layer_count


def test_export_module_lets_other_threads_run_modules():
    other_module, outputs = nn.Linear(2, 2), []

    class Interrupted(nn.Module):
        def forward(self, batch):
            with ThreadPoolExecutor(1) as pool:
                outputs.append(pool.submit(lambda: other_module(torch.ones(2))).result())
            return batch + 1

    export_module(Interrupted(), torch.zeros(2, 3))
    # Once in the eager pass that precedes the export, and once during it.
    torch.testing.assert_close(outputs, [other_module(torch.ones(2))] * 2)


def test_export_module_rejects_fixed_batch_size():
    class CallsLen(nn.Module):
        def forward(self, batch):
            return batch.reshape(len(batch), -1)

    with pytest.raises(ValueError, match="batch size as a Python integer"):
        export_module(CallsLen(), torch.zeros(2, 3, 4))


class SplitsBySizes(toy.Planted):
    def forward(self, images):
        red, others = torch.ops.aten.split.sizes(images, [1, 2], 1)
        return super().forward(torch.cat([others, red], 1))


class SwitchesGradMode(toy.Planted):
    def forward(self, images):
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            features = self.features(images)
        return self.head(features.mean((2, 3)))


@pytest.mark.parametrize("model_class", [SplitsBySizes, SwitchesGradMode])
def test_openvino_converts_operations_missing_from_frontend(model_class):
    spec = build_spec(model := model_class())
    pixels = create_probe_pixels(spec.preprocessing, 5)
    expected = TorchEngine(model, spec, "cpu", Mode(), 1).run(pixels).logits
    actual = open_cpu_engine(model, spec, engine="openvino").engine.run(pixels).logits
    np.testing.assert_allclose(actual, expected, atol=1e-4)


class FlattensWithView(toy.Planted):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8 * 16 * 16, 3)

    def forward(self, images):
        return self.head(self.features(images).view(images.shape[0], -1))


@pytest.mark.parametrize("model_class", [toy.Deep, FlattensWithView])
def test_torch_engine_matches_model_on_concurrent_batches(model_class):
    spec = build_spec(model := model_class(), "features")
    batches = np.random.default_rng(0).integers(0, 256, (12, 3, 64, 64, 3), np.uint8)
    engine = open_cpu_engine(model, spec, engine="torch", threads=3).engine
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(engine.run, batches))
    for pixels, actual in zip(batches, outputs, strict=True):
        images = normalize_pixels(torch.from_numpy(pixels), spec.preprocessing)
        np.testing.assert_allclose(actual.logits, model(images), atol=1e-4)
        features = model.features(images).permute(0, 2, 3, 1)
        np.testing.assert_allclose(actual.features, features, atol=1e-4)
    assert all(weight.is_contiguous() for weight in model.parameters())
