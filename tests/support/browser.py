"""Playwright helpers: Chromium pages that record errors, and readers for the explorer's charts."""

import os
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from helpers import REPOSITORY, require_program

AXE_SCRIPT_PATH = REPOSITORY / "node_modules/axe-core/axe.min.js"


@contextmanager
def launch_chromium():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_program("chromium"))


def open_page(browser):
    page = browser.new_page(viewport={"width": 1280, "height": 720})
    page.errors = []
    page.on("pageerror", lambda error: page.errors.append(str(error)))

    def record_error(message):
        if message.type == "error":
            page.errors.append(f"{message.text} {message.location['url']}")

    page.on("console", record_error)
    return page


def wait_until_idle(page):
    page.evaluate("() => new Promise((done) => setTimeout(done, 30))")
    expect(page.locator("#tabs button").first).to_be_visible()
    expect(page.locator("[aria-busy]")).to_have_count(0)


def load_held_out(page, path, image_directory=""):
    """Load held-out images through the explorer's dialog, and wait until the page shows them."""
    page.locator("#image-sets .link").click()
    page.locator("dialog [name=path]").fill(str(path))
    page.locator("dialog [name=images]").fill(str(image_directory))
    with page.expect_event("load"):
        page.keyboard.press("Enter")
    expect(page.locator("#image-sets [aria-pressed=true]")).to_contain_text("Held-out")
    wait_until_idle(page)


def find_serious_violations(page):
    """Return (rule id, HTML, summary) for each serious or critical axe-core violation."""
    if not AXE_SCRIPT_PATH.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("axe-core is missing: run npm ci")
    if not page.evaluate("'axe' in window"):
        page.evaluate(AXE_SCRIPT_PATH.read_text())
    violations = page.evaluate(
        "axe.run({resultTypes: ['violations']}).then((all) => all.violations)"
    )
    return [
        (violation["id"], node["html"][:200], node["failureSummary"])
        for violation in violations
        if violation["impact"] in ("serious", "critical")
        for node in violation["nodes"]
    ]


def find_clipped_text(page, selector):
    """Return the text of each `selector` match that is clipped or overflows its panel."""
    script = """(all) => all.filter((node) => {
      const [box, panel] = [node, node.closest("main, aside, body")].map(
        (each) => each.getBoundingClientRect());
      return node.scrollWidth > node.clientWidth + 1 || box.right > panel.right + 1;
    }).map((node) => node.textContent || node.ariaLabel)"""
    return page.locator(selector).evaluate_all(script)


def press_tab_until_focused(page, target, max_presses):
    """Press Tab until `target` has the focus. Fail after `max_presses` presses."""
    visited_elements = []
    while not target.evaluate("(node) => node === document.activeElement"):
        assert len(visited_elements) < max_presses, f"Tab went through {visited_elements}"
        page.keyboard.press("Tab")
        visited_elements.append(page.evaluate("document.activeElement.outerHTML.slice(0, 80)"))


def read_chart_traces(page, region):
    wait_until_idle(page)
    return page.locator(f"{region} .js-plotly-plot").first.evaluate("chart => chart.data")


def move_mouse_to(page, locator, click=False):
    """Move the mouse by coordinates, because Plotly's overlay intercepts pointer events."""
    box = locator.bounding_box()
    center = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.move(*center, steps=2)
    page.wait_for_timeout(120)  # Plotly throttles hover events to one per 50 ms.
    if click:
        page.mouse.click(*center)


def parse_number(text):
    return float(text.replace("−", "-").strip("≈ %"))


def read_ranked_rows(locator):
    """Return the (name, value) rows of a ranked list."""
    names, values = (locator.locator(part).all_text_contents() for part in (".name", ".number"))
    return list(zip(names, map(parse_number, values), strict=True))
