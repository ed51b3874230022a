"""A bake's behavioral model checks, and the model types that they accept or reject."""

import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torchvision import transforms
from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm

import synthetic
import toy
from conceptserve import Explainer
from conceptserve.baking import planning
from conceptserve.core.errors import ModelError
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.models import loading
from conceptserve.models.checks import check_model
from conceptserve.models.execution.features import FeatureExtractor, normalize_pixels
from conceptserve.models.execution.hooks import create_norm_hooks, register_hooks
from conceptserve.models.graphs.torch_export import export_graph
from conceptserve.models.introspection import infer_model_spec
from conceptserve.models.settings import ModelSettings
from specs import open_cpu_engine

PREPROCESSING = Preprocessing(**toy.PREPROCESSING)
PIXELS = np.stack(
    [PREPROCESSING.apply(Image.open(f).convert("RGB"))[0] for f in synthetic.IMAGE_PATHS[:3]]
)
IMAGES = normalize_pixels(torch.from_numpy(PIXELS), PREPROCESSING)


def create_network(stride=4):
    features = nn.Sequential(nn.Conv2d(3, 8, 2 * stride, 2 * stride), nn.ReLU())
    network = nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    nn.init.normal_(network[3].weight, std=3)
    return network


class Composite(nn.Module):
    """Two networks, which `function(self, images)` combines."""

    def __init__(self, function, second_stride=4):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = create_network(), create_network(second_stride)
        self.function = function

    def forward(self, images):
        return self.function(self, images)


def infer_checked_spec(model, **settings):
    """Return the frozen model and its spec, after the checks that a bake runs."""
    loaded = loading.load_model(model)
    spec = infer_model_spec(loaded, ModelSettings(**settings), None, PREPROCESSING)
    check_model(loaded.module, spec, PIXELS)
    return loaded.module, spec


def run_engine(model, spec, engine="torch"):
    """Return the outputs, with the gradient of logit 0."""
    return open_cpu_engine(model, spec, engine=engine, threads=1).engine.run(
        PIXELS, lambda logits: np.eye(logits.shape[1], dtype=np.float32)[[0] * len(logits)]
    )


RETURNS_PROBABILITIES = {
    "averaged": ("softmax", lambda m, x: (m.first(x).softmax(1) + m.second(x).softmax(1)) / 2),
    "exp": ("softmax", lambda m, x: m.first(x).log_softmax(1).exp()),
    "manual": ("softmax", lambda m, x: (e := m.first(x).exp()) / e.sum(1, keepdim=True)),
    "reordered": ("softmax", lambda m, x: m.first(x).softmax(1).flip(1)),
    "sigmoids": ("sigmoid", lambda m, x: (m.first(x).sigmoid() + m.second(x).sigmoid()) / 2),
    "subset": ("sigmoid", lambda m, x: m.first(x).softmax(1)[:, 1:]),
}


@pytest.mark.parametrize("name", RETURNS_PROBABILITIES)
def test_engine_serves_returned_probabilities(name):
    expected_output, function = RETURNS_PROBABILITIES[name]
    model, spec = infer_checked_spec(Composite(function))
    assert spec.output == expected_output
    served = spec.compute_probabilities(run_engine(model, spec).logits)
    np.testing.assert_allclose(served, model(IMAGES), atol=1e-4)


def test_engine_normalizes_percentages():
    model, spec = infer_checked_spec(Composite(lambda m, x: 100 * m.first(x).softmax(1)))
    served = spec.compute_probabilities(run_engine(model, spec).logits)
    np.testing.assert_allclose(served, model(IMAGES) / 100, atol=1e-5)


def test_gradient_of_returned_probabilities_survives_saturation():
    def compute_logits(model, images):
        return model.first(images) + torch.tensor([20.0, 0, 0])

    def compute_centered_logits(model, images):
        return (logits := compute_logits(model, images)) - logits.mean(1, keepdim=True)

    actual, expected = (
        run_engine(*infer_checked_spec(Composite(function))).gradients
        for function in (
            lambda m, x: compute_logits(m, x).log_softmax(1).exp(),
            compute_centered_logits,
        )
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_infer_model_spec_keeps_logits_between_0_and_1():
    model, spec = infer_checked_spec(Composite(lambda m, x: 0.5 + m.first(x) / 100))
    assert ((model(IMAGES) - 0.5).abs() < 0.5).all()
    assert (spec.output, spec.split.returned_probabilities) == ("softmax", None)


def test_engine_serves_regression_value_after_final_sigmoid():
    module = Composite(lambda m, x: m.first(x)[:, 0].sigmoid())
    model, spec = infer_checked_spec(module, output="regression")
    assert spec.labels == ("value",)
    np.testing.assert_allclose(run_engine(model, spec).logits[:, 0], model(IMAGES), atol=1e-6)


def test_check_model_rejects_output_setting_that_contradicts_model():
    with pytest.raises(ModelError, match='output = "sigmoid", the served probabilities differ'):
        infer_checked_spec(Composite(lambda m, x: m.first(x).softmax(1)), output="sigmoid")


def apply_batch_norm(values):
    return functional.batch_norm(values, None, None, training=True)


def add_untraced_branch(model, images):
    return model.first(images) + model.second((255 * images).byte() / 255)


REJECTED_MODELS = {
    "dropout": (
        lambda m, x: m.first[3](functional.dropout(m.first[:3](x))),
        "is random.*operation dropout",
    ),
    "noise": (lambda m, x: m.first(x + torch.randn_like(x)), "is random.*operation randn_like"),
    "batch norm of a grid": (
        lambda m, x: m.first(apply_batch_norm(x)),
        "other images in its batch.*operation batch_norm",
    ),
    "batch norm of a vector": (
        lambda m, x: apply_batch_norm(m.first(x)),
        "other images in its batch.*operation batch_norm",
    ),
    "batch maximum": (lambda m, x: m.first(x / x.max()), "other images in its batch"),
    "batch size": (lambda m, x: m.first(x) * x.shape[0], "between a batch of 1 and a batch of"),
    "bypass": (lambda m, x: m.first(x) + x.mean((2, 3)), "bypasses every layer"),
    "untraced bypass": (add_untraced_branch, "bypasses the layer first.0"),
    "stacked views": (
        lambda m, x: m.first(torch.cat([x, x.flip(3)])).view(2, -1, 3).mean(0),
        "more than once on each image: it stacks 2 views",
    ),
    "crops": (
        lambda m, x: m.first(x[..., :32, :32]) + m.first(x[..., 32:, 32:]),
        "cannot be aligned.*more than once on crops",
    ),
}


@pytest.mark.parametrize("name", REJECTED_MODELS)
def test_bake_rejects_unsupported_model_with_cause(name, toy_data):
    function, message = REJECTED_MODELS[name]
    settings = {"labels": toy.LABELS, "preprocessing": toy.PREPROCESSING, "engine": "torch"}
    with pytest.raises(ModelError, match=message):
        planning.create_plan(Composite(function), concepts=toy_data / "patches", **settings)


PARALLEL_MODELS = {
    "ensemble": (lambda m, x: m.first(x) + 0.005 * m.second(x), 4, "first.0+second.0"),
    "unequal grids": (lambda m, x: m.first(x) + m.second(x), 3, "first.0+second.0"),
    "flip": (lambda m, x: m.first(x.flip(3)) + m.first(x), 4, "first.0+first.0@1"),
    "turn": (lambda m, x: m.first(x) + m.first(x.rot90(1, (2, 3))), 4, "first.0+first.0@1"),
}


@pytest.mark.parametrize("name", PARALLEL_MODELS)
def test_joint_layer_accounts_for_whole_logit(name):
    function, second_stride, expected_name = PARALLEL_MODELS[name]
    module = Composite(function, second_stride)
    for network in (module.first, module.second):
        nn.init.zeros_(network[3].bias)
    model, spec = infer_checked_spec(module)
    assert spec.split.layer.name == expected_name
    outputs = run_engine(model, spec)
    # The head is linear with no bias, so features × gradients sum to the logit.
    total = (outputs.features * outputs.gradients).sum(axis=(1, 2, 3))
    np.testing.assert_allclose(total, model(IMAGES)[:, 0], atol=1e-4)


@pytest.mark.parametrize("name", PARALLEL_MODELS)
def test_joint_layer_aligns_every_branch_with_image(name):
    model, spec = infer_checked_spec(Composite(*PARALLEL_MODELS[name][:2]))
    pixels = torch.zeros(2, 64, 64, 3, dtype=torch.uint8)
    pixels[1, :6, 8:12] = 255
    extractor = FeatureExtractor(model, PREPROCESSING, spec.split)
    blank, marked = extractor.run(pixels, differentiable=False)[1]
    for change in (marked - blank).abs().split(8, dim=2):
        assert change.sum(2).nonzero().tolist() == [[0, 1]]


def test_joint_layer_splits_transformer_before_last_block():
    module = Composite(lambda m, x: m.first(x) + m.second(x))
    module.second = timm.create_model("test_vit", img_size=64, num_classes=3, depth=2)
    assert infer_checked_spec(module)[1].split.layer.name == "first.0+second.blocks.0"


def test_named_layer_includes_bypassing_branch():
    module = Composite(lambda m, x: m.first(x) + m.second(x))
    assert (
        infer_checked_spec(module, layer="second.0.0")[1].split.layer.name == "second.0.0+first.0"
    )


def test_bundle_of_flip_averaging_model_serves_model_probabilities(bake_toy):
    model = Composite(lambda m, x: (m.first(x).softmax(1) + m.first(x.flip(3)).softmax(1)) / 2)
    bundle = bake_toy(model)
    assert json.loads((bundle.path / "manifest.json").read_text())["model"]["split"]["branches"]
    result = Explainer.load(bundle.path, engine="torch").explain(PIXELS[0])
    served = [p.probability for p in sorted(result.predictions, key=lambda p: p.index)]
    np.testing.assert_allclose(served, model(IMAGES)[0].detach(), atol=1e-4)


def create_frozen_forward(context):
    def run(model, images):
        with context():
            pooled = model.first[:3](images)
        return model.first[3](pooled.clone())

    return run


EQUIVALENT_WRAPPERS = {
    "features first": lambda m, x: (m.first[0](x), m.first(x)),
    "features last": lambda m, x: (m.first(x), m.first[0](x.flip(3))),
    "no_grad": create_frozen_forward(torch.no_grad),
    "inference_mode": create_frozen_forward(torch.inference_mode),
    "detach": lambda m, x: m.first[3](m.first[:3](x).detach()),
    "normalize": lambda m, x: m.first(transforms.Normalize([0.0] * 3, [1.0] * 3)(x)),
}


@pytest.mark.parametrize("name", EQUIVALENT_WRAPPERS)
def test_wrapped_network_is_explained_like_plain_network(name):
    def add_tanh(module):  # A non-linear head needs autograd at serving time.
        module.first[2] = nn.Sequential(nn.Flatten(), nn.Tanh())
        return module

    expected = run_engine(*infer_checked_spec(add_tanh(Composite(lambda m, x: m.first(x)))))
    model, spec = infer_checked_spec(add_tanh(Composite(EQUIVALENT_WRAPPERS[name])))
    exported = export_graph(model, spec)
    graph = loading.build_graph_model(exported.serialize_graph(), exported.state_dict())
    for module in (model, graph):
        actual = run_engine(module, spec)
        for field in ("logits", "features", "gradients"):
            np.testing.assert_allclose(getattr(actual, field), getattr(expected, field), atol=1e-6)


@pytest.mark.parametrize("data_format", ["channels_first", "channels_last"])
def test_norm_hooks_find_axis_when_width_equals_channel_count(data_format):
    torch.manual_seed(0)
    norm, axis = ConvNextLayerNorm(4, data_format=data_format), 1 if "first" in data_format else 3
    values, weights = torch.randn(2, 4, 4, 4, requires_grad=True), torch.randn(2, 4, 4, 4)
    with register_hooks(create_norm_hooks(norm, infer_checked_spec(create_network())[1].split)):
        actual = norm(values)
    scale = (values.var(axis, correction=0, keepdim=True) + norm.eps).sqrt().detach()
    expected = (values - values.mean(axis, keepdim=True)) / scale
    torch.testing.assert_close(
        *(torch.autograd.grad(y, values, weights) for y in (actual, expected))
    )
