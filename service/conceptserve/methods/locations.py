"""Deriving a heat map, a peak and a box from a concept's map."""

from PIL import Image

from conceptserve.core.arrays import (
    Batch,
    arange,
    as_batch,
    cast,
    get_array_namespace,
    list_selected_columns,
)
from conceptserve.methods.grids import resize_planes

REGION_THRESHOLD = 0.6
"""A concept's region is where its heat map is at least this value."""
_GRID_SIZE = 56
LOCATION_SCALE = 2 * _GRID_SIZE
_BOX_THRESHOLD = 0.5
_XY_CUT_ROUNDS = 2


def normalize_heatmaps(maps: Batch) -> Batch:
    """Scale `maps`, (..., rows, columns), from 0 at the mean image's level to 1 at each peak."""
    xp = get_array_namespace(maps)
    maximum = xp.amax(maps, axis=(-2, -1), keepdims=True)
    minimum = xp.amin(maps, axis=(-2, -1), keepdims=True)
    floor = xp.where(maximum > 0, 0, minimum)
    return as_batch(((maps - floor) / (maximum - floor).clip(min=1e-12)).clip(0, 1))


def locate_concepts(heatmaps: Batch, frames: Batch) -> Batch:
    """Return (images, concepts, 6): the peak's x and y, then the box of the region around it.

    `heatmaps` is (images, concepts, rows, columns). The model's window spans LOCATION_SCALE units.
    Results lie within `frames`, (images, 4): each image's left, top, right and bottom as fractions
    of the window. The box excludes whatever a row or column below the threshold separates from the
    peak (the XY-cut of Nagy and Seth 1984).
    """
    xp, steps = get_array_namespace(heatmaps), arange(_GRID_SIZE, heatmaps)
    first = xp.floor(frames[:, :2, None] * _GRID_SIZE).clip(0, _GRID_SIZE - 1)
    last = xp.maximum(xp.round(frames[:, 2:, None] * _GRID_SIZE), first + 1)
    outside = (steps < first) | (steps >= last)
    resized = resize_planes(heatmaps, (_GRID_SIZE, _GRID_SIZE), Image.Resampling.BICUBIC)
    if list_selected_columns(outside.reshape(len(frames), -1)):
        resized = xp.where(outside[:, None, 1, :, None] | outside[:, None, 0, None], -1, resized)
    flat = resized.reshape(*resized.shape[:2], _GRID_SIZE * _GRID_SIZE)
    index, peak = flat.argmax(axis=2)[..., None], xp.amax(flat, axis=2)[..., None, None]
    row, column = index // _GRID_SIZE, index % _GRID_SIZE
    # A product with a mask of columns counts the pixels in each row, faster than `any` does.
    mask = cast(resized >= xp.minimum(_BOX_THRESHOLD * peak, peak), "float32")

    def find_run(planes: Batch, included: Batch, previous: Batch, position: Batch) -> Batch:
        """Return a mask of the non-empty lines of `planes` that are adjacent to `position`.

        Only the `included` pixels of a line count, and only the lines of the `previous` run.
        """
        is_empty = (planes @ included[..., None])[..., 0] * previous == 0
        run_indices = is_empty.cumsum(2)
        target_run = (is_empty & (steps <= position)).sum(axis=2, keepdims=True)
        return cast((run_indices == target_run) & ~is_empty, "float32")

    rows = columns = xp.zeros_like(mask[:, :, 0]) + 1
    for _ in range(_XY_CUT_ROUNDS):
        columns = find_run(mask.mT, rows, columns, column)
        rows = find_run(mask, columns, rows, row)
    runs = xp.stack([columns, rows], axis=2)
    starts = runs.argmax(axis=3)
    box = xp.concatenate([starts, starts + cast(runs.sum(axis=3), "int64")], axis=2)
    return xp.concatenate([2 * column + 1, 2 * row + 1, 2 * box], axis=2)
