"""Enabling faster modes from agreement records, and rerunning near ties in exact mode.

These tests use the PyTorch engine, which supports bfloat16 on any CPU.
"""

import json
import logging
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import synthetic
import toy
from conceptserve import Explainer
from conceptserve.analysis.precision import measure_precision
from conceptserve.bundle.migrations import StoredBundle, migrate_bundle
from conceptserve.bundle.storage import open_bundle
from conceptserve.core.options import Runtime
from conceptserve.core.progress import QuietProgress
from conceptserve.engines import agreement, selection
from conceptserve.engines.agreement import (
    Agreement,
    compute_margin_error,
    compute_margins,
    select_effective_agreements,
)
from conceptserve.engines.base import Mode
from conceptserve.engines.torch.engine import CpuProvider
from conceptserve.images.preprocessing.fast_jpeg import resize_for_fast_decoding
from helpers import FIXTURES, assert_same
from specs import build_spec

BFLOAT16 = Agreement(
    engine="torch-cpu",
    precision="bfloat16",
    photos=500,
    same_top_1=1,
    shared_filters=1,
    logit_error=0.03,
    margin_error=0.1,
)


def make_record(**changes):
    return BFLOAT16.model_copy(update=changes)


FAST_DECODING = make_record(precision="float32", decoding="fast")


@pytest.fixture
def _bfloat16_cpu(monkeypatch):
    monkeypatch.setattr(CpuProvider, "has_bfloat16", lambda self: True)


@given(
    logits=arrays(np.float32, (3, 4), elements=st.floats(-9, 9, width=32)),
    output=st.sampled_from(["softmax", "sigmoid"]),
)
def test_compute_margins_matches_sort(logits, output):
    ordered, spec = np.sort(logits), SimpleNamespace(output=output)
    expected = ordered[:, -1] - ordered[:, -2]
    if output == "sigmoid":
        expected = np.minimum(expected, np.abs(logits).min(1))
    np.testing.assert_array_equal(compute_margins(logits, spec), expected)
    np.testing.assert_array_equal(compute_margins(torch.tensor(logits), spec), expected)


@pytest.mark.parametrize(("output", "expected"), [("softmax", 0.5), ("sigmoid", 3)])
def test_margin_error_ignores_common_shift_only_for_softmax(output, expected):
    logits = np.arange(6.0)
    shifted = logits + np.array([3, 1, 1, 1, 1.5, 1])
    assert compute_margin_error(shifted, logits, SimpleNamespace(output=output)) == expected


@pytest.mark.usefixtures("_bfloat16_cpu")
def test_measure_precision_records_margin_error(toy_bundle, toy_data, tmp_path):
    files, output = sorted((toy_data / "classes").rglob("*.*"))[:4], str(tmp_path / "new")
    measure_precision(
        toy_bundle,
        files,
        output,
        True,
        QuietProgress().stage,
        engine="torch",
        only_precision="bfloat16",
    )
    fast, exact = open_bundle(output).manifest.agreements
    assert (fast.mode, exact.mode) == (Mode("bfloat16", True), Mode("bfloat16"))

    def compute_logits(precision):
        explainer = Explainer.load(toy_bundle, engine="torch", precision=precision)
        return explainer.engine.run(explainer.inference.preprocess(files)[0]).logits

    expected = np.ptp(compute_logits("bfloat16") - compute_logits("float32"), axis=1).max()
    assert expected > 1e-3
    assert exact.margin_error == pytest.approx(expected, abs=1e-4)


def test_bake_measures_only_modes_supported_by_cpu(bake_toy, monkeypatch):
    monkeypatch.setattr(agreement, "MIN_IMAGES", 24)
    monkeypatch.setattr("conceptserve.baking.stages.agreements.MIN_IMAGES", 24)
    for has_bfloat16, expected in ((False, []), (True, [Mode("bfloat16")])):
        monkeypatch.setattr(CpuProvider, "has_bfloat16", lambda self, has=has_bfloat16: has)
        assert [record.mode for record in bake_toy().manifest.agreements] == expected


def test_select_effective_agreements_prefers_sufficient_then_later_record():
    assert select_effective_agreements([BFLOAT16, make_record(photos=20)]) == (BFLOAT16,)
    assert select_effective_agreements([BFLOAT16, later := make_record(photos=600)]) == (later,)


def test_migration_drops_simulated_records():
    record = BFLOAT16.model_dump(exclude={"margin_error"})
    manifest = json.loads((FIXTURES / "format-2/taught/manifest.json").read_text())
    manifest["agreements"] = [record | {"simulated": True}, record | {"simulated": False}]
    migrate_bundle(stored := StoredBundle(manifest, {}))
    assert stored.manifest["agreements"] == [record]


def raise_kernel_error(logits):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize(
    ("records", "hardware", "expected", "expected_warning"),
    [
        ([BFLOAT16], np.copy, Mode("bfloat16"), None),
        ([BFLOAT16], None, Mode(), None),
        ([make_record(same_top_1=0.98)], np.copy, Mode(), None),
        ([make_record(margin_error=None)], np.copy, Mode(), None),
        ([BFLOAT16, FAST_DECODING], lambda x: x + 0.1, Mode(fast=True), "too far"),
        ([BFLOAT16], lambda x: x + 0.1 * (np.arange(len(x)) == 2)[:, None], Mode(), "too far"),
        ([BFLOAT16], lambda x: x * np.nan, Mode(), "too far"),
        ([BFLOAT16], raise_kernel_error, Mode(), "no such kernel"),
    ],
)
def test_auto_precision_requires_record_hardware_and_startup_check(
    records, hardware, expected, expected_warning, monkeypatch, caplog
):
    real_open = CpuProvider.open

    def open_on_other_hardware(self, spec, module, settings):
        inference = real_open(self, spec, module, settings)
        if settings.mode.precision == "float32":
            return inference

        def run(*args, **kwargs):
            outputs = inference.engine.run(*args, **kwargs)
            return replace(outputs, logits=hardware(outputs.logits))

        return replace(inference, engine=SimpleNamespace(run=run))

    monkeypatch.setattr(CpuProvider, "has_bfloat16", lambda self: hardware is not None)
    monkeypatch.setattr(CpuProvider, "open", open_on_other_hardware)
    spec, runtime = build_spec(model := toy.Planted()), Runtime(device="cpu", engine="torch")
    inference = selection.open_engine(spec, lambda: model, runtime, records)
    assert inference.mode == expected
    assert (inference.exact and inference.exact.mode) == (None if expected == Mode() else Mode())
    warnings = [entry.getMessage() for entry in caplog.records if entry.levelno >= logging.WARNING]
    assert [expected_warning in w and "runs in float32" in w for w in warnings] == [True] * bool(
        expected_warning
    )


def make_near_ties():
    """Return 40 images around the `warm`/`cold` decision boundary, and one far from it."""
    images = np.zeros((41, 64, 64, 3), np.uint8)
    images[:, :32, :, 0], images[:, 32:, :, 2] = 200, 200
    images[:, 0, :2, 0] = 180
    for index in range(40):
        images[index, 63, :index, 2] -= 10
    images[40, 32:] = 0
    return images


@pytest.mark.usefixtures("_bfloat16_cpu")
def test_default_mode_reruns_near_ties_in_float32(toy_bundle):
    spec, model, images = toy_bundle.manifest.model, toy.Planted(), make_near_ties()

    def explain_images(records, **runtime):
        settings = Runtime(device="cpu", engine="torch", **runtime)
        inference = selection.open_engine(spec, lambda: model, settings, records)
        return Explainer(toy_bundle, inference).explain(images)

    exact, unguarded = explain_images([]), explain_images([], precision="bfloat16")
    assert [r.target.index for r in unguarded] != [r.target.index for r in exact]
    actual = explain_images([BFLOAT16])
    assert [result.model.precision for result in actual] == ["float32"] * 40 + ["bfloat16"]
    for result, expected in zip(actual[:40], exact, strict=False):
        assert_same(result.model_dump(), expected.model_dump())
    assert actual[0].plot().size == exact[0].plot().size


@pytest.mark.parametrize(("margin_error", "decoding"), [(0, "fast"), (1000, "exact")])
def test_near_tie_of_large_jpeg_is_decoded_exactly(toy_bundle, margin_error, decoding):
    spec, runtime = toy_bundle.manifest.model, Runtime(device="cpu", engine="torch")
    record = FAST_DECODING.model_copy(update={"margin_error": margin_error})
    inference = selection.open_engine(spec, toy.Planted, runtime, [record])
    image = resize_for_fast_decoding(synthetic.make_jpeg(1, (90, 70)), spec.preprocessing)
    result = Explainer(toy_bundle, inference).explain(image)
    exact = Explainer(toy_bundle, inference.exact).explain(image)
    assert (result.model.decoding, result == exact) == (decoding, decoding == "exact")
