"""Editing an image to remove or insert a concept, and rendering the images before and after."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageFilter
from scipy.ndimage import maximum_filter

from conceptserve.core.arrays import Array, Pixels
from conceptserve.explain.explainer import ExplanationTrace
from conceptserve.images.encoding import encode_image
from conceptserve.methods.grids import resize_planes

# Below REGION_THRESHOLD, since a mark's border alone can still decide the prediction.
_MASK_THRESHOLD = 0.4
_DILATION_FRACTION = 0.025
_FILL_GRID_SIZES = (1, 3, 8, 24)
_OUTLINE_COLOR = (255, 214, 10)
_PANEL_SIZE = 224
_PANEL_PADDING = (0, 0), (0, 3), (0, 0)


def compute_removal_mask(trace: ExplanationTrace, concept: int) -> Array:
    """Return the (height, width) mask of the region of `concept`."""
    return expand_heatmap(trace.get_heatmap(concept, use_detector_maps=True), trace.pixels)


def expand_heatmap(heatmap: Array, window: Pixels) -> Array:
    """Return the (height, width) mask of `window` where `heatmap`, which peaks at 1, is high."""
    shape = window.shape[:2]
    mask = resize_planes(heatmap, shape, Image.Resampling.BICUBIC) >= _MASK_THRESHOLD
    return np.asarray(maximum_filter(mask, 1 + 2 * round(_DILATION_FRACTION * min(shape))))


def shift_randomly(array: Array, seed: int) -> Array:
    """Shift `array`, a mask or an image, by a random offset, wrapping around the borders."""
    shift = np.random.default_rng(seed).uniform(0.25, 0.75, 2) * array.shape[:2]
    return np.roll(array, shift.astype(int), axis=(0, 1))


def paste_region(pixels: Pixels, source: Pixels, mask: Array) -> Pixels:
    """Return `pixels` with those of `source` inside the (height, width) `mask`."""
    return np.where(mask[..., None], source, pixels)


def fill_region(pixels: Pixels, mask: Array) -> Pixels:
    """Inpaint `mask` with the surrounding colors and the texture of another part of `pixels`.

    A flat or blurred patch would itself be a visible artifact.
    """
    visible = (~mask).astype(np.float32)[None]
    planes = np.concatenate([pixels.transpose(2, 0, 1) * visible, visible])
    fill = np.full(planes[:-1].shape, 127, np.float32)
    for size in _FILL_GRID_SIZES:
        downsampled = resize_planes(planes, (size, size), Image.Resampling.BOX)
        smooth = resize_planes(downsampled, mask.shape, Image.Resampling.BILINEAR)
        fill = (smooth[:-1] + 0.02 * fill) / (smooth[-1] + 0.02)
    smooth, hidden = fill.transpose(1, 2, 0), mask[..., None]
    residual = np.where(hidden, 0, pixels - smooth)
    texture = np.roll(residual, np.floor_divide(mask.shape, 2), axis=(0, 1))
    return np.where(hidden, (smooth + texture).clip(0, 255).round().astype(np.uint8), pixels)


def normalize_colors(pixels: Pixels) -> Pixels:
    """Equalize the mean and the deviation of the channels of `pixels`, removing a global tint."""
    means, deviations = pixels.mean(axis=(0, 1)), pixels.std(axis=(0, 1)) + 1
    normalized = (pixels - means) * (deviations.mean() / deviations) + means.mean()
    return np.asarray(normalized.clip(0, 255).round(), np.uint8)


def transfer_colors(pixels: Pixels, source: Pixels) -> Pixels:
    """Give `pixels` the tint of `source`: the inverse of `normalize_colors` on that image."""
    neutral = normalize_colors(pixels)
    means, deviations = source.mean(axis=(0, 1)), source.std(axis=(0, 1)) + 1
    tinted = (neutral - neutral.mean()) * (deviations / deviations.mean()) + neutral.mean()
    return np.asarray((tinted + means - means.mean()).clip(0, 255).round(), np.uint8)


def render_evidence(windows: Sequence[Pixels], mask: Array | None = None) -> bytes:
    """Encode `windows` side by side as a JPEG, with `mask` outlined on the first."""
    panels = [Image.fromarray(image.squeeze()).convert("RGB") for image in windows]
    if mask is not None:
        edge = Image.fromarray(mask).convert("L").filter(ImageFilter.FIND_EDGES)
        panels[0].paste(_OUTLINE_COLOR, mask=edge.filter(ImageFilter.MaxFilter(3)))
    for panel in panels:
        panel.thumbnail((_PANEL_SIZE, _PANEL_SIZE))
    padded = [np.pad(np.asarray(image), _PANEL_PADDING, constant_values=255) for image in panels]
    return encode_image(Image.fromarray(np.hstack(padded)[:, : -_PANEL_PADDING[1][1]]), quality=85)
