"""Rendering a result on its image for end users, optionally with the summary and a chart."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from conceptserve.core.errors import ImageError
from conceptserve.core.options import OverlayOptions
from conceptserve.core.result import DetectedConcept, ImageInfo, Result
from conceptserve.explain.overlay.chart import (
    MUTED_TEXT_COLOR,
    TEXT_COLOR,
    PatchesByConcept,
    PixelBox,
    draw_chart,
    draw_similar_images,
)
from conceptserve.explain.overlay.regions import (
    GRID_SIZE,
    MAX_EDGE_DISTANCE,
    OverlayRegion,
    find_regions,
)
from conceptserve.explain.summary import DEFAULT_APPEARANCE, is_confident_detection
from conceptserve.images.decoding.decoder import ImageSource, decode_image, load_image, open_image
from conceptserve.images.decoding.pixel_rules import DEFAULT_PIXEL_RULES, PixelRules
from conceptserve.images.encoding import encode_image
from conceptserve.images.preprocessing.resize import resize_image
from conceptserve.images.text import TextBlock

# Each format's fastest settings without visible artifacts.
_ENCODER_SETTINGS: dict[str, dict[str, int]] = {
    "jpeg": {"quality": 88, "subsampling": 0},
    "png": {"compress_level": 1},
    "webp": {"quality": 85, "method": 0},
}


def render_overlay(
    image: ImageSource,
    result: Result,
    options: OverlayOptions,
    rules: PixelRules = DEFAULT_PIXEL_RULES,
    patches: PatchesByConcept | None = None,
) -> bytes:
    """Return the output of `draw_overlay`, encoded as `options.format`."""
    overlay = draw_overlay(image, result, options, rules, patches)
    return encode_image(overlay, options.format, **_ENCODER_SETTINGS[options.format])


def draw_overlay(
    image: ImageSource,
    result: Result,
    options: OverlayOptions,
    rules: PixelRules = DEFAULT_PIXEL_RULES,
    patches: PatchesByConcept | None = None,
) -> Image.Image:
    """Draw `result` on `image`. The overlay has none of the image's metadata.

    Concepts are outlined if `result` has heat maps, and boxed if not. `rules` are the bundle's, so
    that `image` is decoded as for the model. The chart shows `result.examples` or, without
    them, `patches`. Raises ImageError if `image` cannot be read, or its size differs from
    `result.image`.
    """
    regions = find_regions(result)
    if not options.chart:
        annotated = _resize_to_fit(image, result, (options.size, options.size), rules)
        _annotate_regions(annotated, result.image, regions, max(options.size / 40, 11))
        return annotated

    width, height = options.size, round(options.size * 9 / 16)
    unit, similar = width / 64, result.examples.similar if result.examples else []
    canvas = Image.new("RGB", (width, round(width * 3 / 4) if similar else height), "white")
    margin = round(1.6 * unit)
    summary = result.summary or result.describe_prediction()
    title = TextBlock.fit(summary, width - 2 * margin, 5.6 * unit, 1.4 * unit, bold=True)
    title.draw(canvas, margin, margin, TEXT_COLOR)
    top, bottom = margin + title.height + round(unit), height - margin

    info = result.image
    has_margin = info.view != [0, 0, info.width, info.height]
    max_size = round(34 * unit), bottom - top - has_margin * round(0.8 * unit)
    annotated = _resize_to_fit(image, result, max_size, rules)
    _annotate_regions(annotated, info, regions, unit)
    canvas.paste(annotated, (margin, top))
    if has_margin:
        note = TextBlock.fit("The model did not see the faded margin.", width, unit, 0.75 * unit)
        note.draw(canvas, margin, top + annotated.height + unit / 3, MUTED_TEXT_COLOR)

    colors = {concept.id: region.color for region in regions for concept in region.concepts}
    box = 2 * margin + max(annotated.width, round(20 * unit)), top, width - margin, bottom
    if result.examples:
        patches = {concept.id: concept.patches for concept in result.examples.concepts}
    draw_chart(canvas, box, result, colors, patches or {}, unit)
    if similar:
        box = margin, height - margin // 2, width - margin, canvas.height - margin // 2
        draw_similar_images(canvas, box, similar, unit)
    return canvas


def _resize_to_fit(
    source: ImageSource, result: Result, max_size: tuple[int, int], rules: PixelRules
) -> Image.Image:
    """Return a copy of `source` at the largest size that fits into `max_size`."""
    expected = result.image.width, result.image.height
    scale = min(max_size[0] / expected[0], max_size[1] / expected[1])
    size = max(round(expected[0] * scale), 1), max(round(expected[1] * scale), 1)
    image, actual = _decode_reduced(source, rules, scale)
    if actual != expected:
        raise ImageError(
            f"The result is for an image of {expected[0]} × {expected[1]} pixels, "
            f"but this one has {actual[0]} × {actual[1]}."
        )
    resized = image.resize(size, Image.Resampling.BILINEAR, reducing_gap=2)
    resized.info = {}
    return resized


def _decode_reduced(
    source: ImageSource, rules: PixelRules, scale: float
) -> tuple[Image.Image, tuple[int, int]]:
    """Return the upright image at `scale` or larger, to save decoding time, and its full size."""
    # `draft` would mutate a caller's PIL image. `load_image` below reports any decoding error.
    if scale <= 0.5 and not isinstance(source, Image.Image):
        with suppress(Exception):
            opened = open_image(source, rules)
            width, height = opened.size
            if opened.draft(None, (math.ceil(width * scale), math.ceil(height * scale))):
                reduced = decode_image(opened, rules)
                full_size = (height, width) if reduced.orientation > 4 else (width, height)
                return reduced.image, full_size
    stored = load_image(source, rules)
    if scale > 0.5:
        return stored.to_rgb_image(), stored.size
    size = math.ceil(stored.size[0] * scale), math.ceil(stored.size[1] * scale)
    return resize_image(stored, size, "pillow", "bilinear"), stored.size


def _annotate_regions(
    image: Image.Image, info: ImageInfo, regions: Sequence[OverlayRegion], font_size: float
) -> None:
    """Draw `regions` and their labels on `image`, and fade the area outside `info.view`."""
    scale = np.tile([image.width / info.width, image.height / info.height], 2)
    left, top, right, bottom = (scale * info.view).round().astype(int).tolist()
    view = left, top, max(right, left + 1), max(bottom, top + 1)
    _mask_margins(image, view)
    for region in regions:
        _draw_outline(image, view, region, max(font_size / 5, 1.5))
    _draw_labels(image, view, regions, font_size)


def _mask_margins(image: Image.Image, view: PixelBox) -> None:
    left, top, right, bottom = view
    width, height = image.size
    sides = (0, top, left, bottom), (right, top, width, bottom)
    for box in (0, 0, width, top), (0, bottom, width, height), *sides:
        if box[2] > box[0] and box[3] > box[1]:
            image.paste("white", box, Image.new("L", (box[2] - box[0], box[3] - box[1]), 128))


def _draw_outline(
    image: Image.Image, view: PixelBox, region: OverlayRegion, line_width: float
) -> None:
    """Tint `region`, and outline it inside its edge, so that adjacent outlines do not overlap."""
    size = view[2] - view[0], view[3] - view[1]
    cell_size = (size[0] * size[1]) ** 0.5 / GRID_SIZE
    levels = (128 + region.signed_distance * 127 / MAX_EDGE_DISTANCE).round().astype(np.uint8)
    if not (cells := Image.fromarray(region.signed_distance > -1).getbbox()):
        return
    scale = np.tile(size, 2) / GRID_SIZE
    box = (cells * scale).round().astype(int)
    if (box[2:] <= box[:2]).any():
        return
    patch = Image.fromarray(levels).resize(
        tuple(box[2:] - box[:2]), Image.Resampling.BILINEAR, tuple((box / scale).clip(0, GRID_SIZE))
    )
    distances = (np.arange(256) - 128) * MAX_EDGE_DISTANCE / 127 * cell_size
    line_width = min(line_width, 0.6 * MAX_EDGE_DISTANCE * cell_size)
    # From the edge inwards: the line, a dark border for contrast, and the tint.
    stops = [0, 1, line_width + 0.5, line_width + 1.25, line_width + 2.25]
    opacity = np.interp(distances, stops, [0, 255, 255, 110, 30])
    colors = np.outer(np.interp(distances, stops, [1, 1, 1, 0, 1]), ImageColor.getrgb(region.color))
    opacity[-1], colors[-1] = 30, ImageColor.getrgb(region.color)
    patch.putpalette(np.c_[colors, opacity].round().astype(np.uint8).tobytes(), "RGBA")
    layer = patch.convert("RGBA")
    image.paste(layer, (view[0] + int(box[0]), view[1] + int(box[1])), layer)


def _draw_labels(
    image: Image.Image, view: PixelBox, regions: Sequence[OverlayRegion], font_size: float
) -> None:
    """Draw each concept's label as near to its region's top edge as the earlier labels allow."""
    pad = round(font_size / 3)
    max_width = min(image.width - 2 * pad, 20 * font_size)
    draw = ImageDraw.Draw(image)
    occupied: list[PixelBox] = []
    for region in sorted(regions, key=lambda region: region.area):
        column, row = _find_anchor(region)
        for text in map(_format_caption, region.concepts):
            block = TextBlock.fit(text, max_width, 2.6 * font_size, font_size, 0.8 * font_size)
            width, height = block.width + 2 * pad, block.height + pad
            x = view[0] + column * (view[2] - view[0]) - width / 2
            y = view[1] + row * (view[3] - view[1]) - height + pad
            box = _find_free_box(image, x, y, (width, height), occupied)
            occupied.append(box)
            draw.rounded_rectangle((*box[:2], box[2] - 1, box[3] - 1), pad, region.color)
            block.draw(image, box[0] + pad, box[1] + pad / 2, "black")


def _format_caption(concept: DetectedConcept) -> str:
    is_confident = is_confident_detection(concept.confidence, concept.model_labelled)
    name = concept.description or concept.name
    if not is_confident and not name.startswith(DEFAULT_APPEARANCE):
        name = f"looks like {name}"
    return name if concept.contribution > 0 else f"{name} (counts against)"


def _find_anchor(region: OverlayRegion) -> tuple[float, float]:
    """Return the edge point above the center of `region`, as (x, y) fractions of the view."""
    distance = region.signed_distance
    rows, columns = np.nonzero(distance >= min(distance.max(), MAX_EDGE_DISTANCE - 0.5))
    center = np.hypot(rows - np.median(rows), columns - np.median(columns)).argmin()
    row, column = rows[center], columns[center]
    while row > 0 and distance[row - 1, column] > 0:
        row -= 1
    return (column + 0.5) / GRID_SIZE, row / GRID_SIZE


def _find_free_box(
    image: Image.Image, x: float, y: float, size: tuple[int, int], occupied: list[PixelBox]
) -> PixelBox:
    """Return the box of `size` in `image` with the fewest overlaps, then nearest to (x, y)."""
    (width, height), gap = size, 2
    lefts = [x, *(b[2] + gap for b in occupied), *(b[0] - width - gap for b in occupied)]
    tops = [y, *(b[3] + gap for b in occupied), *(b[1] - height - gap for b in occupied)]
    boxes = [
        (left, top, left + width, top + height)
        for left in (round(max(min(edge, image.width - width), 0)) for edge in lefts)
        for top in (round(max(min(edge, image.height - height), 0)) for edge in tops)
    ]

    def compute_cost(a: PixelBox) -> tuple[int, float]:
        overlaps = (a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3] for b in occupied)
        return sum(overlaps), abs(a[0] - x) + abs(a[1] - y)

    return min(boxes, key=compute_cost)
