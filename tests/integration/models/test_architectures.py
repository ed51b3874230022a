"""Tests parametrized over common architectures with pretrained weights."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import conceptserve
import synthetic
from conceptserve.engines.base import Mode, make_one_hot_grad_outputs
from conceptserve.engines.openvino.graph_cache import load_classifier_graph
from conceptserve.engines.torch.engine import TorchEngine
from conceptserve.models.execution.features import as_grid, normalize_pixels
from conceptserve.models.spec import create_probe_pixels

LAYERS = {
    "resnet18.tv_in1k": ("layer4", True),
    "resnet50.tv_in1k": ("layer4", True),
    "vgg16.tv_in1k": ("features.29", False),
    "efficientnet_b0.ra_in1k": ("bn2", True),
    "mobilenetv3_small_100.lamb_in1k": ("blocks", False),
    "convnext_atto.d2_in1k": ("stages", False),
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k": ("blocks.10", False),
}
WINOGRAD_LAYER_COUNTS = {"resnet18.tv_in1k": 13, "resnet50.tv_in1k": 13, "vgg16.tv_in1k": 12}


@pytest.fixture(scope="module")
def bake_inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("patterns")
    synthetic.write_pattern_directories(root / "patterns", 8, ["stripes", "dots"])
    synthetic.write_pattern_directories(root / "classes", 2, ["checks"])
    (root / "classes" / "checks").rename(root / "classes" / "crossword")
    synthetic.write_image_directory(root / "photos", 12)
    return {
        "concepts": root / "patterns",
        "classes": root / "classes",
        "reference": root / "photos",
    }


MARKS = {
    "resnet18.tv_in1k": (),
    "resnet50.tv_in1k": pytest.mark.figures,
    "vgg16.tv_in1k": pytest.mark.figures,
}
MODELS = [pytest.param(name, marks=MARKS.get(name, pytest.mark.slow)) for name in LAYERS]


@pytest.fixture(scope="module", params=MODELS)
def baked_model(request, bake_inputs, tmp_path_factory):
    out = tmp_path_factory.mktemp("bundle")
    bundle = conceptserve.bake(request.param, out=out, min_samples=8, **bake_inputs)
    return SimpleNamespace(
        name=request.param,
        spec=bundle.manifest.model,
        explainer=conceptserve.Explainer.load(out),
        model=timm.create_model(request.param, pretrained=True).eval().requires_grad_(False),
    )


def test_bake_selects_expected_layer_and_engine(baked_model):
    layer, has_linear_head = LAYERS[baked_model.name]
    assert baked_model.spec.split.layer.name == layer
    assert bool(baked_model.spec.split.linear_head) == has_linear_head
    assert baked_model.explainer.inference.name == "openvino-cpu"


def test_cached_graph_includes_head_except_for_vgg(baked_model):
    graph = load_classifier_graph(baked_model.spec, pytest.fail)
    assert graph.has_head(baked_model.spec.split) == ("vgg" not in baked_model.name)


def test_openvino_engine_matches_torch_engine(baked_model):
    pixels, grad_outputs = (
        create_probe_pixels(baked_model.spec.preprocessing, 5),
        make_one_hot_grad_outputs([0, 7, 340, 340, 999]),
    )
    torch_outputs = TorchEngine(baked_model.model, baked_model.spec, "cpu", Mode(), 2).run(
        pixels, grad_outputs
    )
    for name, values in vars(baked_model.explainer.engine.run(pixels, grad_outputs)).items():
        expected = getattr(torch_outputs, name)
        # With tied inputs, max pooling may route the gradient to either cell.
        errors = np.abs(values - expected) > 1e-4 * np.abs(expected).max(initial=0)
        assert errors.sum() <= (name == "gradients") * errors.size / 10_000, name


def test_rewrites_find_convolutions_of_exported_graph(baked_model):
    engine = baked_model.explainer.engine
    engine.run(create_probe_pixels(baked_model.spec.preprocessing, 4))
    assert len(engine.rewrites[4, 1].tile_sizes) == WINOGRAD_LAYER_COUNTS.get(baked_model.name, 0)


def test_explain_logits_match_timm(baked_model):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(baked_model.model))
    image = Image.fromarray(synthetic.make_crop(0, (400, 300)))
    expected_logits = baked_model.model(transform(image)[None])[0]
    predictions = baked_model.explainer.explain(image, top_k=1000).predictions
    np.testing.assert_allclose(
        [p.logit for p in predictions], expected_logits[[p.index for p in predictions]], atol=0.001
    )


def test_explain_detects_unseen_pattern_and_terms_sum_to_logit(baked_model):
    result = baked_model.explainer.explain(
        synthetic.make_pattern("stripes", 99), target="crossword", versus="zebra"
    )
    assert [concept.name for concept in result.concepts if concept.confidence > 0.5] == ["stripes"]
    assert result.tcav[0].q_value is not None
    target = result.target
    total = target.baseline + sum(c.contribution for c in result.concepts) + target.unexplained
    assert total == pytest.approx(target.logit, abs=1e-4)


def test_torch_engine_gradients_match_finite_differences(baked_model):
    spec = baked_model.spec.model_copy(
        update={"split": baked_model.spec.split.model_copy(update={"hold_norms": False})}
    )
    layer, pixels = spec.split.layer, create_probe_pixels(spec.preprocessing, 1)
    engine = TorchEngine(baked_model.model, spec, "cpu", Mode(), 2)
    gradient = engine.run(pixels, lambda logits: np.eye(1000, dtype="f")[[340]]).gradients
    direction = torch.randn(1, *layer.grid, layer.channels, generator=torch.manual_seed(0)).double()
    float64_model = copy.deepcopy(baked_model.model).double()

    def compute_logit(epsilon):
        def perturb_output(module, inputs, output):
            # Skip zeros: max pooling after ReLU has ties there and is not differentiable.
            direction.mul_(as_grid(output, layer) != 0)
            as_grid(output, layer).add_(epsilon * direction)

        with float64_model.get_submodule(layer.name).register_forward_hook(perturb_output):
            return float64_model(
                normalize_pixels(torch.tensor(pixels), spec.preprocessing).double()
            )[0, 340]

    slope = float(compute_logit(1e-6) - compute_logit(-1e-6)) / 2e-6
    assert abs(slope) > 1e-4
    assert (gradient * direction.numpy()).sum() == pytest.approx(slope, rel=0.01)
