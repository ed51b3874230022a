"""How soon the explorer is usable, and how soon a click is answered, on a generated bundle.

.venv/bin/python benchmarks/explorer.py [--classes 143] [--concepts 1211] [--photos 50]
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from playwright.sync_api import sync_playwright

from generated import write_generated_bundle
from processes import Explorer

# Measures from a click until no element is busy and the next frame is painted. The "why" lists,
# which run the model, are excluded.
_TIMING_SCRIPT = """
const painted = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
window.settled = async (busy = "[aria-busy]:is([id], .plot)") => {
  do await painted();
  while (document.querySelector(busy) || !document.querySelector("#tabs button"));
  return performance.now();
};
addEventListener("click", ({ timeStamp }) => {
  const changed = new Promise((done) => addEventListener("hashchange", done, { once: true }));
  window.answered = changed.then(() => settled()).then((now) => now - timeStamp);
}, true);
"""


def iter_click_targets(page, round_index):
    """Yield (name, locator, position). Targets vary by `round_index` to avoid the page's cache."""

    def get_tab(name):
        return page.locator("#tabs button", has_text=name)

    first_class = 10 * round_index
    yield "a weak class, from the overview", page.locator("#weak button").nth(round_index % 5), None
    page.goto(
        f"{page.url.partition('#')[0]}#tab=shared"
        f"&classes={first_class},{first_class + 1},{first_class + 2}"
    )
    yield "a class, onto the cards", page.locator(f"[data-key='class {first_class + 3}']"), None
    yield "a class's concepts and matrix", page.locator(".titles button").first, None
    yield "a photo", page.locator(".heads button").last, None
    yield "another measure", page.locator(".switch button").last, None
    yield "the class map", get_tab("Class map"), None
    yield "the concept map", get_tab("Concept map"), None
    yield "a hexagon", page.locator(".hexagons svg"), {"x": 40 + 25 * round_index, "y": 100}
    yield "the filters", get_tab("Filters"), None
    yield "the confusions", get_tab("Confusions"), None
    yield "a cell of the confusion matrix", page.locator(".confusion button").last, None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=143)
    parser.add_argument("--concepts", type=int, default=1211)
    parser.add_argument("--photos", type=int, default=50)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        bundle = write_generated_bundle(
            Path(directory, "b"), args.concepts, args.classes, args.photos
        )
        os.sync()
        start_time = time.perf_counter()
        with Explorer(bundle.path) as server:
            print(f"The command is ready after {time.perf_counter() - start_time:.1f} s")
            browser, times = (
                playwright.chromium.launch(executable_path=shutil.which("chromium")),
                defaultdict(list),
            )
            for round_index in range(7):
                page = browser.new_page(viewport={"width": 1440, "height": 900})
                page.add_init_script(_TIMING_SCRIPT)
                page.goto(server.page)
                times["the first view, with nothing cached"].append(
                    page.evaluate("() => settled()")
                )
                times["the charts' library has loaded too"].append(
                    page.wait_for_function("() => window.Plotly && performance.now()").json_value()
                )
                for name, target, position in iter_click_targets(page, round_index):
                    page.evaluate("() => settled('[aria-busy]')")
                    page.wait_for_timeout(400)
                    # On the map, a label may cover `position`. Clicking it opens the same panel.
                    target.click(position=position, force=bool(position))
                    times[name].append(page.evaluate("() => answered"))
                page.evaluate("() => settled('[aria-busy]')")
                page.close()
            print("| What | Median | Slowest |\n|---|---|---|")
            for name, durations in times.items():
                print(
                    f"| {name} | {statistics.median(durations):.0f} ms | {max(durations):.0f} ms |"
                )


if __name__ == "__main__":
    main()
