"""Regions given as polygons, boxes or run-length encodings, rasterized by pycocotools."""

import cmath
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pycocotools import mask as coco_mask

from conceptserve.core import limits
from conceptserve.core.errors import ImageError
from conceptserve.images.geometry import Size
from conceptserve.methods.concept import ConceptKey
from conceptserve.sources.config import Source
from conceptserve.sources.dataset import Dataset, Example, LabelMap, SkippedFiles, map_names_to_keys

Outline = list[list[float]] | dict[str, Any]
"""Polygons as x, y, x, y, …, or a compressed or uncompressed COCO run-length encoding."""


def box_outline(
    left: float, top: float, right: float, bottom: float, rotation: float = 0
) -> list[list[float]]:
    """Return a box as a polygon, rotated clockwise about its center by `rotation` degrees."""
    if not rotation:
        return [[left, top, right, top, right, bottom, left, bottom]]
    center = complex(left + right, top + bottom) / 2
    # The y axis points down, so a positive angle in the complex plane is clockwise.
    factor = cmath.rect(1, math.radians(rotation))
    corners = (left, top), (right, top), (right, bottom), (left, bottom)
    points = (center + (complex(x, y) - center) * factor for x, y in corners)
    return [[value for point in points for value in (point.real, point.imag)]]


def parse_rotation(value: str | float | None) -> float:
    """Parse `value`, CVAT's `rotation` attribute. Raise ValueError unless it is a finite number."""
    with suppress(ValueError):
        if math.isfinite(angle := float(value or 0)):
            return angle
    raise ValueError(f"a box has rotation={value!r}; expected an angle in degrees")


def convert_centered_box(x: float, y: float, width: float, height: float) -> list[list[float]]:
    """Return the box of `width` and `height` centered on (`x`, `y`) as a polygon."""
    return box_outline(x - width / 2, y - height / 2, x + width / 2, y + height / 2)


@dataclass(frozen=True, slots=True)
class Shapes:
    items: tuple[tuple[ConceptKey, Outline], ...]
    size: Size | None = None
    """The (width, height) that the coordinates refer to. Default: that of the upright image."""

    def iter_label_maps(self, image_size: Size) -> Iterator[LabelMap]:
        width, height = self.size or image_size
        limits.check_size(width, height)
        rles_by_concept: dict[ConceptKey, list[Any]] = defaultdict(list)
        try:
            for key, outline in self.items:
                rles_by_concept[key] += _encode_rle(outline, height, width)
            for key, rles in rles_by_concept.items():
                if rles:
                    yield LabelMap(coco_mask.decode(coco_mask.merge(rles)), {1: key}, "upright")
        except Exception as error:  # pycocotools raises plain `Exception`.
            raise ImageError(f"Its regions cannot be drawn: {error}") from error


class NamedShapes(NamedTuple):
    """The outlines in one image, for formats that label them by name instead of by id."""

    items: Sequence[tuple[str, Outline]]
    size: Size | None = None


def shapes_dataset(
    format_name: str, images: Mapping[Path, NamedShapes], skipped: SkippedFiles, source: Source
) -> Dataset:
    """Build a data set whose concepts are all the names that occur in `images`."""
    keys = map_names_to_keys({name for items, _ in images.values() for name, _ in items}, source)
    scope, examples = frozenset(keys.values()), []
    for image, (items, size) in images.items():
        outlines = tuple((keys[name], outline) for name, outline in items if name in keys)
        examples.append(Example(image, (), (Shapes(outlines, size),), scope))
    return Dataset(format_name, tuple(sorted(scope)), examples, skipped=tuple(skipped))


def _encode_rle(outline: Outline, height: int, width: int) -> list[Any]:
    if not isinstance(outline, dict):
        if not all(math.isfinite(value) for polygon in outline for value in polygon):
            raise ValueError("a coordinate is not a finite number")
        # pycocotools parses four numbers as a box, and its cost is linear in an edge's length.
        bound = 4 * max(width, height)
        polygons = [[min(max(v, -bound), bound) for v in xy] for xy in outline if len(xy) >= 6]
        return list(coco_mask.frPyObjects(polygons, height, width)) if polygons else []
    if list(outline["size"]) != [height, width]:
        raise ValueError(f"run lengths have size {outline['size']}; expected {[height, width]}")
    if isinstance(outline["counts"], list):
        return [coco_mask.frPyObjects(outline, height, width)]
    return [outline]
