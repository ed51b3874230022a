"""The parts of a gallery that a bake and the explorer's held-out images compute alike."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from conceptserve.bundle.gallery import Box
from conceptserve.core.arrays import Array, Pixels
from conceptserve.explain.overlay.regions import segment_concepts
from conceptserve.explain.scorer import ConceptScorer, Detections
from conceptserve.images.encoding import encode_image
from conceptserve.methods.grids import flatten_grid
from conceptserve.methods.locations import LOCATION_SCALE, locate_concepts
from conceptserve.sources.dataset import MASK_SHAPE

_THUMBNAIL_SIZE = (224, 224)
_EXAMPLES_PER_FILTER = 6
_FULL_WINDOW = np.array([[0, 0, 1, 1]], np.float32)


class ConceptLocations(NamedTuple):
    """One image's seen named concepts and detected discovered concepts, by visible index."""

    boxes: dict[int, tuple[float, Box]]
    """The strength and the box of each concept."""
    outlined_indices: list[int]
    """The discovered concepts, which `heatmaps` and `amounts` follow."""
    heatmaps: Array
    amounts: Array

    @classmethod
    def from_detections(
        cls, scorer: ConceptScorer, detections: Detections, is_discovered: Array | bool
    ) -> "ConceptLocations":
        """Locate the concepts in a batch of one image. `is_discovered` has shape (concepts,)."""
        is_detected = scorer.merge_max(detections.is_detected)[0]
        confidence = scorer.merge_max(detections.confidence)[0]
        sums = scorer.merge_max(detections.coefficient_sums)[0]
        is_seen = scorer.find_seen(detections)[0]
        present = np.flatnonzero(np.where(is_discovered, is_detected, is_seen))
        heatmaps = scorer.compute_heatmaps(detections, present[None])
        boxes = locate_concepts(heatmaps, _FULL_WINDOW)[0, :, 2:] / LOCATION_SCALE
        # Weight by confidence: small coefficients in every cell can sum to more than a true match.
        strengths = (np.where(is_discovered, sums, 1) * confidence).tolist()
        is_outlined = np.broadcast_to(is_discovered, is_detected.shape)[present]
        rows = zip(present.tolist(), boxes.round(4).tolist(), strict=True)
        return cls(
            {index: (strengths[index], tuple(box)) for index, box in rows},
            present[is_outlined].tolist(),
            heatmaps[0, is_outlined],
            sums[present[is_outlined]],
        )

    def compute_segment_map(self) -> Array:
        """Return each pixel's 1-based position in `outlined_indices`, or 0."""
        return segment_concepts(self.heatmaps, self.amounts, MASK_SHAPE)


class FilterExamples:
    """Tracks the entries with the largest mean activation for each filter."""

    def __init__(self, filter_count: int) -> None:
        self._strengths = np.full((filter_count, _EXAMPLES_PER_FILTER), -np.inf)
        self._image_indices = np.zeros((filter_count, _EXAMPLES_PER_FILTER), np.int32)
        self._peaks = np.zeros((filter_count, _EXAMPLES_PER_FILTER, 2), np.float32)

    def add(self, entry_index: int, strengths: Array, peaks: Array) -> None:
        """Record an entry, given the results of `summarize_filters`."""
        rows = np.flatnonzero(strengths > self._strengths.min(axis=1))
        slots = rows, self._strengths[rows].argmin(axis=1)
        self._strengths[slots], self._peaks[slots] = strengths[rows], peaks[rows]
        self._image_indices[slots] = entry_index

    def to_arrays(self, image_count: int) -> dict[str, Array]:
        order = np.argsort(-self._strengths, axis=1, kind="stable")[:, :image_count]
        slots = np.arange(len(order))[:, None], order
        return {"filter_photos": self._image_indices[slots], "filter_peaks": self._peaks[slots]}


def summarize_filters(features: Array) -> tuple[Array, Array]:
    """Return each filter's mean and its peak's x and y, for (height, width, filters) `features`."""
    grid, cells = features.shape[:2], flatten_grid(features)
    peaks = (np.transpose(np.unravel_index(cells.argmax(axis=0), grid)) + 0.5) / grid
    return cells.mean(axis=0), peaks[:, ::-1]


def encode_thumbnail(window: Pixels) -> bytes:
    """Return the JPEG that a gallery stores for the model's input `window`."""
    thumbnail = Image.fromarray(window.squeeze())
    thumbnail.thumbnail(_THUMBNAIL_SIZE)
    return encode_image(thumbnail, quality=90)
