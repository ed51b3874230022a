"""Concept detectors: the presence and map read-outs, calibrated together.

Presence is a kernel ridge regression on pooled activations. A bounded sample of images serves as
landmarks (the Nyström method), so the bundle's size and the time to explain do not grow with the
data. Blank images (uniform or pure noise), on which detectors are unreliable, get low confidence.
"""

from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from PIL import Image

from conceptserve.core.arrays import Array, Batch, as_batch, get_array_namespace, project, sigmoid
from conceptserve.methods.detection.maps import MapReadout
from conceptserve.methods.grids import compute_signed_sqrt, normalize_rows

_MAX_COMPONENTS = 256
_KERNEL_SCALE = 2.0
BLANK_COUNT = 64
COARSE_BLANK_COUNT = 32
"""Coarse noise images, whose indices start at BLANK_COUNT. Only novelty detection uses them."""
_MAX_FALSE_POSITIVE_RATE = 0.01
# Too low to be reported, but not zero, since a fine texture is sometimes classified as noise.
_BLANK_CONFIDENCE_FACTOR = 0.1


def pool_activations(features: Batch, early_features: Batch) -> Batch:
    """Pool and concatenate two (..., rows, columns, channels) grids into (..., all channels)."""
    means = [grid.mean(axis=(-3, -2)) for grid in (features, early_features)]
    return compute_signed_sqrt(get_array_namespace(features).concatenate(means, axis=-1))


def _compute_safe_std(rows: Array) -> Array:
    """Return the column deviations of `rows`, kept positive even for constant channels."""
    deviations = rows.std(axis=0)
    return np.asarray(deviations + 0.01 * deviations.mean() + 1e-9)


@dataclass(frozen=True)
class Embedding:
    centre: Annotated[Array, "channels"]
    projection: Annotated[Array, "channels components"]
    landmarks: Annotated[Array, "landmarks components"]

    @classmethod
    def fit(cls, sample: Array, channel_count: int) -> Self:
        """Fit a PCA to the first `channel_count` channels of `sample`, (landmarks, channels)."""
        center, scale = sample.mean(axis=0), _compute_safe_std(sample)
        standardized = ((sample - center) / scale)[:, :channel_count].astype(np.float64)
        variances, axes = np.linalg.eigh(standardized.T @ standardized)
        rank = min(_MAX_COMPONENTS, max(1, int((variances > 1e-8 * variances[-1]).sum())))
        projection = np.zeros((len(center), rank), np.float32)
        projection[:channel_count] = axes[:, : -rank - 1 : -1] / scale[:channel_count, None]
        return cls(center, projection, normalize_rows((sample - center) @ projection))

    def embed(self, pooled_activations: Batch) -> Batch:
        return normalize_rows((pooled_activations - self.centre) @ self.projection)

    def compute_kernel(self, embeddings: Batch) -> Batch:
        """Return the (images, landmarks) Gaussian kernel of unit (images, components) vectors."""
        cosines = project(embeddings, self.landmarks.T)
        return get_array_namespace(cosines).exp(_KERNEL_SCALE * (cosines - 1))


def draw_blank(index: int) -> Image.Image:
    rng = np.random.default_rng(index)
    if index >= BLANK_COUNT:
        return _draw_coarse_noise(rng)
    size = int(rng.choice([48, 64, 128, 224, 256, 320, 480, 800]))
    shape = (size, size, 1 if rng.random() < 0.3 else 3)
    if index < 8:  # The corners of the color cube.
        values = np.full((size, size, 3), [255 * (index >> bit & 1) for bit in range(3)])
    elif index % 3 == 0:
        values = np.full(shape, rng.uniform(0, 255, shape[2]))
    elif index % 3 == 1:
        values = rng.uniform(0, 255, shape)
    else:
        values = rng.normal(rng.uniform(60, 200, shape[2]), rng.uniform(3, 70), shape)
    return Image.fromarray(np.broadcast_to(values.clip(0, 255), (size, size, 3)).astype(np.uint8))


def _draw_coarse_noise(rng: np.random.Generator) -> Image.Image:
    """Draw low-resolution noise, which resizing turns into blobs. JPEG would desaturate it."""
    size = int(rng.choice([16, 24, 32, 40]))
    values, gray = rng.uniform(0, 255, (size, size, 3)), rng.uniform(0, 255, (size, size, 1))
    saturation = rng.choice([0, 0.2, 0.5, 1])
    return Image.fromarray((saturation * values + (1 - saturation) * gray).astype(np.uint8))


@dataclass(frozen=True)
class BlankClassifier:
    weights: Annotated[Array, "channels"]
    bias: Annotated[Array, ""]

    @classmethod
    def fit(cls, images: Array, blanks: Array) -> Self:
        """Fit a ridge regression of `blanks` against `images`, both (samples, channels).

        If it would flag too many of `images`, return a classifier that flags nothing.
        """
        rows = np.vstack([images, blanks]).astype(np.float64)
        labels = np.repeat([0.0, 1.0], [len(images), len(blanks)])
        center, scale = rows.mean(axis=0), _compute_safe_std(rows)
        standardized = (rows - center) / scale
        ridge = 0.1 * rows.shape[1] * np.eye(rows.shape[1])
        solved = np.linalg.solve(standardized.T @ standardized + ridge, standardized.T)
        weights = solved @ (labels - labels.mean())
        leverages = (standardized * solved.T).sum(axis=1)
        held_out = labels - (labels - labels.mean() - standardized @ weights) / (1 - leverages)
        if (held_out[: len(images)] > 0.5).mean() > _MAX_FALSE_POSITIVE_RATE:
            return cls(np.zeros(rows.shape[1], np.float32), np.array(-1, np.float32))
        weights = weights / scale
        bias = labels.mean() - center @ weights - 0.5
        return cls(weights.astype(np.float32), np.array(bias, np.float32))

    def __call__(self, descriptors: Batch) -> Batch:
        return as_batch(descriptors @ self.weights + self.bias > 0)


@dataclass(frozen=True)
class PresenceScores:
    """The scores of a batch of images from their pooled activations alone."""

    scores: Batch
    """(images, concepts)."""
    is_blank: Batch
    """(images, 1): true for a uniform image or noise."""

    def compute_confidence(self, log_odds: Batch) -> Batch:
        confidence, xp = sigmoid(log_odds), get_array_namespace(log_odds)
        return xp.where(self.is_blank, _BLANK_CONFIDENCE_FACTOR * confidence, confidence)


@dataclass(frozen=True)
class Detectors:
    """A detector for each concept. Its confidence depends on presence and on its map's peak."""

    maps: MapReadout
    embedding: Embedding
    presence: Annotated[Array, "landmarks concepts"]
    calibration: Annotated[Array, "concepts 3"]
    """The slopes of the presence score and of the map's maximum, then the bias."""
    screening: Annotated[Array, "concepts 2"]
    """The slope and the bias that calibrate the presence score alone, without computing a map."""
    blank: BlankClassifier

    def score_presence(self, features: Batch, early_features: Batch) -> PresenceScores:
        """Score `features` and `early_features`, each (images, rows, columns, channels)."""
        descriptors = pool_activations(features, early_features)
        kernel = self.embedding.compute_kernel(self.embedding.embed(descriptors))
        scores = project(kernel, self.presence)
        return PresenceScores(scores, self.blank(descriptors)[..., None])
