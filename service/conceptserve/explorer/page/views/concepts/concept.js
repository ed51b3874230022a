// The concept view (patches, classes, co-occurring concepts) and the pinned concepts view.

import { getConcept } from "../../api.js";
import { isSelectingPatches, renderPatchGrid, startPatchSelection } from "../../jobs/teach.js";
import { getMeasure, MAX_Q_VALUE, renderMeasureSwitch } from "../../measure.js";
import {
  concepts,
  getClassName,
  getConceptName,
  getImageNoun,
  getNameOrigin,
  getPluralTitle,
  getSelectedConcept,
  model,
} from "../../model.js";
import { getNoteField } from "../../notes.js";
import { toggleItem } from "../../state.js";
import { renderLollipopChart } from "../../ui/breakdown.js";
import {
  formatCount,
  formatPercent,
  formatSigned,
  h,
  renderEmptyState,
  renderHeading,
} from "../../ui/dom.js";
import { renderExportLink } from "../../ui/export.js";
import { focusRegion } from "../../ui/keyboard.js";
import { closePanel, renderClassLink, renderConceptLink, showView } from "../../ui/parts.js";
import { renderTerm } from "../../ui/terms.js";
import { getPinnedIds, MAX_PINS, renderToolbar } from "./toolbar.js";

const INITIAL_PATCH_COUNT = 8;
const MAX_ROWS = 5;

function beginTeaching() {
  const region = document.activeElement?.closest("#panel") ? "panel" : "centre";
  startPatchSelection();
  focusRegion(region);
}

/** @param {string} id @param {Patch[]} patches */
function renderPatchSection(id, patches) {
  const emptyMessage = `It is seen in no ${getImageNoun()}.`;
  if (!patches.length) return model.has_gallery ? renderEmptyState(emptyMessage) : null;
  const initialCount = isSelectingPatches() ? patches.length : INITIAL_PATCH_COUNT;
  const grid = renderPatchGrid(patches.slice(0, initialCount));
  function onclick() {
    const fullGrid = renderPatchGrid(patches);
    grid.replaceWith(fullGrid);
    fullGrid.querySelectorAll("button")[initialCount].focus();
    expandButton.remove();
  }
  const expandButton = h("button.link", { onclick }, `All ${patches.length} patches`);
  const teachButton = h("button.link", { onclick: beginTeaching }, "Pick some to teach…");
  const links = [
    patches.length > initialCount && expandButton,
    renderExportLink(
      patches.map((patch) => patch.photo),
      getConceptName(id),
    ),
    !isSelectingPatches() && teachButton,
  ];
  return [grid, h("div.patch-links", {}, links)];
}

/** @param {Concept} concept */
function renderMetadata({ id, category, samples, auc, detectable }) {
  const items = [
    category === "discovered" ? renderTerm("discovered") : category,
    getNameOrigin(id) && renderTerm("model-labelled"),
    formatCount(samples, "example"),
    auc && [renderTerm("detector AUC"), ` ${auc.toFixed(2)}`],
    !detectable && "too weak to be reported",
  ].filter(Boolean);
  return h(
    "p.hint",
    {},
    items.map((item, index) => [index > 0 && " · ", item]),
  );
}

/** @param {ConceptEntry[]} entries significant entries only @param {ConceptEntry} mainEntry */
function renderRespondingClasses(entries, mainEntry) {
  const { key, getValue, formatEntry, centre, isRelevant } = getMeasure();
  const getMagnitude = (/** @type {ConceptEntry} */ entry) => Math.abs(getValue(entry) - centre);
  const rankedEntries = entries
    .filter(isRelevant)
    .sort((a, b) => getMagnitude(b) - getMagnitude(a));
  const rows = rankedEntries
    .slice(0, MAX_ROWS)
    .sort((a, b) => getValue(b) - getValue(a))
    .map((entry) => ({
      name: renderClassLink(entry.label),
      value: getValue(entry),
      text: formatEntry(entry),
    }));
  const isMainInsignificant =
    key === "contribution" && mainEntry.q_value > MAX_Q_VALUE && isRelevant(mainEntry);
  const name = key === "score" ? renderTerm("TCAV score") : ["mean ", renderTerm(key)];
  return h(
    "section.users",
    {},
    h(
      "h3",
      {},
      `${getPluralTitle()} that respond to it `,
      rows.length > 0 && h("span.hint", {}, name),
    ),
    renderLollipopChart(rows, centre),
    (!rows.length || isMainInsignificant) &&
      h(
        "p.hint",
        {},
        `${rows.length ? "No other" : "None"} responds more than it does to `,
        [renderTerm("random concepts"), "."],
        isMainInsignificant &&
          ` It still adds ${formatSigned(mainEntry.contribution)} to ${getClassName(mainEntry.label)}.`,
      ),
  );
}

/** @param {ConceptDetail["accuracy"]} classRows */
function renderAccuracyTable(classRows) {
  const titles = ["Accuracy", "With it", "Without"].map((title) =>
    h("th", { scope: "col" }, title),
  );
  const rows = classRows.map(({ label, images, accuracy }) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, renderClassLink(label)),
      accuracy.map((value, index) =>
        h("td.number", {}, formatPercent(value), h("span.hint", {}, ` of ${images[index]}`)),
      ),
    ),
  );
  return h("table.with-concept", {}, h("tr", {}, titles), rows);
}

/** @param {Concept} concept */
async function renderDetails({ id }) {
  const { patches, classes, together: cooccurrences, main_entry, accuracy } = await getConcept(id);
  const cooccurrenceRows = cooccurrences
    .slice(0, MAX_ROWS)
    .map(({ id, photos: imageCount, of: totalCount }) => ({
      name: renderConceptLink(id),
      value: imageCount / totalCount,
      text: formatPercent(imageCount / totalCount),
      neutral: true,
    }));
  return [
    renderPatchSection(id, patches),
    accuracy.length > 0 && renderAccuracyTable(accuracy),
    main_entry && renderRespondingClasses(classes, main_entry),
    cooccurrenceRows.length > 0 && [
      h("h3", {}, `Seen with it, in ${formatCount(cooccurrences[0].of, "photo")}`),
      renderLollipopChart(cooccurrenceRows),
    ],
  ];
}

export const renderCloseButton = () =>
  h("button.icon", { "aria-label": "Close the panel", onclick: closePanel }, "✕");

/** @type {View} */
export const conceptView = {
  stateKeys: ["concept", "measure", "pins"],
  async render() {
    const selected = getSelectedConcept();
    if (!selected) return null;
    const body = await renderDetails(selected);
    const name = getNoteField("concepts", selected.id, "name", "The concept's name", selected.name);
    return [
      h("p.kind", {}, renderTerm("concept", "Concept")),
      h("div.heading", {}, name, renderCloseButton()),
      renderMetadata(selected),
      renderToolbar(selected),
      body,
      getNoteField(
        "concepts",
        selected.id,
        "text",
        "A note on the concept",
        "A note on this concept…",
      ),
    ];
  },
};

/** @type {View} */
export const pinnedConceptsView = {
  stateKeys: ["pins", "measure"],
  async render() {
    const pins = getPinnedIds();
    const columns = pins
      .flatMap((id) => concepts.get(id) ?? [])
      .map(async (concept) => {
        const onclick = () => showView({ pins: toggleItem(pins, concept.id) });
        const unpin = h(
          "button.icon",
          { "aria-label": `Unpin ${getConceptName(concept.id)}`, onclick },
          "✕",
        );
        const header = h("div.heading", {}, h("h3", {}, renderConceptLink(concept.id)), unpin);
        return h("article", {}, header, renderMetadata(concept), await renderDetails(concept));
      });
    return [
      renderHeading(
        "How do these concepts differ?",
        `Open a concept and press Pin to add it here, up to ${MAX_PINS}.`,
        model.classes.length > 0 && renderMeasureSwitch(),
      ),
      columns.length
        ? h("div.columns.pins", {}, await Promise.all(columns))
        : renderEmptyState("No concept is pinned."),
    ];
  },
};
