// Renders views into regions, and re-renders a view when its state keys change.

import { selectionView } from "./jobs/teach.js";
import { initJobControls } from "./jobs/work.js";
import {
  getNoun,
  getPluralNoun,
  getPluralTitle,
  getSelectedGroup,
  isRegression,
  loadModel,
  model,
  refreshNotes,
} from "./model.js";
import { getParam, navigate } from "./state.js";
import { formatCount, getElement, getErrorMessage, h, showToast, toNodes } from "./ui/dom.js";
import { addArrowNavigation } from "./ui/keyboard.js";
import { closePanel, renderUnavailableNotice } from "./ui/parts.js";
import { loadPlotly, purgePlots } from "./ui/plot.js";
import { hideTooltip } from "./ui/tip.js";
import { auditView } from "./views/audit/audit.js";
import { comparisonView } from "./views/audit/comparison.js";
import { sharedConceptsView } from "./views/cards.js";
import { classDetailView } from "./views/class.js";
import { classListView } from "./views/class-list.js";
import { classMapView } from "./views/class-map.js";
import { clusterView } from "./views/concepts/cluster.js";
import { conceptView, pinnedConceptsView } from "./views/concepts/concept.js";
import { filtersView } from "./views/concepts/filters.js";
import { conceptMapView } from "./views/concepts/hexagons.js";
import { phraseSearchView } from "./views/concepts/phrase.js";
import { getPinnedIds } from "./views/concepts/toolbar.js";
import { confusionsView } from "./views/confusions.js";
import { newImageView } from "./views/new-photo.js";
import { overviewView } from "./views/overview.js";
import { createSearchBox } from "./views/search.js";

/** @type {Task[]} */
const CLASSIFICATION_TASKS = ["single_label", "multi_label"];

/**
 * `sidePanel` is always visible with the view. A tab is hidden while `isEnabled` returns falsy.
 * A tab with `tasks` applies only to models of those tasks.
 * @type {Record<string, {title: string, view: View, sidePanel?: "classes" | "concept", isEnabled?: () => unknown, tasks?: Task[]}>}
 */
const TABS = {
  overview: { title: "Overview", view: overviewView },
  class: { title: "One class", view: classDetailView, sidePanel: "classes" },
  confusions: {
    title: "Confusions",
    view: confusionsView,
    sidePanel: "classes",
    tasks: ["single_label"],
  },
  shared: {
    title: "Shared concepts",
    view: sharedConceptsView,
    sidePanel: "classes",
    tasks: CLASSIFICATION_TASKS,
  },
  classes: {
    title: "Class map",
    view: classMapView,
    sidePanel: "classes",
    tasks: CLASSIFICATION_TASKS,
  },
  concepts: { title: "Concept map", view: conceptMapView, sidePanel: "concept" },
  filters: { title: "Filters", view: filtersView },
  photo: { title: "New photo", view: newImageView },
  audit: { title: "Audit", view: auditView, tasks: CLASSIFICATION_TASKS },
  comparison: { title: "Comparison", view: comparisonView, isEnabled: () => model.has_comparison },
  pinned: { title: "Pinned", view: pinnedConceptsView, isEnabled: () => getPinnedIds().length },
  phrase: { title: "Search", view: phraseSearchView, isEnabled: () => getParam("phrase") },
};

/** Defers loading Plotly until the first view and its images are painted. */
const PLOTLY_DELAY_MS = 300;

const getCurrentTab = () => (Object.hasOwn(TABS, getParam("tab")) ? getParam("tab") : "overview");

/** @param {string} tab */
const supportsTask = (tab) => TABS[tab].tasks?.includes(model.task) ?? true;

/** @type {View} */
const unavailableView = {
  stateKeys: ["tab"],
  render: () => renderUnavailableNotice(`“${TABS[getCurrentTab()].title}”`),
};

/** @type {View} */
const tabsView = {
  stateKeys: ["tab", "pins", "phrase"],
  render() {
    const buttons = Object.entries(TABS)
      .filter(
        ([tab, { isEnabled }]) =>
          tab === getCurrentTab() || (supportsTask(tab) && (!isEnabled || isEnabled())),
      )
      .map(([tab, { title }]) => {
        const panelReset = tab === "overview" && { concept: null, group: null };
        const attributes = {
          "aria-pressed": tab === getCurrentTab(),
          "data-key": `tab ${tab}`,
          onclick: () => navigate({ tab, ...panelReset }),
        };
        const count = tab === "pinned" && h("span.count", {}, getPinnedIds().length);
        return h("button", attributes, title, count);
      });
    return addArrowNavigation("Views", h("div", {}, buttons));
  },
};

/** @type {Map<string, {view: View, state: string}>} */
const renderedRegions = new Map();

/** @param {string} id @param {View} view */
async function renderRegion(id, view) {
  const renderRequest = { view, state: JSON.stringify(view.stateKeys.map(getParam)) };
  if (
    renderedRegions.get(id)?.view === view &&
    renderedRegions.get(id)?.state === renderRequest.state
  )
    return view.updateSelection?.();
  renderedRegions.set(id, renderRequest);
  const region = getElement(id);
  region.ariaBusy = "true";
  const content = await (async () => view.render())().catch((error) =>
    h("p.error", {}, getErrorMessage(error)),
  );
  if (renderedRegions.get(id) !== renderRequest) return;
  replaceContent(region, content);
  region.ariaBusy = null;
  view.updateSelection?.();
  resetScroll(id);
  if (id === "centre") setTimeout(loadPlotly, PLOTLY_DELAY_MS);
}

/** The height of a `data-reveal` element that is scrolled into view. */
const REVEAL_HEIGHT_PX = 380;
/** State keys by region. A change resets the region's scroll position. @type {Record<string, StateKey[]>} */
const SCROLL_RESET_KEYS = { centre: ["tab", "class", "photo", "other"], concept: ["concept"] };
/** @type {Record<string, string>} */
const lastScrollStates = {};

/** @param {string} id */
function resetScroll(id) {
  const scrollState = String(SCROLL_RESET_KEYS[id]?.map(getParam));
  if (!SCROLL_RESET_KEYS[id] || scrollState === lastScrollStates[id]) return;
  lastScrollStates[id] = scrollState;
  const revealTarget = getElement(id).querySelector("[data-reveal]");
  if (!revealTarget) getElement(id).closest("main, aside")?.scrollTo(0, 0);
  else
    getElement(id).scrollBy(
      0,
      Math.max(0, revealTarget.getBoundingClientRect().top + REVEAL_HEIGHT_PX - innerHeight),
    );
}

/** Replace the region's children, preserving focus and scroll offsets. @param {HTMLElement} region @param {Child} content */
function replaceContent(region, content) {
  const getKeyedElements = () => [...region.querySelectorAll("[data-key]")];
  const getKey = (/** @type {Element} */ node) => node.getAttribute("data-key");
  const focusedKey = getFocusedKey(region);
  const scrollOffsets = new Map(
    [...region.querySelectorAll(".scrolls")].map((node) => [
      getKey(node),
      [node.scrollLeft, node.scrollTop],
    ]),
  );
  purgePlots(region);
  region.replaceChildren(...toNodes(content));
  for (const node of getKeyedElements()) {
    const [left, top] = scrollOffsets.get(getKey(node)) ?? [];
    if (left || top) node.scrollTo(left, top);
    if (getKey(node) === focusedKey && node instanceof HTMLElement)
      node.focus({ preventScroll: true });
  }
}

/** @param {HTMLElement} region */
function getFocusedKey(region) {
  // A reused field is already detached and has lost focus, so fall back to `lastFocused`.
  const active = document.activeElement === document.body ? lastFocused : document.activeElement;
  const isInRegion = active && (region.contains(active) || !active.isConnected);
  return isInRegion ? active.getAttribute("data-key") : null;
}

/** @type {Element | null} */
let lastFocused = null;

function renderPage() {
  hideTooltip();
  const { view, sidePanel } = supportsTask(getCurrentTab())
    ? TABS[getCurrentTab()]
    : { view: unavailableView };
  const minClassCount = isRegression() ? 2 : 1;
  getElement("class-list").hidden = sidePanel !== "classes" || model.classes.length < minClassCount;
  getElement("panel").hidden = sidePanel !== "concept" && getSelectedGroup() === undefined;
  const regions = {
    tabs: tabsView,
    centre: view,
    concept: conceptView,
    cluster: clusterView,
    selection: selectionView,
  };
  for (const [id, regionView] of Object.entries(regions)) renderRegion(id, regionView);
  if (!getElement("class-list").hidden) renderRegion("class-list", classListView);
}

async function initPage() {
  await loadModel();
  TABS.class.title = `One ${getNoun()}`;
  getElement("class-list").ariaLabel = getPluralTitle();
  document.title = `${model.name} · conceptserve explorer`;
  getElement("about").textContent = [
    `${model.name}, ${model.layer}`,
    formatCount(model.classes.length, getNoun(), getPluralNoun()),
    formatCount(model.concepts.length, "concept"),
  ].join(" · ");
  getElement("search").append(...createSearchBox());
  initJobControls();
  addEventListener("focusin", (event) => {
    lastFocused = /** @type {Element} */ (event.target);
  });
  addEventListener("keydown", ({ key, target }) => {
    if (key !== "Escape") return;
    hideTooltip();
    if (/** @type {Element} */ (target).matches("#panel, #panel button")) closePanel();
  });
  addEventListener("hashchange", renderPage);
  addEventListener("redraw", (event) => {
    if (event instanceof CustomEvent) renderedRegions.delete(event.detail);
    else renderedRegions.clear();
    renderPage();
  });
  addEventListener("focus", () => refreshNotes().catch(() => {}));
  addEventListener("unhandledrejection", (event) => {
    event.preventDefault();
    showToast(getErrorMessage(event.reason));
  });
  renderPage();
}

initPage().catch((error) =>
  getElement("centre").replaceChildren(h("p.error", {}, getErrorMessage(error))),
);
