"""Resampling small grids, as products with a matrix on each side."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from PIL import Image
from PIL.Image import Resampling

from conceptserve.core import arrays
from conceptserve.core.arrays import Array, Batch, as_batch, get_array_namespace, project

Shape = tuple[int, int]

_DEVICE_MATRICES: dict[tuple[object, ...], Batch] = {}


@cache
def _get_matrix(new_size: int, old_size: int, method: Resampling = Resampling.BILINEAR) -> Array:
    """Return the (new_size, old_size) matrix for one axis. Upsampling equals torch's."""
    identity = Image.fromarray(np.eye(old_size, dtype=np.float32))
    return np.asarray(identity.resize((old_size, new_size), method))


def _get_device_matrix(like: Batch, new_size: int, old_size: int, method: Resampling) -> Batch:
    """Cache the matrix on the device of `like`: a CUDA graph cannot record a pageable copy."""
    matrix = _get_matrix(new_size, old_size, method)
    if arrays.is_on_host(like):
        return matrix
    if (key := (like.device, new_size, old_size, method)) not in _DEVICE_MATRICES:
        _DEVICE_MATRICES[key] = arrays.move_to_device(matrix, like)
    return _DEVICE_MATRICES[key]


def upsample_grid(grid: Batch, shape: Shape) -> Batch:
    """Upsample `grid`, (..., rows, columns, channels), bilinearly to `shape`."""
    *leading, rows, columns, channels = grid.shape
    if (rows, columns) == tuple(shape):
        return grid
    vertical = _get_device_matrix(grid, shape[0], rows, Resampling.BILINEAR)
    horizontal = _get_device_matrix(grid, shape[1], columns, Resampling.BILINEAR)
    resized = vertical @ grid.reshape(*leading, rows, columns * channels)
    return as_batch(horizontal @ resized.reshape(*leading, shape[0], columns, channels))


def resize_planes(planes: Batch, shape: Shape, method: Resampling) -> Batch:
    """Resize `planes`, (..., rows, columns), to `shape`."""
    vertical = _get_device_matrix(planes, shape[0], planes.shape[-2], method)
    horizontal = _get_device_matrix(planes, shape[1], planes.shape[-1], method)
    return project(vertical @ planes, horizontal.T)


def compute_pooling_weights(masks: Array, grid: Shape) -> Array:
    """Return (..., *grid) weights that average an upsampled grid in `masks`, (..., height, width).

    Upsampling is linear, so its transpose is applied to the mask and no feature map is upsampled.
    """
    rows, columns = masks.shape[-2:]
    weights = _get_matrix(rows, grid[0]).T @ masks @ _get_matrix(columns, grid[1])
    return np.asarray(weights / masks.sum(axis=(-2, -1), keepdims=True))


def compute_cell_coverage(masks: Array, grid: Shape) -> Array:
    """Return the fraction of each cell, (..., *grid), inside `masks`, (..., height, width)."""
    return np.asarray(resize_planes(masks, grid, Resampling.BOX))


def make_box_mask(box: Sequence[float] | Array, shape: Shape) -> Array:
    """Return a non-empty mask of `shape` for `box`: left, top, right and bottom, as fractions."""
    sides = np.array(shape[::-1])
    start, end = (np.reshape(box, (2, 2)).clip(0, 1) * sides).round().astype(int)
    left, top = np.minimum(start, sides - 1)
    mask = np.zeros(shape, bool)
    mask[top : max(end[1], top + 1), left : max(end[0], left + 1)] = True
    return mask


def flatten_grid(grid: Batch) -> Batch:
    """Reshape `grid` from (..., rows, columns, channels) to (..., cells, channels)."""
    *leading, rows, columns, channels = grid.shape
    return grid.reshape(*leading, rows * columns, channels)


def normalize_rows(vectors: Batch) -> Array:
    """Scale `vectors`, (..., dimensions), to unit length in float32. Zero rows stay zero."""
    xp = get_array_namespace(vectors)
    lengths = xp.linalg.vector_norm(vectors, axis=-1, keepdims=True)
    rows: Array = xp.asarray(vectors / lengths.clip(min=1e-12), dtype=xp.float32)
    return rows


def compute_signed_sqrt(values: Batch) -> Batch:
    """Return sign(x) √|x| of `values`, which compresses the heavy tail of activations."""
    if arrays.is_on_host(values) and values.min(initial=0) == 0:  # `copysign` is not vectorized.
        return as_batch(np.sqrt(values))
    xp, roots = get_array_namespace(values), abs(values)
    return xp.copysign(xp.sqrt(roots, out=roots), values, out=roots)
