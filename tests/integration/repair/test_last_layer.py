"""Finding the last linear layer of each kind of model, and writing its changed weights."""

import argparse
import zipfile
from fractions import Fraction

import numpy as np
import onnx
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from onnx.helper import make_node, make_tensor_value_info
from torch import nn

import toy
from conceptserve.baking.repair.export import WeightsExporter
from conceptserve.baking.repair.last_layer import LayerInputEngine, find_last_layer
from conceptserve.core.errors import ModelError
from conceptserve.core.options import Runtime
from conceptserve.engines.selection import open_engine
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.methods.repair import LayerUpdate
from conceptserve.models.auto_loader import CUSTOM_ARCHITECTURE, open_model
from conceptserve.models.introspection import infer_model_spec
from conceptserve.models.loaders.base import LoadedClassifier
from conceptserve.models.loaders.onnx_loader import onnxruntime
from conceptserve.models.settings import ModelSettings

PREPROCESSING = Preprocessing(**toy.PREPROCESSING)
PIXELS = np.random.default_rng(0).integers(256, size=(2, 64, 64, 3), dtype=np.uint8)
VIT_SIZES = {"img_size": 64, "embed_dim": 12, "depth": 2, "num_classes": 3}


class CustomHead(toy.Planted):
    """Applies `function` to the model and its pooled features."""

    def __init__(self, function, outputs=3):
        super().__init__(outputs)
        self.function, self.matrix = function, nn.Parameter(torch.randn(8, outputs))

    def forward(self, images):
        return self.function(self, self.features(images).mean((2, 3)))


def create_huggingface_vit():
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=64, num_hidden_layers=2, num_labels=3, **sizes)
    return transformers.ViTForImageClassification(config)


LINEAR_MODELS = {
    "pooled": (toy.Planted, ("head.weight", "head.bias")),
    "temperature": (toy.Doubled, ("head.weight", "head.bias")),
    "hidden_layer": (toy.Deep, ("head.3.weight", "head.3.bias")),
    "one_logit": (lambda: toy.Planted(1), ("head.weight", "head.bias")),
    "softmax": (
        lambda: CustomHead(lambda model, x: model.head(x).softmax(1)),
        ("head.weight", "head.bias"),
    ),
    "sigmoid": (
        lambda: CustomHead(lambda model, x: model.head(x).sigmoid()),
        ("head.weight", "head.bias"),
    ),
    "matmul": (lambda: CustomHead(lambda model, x: x @ model.matrix), ("matrix",)),
    "transposed_view": (
        lambda: CustomHead(lambda model, x: x @ model.head.weight.T + model.head.bias),
        ("head.weight", "head.bias"),
    ),
    "timm_vit": (
        lambda: timm.create_model("vit_tiny_patch16_224", **VIT_SIZES),
        ("head.weight", "head.bias"),
    ),
    "timm_two_heads": (
        lambda: timm.create_model("deit_tiny_distilled_patch16_224", **VIT_SIZES),
        ("head_dist.weight", "head_dist.bias"),
    ),
    "huggingface_vit": (create_huggingface_vit, ("classifier.weight", "classifier.bias")),
    "torchvision": (
        lambda: torchvision.models.VisionTransformer(64, 16, 2, 2, 8, 8, num_classes=3),
        ("heads.head.weight", "heads.head.bias"),
    ),
}


def infer_spec(module):
    loaded = LoadedClassifier.from_custom_module(module, "model")
    return infer_model_spec(loaded, ModelSettings(), None, PREPROCESSING)


def run_model(module, spec, layer):
    inference = open_engine(spec, lambda: module, Runtime(engine="torch", device="cpu"))
    engine = LayerInputEngine(inference.engine, layer)
    outputs = engine.run(PIXELS)
    return outputs.logits, engine.get_layer_inputs(outputs)


def draw_update(layer):
    weights = np.random.default_rng(0).normal(size=layer.matrix.shape)
    return LayerUpdate(weights, weights[:, 0] * bool(layer.bias_key))


@pytest.mark.parametrize("name", LINEAR_MODELS)
def test_update_changes_logits_as_recorded_inputs_predict(name):
    torch.manual_seed(0)
    create_model, expected_keys = LINEAR_MODELS[name]
    module = create_model()
    if name == "torchvision":  # It initializes its head with zeros.
        nn.init.normal_(module.heads.head.weight)
    spec = infer_spec(module)
    layer = find_last_layer(module, spec)
    assert layer.keys == expected_keys
    assert layer.is_pooled == (
        name in ("pooled", "one_logit", "softmax", "sigmoid", "transposed_view")
    )

    before, inputs = run_model(module, spec, layer)
    update = draw_update(layer)
    module.load_state_dict(layer.compute_tensors(module.state_dict(), update), strict=False)
    after, _ = run_model(module, infer_spec(module), find_last_layer(module, spec))
    expected = update.compute_change(inputs)
    assert (after - before)[:, -expected.shape[1] :] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda model, x: model.head(x).relu() + 2,
        lambda model, x: 5 * (model.head(x) / 20).tanh(),
        lambda model, x: 9 * x @ nn.functional.normalize(model.matrix, dim=0),
        lambda model, x: (model.head(x).softmax(1) + (x @ model.matrix).softmax(1)) / 2,
    ],
    ids=["relu", "tanh", "normalized_weights", "averaged_probabilities"],
)
def test_find_last_layer_rejects_nonlinear_ending_and_restores_weights(function):
    module = CustomHead(function)
    spec = infer_spec(module)
    with pytest.raises(ModelError, match="does not end in a linear layer"):
        find_last_layer(module, spec)
    assert infer_spec(module).weights_digest == spec.weights_digest


def export_update(module, source, target, weights_key=None):
    """Write `module` with a random update to `target`. Return the layer's stored tensors."""
    layer = find_last_layer(module, infer_spec(module))
    exporter = WeightsExporter(target, source, weights_key, module, PREPROCESSING.shape)
    exporter.check_round_trip(layer.keys)
    assert not target.exists()
    with exporter.stage_export(layer.compute_tensors(module.state_dict(), draw_update(layer))) as t:
        module.load_state_dict(t, strict=False)
        return t


def test_export_preserves_everything_else_in_training_checkpoint(tmp_path):
    module = toy.Planted().half().float()
    state = {f"model.{key}": value.half() for key, value in module.state_dict().items()}
    copy = {key: value.clone() for key, value in state.items()}
    extras = {"rate": Fraction(1, 3), "args": argparse.Namespace(epochs=2)}
    torch.save({"state_dict": state, "initial": copy, **extras}, tmp_path / "old.ckpt")
    tensors = export_update(module, tmp_path / "old.ckpt", tmp_path / "new.ckpt")

    assert zipfile.ZipFile(tmp_path / "new.ckpt").testzip() is None
    saved = torch.load(tmp_path / "new.ckpt", weights_only=False, mmap=True)
    assert {key: saved[key] for key in extras} == extras
    torch.testing.assert_close(saved["initial"], copy, rtol=0, atol=0)
    expected = state | {f"model.{key}": value.half() for key, value in tensors.items()}
    torch.testing.assert_close(saved["state_dict"], expected, rtol=0, atol=0)
    assert not torch.equal(expected["model.head.weight"], copy["model.head.weight"])


def test_export_changes_only_selected_prefix_of_safetensors(tmp_path):
    module = toy.Planted()
    items = module.state_dict().items()
    state = {f"{name}.{key}": value.clone() for name in ("ema", "teacher") for key, value in items}
    safetensors.torch.save_file(state, tmp_path / "old.safetensors", {"epoch": "3"})
    target = tmp_path / "new.safetensors"
    tensors = export_update(module, tmp_path / "old.safetensors", target, "teacher")
    expected = state | {f"teacher.{key}": value for key, value in tensors.items()}
    torch.testing.assert_close(safetensors.torch.load_file(target), expected, rtol=0, atol=0)
    assert safetensors.safe_open(target, "pt").metadata() == {"epoch": "3"}


def test_export_rejects_source_with_other_weights(tmp_path):
    state = toy.Planted().state_dict()
    torch.save(state | {"features.0.bias": state["features.0.bias"] + 1}, tmp_path / "old.pt")
    with pytest.raises(ModelError, match="does not hold the weights that the bundle was baked"):
        export_update(toy.Planted(), tmp_path / "old.pt", tmp_path / "new.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["old.pt"]


def test_export_writes_huggingface_directory(tmp_path):
    create_huggingface_vit().save_pretrained(tmp_path / "old")
    module = open_model(CUSTOM_ARCHITECTURE, tmp_path / "old", ModelSettings()).module
    tensors = export_update(module, tmp_path / "old", tmp_path / "new")
    saved = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "new")
    assert torch.equal(saved.classifier.weight, tensors["classifier.weight"])


ONNX_HEADS = {
    "gemm": [make_node("Gemm", ["flat", "rows", "bias"], ["scores"], transB=1)],
    "matmul_add": [
        make_node("MatMul", ["flat", "columns"], ["product"]),
        make_node("Add", ["bias", "product"], ["scores"]),
    ],
    "computed_weight_and_shared_bias": [
        make_node("Transpose", ["rows"], ["transposed"]),
        make_node("Gemm", ["flat", "transposed", "bias"], ["product"]),
        make_node("Add", ["product", "bias"], ["scores"]),
    ],
    "convolution": [
        make_node("Conv", ["pooled", "kernels", "bias"], ["planes"]),
        make_node("Flatten", ["planes"], ["scores"]),
    ],
}


@pytest.mark.parametrize("head", ONNX_HEADS)
def test_exported_onnx_file_gives_repaired_logits_in_onnx_runtime(head, tmp_path):
    shapes = {"stem": (8, 3, 16, 16), "rows": (3, 8), "columns": (8, 3), "kernels": (3, 8, 1, 1)}
    rng = np.random.default_rng(0)
    arrays = {k: rng.normal(0, 0.1, s).astype("f") for k, s in (shapes | {"bias": 3}).items()}
    nodes = [
        make_node("Conv", ["images", "stem"], ["grid"], strides=[16, 16]),
        make_node("Relu", ["grid"], ["features"]),
        make_node("GlobalAveragePool", ["features"], ["pooled"]),
        make_node("Flatten", ["pooled"], ["flat"]),
    ]
    graph = onnx.helper.make_graph(
        nodes + ONNX_HEADS[head],
        "test",
        [make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["batch", 3, 64, 64])],
        [make_tensor_value_info("scores", onnx.TensorProto.FLOAT, ["batch", 3])],
        [onnx.numpy_helper.from_array(value, name) for name, value in arrays.items()],
    )
    imports = [onnx.helper.make_opsetid("", 17)]
    source, target = tmp_path / "old.onnx", tmp_path / "new.onnx"
    onnx.save(onnx.helper.make_model(graph, opset_imports=imports, ir_version=9), source)
    module = open_model(CUSTOM_ARCHITECTURE, source, ModelSettings()).convert(PREPROCESSING.shape)
    images = torch.rand(2, 3, 64, 64)
    before = module(images)

    assert len(export_update(module, source, target)) == 2
    (actual,) = onnxruntime.InferenceSession(target).run(None, {"images": images.numpy()})
    assert actual == pytest.approx(module(images).numpy(), abs=1e-4)
    assert actual != pytest.approx(before.numpy(), abs=0.01)
