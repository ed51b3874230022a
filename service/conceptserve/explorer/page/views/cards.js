// The shared concepts view: one column per selected class, one row per concept cluster.

import { getCards } from "../api.js";
import { getMeasure, renderColourLegend, renderMeasureSwitch } from "../measure.js";
import { concepts, getClassName, getComparedClasses, getGroupName, model } from "../model.js";
import { formatCount, h, renderEmptyState, renderHeading } from "../ui/dom.js";
import { addArrowNavigation } from "../ui/keyboard.js";
import {
  describeComparedClasses,
  renderConceptTooltip,
  renderMissingGalleryNotice,
  renderPatchStrip,
  showClass,
  showCluster,
  showConcept,
} from "../ui/parts.js";
import { AXIS_DEFAULTS, createReferenceLine, GREY, renderPlot, TEXT_COLOUR } from "../ui/plot.js";
import { renderTerm } from "../ui/terms.js";

const ROW_HEIGHT = 40;
const HISTOGRAM_HEIGHT = 52;
const BOTTOM_MARGIN = 24;
const SIDE_WIDTH_FRACTION = 0.13;
const BIN_COUNT = 10;
const MAX_HORIZONTAL_TITLES = 4;
/** Relative to a class's strongest concept. Weaker entries would link unrelated classes. */
const MIN_RELATIVE_MAGNITUDE = 0.1;

/** @param {ConceptEntry} entry */
const getEntryGroup = (entry) => concepts.get(entry.id)?.group ?? 0;

/** Return the entries whose value exceeds the measure's centre. @param {ConceptEntry[]} row */
function filterSupportingEntries(row) {
  const { getValue, centre } = getMeasure();
  return row.filter((entry) => getValue(entry) > centre);
}

/** Count the classes that a cluster supports. @param {ConceptEntry[]} row */
const countSupportedClasses = (row) =>
  new Set(filterSupportingEntries(row).map((entry) => entry.label)).size;

/** @type {View} */
export const sharedConceptsView = {
  stateKeys: ["classes", "measure"],
  async render() {
    const title = "What do these classes share?";
    if (!model.classes.length)
      return [renderHeading(title), renderMissingGalleryNotice("classes to compare")];
    const labels = getComparedClasses();
    const { getValue, centre, isRelevant, renderDescription } = getMeasure();
    const getMagnitude = (/** @type {ConceptEntry} */ entry) => Math.abs(getValue(entry) - centre);
    const entries = (await getCards(labels)).flatMap(({ concepts }) => {
      const minMagnitude = MIN_RELATIVE_MAGNITUDE * Math.max(...concepts.map(getMagnitude));
      return concepts.filter((entry) => isRelevant(entry) && getMagnitude(entry) >= minMagnitude);
    });
    const hint = [
      ["Each row is a ", renderTerm("cluster"), " of similar concepts, and each dot is a "],
      [renderTerm("concept"), ". A line joins classes that rely on the same cluster. "],
      [renderDescription(), describeComparedClasses(), " ", renderColourLegend()],
    ];
    const header = renderHeading(title, hint, renderMeasureSwitch());
    if (!entries.length)
      return [header, renderEmptyState("No concept that is shown matters to these classes.")];
    const sumValues = (/** @type {ConceptEntry[]} */ row) =>
      row.reduce((sum, entry) => sum + getValue(entry) - centre, 0);
    const rows = [...Map.groupBy(entries, getEntryGroup).values()];
    rows.sort(
      (a, b) => countSupportedClasses(b) - countSupportedClasses(a) || sumValues(b) - sumValues(a),
    );
    const names = h(
      "div.rows",
      { style: `margin-top:${HISTOGRAM_HEIGHT}px;--row:${ROW_HEIGHT}px` },
      rows.map(renderRowHeader),
    );
    return [
      header,
      h(
        "div.cards",
        {},
        renderColumnTitles(labels),
        addArrowNavigation("Clusters", names),
        renderChart(labels, rows),
      ),
    ];
  },
};

/** Render the class titles, rotated above MAX_HORIZONTAL_TITLES. @param {number[]} labels */
function renderColumnTitles(labels) {
  const names = labels.map((label) =>
    h(
      "span",
      {},
      h(
        "button.link",
        { onclick: () => showClass(label), title: getClassName(label) },
        getClassName(label),
      ),
    ),
  );
  const renderSideTitle = (/** @type {string} */ text) =>
    h("span.hint", { style: `flex:0 0 ${100 * SIDE_WIDTH_FRACTION}%` }, text);
  const tag = labels.length > MAX_HORIZONTAL_TITLES ? "div.titles.slanted" : "div.titles";
  return addArrowNavigation(
    "Classes",
    h(tag, {}, renderSideTitle("All of them"), names, renderSideTitle("Count")),
  );
}

/** @param {ConceptEntry[]} row */
function renderRowHeader(row) {
  const [group, { getValue }] = [getEntryGroup(row[0]), getMeasure()];
  const strongest = row.reduce((best, entry) => (getValue(entry) > getValue(best) ? entry : best));
  return h(
    "button",
    { "data-key": `group ${group}`, title: getGroupName(group), onclick: () => showCluster(group) },
    renderPatchStrip(strongest.id, 2),
    h("span.name", {}, getGroupName(group)),
  );
}

/**
 * Plot all cards on one axis, one unit per card, which is several times faster than subplots.
 * @param {number[]} labels @param {ConceptEntry[][]} rows
 */
function renderChart(labels, rows) {
  const { getValue, getColour, centre, getAxisRange, name } = getMeasure();
  const entries = rows.flat();
  const rowIndices = rows.flatMap((row, index) => row.map(() => index));
  const [low, high] = getAxisRange(entries.map(getValue));
  /** @param {number} cardIndex @param {number} amount */
  const toAxisX = (cardIndex, amount) => cardIndex + 0.04 + (0.92 * (amount - low)) / (high - low);
  const getEntryX = (/** @type {ConceptEntry} */ entry) =>
    toAxisX(labels.indexOf(entry.label), getValue(entry));
  const [top, bottom] = [-0.5 - HISTOGRAM_HEIGHT / ROW_HEIGHT, rows.length - 0.5];

  const getBinIndex = (/** @type {ConceptEntry} */ entry) =>
    Math.floor((BIN_COUNT * (getValue(entry) - low)) / (high - low));
  const bins = [
    ...Map.groupBy(
      entries,
      (entry) => labels.indexOf(entry.label) * BIN_COUNT + getBinIndex(entry),
    ),
  ];
  const maxBinCount = Math.max(...bins.map(([, members]) => members.length));
  const histograms = {
    type: "bar",
    x: bins.map(([index]) =>
      toAxisX(
        Math.floor(index / BIN_COUNT),
        low + (((index % BIN_COUNT) + 0.5) * (high - low)) / BIN_COUNT,
      ),
    ),
    y: bins.map(([, members]) => ((top + 0.9) * members.length) / maxBinCount),
    base: -0.7,
    width: 0.8 / BIN_COUNT,
    marker: { color: "#b4bdc7" },
  };
  const spans = rows.map((row) =>
    countSupportedClasses(row) > 1 ? filterSupportingEntries(row).map(getEntryX) : [],
  );
  const links = {
    mode: "lines",
    x: spans.flatMap((span) => (span.length ? [Math.min(...span), Math.max(...span), null] : [])),
    y: spans.flatMap((span, index) => (span.length ? [index, index, null] : [])),
    line: { color: GREY, width: 1.5 },
  };
  const dots = {
    mode: "markers",
    x: entries.map(getEntryX),
    y: rowIndices,
    customdata: entries.map((_, index) => index),
    marker: {
      size: 11,
      color: entries.map(getColour),
      opacity: 1,
      line: { color: "#66717d", width: 0.7 },
    },
  };
  const boxes = {
    type: "box",
    orientation: "h",
    xaxis: "x2",
    x: entries.map(getValue),
    y: rowIndices,
    boxpoints: false,
    width: 0.4,
    fillcolor: "#e4e8ec",
    line: { color: "#66717d", width: 1 },
  };
  const counts = {
    type: "bar",
    orientation: "h",
    xaxis: "x3",
    x: rows.map((row) => row.length),
    width: 0.4,
    y: rows.map((_, index) => index),
    text: rows.map((row) => row.length),
    textposition: "outside",
    marker: { color: "#b4bdc7" },
    textfont: { color: TEXT_COLOUR },
  };
  const ticks = [centre, centre ? 1 : Number((0.8 * high).toPrecision(1))].slice(
    0,
    labels.length > 7 ? 1 : 2,
  );
  const axis = { ...AXIS_DEFAULTS, showgrid: false };
  const panel = { type: "rect", layer: "below", fillcolor: "#f6f7f9", line: { width: 0 } };
  const layout = {
    height: HISTOGRAM_HEIGHT + ROW_HEIGHT * rows.length + BOTTOM_MARGIN,
    margin: { l: 0, r: 0, t: 0, b: BOTTOM_MARGIN },
    barmode: "overlay",
    xaxis: {
      ...axis,
      domain: [SIDE_WIDTH_FRACTION, 1 - SIDE_WIDTH_FRACTION],
      range: [0, labels.length],
      tickangle: 0,
      tickvals: labels.flatMap((_, cardIndex) => ticks.map((tick) => toAxisX(cardIndex, tick))),
      ticktext: labels.flatMap(() => ticks),
    },
    xaxis2: {
      ...axis,
      domain: [0.005, SIDE_WIDTH_FRACTION - 0.01],
      range: [low, high],
      tickvals: ticks,
    },
    xaxis3: {
      ...axis,
      domain: [1.01 - SIDE_WIDTH_FRACTION, 1],
      range: [0, 1.45 * Math.max(...counts.x)],
      visible: false,
    },
    yaxis: { ...axis, range: [bottom, top], visible: false },
    shapes: labels.flatMap((_, cardIndex) => [
      { ...panel, x0: cardIndex + 0.02, x1: cardIndex + 0.98, y0: top, y1: bottom },
      createReferenceLine("x", toAxisX(cardIndex, centre), { yref: "y", y0: top, y1: bottom }),
    ]),
  };
  const label = `${name} of ${formatCount(entries.length, "concept")}, by class and cluster`;
  return renderPlot(label, [histograms, links, dots, boxes, counts], layout, {
    click: (/** @type {number} */ index) => showConcept(entries[index].id),
    tooltip: (index) => renderConceptTooltip(entries[index].id, entries[index]),
  });
}
