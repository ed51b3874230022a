"""Discovery by clustering crops, after ACE (Ghorbani et al. 2019) and ConceptExplainer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from conceptserve.core.arrays import Array, Pixels
from conceptserve.methods.grids import compute_signed_sqrt, flatten_grid, normalize_rows

_MIN_AREA_FRACTION = 0.001
_MAX_JACCARD = 0.5
_BACKGROUND_GRAY = 117


def compute_segments(pixels: Pixels, scales: Sequence[int]) -> Array:
    """Return (segments, height, width) SLIC masks at `scales`, without tiny or duplicate ones."""
    from skimage.segmentation import slic  # Slow to import, and most bakes discover nothing.

    segments = np.zeros((0, pixels.shape[0] * pixels.shape[1]), np.float32)
    for scale in scales:
        labels = slic(pixels, n_segments=scale, compactness=20, sigma=1).ravel()
        masks = (labels == np.unique(labels)[:, None]).astype(np.float32)
        intersection = masks @ segments.T
        jaccard = intersection / (masks.sum(axis=1)[:, None] + segments.sum(axis=1) - intersection)
        is_new = (masks.mean(axis=1) >= _MIN_AREA_FRACTION) & (jaccard <= _MAX_JACCARD).all(axis=1)
        segments = np.concatenate([segments, masks[is_new]])
    return segments.reshape(-1, *pixels.shape[:2]) > 0


def crop_segment(window: Pixels, mask: Array) -> Pixels:
    """Return ACE's input: `mask` of `window` on gray, resized to (height, width, channels)."""
    size = window.shape[1], window.shape[0]
    resized_mask = Image.fromarray(mask).resize(size)
    isolated = np.where(np.asarray(resized_mask)[..., None], window, _BACKGROUND_GRAY)
    patch = Image.fromarray(isolated.astype(np.uint8).squeeze()).crop(resized_mask.getbbox())
    return np.asarray(patch.resize(size, Image.Resampling.BICUBIC)).reshape(window.shape)


def embed_crop(features: Array) -> Array:
    """Pool (rows, columns, filters) `features` into a (filters,) unit vector."""
    return normalize_rows(compute_signed_sqrt(flatten_grid(features).mean(axis=0)))


@dataclass(frozen=True)
class SegmentClusters:
    labels: Array
    """(segments,): the cluster, or -1 if it spans too few images. The largest cluster is 0."""
    distances: Array
    """(segments,): the distance to the cluster's center."""


def cluster_segments(
    embedded: Array, image_indices: Array, cluster_count: int, min_images: int, seed: int
) -> SegmentClusters:
    """Cluster `embedded`, (segments, filters). `image_indices` has each segment's image."""
    from sklearn.cluster import KMeans

    cluster_count = min(cluster_count, len(np.unique(embedded, axis=0)))
    # Multithreaded sums have a nondeterministic order.
    with threadpool_limits(1, "openmp"):
        kmeans = KMeans(cluster_count, n_init=3, random_state=seed).fit(embedded)
    labels = kmeans.labels_
    order = np.argsort(-np.bincount(labels, minlength=cluster_count), kind="stable")
    retained = [c for c in order if len(np.unique(image_indices[labels == c])) >= min_images]
    indices = np.full(cluster_count, -1)
    indices[retained] = range(len(retained))
    distances = np.linalg.norm(embedded - kmeans.cluster_centers_[labels], axis=1)
    return SegmentClusters(indices[labels], distances)


def assign_pixel_clusters(masks: Array, labels: Array) -> Array:
    """Return each pixel's majority cluster among `masks`, (segments, height, width).

    `labels` is (segments,). Finer segments break ties.
    """
    weights = 1 + np.arange(len(masks)) / (10 * len(masks))
    clusters = np.unique(labels)
    votes = ((labels == clusters[:, None]) * weights) @ masks.reshape(len(masks), -1)
    return np.asarray(clusters[votes.argmax(axis=0)]).reshape(masks.shape[1:])
