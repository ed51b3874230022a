"""Estimating the probability that each label of a data set is wrong.

Kernel ridge regression on image embeddings predicts each label from the other images' labels. Its
scores, the similarities to the class names and a classifier's margins enter a logistic model with a
rate of random label noise (Bootkrajang and Kabán 2012). The scales and the rate are fitted to the
labels, so an uninformative score gets no weight, and a clean data set gets a rate near zero.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit

from conceptserve.core.arrays import Array
from conceptserve.methods.grids import normalize_rows

MIN_CLASS_SIZE = 4
"""A label is compared with other images only if its class has this many images."""
_RIDGE_PENALTY = 0.3
_ROUND_COUNT = 2
# Gaussian priors on the log-scales of the ridge scores, the name scores and the margins, and on the
# log-odds of the noise rate.
_PRIOR_MEANS = np.array([np.log(8), np.log(0.5), np.log(2), logit(0.03)])
_PRIOR_DEVIATIONS = np.array([1.0, 1.5, 1.0, 1.0])
_BOUNDS = [(-9, 6), (-9, 6), (-9, 6), (-12, -1)]
# The embeddings are informative if they raise the labels' log-likelihood by this much, and by this
# fraction of its magnitude.
_MIN_LIKELIHOOD_GAIN, _MIN_EXPLAINED_FRACTION = 5, 0.35


class LabelEstimates(NamedTuple):
    """Each field has one value for each tested image."""

    probabilities: Array
    """The probability that the label is wrong, given the embeddings and the margins."""
    alternatives: Array
    """The class other than the label that the embeddings support most."""
    evidence: Array
    """The log Bayes factor of the alternative over the label, from the embeddings alone."""


def center_embeddings(embeddings: Array) -> Array:
    """Subtract the mean of `embeddings`, (images, features), and scale each to unit length."""
    return normalize_rows(embeddings - embeddings.mean(axis=0))


def compute_smoother(embeddings: Array) -> Array:
    """Return the (images, images) map from centered targets to leave-one-out ridge predictions.

    `embeddings` come from `center_embeddings`. The kernel is Gaussian.
    """
    kernel, identity = np.exp(embeddings @ embeddings.T - 1, dtype=float), np.eye(len(embeddings))
    inverse = np.linalg.inv(kernel + _RIDGE_PENALTY * identity)
    return np.asarray(identity - inverse / inverse.diagonal()[:, None])


def estimate_label_noise(
    smoother: Array, labels: Array, name_scores: Array, margins: Array, weights: Array
) -> LabelEstimates | None:
    """Test the labels of the first `len(margins)` images. The others are references only.

    Return None if the embeddings predict the labels little better than the class frequencies do.

    Args:
        smoother: Shape (images, images), from `compute_smoother`.
        labels: Shape (images,): columns of `name_scores`.
        name_scores: Shape (images, classes): the similarity to each class's name, or zeros.
        margins: The classifier's top logit among the other classes, minus that of the label.
        weights: Like `margins`: the number of images of the data set that each one represents.
    """
    count, class_count = len(margins), name_scores.shape[1]
    if class_count < 2:
        return None
    is_label = labels[:, None] == np.arange(class_count)
    targets, sizes = is_label.astype(float), is_label.sum(axis=0)
    log_priors, has_references = np.log(sizes + 1), sizes[labels, None] >= MIN_CLASS_SIZE
    name_scores = name_scores / max(float(name_scores.std()), 1e-9)
    margins = margins / max(float(np.median(np.abs(margins))), 1e-9)
    weights = weights / weights.mean()
    for _ in range(_ROUND_COUNT):
        ridge_scores = smoother @ (targets - targets.mean(axis=0)) * has_references
        scores = np.stack([ridge_scores, name_scores], axis=2)
        model = _NoiseModel(scores[:count], is_label[:count], log_priors, margins, weights)
        probabilities = model.compute_posterior(parameters := model.fit())
        # Wrong labels mislead their neighbors, so the next round uses the expected true labels.
        targets[:count] = is_label[:count] * (1 - probabilities[:, None])
        targets[np.arange(count), model.find_alternatives(parameters)[0]] = probabilities

    weights = np.pad(weights, (0, len(labels) - count), constant_values=1)
    independent = _NoiseModel(scores, is_label, log_priors, np.zeros(len(labels)), weights)
    parameters = independent.fit()
    baseline = independent._replace(scores=np.zeros_like(scores)).compute_likelihood(parameters)
    gain = independent.compute_likelihood(parameters) - baseline
    if gain < max(_MIN_LIKELIHOOD_GAIN, -_MIN_EXPLAINED_FRACTION * baseline):
        return None
    alternatives, evidence = independent.find_alternatives(parameters)
    return LabelEstimates(probabilities, alternatives[:count], evidence[:count])


class _NoiseModel(NamedTuple):
    """The likelihood of the observed labels. Its `parameters` are laid out like _PRIOR_MEANS."""

    scores: Array
    """(images, classes, 2): the ridge scores and the name scores."""
    is_label: Array
    """(images, classes)."""
    log_priors: Array
    margins: Array
    weights: Array

    def fit(self) -> Array:
        """Return the maximum a posteriori parameters."""

        def compute_loss(parameters: Array) -> float:
            penalty = np.square((parameters - _PRIOR_MEANS) / _PRIOR_DEVIATIONS).sum() / 2
            return float(penalty) - self.compute_likelihood(parameters)

        return np.asarray(minimize(compute_loss, _PRIOR_MEANS, bounds=_BOUNDS, tol=1e-5).x)

    def compute_likelihood(self, parameters: Array) -> float:
        """Return the weighted log-likelihood of the labels."""
        return float(self.weights @ np.logaddexp(*self._compute_log_joint(parameters)))

    def find_alternatives(self, parameters: Array) -> tuple[Array, Array]:
        """Return each image's best class other than its label, and that class's lead in score."""
        scores = self.scores @ np.exp(parameters[:2])
        others = np.where(self.is_label, -np.inf, scores)
        return others.argmax(axis=1), others.max(axis=1) - scores[self.is_label]

    def compute_posterior(self, parameters: Array) -> Array:
        wrong, correct = self._compute_log_joint(parameters)
        return np.asarray(expit(wrong - correct))

    def _compute_log_joint(self, parameters: Array) -> tuple[Array, Array]:
        """Return the log-probability of observing each label wrongly, and correctly."""
        scales, noise = np.exp(parameters[:3]), parameters[3]
        logits = self.scores @ scales[:2] + self.log_priors
        others = np.where(self.is_label, -np.inf, logits)
        top = others.max(axis=1)
        log_odds = top + np.log(np.exp(others - top[:, None]).sum(axis=1)) - logits[self.is_label]
        log_odds += scales[2] * self.margins
        wrong = log_expit(log_odds) + log_expit(noise) - np.log(len(self.log_priors) - 1)
        return wrong, log_expit(-log_odds) + log_expit(-noise)
