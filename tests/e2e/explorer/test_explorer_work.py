"""The explorer's uploads, audits, jobs and notes in Chromium."""

import csv
import re
import shutil
import signal
import time
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urljoin

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image
from playwright.sync_api import expect

import synthetic
import toy
from browser import (
    find_serious_violations,
    launch_chromium,
    load_held_out,
    move_mouse_to,
    open_page,
    read_chart_traces,
    wait_until_idle,
)
from conceptserve import Explainer
from conceptserve.bundle.gallery import Gallery
from conceptserve.bundle.storage import open_bundle
from explorer_thread import run_explorer_in_thread
from helpers import SUPPORT
from image_report import read_contributions, read_mark_box, read_preview, upload_image
from processes import Explorer, wait_until

pytestmark = pytest.mark.slow

TOY = "--model", "toy:Planted", "--engine", "torch"
BLOCKING_FSYNC_CODE = "import os, time; os.fsync = lambda file: time.sleep(300)"


@pytest.fixture(scope="module")
def site(discovered_bundle, tmp_path_factory):
    """The audit set has three blue and three red `cold` images, and one invalid file."""
    root = tmp_path_factory.mktemp("work")
    bundle = open_bundle(shutil.copytree(discovered_bundle.path, root / "toy"))
    lines = ["file,label", "junk.png,cold"]
    for seed, color in enumerate(["blue"] * 3 + ["red"] * 3):
        synthetic.save_image(
            synthetic.make_patched_image(seed, [color])[0], root / "photos" / f"{seed}.png"
        )
        lines.append(f"{seed}.png,cold")
    (root / "photos/junk.png").write_bytes(b"junk")
    (root / "tables").mkdir()
    (root / "tables/audit.csv").write_text("\n".join(lines))
    with Explorer(bundle.path, *TOY, cwd=SUPPORT) as server, launch_chromium() as browser:
        ids = {concept.name: concept.id for concept in bundle.manifest.concepts}
        yield SimpleNamespace(server=server, browser=browser, root=root, bundle=bundle, ids=ids)


@pytest.fixture
def visit(site):
    (page := open_page(site.browser)).set_viewport_size({"width": 1280, "height": 720})

    def visit(state=""):
        page.goto(f"{site.server.page}#{state}")
        wait_until_idle(page)
        return page

    yield visit
    page.close()
    site.server.http.delete(f"{site.server.url}api/job/report")
    (site.root / "toy.notes.json").unlink(missing_ok=True)
    assert [error for error in page.errors if "Failed to load resource" not in error] == []


def save_external_edit(site, page, concept, field, value):
    """Save a note as another tab would, then dispatch `focus` so that `page` reloads the notes."""
    body = {"field": field, "value": value, "was": type(value)()}
    url = f"{site.server.url}api/notes/concepts/{site.ids[concept]}"
    site.server.http.post(url, json=body).raise_for_status()
    page.evaluate("dispatchEvent(new Event('focus'))")


def press_button(page, name, within="body"):
    page.locator(within).get_by_role("button", name=name, exact=True).press("Enter")


def test_upload_result_matches_published_bundle(visit, site):
    page, (image, mask) = visit("tab=photo"), synthetic.make_patched_image(500, ["blue"], (160, 96))
    upload_image(page, synthetic.encode_image(image, "TIFF"))
    preview, heatmap = read_preview(page)
    assert preview[np.unravel_index(heatmap.argmax(), heatmap.shape)][2] > 200
    expected_box = np.array(Image.fromarray(mask).getbbox()) / (160, 96, 160, 96)
    np.testing.assert_allclose(read_mark_box(page), expected_box, atol=0.08)
    assert find_serious_violations(page) == []

    top = (
        Explainer.load(site.root / "toy", model=toy.Planted(), engine="torch")
        .explain(image)
        .concepts[0]
    )
    assert next(iter(read_contributions(page))) == (top.description or top.name)
    top_concept = top.name
    save_external_edit(site, page, top_concept, "merged_into", site.ids["green"])
    save_external_edit(site, page, "red", "hidden", True)
    save_external_edit(site, page, "green", "name", "sky")
    expect(page.locator(".contribution-list .name").first).to_have_text("sky")
    expect(page.locator("#open-bundle")).to_have_text("toy3 unpublished edits")
    press_button(page, "3 unpublished edits")
    expect(page.locator(".changes")).to_contain_text(f"{top_concept} is merged into sky")
    page.get_by_label("New bundle").fill(f'"{site.root / "published"}" ')
    page.keyboard.press("Enter")
    expect(page.locator("dialog .status")).to_contain_text("Publishing is done")
    assert find_serious_violations(page) == []
    page.keyboard.press("Escape")

    explainer = Explainer.load(site.root / "published", model=toy.Planted(), engine="torch")
    result = explainer.explain(image)
    expect(page.locator(".photo-summary")).to_have_text(result.summary)
    assert read_contributions(page)["sky"] == f"{result.concepts[0].contribution:+.1f}"
    page.get_by_role("link", name="Open the new bundle").press("Enter")
    expect(page.locator("#open-bundle .name")).to_have_text("published")
    expect(page.locator("#open-bundle .chip:not(.warning)")).to_be_hidden()


def test_publish_shows_progress_and_separates_published_edits(visit, site):
    page, out = visit(), site.root / "first"
    save_external_edit(site, page, "red", "name", "crimson")
    press_button(page, "Publish…")
    page.get_by_label("New bundle").fill(str(out))
    with FileLock(site.root / ".toy.notes.json.lock"):  # The job blocks on this lock.
        page.keyboard.press("Enter")
        expect(page.locator("dialog progress")).to_be_visible()
        page.reload()
        expect(page.locator("#job-bar")).to_contain_text("Publishing is running")
    expect(page.locator("#job-bar")).to_contain_text(f"Publishing is done, and wrote {out}")
    expect(page.locator("#open-bundle .chip:not(.warning)")).to_be_hidden()

    save_external_edit(site, page, "blue", "name", "sky")
    press_button(page, "1 unpublished edit")
    expect(page.get_by_label("Edits to publish")).to_have_text("blue becomes sky")
    expect(page.get_by_label("Already published")).to_have_text("red becomes crimson")
    expect(page.locator("dialog .status")).to_be_empty()
    expect(page.get_by_label("New bundle")).not_to_have_value(str(out))
    page.keyboard.press("Escape")
    shutil.rmtree(out)
    page.reload()
    expect(page.locator("#open-bundle .chip:not(.warning)")).to_have_text("2 unpublished edits")


def test_bake_failure_is_reported_with_settings_after_dialog_closes(visit, site):
    page, out = visit(), site.root / "again"
    press_button(page, "Bake again…")
    silhouettes = Gallery.from_bundle(site.bundle).index.silhouettes
    assert read_chart_traces(page, "dialog")[0]["y"] == list(silhouettes.values())
    move_mouse_to(page, page.locator("dialog .point").nth(1), click=True)
    page.get_by_label("New bundle").fill(str(out))
    for invalid_value, message in (("15, x", "use whole numbers only"), ("1", "give 2 or more")):
        (scales := page.get_by_label("Segments a photo")).fill(invalid_value)
        press_button(page, "Bake")
        expect(error := page.locator("dialog .error")).to_have_text(f"Segments a photo: {message}.")
        expect(scales).to_be_focused()
    expect(error).to_be_in_viewport(ratio=0.9)
    assert find_serious_violations(page) == []
    scales.fill("15")
    for invalid_path, message in (
        (site.bundle.path / "gallery/new", "is inside the bundle"),
        (site.root / "tables/audit.csv/new", "is not a writable directory"),
    ):
        page.get_by_label("New bundle").fill(str(invalid_path))
        press_button(page, "Bake")
        expect(error).to_contain_text(re.compile(f"^New bundle: .*{message}"))
    assert site.server.http.get(f"{site.server.url}api/job").json() is None
    page.get_by_label("New bundle").fill(str(out))
    page.get_by_label("Layer").fill("no such layer")
    page.keyboard.press("Enter")
    page.keyboard.press("Escape")
    expect(page.locator("#job-bar .error")).to_contain_text("is not a layer")

    page.reload()
    press_button(page, "Change the settings")
    expect(page.get_by_label("Layer")).to_have_value("no such layer")
    expect(page.locator("dialog .error")).to_contain_text("is not a layer")
    page.get_by_label("Layer").fill("")
    (method := page.locator("[name='discovery.method']")).select_option("crops")
    press_button(page, "Bake")
    press_button(page, "Cancel", "dialog")
    expect(page.locator("dialog .status")).to_contain_text("Nothing was written")
    assert not [*site.root.glob(".*/"), *site.root.glob("again")]

    method.select_option("dictionary")
    image_directory = site.bundle.recipe.classes[0]
    files = [
        path.relative_to(image_directory) for path in sorted(Path(image_directory).glob("*/*"))
    ]
    table = site.root / "tables/classes.csv"
    table.write_text("\n".join(["file,label", *(f"{file},{file.parent}" for file in files)]))
    page.get_by_label("Class folders or tables").fill(str(table))
    page.locator("dialog [name=images]").fill(image_directory)
    press_button(page, "Bake")
    expect(page.get_by_role("link", name="Open the new bundle")).to_be_visible()
    index = Gallery.from_bundle(open_bundle(out)).index
    assert (len(index.photos), len(set(index.groups.values()))) == (len(files), 3)
    page.keyboard.press("Escape")
    press_button(page, "Dismiss")
    expect(page.locator("#job-bar")).to_be_hidden()


def test_bake_lists_lost_concepts_under_their_current_names(visit, site):
    page, discovered = visit(), next(name for name in site.ids if "#" in name)
    save_external_edit(site, page, discovered, "text", "my note")
    save_external_edit(site, page, "green", "name", "lawn")
    press_button(page, "Bake again…")
    expect(page.locator(".pending-edits")).to_contain_text("will not serve your 1 edit")
    patches = shutil.copytree(site.bundle.recipe.concepts[0].path, site.root / "patches")
    names = next(patches.glob("*.txt"))
    names.write_text(names.read_text().replace("green", "emerald"))
    page.get_by_label("Concept data sets").fill(str(patches))
    page.locator("[name='discovery.method']").select_option("off")
    page.get_by_label("New bundle").fill(str(site.root / "smaller"))
    press_button(page, "Bake")
    omissions = page.get_by_label("Not carried over")
    expect(omissions).to_contain_text("'lawn': no source of this bake has them")
    expect(omissions).to_contain_text(f"'{discovered}', with the note “my note”")
    expect(omissions).not_to_contain_text("green")
    page.keyboard.press("Escape")
    expect(page.locator("#job-bar .warning")).to_contain_text("not carried over")
    page.get_by_role("link", name="Open the new bundle").click()
    press_button(page, "2 notes not carried over")
    expect(omissions).to_contain_text("my note")


def test_unmerge_undoes_chain_and_duplicate_name_is_rejected_at_once(visit, site):
    page = visit(f"concept={site.ids['green']}")
    save_external_edit(site, page, "red", "merged_into", site.ids["green"])
    save_external_edit(site, page, "green", "merged_into", site.ids["blue"])
    press_button(page, "Unmerge")
    press_button(page, "1 unpublished edit")
    expect(page.get_by_label("Edits to publish")).to_have_text("red is merged into green")
    page.keyboard.press("Escape")

    (name := page.get_by_label("The concept's name")).fill("blue")
    expect(page.locator("#toast")).to_contain_text("Another concept is named 'blue'")
    expect(page.locator("#open-bundle")).to_contain_text("1 note not saved")
    name.fill("bluegrass")
    expect(page.locator("#open-bundle")).to_have_text("toy2 unpublished edits")


def test_audit_retains_form_and_skipped_images_and_applies_edits(visit, site):
    page, table = visit("tab=audit"), str(site.root / "tables/audit.csv")
    page.get_by_label("A table's photos").fill(str(site.root / "photos"))
    (dataset_input := page.get_by_label("Held-out photos", exact=True)).fill(table[:-4])
    page.keyboard.press("Enter")
    expect(page.locator("#centre .error")).to_contain_text("Held-out photos: ")
    page.keyboard.press("End")
    for name in site.ids.keys() - {"red", "green", "blue"}:
        save_external_edit(site, page, name, "hidden", True)
    save_external_edit(site, page, "red", "name", "crimson")
    expect(page.locator("#open-bundle")).to_contain_text(f"{len(site.ids) - 2} unpublished")
    wait_until_idle(page)
    page.keyboard.type(".csv")
    expect(dataset_input).to_have_value(table)
    page.keyboard.press("Enter")
    confusions = page.locator("[data-kind=confusion]")
    expect(confusions).to_contain_text("crimson")
    press_button(page, "Show 3 photos", "[data-kind=confusion]")
    expect(confusions.locator(".picture")).to_have_count(3)
    press_button(page, "Check the labels")
    expect(page.locator("#job-bar")).to_contain_text("The label check is done")
    expect(page.get_by_role("button", name="Check the labels")).to_have_count(0)
    assert find_serious_violations(page) == []

    body = {"field": "name", "value": "scarlet", "was": "crimson"}
    site.server.http.post(f"{site.server.url}api/notes/concepts/{site.ids['red']}", json=body)
    page.reload()
    expect(confusions).to_contain_text("scarlet")
    expect(confusions).not_to_contain_text("crimson")
    expect(page.locator(".skipped li")).to_contain_text("junk.png")

    save_external_edit(site, page, "red", "merged_into", site.ids["green"])
    expect(page.locator(".audit-report")).to_contain_text("changes its findings")
    expect(confusions).to_be_hidden()
    press_button(page, "Audit again")
    expect(confusions).to_contain_text("green")
    expect(confusions).to_be_visible()


def test_shortcut_is_found_repaired_and_compared(site, bake_toy, tmp_path):
    """The model takes a green patch for `warm`. A third of the `cold` images have one."""
    patterns = {
        "warm": [["red", "green"], ["red", "green"], ["red"]],
        "cold": [["blue"], ["blue"], ["blue", "green"]],
    }
    for seed, (name, label, index) in enumerate(
        product(("fit", "test"), patterns, range(30)), 3000
    ):
        image, _ = synthetic.make_patched_image(seed, patterns[label][index % 3])
        synthetic.save_image(image, tmp_path / name / label / f"{index}.png")
    bundle = bake_toy(toy.Biased(), out=tmp_path / "biased")

    def find_correct_files(path):
        files = sorted(tmp_path.glob("test/*/*"))
        results = Explainer.load(path, model=toy.Biased(), engine="torch").explain(files)
        rows = zip(files, results, strict=True)
        return {str(file) for file, r in rows if r.predictions[0].label == file.parent.name}

    with run_explorer_in_thread(bundle.path, "toy:Biased") as url, open_page(site.browser) as page:
        page.goto(url)
        load_held_out(page, tmp_path / "test")
        before = find_correct_files(bundle.path)
        expect(page.locator("#centre h2")).to_contain_text(f"gets {len(before)} of 60 held-out")
        expect(finding := page.locator("#main-findings article").first).to_contain_text("green")
        expect(finding).to_be_in_viewport(ratio=1)
        assert find_serious_violations(page) == []
        finding.get_by_role("button", name="Repair…").click()
        expect(page.get_by_role("checkbox", name="green")).to_be_checked()
        page.get_by_label("Photos to fit on").fill(str(tmp_path / "fit"))
        page.get_by_label("New bundle").fill(str(tmp_path / "repaired"))
        press_button(page, "Repair", "dialog")
        expect(page.locator("dialog .repair-report")).to_contain_text("cold, with green")
        page.get_by_role("link", name="Open the new bundle").click()

        expect(page.locator("#open-bundle .name")).to_have_text("repaired")
        after = find_correct_files(tmp_path / "repaired")
        assert len(after) > len(before)
        expect(
            page.locator(".accuracy-changes tr", has_text="All photos").locator(".number")
        ).to_have_text(["60", f"{len(before) / 60:.0%}", f"{len(after) / 60:.0%}"])
        with page.expect_download() as download:
            press_button(page, "Save as CSV: Fixed")
        rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
        assert {row["file"] for row in rows} == after - before
        press_button(page, "Overview")
        expect(page.locator(".repaired")).to_contain_text("green")
        expect(page.locator("#main-findings")).to_contain_text("No shortcut was found")

        # A repair from a concept that the model does not rely on is refused, with its cause.
        page.goto(f"{page.url.partition('#')[0]}#concept={site.ids['green']}")
        press_button(page, "Repair…", "#concept")
        page.get_by_label("Photos to fit on").fill(str(tmp_path / "test"))
        page.get_by_label("New bundle").fill(str(tmp_path / "again"))
        press_button(page, "Repair", "dialog")
        expect(page.locator("dialog .repair-report")).to_contain_text("Nothing was written")
        assert not (tmp_path / "again").exists()
        assert page.errors == []


def test_failed_note_save_is_retried(visit, site):
    page = visit(f"concept={site.ids['blue']}")
    page.route("**/api/notes/concepts/*", lambda route: route.abort())
    page.get_by_label("The concept's name").fill("sky")
    expect(page.locator("#open-bundle")).to_contain_text("1 note not saved")
    page.unroute("**/api/notes/concepts/*")
    expect(page.locator("#open-bundle")).to_have_text("toy1 unpublished edit")
    assert '"sky"' in (site.root / "toy.notes.json").read_text()


def test_sigint_during_publish_is_reported_and_leaves_no_directory(site, tmp_path):
    bundle = shutil.copytree(site.bundle.path, tmp_path / "toy")
    (tmp_path / "sitecustomize.py").write_text(BLOCKING_FSYNC_CODE)
    with Explorer(bundle, env={"PYTHONPATH": tmp_path}) as server, open_page(site.browser) as page:
        server.http.post(f"{server.url}api/job/publish", json={"out": str(tmp_path / "new")})
        wait_until(lambda: any(tmp_path.glob(".*/**/arrays.safetensors")))
        page.goto(server.page)
        expect(page.locator("#job-bar")).to_contain_text("Publishing is running")
        for _ in range(2):
            server.process.send_signal(signal.SIGINT)
            time.sleep(0.01)
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.output
        expect(page.locator("#job-bar .error")).to_contain_text("Publishing was interrupted")
        expect(page.locator("#job-bar :is(progress, button)")).to_have_count(0)
    assert not [*tmp_path.glob(".*"), *tmp_path.glob("new")]


def test_published_bundle_opens_with_its_notes_after_restart_and_rename(site, tmp_path):
    bundle = shutil.copytree(site.bundle.path, tmp_path / "project/toy")
    with open_page(site.browser) as page:
        with run_explorer_in_thread(bundle) as url:
            page.goto(f"{url}#concept={site.ids['blue']}")
            page.get_by_label("The cluster's name").fill("cool colours")
            page.get_by_label("A note on the concept").fill("seen in cold")
            press_button(page, "Publish…")
            page.get_by_label("New bundle").fill(str(bundle.with_name("new")))
            page.keyboard.press("Enter")
            bookmark = page.get_by_role("link", name="Open the new bundle").get_attribute("href")
            page.keyboard.press("Escape")
            page.get_by_label("A note on the concept").fill("only in the parent")
            wait_until(lambda: "only in" in bundle.with_suffix(".notes.json").read_text())
        project = bundle.parent.rename(tmp_path / "renamed")
        with run_explorer_in_thread(project / "toy") as url:
            page.goto(urljoin(url, f"{bookmark}?token=t#concept={site.ids['blue']}"))
            expect(page.get_by_label("The cluster's name")).to_have_value("cool colours")
            expect(page.get_by_label("A note on the concept")).to_have_value("seen in cold")
            for name in ("toy", "new"):
                press_button(page, "Open another bundle")
                press_button(page, str(project / name))
                expect(page.locator("#open-bundle .name")).to_have_text(name)
