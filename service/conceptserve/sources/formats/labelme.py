"""LabelMe: one JSON file per image. As in its own export, later shapes overwrite earlier ones."""

import base64
import io
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from conceptserve.core import limits
from conceptserve.core.errors import ImageError
from conceptserve.core.text import read_json
from conceptserve.images.files import find_files, has_image_suffix
from conceptserve.images.geometry import Size
from conceptserve.methods.concept import ConceptKey
from conceptserve.sources.config import Source
from conceptserve.sources.dataset import Dataset, Example, LabelMap, SkippedFiles, map_ids_to_keys
from conceptserve.sources.image_paths import join_path
from conceptserve.sources.label_files import read_json_files

_LINE_WIDTH, _POINT_RADIUS = 10, 5


@dataclass(frozen=True, slots=True)
class _LabelMeFile:
    """One JSON file: an `Annotation`, and also an `ImageReader` if it embeds the image."""

    path: Path
    class_ids: Mapping[str, int]
    keys: Mapping[int, ConceptKey]

    def __str__(self) -> str:
        return str(self.path)

    def read(self) -> bytes:
        try:
            return base64.b64decode(read_json(self.path)["imageData"])
        except ValueError:
            raise ImageError("Its embedded image is not base64.") from None

    def iter_label_maps(self, image_size: Size) -> Iterator[LabelMap]:
        data = read_json(self.path)
        size = data.get("imageWidth") or image_size[0], data.get("imageHeight") or image_size[1]
        limits.check_size(*size)
        canvas = Image.new("I", size, -1)
        for shape in data["shapes"]:
            try:
                _draw_shape(canvas, shape, self.class_ids[shape["label"]])
            except (ValueError, TypeError, KeyError, OSError) as error:
                raise ImageError(f"A shape in {self.path} cannot be drawn: {error!r}") from error
        yield LabelMap(np.asarray(canvas), self.keys, "upright")


def read(root: Path, source: Source) -> Dataset | None:
    """Read every LabelMe file below `root`. A flag that is set is an image-level label."""
    class_ids: dict[str, int] = {}
    keys: dict[int, ConceptKey] = {}
    entries = []
    skipped: SkippedFiles = []
    for file, data in read_json_files(find_files(root, {".json"}), skipped):
        if not isinstance(data, dict) or "shapes" not in data:
            continue
        flags = [name for name, is_set in (data.get("flags") or {}).items() if is_set]
        for name in [*flags, *(shape["label"] for shape in data["shapes"])]:
            class_ids.setdefault(name, len(class_ids))
        document = _LabelMeFile(file, class_ids, keys)
        image_path = join_path(file.parent, data.get("imagePath") or "")
        if not (has_image_suffix(image_path) and image_path.is_file()):
            image_path = file.with_name(image_path.name)
        entries.append((document if data.get("imageData") else image_path, document, flags))
    if not entries:
        return None
    keys |= map_ids_to_keys({class_id: name for name, class_id in class_ids.items()}, source)
    scope = frozenset(keys.values())
    examples = []
    for image, document, flags in entries:
        image_concepts = tuple(keys[class_ids[name]] for name in flags if class_ids[name] in keys)
        examples.append(Example(image, image_concepts, (document,), scope))
    return Dataset("LabelMe", tuple(sorted(scope)), examples, skipped=tuple(skipped))


def _draw_shape(canvas: Image.Image, shape: dict[str, Any], class_id: int) -> None:
    draw, shape_type = ImageDraw.Draw(canvas), shape.get("shape_type") or "polygon"
    points = [(float(x), float(y)) for x, y in shape["points"]]
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not a finite number")
    x, y = points[0]
    if shape_type in ("polygon", "oriented_rectangle"):
        draw.polygon(points, class_id, class_id)
    elif shape_type == "rectangle":
        xs, ys = zip(*points, strict=True)
        draw.rectangle((min(xs), min(ys), max(xs), max(ys)), class_id, class_id)
    elif shape_type == "circle":
        draw.circle((x, y), math.dist(points[0], points[-1]), class_id, class_id)
    elif shape_type in ("line", "linestrip"):
        draw.line(points, class_id, _LINE_WIDTH)
    elif shape_type in ("point", "points"):
        for point in points:
            draw.circle(point, _POINT_RADIUS, class_id, class_id)
    elif shape_type == "mask":
        patch = Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=("PNG",))
        mask = Image.fromarray(np.asarray(patch.convert("L")) > 0)
        canvas.paste(class_id, (int(x), int(y)), mask)
    else:
        raise ValueError(f"unknown shape type {shape_type}")
