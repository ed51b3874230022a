"""Converting heat maps to regions: an overlay's outlines, and the explorer's segment maps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from conceptserve.core.arrays import Array
from conceptserve.core.result import DetectedConcept, Result
from conceptserve.methods.grids import Shape, resize_planes

# Okabe and Ito's colors, which color-blind readers can distinguish.
PALETTE = ("#E69F00", "#56B4E9", "#009E73", "#CC79A7", "#D55E00", "#0072B2")
MAX_CHARTED_CONCEPTS = 5
"""The maximum number of concepts with a bar in the chart. Only these are annotated."""
GRID_SIZE = 96
"""Regions are computed on a square grid of this size, and upsampled for drawing."""
MAX_EDGE_DISTANCE = 4
"""Distances from a region's edge are clipped to this many cells."""

_MAX_MARKED_CONCEPTS = 3
# Fractions of the total evidence. An opposing concept is less informative, so it needs more.
_MIN_SUPPORTING_FRACTION, _MIN_OPPOSING_FRACTION = 0.03, 0.1
_HEAT_THRESHOLD = 0.5
"""A region is where the heat map exceeds this fraction of its peak."""
_MERGE_IOU = 0.45
"""Regions with this intersection over union share one outline."""
_COARSE_GRID_SIZE = 24
"""Small components and holes are removed on a grid of this size."""
_MAX_COMPONENTS, _MIN_COMPONENT_FRACTION, _MIN_HOLE_FRACTION = 2, 0.3, 0.04
_STRONG_CONCEPT_THRESHOLD, _WEAK_CONCEPT_THRESHOLD = 0.7, 0.95


@dataclass
class OverlayRegion:
    """A part of the model's view, and the concepts that are there."""

    signed_distance: Array
    """Each cell's distance from the edge, in cells: positive inside, and negative outside."""
    concepts: list[DetectedConcept]
    color: str

    @property
    def area(self) -> int:
        return int((self.signed_distance > 0).sum())


def find_regions(result: Result) -> list[OverlayRegion]:
    """Return disjoint regions for the concepts of `result` with the largest contributions."""
    regions: list[OverlayRegion] = []
    for concept in _select_marked_concepts(result):
        distance = _compute_signed_distance(concept, result.image.view)
        for region in regions:
            mask, region_mask = distance > 0, region.signed_distance > 0
            if (mask & region_mask).sum() >= _MERGE_IOU * (mask | region_mask).sum():
                region.concepts.append(concept)
                break
        else:
            regions.append(OverlayRegion(distance, [concept], PALETTE[len(regions)]))
    # Each region is subtracted from the larger ones.
    free_space = np.full((GRID_SIZE, GRID_SIZE), float(MAX_EDGE_DISTANCE))
    for region in sorted(regions, key=lambda region: region.area):
        distance = region.signed_distance
        region.signed_distance = np.minimum(distance, free_space)
        free_space = np.minimum(free_space, -distance)
    return regions


def segment_concepts(heatmaps: Array, amounts: Array, shape: Shape) -> Array:
    """Return a label map of `shape`: 0 for background, or 1 + the index of each pixel's concept.

    `heatmaps` has shape (concepts, rows, columns) and values from 0 to 1. `amounts` has each
    concept's total in the image. A concept covers the pixels above a threshold, which is higher for
    a small amount, so that a weak concept gets a smaller area. Where several concepts exceed their
    thresholds, the one with the largest local amount is chosen.
    """
    resized = resize_planes(heatmaps, shape, Image.Resampling.BICUBIC)
    scales = (amounts + 1e-9) / heatmaps.sum(axis=(1, 2)).clip(min=1e-9)
    strengths = amounts / amounts.max(initial=1e-9)
    thresholds = np.interp(strengths, (0, 1), (_WEAK_CONCEPT_THRESHOLD, _STRONG_CONCEPT_THRESHOLD))
    weights = np.where(resized >= thresholds[:, None, None], resized * scales[:, None, None], -1)
    return np.asarray(np.concatenate([np.zeros((1, *shape)), weights]).argmax(axis=0), np.uint8)


def _select_marked_concepts(result: Result) -> list[DetectedConcept]:
    """Return the strongest supporting concept, and any others above the minimum fractions."""
    if (target := result.target) is None:
        return []
    sign = -1 if target.logit < target.baseline else 1
    total = sum(abs(concept.contribution) for concept in result.concepts)
    total += abs(target.omitted) + abs(target.unexplained)
    charted = result.concepts[:MAX_CHARTED_CONCEPTS]
    strongest = next((concept for concept in charted if sign * concept.contribution > 0), None)
    return [
        concept
        for concept in charted
        if concept is strongest
        or sign * concept.contribution > _MIN_SUPPORTING_FRACTION * total
        or -sign * concept.contribution > _MIN_OPPOSING_FRACTION * total
    ][:_MAX_MARKED_CONCEPTS]


def _compute_signed_distance(concept: DetectedConcept, view: list[int]) -> Array:
    """Return the signed distance field of the concept's heat map or, without one, of its box."""
    if (grid := concept.heatmap) is None:
        corners = (np.reshape(concept.box, (2, 2)) - view[:2]) / np.subtract(view[2:], view[:2])
        return _compute_box_distance(corners.ravel().tolist())
    values = Image.fromarray(np.reshape(grid.values, (grid.rows, grid.columns)).astype(np.float32))
    size = _COARSE_GRID_SIZE, _COARSE_GRID_SIZE
    coarse = np.asarray(values.resize(size, Image.Resampling.BILINEAR, grid.to_grid_box(view)))
    if coarse.max() <= 0:
        return _compute_signed_distance(concept.model_copy(update={"heatmap": None}), view)
    cleaned = Image.fromarray(_remove_small_components(coarse / coarse.max()))
    heatmap = np.asarray(cleaned.resize((GRID_SIZE, GRID_SIZE), Image.Resampling.BICUBIC))
    # Smoothing lowers a narrow peak, which must keep its outline.
    threshold = min(_HEAT_THRESHOLD, 0.75 * heatmap.max())
    distance = (heatmap - threshold) / (np.hypot(*np.gradient(heatmap)) + 1e-6)
    clipped = distance.clip(-MAX_EDGE_DISTANCE, MAX_EDGE_DISTANCE)
    return np.asarray(np.minimum(clipped, _compute_box_distance((0, 0, 1, 1))))


def _compute_box_distance(box: Sequence[float]) -> Array:
    """Return the signed distance field of `box`, whose coordinates are fractions of the view."""
    centers = (np.arange(GRID_SIZE) + 0.5) / GRID_SIZE
    x = np.minimum(centers - box[0], box[2] - centers)[None] * GRID_SIZE
    y = np.minimum(centers - box[1], box[3] - centers)[:, None] * GRID_SIZE
    gaps = (MAX_EDGE_DISTANCE - x).clip(min=0), (MAX_EDGE_DISTANCE - y).clip(min=0)
    return np.asarray(MAX_EDGE_DISTANCE - np.hypot(*gaps)).clip(min=-MAX_EDGE_DISTANCE)


def _remove_small_components(heatmap: Array) -> Array:
    """Keep the largest components above the threshold, fill small holes, and smooth."""
    heatmap = heatmap.copy()
    components = _find_connected_components(heatmap > _HEAT_THRESHOLD)
    components.sort(key=lambda component: -heatmap[component].sum())
    for rank, component in enumerate(components):
        min_sum = _MIN_COMPONENT_FRACTION * heatmap[components[0]].sum()
        if rank >= _MAX_COMPONENTS or heatmap[component].sum() < min_sum:
            heatmap[component] = 0.7 * _HEAT_THRESHOLD
    for hole in _find_connected_components(heatmap <= _HEAT_THRESHOLD):
        if len(hole[0]) < _MIN_HOLE_FRACTION * heatmap.size:
            heatmap[hole] = 1.3 * _HEAT_THRESHOLD
    for _ in range(2):
        padded = np.concatenate([heatmap[:1], heatmap, heatmap[-1:]])
        heatmap = ((padded[:-2] + 2 * heatmap + padded[2:]) / 4).T
    return np.ascontiguousarray(heatmap)


def _find_connected_components(mask: Array) -> list[tuple[Array, Array]]:
    """Return each component's rows and columns. SciPy is avoided because of its import time."""
    unvisited, components = {(row, column) for row, column in np.argwhere(mask).tolist()}, []
    while unvisited:
        cells = [unvisited.pop()]
        for row, column in cells:
            neighbors = {(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)}
            cells += (connected := neighbors & unvisited)
            unvisited -= connected
        rows, columns = np.array(cells).T
        components.append((rows, columns))
    return components
