"""Each explorer view in Chromium, compared with the bundle's arrays and the served results."""

import csv
import re
import shutil
from collections import Counter
from functools import cache
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

import conceptserve
import synthetic
import task_models
import toy
from browser import (
    find_clipped_text,
    find_serious_violations,
    launch_chromium,
    load_held_out,
    move_mouse_to,
    open_page,
    press_tab_until_focused,
    read_chart_traces,
    read_ranked_rows,
    wait_until_idle,
)
from conceptserve import Explainer
from conceptserve.analysis.inspection import inspect_bundle
from conceptserve.bundle.gallery import Gallery
from conceptserve.bundle.storage import open_bundle
from conceptserve.core.options import Runtime
from conceptserve.core.progress import QuietProgress
from conceptserve.explorer.queries import phrase_search
from conceptserve.sources.labeller.vocabulary import DEFAULT_LABELLER
from explorer_thread import run_explorer_in_thread
from generated import write_generated_bundle
from helpers import FIXTURES, SUPPORT
from processes import Explorer, wait_until

TOY = "--model", "toy:Planted", "--engine", "torch"
MARKUP = "<img src=x onerror=alert(1)>"
WARM, COLD, NEITHER = range(3)
TWELVE_CLASSES = ",".join(map(str, range(12)))


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def site(bake_toy, tmp_path_factory):
    """In both sets, four `cold` images are red and two `warm` ones gray, so six are wrong."""
    root = tmp_path_factory.mktemp("explored")
    for label, color_lists in (
        ("warm", [["red", "green"]] * 16 + [[]] * 2),
        ("cold", [["blue"]] * 14 + [["red"]] * 4),
    ):
        for seed, colors in enumerate(color_lists):
            for directory, offset in (("classes", 200), ("held-out", 700)):
                image = synthetic.make_patched_image(offset + seed, colors)[0]
                synthetic.save_image(image, root / directory / label / f"{seed}.png")
    settings = {
        "classes": root / "classes",
        "discover": True,
        "discovery": {"concepts": 4, "names": False},
    }
    bundle = bake_toy(**settings, out=root / "toy")
    with Explorer(bundle.path, *TOY, "--test", root / "held-out", cwd=SUPPORT) as server:
        wait_until(lambda: server.http.get(f"{server.url}api/job").json()["state"] != "running")
        model = server.http.get(f"{server.url}api/model").json()
        server.url = server.origin + model["training"]["url"]
        server.page = f"{server.url}?token={server.token}"
        ids = {concept.name: concept.id for concept in bundle.manifest.concepts}
        explainer = Explainer.load(bundle, model=toy.Planted(), engine="torch")
        gallery = Gallery.from_bundle(bundle)
        yield SimpleNamespace(
            server=server,
            held_out_url=f"{server.origin}{model['held_out']['url']}?token={server.token}",
            root=root,
            bundle=bundle,
            gallery=gallery,
            ids=ids,
            image_indices={image.file: index for index, image in enumerate(gallery.index.photos)},
            explain=lambda file, directory="classes", **options: explainer.explain(
                root / directory / file, **options
            ),
        )


@pytest.fixture(scope="module")
def large_site(tmp_path_factory):
    """Twelve ImageNet classes of 100 images each, with errors spread over many other classes."""
    bundle = write_generated_bundle(tmp_path_factory.mktemp("large") / "bundle", 150, 12, 100)
    with run_explorer_in_thread(bundle.path) as url:
        yield SimpleNamespace(
            url=url, bundle=bundle, images=Gallery.from_bundle(bundle).index.photos
        )


@pytest.fixture
def visit(browser, site):
    pages = []

    def visit(state="", url=site.server.page):
        pages.append(page := open_page(browser))
        page.goto(f"{url}#{state}")
        wait_until_idle(page)
        return page

    yield visit
    errors = [error for page in pages for error in page.errors]
    for page in pages:
        page.close()
    (site.root / "toy.notes.json").unlink(missing_ok=True)
    assert errors == []


def get_stored_measure(site, label, name, measure):
    column = site.bundle.concept_indices[site.ids[name]]
    return pytest.approx(getattr(site.bundle.arrays.tcav, measure)[label, column], abs=0.006)


def compute_mean_contributions(results):
    sums = Counter()
    for result in results:
        sums.update(
            {concept.name: concept.contribution / len(results) for concept in result.concepts}
        )
    return sums


def assert_matches_served(listed, served, tolerance=0.012):
    """Assert that `listed` matches `served`, and omits no concept of larger magnitude."""
    concepts = {name: value for name, value in listed if name in served}
    assert concepts == pytest.approx({name: served[name] for name in concepts}, abs=tolerance)
    min_magnitude = min(map(abs, concepts.values()))
    assert all(abs(served[name]) <= min_magnitude + tolerance for name in served.keys() - concepts)


def run_search(page, text):
    page.get_by_label("Search", exact=True).fill(text)
    return page.locator("#found .name").all_text_contents()


def test_overview_findings_link_to_evidence(visit, site):
    page = visit()
    expect(page.locator("#image-sets [aria-pressed=true]")).to_have_text("Training photos")
    expect(page.locator(".held-out-prompt")).to_contain_text("Test it on held-out photos")
    for tab in ("Overview", "One class", "Class map"):
        page.get_by_role("button", name=tab).click()
        wait_until_idle(page)
        assert not re.search(r"\d%|weakest", page.inner_text("#panels"))
    page.get_by_role("button", name="Overview").click()
    page.get_by_role("button", name="Held-out photos", exact=True).click()
    expect(page.locator("#centre h2")).to_contain_text("gets 30 of 36 held-out photos right")
    expect(page.locator("#image-sets [aria-pressed=true]")).to_have_text("Held-out photos")
    expect(page.locator(".shared-images")).to_have_count(0)
    expect(page.locator("#weak .summary")).to_have_text(
        "cold is the weakest class, with 78% right."
    )
    confusions = page.locator("#confused button")
    expect(confusions.first).to_contain_text("cold taken for warm4 photos. Main reason: ")
    expect(confusions.last).to_contain_text("warm taken for cold2 photos. No concept explains it.")
    reliance = page.locator("#reliance button", has_text="For cold:").first
    name = reliance.locator("b").text_content()
    expect(page.locator(".finding:not(:has(img))")).to_have_count(0)

    page.locator("#reliance .term", has_text="contributions").focus()
    expect(page.locator("#tip")).to_contain_text("The service returns the same number.")
    reliance.click()
    expect(page.get_by_label("The concept's name")).to_have_attribute("placeholder", name)
    expect(page.locator(".rank").first).to_contain_text(name)
    page.go_back()
    page.locator("#weak button").first.click()
    expect(page.locator(".mistakes .picture")).to_have_count(4)
    page.go_back()
    confusions.last.click()
    expect(page.locator("#evidence article").first).to_contain_text("No concept explains this.")


def assert_breakdown_matches(listed, results, tolerance=0.012):
    """Assert that the rows `listed` are the largest mean contributions, and the exact remainder."""
    served, rows = compute_mean_contributions(results), dict(listed)
    assert_matches_served(listed, served, tolerance)
    others = sum(value for name, value in served.items() if name not in rows)
    actual = [sum(value for name, value in listed if re.match(r"\d+ other concept", name))]
    actual += [rows.get("unexplained", 0), rows.get("baseline", 0)]
    targets = [result.target for result in results]
    expected = [others, *np.mean([(t.unexplained, t.baseline) for t in targets], axis=0)]
    assert actual == pytest.approx(expected, abs=tolerance)
    logit = np.mean([target.logit for target in targets])
    assert sum(rows.values()) == pytest.approx(logit, abs=4 * tolerance)


@pytest.mark.parametrize("directory", ["classes", "held-out"])
def test_every_view_matches_explain_with_all_concepts(visit, site, directory):
    is_held_out, names = directory == "held-out", {key: name for name, key in site.ids.items()}
    page = visit(url=site.held_out_url if is_held_out else site.server.page)
    # The bundle's own gallery has only JPEG thumbnails to run the model on.
    rerun_tolerance = 0.012 if is_held_out else 0.3

    @cache
    def explain(file, target, versus=None):
        return site.explain(file, directory, target=target, versus=versus, concepts="all")

    def show(state):
        page.evaluate("(state) => { location.hash = state; }", state)
        wait_until_idle(page)

    files = {label: [f"{toy.LABELS[label]}/{n}.png" for n in range(18)] for label in (WARM, COLD)}
    results = {label: [explain(file, label) for file in files[label]] for label in files}
    means = {label: compute_mean_contributions(results[label]) for label in files}

    # The overview, and `inspect`, which ranks by the same measure.
    for label in files:
        findings = page.locator("#reliance button", has_text=f"For {toy.LABELS[label]}:")
        top_names = findings.locator("b").all_text_contents()
        values = map(float, findings.locator(".for").all_text_contents())
        expected = dict(means[label].most_common(max(1, len(top_names))))
        assert dict(zip(top_names, values, strict=True)) == pytest.approx(expected, abs=0.012)
        if not is_held_out:
            inspected = inspect_bundle(site.bundle).data["top_concepts"][toy.LABELS[label]]
            assert [entry["name"] for entry in inspected][: len(top_names)] == top_names

    # One class: its ranking, its matrix, and a misclassified image.
    show(f"tab=class&class={COLD}")
    assert_breakdown_matches(ranking := read_ranked_rows(page.locator(".ranking")), results[COLD])
    heads = page.locator(".heads button").evaluate_all("(all) => all.map((b) => b.ariaLabel)")
    columns = [explain(head.split(":")[0], COLD) for head in heads]
    top = [result.predictions[0] for result in columns]
    signed = [p.probability * (1 if p.index == COLD else -1) for p in top]
    assert signed == pytest.approx(sorted(signed, reverse=True), abs=1e-4)
    listed_names = [name for name, _ in ranking if name in site.ids]
    expected = [[compute_mean_contributions([r])[name] for r in columns] for name in listed_names]
    np.testing.assert_allclose(read_chart_traces(page, "#centre")[0]["z"], expected, atol=0.01)
    page.locator(".heads").get_by_role("button", name="cold/15.png").click()
    page.get_by_label("Rival class").select_option(label="cold")
    wait_until_idle(page)
    pairs = [(WARM,), (COLD,), (WARM, COLD)]
    for rows, pair in zip(page.locator(".stored-photo ul").all(), pairs, strict=True):
        assert_breakdown_matches(read_ranked_rows(rows), [explain("cold/15.png", *pair)])

    # Only seen concepts are outlined, and the others show their confidence.
    unseen_count = 0
    for file in ("cold/15.png", "cold/0.png", "cold/5.png"):
        page.locator(".heads").get_by_role("button", name=file).click()
        expect(page.locator(".stored-photo")).to_contain_text(file)
        script = "(all) => all.map((node) => node.dataset.concept)"
        listed = set(page.locator(".sides [data-concept]").evaluate_all(script))
        seen = set(explain(file, COLD).seen)
        assert set(page.locator(".outlines path").evaluate_all(script)) == listed & seen
        marked = page.locator(".sides li:has(.hint) [data-concept]").evaluate_all(script)
        assert set(marked) == listed - seen
        unseen_count += len(marked)
    assert unseen_count > 0
    for title, measure in (("Influence", "influence"), ("TCAV score", "score")):
        page.locator("#centre .switch").get_by_role("button", name=title).click()
        expect(page.locator(".ranking .top")).to_contain_text(title)
        for name, value in read_ranked_rows(page.locator(".ranking")):
            assert value == get_stored_measure(site, COLD, name, measure)

    # Confusions: a stored pair of classes, and one for which the model runs again.
    for other, indices, pair, tolerance in (
        (NEITHER, slice(14), (COLD, NEITHER), rerun_tolerance),
        (WARM, slice(14, 18), (WARM, COLD), 0.02),
    ):
        show(f"tab=confusions&class={COLD}&other={other}")
        listed = read_ranked_rows(page.locator("#evidence ul").first)
        assert_breakdown_matches(
            listed, [explain(f, *pair) for f in files[COLD][indices]], tolerance
        )
    rows = page.locator(".apart tr:has([data-concept])").all()
    assert len(rows) > 2
    for row in rows:
        key = row.locator("[data-concept]").get_attribute("data-concept")
        rates = [np.mean([key in r.seen for r in results[label]]) for label in (COLD, WARM)]
        expect(row.locator(".number")).to_have_text([f"{rate:.0%}" for rate in rates])

    # Shared concepts, and the panel of a concept.
    show("tab=shared&classes=0,1")
    traces = read_chart_traces(page, "#centre")
    for column, value in zip(traces[2]["x"], traces[3]["x"], strict=True):
        assert min(abs(value - mean) for mean in means[int(column)].values()) < 0.012
    show(f"tab=concepts&concept={(blue := site.ids['blue'])}")
    rows = read_ranked_rows(page.locator(".users"))
    expected = {name: means[toy.LABELS.index(name)]["blue"] for name, _ in rows}
    assert rows
    assert dict(rows) == pytest.approx(expected, abs=0.012)
    with_blue = [r.seen for r in results[WARM] + results[COLD] if blue in r.seen]
    expect(page.locator("#concept")).to_contain_text(f"Seen with it, in {len(with_blue)} photos")
    counts = Counter(names[key] for seen in with_blue for key in seen)
    for name, percent in read_ranked_rows(page.locator("#concept ul").last):
        assert percent == pytest.approx(100 * counts[name] / len(with_blue), abs=0.51)


@pytest.mark.slow
def test_concept_outline_matches_served_heatmap(visit, site):
    page = visit()
    point_in_fill_script = (
        """(path, points) => points.map(([x, y]) => path.isPointInFill(new DOMPoint(x, y)))"""
    )
    for file in ("cold/0.png", "cold/5.png", "warm/2.png", "cold/16.png"):
        image = site.gallery.index.photos[index := site.image_indices[file]]
        page.goto(f"{site.server.url}#tab=class&class={image.label}&photo={index}")
        expect(page.locator(".stored-photo")).to_contain_text(file)
        result = site.explain(file, heatmaps=True)
        top_concept = next(concept for concept in result.concepts if concept.id in result.seen)
        (outline,) = page.locator(".outlines .lit").all()
        assert outline.get_attribute("data-concept") == top_concept.id
        shape, heatmap = (
            (top_concept.heatmap.rows, top_concept.heatmap.columns),
            np.array(top_concept.heatmap.values),
        )
        centers = (np.argwhere(np.ones(shape)) + 0.5)[:, ::-1] / shape[::-1] * 100
        is_outlined = np.array(outline.evaluate(point_in_fill_script, centers.tolist()))
        assert is_outlined[heatmap.argmax()]
        assert (is_outlined & (heatmap > 0.5)).sum() / (is_outlined | (heatmap > 0.5)).sum() > 0.6
        frame = page.locator(".framed img").bounding_box()
        assert page.locator(".outlines").bounding_box() == frame
    (checkbox := page.get_by_label("Outline the concepts")).click()
    expect(page.locator(".outlines")).to_be_hidden()
    page.go_back()
    expect(checkbox).to_be_checked()
    expect(page.locator(".outlines")).to_be_visible()


@pytest.mark.slow
def test_groups_of_images_are_saved_as_csv(visit, site):
    def download_rows(name):
        with page.expect_download() as download:
            page.get_by_role("button", name=f"Save as CSV: {name}").click()
        return list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))

    page = visit(f"tab=confusions&class={COLD}&other={WARM}", site.held_out_url)
    rows = download_rows("cold taken for warm")
    expected_files = {str(site.root / f"held-out/cold/{n}.png") for n in range(14, 18)}
    assert {row["file"] for row in rows} == expected_files
    for row in rows:
        assert (row["label"], row["predicted"], row["correct"]) == ("cold", "warm", "false")
        probability = site.explain(row["file"]).predictions[0].probability
        assert float(row["probability"]) == pytest.approx(probability, abs=1e-4)
    page.goto(f"{site.server.url}#tab=class&class={COLD}&concept={site.ids['blue']}")
    assert len(download_rows("cold")) == 18
    assert {row["file"] for row in download_rows("blue")} == {f"cold/{n}.png" for n in range(14)}


@pytest.mark.slow
def test_concept_panel_lists_only_significant_classes(visit, large_site):
    tcav, manifest = large_site.bundle.arrays.tcav, large_site.bundle.manifest
    is_significant = tcav.q_value <= 0.05
    column = int(np.flatnonzero(is_significant.sum(axis=0) == 1)[0])
    page = visit(f"measure=influence&concept={manifest.concepts[column].id}", large_site.url)
    listed = [name for name, _ in read_ranked_rows(page.locator(".users"))]
    assert listed == [manifest.model.labels[is_significant[:, column].argmax()]]
    column = int(np.flatnonzero(~is_significant.any(axis=0))[0])
    page.goto(f"{page.url.partition('#')[0]}#concept={manifest.concepts[column].id}")
    expect(page.locator(".users")).to_contain_text("None responds more than it does to random")


@pytest.mark.slow
def test_class_checkbox_replaces_open_class(visit, site):
    page = visit(url=site.held_out_url)
    page.locator("#weak button").first.click()
    expect(page.locator("#centre h2")).to_have_text("What makes cold?")
    page.get_by_role("checkbox", name="warm").check()
    expect(page.locator("#centre h2")).to_have_text("What makes warm?")
    page.get_by_role("button", name="Why 2 are taken for cold").click()
    expect(page.locator("#evidence h2").first).to_have_text("warm or cold?")
    page.get_by_role("checkbox", name="cold").check()
    expect(page.locator("#evidence h2").first).to_have_text("cold or warm?")
    page.locator("#class-list .name", has_text="warm").click()
    expect(page.locator("#evidence h2").first).to_have_text("warm or cold?")
    expect(page.get_by_role("checkbox", name="warm")).to_be_checked()

    # An open image is closed when a cell of the matrix selects another class.
    page.locator("#evidence .picture").first.click()
    expect(page.locator(".stored-photo")).to_contain_text("✗ warm")
    page.get_by_role("button", name="Confusions").click()
    page.get_by_role("button", name="4 cold predicted as warm").click()
    page.get_by_role("button", name="One class").click()
    expect(page.locator("#centre h2")).to_have_text("What makes cold?")
    expect(page.locator(".stored-photo")).to_have_count(0)


@pytest.mark.slow
def test_confusion_view_includes_predictions_outside_baked_classes(visit, large_site):
    labels = large_site.bundle.manifest.model.labels
    mistakes = Counter(image.predicted for image in large_site.images if image.label == 11)
    contrast_class = max(mistakes.keys() - {11}, key=mistakes.get)
    assert contrast_class >= 12
    page = visit(url=large_site.url)
    assert run_search(page, labels[contrast_class])[0] == labels[contrast_class]
    page.keyboard.press("Enter")
    expect(page.locator("#evidence h2")).to_contain_text(f" or {labels[contrast_class]}?")
    page.goto(f"{large_site.url}#tab=confusions&class=11")
    expect(page.locator("#evidence h2")).to_have_text(f"{labels[11]} or {labels[contrast_class]}?")
    expect(page.locator("#evidence .picture")).to_have_count(mistakes[contrast_class])

    page.goto(page.url.replace("class=11", f"classes={TWELVE_CLASSES}"))
    expect(page.locator(".confusion tr")).to_have_count(13)
    counts = page.locator(".confusion button").all_text_contents()
    assert sum(map(int, counts)) == len(large_site.images)
    others = page.get_by_role("button", name=f"{labels[11]} predicted as other classes")
    others.click()
    expect(thumbnails := page.locator(".rivals .picture")).to_have_count(int(others.text_content()))
    expect(thumbnails.first).to_be_in_viewport()
    name = (link := page.locator(".rivals .link").first).text_content()
    link.click()
    expect(page.locator("#evidence h2")).to_have_text(f"{labels[11]} or {name}?")


@pytest.mark.slow
def test_views_fit_100_images_and_12_classes_beside_concept_panel(visit, large_site):
    manifest = large_site.bundle.manifest
    page = visit(
        f"tab=class&classes={TWELVE_CLASSES}&concept={manifest.concepts[0].id}", large_site.url
    )
    expect(heads := page.locator(".heads button")).to_have_count(100)
    expect(heads.last).to_have_class("wrong")
    expect(heads.last).to_be_in_viewport(ratio=1)
    heads.last.click()
    expect(page.locator(".stored-photo")).to_contain_text("✗")
    for tab, names in (
        ("Class map", ".clique .name, #class-list .name, #panel li .link"),
        ("Confusions", ".confusion th[scope=row]"),
    ):
        page.get_by_role("button", name=tab, exact=True).click()
        expect(page.locator(names).first).to_be_visible()
        wait_until_idle(page)
        assert find_clipped_text(page, names) == []
    page.get_by_role("button", name="Shared concepts").click()
    expect(page.locator(".titles button")).to_have_text(manifest.model.labels[:12])
    assert find_clipped_text(page, ".titles button, #centre") == []
    _, _, dots, boxes, counts = read_chart_traces(page, "#centre")
    assert {int(x) for x in dots["x"]} == set(range(12))
    assert Counter(boxes["y"]) == dict(enumerate(counts["x"]))
    page.get_by_role("button", name="Concept map").click()
    expect(page.locator(".of-cluster").first).to_be_visible()
    name = page.locator(".of-cluster").last.text_content()
    page.locator(".of-cluster").last.click()
    expect(page.get_by_label("The cluster's name")).to_have_attribute("placeholder", name)


@pytest.mark.slow
def test_maps_are_labelled_and_histogram_filters_classes(visit, site):
    page = visit("tab=classes", site.held_out_url)
    assert sorted(page.locator(".clique").all_text_contents()) == ["cold78% right", "warm89% right"]
    (bars,) = read_chart_traces(page, "#centre")
    assert {x: y for x, y in zip(bars["x"], bars["y"], strict=True) if y} == {77.5: 1, 87.5: 1}
    box = page.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.8 * box["width"], box["y"] + 20, steps=4)
    page.mouse.up()
    expect(page.locator("#class-list .name")).to_have_text(["cold"])
    expect(page.locator(".clique .name")).to_have_text(["cold"])
    page.locator(".clique").click()
    expect(page.get_by_role("checkbox", name="cold")).to_be_checked()

    page.get_by_role("button", name="Concept map").click()
    expect(names := page.locator(".concept-labels .text")).to_have_text(list(site.ids))
    move_mouse_to(page, names.nth(list(site.ids).index("blue")), click=True)
    expect(page.get_by_label("The concept's name")).to_have_attribute("placeholder", "blue")
    expect(page.locator("#concept")).to_contain_text("Seen with it, in 14 photos")
    wait_until_idle(page)
    groups = site.gallery.index.groups
    cluster = {name for name, key in site.ids.items() if groups[key] == groups[site.ids["blue"]]}
    assert set(dict(read_ranked_rows(page.locator("#cluster")))) == cluster

    page.locator("#concept").get_by_role("button", name="Filters").click()
    expect(page.locator("#centre h3").first).to_contain_text("where filter 2 responds most")
    caf = site.bundle.arrays.filters.caf[site.bundle.concept_indices[site.ids["blue"]]]
    assert list(dict(read_ranked_rows(page.locator("#centre ul").first))) == [
        f"Filter {n}" for n in caf
    ]
    page.locator("#centre ul").first.get_by_role("button").last.click()
    expect(page.locator("#centre h3").first).to_contain_text(f"filter {caf[-1]} responds")
    run_search(page, "red")
    page.keyboard.press("Enter")
    expect(page.locator("#centre h3").first).to_contain_text("where filter 0 responds most")
    top_image = page.locator("#centre .picture img").first.get_attribute("src").split("/")[-1]
    entry = site.server.http.get(f"{page.url.split('?')[0]}api/photo/{top_image}").json()
    assert site.ids["red"] in entry["outlines"]

    pins = [key for name, key in site.ids.items() if name != "blue"][:4]
    page.evaluate(
        "(state) => { location.hash = state; }", f"concept={site.ids['blue']}&pins={','.join(pins)}"
    )
    wait_until_idle(page)
    page.get_by_role("button", name="Pin", exact=True).click()
    expect(page.locator("#toast")).to_contain_text("Unpin one")
    assert page.url.endswith(",".join(pins))
    page.evaluate("location.hash = location.hash.split('&')[0]")
    wait_until_idle(page)
    page.get_by_role("button", name="Pin", exact=True).click()
    page.locator("#tabs").get_by_role("button", name="Pinned").click()
    page.locator(".pins .picture").first.click()
    expect(page.locator(".stored-photo")).to_contain_text("✓ cold")


@pytest.mark.slow
def test_search_normalizes_query_and_adds_one_history_entry(visit, site):
    for concept, name in (("red", "striped"), ("green", "chain saw"), ("blue", "zebra #4")):
        body = {"field": "name", "value": name, "was": ""}
        site.server.http.post(f"{site.server.url}api/notes/concepts/{site.ids[concept]}", json=body)
    page = visit()
    for query, name in (("stripes", "striped"), ("chainsaw", "chain saw"), ("Zebra 4", "zebra #4")):
        assert run_search(page, query) == [name, f"Find “{query}” in the photos"]
    assert run_search(page, "zebra 5") == ["Find “zebra 5” in the photos"]

    for query, region in (("cold", "#centre"), ("zebra 4", "#panel")):
        entries = page.evaluate("history.length")
        page.locator("#centre").focus()
        page.keyboard.press("/")
        page.keyboard.type(query)
        page.keyboard.press("Enter")
        expect(page.locator(region)).to_be_focused()
        wait_until_idle(page)
        assert page.evaluate("history.length") == entries + 1
    expect(page.locator("#centre h2")).to_have_text("What makes cold?")
    press_tab_until_focused(page, page.get_by_label("The concept's name"), max_presses=2)


@pytest.mark.slow
def test_keyboard_navigates_from_finding_to_image_and_concept(visit, site):
    press = (page := visit(url=site.held_out_url)).keyboard.press
    press_tab_until_focused(page, page.locator("#confused button").first, max_presses=20)
    press("Enter")
    wait_until_idle(page)
    press_tab_until_focused(
        page, page.get_by_role("button", name="4 cold predicted as warm"), max_presses=1
    )
    press("ArrowLeft")
    press("Enter")
    expect(page.locator("#evidence h2")).to_have_text("14 photos of cold predicted right")
    press_tab_until_focused(
        page, (thumbnails := page.locator("#evidence .picture")).first, max_presses=1
    )
    press("ArrowRight")
    file = thumbnails.nth(1).get_attribute("aria-label")
    press("Enter")
    expect(page.locator(".stored-photo")).to_contain_text(file)
    press_tab_until_focused(
        page, concept := page.locator(".sides [data-concept]").first, max_presses=9
    )
    press("Enter")
    expect(page.locator("#panel")).to_be_focused()
    press("Escape")
    expect(page.locator("#panel")).to_be_hidden()
    expect(concept).to_be_focused()
    press_tab_until_focused(page, page.locator(".heads [aria-pressed=true]"), max_presses=16)
    press("End")
    press("Enter")
    expect(page.locator(".stored-photo")).to_contain_text("✗ cold, taken for warm")
    expect(page.locator(".heads button").last).to_be_focused()

    page.get_by_role("button", name="Concept map").press("Enter")
    press_tab_until_focused(page, page.locator(".hexagons svg"), max_presses=13)
    press("ArrowRight")
    first = page.url
    press("ArrowRight")
    assert page.url != first
    press("Enter")
    expect(page.locator("#panel")).to_be_focused()


@pytest.mark.slow
def test_views_fit_viewport_and_pass_axe(visit, site, large_site):
    blue, misclassified_index = site.ids["blue"], site.image_indices["cold/15.png"]
    toy_states = [
        "",
        f"tab=class&class={COLD}&photo={misclassified_index}&versus={COLD}&concept={blue}",
        "tab=confusions",
        "tab=classes&classes=1",
        "tab=concepts",
        f"tab=filters&concept={blue}",
        f"tab=pinned&pins={','.join(site.ids.values())}",
        "tab=phrase&phrase=stripes",
    ]
    large_states = [
        f"tab={tab}&classes={TWELVE_CLASSES}&other=others" for tab in ("confusions", "shared")
    ]
    for url, states in (
        (site.server.page, toy_states[:2]),
        (site.held_out_url, toy_states),
        (large_site.url, [*large_states, "tab=concepts"]),
    ):
        page = visit(url=url)
        for state in states:
            page.evaluate("(state) => { location.hash = state; }", state)
            wait_until_idle(page)
            assert find_clipped_text(page, "body, header, #tabs, main, aside") == [], state
            assert find_serious_violations(page) == [], state
    run_search(page, "t")
    assert find_serious_violations(page) == []


def test_concept_names_are_escaped_and_edit_conflicts_reported(visit, site):
    first_page, second_page = (
        visit(f"tab=class&class=1&concept={site.ids['blue']}") for _ in range(2)
    )
    name = first_page.get_by_label("The concept's name")
    name.press_sequentially("sky ")
    expect(first_page.locator("#cluster ul")).to_contain_text("sky")
    first_page.keyboard.type(MARKUP)
    expect(first_page.locator("#cluster ul")).to_contain_text(f"sky {MARKUP}")
    second_page.get_by_label("The concept's name").fill("sea")
    expect(second_page.locator("#toast")).to_contain_text(f"It now reads “sky {MARKUP}”")
    expect(second_page.get_by_label("The concept's name")).to_have_value("sea")
    assert "409" in second_page.errors.pop()
    second_page.get_by_label("A note on the cluster").fill("all blue")
    wait_until(lambda: "all blue" in (site.root / "toy.notes.json").read_text())
    first_page.reload()
    expect(first_page.get_by_label("A note on the cluster")).to_have_value("all blue")


@pytest.mark.slow
def test_merge_sums_contributions_and_hide_removes_concept(visit, site):
    page = visit(f"tab=class&class={WARM}&photo={site.image_indices['warm/2.png']}")
    lists = page.locator(".ranking"), page.locator(".sides")
    before = [dict(read_ranked_rows(locator)) for locator in lists]
    first, second = list(before[0])[:2]
    page.evaluate("(more) => { location.hash += more; }", f"&pins={site.ids[first]}")
    page.locator(".rank").nth(1).click()
    page.get_by_label("Merge into").select_option(label=first)
    page.get_by_role("button", name="Merge", exact=True).click()
    expect(page.locator(f"[data-key='rank {site.ids[second]}']")).to_have_count(0)
    for previous, listed in zip(before, lists, strict=True):
        assert dict(read_ranked_rows(listed))[first] == pytest.approx(
            previous[first] + previous[second], abs=0.02
        )
    page.locator(".rank").first.click()
    page.get_by_role("button", name="Hide").click()
    expect(page.locator(f"[data-key='rank {site.ids[first]}']")).to_have_count(0)
    assert first not in (after := dict(read_ranked_rows(lists[1])))
    assert sum(after.values()) == pytest.approx(sum(before[1].values()), abs=0.05)


@pytest.mark.slow
def test_selected_patches_persist_across_reload_and_teach_concept(visit, site):
    page = visit(f"concept={site.ids['blue']}")
    page.get_by_role("button", name="Pick some to teach…").click()
    expect(page.get_by_role("button", name="Teach…", exact=True)).to_be_disabled()
    wait_until_idle(page)
    for patch in page.locator("#concept .picture").all()[:10]:
        patch.press("Enter")
    page.reload()
    expect(page.locator("#concept .picture[aria-pressed=true]")).to_have_count(10)
    page.get_by_label("The concept's name").fill("azure")
    page.get_by_label("The cluster's name").fill("cool colours")
    page.get_by_role("button", name="Teach…", exact=True).click()
    expect(page.locator(".pending-edits")).to_contain_text("will not serve your 1 edit")
    page.locator("dialog [name=name]").fill("sky")
    page.get_by_label("New bundle").fill(str(site.root / "taught"))
    page.get_by_role("button", name="Teach", exact=True).click()
    page.get_by_role("link", name="Open the new bundle").click()
    expect(page.locator("#open-bundle")).to_have_text("taught1 unpublished edit")
    run_search(page, "sky")
    page.keyboard.press("Enter")
    expect(page.get_by_label("The cluster's name")).to_have_value("cool colours")
    taught = open_bundle(site.root / "taught")
    vectors = taught.arrays.cavs.vectors
    assert vectors[-1] @ vectors[taught.concept_indices[site.ids["blue"]]] > 0.9

    # Teaching redistributes contributions; the gallery must match the served values.
    gallery, image_index = Gallery.from_bundle(taught), site.image_indices["cold/0.png"]
    explainer = Explainer.load(taught, model=toy.Planted(), engine="torch")
    (trace,) = explainer.trace_preprocessed(
        [gallery.preprocess_thumbnail(image_index)], concepts="all"
    )
    served = {
        taught.concept_indices[concept.id]: concept.contribution
        for concept in trace.result.concepts
    }
    stored = gallery.read_array("contribution", image_index)
    assert {column: stored[column] for column in served} == pytest.approx(served, abs=0.01)


@pytest.mark.figures
def test_phrase_search_finds_patches_and_teaches_concept(visit, site, tmp_path, monkeypatch):
    """The store is prefilled with the embedding of "a watermark" on each blue square.

    test_explorer_stories.py runs the real labeller, which is too slow for every run.
    """
    monkeypatch.setenv("CONCEPTSERVE_CACHE_DIR", str(tmp_path))
    labeller = phrase_search._load_labeller(DEFAULT_LABELLER, Runtime(device="cpu", engine="torch"))
    watermark, grass = labeller.embed_texts(["a watermark", "grass"], QuietProgress())
    squares = {}
    for index, image in enumerate(site.gallery.index.photos):
        mask = np.zeros((7, 7), bool)
        if box := image.places.get(site.ids["blue"]):
            left, top, right, bottom = squares[index] = np.round(np.multiply(box, 7)).astype(int)
            mask[top:bottom, left:right] = True
        texts = np.where(np.append(mask.any(), mask)[:, None], watermark, grass)
        key = site.gallery.read_array("labeller_keys", index).tobytes().hex()
        labeller.store.write(key, {"regions": texts + labeller.center[[0] + [1] * 49]})

    with run_explorer_in_thread(site.bundle.path) as url:
        page = visit(url=url)
        run_search(page, "watermark")
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Search the photos").click()
        expect(page.locator("#centre")).to_contain_text("Searched all 36 photos.")
        expect(matches := page.locator(".matches img")).to_have_count(14)
        for source in matches.evaluate_all("(all) => all.map((each) => each.src)"):
            index, *box = source.split("/")[-5:]
            np.testing.assert_allclose(np.array(box, float) * 7, squares[int(index)], atol=0.01)
        page.get_by_role("button", name="Teach it as a concept…").click()
        expect(page.locator("dialog [name=name]")).to_have_value("watermark")
        assert find_serious_violations(page) == []
        page.get_by_label("New bundle").fill(str(tmp_path / "taught"))
        page.get_by_role("button", name="Teach", exact=True).click()
        expect(page.get_by_role("link", name="Open the new bundle")).to_be_visible()
        page.close()
    taught = Explainer.load(tmp_path / "taught", model=toy.Planted(), engine="torch")
    for color in ("blue", "red"):
        seen = taught.explain(synthetic.make_patched_image(500, [color])[0]).seen
        assert (taught.bundle.manifest.concepts[-1].id in seen) == (color == "blue")


@pytest.mark.slow
def test_bundle_without_gallery_opens_and_suggests_gallery_flag(visit, site):
    shutil.copytree(
        site.bundle.path, bundle_path := site.root / "bare", ignore=lambda *_: ["gallery"]
    )
    with run_explorer_in_thread(bundle_path) as url:
        page = visit(f"classes=0,1&concept={site.ids['blue']}&photo=3&phrase=x", url)
        expect(page.locator("#centre code")).to_contain_text(f"bake --from {bundle_path} --gallery")
        for tab in page.locator("#tabs button").all()[::-1]:
            tab.click()
            wait_until_idle(page)
            expect(page.locator(".error")).to_have_count(0)
        page.close()


def test_format_1_gallery_opens_and_shows_influences(visit, tmp_path):
    bundle = open_bundle(shutil.copytree(FIXTURES / "format-1/taught", tmp_path / "old"))
    with run_explorer_in_thread(bundle.path) as url:
        page = visit(url=url)
        expect(page.locator("#centre")).to_contain_text("Bake again to see the contributions")
        page.evaluate("location.hash = 'tab=class&class=0&photo=0'")
        expect(page.locator(".sides h3")).to_have_text("Influences on warm")
        influences = Gallery.from_bundle(bundle).read_array("influence", 0)
        names = [concept.name for concept in bundle.manifest.concepts]
        assert_matches_served(
            read_ranked_rows(page.locator(".sides")), dict(zip(names, influences, strict=True))
        )
        expect(page.locator("#centre .switch button")).to_have_text(["Influence", "TCAV score"])
        page.close()


def test_explorer_ignores_invalid_url_state(visit):
    page = visit(
        "tab=constructor&classes=x,99,1&concept=..&group=99&accuracy=9,1&pins=%00&filter=-1"
    )
    expect(page.locator("#reliance")).to_be_visible()
    page.evaluate("location.hash += '&other=99999&class=7'")
    page.get_by_role("button", name="Confusions").click()
    expect(page.locator("#evidence h2").first).to_have_text("cold or warm?")


def test_explorer_rejects_foreign_origins_invalid_paths_and_model_code(site):
    http, url = site.server.http, site.server.url
    for headers in (
        {"Origin": "https://example.org"},
        {"Host": "example.org"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"},
    ):
        assert http.get(f"{url}api/thumbnail/0", headers=headers).status_code == 403
    for path in ("thumbnail/999", "patch/x/0", "cards/7", "filter/99", "matrix/2", "apart/0/2"):
        assert http.get(f"{url}api/{path}").status_code == 404
    for path in ("box/0/0.5/0/0.2/1", f"phrase/0/{'x' * 101}", "why/photo/0/9/1"):
        assert http.get(f"{url}api/{path}").status_code == 400
    settings = http.get(f"{url}api/settings").json() | {"model": "toy:Deep"}
    http.post(f"{url}api/job/bake", json=settings)
    assert "never runs code" in wait_until(lambda: http.get(f"{url}api/job").json()["error"])


def test_explorer_requires_token_for_reads_and_writes(site, tmp_path):
    server, out = site.server, tmp_path / "published"
    (cookie,) = server.http.cookies
    invalid_requests = [{}, {"params": {"token": ""}}, {"params": {"token": "é"}}]
    for request in [*invalid_requests, {"headers": {"Cookie": f"{cookie}={server.token[:-1]}"}}]:
        for url in (server.origin, server.url, f"{server.url}api/thumbnail/0"):
            response = httpx.get(url, **request)
            assert (response.status_code, "set-cookie" in response.headers) == (403, False)
        response = httpx.post(f"{server.url}api/job/publish", json={"out": str(out)}, **request)
        assert "with its token" in response.json()["detail"]
    assert not out.exists()


def test_token_url_sets_cookie_and_redirects_without_token(visit, site):
    page = visit("tab=class", f"{site.server.origin}/?token={site.server.token}")
    assert page.url == f"{site.held_out_url.partition('?')[0]}#tab=class"
    page.reload()
    expect(page.locator("#centre h2")).to_contain_text("What makes")
    assert page.evaluate("document.cookie") == ""
    page.context.clear_cookies()
    page.reload()
    expect(page.locator("main p")).to_contain_text("Open the whole address")
    assert "403" in page.errors.pop()


@pytest.mark.slow
def test_multi_label_views_show_per_label_errors(browser, bake_toy, tmp_path):
    labels = task_models.add_label_errors(task_models.write_images(tmp_path / "images", 40))
    table = task_models.write_table(tmp_path / "labels.csv", labels)
    baked, model = task_models.bake_tagger(bake_toy, table), "task_models:Tagger"
    # Teaching rewrites the gallery, which must keep its false positives.
    examples = [synthetic.make_patched_image(seed, ["green"] * 4)[0] for seed in range(12)]
    settings = {"out": tmp_path / "taught", "model": model, "engine": "torch"}
    bundle = conceptserve.teach(baked.path, "lawn", examples, **settings).bundle
    index = Gallery.from_bundle(bundle).index
    for patches in index.patches.values():
        assert len({index.photos[patch.photo].file for patch in patches}) == len(patches)
    with run_explorer_in_thread(bundle.path, model) as url, open_page(browser) as page:
        page.goto(url)
        load_held_out(page, table, tmp_path / "images")
        expect(page.locator("#centre h2")).to_contain_text("every label right in 28 of 35 held-out")
        expect(page.locator(".shared-images")).to_contain_text("At least 35 of them")
        assert page.locator("#weak .mistake").all_text_contents() == [
            "4 missed",
            "3 false positives",
        ]
        expect(page.locator("#weak .finding").last).to_contain_text("red100% right")
        page.locator("#confused .finding", has_text="blue is wrongly predicted").click()
        expect(page.locator(".mistakes")).to_contain_text("predicts blue for 3 images without")
        page.locator(".mistakes .picture").first.click()
        expect(page.locator(".stored-photo")).to_contain_text("Labelled: none. Predicted: blue.")
        assert read_ranked_rows(page.locator(".stored-photo .lollipops"))[0][0] == "blue"
        page.goto(url + "#tab=confusions")
        expect(page.locator("#centre")).to_contain_text("is a multi-label model")
        assert page.errors == []


@pytest.mark.slow
def test_regression_views_show_values_and_no_classes(browser, bake_toy, tmp_path):
    task_models.write_images(tmp_path, 16)
    bundle = task_models.bake_estimator(bake_toy, tmp_path)
    with (
        run_explorer_in_thread(bundle.path, "task_models:Estimator") as url,
        open_page(browser) as page,
    ):
        page.goto(url)
        expect(page.locator("#centre h2")).to_contain_text("predicts age, price")
        page.goto(url + "#tab=class&class=0&photo=0")
        first_value = Gallery.from_bundle(bundle).index.photos[0].value
        expect(page.locator(".stored-photo b").first).to_have_text(f"age {first_value:.1f}")
        assert not re.search("class|logit|probab|%", page.inner_text("body"), re.IGNORECASE)
        training_rows = read_ranked_rows(page.locator(".ranking"))
        load_held_out(page, tmp_path)
        assert read_ranked_rows(page.locator(".ranking")) == training_rows
        page.goto(url + "#tab=photo")
        page.locator("input[type=file]").set_input_files(tmp_path / "image-1.png")
        expect(page.locator(".photo-summary")).to_contain_text("raised mainly by red")
        assert read_ranked_rows(page.locator(".prediction-list"))[1] == ("price", 300000)
        assert not re.search("class|logit|probab", page.inner_text("body"), re.IGNORECASE)
        page.goto(url + "#tab=audit")
        expect(page.locator("#centre")).to_contain_text("needs classes")
        assert page.errors == []
