"""Novelty: an image's distance from the familiar images, by pooled activations and prediction.

The measure is the correlation distance to the third nearest familiar image. If the familiar images
use only some of the model's classes, the surprisal of predicting another class is added.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple, Self

import numpy as np

from conceptserve.core import arrays
from conceptserve.core.arrays import Array, Batch, get_array_namespace
from conceptserve.methods.detection.detectors import BlankClassifier
from conceptserve.methods.grids import compute_signed_sqrt, flatten_grid, normalize_rows

FALSE_POSITIVE_RATE = 0.02
"""The fraction of familiar images that are flagged as unfamiliar."""
MIN_FAMILIAR_IMAGES = 20

# The third neighbor, so that two near-duplicates of an image do not make it familiar.
_NEIGHBOR_RANK = 3
# Every request reads all stored activations, so this limit (1.3 MB) bounds its cost.
_MAX_STORED_VALUES = 640 * 512
_MIN_STORED_IMAGES = 256
# A class is common if it is the top class of this many images. If over a third of any group's
# images have no common class, the surprisal term is disabled.
_MIN_COMMON_CLASS_COUNT = 3
_MAX_RARE_CLASS_FRACTION = 1 / 3
_MIN_CALIBRATION_GROUP_SIZE = 100
_SCORE_LEVELS = np.r_[
    np.linspace(0, 1 - FALSE_POSITIVE_RATE, 50), 0.99, 0.995, 0.998, 0.999, 0.9999, 0.99999
]
_BLANK_DISTANCE = 1000.0
_DUPLICATE_CORRELATION = 1 - 1e-5


class NoveltyFeatures(NamedTuple):
    activations: Batch
    """(images, filters): the mean over the layer's cells."""
    probabilities: Batch
    """(images, classes). A regression model has zeros, which add no surprisal."""

    @classmethod
    def from_features(cls, features: Batch, probabilities: Batch) -> Self:
        """Pool `features`, (images, rows, columns, filters), over the cells."""
        return cls(flatten_grid(features).mean(axis=1), probabilities)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class NoveltyDetector:
    """A bundle's statistics of its familiar images."""

    kept: Annotated[Array, "kept filters"]
    """The pooled activations of a sample of them, centered and scaled to unit length."""
    usual_classes: Annotated[Array, "labels"]
    """1 for each class that the model often predicts for them, and otherwise 0."""
    surprise_weight: Annotated[Array, ""]
    blank: BlankClassifier
    distances: Annotated[Array, "levels"]
    """The quantiles of the held-out familiar images' distances, at the levels `scores`."""
    scores: Annotated[Array, "levels"]

    @classmethod
    def fit(cls, groups: Sequence[NoveltyFeatures], blanks: NoveltyFeatures) -> Self:
        """Store a sample of the images, and calibrate on leave-one-out distances.

        Args:
            groups: At least MIN_FAMILIAR_IMAGES distinct images in all, such as class images and
                traffic. A prefix of each group is stored, so it must be in random order. At most
                FALSE_POSITIVE_RATE of any group that is large enough to calibrate on is flagged.
            blanks: Uniform images and noise.
        """
        images = NoveltyFeatures.concatenate(groups)
        sizes = [len(group.probabilities) for group in groups]
        positions = np.concatenate([np.arange(size) for size in sizes])
        capacity = max(_MIN_STORED_IMAGES, _MAX_STORED_VALUES // images.activations.shape[1])
        stored = np.argsort(positions, kind="stable")[:capacity]
        directions = _normalize_activations(images.activations)
        correlations = directions @ directions[stored].T
        correlations[stored, np.arange(len(stored))] = -1
        neighbor_distance = _compute_neighbor_distance(correlations)

        all_rows = np.arange(len(positions))
        by_group = np.split(all_rows, np.cumsum(sizes)[:-1])
        large_groups = [rows for rows in by_group if len(rows) >= _MIN_CALIBRATION_GROUP_SIZE]
        subsets = [all_rows, *large_groups]
        is_common, held_out_common = _find_common_classes(images.probabilities, subsets)
        surprisal = _compute_surprisal(images.probabilities, held_out_common)
        # Scale both terms to the same deviation, unless that of the surprisal is near zero.
        weight = neighbor_distance.std() / (surprisal.std() + 0.1)
        held_out = neighbor_distance + weight * surprisal
        distances = np.max([_estimate_quantiles(held_out[rows]) for rows in subsets], axis=0)
        return cls(
            directions[stored],
            is_common.astype(np.float32),
            np.array(weight, np.float32),
            BlankClassifier.fit(*(compute_signed_sqrt(f.activations) for f in (images, blanks))),
            distances.astype(np.float32),
            _SCORE_LEVELS.astype(np.float32),
        )

    def compute_distances(self, images: NoveltyFeatures) -> Batch:
        """Return the (images,) distances of `images` from the familiar ones, on any device."""
        correlations = arrays.project(_normalize_activations(images.activations), self.kept.T)
        surprisal = _compute_surprisal(images.probabilities, self.usual_classes)
        distance = _compute_neighbor_distance(correlations) + self.surprise_weight * surprisal
        is_blank = self.blank(compute_signed_sqrt(images.activations))
        return get_array_namespace(distance).where(is_blank, _BLANK_DISTANCE, distance)

    def recalibrate(self, before: NoveltyFeatures, after: NoveltyFeatures) -> Self:
        """Return the detector for a model whose probabilities changed, but not its activations.

        `before` and `after` describe the same images. Each threshold moves as far as the same
        quantile of their distances does.
        """
        top_classes = after.probabilities.argmax(axis=1)
        counts = np.bincount(top_classes, minlength=len(self.usual_classes))
        old_counts = np.bincount(before.probabilities.argmax(axis=1), minlength=len(counts))
        is_new = (counts >= _MIN_COMMON_CLASS_COUNT) & (old_counts < _MIN_COMMON_CLASS_COUNT)
        updated = replace(self, usual_classes=np.maximum(self.usual_classes, is_new))
        old, new = self.compute_distances(before), updated.compute_distances(after)
        shifts = np.quantile(new, self.scores) - np.quantile(old, self.scores)
        distances = np.maximum.accumulate(self.distances + shifts)
        return replace(updated, distances=distances.astype(np.float32))

    def count_stored_images(self, activations: Array) -> int:
        """Return how many rows of the (images, filters) `activations` are stored familiar ones."""
        correlations = _normalize_activations(activations) @ self.kept.T
        return int((correlations.max(axis=1) > _DUPLICATE_CORRELATION).sum())

    def score_distances(self, distances: Array) -> Array:
        """Return the fraction of held-out familiar images below each of `distances`, (images,)."""
        return np.asarray(np.interp(distances, self.distances, self.scores).round(4))


def is_unfamiliar(score: float) -> bool:
    return score > 1 - FALSE_POSITIVE_RATE


def _normalize_activations(activations: Batch) -> Batch:
    """Normalize (images, filters) `activations` so that dot products of rows are correlations."""
    return normalize_rows(activations - activations.mean(axis=1, keepdims=True))


def _compute_neighbor_distance(correlations: Batch) -> Batch:
    """Return one minus the _NEIGHBOR_RANK-th largest of each row of `correlations`."""
    if arrays.is_on_host(correlations):
        return 1 - np.partition(correlations, -_NEIGHBOR_RANK, axis=1)[:, -_NEIGHBOR_RANK]
    nearest = arrays.as_tensor(correlations).topk(_NEIGHBOR_RANK, dim=1).values
    return 1 - arrays.as_batch(nearest[:, -1])


def _find_common_classes(probabilities: Array, groups: list[Array]) -> tuple[Array, Array]:
    """Return the (classes,) mask of common classes, and each image's leave-one-out mask."""
    top = probabilities.argmax(axis=1)
    counts = np.bincount(top, minlength=probabilities.shape[1])
    is_rare = counts[top] <= _MIN_COMMON_CLASS_COUNT
    if any(is_rare[rows].mean() > _MAX_RARE_CLASS_FRACTION for rows in groups):
        return np.ones(len(counts), bool), np.ones(len(counts), bool)
    is_common = counts >= _MIN_COMMON_CLASS_COUNT
    held_out = np.tile(is_common, (len(top), 1))
    held_out[np.arange(len(top)), top] = ~is_rare
    return is_common, held_out


def _compute_surprisal(probabilities: Batch, is_common: Batch) -> Batch:
    """Return -log P(common class), (images,). Multi-label `probabilities` need normalizing."""
    common_total = (probabilities * is_common).sum(axis=1)
    fraction = (common_total + 1e-12) / (probabilities.sum(axis=1) + 1e-12)
    return -get_array_namespace(fraction).log(fraction)


def _estimate_quantiles(held_out: Array) -> Array:
    """Estimate the quantiles at _SCORE_LEVELS from n `held_out` distances.

    A new image exceeds all n with a probability of 1 / (n + 1). Higher quantiles come from an
    exponential tail that is fitted to the top quartile.
    """
    quartile = np.quantile(held_out, 0.75)
    scale = (held_out[held_out >= quartile] - quartile).mean()
    tail = -np.log((1 - _SCORE_LEVELS) * (len(held_out) + 1)).clip(max=0)
    # The last term keeps equal distances in order, and rounding errors under the threshold.
    tie_breakers = 1e-5 * (_SCORE_LEVELS - 0.5)
    quantiles = np.quantile(held_out, _SCORE_LEVELS, method="weibull")
    return np.asarray(quantiles + scale * tail + tie_breakers)
