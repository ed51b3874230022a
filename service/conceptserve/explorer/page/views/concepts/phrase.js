// The phrase search view. Patches that the labeller matches are rendered incrementally.

import { fetchJson } from "../../api.js";
import {
  getSelectedPatches,
  isPatchSelected,
  MIN_TEACH_IMAGES,
  openTeachDialog,
  renderPatchGrid,
  startPatchSelection,
} from "../../jobs/teach.js";
import { model } from "../../model.js";
import { getParam } from "../../state.js";
import {
  formatCount,
  getErrorMessage,
  h,
  invalidateRegion,
  renderEmptyState,
  renderHeading,
} from "../../ui/dom.js";
import { renderExportLink } from "../../ui/export.js";
import { renderMissingGalleryNotice } from "../../ui/parts.js";
import { renderTerm } from "../../ui/terms.js";

const MAX_CONFIDENT_MATCHES = 120;
const MAX_POSSIBLE_MATCHES = 44;

/** @typedef {PhraseMatches & {phrase: string, stopped: boolean, pending: boolean, error: string}} Search */

/** @type {Search | undefined} */
let currentSearch;

/** @param {string} phrase @returns {Search} */
const createSearch = (phrase) => ({
  ...{ phrase, patches: [], without: [], searched: 0, pending: false, error: "" },
  photos: model.classes.reduce((sum, classInfo) => sum + (classInfo.photos ?? 0), 0),
  // If the bake did not use the labeller, the first search may be a large download.
  stopped: !model.has_labeller,
});

/** Fetch one batch. Rendering requests the next, so a hidden view pauses. @param {Search} search */
async function fetchNextBatch(search) {
  search.pending = true;
  try {
    /** @type {PhraseMatches} */
    const batch = await fetchJson(`phrase/${search.searched}/${encodeURIComponent(search.phrase)}`);
    search.patches = [...search.patches, ...batch.patches].sort((a, b) => b.presence - a.presence);
    search.without.push(...batch.without);
    search.searched = batch.searched;
  } catch (error) {
    Object.assign(search, { error: getErrorMessage(error), stopped: true });
  }
  search.pending = false;
  if (getParam("tab") === "phrase") invalidateRegion("centre");
}

/** @type {View} */
export const phraseSearchView = {
  stateKeys: ["phrase"],
  render() {
    const phrase = getParam("phrase");
    if (!model.has_gallery)
      return [renderHeading("Search"), renderMissingGalleryNotice("photos to search")];
    if (!phrase)
      return [renderHeading("Search"), renderEmptyState("Type a phrase into the search box.")];
    if (currentSearch?.phrase !== phrase) currentSearch = createSearch(phrase);
    const search = currentSearch;
    if (!search.stopped && !search.pending && search.searched < search.photos)
      fetchNextBatch(search);

    const confidentMatches = search.patches
      .filter((patch) => patch.sure)
      .slice(0, MAX_CONFIDENT_MATCHES);
    const possibleMatches = search.patches
      .filter((patch) => !patch.sure)
      .slice(0, MAX_POSSIBLE_MATCHES);
    function teachFromMatches() {
      search.stopped = true;
      const negativeImages = search.without.slice(0, MAX_CONFIDENT_MATCHES);
      startPatchSelection({
        patches: [
          ...getSelectedPatches(),
          ...confidentMatches.filter((patch) => !isPatchSelected(patch)),
        ],
        name: phrase,
        without: negativeImages,
      });
      if (confidentMatches.length >= MIN_TEACH_IMAGES) openTeachDialog();
    }
    const teachButton = h(
      "button.primary",
      { onclick: teachFromMatches, disabled: !search.patches.length, "data-key": "teach phrase" },
      "Teach it as a concept…",
    );
    const hint = [
      [
        "The ",
        renderTerm("labeller"),
        " marks the ",
        renderTerm("patch"),
        " of each photo that fits your words",
      ],
      ` best. Teach it from ${MIN_TEACH_IMAGES} or more of them, and the service can report it too.`,
    ];
    /** @param {Child} title @param {Patch[]} patches */
    const renderMatchSection = (title, patches) =>
      patches.length > 0 &&
      h(
        "section.matches",
        {},
        h("h3", {}, title),
        renderPatchGrid(patches),
        renderExportLink(
          patches.map((patch) => patch.photo),
          phrase,
        ),
      );
    return [
      renderHeading(`Where is “${phrase}”?`, hint, teachButton),
      renderSearchStatus(search),
      search.error && h("p.error", {}, search.error),
      renderMatchSection("Sure matches", confidentMatches),
      renderMatchSection(
        ["Possible matches ", h("span.hint", {}, "the closest first; check them by eye")],
        possibleMatches,
      ),
    ];
  },
};

/** @param {Search} search */
function renderSearchStatus(search) {
  const { patches, searched: searchedCount, photos: imageCount, stopped } = search;
  if (searchedCount >= imageCount) {
    const advice = patches.length ? "" : " Nothing fits. Try other words for it.";
    return h(
      "p.lead",
      { role: "status" },
      `Searched all ${formatCount(imageCount, "photo")}.${advice}`,
    );
  }
  function onclick() {
    Object.assign(search, { stopped: !stopped, error: "" });
    invalidateRegion("centre");
  }
  const text = searchedCount
    ? `Searched ${searchedCount.toLocaleString("en")} of ${formatCount(imageCount, "photo")}.`
    : stopped
      ? "The labeller reads a few photos a second. Its first use downloads it (813 MB by default)."
      : "Starting the labeller…";
  return h(
    "div.searching",
    {},
    h("p.lead", {}, text),
    !stopped &&
      h("progress", { "aria-label": "Photos searched", max: imageCount, value: searchedCount }),
    h("button", { onclick, "data-key": "stop" }, stopped ? "Search the photos" : "Stop"),
  );
}
