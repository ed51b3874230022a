"""The page at /, in a real browser."""

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from playwright.sync_api import expect

import synthetic
from browser import find_serious_violations, launch_chromium, open_page
from helpers import SUPPORT
from image_report import read_contributions, read_mark_box, read_preview, upload_image
from processes import Gateway

CAT = synthetic.IMAGE_PATHS[0]
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    (page := open_page(browser)).set_viewport_size({"width": 1280, "height": 720})
    yield page
    page.close()
    assert [error for error in page.errors if "status of 40" not in error] == []


@pytest.fixture(scope="module")
def secured_server(bake_toy):
    bundle = bake_toy(names={"rename": {"red": MARKUP}})
    flags = "--model", "toy:Planted", "--engine", "torch", "--api-keys", "secret", "--examples"
    with Gateway(bundle.path, *flags, cwd=SUPPORT) as server:
        yield server


def enter_key(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")


@pytest.fixture
def toy_page(page, secured_server):
    page.goto(secured_server.url)
    enter_key(page, "secret")
    expect(page.locator("#about")).to_contain_text("Planted")
    return page


def drop_file(page, data):
    page.evaluate(
        """bytes => {
          const dataTransfer = new DataTransfer();
          dataTransfer.items.add(new File([new Uint8Array(bytes)], "photo"));
          document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }""",
        list(data),
    )


def test_page_explains_image_and_changes_target_by_keyboard(page, embedded, explainer):
    result, summary = explainer.explain(CAT), page.locator(".photo-summary")
    page.goto(embedded.url)
    expect(page.locator("#about")).not_to_be_empty()
    upload_image(page, CAT.read_bytes())
    expect(summary).to_have_text(result.summary)
    expect(page.locator(".novelty")).to_contain_text(
        f"Familiar: it is more unusual than {result.novelty.score:.0%}"
    )
    rows = list(read_contributions(page).items())
    listed = [concept for concept in result.concepts if abs(concept.contribution) >= 0.05]
    names = [name.rstrip("*") for name, _ in rows if name != "other concepts"]
    assert names == [*(c.description or c.name for c in listed), "unexplained"]
    assert rows[0][1] == f"{result.concepts[0].contribution:+.1f}"
    assert find_serious_violations(page) == []

    page.locator(".contribution-list button").last.focus()
    size = np.tile([result.image.width, result.image.height], 2)
    np.testing.assert_allclose(read_mark_box(page), listed[-1].box / size, atol=0.005)
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(summary).to_have_text(explainer.explain(CAT, target=result.predictions[1].index).summary)
    expect(page.locator(".prediction-list button").nth(1)).to_be_focused()
    page.get_by_label("and not").fill("zebra")
    page.keyboard.press("Enter")
    expect(summary).to_contain_text("rather than zebra")

    page.set_viewport_size({"width": 360, "height": 700})
    assert summary.bounding_box()["width"] > 300
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_page_shows_error_in_viewport_and_clears_previous_result(page, embedded):
    page.goto(embedded.url)
    expect(page.locator("#about")).not_to_be_empty()
    upload_image(page, CAT.read_bytes())
    page.get_by_text("TCAV", exact=True).click()
    page.get_by_label("and not").fill("zebraa")
    page.keyboard.press("Enter")
    expect(error := page.locator(".error:visible")).to_contain_text("'zebra'")
    expect(error).to_be_in_viewport(ratio=0.9)
    expect(page.get_by_label("and not")).to_have_value("zebraa")
    for name, message in (
        ("spaniel", "'Welsh springer spaniel' or 'cocker spaniel'?"),
        ("crane", "index:134 (next to 'bittern' and 'limpkin') or index:517"),
    ):
        page.get_by_label("and not").fill(name)
        page.keyboard.press("Enter")
        expect(error).to_contain_text(message)

    page.mouse.wheel(0, 2000)
    drop_file(page, b"junk")
    expect(error).to_contain_text("not an image")
    expect(error).to_be_in_viewport(ratio=0.9)
    expect(page.locator(".photo-summary, .marked-photo, .bar-row")).to_have_count(0)


@pytest.mark.slow
def test_page_reports_invalid_key_and_escapes_names(page, secured_server):
    page.goto(secured_server.url)
    expect(page.get_by_label("API key")).to_be_visible()
    expect(page.locator("#error")).to_be_hidden()
    for invalid_key in ("guess", "ключ"):
        enter_key(page, invalid_key)
        expect(page.locator("#error")).to_have_text("The server does not accept that key.")
    assert find_serious_violations(page) == []
    # An image that is dropped before the key is entered is explained afterwards.
    drop_file(page, synthetic.encode_image(synthetic.make_patched_image(500, ["red"])[0]))
    expect(page.locator(".photo-status .error")).to_have_count(1)
    enter_key(page, "secret")
    expect(page.locator(".contribution-list .name").first).to_have_text(MARKUP)
    expect(page.locator(".error:visible")).to_have_count(0)
    expect(page.locator("img:not([src^='data:'])")).to_have_count(1)
    patches = page.locator(".contribution-list button").first.locator("img")
    expect(patches).to_have_count(3)
    assert patches.last.evaluate("(img) => img.decode().then(() => img.naturalWidth)") > 0
    expect(page.locator(".similar-images p")).to_have_text(["warm"] * 3)


@pytest.mark.parametrize("image_format", ["TIFF", "HEIF", "WEBP"])
@pytest.mark.slow
def test_page_overlay_aligns_with_concept_in_tiff_heif_and_rotated_webp(toy_page, image_format):
    pillow_heif.register_heif_opener()  # To write the file.
    upright, mask = synthetic.make_patched_image(500, ["blue"], (160, 96))
    image, exif = Image.fromarray(upright), Image.Exif()
    if image_format == "WEBP":
        image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
    upload_image(toy_page, synthetic.encode_image(image, image_format, exif=exif.tobytes()))
    preview, heatmap = read_preview(toy_page)
    assert preview.shape[:2] == (360, 600)
    red, green, blue = preview[np.unravel_index(heatmap.argmax(), heatmap.shape)]
    assert blue > 200 > 60 > max(red, green)
    expected_box = np.array(Image.fromarray(mask).getbbox()) / (160, 96, 160, 96)
    np.testing.assert_allclose(read_mark_box(toy_page), expected_box, atol=0.08)


def test_page_upload_increments_metrics_once(toy_page, secured_server):
    names = "conceptserve_images_total", "conceptserve_novelty_total"
    before = [secured_server.metric(name) for name in names]
    upload_image(toy_page, synthetic.encode_image(synthetic.make_patched_image(501, ["red"])[0]))
    expect(toy_page.locator(".marked-photo img")).to_be_visible()
    assert [secured_server.metric(name) - 1 for name in names] == before


@pytest.mark.slow
def test_page_omits_concepts_with_zero_contribution(toy_page):
    upload_image(
        toy_page, synthetic.encode_image(synthetic.make_patched_image(500, ["red", "blue"])[0])
    )
    expect(toy_page.locator(".mark-box")).to_have_count(2)
    expect(toy_page.locator(".no-reason")).to_have_count(0)
    # This class has zero weights, so both colors are detected with zero contribution.
    toy_page.get_by_role("button", name="neither").click()
    expect(toy_page.locator(".no-reason")).to_have_text("No known concept explains this.")
    expect(toy_page.locator(".mark-box")).to_have_count(0)
    assert read_contributions(toy_page) == {"unexplained": "+0.0"}
