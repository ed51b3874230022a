"""Fitting the presence read-out, calibrating its held-out scores (Platt 1999), and scoring it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg
from scipy.special import expit

from conceptserve.core.arrays import Array
from conceptserve.methods.detection.detectors import Embedding
from conceptserve.methods.metrics import compute_average_precision, compute_roc_auc

_CHUNK_SIZE = 2048
# A rare concept has too few positives to fit its slopes, so they are shrunk to the shared ones.
_SHARED_PRIOR_STRENGTH = 30.0
SIGNIFICANT_Z = 2.33


@dataclass(frozen=True)
class RidgeSmoother:
    """A ridge regression on fixed images, which is linear in the (images,) targets."""

    basis: Array
    """(images, landmarks): the whitened kernel."""
    solution: Array
    """(landmarks, images): maps centered targets to the coefficients of `basis`."""
    whitener: Array

    @cached_property
    def _leverages(self) -> Array:
        return np.asarray(np.einsum("ij,ji->i", self.basis, self.solution))

    def predict_leave_one_out(self, targets: Array) -> Array:
        """Return each image's score from the fit without it."""
        centered = (targets - targets.mean()).astype(np.float32)
        fitted = self.basis @ (self.solution @ centered)
        return np.asarray((fitted - self._leverages * centered) / (1 - self._leverages))

    def compute_weights(self, targets: Array) -> Array:
        """Return the (landmarks,) weights, as `KernelRidge.fit` does."""
        return np.asarray(self.whitener @ (self.solution @ (targets - targets.mean())), np.float32)


class KernelRidge:
    """Ridge regression on each image's similarity to the landmarks, for many concepts at once."""

    def __init__(self, embedding: Embedding, penalty: float) -> None:
        self._embedding, self._penalty = embedding, penalty
        self.landmark_count = len(embedding.landmarks)
        kernel = embedding.compute_kernel(embedding.landmarks)
        root = scipy.linalg.cholesky(kernel + 1e-3 * np.eye(len(kernel)), lower=True)
        self._whitener = scipy.linalg.lapack.dtrtri(root, lower=True)[0].T.astype(np.float32)

    def fit(
        self, embedded: Array, targets: Array, folds: Array, train_mask: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the (landmarks, concepts) weights and the (images, concepts) held-out scores.

        Args:
            embedded: (images, components).
            targets: (images, concepts), from 0 to 1.
            folds: (images,) fold indices.
            train_mask: (images,); true for training images. Others are only scored. Default: all.
        """
        whitener = self._whitener
        train_mask = np.ones(len(folds), bool) if train_mask is None else train_mask
        rates = targets[train_mask].mean(axis=0, dtype=np.float32)
        grams, moments = {}, {}
        for fold in np.unique(folds):
            grams[fold] = np.zeros(whitener.shape, np.float32)
            moments[fold] = np.zeros((len(whitener), targets.shape[1]), np.float32)
            for rows in _split_chunks(np.flatnonzero(train_mask & (folds == fold))):
                basis = self._embedding.compute_kernel(embedded[rows]) @ whitener
                grams[fold] += basis.T @ basis
                moments[fold] += basis.T @ (targets[rows] - rates)
        gram, moment = np.sum(list(grams.values()), axis=0), np.sum(list(moments.values()), axis=0)
        held_out = np.zeros(targets.shape, np.float32)
        for fold in grams:
            weights = self._solve(gram - grams[fold], moment - moments[fold])
            for rows in _split_chunks(np.flatnonzero(folds == fold)):
                held_out[rows] = self._embedding.compute_kernel(embedded[rows]) @ weights
        return self._solve(gram, moment), held_out

    def create_smoother(self, embedded: Array) -> RidgeSmoother:
        """Prepare repeated fits on the images `embedded`, of shape (images, components)."""
        basis = self._embedding.compute_kernel(embedded) @ self._whitener
        return RidgeSmoother(basis, self._solve_whitened(basis.T @ basis, basis.T), self._whitener)

    def _solve(self, gram: Array, moment: Array) -> Array:
        return np.asarray(self._whitener @ self._solve_whitened(gram, moment), np.float32)

    def _solve_whitened(self, gram: Array, moment: Array) -> Array:
        # Whitening and the penalty leave it well enough conditioned for float32.
        matrix = gram.copy()
        matrix[np.diag_indices_from(matrix)] += self._penalty
        factor = scipy.linalg.cho_factor(matrix, overwrite_a=True, check_finite=False)
        return np.asarray(scipy.linalg.cho_solve(factor, moment))


def _split_chunks(rows: Array) -> list[Array]:
    return [rows[start : start + _CHUNK_SIZE] for start in range(0, len(rows), _CHUNK_SIZE)]


@dataclass(frozen=True)
class CalibrationTrial:
    """One concept's held-out scores, on the images for which its label is known."""

    scores: Array
    """(images, score types)."""
    present: Array
    """Boolean, (images,)."""


def calibrate_trials(trials: Sequence[CalibrationTrial]) -> Array:
    """Fit a logistic model to each of `trials`. Return (trials, slopes and then the bias)."""
    score_count = trials[0].scores.shape[1]
    scales = np.array([trial.scores.std(axis=0) + 1e-12 for trial in trials])
    centers = np.array([trial.scores.mean(axis=0) for trial in trials])
    weights, shared = np.zeros((len(trials), score_count + 1)), np.zeros(score_count + 1)
    for strength in (1.0, _SHARED_PRIOR_STRENGTH, _SHARED_PRIOR_STRENGTH):
        for row, trial in enumerate(trials):
            scores = (trial.scores - centers[row]) / scales[row]
            weights[row] = _fit_logistic(scores, trial.present, weights[row], shared, strength)
        shared = np.median(weights, axis=0)
    slopes = weights[:, :-1] / scales
    bias = weights[:, -1] - (slopes * centers).sum(axis=1)
    return np.column_stack([slopes, bias]).astype(np.float32)


def _fit_logistic(
    scores: Array, present: Array, weights: Array, prior: Array, prior_strength: float
) -> Array:
    """Minimize the loss from `weights` by Newton's method, halving any step that overshoots."""
    inputs = np.column_stack([scores, np.ones(len(scores))])
    positives, negatives = present.sum(), (~present).sum()
    # Platt's smoothed targets prevent overconfidence on a few separable examples.
    targets = np.where(present, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    precision = np.append(np.full(scores.shape[1], prior_strength), 1e-6)

    def compute_loss(weights: Array) -> float:
        logits = inputs @ weights
        cross_entropy = (np.logaddexp(0, logits) - targets * logits).sum()
        return float(cross_entropy + precision @ (weights - prior) ** 2 / 2)

    for _ in range(50):
        probabilities = expit(inputs @ weights)
        gradient = inputs.T @ (probabilities - targets) + precision * (weights - prior)
        hessian = (inputs.T * (probabilities * (1 - probabilities))) @ inputs + np.diag(precision)
        step, loss = np.linalg.solve(hessian, gradient), compute_loss(weights)
        while np.abs(step).max() > 1e-5 and compute_loss(weights - step) > loss:
            step /= 2
        weights = weights - step
        if np.abs(step).max() <= 1e-5:
            break
    return weights


@dataclass(frozen=True)
class DetectorQuality:
    auc: float | None = None
    average_precision: float | None = None
    detectable: bool = False
    recall: float | None = None
    """For a taught concept, the fraction of held-out examples with a confidence of 0.5 or more."""


def evaluate_detector(scores: Array, present: Array, min_auc: float) -> DetectorQuality:
    """Evaluate (images,) `scores`, which must reach `min_auc` and a Mann-Whitney p of 1%."""
    auc = float(compute_roc_auc(scores, present))
    positives, negatives = int(present.sum()), int((~present).sum())
    error = np.sqrt((positives + negatives + 1) / (12 * positives * negatives))
    detectable = bool(auc >= min_auc and auc - 0.5 > SIGNIFICANT_Z * error)
    precision = compute_average_precision(scores, present)
    return DetectorQuality(round(auc, 4), round(precision, 4), detectable)
