"""Metrics of multi-label predictions: a model's labels, or a bundle's concepts.

Unless stated, `scores`, `confidence` and the boolean `present` are (images, concepts).
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import rankdata

from conceptserve.core.arrays import Array
from conceptserve.methods.tasks import NO_LABEL, predict_labels

CALIBRATION_FLOOR = 0.2
_BIN_COUNT = 10


class LabelCounts(NamedTuple):
    true_positives: int
    false_negatives: int
    false_positives: int
    true_negatives: int

    @property
    def positives(self) -> int:
        return self.true_positives + self.false_negatives

    @property
    def accuracy(self) -> float:
        return (self.true_positives + self.true_negatives) / sum(self)

    @property
    def recall(self) -> float | None:
        return _compute_ratio(self.true_positives, self.positives)

    @property
    def precision(self) -> float | None:
        return _compute_ratio(self.true_positives, self.true_positives + self.false_positives)

    @property
    def balanced_accuracy(self) -> float:
        """The mean of recall and specificity, or whichever of the two is defined."""
        negatives = self.true_negatives + self.false_positives
        specificity = _compute_ratio(self.true_negatives, negatives)
        return float(np.mean([rate for rate in (self.recall, specificity) if rate is not None]))


@dataclass(frozen=True)
class LabelMatrix:
    """The true labels and the model's logits for a set of images."""

    labels: list[int]
    """The annotated labels. The model's other labels are unknown, and are not evaluated."""
    truth: Array
    """Boolean, (images, annotated labels)."""
    logits: Array
    """(images, all outputs)."""

    @classmethod
    def from_classes[Key](
        cls, classes: Mapping[int, Iterable[Key]], logits: Mapping[Key, Array]
    ) -> Self:
        """Build the matrix from each label's images. It has a row for each entry of `logits`."""
        labels = sorted(classes.keys() - {NO_LABEL})
        members = [set(classes[label]) for label in labels]
        truth = np.array([[key in keys for keys in members] for key in logits], bool)
        return cls(labels, truth, np.array(list(logits.values())))

    @property
    def predicted(self) -> Array:
        """Boolean, with the shape of `truth`."""
        return predict_labels(self.logits[:, self.labels])

    def count_exact_matches(self) -> int:
        """Return the number of images for which every annotated label is predicted correctly."""
        return int((self.predicted == self.truth).all(axis=1).sum())

    def count_outcomes(self) -> dict[int, LabelCounts]:
        """Return the confusion counts of each annotated label."""
        truth, predicted = self.truth, self.predicted
        masks = truth & predicted, truth & ~predicted, ~truth & predicted, ~truth & ~predicted
        counts = np.sum(masks, axis=1).T.tolist()
        return {label: LabelCounts(*row) for label, row in zip(self.labels, counts, strict=True)}

    def compute_auc(self) -> Array:
        """Return the ROC AUC of every output for every annotated label: (labels, all outputs).

        A row is NaN if its label has no positives or no negatives.
        """
        return compute_roc_auc(self.logits, self.truth)


def compute_roc_auc(scores: Array, present: Array) -> Array:
    """Return the ROC AUC of every score for every label, or NaN where a label is constant.

    Unlike scikit-learn's `roc_auc_score`, it ranks each column of `scores` once for all labels.

    Args:
        scores: (images,) or (images, scores).
        present: Boolean, (images,) or (images, labels).

    Returns:
        (labels, scores), without the axes that the arguments lack.
    """
    positives = present.sum(axis=0)
    pair_count = positives * (len(present) - positives)
    # Float32 ranks would round the sums for more than a few thousand images.
    rank_sums = rankdata(scores.astype(np.float64), axis=0).T @ present
    wins = rank_sums - positives * (positives + 1) / 2
    return np.asarray(wins / np.where(pair_count, pair_count, np.nan)).T


def compute_average_precision(scores: Array, present: Array) -> float:
    """Return the average precision of (images,) `scores`, or NaN if `present` is all false.

    scikit-learn's `average_precision_score` can give a perfect ranking 0.9999999999999999.
    """
    keys = -scores[present]
    hits, reported = (np.sort(values).searchsorted(keys, "right") for values in (keys, -scores))
    return float(np.mean(hits / reported)) if keys.size else np.nan


def compute_report_recall(scores: Array, present: Array) -> float | None:
    """Return eq. 29 of the paper that `filters` cites, averaged over images with a concept."""
    counts = present.sum(axis=1)
    hits = (_select_reported(scores, present) & present).sum(axis=1)
    return compute_mean(hits[counts > 0] / counts[counts > 0])


def compute_report_f1(scores: Array, present: Array) -> Array:
    """Return each concept's F1 score in the reports that `compute_report_recall` measures."""
    reported = _select_reported(scores, present)
    totals = reported.sum(axis=0) + present.sum(axis=0)
    return np.asarray(2 * (reported & present).sum(axis=0) / np.maximum(totals, 1))


def compute_calibration_error(
    confidence: Array, present: Array
) -> tuple[float | None, list[dict[str, float]]]:
    """Return the expected calibration error of the detections, and its bins of equal count."""
    detected = confidence >= CALIBRATION_FLOOR
    scores, truth = confidence[detected], present[detected]
    bins = [
        {"confidence": float(scores[g].mean()), "present": float(truth[g].mean()), "count": len(g)}
        for g in np.array_split(np.argsort(scores, kind="stable"), _BIN_COUNT)
        if g.size
    ]
    error = sum(entry["count"] * abs(entry["confidence"] - entry["present"]) for entry in bins)
    return _compute_ratio(error, len(scores)), bins


def compute_mean(values: ArrayLike) -> float | None:
    """Return the mean of the values that are not NaN, or None if there are none."""
    known = np.extract(~np.isnan(values), values)
    return float(known.mean()) if known.size else None


def _select_reported(scores: Array, present: Array) -> Array:
    """Mask each image's top concepts with a positive score, up to as many as are present."""
    ranks = rankdata(-scores, method="ordinal", axis=1)
    return np.asarray((ranks <= present.sum(axis=1, keepdims=True)) & (scores > 0))


def _compute_ratio(count: float, total: int) -> float | None:
    return count / total if total else None
