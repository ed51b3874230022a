"""Resizing as PyTorch and OpenCV do it, in numpy, so that serving imports neither.

The libraries align their filters and round their sums differently. The difference is enough to
move a logit, so a model is served with the resizing that it was evaluated with.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, Protocol

import numpy as np
from PIL import Image

from conceptserve.core.arrays import Array
from conceptserve.images.geometry import Box, Size, split_into_strips

Resizer = Literal["pillow", "torch", "torch-float", "opencv"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]

INTERPOLATIONS: dict[Resizer, tuple[Interpolation, ...]] = {
    "pillow": ("bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"),
    "torch": ("bilinear", "bicubic", "nearest", "lanczos"),
    "torch-float": ("bilinear", "bicubic"),
    "opencv": ("bilinear", "bicubic", "nearest", "box"),
}
"""The supported interpolations of each library. OpenCV's INTER_AREA is `box`."""

_FILTER_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
MAX_FILTER_RADIUS = max(_FILTER_RADII.values())
"""The largest filter radius, in pixels of the smaller image."""
_OPENCV_FIXED_POINT_SCALE = 2048
FilterTaps = tuple[Array, Array]
"""The input indices and the weights of each output pixel, both `(output_length, taps)`."""
_Resample = Callable[[Array], Array]
"""Resizes along one axis."""


class _Axis(NamedTuple):
    """One array axis of an image, with its length before and after resizing."""

    dim: int
    input_length: int
    output_length: int

    @property
    def scale(self) -> float:
        return self.input_length / self.output_length


class CroppableImage(Protocol):
    """An 8-bit RGB or grayscale image that can be read by region, as a PIL image can."""

    @property
    def size(self) -> Size: ...
    def crop(self, box: Box) -> Image.Image: ...


def resize_image(
    image: CroppableImage,
    size: Size,
    resizer: Resizer,
    interpolation: Interpolation,
    antialias: bool = True,
    box: Box | None = None,
) -> Image.Image:
    """Resize `image` to `size` (width, height) as `resizer` does, and return the region `box`.

    Resizing is separable, so the first pass runs on strips and `image` is never copied in full.
    `torch` is PyTorch's uint8 kernel, and `torch-float` its float kernel rounded to 8 bits. Only
    these use `antialias`: Pillow always antialiases, and OpenCV has no such option.
    """
    input_size, box = image.size, box or (0, 0, *size)
    if resizer == "pillow" or size == input_size:
        return _resize_with_pillow(image, size, Image.Resampling[interpolation.upper()], box)
    axes = _Axis(1, input_size[0], size[0]), _Axis(0, input_size[1], size[1])
    if interpolation == "nearest":
        resize_x, resize_y = (_create_nearest_pass(axis, resizer) for axis in axes)
    elif resizer == "opencv":
        resize_x, resize_y = _create_opencv_passes(*axes, interpolation)
    else:
        options = resizer, interpolation, antialias
        resize_x, resize_y = (_create_torch_pass(axis, *options) for axis in axes)
    strips = map(image.crop, split_into_strips((0, 0, *input_size)))
    resized = resize_y(np.concatenate([resize_x(np.asarray(strip)) for strip in strips]))
    return Image.fromarray(np.ascontiguousarray(np.rint(resized).clip(0, 255), np.uint8)).crop(box)


def _resize_with_pillow(
    image: CroppableImage, size: Size, resample: Image.Resampling, box: Box
) -> Image.Image:
    """Run Pillow's two passes, each on only the lines that `box` needs.

    Pillow's `box` argument is faster, but rounds 2% of the pixels differently.
    """
    (width, height), (left, top, right, bottom) = image.size, box
    # This is Pillow's pass order. It rounds after each pass, so the order changes pixels.
    columns_first = height - size[1] > max(0, 2 * (width - size[0]))
    if columns_first:
        first, last = _get_input_range(_Axis(1, width, size[0]), left, right)
        strip_boxes = split_into_strips((first, 0, last, height), is_vertical=True)
        canvas_size = width, bottom - top
    else:
        first, last = _get_input_range(_Axis(0, height, size[1]), top, bottom)
        strip_boxes = split_into_strips((0, first, width, last))
        canvas_size = right - left, height
    canvas = None
    for strip_box in strip_boxes:
        strip = image.crop(strip_box)
        canvas = canvas or Image.new(strip.mode, canvas_size)
        if columns_first:
            canvas.paste(strip.resize((strip.width, size[1]), resample), (strip_box[0], -top))
        else:
            canvas.paste(strip.resize((size[0], strip.height), resample), (-left, strip_box[1]))
    assert canvas is not None
    if columns_first:
        return canvas.resize((size[0], bottom - top), resample).crop((left, 0, right, bottom - top))
    return canvas.resize((right - left, size[1]), resample).crop((0, top, right - left, bottom))


def _get_input_range(axis: _Axis, start: int, end: int) -> tuple[int, int]:
    """Return the range of input lines that any filter reads for output lines `start` to `end`."""
    radius = MAX_FILTER_RADIUS * max(axis.scale, 1) + 1
    first, last = int(start * axis.scale - radius), int(end * axis.scale + radius)
    return max(0, first), min(axis.input_length, last)


def _create_nearest_pass(axis: _Axis, resizer: Resizer) -> _Resample:
    if resizer == "opencv":
        positions = np.arange(axis.output_length) * (1 / (axis.output_length / axis.input_length))
    else:
        positions = np.arange(axis.output_length, dtype=np.float32) * np.float32(axis.scale)
    indices = positions.astype(int).clip(max=axis.input_length - 1)
    return lambda pixels: pixels.take(indices, axis.dim)


def _create_torch_pass(
    axis: _Axis, resizer: Resizer, interpolation: str, antialias: bool
) -> _Resample:
    if axis.input_length == axis.output_length:
        return lambda pixels: pixels
    dtype = np.float64 if resizer == "torch" else np.float32
    compute_taps = _compute_antialiased_taps if antialias else _compute_torch_point_taps
    indices, weights = compute_taps(axis, interpolation, dtype)
    if resizer == "torch-float":
        return partial(_apply_taps, (indices, weights.astype(np.float32)), axis.dim)
    # The weights are 16-bit integers, with as many fractional bits as the largest allows.
    bits = next((b for b in range(22) if weights.max() * 2 ** (b + 1) + 0.5 >= 2**15), 22)
    taps = indices, np.trunc(weights * 2**bits + np.copysign(0.5, weights)).astype(np.int32)
    half = 1 << bits - 1
    return lambda pixels: ((_apply_taps(taps, axis.dim, pixels) + half) >> bits).clip(0, 255)


def _create_opencv_passes(x: _Axis, y: _Axis, interpolation: str) -> tuple[_Resample, _Resample]:
    if interpolation == "box" and x.scale >= 1 and y.scale >= 1:
        resize_x, resize_y = (partial(_apply_taps, _compute_area_taps(a), a.dim) for a in (x, y))
        if x.scale == y.scale == 2:  # OpenCV's special case for halving rounds halves up.
            return resize_x, lambda pixels: np.floor(resize_y(pixels) + 0.5)
        return resize_x, resize_y
    x_taps, y_taps = _compute_opencv_taps(x, interpolation), _compute_opencv_taps(y, interpolation)
    if interpolation == "bicubic":
        return partial(_apply_taps, x_taps, x.dim), partial(_apply_taps, y_taps, y.dim)
    x_weights = np.rint(x_taps[1] * _OPENCV_FIXED_POINT_SCALE).astype(np.int32)
    y_weights = np.rint(y_taps[1] * _OPENCV_FIXED_POINT_SCALE).astype(np.int32)
    # Each output row reads only two input rows, so the first pass only selects the used columns.
    columns, indices = np.unique(x_taps[0].clip(0, x.input_length - 1), return_inverse=True)

    def interpolate_rows(pixels: Array) -> Array:
        # Each of the two rows is truncated to two fractional bits before they are added.
        total = 2
        for rows, weights in zip(y_taps[0].clip(0, y.input_length - 1).T, y_weights.T, strict=True):
            blended = _apply_taps((indices, x_weights), x.dim, pixels[rows]) >> 4
            total = total + (blended * weights.reshape(-1, *[1] * (pixels.ndim - 1)) >> 16)
        return np.asarray(np.right_shift(total, 2))

    return lambda pixels: pixels.take(columns, 1), interpolate_rows


def _compute_opencv_taps(axis: _Axis, interpolation: str) -> FilterTaps:
    zoom, outputs = axis.output_length / axis.input_length, np.arange(axis.output_length)
    if interpolation == "box":  # In upscaling, only pixels that span an edge are blended.
        first = np.floor(outputs * (1 / zoom))
        fraction = (outputs + 1 - (first + 1) * zoom).astype(np.float32).clip(min=0) % 1
        return _compute_point_taps(first + fraction, "bilinear")
    dtype = np.float32 if interpolation == "bilinear" else np.float64
    return _compute_point_taps(((outputs + 0.5) * (1 / zoom) - 0.5).astype(dtype), interpolation)


def _compute_area_taps(axis: _Axis) -> FilterTaps:
    starts = np.arange(axis.output_length)[:, None] * axis.scale
    indices = starts.astype(int) + np.arange(int(axis.scale) + 2)
    overlap = np.minimum(indices + 1, starts + axis.scale) - np.maximum(indices, starts)
    return indices, (np.where(overlap > 1e-3, overlap, 0) / axis.scale).astype(np.float32)


def _compute_point_taps(centers: Array, interpolation: str) -> FilterTaps:
    """Sample the unscaled filter at `centers`, which skips input pixels when downscaling."""
    radius = _FILTER_RADII[interpolation]
    indices = np.floor(centers).astype(int)[:, None] + np.arange(1 - radius, radius + 1)
    return indices, _evaluate_kernel(np.abs(indices - centers[:, None]), interpolation, -0.75)


def _compute_torch_point_taps(axis: _Axis, interpolation: str, dtype: type) -> FilterTaps:
    """Compute point taps, adding any weight beyond an edge to that of the edge pixel."""
    centers = (np.arange(axis.output_length) + 0.5) * float(dtype(axis.scale)) - 0.5
    indices, weights = _compute_point_taps(centers.astype(dtype), interpolation)
    indices, merged = indices.clip(0, axis.input_length - 1), np.zeros_like(weights)
    np.add.at(merged, (np.arange(len(indices))[:, None], indices - indices[:, :1]), weights)
    return indices[:, :1] + np.arange(indices.shape[1]), merged


def _compute_antialiased_taps(axis: _Axis, interpolation: str, dtype: type) -> FilterTaps:
    """Widen the filter by the downscale factor, so that it reads every input pixel."""
    scale = float(dtype(axis.scale))
    width = max(scale, 1)
    radius = _FILTER_RADII[interpolation] * width
    centers: Array = ((np.arange(axis.output_length)[:, None] + 0.5) * scale).astype(dtype)
    indices = (centers - radius + 0.5).astype(int).clip(0) + np.arange(2 * int(np.ceil(radius)) + 1)
    distances = np.abs(indices - centers + 0.5) / width
    weights = _evaluate_kernel(distances, interpolation, -0.5) * (indices < axis.input_length)
    return indices, weights / weights.sum(axis=1, keepdims=True)


def _evaluate_kernel(x: Array, interpolation: str, cubic_coefficient: float) -> Array:
    """Return a filter's weights at distances `x`. `cubic_coefficient` is Keys' free parameter."""
    if interpolation == "bilinear":
        return (1 - x).clip(min=0)
    if interpolation == "lanczos":
        return np.asarray(np.sinc(x) * np.sinc(x / 3) * (x < 3))
    inner = ((cubic_coefficient + 2) * x - (cubic_coefficient + 3)) * x * x + 1
    return np.where(x < 1, inner, (((x - 5) * x + 8) * x - 4) * cubic_coefficient * (x < 2))


def _apply_taps(taps: FilterTaps, axis: int, pixels: Array) -> Array:
    """Compute weighted sums along `axis`, in the weights' dtype. Edge pixels are replicated."""
    indices, weights = taps
    lines = np.ascontiguousarray(np.moveaxis(pixels, axis, 0))
    total = np.zeros((len(indices), *lines.shape[1:]), weights.dtype)
    weight_shape = -1, *[1] * (lines.ndim - 1)
    for index, weight in zip(indices.clip(0, len(lines) - 1).T, weights.T, strict=True):
        total += np.multiply(lines[index], weight.reshape(weight_shape), dtype=total.dtype)
    return np.moveaxis(total, 0, axis)
