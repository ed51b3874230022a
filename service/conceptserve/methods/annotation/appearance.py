"""The color, texture and position of a concept's regions, measured from pixels alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conceptserve.core.arrays import Array, Pixels
from conceptserve.methods.annotation.colors import COLORS, classify_colors
from conceptserve.methods.grids import compute_cell_coverage

# The fraction of a concept's regions that must have a property for the concept to have it.
_MIN_REGION_FRACTION = 0.75
_EDGE_GRADIENT = 0.04
"""The luminance gradient per pixel, out of 1, above which a pixel is on an edge."""
_FLAT_EDGE_FRACTION, _SMOOTH_EDGE_FRACTION, _TEXTURED_EDGE_FRACTION = 0.02, 0.08, 0.55
# A flat region is a backdrop only if the image has this many times its edges.
_BACKDROP_EDGE_RATIO = 3
_MIN_ORIENTATION = 0.45
_DARK_LUMINANCE, _PALE_LUMINANCE = 0.3, 0.7
_MIN_COLOR_FRACTION, _MIN_TOTAL_COLOR_FRACTION = 0.15, 0.35
_BORDER_WIDTH, _MIN_BORDER_FRACTION = 1 / 7, 0.85


class Appearance(NamedTuple):
    """The pixel statistics of one region."""

    color_fractions: Array
    """(colors,), in the order of COLORS."""
    luminance: float
    edge_fraction: float
    image_edge_fraction: float
    """`edge_fraction` of the entire image."""
    orientation: float
    """From -1 if all edges are horizontal to 1 if all are vertical."""
    border_fraction: float
    """The fraction of the region that is near the image's border."""


def measure_appearances(pixels: Pixels, weights: Array) -> list[Appearance]:
    """Measure (height, width, 3) `pixels` in each of `weights`, (regions, rows, columns)."""
    luminance = pixels.mean(axis=2, dtype=np.float32) / 255
    vertical, horizontal = np.square(np.gradient(luminance))
    is_edge = vertical + horizontal > _EDGE_GRADIENT**2
    margins = [np.abs((np.arange(size) + 0.5) / size - 0.5) for size in luminance.shape]
    is_border = np.maximum.outer(*margins) > 0.5 - _BORDER_WIDTH
    colors = classify_colors(pixels) == np.arange(len(COLORS))[:, None, None]
    planes = np.stack([luminance, is_edge, horizontal, vertical, is_border, *colors])
    planes = compute_cell_coverage(planes.astype(np.float32), weights.shape[1:])
    flat = weights.reshape(len(weights), planes[0].size)
    means = flat @ planes.reshape(len(planes), -1).T / flat.sum(axis=1, keepdims=True)
    return [
        Appearance(np.array(rest), mean, edges, is_edge.mean(), (x - y) / (x + y + 1e-9), border)
        for mean, edges, x, y, border, *rest in means.tolist()
    ]


def compute_color_fractions(regions: Sequence[Appearance]) -> Array:
    """Return the mean fraction of each of COLORS in `regions`."""
    return np.asarray(np.mean([region.color_fractions for region in regions], axis=0))


def is_backdrop(regions: Sequence[Appearance]) -> bool:
    """Return whether `regions` are featureless parts of images that have content elsewhere."""
    return _is_typical(
        [
            region.edge_fraction
            < min(_FLAT_EDGE_FRACTION, region.image_edge_fraction / _BACKDROP_EDGE_RATIO)
            for region in regions
        ]
    )


def is_smooth(regions: Sequence[Appearance]) -> bool:
    return _is_typical([region.edge_fraction < _SMOOTH_EDGE_FRACTION for region in regions])


def is_frame_edge(regions: Sequence[Appearance]) -> bool:
    """Return whether `regions` lie along the border of their images."""
    return _is_typical([region.border_fraction >= _MIN_BORDER_FRACTION for region in regions])


def describe_appearance(regions: Sequence[Appearance]) -> str | None:
    """Return a phrase such as "a smooth, dark green area", or None if `regions` share nothing."""
    adjectives = []
    if is_smooth(regions):
        adjectives.append("smooth")
    elif _is_typical([region.edge_fraction > _TEXTURED_EDGE_FRACTION for region in regions]):
        adjectives.append("finely textured")
    if color := _describe_color(regions):
        adjectives.append(color)
    suffix = ""
    for direction, sign in (("vertical", 1), ("horizontal", -1)):
        if _is_typical([sign * region.orientation > _MIN_ORIENTATION for region in regions]):
            suffix = f" with {direction} lines"
    if not (adjectives or suffix):
        return None
    phrase = f"{', '.join(adjectives)} area{suffix}".lstrip()
    return f"{'an' if phrase[0] in 'aeiou' else 'a'} {phrase}"


def _describe_color(regions: Sequence[Appearance]) -> str:
    fractions = compute_color_fractions(regions)
    shared = [
        index
        for index in np.argsort(-fractions, kind="stable")[:2].tolist()
        if _is_typical([region.color_fractions[index] >= _MIN_COLOR_FRACTION for region in regions])
    ]
    if fractions[shared].sum() < _MIN_TOTAL_COLOR_FRACTION:
        shared = []
    name = " and ".join(COLORS[index].name for index in shared)
    if len(shared) > 1 or name in ("black", "white"):
        return name
    if _is_typical([region.luminance < _DARK_LUMINANCE for region in regions]):
        return f"dark {name}".rstrip()
    if _is_typical([region.luminance > _PALE_LUMINANCE for region in regions]):
        return f"pale {name}".rstrip()
    return name


def _is_typical(flags: Sequence[bool]) -> bool:
    return bool(np.mean(flags) >= _MIN_REGION_FRACTION)
