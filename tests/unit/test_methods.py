"""Optimized numerical methods, compared with naive reference implementations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from scipy.optimize import nnls
from sklearn.kernel_ridge import KernelRidge as ExactRidge
from sklearn.metrics import average_precision_score, roc_auc_score

from conceptserve.methods import contributions, filters, grids, locations, metrics, tcav
from conceptserve.methods.annotation.colors import COLORS, classify_colors
from conceptserve.methods.detection import detectors, maps, training
from conceptserve.methods.filters import FilterLists

rngs = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def upsample_with_torch(grid, shape):
    planes = torch.tensor(grid).permute(2, 0, 1)[None]
    return (
        torch.nn.functional.interpolate(planes, shape, mode="bilinear")[0].permute(1, 2, 0).numpy()
    )


@given(rngs, st.integers(1, 15), st.integers(1, 15))
def test_pooling_weights_match_mean_of_upsampled_region(rng, row_count, column_count):
    grid, mask = rng.random((row_count, column_count, 3), np.float32), rng.random((112, 112)) < 0.3
    weights = grids.compute_pooling_weights(mask.astype(np.float32), (row_count, column_count))
    expected = upsample_with_torch(grid, (112, 112))
    np.testing.assert_allclose(
        weights.ravel() @ grids.flatten_grid(grid), expected[mask].mean(0), atol=1e-4
    )
    np.testing.assert_allclose(grids.upsample_grid(grid, (112, 112)), expected, atol=1e-5)


@given(rngs)
def test_filter_votes_match_naive_algorithm_1(rng):
    mean, features = rng.random((12, 40)), rng.random((3, 3, 40))
    lists = FilterLists.from_moments(mean, mean, caf_length=8, fac_length=4, voter_count=10)
    caf = [sorted(range(40), key=lambda f: -row[f])[:8] for row in mean]
    fac = [sorted(range(12), key=lambda c: -column[c])[:4] for column in mean.T]
    totals, voters = dict(enumerate(features.sum((0, 1)))), {}
    for _ in range(10):
        del totals[strongest := max(totals, key=totals.get)]
        for concept in fac[strongest]:
            if strongest in caf[concept]:
                voters.setdefault(concept, []).append(strongest)
    (top_filters,), (top_concepts,), (vote_masks,) = filters.count_filter_votes(
        features[None], lists.links, 10, 12
    )
    report = {
        n: top_filters[row].tolist()
        for n, row in zip(top_concepts, vote_masks, strict=True)
        if row.any()
    }
    assert report == voters
    assert list(map(len, report.values())) == sorted(map(len, voters.values()), reverse=True)
    assert lists.compute_similarity()[0, 1] == len(set(caf[0]) & set(caf[1])) / 8


def test_filter_lists_shorten_fac_for_few_concepts():
    assert FilterLists.from_moments(*[np.ones((15, 512))] * 2, 30, 30, 20).fac.shape == (512, 8)


@given(rngs, st.booleans())
def test_influence_is_gradient_times_presence(rng, linear):
    offsets, vectors = rng.normal(size=(30, 49, 6)), rng.normal(size=(4, 6))
    gradients = rng.normal(size=(30, 1 if linear else 49, 6))
    full_gradients = np.broadcast_to(gradients, offsets.shape)
    expected = [
        np.mean(
            [
                sum(g @ v * max(0, a @ v) for g, a in zip(*pair, strict=True))
                for pair in zip(full_gradients, offsets, strict=True)
            ]
        )
        for v in vectors
    ]
    activations = tcav.ClassActivations(offsets, gradients)
    np.testing.assert_allclose(
        tcav.compute_mean_influence(activations, vectors), expected, atol=1e-9
    )
    np.testing.assert_allclose(
        activations.compute_tcav_scores(vectors), (full_gradients.sum(1) @ vectors.T > 0).mean(0)
    )


def test_permutation_test_has_nominal_false_positive_rate_and_detects_signal():
    rng = np.random.default_rng(0)
    pool, class_features = rng.exponential(size=(2, 2000, 32)).astype(np.float32)
    mean, signal = pool.mean(0), np.eye(32, dtype=np.float32)[0]
    activations = tcav.ClassActivations(
        class_features[:200].reshape(20, 10, 32) - mean + 3 * signal, np.tile(signal, (20, 1, 1))
    )
    random_vectors = [rng.exponential(size=(20, 32)).mean(0) - mean for _ in range(400)]
    vectors = grids.normalize_rows(np.array([*random_vectors, signal]))
    nulls = list(tcav.group_nulls(np.arange(401), np.full(401, 20), pool - mean))
    observed = tcav.compute_mean_influence(activations, vectors)[None]
    p_values = tcav.run_permutation_test([activations], observed, nulls, 5000, seed=0)[0]
    assert 0.02 <= (p_values[:400] < 0.05).mean() <= 0.09
    assert p_values[400] == 2 / 5001


def test_group_nulls_matches_concept_sample_sizes():
    nulls = tcav.group_nulls(np.arange(4), np.array([20, 30, 50, 900]), np.eye(200, dtype="f"))
    sizes = [
        (n.concepts.tolist(), (n.draw_vectors(np.random.default_rng(0), 1) > 0).sum())
        for n in nulls
    ]
    assert sizes == [([0, 1], 25), ([2], 50), ([3], 100)]


@given(rngs, st.integers(1, 20))
def test_batched_nnls_matches_scipy(rng, count):
    offsets, vectors = (
        rng.normal(size=(9, 30)),
        grids.normalize_rows(rng.normal(size=(count, 30)) + 0.5),
    )
    expected = [nnls(vectors.T, offset)[0] for offset in offsets]
    actual = contributions.solve_batched_nnls(
        (vectors @ vectors.T)[None], (offsets @ vectors.T)[None]
    )
    np.testing.assert_allclose(actual[0], expected, atol=0.005)


def test_contributions_do_not_double_count_duplicate_concepts():
    projections, active_mask = np.ones((1, 1, 2)), np.ones((1, 2))
    actual = contributions.decompose_cells(
        3 * projections, np.ones((2, 2)), active_mask
    ).compute_contributions(2 * projections)
    assert actual.sum() == pytest.approx(6, abs=0.01)


def test_suppress_duplicate_concepts_drops_weaker_overlapping_concept():
    heatmaps = np.zeros((4, 4, 4))
    heatmaps[0, 0, :2] = heatmaps[3, 3, 2:] = 1
    confidence, suppression_mask = np.array([[0.6, 0.9, 0.5, 0]]), np.ones((4, 4), bool)
    actual = contributions.suppress_duplicate_concepts(
        confidence, heatmaps[None], np.arange(4)[None], suppression_mask
    )
    assert actual.tolist() == [[False, True, True, False]]


@given(rngs, st.sampled_from([0, 3]))
def test_map_readout_is_linear_in_cell_features(rng, early_channels):
    features, early_features = rng.normal(size=(3, 4, 5)), rng.normal(size=(6, 8, early_channels))
    readout = maps.MapReadout(rng.normal(size=(5 + early_channels, 2)), rng.normal(size=2))
    expected = maps.compute_cell_features(features, early_features) @ readout.weights + readout.bias
    np.testing.assert_allclose(
        grids.flatten_grid(readout(features, early_features)), expected, atol=1e-5
    )
    selected_maps = maps.SqrtGrids.from_features(features[None], early_features[None]).compute_maps(
        readout.weights[None, :, 1:], readout.bias[None, 1:]
    )
    np.testing.assert_allclose(grids.flatten_grid(selected_maps[0]), expected[:, 1:], atol=1e-5)


def test_kernel_ridge_matches_scikit_learn_when_all_samples_are_landmarks():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(90, 20)).astype(np.float32)
    present, folds = rows[:, :2] > 0.3, np.arange(90) % 3
    embedding = detectors.Embedding.fit(rows, 20)
    kernel, centered = embedding.compute_kernel(embedding.embed(rows)), present - present.mean(0)
    weights, held_out = training.KernelRidge(embedding, 0.5).fit(
        embedding.embed(rows), present, folds
    )
    exact = ExactRidge(alpha=0.5, kernel="precomputed")
    np.testing.assert_allclose(
        kernel @ weights, exact.fit(kernel, centered).predict(kernel), atol=0.003
    )
    subset_mask = np.arange(90) < 50
    subset_weights, _ = training.KernelRidge(embedding, 0.5).fit(
        embedding.embed(rows), present, folds, subset_mask
    )
    exact.fit(
        kernel[subset_mask][:, subset_mask], present[subset_mask] - present[subset_mask].mean(0)
    )
    np.testing.assert_allclose(
        kernel @ subset_weights, exact.predict(kernel[:, subset_mask]), atol=0.003
    )
    train_mask = folds != 0
    expected_held_out = exact.fit(kernel[train_mask][:, train_mask], centered[train_mask]).predict(
        kernel[~train_mask][:, train_mask]
    )
    np.testing.assert_allclose(held_out[~train_mask], expected_held_out, atol=0.003)


def test_calibration_recovers_logistic_coefficients():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(20_000, 2)) * (1, 10)
    present = rng.random(20_000) < 1 / (1 + np.exp(-(values @ (2, 0.1) - 1)))
    coefficients = training.calibrate_trials([training.CalibrationTrial(values, present)])[0]
    np.testing.assert_allclose(coefficients, (2, 0.1, -1), rtol=0.06)


def test_roc_auc_matches_scikit_learn_for_every_label_and_score():
    rng = np.random.default_rng(0)
    # Rounding creates ties, and the rank sum of 20,000 samples exceeds float32 precision.
    scores = rng.normal(size=(20_000, 3)).round(2).astype(np.float32)
    present = scores[:, :2] + rng.normal(size=(20_000, 2)) > (0, -4)
    expected = [[roc_auc_score(label, column) for column in scores.T] for label in present.T]
    np.testing.assert_allclose(metrics.compute_roc_auc(scores, present), expected, rtol=1e-9)
    single = metrics.compute_roc_auc(scores[:, 2], present[:, 1])
    assert single == pytest.approx(expected[1][2])
    assert np.isnan(metrics.compute_roc_auc(scores, np.ones(20_000, bool))).all()


@given(rngs)
def test_average_precision_matches_scikit_learn(rng):
    scores, present = rng.normal(size=50).round(1), np.arange(50) < rng.integers(1, 50)
    actual = metrics.compute_average_precision(scores, present)
    assert actual == pytest.approx(average_precision_score(present, scores))
    assert np.isnan(metrics.compute_average_precision(scores, np.zeros(50, bool)))


def test_locate_concepts_bounds_only_peak_component():
    grid = np.zeros((1, 14, 14), np.float32)
    grid[0, 2:6, 8:12], grid[0, 4, 9], grid[0, 11:, :2] = 0.7, 1, 0.65
    grid[0, 11:, 9:11] = 0.6
    actual = locations.locate_concepts(
        locations.normalize_heatmaps(grid[None]), np.array([[0, 0, 1.0, 1]])
    )
    np.testing.assert_allclose(
        actual[0, 0] / locations.LOCATION_SCALE * 14, [9.5, 4.5, 8, 2, 12, 6], atol=0.3
    )


@given(rngs)
def test_locate_concepts_matches_naive_xy_cut(rng):
    heatmaps = rng.random((2, 3, 7, 7), np.float32) ** 3
    frames = np.array([[0, 0, 1, 1], [0.25, 0, 0.75, 1]])
    actual = locations.locate_concepts(heatmaps, frames) // 2
    resized = grids.resize_planes(heatmaps, (56, 56), Image.Resampling.BICUBIC)
    resized[1, :, :, :14] = resized[1, :, :, 42:] = -1
    for plane, location in zip(resized.reshape(6, 56, 56), actual.reshape(6, 6), strict=True):
        peak = np.unravel_index(plane.argmax(), plane.shape)
        mask = plane >= plane.max() / 2
        for axis in (0, 1, 0, 1):
            runs, _ = ndimage.label(mask.any(axis))
            mask &= np.expand_dims(runs == runs[peak[1 - axis]], axis)
        assert location.tolist() == [*peak[::-1], *Image.fromarray(mask).getbbox()]


def test_classify_colors_maps_css_colors_to_basic_names():
    from PIL import ImageColor

    css = {"brown": "saddlebrown", "green": "forestgreen", "orange": "darkorange"}
    row = [ImageColor.getrgb(css.get(key.name, key.name)) for key in COLORS]
    assert classify_colors(np.array([row], np.uint8))[0].tolist() == list(range(11))


def test_report_recall_and_calibration_error_match_worked_example():
    present = np.array([[1, 1, 0], [0, 0, 1], [0, 0, 0]], bool)
    confidence = np.array([[0.9, 0.1, 0.5], [0.1, 0.1, 0.7], [0.1, 0.1, 0.1]])
    assert metrics.compute_report_recall(confidence, present) == 0.75
    error, _ = metrics.compute_calibration_error(confidence, present)
    assert error == pytest.approx((0.1 + 0.5 + 0.3) / 3)
