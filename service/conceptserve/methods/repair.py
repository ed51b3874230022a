"""Refitting a linear layer so that its logits ignore a cue.

A cue's direction in the layer's input is estimated within each class, since under a shortcut the
ordinary CAV also points from one class to the other. Pairs of images that differ only in the cue
give further directions, and the only ones if a class always has the cue. Two ridge regressions
then avoid these directions (compare Anders et al. 2022), with equal weight for each group of class
and cue (Kirichenko et al. 2023): one reproduces the original logits, and one predicts the labels.
Their mixture and the biases are fitted on out-of-fold scores.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve
from scipy.optimize import minimize
from scipy.special import log_softmax

from conceptserve.core.arrays import Array
from conceptserve.methods.grids import normalize_rows

FOLD_COUNT = 5
STRENGTHS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2)
"""The fractions of the fitted update that are tried, until accuracy is within the allowance."""

# The ridge penalty is this divided by the effective number of images. Inputs have unit variance.
_RIDGE_PENALTY = 3.0
_DIRECTION_PENALTY = 100.0
_PAIR_PENALTY = 1.0
# Added to each group's size, so that a few misassigned images do not dominate a class.
_GROUP_SMOOTHING = 3
# The within-class sum of squares that a cue needs for a direction: about three minority images.
_MIN_CUE_VARIATION = 2.0
# This fraction of the allowance is the target, unless it costs more accuracy on edited images.
_ALLOWANCE_TARGET, _MAX_MARGIN_COST = 0.6, 0.025
_COEFFICIENT_PRIOR_SCALE = 3.0
# On training images the original logits look better than they are, and the cue's effect smaller.
# So their component is limited, and the removed part is subtracted again. Both are in logits.
_MAX_TRAINING_DEVIATION, _MIN_TRAINING_OVERSHOOT = 0.5, 0.15


@dataclass(frozen=True)
class LayerUpdate:
    """What a repair adds to a linear layer."""

    weights: Array
    """(outputs, inputs)."""
    bias: Array

    def compute_change(self, inputs: Array) -> Array:
        """Return the (images, outputs) change of the outputs for (images, inputs) `inputs`."""
        return np.asarray(inputs @ self.weights.T + self.bias)


@dataclass(frozen=True)
class RepairProblem:
    """A single-label problem. Its rows are the original images, followed by edited copies."""

    inputs: Array
    """(rows, inputs): the input of the last layer."""
    logits: Array
    """(rows, classes)."""
    labels: Array
    cues: Array
    """(rows, cues): how certain each cue is, from 0 to 1."""
    pair_images: Array
    """(pairs,): the original row of each pair. Its two rows have the cue and the control."""
    weights: Array
    """(classes, inputs): the layer's weights."""
    has_bias: bool = True
    is_training_data: bool = False
    """Whether the model was probably trained on these images, so its logits are overconfident."""

    @property
    def image_count(self) -> int:
        return len(self.inputs) - 2 * len(self.pair_images)

    @property
    def group_indices(self) -> Array:
        """(rows,): the index of each row's combination of class and cues."""
        keys = np.column_stack([self.labels, self.cues > 0.5])
        return np.unique(keys, axis=0, return_inverse=True)[1].ravel()


class RepairFit(NamedTuple):
    update: LayerUpdate
    held_out_change: Array
    """(rows, classes): each row's change of logits, from regressions that did not use its image."""
    strength: float


def fit_repair(problem: RepairProblem, max_accuracy_drop: float) -> RepairFit:
    """Return an update that lowers held-out accuracy by at most `max_accuracy_drop`.

    If no strength meets that, the weakest is returned.
    """
    count, labels = problem.image_count, problem.labels
    center = problem.inputs[:count].mean(axis=0, dtype=float)
    scale = np.sqrt(_center_by_class(problem.inputs[:count], labels[:count]).var(axis=0).sum())
    scale = max(float(scale), 1e-12)
    inputs, weights = (problem.inputs - center) / scale, problem.weights * scale
    folds, mean_logits = _assign_folds(problem), problem.logits[:count].mean(axis=0)

    scores = np.zeros((3, *problem.logits.shape), np.float32)
    for fold in range(FOLD_COUNT):
        components, origin = _fit_components(problem, inputs, weights, folds != fold)
        scores[:, folds == fold] = (inputs[folds == fold] - origin) @ components.swapaxes(1, 2)
    # What does not pass through this layer, as in a model that averages two heads.
    remainder = problem.logits - mean_logits - inputs @ weights.T
    components, origin = _fit_components(problem, inputs, weights, folds >= 0)
    origin_logits = mean_logits + weights @ origin
    scores[0] += origin_logits
    coefficients, bias = _fit_mixture(problem, scores, remainder)

    change = remainder + np.tensordot(coefficients, scores, 1) + bias - problem.logits
    new_weights = np.tensordot(coefficients, components, 1)
    bias = bias + coefficients[0] * origin_logits - new_weights @ origin - mean_logits
    weight_change = (new_weights - weights) / scale
    update = LayerUpdate(weight_change, bias - weight_change @ center)
    if not problem.has_bias:
        constant = _fit_constant_readout(problem.inputs)
        change += np.outer(problem.inputs @ constant - 1, update.bias)
        update = LayerUpdate(weight_change + np.outer(update.bias, constant), np.zeros_like(bias))

    strength = _select_strength(problem, change, max_accuracy_drop)
    # A softmax ignores what is added to every class, but classes outside the problem would not.
    weight_change, bias = (strength * (a - a.mean(axis=0)) for a in (update.weights, update.bias))
    change = strength * (change - change.mean(axis=1, keepdims=True))
    return RepairFit(LayerUpdate(weight_change, bias), change, strength)


def _select_strength(problem: RepairProblem, change: Array, max_accuracy_drop: float) -> float:
    """Return the first of STRENGTHS that is within the allowance, with a margin if it is cheap.

    Without a margin, other images would exceed the allowance about half of the time.
    """
    count = problem.image_count
    is_correct = np.array(
        [(problem.logits + s * change).argmax(axis=1) == problem.labels for s in (0, *STRENGTHS)]
    )
    drops = is_correct[0, :count].mean() - is_correct[1:, :count].mean(axis=1)
    edited_counts = is_correct[1:, count:].sum(axis=1)
    is_cheap = edited_counts[0] - edited_counts < _MAX_MARGIN_COST * (len(change) - count)
    has_margin = is_cheap & (drops <= _ALLOWANCE_TARGET * max_accuracy_drop)
    candidates = np.r_[np.flatnonzero(has_margin), np.flatnonzero(drops <= max_accuracy_drop), -1]
    return STRENGTHS[candidates[0]]


def _assign_folds(problem: RepairProblem) -> Array:
    """Return each row's fold. Folds are stratified by group, and an image's copies share one."""
    count = problem.image_count
    # Order by content, and not by file name. Identical images are consecutive in that order.
    keys = problem.inputs[:count] @ np.random.default_rng(0).standard_normal(
        problem.inputs.shape[1]
    )
    order = np.lexsort((keys, problem.group_indices[:count]))
    is_distinct = ~np.isclose(np.diff(keys[order], prepend=np.inf), 0, atol=1e-6 * keys.std())
    folds = np.empty(count, int)
    folds[order] = np.cumsum(is_distinct) % FOLD_COUNT
    return np.concatenate([folds, folds[problem.pair_images].repeat(2)])


def _center_by_class(values: Array, labels: Array) -> Array:
    centered = values.astype(float)
    for label in np.unique(labels):
        centered[labels == label] -= centered[labels == label].mean(axis=0)
    return centered


def _compute_row_weights(groups: Array, labels: Array) -> Array:
    """Return weights that sum to 1, and are equal for the classes and for each one's groups."""
    weights = 1 / (np.bincount(groups)[groups] + _GROUP_SMOOTHING)
    weights /= np.bincount(labels, weights)[labels]
    return np.asarray(weights / weights.sum())


def _fit_components(
    problem: RepairProblem, inputs: Array, weights: Array, is_used: Array
) -> tuple[Array, Array]:
    """Fit on the rows `is_used`. Return (3, classes, inputs) weights, and the inputs' origin.

    The components are `weights` without the cues, a new classifier without them, and the part of
    `weights` that was removed.
    """
    labels = problem.labels[is_used]
    row_weights = _compute_row_weights(problem.group_indices[is_used], labels)
    origin = row_weights @ inputs[is_used]
    centered = inputs[is_used] - origin
    weighted = centered.T * row_weights
    ridge = _RIDGE_PENALTY * np.square(row_weights).sum() * np.eye(len(origin))
    penalty = _compute_cue_penalty(problem, inputs, is_used)
    targets = np.equal.outer(labels, range(len(weights)))
    right_sides = np.hstack([weighted @ targets, penalty @ weights.T])
    solution = solve(weighted @ centered + ridge + penalty, right_sides, assume_a="pos")
    classifier, removed = np.split(solution.T, 2)
    return np.array([weights - removed, classifier, removed]), origin


def _compute_cue_penalty(problem: RepairProblem, inputs: Array, is_used: Array) -> Array:
    """Return the (inputs, inputs) quadratic form that measures a weight's response to the cues."""
    count = problem.image_count
    rows = np.flatnonzero(is_used[:count])
    cues = _center_by_class(problem.cues[rows], problem.labels[rows])
    is_varying = np.square(cues).sum(axis=0) >= _MIN_CUE_VARIATION
    directions = normalize_rows(cues[:, is_varying].T @ inputs[rows])
    penalty = _DIRECTION_PENALTY * directions.T @ directions
    is_pair_used = is_used[count::2]
    if is_pair_used.any():
        differences = (inputs[count::2] - inputs[count + 1 :: 2])[is_pair_used]
        penalty += _PAIR_PENALTY * differences.T @ differences / len(differences)
    return np.asarray(penalty)


def _fit_mixture(problem: RepairProblem, scores: Array, offsets: Array) -> tuple[Array, Array]:
    """Return the coefficients of the (3, rows, classes) `scores`, and the (classes,) biases.

    They minimize the group-balanced cross-entropy. The removed part may be subtracted again, since
    directions from a few images are inexact, but it is never added back.
    """
    row_weights = _compute_row_weights(problem.group_indices, problem.labels)
    deviations = (scores - scores.mean(axis=2, keepdims=True)).std(axis=(1, 2)) + 1e-9
    rows, class_count = np.arange(len(row_weights)), scores.shape[2]
    prior_scales = np.r_[[_COEFFICIENT_PRIOR_SCALE] * 3, np.ones(class_count)]
    precisions = np.square(row_weights).sum() / np.square(prior_scales)
    prior_mean = np.zeros(3 + class_count)
    prior_mean[0] = 0 if problem.is_training_data else deviations[0]

    def compute_loss(parameters: Array) -> tuple[float, Array]:
        logits = offsets + np.tensordot(parameters[:3] / deviations, scores, 1) + parameters[3:]
        log_probabilities = log_softmax(logits, axis=1)
        residuals = np.exp(log_probabilities)
        residuals[rows, problem.labels] -= 1
        residuals *= row_weights[:, None]
        gradient = np.r_[np.tensordot(scores, residuals) / deviations, residuals.sum(axis=0)]
        shifts = parameters - prior_mean
        loss = (
            precisions @ np.square(shifts) / 2
            - row_weights @ log_probabilities[rows, problem.labels]
        )
        return loss, gradient + precisions * shifts

    bounds = [(0, np.inf), (0, np.inf), (-np.inf, 0), *[(-np.inf, np.inf)] * class_count]
    if problem.is_training_data:
        bounds[0], bounds[2] = (0, _MAX_TRAINING_DEVIATION), (-np.inf, -_MIN_TRAINING_OVERSHOOT)
    parameters = minimize(compute_loss, prior_mean, jac=True, method="L-BFGS-B", bounds=bounds).x
    return parameters[:3] / deviations, parameters[3:]


def _fit_constant_readout(inputs: Array) -> Array:
    """Return weights whose product with each row of `inputs` is about 1, to emulate a bias."""
    gram = inputs.T.astype(float) @ inputs / len(inputs)
    ridge = 1e-4 * np.trace(gram) * np.eye(len(gram))
    return np.asarray(solve(gram + ridge, inputs.mean(axis=0), assume_a="pos"))
