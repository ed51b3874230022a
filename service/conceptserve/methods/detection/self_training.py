"""Learning a detector from positive and unlabeled images, by self-training.

An unknown fraction of the unlabeled images shows the concept, so they cannot all be negatives. Each
round scores them, fits a mixture of two Gaussians to the scores, and takes the posteriors as the
next round's regression targets (after Liu et al. 2002).
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from conceptserve.core.arrays import Array
from conceptserve.methods.detection.training import SIGNIFICANT_Z, DetectorQuality, RidgeSmoother
from conceptserve.methods.metrics import compute_average_precision, compute_roc_auc

# More rounds drift from the examples to the largest cluster around them.
_FIT_COUNT, _EM_ITERATIONS = 3, 20
_CLASS_PRIOR_STRENGTH = 5
"""Each class's mixing proportion is shrunk to the overall one with this many pseudo-images."""
_MAX_MISS_RATE = 0.125
_MIN_THRESHOLD, _MIDPOINT, _MAX_THRESHOLD_DEVIATIONS = 0.35, 0.5, 4
_SLOPE_RANGE = 15, 30


@dataclass(frozen=True)
class PartialLabels:
    """One row per sample. A row that is neither positive nor negative is unlabeled."""

    folds: Array
    """The fold of a positive row, and -1 for the others."""
    is_negative: Array
    is_mosaic: Array
    """True for a synthetic positive, which is trained on but never evaluated."""
    is_reference: Array
    """True for a negative that has no map, and so only constrains the presence score."""
    classes: Array
    """A non-negative index for the class of a class image, and -1 for other images."""

    @property
    def is_positive(self) -> Array:
        return self.folds >= 0


class SelfTrainedDetector(NamedTuple):
    presence: Array
    """The (landmarks,) weights."""
    calibration: Array
    """As one row of `Detectors.calibration`."""
    quality: DetectorQuality


class _Fit(NamedTuple):
    targets: Array
    """The regression targets of the presence score."""
    coefficients: Array
    """The slopes of the presence score and the peak, then the bias, which give `scores`."""
    scores: Array
    """Leave-one-out scores, whose mean is 0 for negatives and 1 for positives."""
    posteriors: Array


def fit_self_trained_detector(
    smoother: RidgeSmoother, peaks: Array, labels: PartialLabels
) -> SelfTrainedDetector:
    """Fit a detector, and evaluate it by refitting without the labels of each fold.

    `peaks` has each row's map maximum. For a positive row, the map must exclude its fold.
    """
    is_other = ~labels.is_positive & ~labels.is_reference
    if not is_other.any():  # Every class image is an example.
        presence = np.zeros(len(smoother.whitener), np.float32)
        return SelfTrainedDetector(presence, np.zeros(3, np.float32), DetectorQuality())
    fit = _self_train(smoother, peaks, labels)
    scores = fit.scores.copy()
    for fold in np.unique(labels.folds[labels.is_positive]):
        is_held_out = labels.folds == fold
        remaining = replace(labels, folds=np.where(is_held_out, -1, labels.folds))
        scores[is_held_out] = _self_train(smoother, peaks, remaining).scores[is_held_out]
    held_out = scores[labels.is_positive & ~labels.is_mosaic]
    others, posteriors = scores[is_other], fit.posteriors[is_other]

    # The threshold is as high as the held-out examples allow, but once it is clear of the
    # negatives it rises no further, since new images score lower than hand-picked ones.
    variance = np.average(others**2, weights=1 - posteriors + 1e-9) + 1e-9
    max_threshold = max(_MIDPOINT, _MAX_THRESHOLD_DEVIATIONS * np.sqrt(variance))
    threshold = np.clip(np.quantile(held_out, _MAX_MISS_RATE), _MIN_THRESHOLD, max_threshold)
    calibration = np.clip(1 / variance, *_SLOPE_RANGE) * (fit.coefficients - [0, 0, threshold])

    # Presumed negatives were selected for low scores, so significance is tested on all images.
    auc, _ = _compare_scores(held_out, others)
    error = np.sqrt((len(held_out) + len(others) + 1) / (12 * len(held_out) * len(others)))
    negatives = others[posteriors <= max(0.5, posteriors.min())]
    quality = DetectorQuality(
        *_compare_scores(held_out, negatives),
        detectable=bool(auc - 0.5 > SIGNIFICANT_Z * error),
        recall=float(np.mean(held_out >= threshold)),
    )
    presence = smoother.compute_weights(fit.targets)
    return SelfTrainedDetector(presence, calibration.astype(np.float32), quality)


def _self_train(smoother: RidgeSmoother, peaks: Array, labels: PartialLabels) -> _Fit:
    is_positive, posteriors = labels.is_positive, labels.is_positive.astype(float)
    for _ in range(_FIT_COUNT):
        targets = posteriors
        features = np.column_stack([smoother.predict_leave_one_out(targets), peaks])
        # A diagonal discriminant between the examples and the presumed negatives.
        negative_weights = (1 - posteriors + 1e-9) * ~labels.is_reference
        center = np.average(features, 0, negative_weights)
        variances = np.average((features - center) ** 2, 0, negative_weights)
        variances += features[is_positive].var(axis=0) + 1e-12
        slopes = (features[is_positive].mean(axis=0) - center).clip(min=1e-6) / variances
        scores = features @ slopes
        posteriors, low, high = _fit_mixture(scores, labels)
    scale = max(high - low, 1e-9)
    return _Fit(targets, np.append(slopes, -low) / scale, (scores - low) / scale, posteriors)


def _fit_mixture(scores: Array, labels: PartialLabels) -> tuple[Array, float, float]:
    """Return each row's posterior of being positive, and the negative and positive mean scores.

    The two Gaussians share a variance. Each class has its own mixing proportion.
    """
    is_positive, is_scored = labels.is_positive, ~labels.is_reference
    is_unlabeled, groups = ~is_positive & ~labels.is_negative, labels.classes + 1
    posteriors = np.where(is_unlabeled, scores >= np.median(scores[is_positive]), is_positive) * 1.0
    for _ in range(_EM_ITERATIONS):
        weights = (np.array([1 - posteriors, posteriors]) + 1e-9) * is_scored
        low, high = means = weights @ scores / weights.sum(axis=1)
        variance = np.average((scores - means[:, None]) ** 2, weights=weights) + 1e-12
        overall = np.average(posteriors, weights=(groups > 0) + 1e-9)
        sums = np.bincount(groups, posteriors) + _CLASS_PRIOR_STRENGTH * overall
        priors = sums / (np.bincount(groups) + _CLASS_PRIOR_STRENGTH)
        priors[0] = overall
        evidence = (high - low) * (scores - (low + high) / 2) / variance
        log_odds = logit(priors.clip(1e-3, 1 - 1e-3))[groups] + evidence
        posteriors = np.where(is_unlabeled, expit(log_odds), is_positive)
    return posteriors, low, high


def _compare_scores(positives: Array, negatives: Array) -> tuple[float, float]:
    """Return the ROC AUC and the average precision."""
    scores = np.concatenate([positives, negatives])
    is_positive = np.arange(len(scores)) < len(positives)
    auc = float(compute_roc_auc(scores, is_positive))
    return round(auc, 4), round(compute_average_precision(scores, is_positive), 4)
