"""Mosaics: crops of one concept from several images, tiled into one input for the labeller.

The labeller's tokens have attended to the entire image, so they report the whole object even on
its parts. A crop hides the rest. A mosaic shows four crops for the cost of one, and its embedding
reflects what they have in common.
"""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from PIL import Image

from conceptserve.core.arrays import Array, Pixels

_TILES_PER_SIDE = 2
TILE_COUNT = _TILES_PER_SIDE**2
_CROP_FRACTION = 0.45

type CropBox = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of the image."""


def find_crop_box(weights: Array) -> CropBox:
    """Return the crop, of fixed size, that has the largest sum of (height, width) `weights`."""
    height, width = weights.shape
    rows, columns = (max(1, round(_CROP_FRACTION * size)) for size in (height, width))
    # The taper centers a region that is smaller than the crop.
    vertical, horizontal = _create_windows(height, rows), _create_windows(width, columns)
    sums = vertical @ weights @ horizontal.T
    top, left = divmod(int(sums.argmax()), sums.shape[1])
    return left / width, top / height, (left + columns) / width, (top + rows) / height


def _create_windows(size: int, length: int) -> Array:
    """Return a (positions, size) matrix with a tapered window of `length` at each position."""
    window = 1 + np.hanning(length + 2)[1:-1]
    return np.array([np.pad(window, (i, size - length - i)) for i in range(size - length + 1)])


def create_mosaic(crops: Sequence[tuple[Pixels, CropBox]], size: int) -> Pixels:
    """Tile `crops`, repeated if there are under TILE_COUNT, into a (size, size, 3) image."""
    mosaic, side = Image.new("RGB", (size, size)), -(-size // _TILES_PER_SIDE)
    for index, (pixels, box) in zip(range(TILE_COUNT), cycle(crops)):
        image = Image.fromarray(pixels.squeeze()).convert("RGB")
        left, top, right, bottom = np.multiply(box, image.size * 2).tolist()
        tile = image.resize((side, side), Image.Resampling.BICUBIC, (left, top, right, bottom))
        row, column = divmod(index, _TILES_PER_SIDE)
        mosaic.paste(tile, (column * side, row * side))
    return np.asarray(mosaic)
