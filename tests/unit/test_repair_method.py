"""Refitting a linear layer, on synthetic inputs with a known class and cue direction."""

from dataclasses import replace

import numpy as np
import pytest

from conceptserve.methods.novelty import NoveltyDetector, NoveltyFeatures, is_unfamiliar
from conceptserve.methods.repair import RepairProblem, fit_repair

INPUT_COUNT, CLASS_COUNT, CUE_AXIS = 24, 3, 3


def draw_inputs(rng, labels, has_cue):
    inputs = 2 + rng.normal(size=(len(labels), INPUT_COUNT))
    inputs[np.arange(len(labels)), labels] += 4
    inputs[:, CUE_AXIS] += 8 * has_cue
    return inputs


def create_weights():
    """Return a layer that reads each class's own axis, and for class 0 also the cue."""
    weights = np.eye(CLASS_COUNT, INPUT_COUNT)
    weights[0, CUE_AXIS] = 1
    return weights


def compute_logits(inputs):
    return (inputs - 2) @ create_weights().T - [3, 0, 0]


def create_problem(seed, minority_fraction=0.1, pair_count=0):
    """Class 0 has the cue, and the others lack it, except in `minority_fraction` of the images."""
    rng = np.random.default_rng(seed)
    labels = np.arange(300) % CLASS_COUNT
    has_cue = (labels == 0) ^ (rng.random(len(labels)) < minority_fraction)
    inputs, sources = draw_inputs(rng, labels, has_cue), np.flatnonzero(~has_cue)[:pair_count]
    states = np.tile([1, 0], pair_count)
    edited = inputs[sources.repeat(2)] + 8 * np.outer(states, np.eye(INPUT_COUNT)[CUE_AXIS])
    inputs, labels = np.vstack([inputs, edited]), np.r_[labels, labels[sources.repeat(2)]]
    cues = np.r_[has_cue, states][:, None].astype(float)
    return RepairProblem(inputs, compute_logits(inputs), labels, cues, sources, create_weights())


def measure_worst_group(update):
    """Return the lowest accuracy on new images of any class, with or without the cue."""
    groups = np.arange(6000) % (2 * CLASS_COUNT)
    inputs = draw_inputs(np.random.default_rng(99), groups // 2, groups % 2)
    logits = compute_logits(inputs) + (update.compute_change(inputs) if update else 0)
    return (np.bincount(groups, logits.argmax(axis=1) == groups // 2) / 1000).min()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("has_bias", [True, False])
def test_fit_repair_restores_worst_group_on_new_images(seed, has_bias):
    fit = fit_repair(replace(create_problem(seed), has_bias=has_bias), 0.1)
    assert measure_worst_group(None) < 0.4
    assert measure_worst_group(fit.update) > 0.9
    assert fit.update.bias.any() == has_bias
    assert fit.update.weights.sum(axis=0) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("is_training_data", [True, False])
def test_fit_repair_needs_pairs_if_cue_never_varies_within_class(is_training_data):
    problems = (create_problem(0, minority_fraction=0, pair_count=count) for count in (0, 40))
    fits = [fit_repair(replace(p, is_training_data=is_training_data), 0.1) for p in problems]
    assert measure_worst_group(fits[0].update) < 0.7
    assert measure_worst_group(fits[1].update) > 0.9


def test_held_out_change_does_not_leak_labels_even_through_duplicates():
    rng = np.random.default_rng(0)
    inputs, labels = np.tile(rng.normal(size=(80, 200)), (2, 1)), np.arange(160) % 2
    cues, weights = np.tile(rng.random((80, 1)), (2, 1)), 0.01 * rng.normal(size=(2, 200))
    logits, no_pairs = inputs @ weights.T, np.zeros(0, int)
    fit = fit_repair(RepairProblem(inputs, logits, labels, cues, no_pairs, weights), 1)
    assert ((logits + fit.held_out_change).argmax(axis=1) == labels).mean() < 0.67


def test_fit_repair_weakens_update_to_meet_allowance():
    problem = create_problem(0)
    inputs = problem.inputs.copy()
    inputs[:, :CLASS_COUNT] += 3 * np.random.default_rng(1).normal(size=(len(inputs), CLASS_COUNT))
    problem = replace(problem, inputs=inputs, logits=compute_logits(inputs))
    loose, strict = fit_repair(problem, 0.5), fit_repair(problem, 0.01)
    assert strict.strength < loose.strength == 1
    assert strict.update.weights == pytest.approx(strict.strength * loose.update.weights)


def test_fit_repair_does_not_depend_on_units_of_inputs():
    problem = create_problem(0)
    scaled = replace(problem, inputs=100 * problem.inputs, weights=problem.weights / 100)
    expected = fit_repair(problem, 0.1).update.compute_change(problem.inputs)
    actual = fit_repair(scaled, 0.1).update.compute_change(scaled.inputs)
    assert actual == pytest.approx(expected, abs=0.01)


def test_recalibrated_novelty_keeps_false_positive_rate():
    rng = np.random.default_rng(0)

    def draw_features(count, rare_logit):
        exponentials = np.exp(rng.normal(size=(count, 3)) + np.array([0, 0, rare_logit]))
        probabilities = exponentials / exponentials.sum(axis=1, keepdims=True)
        return NoveltyFeatures(rng.normal(size=(count, 16)), probabilities)

    def measure_rate(detector):
        distances = detector.compute_distances(draw_features(2000, -3))
        return np.mean(list(map(is_unfamiliar, detector.score_distances(distances))))

    blanks = NoveltyFeatures(50 + rng.normal(size=(30, 16)), np.ones((30, 3)) / 3)
    detector = NoveltyDetector.fit([draw_features(400, -5)], blanks)
    before = draw_features(400, -5)
    after = before._replace(probabilities=draw_features(400, -3).probabilities)
    assert measure_rate(detector) > 0.08
    assert measure_rate(detector.recalibrate(before, after)) < 0.05
