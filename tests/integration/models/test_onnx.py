"""Conversion of ONNX graphs from common exporters, compared with ONNX Runtime."""

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx import TensorProto
from onnx.helper import make_node, make_tensor_value_info

import toy
from conceptserve.baking import planning
from conceptserve.core.errors import ModelError
from conceptserve.models.graphs.onnx_converter import OnnxFile
from conceptserve.models.loaders.onnx_loader import onnxruntime

RNG = np.random.default_rng(0)
IMAGES = RNG.random((3, 3, 64, 64), np.float32)
SHAPES = {"kernel": (8, 3, 16, 16), "head": (3, 8), "scale": (8,), "bias": (8,), "mask": (16, 16)}
CONSTANTS = {name: RNG.normal(0, 0.2, shape).astype("f") for name, shape in SHAPES.items()} | {
    "axis_1": np.array([1]),
    "to_tokens": np.array([0, 8, 16]),
    "to_heads": np.array([0, 2, 4, 16]),
    "to_grid": np.array([0, 8, 4, 4]),
}


def save_model(
    path, body=(), ending=(), input_shape=("batch", 3, 64, 64), channels_last=False, opset=23
):
    """Write conv → `body` (from "grid" to "features") → pooling → dense → `ending` (op types)."""
    permutation = [0, 3, 1, 2] if channels_last else [0, 1, 2, 3]
    nodes = [
        make_node("Transpose", ["images"], ["planes"], perm=permutation),
        make_node("Conv", ["planes", "kernel"], ["grid"], strides=[16, 16]),
        *(body or [make_node("Relu", ["grid"], ["features"])]),
        make_node("GlobalAveragePool", ["features"], ["pooled"]),
        make_node("Flatten", ["pooled"], ["flat"]),
        make_node("Gemm", ["flat", "head"], ["scores_0"], transB=1),
        *(make_node(op, [f"scores_{i}"], [f"scores_{i + 1}"]) for i, op in enumerate(ending)),
    ]
    graph = onnx.helper.make_graph(
        nodes,
        "test",
        [make_tensor_value_info("images", TensorProto.FLOAT, input_shape)],
        [make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, ["batch", 3])],
        [onnx.numpy_helper.from_array(value, name) for name, value in CONSTANTS.items()],
    )
    imports = [onnx.helper.make_opsetid("", opset)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=imports, ir_version=11), path)
    return path


def run_onnxruntime(path, images=IMAGES):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options).run(None, {"images": images})[0]


def create_attention(shape, permutation, inputs=(), **attributes):
    return [
        make_node("Reshape", ["grid", shape], ["columns"]),
        make_node("Transpose", ["columns"], ["tokens"], perm=permutation),
        make_node("Attention", [*["tokens"] * 3, *inputs], ["attended"], **attributes),
        make_node("Transpose", ["attended"], ["mixed"], perm=permutation),
        make_node("Reshape", ["mixed", "to_grid"], ["features"]),
    ]


BODIES = {
    "attention 4-D": create_attention("to_heads", [0, 1, 3, 2], ["mask"], scale=0.1),
    "attention 3-D": create_attention("to_tokens", [0, 2, 1], q_num_heads=2, kv_num_heads=2),
    "L2 normalisation": [
        make_node("ReduceL2", ["grid", "axis_1"], ["norm"]),
        make_node("Shape", ["grid"], ["shape"]),
        make_node("Expand", ["norm", "shape"], ["expanded"]),
        make_node("Div", ["grid", "expanded"], ["features"]),
    ],
    "instance normalisation": [
        make_node("InstanceNormalization", ["grid", "scale", "bias"], ["normalised"], epsilon=0.1),
        make_node("Relu", ["normalised"], ["features"]),
    ],
}


@pytest.mark.parametrize("name", BODIES)
def test_convert_matches_onnxruntime(name, tmp_path):
    path = save_model(tmp_path / "net.onnx", BODIES[name])
    actual = OnnxFile(path).convert((64, 64, 3))(torch.from_numpy(IMAGES))
    np.testing.assert_allclose(actual, run_onnxruntime(path), atol=1e-5)


def test_convert_names_unsupported_attention_attribute(tmp_path):
    body = create_attention("to_heads", [0, 1, 3, 2], softcap=2.0)
    with pytest.raises(ModelError, match=r"operator Attention .*softcap is 2\.0; expected 0"):
        OnnxFile(save_model(tmp_path / "net.onnx", body)).convert((64, 64, 3))


@pytest.mark.parametrize("channels_last", [False, True])
def test_convert_infers_layout_of_four_dynamic_axes(channels_last, tmp_path):
    path = save_model(tmp_path / "net.onnx", input_shape=list("abcd"), channels_last=channels_last)
    actual = OnnxFile(path).convert((64, 64, 3))(torch.from_numpy(IMAGES))
    expected = run_onnxruntime(path, IMAGES.transpose(0, 2, 3, 1) if channels_last else IMAGES)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def serve_probabilities(plan, pixels):
    return plan.spec.compute_probabilities(plan.runner.context.inference.engine.run(pixels).logits)


@pytest.mark.parametrize(
    "ending", [("Softmax", "Identity"), ("Softmax", "Flatten"), ("Sigmoid", "Flatten", "Identity")]
)
def test_bake_serves_probabilities_of_reshaped_activation(ending, toy_data, tmp_path):
    path = save_model(tmp_path / "net.onnx", ending=ending)
    settings = {"labels": toy.LABELS, "preprocessing": toy.PREPROCESSING, "engine": "torch"}
    plan = planning.create_plan(path, concepts=toy_data / "patches", **settings)
    pixels = np.rint(255 * IMAGES).astype(np.uint8)
    expected = run_onnxruntime(path, pixels / np.float32(255))
    actual = serve_probabilities(plan, pixels.transpose(0, 2, 3, 1))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_bake_reads_optimum_configs_with_bgr_processor(toy_data, tmp_path):
    path = save_model(tmp_path / "model.onnx", input_shape=list("abcd"))
    transformers.MobileViTConfig(
        id2label=dict(enumerate(toy.LABELS)), problem_type="multi_label_classification"
    ).save_pretrained(tmp_path)
    processor = transformers.MobileViTImageProcessor(size={"shortest_edge": 64}, crop_size=64)
    processor.save_pretrained(tmp_path)
    plan = planning.create_plan(path, concepts=toy_data / "patches", engine="torch")
    assert list(plan.spec.labels) == toy.LABELS
    pixels = np.rint(255 * IMAGES[:1]).astype(np.uint8).transpose(0, 2, 3, 1)
    inputs = processor(pixels[0], return_tensors="pt")["pixel_values"].numpy()
    expected = torch.from_numpy(run_onnxruntime(path, inputs)).sigmoid()
    np.testing.assert_allclose(serve_probabilities(plan, pixels), expected, atol=1e-5)
