"""OpenVINO and PyTorch heads reproduce the full model's logits and gradients."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional

import synthetic
import toy
from conceptserve import Explainer
from conceptserve.core.options import Runtime
from conceptserve.engines.base import Mode, make_one_hot_grad_outputs
from conceptserve.engines.openvino import graph_head, head_gradient
from conceptserve.engines.openvino.graph_cache import load_classifier_graph
from conceptserve.engines.selection import open_engine
from conceptserve.engines.torch.engine import TorchEngine
from conceptserve.engines.torch.traced_head import TracedHead
from conceptserve.models import loading
from conceptserve.models.execution.features import FeatureExtractor
from conceptserve.models.spec import create_probe_pixels
from specs import build_spec, open_cpu_engine


class ChecksItsInput(toy.Deep):
    def forward(self, images, return_features=False):
        assert images.ndim == 4
        if images.shape[1] == 1:
            images = images.repeat(1, 3, 1, 1)
        features = self.features(images)
        return features if return_features else self.head(features.mean((2, 3)))


class ReadsTheBatchSize(toy.Deep):
    def forward(self, images):
        count, _, _, _ = images.shape
        return {"logits": self.head(self.features(images).view(count, 8, -1).mean(2))}


class MutatesFeatures(toy.Deep):
    def forward(self, images):
        features = self.features(images)
        features.mul_(3)
        return self.head(features.mean((2, 3))).softmax(1)


class Gate(nn.Module):
    def forward(self, values):
        return torch.stack([row if row.sum() > 0.3 else -row for row in values])


class BranchesInASubmodule(toy.Deep):
    def __init__(self):
        super().__init__()
        self.head.insert(0, Gate())


class BranchesOnValues(toy.Deep):
    def forward(self, images):
        pooled = self.features(images).mean((2, 3))
        return self.head(pooled if pooled.max().item() > 0 else -pooled)


class BranchesOnTheBatchSize(toy.Deep):
    def forward(self, images):
        pooled = self.features(images).mean((2, 3))
        return self.head(pooled if images.size(0) == 1 else 2 * pooled)


def create_small_vgg():
    model = torchvision.models.VGG(torchvision.models.vgg.make_layers([8, "M", 8, "M"]), 9, False)
    model.classifier = nn.Sequential(nn.Linear(8 * 49, 32), nn.ReLU(True), nn.Linear(32, 9))
    return model


def create_small_timm_vgg():
    return timm.models.vgg.VGG([8, "M", 8, "M", "M", 8], 9, mlp_ratio=2)


def create_small_convnext():
    blocks = [
        torchvision.models.convnext.CNBlockConfig(*config) for config in ((8, 16, 1), (16, None, 1))
    ]
    return torchvision.models.ConvNeXt(blocks, num_classes=9)


def create_small_vit():
    model = torchvision.models.VisionTransformer(56, 14, 3, 2, 16, 32, num_classes=9)
    nn.init.normal_(model.heads.head.weight)  # torchvision initializes it to zero.
    return model


MODELS = {
    "resnet": (lambda: timm.create_model("test_resnet"), "layer2"),
    "timm-vgg": (create_small_timm_vgg, None),
    "timm-vit": (lambda: timm.create_model("test_vit", img_size=56, patch_size=14), None),
    "timm-convnext": (lambda: timm.create_model("test_convnext"), None),
    "timm-mobilenetv3": (lambda: timm.create_model("mobilenetv3_small_050"), None),
    "torchvision-vgg": (create_small_vgg, None),
    "torchvision-vit": (create_small_vit, None),
    "torchvision-convnext": (create_small_convnext, None),
    "checks-its-input": (ChecksItsInput, "features"),
    "reads-the-batch-size": (ReadsTheBatchSize, "features"),
    "works-in-place": (MutatesFeatures, "features"),
    "branches-in-a-submodule": (BranchesInASubmodule, "features"),
}


@pytest.mark.parametrize("name", MODELS)
def test_traced_head_matches_full_model(name):
    torch.manual_seed(0)
    create_model, layer = MODELS[name]
    spec = build_spec(model := create_model(), layer, size=56)
    assert not spec.split.linear_head
    pixels, grad_outputs = (
        create_probe_pixels(spec.preprocessing, 3),
        make_one_hot_grad_outputs([0, 2, 1]),
    )
    full_outputs = TorchEngine(model, spec, "cpu", Mode(), 1).run(pixels, grad_outputs)
    output = FeatureExtractor(model, spec.preprocessing, spec.split)(torch.tensor(pixels))[1]
    # With zeroed pixels, the result can depend only on the layer's output.
    head_outputs = TracedHead(model, spec)(0 * pixels, output.numpy(), grad_outputs)
    for actual, expected in zip(
        head_outputs,
        (full_outputs.logits, full_outputs.features, full_outputs.gradients),
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


class EveryActivation(toy.Deep):
    def __init__(self):
        super().__init__()
        self.wide, self.head = nn.Linear(8, 64), nn.Linear(64, 3)
        nn.init.normal_(self.wide.weight, std=20)  # Cover every piece of each activation.

    def forward(self, images):
        a, b, c, d, e, f, g, h = self.wide(self.features(images).mean((2, 3))).chunk(8, 1)
        parts = (
            *(a.relu(), functional.leaky_relu(b, 0.2), functional.silu(c), functional.hardswish(d)),
            *(functional.gelu(e, approximate="tanh"), functional.gelu(f) - a),
            *(-g.tanh() * h.sigmoid(), a / (2 + b * b)),
        )
        return self.head(torch.cat(parts, 1))


def create_timm_vit(**settings):
    return timm.create_model("test_vit", img_size=56, patch_size=14, depth=2, **settings)


DERIVABLE_MODELS = {
    "timm-vit": (create_timm_vit, None, True),
    "plain-norms": (create_timm_vit, None, False),
    "mean-of-tokens": (lambda: create_timm_vit(global_pool="avg"), None, True),
    "torchvision-vit": (create_small_vit, None, True),
    "torchvision-convnext": (create_small_convnext, None, True),
    "every-activation": (EveryActivation, "features", True),
}


def assert_equals_autograd(engine, model, spec):
    """Compare on a full batch plus one image, with pixels that differ from the probe's."""
    pixels = np.random.default_rng(0).integers(0, 256, (5, *spec.preprocessing.shape), np.uint8)
    grad_outputs = make_one_hot_grad_outputs([0, 2, 1, 1, 0])
    actual = engine.run(pixels, grad_outputs)
    for name, expected in vars(
        TorchEngine(model, spec, "cpu", Mode(), 1).run(pixels, grad_outputs)
    ).items():
        errors = np.abs(getattr(actual, name) - expected)
        assert errors.max(initial=0) <= 1e-4 * np.abs(expected).max(initial=0), name
    return actual


@pytest.mark.parametrize("name", DERIVABLE_MODELS)
@pytest.mark.slow
def test_cached_graph_matches_autograd_without_model(name):
    torch.manual_seed(0)
    create_model, layer, hold_norms = DERIVABLE_MODELS[name]
    spec = build_spec(model := create_model(), layer, size=56, library="timm")
    spec = spec.model_copy(
        update={"split": spec.split.model_copy(update={"hold_norms": hold_norms})}
    )
    load_classifier_graph(spec, lambda: model)
    engine = open_engine(spec, pytest.fail, Runtime(engine="openvino", threads=1)).engine
    actual = assert_equals_autograd(engine, model, spec)
    assert (actual.gradients.shape[1:3] == (1, 1)) == (spec.split.layer.layout != "tokens")


def test_vit_last_block_computes_only_class_token(monkeypatch):
    spec, matmul_shapes = build_spec(model := create_timm_vit(), size=56), []

    def record_matmul_shapes(head, hold_norms):
        nodes = [node for node in head.get_ops() if node.get_type_name() == "MatMul"]
        matmul_shapes.append([list(node.shape) for node in nodes])
        return head_gradient.derive_backward_graph(head, hold_norms)

    monkeypatch.setattr(graph_head, "derive_backward_graph", record_matmul_shapes)
    load_classifier_graph(spec, lambda: model)
    # Only the keys and the values have a row for each of the 17 tokens.
    assert [shape for shape in matmul_shapes[-1] if shape[-2] == 17] == [[4, 17, 64]] * 2


@pytest.mark.parametrize("rule", [None, lambda step: step.gradient], ids=["missing", "wrong"])
def test_head_without_valid_gradient_rule_runs_in_torch(rule, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setitem(head_gradient._GRADIENT_RULES, "Tanh", rule)
    spec = build_spec(model := toy.Deep(), "features")
    assert_equals_autograd(open_cpu_engine(model, spec, engine="openvino").engine, model, spec)
    assert ("gradients differ" if rule else "no rule for the gradient of Tanh") in caplog.text


def test_stored_graph_is_served_without_restoring_model(bake_toy, monkeypatch):
    bundle, image = bake_toy(toy.Deep()), synthetic.make_patched_image(500, ["red"])[0]
    first = Explainer.load(bundle, engine="openvino", threads=1).explain(image)
    monkeypatch.setattr(loading, "restore_model", pytest.fail)
    assert (
        Explainer.load(bundle, engine="openvino", threads=1).explain(image).target == first.target
    )


@pytest.mark.parametrize(
    ("create_model", "cause"),
    [(BranchesOnValues, "values of its input"), (BranchesOnTheBatchSize, "branches on")],
)
def test_untraceable_model_runs_in_torch(create_model, cause, caplog):
    model = create_model()
    assert open_cpu_engine(model, build_spec(model, "features")).name == "torch-cpu"
    assert cause in caplog.text


def test_traced_head_lets_other_threads_run_modules():
    other_module, outputs = nn.Linear(2, 2), []

    class Interrupted(toy.Deep):
        def forward(self, images):
            with ThreadPoolExecutor(1) as pool:
                outputs.append(pool.submit(other_module, torch.ones(2)).result())
            return super().forward(images)

    spec = build_spec(model := Interrupted(), "features")
    outputs.clear()
    TracedHead(model, spec)
    torch.testing.assert_close(outputs, [other_module(torch.ones(2))])


class ChannelNorm(nn.LayerNorm):
    def forward(self, images):
        return super().forward(images.movedim(1, -1)).movedim(-1, 1)


@pytest.mark.parametrize("bias", [True, False])
def test_custom_channel_norm_is_held_like_timm_norm(bias):
    torch.manual_seed(0)
    layer, head, gradients = nn.Conv2d(3, 6, 8, 8), nn.Linear(6 * 4 * 4, 3), []
    for norm in (timm.layers.LayerNorm2d(6), ChannelNorm(6, 1e-6, bias=bias)):
        model = loading.freeze_module(nn.Sequential(layer, norm, nn.Flatten(), head))
        spec = build_spec(model, "0", size=32)
        engine = TorchEngine(model, spec, "cpu", Mode(), 1)
        gradients.append(
            engine.run(
                create_probe_pixels(spec.preprocessing), make_one_hot_grad_outputs([0, 2])
            ).gradients
        )
    np.testing.assert_allclose(*gradients, atol=1e-5)
