"""What an audit retains of each concept's map in each image, since the maps are too large."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from conceptserve.core.arrays import Array
from conceptserve.engines.base import ModelOutputs
from conceptserve.explain.explainer import Explainer
from conceptserve.methods.grids import flatten_grid

_CENTRAL_RADIUS = 0.22
_REGION_FRACTION = 0.5


def compute_concept_maps(explainer: Explainer, outputs: ModelOutputs) -> Array:
    """Return the detector maps of the visible concepts, as (images, rows, columns, concepts)."""
    maps = explainer.bundle.table.arrays.detectors.maps(outputs.features, outputs.early_features)
    merged = explainer.scorer.merge_max(maps.reshape(-1, maps.shape[-1]))
    return np.asarray(merged).reshape(*maps.shape[:-1], -1)


def compute_cell_offsets(shape: Sequence[int]) -> Array:
    """Return each cell's (rows, columns, 2) offset from the center: y and x, from -0.5 to 0.5."""
    axes = [(np.arange(size) + 0.5) / size - 0.5 for size in shape]
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).astype(np.float32)


class MapStatistics(NamedTuple):
    """Each array is (images, concepts)."""

    peak: Array
    """The maximum. It detects a mark far better than the confidence, which is fitted to whole
    training images, and so cannot tell a mark from the class that always carried it."""
    x: Array
    y: Array
    """The offset of the maximum from the center, from -0.5 to 0.5."""
    area: Array
    """The fraction of cells above half of the maximum."""
    centrality: Array
    """The central cells' mean minus the map's, in deviations. A background's is negative."""

    @classmethod
    def from_maps(cls, maps: Array) -> Self:
        """Summarize `maps` from `compute_concept_maps`."""
        cells, offsets = flatten_grid(maps), compute_cell_offsets(maps.shape[1:3]).reshape(-1, 2)
        distances = abs(offsets).max(axis=1)
        is_central = distances <= max(_CENTRAL_RADIUS, float(distances.min()))
        peak, (y, x) = cells.max(axis=1), np.moveaxis(offsets[cells.argmax(axis=1)], -1, 0)
        area = (cells >= _REGION_FRACTION * peak[:, None]).mean(axis=1, dtype=np.float32)
        excess = cells[:, is_central].mean(axis=1) - cells.mean(axis=1)
        return cls(peak, x, y, area, excess / (cells.std(axis=1) + 1e-6))

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*batches, strict=True)))
