"""Playwright helpers for the image explainer, which the service's page and the explorer share."""

import io
from base64 import b64decode

import numpy as np
from PIL import Image
from playwright.sync_api import expect


def upload_image(page, data, name="photo"):
    """Upload `data`, and wait for the result or the error."""
    page.set_input_files("input[type=file]", {"name": name, "mimeType": "", "buffer": data})
    expect(page.locator(".photo-explainer[aria-busy]")).to_have_count(0)


def read_contributions(page):
    """Return each contribution's displayed value, keyed by its name."""
    contribution_list = page.locator(".contribution-list")
    names, values = (
        contribution_list.locator(part).all_text_contents() for part in (".name", ".number")
    )
    return dict(zip(names, values, strict=True))


def read_preview(page):
    """Return the preview's RGB pixels and the heatmap's alpha channel, at the heatmap's size."""
    script = """() => {
      const [photo, heat] = document.querySelectorAll(".marked-photo > :is(img, canvas)");
      const copy = Object.assign(document.createElement("canvas"), {
        width: heat.width, height: heat.height });
      copy.getContext("2d").drawImage(photo, 0, 0, heat.width, heat.height);
      return [copy, heat].map((each) => each.toDataURL().split(",")[1]);
    }"""
    preview, heatmap = (
        np.asarray(Image.open(io.BytesIO(b64decode(encoded)))) for encoded in page.evaluate(script)
    )
    return preview[..., :3].astype(int), heatmap[..., 3]


def read_mark_box(page):
    """Return the first box's (left, top, right, bottom) as fractions of the displayed image."""
    frame, box = (
        page.locator(selector).first.bounding_box() for selector in (".marked-photo", ".mark-box")
    )
    start = np.array([box["x"] - frame["x"], box["y"] - frame["y"]])
    corners = np.array([start, np.add(start, (box["width"], box["height"]))])
    return (corners / (frame["width"], frame["height"])).ravel()
