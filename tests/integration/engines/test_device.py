"""The GPU code path. Without a GPU, it runs on CPU tensors."""

import contextlib
import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import synthetic
import toy
from conceptserve import Explainer, ImageError
from conceptserve.core.errors import ModelError
from conceptserve.core.options import Options
from conceptserve.engines.base import ModelOutputs
from conceptserve.engines.torch.cuda import CudaGraphs, StreamPool
from conceptserve.explain import gpu_scorer as device_scoring
from conceptserve.explain.scorer import ClassScores, ConceptScorer, ConceptScores
from conceptserve.images.decoding.decoder import decode_image
from conceptserve.images.preprocessing import gpu_preprocessor
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.images.preprocessing.fast_jpeg import JpegFile
from conceptserve.images.preprocessing.gpu_preprocessor import GpuPreprocessor
from conceptserve.images.preprocessing.preprocessor import CpuPreprocessor
from helpers import assert_same
from synthetic import make_jpeg

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = pytest.mark.filterwarnings("ignore:The given buffer")
pytest.importorskip("torchcodec", reason="it is installed only on Linux")


def create_gpu_preprocessor(preprocessing, fast=True):
    streams = StreamPool(DEVICE, 1) if DEVICE.type == "cuda" else contextlib.nullcontext
    return GpuPreprocessor(preprocessing, fast, DEVICE, 2, streams)


def load_device_explainer(bundle=None, **load_options):
    explainer = Explainer.load(bundle, engine="torch", precision="float32", **load_options)
    if DEVICE.type == "cpu":
        preprocess = create_gpu_preprocessor(explainer.spec.preprocessing, fast=False)
        inference = replace(
            explainer.inference, preprocess=preprocess, device_engine=explainer.engine
        )
        return Explainer(explainer.bundle, inference)
    return explainer


@pytest.mark.parametrize(
    "settings",
    [
        {"resize": 256},
        {"size": 96, "exif": "ignore"},
        {"size": 96, "resize": 110, "interpolation": "bicubic"},
        {"size": (64, 160), "mode": "squash"},
        {"size": (64, 96), "mode": "letterbox", "fill": (9, 99, 199)},
        {"size": 64, "mean": [0.5], "std": [0.5]},
    ],
)
def test_gpu_preprocessor_matches_pillow(settings):
    preprocessing = Preprocessing(**settings)
    jpegs = [make_jpeg(n, (301 - 9 * n, 150 + 31 * n), orientation=n) for n in range(1, 9)]
    jpegs += [
        make_jpeg(0),
        make_jpeg(1, (290, 190)),
        make_jpeg(2),
        make_jpeg(3, mode="L"),
        make_jpeg(4, (20, 30)),
    ]
    pixels, metadata = create_gpu_preprocessor(preprocessing)(jpegs)
    exact, expected = CpuPreprocessor(preprocessing, fast=False)(jpegs)
    assert metadata == [entry._replace(fast_path="full") for entry in expected]
    errors = np.abs(pixels.cpu().numpy().astype(int) - exact)
    assert errors.max() <= 2 + 6 * (len(preprocessing.mean) == 1)
    assert errors.mean(axis=(1, 2, 3)).max() < 0.35


def test_gpu_preprocessor_applies_color_profile():
    srgb, swapped = synthetic.make_srgb_profile(), synthetic.make_srgb_profile(swapped=True)
    jpegs = [
        make_jpeg(1, icc_profile=profile) for profile in (swapped, srgb, swapped + bytes(70_000))
    ]
    preprocessing = Preprocessing(colour_profiles=True)
    pixels, metadata = create_gpu_preprocessor(preprocessing)(jpegs)
    exact, _ = CpuPreprocessor(preprocessing, fast=False)(jpegs)
    assert all(entry.fast_path for entry in metadata)
    assert np.abs(exact[0].astype(int) - exact[1]).mean() > 10
    assert np.abs(pixels.cpu().numpy().astype(int) - exact).mean(axis=(1, 2, 3)).max() < 0.35


@given(st.integers(2, 700), st.integers(0, 255))
def test_jpeg_file_parses_corrupt_header_like_pillow_or_declines(offset, value):
    data = bytearray(make_jpeg(0, (40, 30), orientation=6))
    data[offset] = value
    if (
        jpeg_file := JpegFile.from_source(data, Preprocessing())
    ) and jpeg_file.decode_block_means() is not None:
        assert jpeg_file.view.image_size == decode_image(data).image.size


@pytest.mark.parametrize("subsampling", [1, 2])
def test_gpu_preprocessor_upsamples_chroma_like_libjpeg(monkeypatch, subsampling):
    jpeg, preprocessing = (
        make_jpeg(1, (256, 256), subsampling=subsampling),
        Preprocessing(size=256),
    )
    if DEVICE.type == "cpu":
        import simplejpeg

        repeated = simplejpeg.decode_jpeg(jpeg, fastupsample=True)
        decoded_images = [torch.tensor(repeated).permute(2, 0, 1)]
        monkeypatch.setattr(gpu_preprocessor, "decode_jpegs", lambda *_: decoded_images)
    pixels, _ = create_gpu_preprocessor(preprocessing)([jpeg])
    exact = np.asarray(Image.open(io.BytesIO(jpeg)), dtype=int)
    assert np.abs(pixels[0].cpu().numpy() - exact).mean() < 0.45


def test_gpu_preprocessor_falls_back_to_exact_decoding():
    intact, preprocessing = make_jpeg(0), Preprocessing()
    third = len(intact) // 3
    jpegs = [
        intact[:third] + b"\xff\xd9",
        intact[:third] + intact[2 * third :],
        make_jpeg(1, progressive=True),
        make_jpeg(2, mode="CMYK"),
        synthetic.encode_image(synthetic.make_crop(3)),
        intact[:third],
        b"junk",
    ]
    preprocess = create_gpu_preprocessor(preprocessing)
    preprocess([make_jpeg(5)] * 8)
    pixels, metadata = preprocess(jpegs)
    exact, expected = CpuPreprocessor(preprocessing, fast=False)(jpegs)
    assert metadata[:5] == expected[:5]
    assert all(isinstance(entry, ImageError) for entry in metadata[5:])
    np.testing.assert_array_equal(pixels.cpu(), exact)


def test_gpu_preprocessor_detects_stale_pixels_from_previous_image(monkeypatch):
    decode_jpegs = gpu_preprocessor.decode_jpegs

    def decode_partially(*arguments):
        first, second = decode_jpegs(*arguments)
        second[:, -8:] = first[:, -8:]
        return [first, second]

    monkeypatch.setattr(gpu_preprocessor, "decode_jpegs", decode_partially)
    _, metadata = create_gpu_preprocessor(Preprocessing())([make_jpeg(0), make_jpeg(1)])
    assert [entry.fast_path for entry in metadata] == ["full", None]


def test_device_results_match_host_results():
    host, device = Explainer.load(device="cpu", precision="float32"), load_device_explainer()
    for option_sets in (
        [{}, {"concepts": 1}, {"versus": "zebra"}, {"explain": False}],
        [{"concepts": "all"}, {"heatmaps": True}, {"top_k": 9, "target": "zebra"}, {"concepts": 0}],
    ):
        requests = [(b"junk", Options())]
        requests += [
            (jpeg, Options(**c)) for jpeg, c in zip(synthetic.IMAGE_PATHS, option_sets, strict=True)
        ]
        (error, *actual), (_, *expected) = device.run(requests), host.run(requests)
        assert isinstance(error, ImageError)
        for pair in zip(actual, expected, strict=True):
            # The order of low-ranked concepts depends on rounding errors.
            excluded_fields = {
                name: dict.fromkeys(range(20, 2000), True) for name in ("concepts", "tcav")
            }
            excluded_fields["model"] = {"engine"}
            assert_same(*(result.model_dump(exclude=excluded_fields) for result in pair))
            assert len({len(result.concepts) for result in pair}) == 1


@pytest.fixture(scope="module")
def deep_bundle(bake_toy, toy_data):
    return bake_toy(toy.Deep(), traffic=toy_data / "reference")


def test_device_matches_host_for_nonlinear_head(deep_bundle):
    bundle, image = deep_bundle, synthetic.make_patched_image(500, ["red", "blue"])[0]
    host = Explainer.load(bundle, model=toy.Deep(), device="cpu")
    actual = load_device_explainer(bundle, model=toy.Deep()).explain(image, versus="neither")
    assert actual.novelty.score > 0.5
    pair = actual, host.explain(image, versus="neither")
    assert_same(*(result.model_dump(exclude={"model": {"engine"}}) for result in pair))


def test_batch_size_shrinks_after_out_of_memory(toy_bundle):
    explainer = load_device_explainer(toy_bundle, model=toy.Planted())
    preprocess, max_batch_size = explainer.inference.preprocess, 2

    def preprocess_with_limit(images):
        if len(images) > max_batch_size:
            raise torch.OutOfMemoryError
        return preprocess(images)

    explainer = Explainer(
        explainer.bundle, replace(explainer.inference, preprocess=preprocess_with_limit)
    )
    results = explainer.explain([synthetic.make_crop(n, (40 + n, 40)) for n in range(7)])
    assert [result.image.width for result in results] == list(range(40, 47))
    assert explainer.batcher.size == 2
    max_batch_size = 0
    with pytest.raises(ModelError, match="no memory for even one"):
        explainer.explain(synthetic.make_crop(0))


@pytest.mark.parametrize("failure", [ZeroDivisionError, torch.OutOfMemoryError])
def test_device_returns_predictions_when_explanation_fails(
    toy_bundle, monkeypatch, caplog, failure
):
    def raise_error(*_):
        raise failure

    explainer, images = (
        load_device_explainer(toy_bundle, model=toy.Planted()),
        [synthetic.make_crop(0), synthetic.make_crop(1)],
    )
    expected = explainer.explain(images, explain=False)
    monkeypatch.setattr(ConceptScorer, "attribute", raise_error)
    for actual, prediction_only in zip(
        explainer.explain(images, concepts="all"), expected, strict=True
    ):
        assert_same(actual.model_dump(), prediction_only.model_dump() | {"not_explained": "failed"})
    assert "The explanation failed" in caplog.text


def test_gpu_decoder_failure_logs_once_and_falls_back_to_cpu(monkeypatch, caplog):
    def raise_error(*_):
        raise RuntimeError("nvjpegDecodeJpegHost failed: 6")

    monkeypatch.setattr(gpu_preprocessor, "decode_jpegs", raise_error)
    preprocess, jpegs = create_gpu_preprocessor(Preprocessing()), [make_jpeg(0), make_jpeg(1)]
    for _ in range(2):
        assert preprocess(jpegs)[1] == CpuPreprocessor(Preprocessing(), fast=False)(jpegs)[1]
    assert caplog.text.count("nvjpegDecodeJpegHost failed: 6") == 1


def test_gpu_preprocessor_respects_batch_pixel_limit(monkeypatch):
    decode_jpegs, batch_sizes = gpu_preprocessor.decode_jpegs, []
    monkeypatch.setattr(gpu_preprocessor, "_MAX_BATCH_PIXELS", 2 * 128 * 512)
    monkeypatch.setattr(
        gpu_preprocessor,
        "decode_jpegs",
        lambda data, *args: batch_sizes.append(len(data)) or decode_jpegs(data, *args),
    )
    _, metadata = create_gpu_preprocessor(Preprocessing())(
        [make_jpeg(0, (400, 16))] * 3 + [make_jpeg(1, (400, 300))]
    )
    assert [entry.fast_path for entry in metadata] == ["full", "full", "full", None]
    assert batch_sizes == [2, 1]


class CaptureGuard(TorchDispatchMode):
    """Reject, on any device, the host reads and copies that a CUDA graph cannot capture."""

    REFUSED = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh", "_unique2")

    def __torch_dispatch__(self, operation, types, arguments=(), kwargs=None):
        name = operation.overloadpacket.__name__
        assert name not in self.REFUSED, name
        if name in ("index", "index_put_"):  # Boolean indexing calls `nonzero`.
            assert all(index is None or index.dtype != torch.bool for index in arguments[1])
        return operation(*arguments, **kwargs or {})


class FakeCudaGraphs(CudaGraphs):
    """Emulate a CUDA graph: a fixed batch size, with stale inputs in the unused rows."""

    max_batch_size = 3

    def __init__(self, function, example, sizes):
        self.function, self.replays = function, 0
        self.inputs = [tensor.repeat_interleave(self.max_batch_size, dim=0) for tensor in example]

    def __call__(self, *batches):
        self.replays += 1
        for recorded, batch in zip(self.inputs, batches, strict=True):
            recorded[: len(batch)] = batch
        with CaptureGuard():
            return self.function(*self.inputs)[: len(batches[0])].cpu()


@pytest.mark.parametrize("kind", ["default", "discovered", "backward"])
def test_gpu_scorer_is_capturable_as_cuda_graph(request, monkeypatch, caplog, kind):
    monkeypatch.setattr(device_scoring, "record_graphs", FakeCudaGraphs)
    bundle, model = None, None
    if kind != "default":
        name, model = ("deep", toy.Deep()) if kind == "backward" else (kind, toy.Planted())
        bundle = request.getfixturevalue(f"{name}_bundle")
    device = load_device_explainer(bundle, model=model)
    host = Explainer.load(bundle, model=model, device="cpu", engine="torch", precision="float32")
    images = [synthetic.IMAGE_PATHS[0], synthetic.make_patched_image(500, ["red", "blue"])[0]]
    for options in ({}, {"top_k": 2, "concepts": 3, "heatmaps": True}):
        pairs = zip(device.explain(images, **options), host.explain(images, **options), strict=True)
        for actual, expected in pairs:
            assert_same(actual.model_dump(), expected.model_dump())
    assert device._runner._gpu_scorer._replay.replays == 2
    assert "failed" not in caplog.text


def test_gpu_scorer_keeps_all_arrays_on_device(explainer, discovered_bundle):
    """`meta` tensors have no data, so mixing them with NumPy arrays or CPU tensors raises."""

    class MetaEngine:
        device = torch.device("meta")

        def __init__(self, spec):
            self.split, self.classes = spec.split, len(spec.labels)

        def run_on_device(self, pixels, grad_outputs):
            def create_empty(*shape):
                return torch.empty(len(pixels), *shape, device=self.device)

            layer, early_channels = (
                self.split.layer,
                self.split.channels - self.split.layer.channels,
            )
            assert grad_outputs(create_empty(self.classes)).is_meta
            features = create_empty(*layer.grid, layer.channels)
            return ModelOutputs(
                create_empty(self.classes),
                features,
                create_empty(*self.split.map_grid, early_channels),
                features,
            )

    for bundle in (explainer.bundle, discovered_bundle):
        scorer = device_scoring.GpuScorer(bundle, MetaEngine(bundle.manifest.model), 4)
        assert len(scorer._layout) == 1 + len(ClassScores._fields + ConceptScores._fields)
