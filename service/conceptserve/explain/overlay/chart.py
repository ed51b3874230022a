"""An overlay's bar chart, and its row of similar training images."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageOps

from conceptserve.core.result import ExampleImage, Result
from conceptserve.core.text import format_percent
from conceptserve.explain.overlay.regions import MAX_CHARTED_CONCEPTS
from conceptserve.images.decoding.decoder import decode_image
from conceptserve.images.text import TextBlock

MAX_CHART_PATCHES = 3
"""The maximum number of patches beside one bar."""
TEXT_COLOR, MUTED_TEXT_COLOR = "#1b1f24", "#59636e"
_DEFAULT_BAR_COLOR, _UNEXPLAINED_BAR_COLOR = "#8c959f", "#d1d7de"
_MIN_BAR_FRACTION = 0.01
"""Bars shorter than this fraction of the longest are omitted."""
_PREDICTION_TITLES = {
    "single_label": "The most likely classes",
    "multi_label": "The most likely labels",
    "regression": "The predicted values",
}

PixelBox = tuple[int, int, int, int]
PatchesByConcept = Mapping[str, Sequence[ExampleImage]]
"""Example patches of some concepts, by the concept's id."""


class _ChartRow(NamedTuple):
    name: str
    note: str
    value: float
    color: str = _DEFAULT_BAR_COLOR
    examples: Sequence[ExampleImage] = ()


def draw_chart(
    canvas: Image.Image,
    box: PixelBox,
    result: Result,
    colors: Mapping[str, str],
    examples: PatchesByConcept,
    font_size: float,
) -> None:
    """Draw a bar chart of `result` into `box` on `canvas`. `colors` is keyed by concept id."""
    left, top, right, bottom = box
    title, rows = _build_title_and_rows(result, colors, examples)
    heading = TextBlock.fit(title, right - left, 2.6 * font_size, font_size, 0.7 * font_size)
    heading.draw(canvas, left, top, MUTED_TEXT_COLOR)
    top += heading.height + round(0.6 * font_size)
    row_height = min((bottom - top) / len(rows), 4 * font_size)
    start = left + (0.68 if any(row.examples for row in rows) else 0.46) * (right - left)
    values = [0, *(row.value for row in rows)]
    scale = (right - start) / ((max(values) - min(values)) or 1)
    zero = round(start - min(values) * scale)

    def draw_label(row: _ChartRow, end: float, y: float) -> None:
        """Draw the text and the patches of `row` between `left` and `end`, centered on `y`."""
        side = round(min(0.8 * row_height, 0.55 * (end - left) / max(len(row.examples), 1)))
        for patch in reversed(row.examples):
            end -= side + 1
            _paste_example(canvas, patch, side, end, y - side / 2)
        width = end - left - bool(row.examples) * font_size / 3
        note = TextBlock.fit(row.note, width, font_size, 0.75 * font_size)
        name = TextBlock.fit(row.name, width, row_height - note.height, font_size, 0.75 * font_size)
        text_top = y - (name.height + note.height) / 2
        name.draw(canvas, left, text_top, TEXT_COLOR)
        note.draw(canvas, left, text_top + name.height, MUTED_TEXT_COLOR)

    draw = ImageDraw.Draw(canvas)
    for index, row in enumerate(rows):
        center_y = top + (index + 0.5) * row_height
        draw_label(row, start - font_size / 2, center_y)
        x0, x1 = sorted([zero, round(zero + row.value * scale)])
        y0, y1 = center_y - 0.65 * font_size, center_y + 0.65 * font_size
        draw.rectangle((x0, y0, x1, y1), row.color)
    axis = zero, top, zero, top + len(rows) * row_height
    draw.line(axis, TEXT_COLOR, max(round(font_size / 15), 1))


def _build_title_and_rows(
    result: Result, colors: Mapping[str, str], examples: PatchesByConcept
) -> tuple[str, list[_ChartRow]]:
    if (target := result.target) is None:
        # Regression outputs have different units, so they get no bars.
        return _PREDICTION_TITLES[result.task], [
            _ChartRow(prediction.label, prediction.format_output(), prediction.probability or 0)
            for prediction in result.predictions[:MAX_CHARTED_CONCEPTS]
        ]
    sizes = [abs(concept.contribution) for concept in result.concepts]
    min_size = _MIN_BAR_FRACTION * max(abs(target.unexplained), abs(target.omitted), *sizes)
    rows, uncharted = [], []
    for rank, concept in enumerate(result.concepts):
        if rank < MAX_CHARTED_CONCEPTS and (sizes[rank] >= min_size or concept.id in colors):
            name = concept.description or concept.name
            note = f"{format_percent(concept.confidence)} sure"
            color = colors.get(concept.id, _DEFAULT_BAR_COLOR)
            patches = examples.get(concept.id, ())[:MAX_CHART_PATCHES]
            rows.append(_ChartRow(name, note, concept.contribution, color, patches))
        else:
            uncharted.append(concept.contribution)
    remainder = target.omitted + sum(uncharted)
    if abs(remainder) > min_size:
        rows.append(_ChartRow("other concepts", "", remainder))
    rows.append(_ChartRow("unexplained", "", target.unexplained, _UNEXPLAINED_BAR_COLOR))
    if result.task == "regression":
        return f"What raises {target.label} (right) and lowers it (left)", rows
    title = f"What counts for {target.label}"
    if any(row.value < -min_size for row in rows):
        other_side = f"for {target.versus.label}" if target.versus else "against it"
        title += f" (right) and {other_side} (left)"
    elif target.versus:
        title += f" rather than {target.versus.label}"
    return title, rows


def draw_similar_images(
    canvas: Image.Image, box: PixelBox, images: Sequence[ExampleImage], font_size: float
) -> None:
    """Draw a heading and a row of `images`, each above its label, into `box` on `canvas`."""
    left, top, right, bottom = box
    title = "Training images that are most alike in these concepts"
    heading = TextBlock.fit(title, right - left, 1.5 * font_size, font_size)
    heading.draw(canvas, left, top, MUTED_TEXT_COLOR)
    top += heading.height + round(font_size / 3)
    gap, label_height = round(font_size / 2), 2 * font_size
    side = int(min(bottom - top - label_height, (right - left + gap) / len(images) - gap))
    for index, example in enumerate(images):
        x = left + index * (side + gap)
        _paste_example(canvas, example, side, x, top)
        label = TextBlock.fit(example.label or "", side, label_height, 0.8 * font_size)
        label.draw(canvas, x, top + side + font_size / 5, TEXT_COLOR)


def _paste_example(
    canvas: Image.Image, example: ExampleImage, side: int, left: float, top: float
) -> None:
    image = decode_image(example.to_bytes()).image
    canvas.paste(ImageOps.fit(image, (side, side)), (round(left), round(top)))
