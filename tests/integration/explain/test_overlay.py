"""Overlay rendering."""

import io
from itertools import combinations

import numpy as np
import pytest
from PIL import Image

import synthetic
import toy
from conceptserve import Explainer, ImageError, Result
from conceptserve.core.options import OverlayOptions
from conceptserve.explain.overlay import render
from conceptserve.explain.overlay.plotter import find_default_patches
from conceptserve.explain.overlay.regions import GRID_SIZE, find_regions
from conceptserve.explain.overlay.render import draw_overlay, render_overlay
from conceptserve.images import text
from conceptserve.images.decoding.pixel_rules import PixelRules
from conceptserve.images.text import TextBlock

NO_CHART = OverlayOptions(chart=False, size=400)
ORANGE = (0xE6, 0x9F, 0)


def make_blob(x, y, radius):
    rows, columns = (np.mgrid[:14, :14] + 0.5) / 14
    return 0.5 ** (((columns - x) ** 2 + (rows - y) ** 2) / radius**2)


def make_result(heatmaps, size=(400, 300), names="abc", summary="A summary.", label="cat"):
    full_box = [0, 0, *size]
    concepts = [
        {"id": str(n), "name": name, "category": "object", "confidence": 0.9}
        | {"contribution": 3 - n, "peak": [0, 0], "box": full_box}
        | {
            "heatmap": {
                "rows": 14,
                "columns": 14,
                "values": heatmap.ravel().tolist(),
                "box": full_box,
            }
        }
        for n, (name, heatmap) in enumerate(zip(names, heatmaps, strict=False))
    ]
    prediction = {"label": label, "index": 0, "logit": 7}
    return Result(
        model={"name": "m", "bundle": "b", "precision": "float32"},
        image={"width": size[0], "height": size[1], "view": full_box},
        predictions=[prediction | {"probability": 0.9}],
        target=prediction | {"baseline": 0, "omitted": 0, "unexplained": 1},
        concepts=concepts,
        summary=summary,
    )


@pytest.fixture
def drawn_text(monkeypatch):
    """Record the text and bounding box of each drawn `TextBlock`."""
    blocks, draw = [], TextBlock.draw

    def record(block, image, left, top, color):
        box = left, top, left + block.width, top + block.height
        assert min(box) >= 0
        assert box[2] <= image.width
        assert box[3] <= image.height
        blocks.append((" ".join(block.lines), box))
        draw(block, image, left, top, color)

    monkeypatch.setattr(TextBlock, "draw", record)
    return blocks


@pytest.mark.parametrize("image_format", ["jpeg", "png", "webp"])
@pytest.mark.parametrize(
    ("image_size", "size_without_chart"),
    [((300, 600), (160, 320)), ((1, 1), (320, 320)), ((1000, 10), (320, 3))],
)
def test_render_overlay_uses_requested_format_and_size(
    image_format, image_size, size_without_chart
):
    result = make_result([make_blob(0.5, 0.5, 0.2)], image_size)
    for chart, size in (True, (320, 180)), (False, size_without_chart):
        options = OverlayOptions(format=image_format, size=320, chart=chart)
        overlay = Image.open(
            io.BytesIO(render_overlay(Image.new("RGB", image_size), result, options))
        )
        assert (overlay.format, overlay.size) == (image_format.upper(), size)


@pytest.mark.parametrize("side", [400, 1600])
@pytest.mark.parametrize("exif", ["apply", "ignore"])
def test_render_overlay_follows_exif_rule_and_strips_metadata(side, exif):
    upright = Image.new("RGB", (side, side // 2))
    upright.paste("white", (0, 0, side // 2, side // 2))
    tags = Image.Exif()
    tags.update({274: 6, 315: "The Photographer"})
    stored = upright.transpose(Image.Transpose.ROTATE_90) if exif == "apply" else upright
    image, result = (
        synthetic.encode_image(stored, "JPEG", exif=tags),
        make_result([make_blob(0.75, 0.6, 0.1)], upright.size),
    )
    encoded = render_overlay(
        image, result, NO_CHART.model_copy(update={"format": "png"}), PixelRules(exif=exif)
    )
    pixels = np.asarray(Image.open(io.BytesIO(encoded)))
    rows, columns = np.nonzero((pixels == ORANGE).all(axis=2))
    assert pixels[:, :190].min() > 240
    assert (columns.min(), columns.max(), rows.max()) == pytest.approx((260, 340, 140), abs=8)
    assert b"Photographer" not in encoded


def test_draw_overlay_preserves_input_and_rejects_size_mismatch():
    result, image = make_result([make_blob(0.5, 0.5, 0.2)]), Image.new("RGB", (400, 300))
    assert draw_overlay(image, result, NO_CHART).getbbox()
    assert not image.getbbox()
    with pytest.raises(ImageError, match="400 × 300 pixels, but this one has 200 × 150"):
        draw_overlay(image.reduce(2), result, NO_CHART)


def test_find_regions_merges_overlapping_outlines():
    heatmaps = [make_blob(0.5, 0.5, 0.35), make_blob(0.52, 0.5, 0.33), make_blob(0.4, 0.4, 0.12)]
    outer, inner = find_regions(make_result(heatmaps))
    assert [[concept.name for concept in region.concepts] for region in (outer, inner)] == [
        ["a", "b"],
        ["c"],
    ]
    assert inner.area == pytest.approx(np.pi * (0.12 * GRID_SIZE) ** 2, rel=0.2)
    assert not ((outer.signed_distance > 0) & (inner.signed_distance > 0)).any()


def test_find_regions_removes_specks_and_holes_but_keeps_single_peak():
    heatmap = make_blob(0.35, 0.35, 0.3)
    heatmap[12, 12], heatmap[5, 5] = 1, 0
    (region,) = find_regions(make_result([heatmap]))
    assert region.signed_distance[86, 86] < 0 < region.signed_distance[38, 38]
    (peak_region,) = find_regions(make_result([make_blob(12.5 / 14, 12.5 / 14, 0.01)]))
    assert peak_region.signed_distance[86, 86] > 0


def test_overlay_labels_do_not_overlap(drawn_text):
    heatmaps = [make_blob(0.05, 0.05, 0.1), make_blob(0.05, 0.05, 0.1), make_blob(0.25, 0.05, 0.08)]
    names = ["a rather long name", "another long name", "and a third one"]
    draw_overlay(Image.new("RGB", (400, 300)), make_result(heatmaps, names=names), NO_CHART)
    assert sorted(content for content, _ in drawn_text) == sorted(names)
    for (_, a), (_, b) in combinations(drawn_text, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]


@pytest.mark.parametrize("size", [256, 960])
def test_overlay_draws_full_title_and_omits_logit(drawn_text, size):
    names = ["W" * 100, "полосатая шерсть " * 6, "line\nbreak \x00"]
    summary = f"cat (90%), mainly because of {', '.join(names[:2])} and something else."
    heatmaps = [make_blob(x, 0.5, 0.1) for x in (0.2, 0.5, 0.8)]
    result = make_result(heatmaps, names=names, summary=summary, label="long label " * 40)
    draw_overlay(Image.new("RGB", (400, 300)), result, OverlayOptions(size=size))
    assert drawn_text[0][0].replace(" ", "") == summary.replace(" ", "")
    assert not any("logit" in content for content, _ in drawn_text)


def test_caption_marks_uncertain_and_negative_concepts():
    (concept,) = make_result([make_blob(0.5, 0.5, 0.2)]).concepts
    changes = [
        {"confidence": 0.55},
        {"confidence": 0.55, "model_labelled": True},
        {"contribution": -1},
        {"confidence": 0.1, "description": "an unnamed pattern at the top"},
    ]
    captions = [render._format_caption(concept.model_copy(update=change)) for change in changes]
    assert captions == ["a", "looks like a", "a (counts against)", "an unnamed pattern at the top"]


def test_text_block_warns_only_for_missing_glyphs(monkeypatch, caplog):
    monkeypatch.setattr(text, "_find_system_fonts", list)
    text._warn_missing_glyphs.cache_clear()
    for name in "crème brûlée", "ρίγες", "полосы", "خطوط", "פסים":
        TextBlock.fit(name, 200, 40, 16, bold=True)
    assert not caplog.text
    TextBlock.fit("縞模様", 200, 40, 16)
    assert "CONCEPTSERVE_FONT" in caplog.text
    serif = text._find_dejavu_font(False).replace("Sans", "Serif")
    monkeypatch.setenv("CONCEPTSERVE_FONT", serif)
    assert TextBlock.fit("stripes", 200, 40, 16).font.path == serif


def test_text_block_spells_out_emoji_that_the_font_lacks(caplog):
    text._warn_missing_glyphs.cache_clear()
    names = {
        "🦓 stripes": "[zebra face] stripes",
        "👍🏽 ♥\ufe0f": "[thumbs up sign] ♥",
        "🇫🇷 flag": "FR flag",
    }
    for name, expected in names.items():
        assert TextBlock.fit(name, 400, 40, 16, bold=True).lines == (expected,)
    assert not caplog.text


def test_only_result_plot_shows_patches_of_unnamed_concepts(discovered_bundle):
    explainer = Explainer.load(discovered_bundle, model=toy.Planted(), engine="torch")
    image = synthetic.make_patched_image(3, ["blue"])[0]
    result = explainer.explain(image, heatmaps=True)
    unnamed = {concept.id for concept in discovered_bundle.manifest.concepts if concept.unnamed}
    assert set() < find_default_patches(explainer.example_finder, result).keys() <= unnamed

    def count_blue_chart_pixels(overlay):
        return (np.asarray(overlay)[:, 560:].astype(int) @ [-1, -1, 1] > 200).sum()

    assert count_blue_chart_pixels(result.plot()) > 100
    assert count_blue_chart_pixels(draw_overlay(image, result, OverlayOptions())) == 0
