"""Loading, baking and explaining user-supplied models."""

import os
import threading
import time

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image
from torch import nn

import synthetic
import toy
from conceptserve import Explainer
from conceptserve.core.errors import ModelError, OptionError
from conceptserve.engines import hardware, selection
from conceptserve.engines.agreement import Agreement
from conceptserve.engines.torch.engine import CpuProvider
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.models import loading
from conceptserve.models.execution.features import FeatureExtractor
from conceptserve.models.introspection import infer_model_spec
from conceptserve.models.settings import ModelSettings
from conceptserve.models.spec import create_probe_pixels
from conceptserve.models.split import find_split
from helpers import FIXTURES, assert_same

IMAGE = synthetic.make_patched_image(500, ["red", "blue"])[0]
INPUT = toy.transform(Image.fromarray(IMAGE))[None]


def explain_image(bundle, model, engine="torch", **options):
    return Explainer.load(bundle, model=model, engine=engine).explain(IMAGE, **options)


def get_prediction_values(result, field):
    return [
        getattr(prediction, field)
        for prediction in sorted(result.predictions, key=lambda p: p.index)
    ]


class FinalActivation(toy.Planted):
    def __init__(self, function, outputs=3):
        super().__init__(outputs)
        self.function = function

    def forward(self, images):
        return self.function(super().forward(images))


@pytest.mark.parametrize(
    ("final_activation", "to_probabilities"),
    [
        (nn.Softmax(1), torch.softmax),
        (lambda logits: logits.log_softmax(1), torch.softmax),
        (torch.sigmoid, lambda logits, _: logits.sigmoid()),
        (lambda logits: {"logits": logits}, torch.softmax),
    ],
    ids=["softmax", "log-softmax", "multi-label", "dict"],
)
@pytest.mark.parametrize("engine", ["torch", "openvino"])
def test_logits_precede_final_activation(bake_toy, final_activation, to_probabilities, engine):
    result = explain_image(
        bake_toy(FinalActivation(final_activation)), FinalActivation(final_activation), engine
    )
    logits = toy.Planted()(INPUT)[0].detach()
    np.testing.assert_allclose(get_prediction_values(result, "logit"), logits, atol=0.001)
    np.testing.assert_allclose(
        get_prediction_values(result, "probability"), to_probabilities(logits, 0), atol=0.001
    )


def test_single_logit_explains_both_classes(bake_toy):
    model = FinalActivation(lambda logits: logits[:, 0], outputs=1)
    bundle = bake_toy(model, labels=["cold", "warm"])
    warm, cold = (explain_image(bundle, model, target=label) for label in ("warm", "cold"))
    probability = model(INPUT).sigmoid().item()
    assert get_prediction_values(warm, "probability") == pytest.approx(
        [1 - probability, probability], abs=1e-4
    )
    assert warm.concepts[0].contribution == -cold.concepts[0].contribution != 0


def test_bake_and_explain_do_not_modify_module(bake_toy):
    model = toy.Deep().train()
    bundle = bake_toy(model)
    result = explain_image(bundle, model)
    assert not bundle.manifest.model.split.linear_head
    assert model.training
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    assert not any(module._forward_hooks for module in model.modules())
    np.testing.assert_allclose(
        get_prediction_values(result, "logit"), model.eval()(INPUT)[0].detach(), atol=0.001
    )


def test_explain_supports_layer_before_in_place_relu(bake_toy):
    model = toy.Planted().requires_grad_(False)
    bundle = bake_toy(model, layer="features.3")
    explainer = Explainer.load(bundle, model=model, engine="torch")
    assert {concept.name for concept in explainer.explain(IMAGE).concepts} == {"red", "blue"}
    assert not bundle.manifest.model.split.linear_head


class Bypassed(toy.Deep):
    def __init__(self):
        super().__init__()
        self.beside = nn.Conv2d(3, 8, 1)

    def forward(self, images):
        beside = self.beside(images).mean((2, 3))
        return self.head(self.features(images).mean((2, 3)) + beside)


@pytest.mark.parametrize(
    ("model", "expected_engine"), [(toy.Deep, "openvino-cpu"), (Bypassed, "torch-cpu")]
)
def test_auto_engine_uses_openvino_unless_layer_is_bypassed(bake_toy, model, expected_engine):
    bundle = bake_toy(model(), layer="features")
    auto_explainer, torch_explainer = (
        Explainer.load(bundle, model=model(), device="cpu", engine=engine, threads=2)
        for engine in ("auto", "torch")
    )
    assert auto_explainer.inference.name == expected_engine
    images = [synthetic.make_patched_image(seed, ["red", "blue"])[0] for seed in range(11)]
    for pair in zip(auto_explainer.explain(images), torch_explainer.explain(images), strict=True):
        assert_same(*(result.model_dump(exclude={"model": {"engine"}}) for result in pair))
    # Where both explainers run on PyTorch, the comparison above cannot fail.
    expected_logits = model().eval()(INPUT)[0].detach()
    np.testing.assert_allclose(
        get_prediction_values(auto_explainer.explain(IMAGE), "logit"), expected_logits, atol=1e-3
    )


def test_many_option_does_not_change_results(toy_bundle):
    default, many = (Explainer.load(toy_bundle, model=toy.Planted(), many=m) for m in (False, True))
    images = [synthetic.make_patched_image(seed, ["green"])[0] for seed in range(5)]
    for expected, actual in zip(default.explain(images), many.explain(images), strict=True):
        assert_same(expected.model_dump(), actual.model_dump())


def test_find_split_lists_valid_layers_for_unknown_layer():
    model = loading.load_model(timm.create_model("resnet18")).module
    with pytest.raises(ModelError, match=r"Did you mean 'layer4'.*layer1, .*layer3, "):
        find_split(model, Preprocessing(size=64), "layr4")


def test_held_norm_gradient_treats_scale_as_constant():
    class Normed(toy.Planted):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(8)

        def forward(self, images):
            return self.head(self.norm(self.features(images).mean((2, 3))))

    model, preprocessing = Normed().requires_grad_(False), Preprocessing(**toy.PREPROCESSING)
    extractor = FeatureExtractor(model, preprocessing, find_split(model, preprocessing).split)
    logits, output, _ = extractor.run(
        torch.tensor(create_probe_pixels(preprocessing, 1)), differentiable=True
    )
    pooled = output.mean((2, 3))
    frozen = model.head((pooled - pooled.mean()) / (pooled.var(correction=0) + 1e-5).sqrt().item())
    torch.testing.assert_close(logits, frozen)
    torch.testing.assert_close(*(torch.autograd.grad(y[0, 0], output) for y in (logits, frozen)))


def test_explain_supports_grayscale_non_square_input(bake_toy):
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(1, 8, 5, 4, 2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 3),
    )
    model = nn.Sequential(*layers)
    preprocessing = {
        "size": [32, 64],
        "mode": "letterbox",
        "mean": [0.5],
        "std": [0.2],
        "fill": [0],
    }
    result = explain_image(
        bake_toy(model, preprocessing=preprocessing), model, concepts="all", heatmaps=True
    )
    resized = np.asarray(Image.fromarray(IMAGE).convert("L").resize((32, 32), Image.BILINEAR))
    inputs = (torch.tensor(np.pad(resized, [(0, 0), (16, 16)]))[None, None] / 255 - 0.5) / 0.2
    np.testing.assert_allclose(
        get_prediction_values(result, "logit"), model(inputs)[0].detach(), atol=0.001
    )
    assert result.image.view == [0, 0, 96, 96]
    assert result.concepts[0].heatmap.box == [-48, 0, 144, 96]


@pytest.mark.parametrize("library", ["timm", "torchvision"])
@pytest.mark.parametrize("name", ["tuned.safetensors", "tuned.pth"])
@pytest.mark.slow
def test_load_model_restores_finetuned_checkpoint(tmp_path, library, name):
    create_model = timm.create_model if library == "timm" else torchvision.models.get_model
    state = create_model("resnet18", num_classes=7).state_dict()
    if name.endswith(".pth"):
        torch.save(
            {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}},
            tmp_path / name,
        )
    else:
        safetensors.torch.save_file(state, tmp_path / name)
    loaded = loading.load_model(f"{library}/resnet18", tmp_path / name)
    spec = infer_model_spec(loaded, ModelSettings(), list("abcdefg"), Preprocessing(size=64))
    restored = loading.restore_model(spec, tmp_path / name, None)
    torch.testing.assert_close(restored.state_dict(), state)
    assert spec.split.layer.name == "layer4"
    with pytest.raises(ModelError, match="7 outputs, but 3 labels"):
        infer_model_spec(loaded, ModelSettings(), list("abc"), Preprocessing(size=64))


def test_timm_module_records_architecture_reference():
    loaded = loading.load_model(timm.create_model("resnet18", num_classes=4))
    spec = infer_model_spec(loaded, ModelSettings(), None, Preprocessing(size=64))
    assert (spec.name, spec.architecture.reference) == ("resnet18", "resnet18.a1_in1k")


def test_load_model_does_not_execute_checkpoint_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"state_dict": Payload()}, tmp_path / "trap.pt")
    with pytest.raises(ModelError, match="could run code"):
        loading.load_model("resnet18", tmp_path / "trap.pt")
    assert not (tmp_path / "sprung").exists()


def test_explainer_load_rejects_mismatched_model(toy_bundle, tmp_path):
    with pytest.raises(ModelError, match="--model MODULE:FACTORY"):
        Explainer.load(FIXTURES / "format-1/taught")
    with pytest.raises(ModelError, match="gives other logits"):
        Explainer.load(toy_bundle, model=toy.Doubled(), engine="torch")
    torch.save(timm.create_model("resnet18").state_dict(), tmp_path / "other.pt")
    with pytest.raises(ModelError, match="other weights"):
        Explainer.load(model=tmp_path / "other.pt")


def test_get_index_accepts_label_synonym_wordnet_id_or_index(explainer):
    get_index = explainer.spec.classes.get_index
    assert {
        get_index(name) for name in ("chain saw", "Chain_Saw", "chainsaw", "n03000684", "491")
    } == {491}
    with pytest.raises(OptionError, match="134 and 517"):
        get_index("crane")
    with pytest.raises(OptionError, match="Did you mean 'zebra'"):
        get_index("zebr")


@pytest.mark.parametrize(
    ("change", "has_bfloat16", "expected"),
    [
        ({}, True, "bfloat16"),
        ({}, False, "float32"),
        ({"photos": 499}, True, "float32"),
        ({"same_top_1": 0.985}, True, "float32"),
        ({"shared_filters": 0.96}, True, "float32"),
        ({"engine": "openvino-cpu"}, True, "float32"),
    ],
)
def test_auto_precision_applies_agreement_thresholds(
    toy_bundle, monkeypatch, change, has_bfloat16, expected
):
    monkeypatch.setattr(CpuProvider, "has_bfloat16", lambda self: has_bfloat16)
    passing_fields = {
        "engine": "torch-cpu",
        "photos": 500,
        "same_top_1": 0.99,
        "shared_filters": 0.97,
    }
    agreements = [Agreement(precision="bfloat16", margin_error=0.1, **passing_fields | change)]
    settings = selection.Runtime(engine="torch", device="cpu")
    module = toy.Planted().requires_grad_(False)
    engine = selection.open_engine(toy_bundle.manifest.model, lambda: module, settings, agreements)
    assert engine.mode.precision == expected


@pytest.mark.parametrize(
    ("quota", "expected"), [("100000 100000", 1), ("50000 100000", 1), ("max 100000", None)]
)
def test_count_cpus_respects_cgroup_quota(tmp_path, quota, expected):
    (tmp_path / "cpu.max").write_text(quota)
    assert hardware.count_cpus(tmp_path) == (expected or os.process_cpu_count())


def test_openvino_serializes_graph_builds(toy_bundle, monkeypatch):
    """Concurrent initialization of OpenVINO's bindings can deadlock."""
    from conceptserve.engines.openvino import rewriting

    lock, overlaps = threading.Lock(), []

    def rewrite(model, threads, careful):
        overlaps.append(lock.locked())
        with lock:
            time.sleep(0.2)
        return rewriting.RewriteSummary([], 0)

    monkeypatch.setattr(rewriting, "rewrite_graph", rewrite)
    explainer = Explainer.load(toy_bundle, model=toy.Planted(), engine="openvino", threads=2)
    explainer.explain([IMAGE] * 8)
    assert len(overlaps) > 1
    assert not any(overlaps)
