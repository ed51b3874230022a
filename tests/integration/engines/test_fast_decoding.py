"""Fast CPU decoding of large JPEGs, and the agreement measurement that enables it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toy
from conceptserve import Explainer, ImageError
from conceptserve.core.progress import QuietProgress
from conceptserve.engines import agreement
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.images.preprocessing.fast_jpeg import resize_for_fast_decoding
from conceptserve.images.preprocessing.preprocessor import CpuPreprocessor
from synthetic import make_jpeg, make_srgb_profile

SMALL_INPUT = {"size": (24, 32), "resize": (28, 36)}


def compare_decodings(jpeg, preprocessing):
    (fast_pixels, (metadata,)), (exact_pixels, (expected,)) = (
        CpuPreprocessor(preprocessing, fast)([jpeg]) for fast in (True, False)
    )
    assert metadata._replace(fast_path=None) == expected
    return np.abs(fast_pixels.astype(int) - exact_pixels), metadata.fast_path


@given(
    size=st.tuples(st.integers(150, 1700), st.integers(150, 1700)),
    orientation=st.integers(1, 8),
    fit=st.sampled_from(["crop", "squash", "letterbox"]),
    mode=st.sampled_from(["RGB", "L"]),
    profile=st.sampled_from([b"", make_srgb_profile(), make_srgb_profile(swapped=True)]),
    channels=st.sampled_from([1, 3]),
)
def test_fast_decoding_matches_exact_decoding(size, orientation, fit, mode, profile, channels):
    normalization = {"mean": [0.5] * channels, "std": [1] * channels}
    preprocessing = Preprocessing(**SMALL_INPUT, mode=fit, colour_profiles=True, **normalization)
    errors, _ = compare_decodings(
        make_jpeg(1, size, orientation, mode, icc_profile=profile), preprocessing
    )
    assert errors.max() <= 2
    assert errors.mean() < 0.4


def test_fast_decoding_skips_medium_jpeg():
    errors, fast_path = compare_decodings(make_jpeg(1, (1280, 960)), Preprocessing(resize=256))
    assert (errors.max(), fast_path) == (0, None)


def test_default_decoding_is_fast_only_for_large_jpeg(explainer):
    jpegs = [make_jpeg(0, size) for size in ((640, 480), (1920, 1080), (4000, 3000))]
    fast_results, exact_results = (
        Explainer.load(device="cpu").explain(jpegs),
        explainer.explain(jpegs),
    )
    assert [result.model.decoding for result in fast_results + exact_results] == [
        "exact",
        "fast",
        "fast",
    ] + ["exact"] * 3
    for actual, expected in zip(fast_results, exact_results, strict=True):
        assert actual.image == expected.image
        assert actual.target.logit == pytest.approx(expected.target.logit, abs=0.2)


def test_fast_decoding_rejects_truncated_jpeg():
    jpeg = make_jpeg(1, (900, 700))
    _, (entry,) = CpuPreprocessor(Preprocessing(**SMALL_INPUT), fast=True)([jpeg[: len(jpeg) // 2]])
    assert isinstance(entry, ImageError)


@pytest.mark.parametrize("fit", ["crop", "squash", "letterbox"])
def test_resize_for_fast_decoding_enables_fast_path(fit):
    preprocessing = Preprocessing(**SMALL_INPUT, mode=fit)
    large = resize_for_fast_decoding(make_jpeg(1, (90, 70), orientation=6), preprocessing)
    assert compare_decodings(large, preprocessing)[1] == "full"
    assert resize_for_fast_decoding(large, preprocessing) is large
    assert resize_for_fast_decoding(b"junk", preprocessing) == b"junk"


def test_measure_agreement_counts_only_downscaled_images(toy_bundle):
    exact, fast = (
        Explainer.load(
            toy_bundle, model=toy.Planted(), engine="torch", device="cpu", decoding=decoding
        )
        for decoding in ("exact", "fast")
    )
    sizes = (900, 800), (90, 70), (500, 400), (800, 900)
    jpegs = [b"junk", *(make_jpeg(0, size) for size in sizes)]
    readers = [lambda jpeg=jpeg: jpeg for jpeg in jpegs]
    record = agreement.measure_agreement(
        exact.inference, fast.inference, fast.spec, readers, QuietProgress().stage
    )
    assert (record.photos, record.same_top_1, fast.info.decoding) == (2, 1, "fast")
