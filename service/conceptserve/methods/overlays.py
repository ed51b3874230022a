"""Finding an overlay, such as a timestamp or a frame, that many images have in one position.

The gradients of natural images point anywhere, so their mean over images tends to zero at every
pixel. What remains are the edges that the images share (after Dekel et al. 2017).
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median_low
from typing import NamedTuple, Self

import numpy as np
from PIL import Image
from scipy import ndimage

from conceptserve.core.arrays import Array, Pixels

MIN_IMAGES, MAX_IMAGES = 12, 48
"""The number of images of a class that are needed, and that are worth reading."""
PRESENCE_THRESHOLD = 0.3
_MAX_SIZE = (224, 224)
# Gradients well below this many gray levels, such as a sky's or JPEG blocks', count for little.
_GRADIENT_SCALE = 12
_MIN_MEAN_GRADIENT = 0.2
# In natural images about one pixel in 10,000 exceeds this, and they are scattered.
_MIN_Z_SCORE = 3.0
_MIN_CLUSTER_PIXELS = 24
_CLUSTER_DISTANCE, _MASK_MARGIN = 9, 5
_MIN_SMOOTHED_Z_SCORE = 1.6
_MAX_INTERIOR_DEVIATION = 0.3
_MAX_AREA = 0.4
_MAX_FREQUENCY_RATIO = 0.4
_MAX_CENTRAL_FRACTION = 0.3
_MIN_ALIGNED_AREA = 0.1


def _downscale_to_planes(window: Pixels) -> Array:
    image = Image.fromarray(window.squeeze())
    image.thumbnail(_MAX_SIZE)
    return np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1).copy()


def _compute_edge_field(window: Pixels) -> Array:
    """Return the (2 × channels, rows, columns) gradients of `window`, with lengths under 1."""
    planes = _downscale_to_planes(window)
    field = np.zeros((2, *planes.shape), np.float32)
    np.subtract(planes[:, 1:], planes[:, :-1], out=field[0, :, :-1])
    np.subtract(planes[..., 1:], planes[..., :-1], out=field[1, ..., :-1])
    field = field.reshape(-1, *planes.shape[1:])
    return np.asarray(field / np.sqrt(_compute_dot(field, field) + _GRADIENT_SCALE**2))


def _compute_dot(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("cij,cij->ij", first, second))


class _EdgeSums(NamedTuple):
    """The sums of the edge fields of a group of images, and of their squared lengths."""

    images: int
    field: Array
    energy: Array

    @classmethod
    def from_windows(cls, windows: Sequence[Pixels]) -> Self:
        total = _compute_edge_field(windows[0])
        energy = _compute_dot(total, total)
        for field in map(_compute_edge_field, windows[1:]):
            total += field
            energy += _compute_dot(field, field)
        return cls(len(windows), total, energy)

    def combine(self, other: Self, sign: int) -> Self:
        """Add the images of `other` to the group, or remove them if `sign` is -1."""
        field, energy = self.field + sign * other.field, self.energy + sign * other.energy
        return type(self)(self.images + sign * other.images, field, energy.clip(min=0))

    def compute_z_scores(self) -> Array:
        """Return the (rows, columns) length of the sum, relative to that of random directions."""
        lengths = np.sqrt(_compute_dot(self.field, self.field))
        is_strong = lengths >= _MIN_MEAN_GRADIENT * self.images
        return np.asarray(is_strong * lengths / np.sqrt(self.energy + 1e-6))


@dataclass(frozen=True)
class Overlay:
    """Edges that the images of one class share, and that the other classes' images lack."""

    template: Array
    """The mean edge field of the images that have it, and zero outside it."""
    mask: Array
    """(rows, columns), at a resolution of at most 224."""
    examples: Array
    """The indices of the class's images that have it."""
    frequency: float
    other_frequency: float
    """The fraction of the class's images that have it, and an estimate for the other classes."""
    is_central: bool
    is_aligned: bool
    """Whether all classes' images share edges, as icons and a fixed camera's images do."""

    def score_presence(self, window: Pixels) -> float:
        """Return about 1 if `window` has the overlay, and about 0 if it does not."""
        return _project(_compute_edge_field(window), self.template)

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The left, top, right and bottom of `mask`."""
        ((rows, columns),) = ndimage.find_objects(self.mask.astype(int))
        return columns.start, rows.start, columns.stop, rows.stop


def find_overlays(
    labels: Iterable[int],
    load_windows: Callable[[int], Sequence[Pixels]],
    map_classes: Callable[[Callable[[int], _EdgeSums], Iterable[int]], Iterable[_EdgeSums]] = map,
) -> Mapping[int, Overlay]:
    """Return the overlay of each class that has one. `load_windows` gives a class's images."""
    labels, candidates, areas = list(labels), {}, {}
    if len(labels) < 2:
        return {}
    total: _EdgeSums | None = None
    all_sums = map_classes(lambda label: _EdgeSums.from_windows(load_windows(label)), labels)
    for label, sums in zip(labels, all_sums, strict=True):
        areas[label] = float(_find_clusters(sums.compute_z_scores()).mean())
        if sums.images >= MIN_IMAGES and areas[label]:
            candidates[label] = sums
        total = total.combine(sums, 1) if total else sums
    assert total is not None
    overlays = {}
    for label, sums in candidates.items():
        other_area = median_low(area for other, area in areas.items() if other != label)
        others, is_aligned = total.combine(sums, -1), other_area >= _MIN_ALIGNED_AREA
        if overlay := _fit_overlay(load_windows(label), sums, others, is_aligned):
            overlays[label] = overlay
    # If most classes have central edges of their own, as icons do, those are the objects.
    central = [label for label, overlay in overlays.items() if overlay.is_central]
    if len(central) > max(2, len(labels) / 2):
        overlays |= {label: replace(overlays[label], is_aligned=True) for label in central}
    return overlays


def _fit_overlay(
    windows: Sequence[Pixels], sums: _EdgeSums, others: _EdgeSums, is_aligned: bool
) -> Overlay | None:
    other_mean = others.field / others.images

    def compute_exclusive_z_scores(group: _EdgeSums) -> Array:
        mean = group.field / group.images
        is_exclusive = _compute_dot(mean, other_mean) <= _MAX_FREQUENCY_RATIO * _compute_dot(
            mean, mean
        )
        return np.asarray(group.compute_z_scores() * is_exclusive)

    if not (edges := _find_clusters(compute_exclusive_z_scores(sums))).any():
        return None
    scores = np.array([_project(_compute_edge_field(w), sums.field * edges) for w in windows])
    examples = np.flatnonzero(scores >= np.quantile(scores, 0.85) / 2)
    carriers = [windows[index] for index in examples.tolist()]
    sums = _EdgeSums.from_windows(carriers)
    z_scores = compute_exclusive_z_scores(sums)

    # Extend it over its varying parts, such as digits, and over its uniform interior.
    deviations = np.std([_downscale_to_planes(window) for window in carriers], axis=0).mean(axis=0)
    extent = ndimage.uniform_filter(z_scores**2, _MASK_MARGIN) >= _MIN_SMOOTHED_Z_SCORE**2
    extent |= deviations <= _MAX_INTERIOR_DEVIATION * np.median(deviations)
    edges |= _find_clusters(z_scores)
    mask = ndimage.binary_propagation(
        edges, mask=ndimage.maximum_filter(extent | edges, _MASK_MARGIN)
    )
    template = sums.field / sums.images * (z_scores > 0) * mask
    other_frequency = max(_project(other_mean, template), 0)
    frequency = len(examples) / len(windows)
    if mask.mean() > _MAX_AREA or other_frequency > _MAX_FREQUENCY_RATIO * frequency:
        return None
    rows, columns = (slice(size // 4, -size // 4) for size in mask.shape)
    is_central = bool(mask[rows, columns].sum() > _MAX_CENTRAL_FRACTION * mask.sum())
    return Overlay(template, mask, examples, frequency, other_frequency, is_central, is_aligned)


def _find_clusters(z_scores: Array) -> Array:
    """Return the mask of the significant pixels that lie close to enough others."""
    is_significant = z_scores >= _MIN_Z_SCORE
    clusters, _ = ndimage.label(ndimage.maximum_filter(is_significant, _CLUSTER_DISTANCE))
    sizes = np.bincount(clusters.ravel(), is_significant.ravel())
    return np.asarray(is_significant & (sizes[clusters] >= _MIN_CLUSTER_PIXELS))


def _project(field: Array, template: Array) -> float:
    return float(np.vdot(field, template) / (np.vdot(template, template) + 1e-9))
