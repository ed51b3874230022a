"""The eleven basic color terms (Berlin and Kay 1969), as ranges of hue, saturation and value."""

import numpy as np
from PIL import Image

from conceptserve.core.arrays import Array, Pixels
from conceptserve.images.geometry import ViewGeometry
from conceptserve.methods.concept import ConceptKey

_COLOR_NAMES = "black white grey brown pink red orange yellow green blue purple"
COLORS = tuple(ConceptKey("colour", name) for name in _COLOR_NAMES.split())
# Nearly every image has a few pixels of every color.
_MIN_AREA_FRACTION = 0.1


def classify_colors(pixels: Pixels) -> Array:
    """Map (height, width, 3) RGB `pixels` to indices in COLORS, or -1 between gray and a hue."""
    hsv = np.asarray(Image.fromarray(pixels).convert("HSV"), dtype=np.float32) / 255
    hue, saturation, value = hsv[..., 0] * 360, hsv[..., 1], hsv[..., 2]
    chroma = saturation * value
    neutral, chromatic = chroma < 0.09, (chroma >= 0.14) & (saturation >= 0.2)
    reddish = (hue < 14) | (hue >= 340)
    dull = (value < 0.68) | (saturation < 0.5) & (value < 0.85)
    # In the order of COLORS. The first matching rule applies.
    rules = [
        (value < 0.13) | (neutral & (value < 0.22)),
        neutral & (value > 0.82),
        neutral,
        chromatic & (hue >= 14) & (hue < 48) & dull,
        chromatic & (value > 0.7) & ((reddish & (saturation < 0.5)) | ((hue >= 305) & (hue < 340))),
        chromatic & reddish & (saturation >= 0.5),
        chromatic & (hue >= 14) & (hue < 42) & (saturation >= 0.5),
        chromatic & (hue >= 42) & (hue < 66) & (value >= 0.62) & (saturation >= 0.35),
        chromatic & (hue >= 60) & (hue < 172),
        chromatic & (hue >= 180) & (hue < 258),
        chromatic & (hue >= 258) & (hue < 335),
    ]
    return np.select(rules, range(len(rules)), -1)


def find_color_regions(window: Pixels, view: ViewGeometry) -> dict[ConceptKey, Array]:
    """Return a (height, width) mask of each major color in `window`, excluding its padding."""
    indices = classify_colors(window)
    indices[view.transform_labels(np.zeros((1, 1)), indices.shape) < 0] = -1
    masks = {key: indices == index for index, key in enumerate(COLORS)}
    return {key: mask for key, mask in masks.items() if mask.mean() >= _MIN_AREA_FRACTION}
