import numpy as np
import pytest
import torch

from conceptserve.engines import hardware
from conceptserve.engines.openvino.bindings import ops, ov
from conceptserve.engines.openvino.rewriting import rewrite_graph


def run_model(model, values):
    config = {"INFERENCE_PRECISION_HINT": "f32"}
    return ov.Core().compile_model(model, "CPU", config)(values).to_tuple()


@pytest.mark.parametrize(
    ("shape", "stride", "rewrite_count", "tolerance"),
    [
        ((4, 64, 7, 7), 1, 1, 1e-4),
        ((1, 72, 14, 17), 1, 1, 1e-4),
        ((3, 64, 16, 9), 1, 1, 1e-4),
        ((4, 64, 14, 14), 1, 1, 3e-4),  # These two use tile size 7: more rounding error.
        ((1, 64, 27, 34), 1, 1, 3e-4),
        ((4, 64, 14, 14), 2, 0, 1e-4),
        ((4, 16, 14, 14), 1, 0, 1e-4),
    ],
)
@pytest.mark.parametrize("out_channels", [80, 136])  # Grouped and separate matrix products.
def test_winograd_matches_direct_convolution(shape, stride, rewrite_count, tolerance, out_channels):
    rng = np.random.default_rng(0)
    images = rng.normal(size=shape).astype(np.float32)
    kernels = rng.normal(size=(out_channels, shape[1], 3, 3)).astype(np.float32) / 24
    parameter = ops.parameter(shape, np.float32)
    result = ops.convolution(parameter, ops.constant(kernels), [stride] * 2, [1, 1], [1, 1], [1, 1])
    model = ov.Model([result], [parameter])
    assert len(rewrite_graph(model).tile_sizes) == rewrite_count
    expected = torch.conv2d(torch.tensor(images), torch.tensor(kernels), None, stride, 1)
    np.testing.assert_allclose(run_model(model, images)[0], expected, atol=tolerance)


def test_rewrite_preserves_output_of_explicitly_padded_stem():
    images, kernels = torch.randn(2, 3, 21, 30), torch.randn(8, 3, 7, 5) / 10
    parameter = ops.parameter(images.shape, np.float32)
    stem = ops.convolution(parameter, ops.constant(kernels.numpy()), [2, 1], [3, 2], [1, 4], [1, 1])
    rewrite_graph(model := ov.Model([stem], [parameter]))
    assert "Pad" in [node.get_type_name() for node in model.get_ops()]
    expected = torch.conv2d(torch.nn.functional.pad(images, (2, 4, 3, 1)), kernels, None, (2, 1))
    np.testing.assert_allclose(run_model(model, images.numpy())[0], expected, atol=1e-5)


@pytest.mark.parametrize(("channels", "threads"), [(64, 1), (136, 1), (136, 2)])
def test_rewrite_preserves_add_and_relu_between_convolutions(channels, threads):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(2, channels, 11, 16)).astype(np.float32)
    parameter = ops.parameter(images.shape, np.float32)

    def create_constant(*shape):
        return ops.constant(rng.normal(size=shape).astype(np.float32) / 40)

    def apply_convolution(source):
        return ops.convolution(source, create_constant(channels, channels, 3, 3), *[[1, 1]] * 4)

    inner = ops.relu(ops.add(apply_convolution(parameter), create_constant(1, channels, 1, 1)))
    block = ops.relu(ops.add(parameter, apply_convolution(inner)))
    # The first two addends vary spatially but are broadcast, so they cannot be applied per cell.
    output_nodes = [
        ops.add(block, create_constant(1, 1, 11, 16)),
        ops.add(block, create_constant(16)),
        inner,
    ]
    expected = run_model(model := ov.Model(output_nodes, [parameter]), images)
    assert len(rewrite_graph(model, threads=threads).tile_sizes) == 2
    np.testing.assert_allclose(run_model(model, images), expected, atol=1e-4)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_rewrite_preserves_output_of_channels_last_block(batch_size):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(batch_size, 8, 5, 6)).astype(np.float32)
    scale = rng.normal(size=(1, 8, 1, 1)).astype(np.float32)
    parameter = ops.parameter(images.shape, np.float32)
    norm = ops.mvn(ops.transpose(parameter, [0, 2, 3, 1]), [-1], True, 1e-6, "inside_sqrt")
    block = ops.add(parameter, ops.multiply(ops.transpose(norm, [0, 3, 1, 2]), scale))
    # With batch size 1, `gate` has the shape of a per-channel scale, but it too is channels-last.
    gate = ops.transpose(ops.reduce_mean(norm, [1, 2], True), [0, 3, 1, 2])
    rewrite_graph(model := ov.Model([ops.multiply(gate, block)], [parameter]))
    normalized = (images - images.mean(1, keepdims=True)) / np.sqrt(
        images.var(1, keepdims=True) + 1e-6
    )
    expected = normalized.mean((2, 3), keepdims=True) * (images + normalized * scale)
    np.testing.assert_allclose(run_model(model, images)[0], expected, atol=1e-5)


def build_dense_layer(shape, out_features):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(out_features, shape[-1])).astype(np.float32) / 24
    parameter = ops.parameter(shape, np.float32)
    model = ov.Model([ops.matmul(parameter, ops.constant(weights), False, True)], [parameter])
    return model, rng.normal(size=shape).astype(np.float32), weights


@pytest.mark.parametrize(
    ("shape", "out_features", "rewrite_count"),
    [
        ((4, 51, 768), 770, 1),
        ((2, 10, 10, 1400), 384, 1),
        ((4, 51, 768), 771, 0),
        ((1, 200, 768), 768, 0),
        ((4, 51, 384), 384, 0),
    ],
)
def test_strassen_matches_direct_matmul(shape, out_features, rewrite_count):
    model, values, weights = build_dense_layer(shape, out_features)
    assert rewrite_graph(model).dense_layer_count == rewrite_count
    np.testing.assert_allclose(run_model(model, values)[0], values @ weights.T, atol=1e-4)


def test_strassen_isolates_images_within_batch():
    model, values, _ = build_dense_layer((4, 51, 768), 768)
    assert rewrite_graph(model).dense_layer_count
    (expected,) = run_model(model, values)
    values[1:] = np.nan
    np.testing.assert_array_equal(run_model(model, values)[0][0], expected[0])


def test_strassen_is_disabled_in_conservative_mode_or_on_low_memory(monkeypatch):
    assert not rewrite_graph(
        build_dense_layer((4, 51, 768), 768)[0], conservative=True
    ).dense_layer_count
    monkeypatch.setattr(hardware, "get_memory_bytes", lambda: 40_000_000)
    assert not rewrite_graph(build_dense_layer((4, 51, 768), 768)[0]).dense_layer_count
