// The confusion matrix of the selected classes, and details of the selected cell.

import { getCards, getImages } from "../api.js";
import { getErrorColour } from "../measure.js";
import {
  classes,
  getClassName,
  getComparedClasses,
  getFocusedClass,
  getImageNoun,
  getSelectedClasses,
  model,
} from "../model.js";
import { getIntegerParam, getParam, navigate } from "../state.js";
import { formatCount, h, renderHeading } from "../ui/dom.js";
import { renderExportLink } from "../ui/export.js";
import { renderImageGrid } from "../ui/images.js";
import { addArrowNavigation } from "../ui/keyboard.js";
import { describeComparedClasses, renderMissingGalleryNotice, showConfusion } from "../ui/parts.js";
import { createTooltipHandlers } from "../ui/tip.js";
import { renderClassPair } from "./pair.js";

const MAX_COLUMNS = 18;
const MAX_HORIZONTAL_HEADERS = 7;
/** The column that aggregates all predicted classes without a dedicated column. */
const OTHERS_COLUMN = "others";

/** @typedef {number | typeof OTHERS_COLUMN} Column */

/** @param {ClassCard[]} cards @returns the incorrectly predicted labels, by descending count */
function rankConfusedClasses(cards) {
  /** @type {Map<number, number>} */
  const totals = new Map();
  for (const { label, predictions } of cards) {
    for (const [key, count] of Object.entries(predictions)) {
      if (Number(key) !== label) totals.set(Number(key), (totals.get(Number(key)) ?? 0) + count);
    }
  }
  return [...totals].sort((a, b) => b[1] - a[1]).map(([label]) => label);
}

/**
 * Return the column in the URL, else the other class of a selected pair, else the top confusion.
 * @param {ClassCard} card @returns {Column}
 */
function getSelectedColumn(card) {
  if (getParam("other") === OTHERS_COLUMN) return OTHERS_COLUMN;
  const requestedColumn = getIntegerParam("other");
  if (requestedColumn !== undefined && requestedColumn < model.labels.length)
    return requestedColumn;
  const isInSelectedPair =
    getSelectedClasses().length === 2 && getSelectedClasses().includes(card.label);
  const contrastClasses = [
    ...(isInSelectedPair ? getSelectedClasses() : []),
    ...rankConfusedClasses([card]),
    ...classes.keys(),
  ];
  return contrastClasses.find((label) => label !== card.label) ?? card.label;
}

/** @type {View} */
export const confusionsView = {
  stateKeys: ["classes", "class", "other"],
  async render() {
    const [title, label] = ["What is confused with what?", getFocusedClass()];
    if (label === undefined || !model.has_gallery) {
      return [renderHeading(title), renderMissingGalleryNotice("confusions to show")];
    }
    const labels = [...new Set([...getComparedClasses(), label])];
    const cards = await getCards(labels);
    const card = cards[labels.indexOf(label)];
    const columns = [...new Set([...labels, ...rankConfusedClasses(cards)])].slice(0, MAX_COLUMNS);
    const column = getSelectedColumn(card);
    if (column !== OTHERS_COLUMN && !columns.includes(column)) columns.push(column);
    const hint = `The counts are ${getImageNoun()}s. Rows are true classes, and columns are predictions. Press a count to see why.${describeComparedClasses()}`;
    const evidence =
      column === OTHERS_COLUMN
        ? await renderOtherErrors(card, columns)
        : column === label
          ? await renderCorrectImages(label)
          : await renderClassPair(label, column, rankConfusedClasses([card]));
    return [
      renderHeading(title, hint),
      renderMatrix(cards, columns, label, column),
      h("section", { id: "evidence", "data-reveal": getParam("other") !== "" }, evidence),
    ];
  },
};

/** @param {ClassCard[]} cards @param {number[]} labels @param {number} selectedRow @param {Column} selectedColumn */
function renderMatrix(cards, labels, selectedRow, selectedColumn) {
  /** @param {ClassCard} card @param {Column} column */
  const getCount = ({ label, predictions }, column) =>
    column === OTHERS_COLUMN
      ? labels.reduce(
          (remainder, predictedLabel) => remainder - (predictions[predictedLabel] ?? 0),
          getImageCount(label),
        )
      : (predictions[column] ?? 0);
  /** @type {Column[]} */
  const columns = cards.some((card) => getCount(card, OTHERS_COLUMN))
    ? [...labels, OTHERS_COLUMN]
    : labels;
  const headers = columns
    .map(getColumnName)
    .map((name) => h("th", { scope: "col", title: name }, h("span", {}, name)));
  const rows = cards.map((card) =>
    h(
      "tr",
      {},
      h("th", { scope: "row", title: getClassName(card.label) }, getClassName(card.label)),
      columns.map((column) => {
        const pressed = card.label === selectedRow && column === selectedColumn;
        return h("td", {}, renderCell(card.label, column, getCount(card, column), pressed));
      }),
    ),
  );
  const table = h(
    columns.length > MAX_HORIZONTAL_HEADERS ? "table.confusion.slanted" : "table.confusion",
    { style: `--columns:${columns.length}` },
    h("tr", {}, h("td"), headers),
    rows,
  );
  return addArrowNavigation("The confusion matrix", h("div", {}, table));
}

/** @param {number} label */
const getImageCount = (label) => classes.get(label)?.photos ?? 0;

/** @param {Column} column */
const getColumnName = (column) =>
  column === OTHERS_COLUMN ? "other classes" : getClassName(column);

/** @param {number} label @param {Column} column @param {number} count @param {boolean} pressed */
function renderCell(label, column, count, pressed) {
  if (!count) return null;
  const text = `${count} ${getClassName(label)} predicted as ${getColumnName(column)}`;
  // Cap the intensity to preserve contrast with dark text.
  const background = getErrorColour(Math.min(0.5, 0.08 + (1.5 * count) / getImageCount(label)));
  const attributes = {
    style: label !== column && `background:${background}`,
    "aria-label": text,
    "aria-pressed": pressed,
    "data-key": `cell ${label} ${column}`,
    onclick: () => navigate({ class: label, other: column }),
  };
  return h("button", { ...attributes, ...createTooltipHandlers(() => text) }, count);
}

/** @param {number} label */
async function renderCorrectImages(label) {
  const images = (await getImages(label)).filter(({ predicted }) => predicted === label);
  const title = `${formatCount(images.length, "photo")} of ${getClassName(label)} predicted right`;
  return [renderHeading(title, "The surest come first."), renderImageGrid(images, title)];
}

/** @param {ClassCard} card @param {number[]} columns the predicted labels to exclude */
async function renderOtherErrors(card, columns) {
  const images = (await getImages(card.label)).filter(
    (image) => !columns.includes(image.predicted),
  );
  const groups = [...Map.groupBy(images, (image) => image.predicted)].map(
    ([contrastClass, members]) => {
      const onclick = () => showConfusion(card.label, contrastClass);
      const link = h(
        "button.link",
        { onclick, title: getClassName(contrastClass) },
        getClassName(contrastClass),
      );
      return h(
        "article",
        {},
        h("h3", {}, link),
        renderImageGrid(
          members,
          `${getClassName(card.label)} taken for ${getClassName(contrastClass)}`,
        ),
      );
    },
  );
  const title = `${formatCount(images.length, "photo")} of ${getClassName(card.label)} taken for other classes`;
  return [
    renderHeading(
      title,
      "Press a class to see why.",
      renderExportLink(
        images.map((image) => image.number),
        title,
      ),
    ),
    h("div.rivals", {}, groups),
  ];
}
