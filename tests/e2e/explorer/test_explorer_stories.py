"""Explorer user scenarios on real images."""

import shutil

import pytest
from playwright.sync_api import expect

import conceptserve
from browser import launch_chromium, open_page, read_chart_traces, read_ranked_rows, wait_until_idle
from conceptserve.images.files import find_files
from processes import Explorer

pytestmark = pytest.mark.slow

BEAGLE, FOXHOUND, SAMOYED = "n02088364", "n02089973", "n02111889"


@pytest.fixture(scope="module")
def site(real_data, tmp_path_factory):
    root = tmp_path_factory.mktemp("stories")
    sources = {
        "classes": [
            real_data / "textured/zebra",
            *(real_data / "imagewoof" / n for n in (BEAGLE, FOXHOUND, SAMOYED)),
        ],
        "textures": [real_data / "textures" / name for name in ("striped", "dotted")],
    }
    for kind, directories in sources.items():
        for directory in directories:
            (root / kind / directory.name).mkdir(parents=True)
            for file in find_files(directory)[:30]:
                shutil.copyfile(file, root / kind / directory.name / file.name)
    (root / "ordinary").mkdir()
    for file in find_files(real_data / "imagenet-sample")[::8]:
        shutil.copyfile(file, root / "ordinary" / file.name)
    shutil.copyfile(
        find_files(real_data / "imagewoof" / SAMOYED)[40], root / "classes" / BEAGLE / "planted.jpg"
    )
    data = {
        "classes": root / "classes",
        "concepts": root / "textures",
        "reference": root / "ordinary",
    }
    bundle = conceptserve.bake(
        **data, discover=True, discovery={"names": False}, out=root / "bundle"
    )
    with Explorer(bundle.path) as server, launch_chromium() as browser:
        yield browser, server.page


@pytest.fixture
def page(site):
    browser, url = site
    (page := open_page(browser)).goto(url)
    wait_until_idle(page)
    yield page
    page.close()
    assert page.errors == []


def test_class_view_ranks_zebra_concepts(page):
    page.get_by_label("Search", exact=True).fill("zebra")
    page.keyboard.press("Enter")
    expect(page.locator("#centre h2")).to_have_text("What makes zebra?")
    wait_until_idle(page)
    assert read_ranked_rows(page.locator(".ranking"))[0][0].startswith("zebra #")
    page.locator("#centre .switch").get_by_role("button", name="Influence").click()
    wait_until_idle(page)
    ranking = dict(read_ranked_rows(page.locator(".ranking")))
    assert ranking["striped"] > 5 > ranking.get("dotted", 0)
    page.locator(".rank").first.click()
    page.locator("#concept .picture").first.click()
    expect(page.locator(".stored-photo")).to_contain_text("✓ zebra")


def test_confusion_view_explains_breeds_and_reveals_mislabelled_image(page):
    page.get_by_role("button", name="Confusions").click()
    page.get_by_role("button", name="beagle predicted as English foxhound").click()
    expect(page.locator("#evidence h3").nth(1)).to_have_text("Why English foxhound wins")
    wait_until_idle(page)
    name, contribution = read_ranked_rows(page.locator("#evidence ul").first)[0]
    assert name.startswith("English foxhound #")
    assert contribution > 0

    # The model does not confuse dissimilar breeds, so this is a label error.
    page.get_by_role("button", name="1 beagle predicted as Samoyed").click()
    expect(page.locator("#evidence h2").first).to_have_text("beagle or Samoyed?")
    page.locator("#evidence .picture").first.click()
    expect(page.locator(".stored-photo")).to_contain_text("planted.jpg")
    expect(page.locator(".stored-photo")).to_contain_text("✗ beagle, taken for Samoyed")
    assert read_ranked_rows(page.locator(".sides ul").first)[0][0].startswith("Samoyed #")


def test_shared_view_groups_hound_classes(page):
    page.get_by_role("button", name="Shared concepts").click()
    expect(page.locator(".titles button")).to_have_count(4)
    titles = page.locator(".titles button").all_text_contents()
    dots = read_chart_traces(page, "#centre")[2]
    shared_classes = {
        titles[int(x)] for x, row in zip(dots["x"], dots["y"], strict=True) if row == 0
    }
    assert {"beagle", "English foxhound"} <= shared_classes
    page.locator(".rows button").first.click()
    page.get_by_label("The cluster's name").fill("hounds")
    expect(page.locator(".rows button").first).to_have_text("hounds")


@pytest.mark.figures
def test_phrase_search_finds_zebra_stripes(page):
    page.get_by_label("Search", exact=True).fill("black and white stripes")
    page.get_by_role("option", name="in the photos").click()
    page.get_by_role("button", name="Search the photos").click()
    expect(page.locator("#centre")).to_contain_text("Searched all 121 photos.", timeout=350_000)
    page.locator(".matches .picture").nth(9).click()
    expect(page.locator("#centre h2")).to_have_text("What makes zebra?")
