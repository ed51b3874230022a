"""Concept maps: a linear read-out at every cell of the layer and of earlier layers.

The weights are those of a linear discriminant. All concepts share one covariance, which needs no
labels, so an image is never a negative for a concept that its source does not label. A concept
with masks is contrasted with the rest of its images, which separates the object from its typical
background. A concept without masks is contrasted with the mean image.

`features` and `early_features` are (..., rows, columns, channels). Maps have the latter's grid.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import numpy as np

from conceptserve.core.arrays import Array, Batch, project
from conceptserve.methods import grids
from conceptserve.methods.grids import compute_signed_sqrt, flatten_grid, upsample_grid

# A region that covers more of the view leaves nothing to contrast it with.
WHOLE_IMAGE_COVERAGE = 0.9
_COVARIANCE_CELLS = 48
MAX_REFERENCE_IMAGES = 512


def compute_cell_features(features: Array, early_features: Array) -> Batch:
    """Return one image's (cells, channels): the layer's channels, then the earlier layers'."""
    main = upsample_grid(compute_signed_sqrt(features), early_features.shape[:2])
    return flatten_grid(np.concatenate([main, compute_signed_sqrt(early_features)], axis=2))


def compute_region_means(coverage: Array, features: Array, early_features: Array) -> Array:
    """Average `compute_cell_features` over each region of `coverage`, (regions, rows, columns)."""
    coarse = grids.compute_pooling_weights(coverage, features.shape[:2]).reshape(len(coverage), -1)
    fine = coverage.reshape(len(coverage), -1) / coverage.sum(axis=(1, 2))[:, None]
    main, early = map(flatten_grid, SqrtGrids.from_features(features, early_features))
    return np.hstack([coarse @ main, fine @ early])


class SqrtGrids(NamedTuple):
    """The grids that maps are read from, after `compute_signed_sqrt`."""

    features: Batch
    early_features: Batch

    @classmethod
    def from_features(cls, features: Batch, early_features: Batch) -> "SqrtGrids":
        return cls(compute_signed_sqrt(features), compute_signed_sqrt(early_features))

    def compute_maps(self, weights: Batch, bias: Batch) -> Batch:
        """Return (..., rows, columns, concepts) maps. The mean cell of the mean image scores 0.

        `weights` is (channels, concepts), or (images, channels, concepts) if it differs by image.
        """

        def apply_weights(grid: Batch, matrix: Batch) -> Batch:
            if matrix.ndim == 2:
                return project(grid, matrix)
            return (flatten_grid(grid) @ matrix).reshape(*grid.shape[:-1], matrix.shape[-1])

        filters = self.features.shape[-1]
        coarse = apply_weights(self.features, weights[..., :filters, :]) + bias[..., None, None, :]
        fine = apply_weights(self.early_features, weights[..., filters:, :])
        return upsample_grid(coarse, self.early_features.shape[-3:-1]) + fine


@dataclass(frozen=True)
class MapReadout:
    weights: Annotated[Array, "channels concepts"]
    bias: Annotated[Array, "concepts"]

    def __call__(self, features: Batch, early_features: Batch) -> Batch:
        sqrt_grids = SqrtGrids.from_features(features, early_features)
        return sqrt_grids.compute_maps(self.weights, self.bias)


@dataclass(frozen=True)
class CellCovariance:
    """The (channels,) mean of cells, and their (channels, channels) covariances.

    `within` is centered on each image's mean, and `total` on the overall mean.
    """

    mean: Array
    within: Array
    total: Array


@dataclass(frozen=True)
class ScatterMatrix:
    """The sufficient statistics of a `CellCovariance`, which can be merged across shards."""

    within: Array
    count: int
    means: Array

    @classmethod
    def from_images(cls, images: list[Array], rngs: list[np.random.Generator]) -> Self:
        """Sample cells from each of `images`, (cells, channels), with its generator in `rngs`."""
        means = np.array([cells.mean(axis=0) for cells in images])
        samples = [
            cells[rng.permutation(len(cells))[:_COVARIANCE_CELLS]] - mean
            for cells, mean, rng in zip(images, means, rngs, strict=True)
        ]
        rows = np.concatenate(samples)
        return cls(rows.T @ rows, len(rows), means)

    def compute_covariance(self) -> CellCovariance:
        mean, within = self.means.mean(axis=0), self.within / self.count
        centered = self.means - mean
        return CellCovariance(mean, within, within + centered.T @ centered / len(centered))

    def merge(self, other: Self) -> Self:
        means = np.concatenate([self.means, other.means])
        return type(self)(self.within + other.within, self.count + other.count, means)


@dataclass(frozen=True)
class ReferenceStats:
    """Pooled activations of reference images, and the covariance of cells, in half precision.

    A bundle stores them so that concepts can be taught without the reference images.
    """

    photos: Annotated[Array, "kept channels"]
    """The `pool_activations` of up to MAX_REFERENCE_IMAGES images."""
    mean: Annotated[Array, "channels"]
    deviations: Annotated[Array, "channels"]
    correlations: Annotated[Array, "pairs"]
    """The upper triangle of the channels' correlation matrix."""

    @classmethod
    def from_descriptors(cls, descriptors: Array, covariance: CellCovariance) -> Self:
        deviations = np.sqrt(np.diag(covariance.total)) + 1e-4
        correlations = covariance.total / deviations / deviations[:, None]
        upper = correlations[np.triu_indices(len(deviations))]
        return cls(descriptors, covariance.mean, deviations, upper)

    @property
    def covariance(self) -> CellCovariance:
        """The stored total covariance, which also substitutes for the within-image one."""
        upper = np.zeros((len(self.mean),) * 2, np.float32)
        upper[np.triu_indices(len(upper))] = self.correlations
        total = (upper + np.triu(upper, 1).T) * self.deviations * self.deviations[:, None]
        return CellCovariance(self.mean, total, total)

    @property
    def pooled(self) -> Array:
        """(images, channels): the mean activations, with the signed square root inverted."""
        return np.asarray(self.photos * np.abs(self.photos))


class ContrastSums:
    """Running sums, for each fold and concept, of the contrast between its cells and others."""

    def __init__(self, fold_count: int, concept_count: int, channel_count: int) -> None:
        # On the first axis, 0 is the contrast with the same image and 1 is the plain mean.
        self._sums = np.zeros((2, fold_count, concept_count, channel_count))
        self._weights = np.zeros((2, fold_count, concept_count))
        self._whole_image_counts = np.zeros(concept_count)

    def add(
        self,
        fold: int,
        concepts: Array,
        region_means: Array,
        coverage: Array,
        image_mean: Array,
        label_confidence: Array,
    ) -> None:
        """Add one image of the fold `fold`, which contains the concepts with indices `concepts`.

        `region_means`, (concepts, channels), and `image_mean`, (channels,), are mean cells.
        `coverage`, each region's fraction of the view, and `label_confidence` are (concepts,).
        """
        # Weight by the root of the area: small regions are noisy, but large ones must not dominate.
        weights = label_confidence * np.sqrt(coverage)
        self._sums[0, fold, concepts] += weights[:, None] * (region_means - image_mean)
        self._weights[0, fold, concepts] += weights * (1 - coverage)
        self._sums[1, fold, concepts] += region_means
        self._weights[1, fold, concepts] += 1
        self._whole_image_counts[concepts] += coverage > WHOLE_IMAGE_COVERAGE

    def is_whole_image(self, concepts: Array) -> Array:
        """Return a mask of the `concepts` whose region fills the view in most of their images."""
        return np.asarray(2 * self._whole_image_counts > self._weights[1].sum(axis=0))[concepts]

    def solve(
        self, concepts: Array, cell_covariance: CellCovariance, penalty: float
    ) -> list[MapReadout]:
        """Return a read-out of `concepts` with each fold held out, then one from all folds."""
        mean, is_whole_image = cell_covariance.mean, self.is_whole_image(concepts)
        weights = np.zeros((self._sums.shape[1] + 1, len(concepts), len(mean)), np.float32)
        for kind, covariance in enumerate((cell_covariance.within, cell_covariance.total)):
            if not (selected := np.flatnonzero(is_whole_image == kind)).size:
                continue
            sums = _sum_leaving_out_folds(self._sums[kind][:, concepts[selected]])
            totals = _sum_leaving_out_folds(self._weights[kind][:, concepts[selected]])[..., None]
            contrast = (sums - kind * totals * mean) / np.maximum(totals, 1e-6)
            solved = solve_ridge(covariance, contrast.reshape(-1, len(mean)).T, penalty)
            weights[:, selected] = solved.T.reshape(contrast.shape)
        return [MapReadout(np.ascontiguousarray(matrix.T), -matrix @ mean) for matrix in weights]


def _sum_leaving_out_folds(by_fold: Array) -> Array:
    total = by_fold.sum(axis=0, keepdims=True)
    return np.concatenate([total - by_fold, total])


def solve_ridge(covariance: Array, targets: Array, penalty: float) -> Array:
    import scipy.linalg  # Serving never solves, and starts sooner without it.

    variances = np.diag(covariance)
    matrix = covariance.astype(np.float64)
    matrix[np.diag_indices_from(matrix)] += penalty * (variances + 0.01 * variances.mean()) + 1e-9
    return np.asarray(scipy.linalg.solve(matrix, targets, assume_a="pos", overwrite_a=True))
