// The class view: ranked concepts and a heatmap of their per-image contributions.

import { getCards, getMatrix } from "../api.js";
import {
  getDivergingColour,
  getImageMeasureKey,
  getMeasure,
  MAX_Q_VALUE,
  renderColourLegend,
  renderMeasureSwitch,
} from "../measure.js";
import {
  getClassName,
  getConceptName,
  getFocusedClass,
  getImageNoun,
  getNoun,
  getPluralNoun,
  isMultiLabel,
  isRegression,
  model,
} from "../model.js";
import { getIntegerParam, navigate } from "../state.js";
import { getRemainderRows } from "../ui/breakdown.js";
import { formatCount, formatPercent, formatSigned, h, renderHeading } from "../ui/dom.js";
import { renderExportLink } from "../ui/export.js";
import { formatOutcome, isMisclassified, renderImageGrid } from "../ui/images.js";
import { addArrowNavigation } from "../ui/keyboard.js";
import {
  renderMissingGalleryNotice,
  renderPatchStrip,
  renderThumbnail,
  showConcept,
  showConfusion,
} from "../ui/parts.js";
import { AXIS_DEFAULTS, renderPlot, TEXT_COLOUR } from "../ui/plot.js";
import { renderTerm } from "../ui/terms.js";
import { createTooltipHandlers } from "../ui/tip.js";
import { renderLabelErrors } from "./label-errors.js";
import { renderImageCard } from "./photo.js";

const ROW_HEIGHT = 58;
const MAX_LISTED_ERRORS = 10;
const MAX_SEPARATED_COLUMNS = 100;

/** @type {View} */
export const classDetailView = {
  stateKeys: ["class", "classes", "measure", "photo", "versus", "outlines"],
  async render() {
    const label = getFocusedClass();
    if (label === undefined)
      return [
        renderHeading(`One ${getNoun()}`),
        renderMissingGalleryNotice(`${getPluralNoun()} to show`),
      ];
    const [[card], matrix] = await Promise.all([
      getCards([label]),
      model.has_gallery ? getMatrix(label) : null,
    ]);
    const selectedImage = matrix?.photos.find(
      ({ number }) => number === getIntegerParam("photo"),
    )?.number;
    const imageCard = selectedImage === undefined ? null : await renderImageCard(selectedImage);
    const { key, getValue, name, isRelevant, renderDescription } = getMeasure();
    const breakdown = key === "contribution" ? card.breakdown : null;
    const topIds = breakdown?.concepts.slice(0, card.top_count).map(([id]) => id);
    const entries = card.concepts
      .filter((entry) => isRelevant(entry) && (topIds?.includes(entry.id) ?? true))
      .sort((a, b) => getValue(b) - getValue(a));
    const hint = [
      renderDescription(),
      entries.some((entry) => entry.q_value > MAX_Q_VALUE) && [
        " ≈ marks one that does no better than ",
        renderTerm("random concepts"),
        ".",
      ],
      matrix && [
        " Each column is a photo, coloured by each concept's ",
        getImageMeasureKey(),
        " in it. ",
      ],
      renderColourLegend(),
    ];
    const ranking = h(
      "div.ranking",
      { style: `--row:${ROW_HEIGHT}px` },
      h("div.top.hint", {}, h("span", {}, "Concept"), h("span", {}, name)),
      entries.map(renderRankingRow),
      breakdown &&
        getRemainderRows(breakdown, entries.length).map(({ name, value }) =>
          h(
            "div.remainder",
            {},
            h("span.name", {}, name),
            h("span.number", {}, formatSigned(value)),
          ),
        ),
    );
    return [
      renderHeading(
        `What ${isRegression() ? "raises or lowers" : "makes"} ${getClassName(label)}?`,
        null,
        matrix &&
          renderExportLink(
            matrix.photos.map((image) => image.number),
            getClassName(label),
          ),
        renderMeasureSwitch(),
      ),
      imageCard ??
        (matrix &&
          !isRegression() &&
          (isMultiLabel() ? renderLabelErrors : renderErrors)(matrix.photos)),
      h("p.hint", {}, hint),
      h(
        "div.class",
        {},
        addArrowNavigation("Concepts", ranking),
        matrix
          ? renderImageMatrix(matrix, entries, selectedImage)
          : renderMissingGalleryNotice("photos to show"),
      ),
    ];
  },
};

/** Render accuracy, the top confusion and the most confident errors. @param {GalleryImage[]} images */
function renderErrors(images) {
  const misclassified = images.filter(isMisclassified).reverse();
  const totalText = formatCount(images.length, getImageNoun());
  if (!misclassified.length)
    return h("p.lead", {}, `The model makes no mistake on its ${totalText}.`);
  const byPredictedClass = [...Map.groupBy(misclassified, (image) => image.predicted).values()];
  const [largestGroup] = byPredictedClass.sort((a, b) => b.length - a.length);
  const [{ label, predicted }] = largestGroup;
  const linkText = `Why ${formatCount(largestGroup.length, "is", "are")} taken for ${getClassName(predicted)}`;
  return h(
    "div.mistakes",
    {},
    h(
      "p.lead",
      {},
      model.is_held_out
        ? `The model gets ${formatPercent(1 - misclassified.length / images.length)} of its ${totalText} right. `
        : `The model gets ${misclassified.length} of its ${totalText} wrong, so check their labels. `,
      misclassified.length > MAX_LISTED_ERRORS && "These are its surest mistakes. ",
      h("button.link", { onclick: () => showConfusion(label, predicted) }, linkText),
    ),
    renderImageGrid(misclassified, `mistakes on ${getClassName(label)}`, MAX_LISTED_ERRORS),
  );
}

/** @param {ConceptEntry} entry */
function renderRankingRow(entry) {
  const { formatEntry } = getMeasure();
  const isSignificant = entry.q_value <= MAX_Q_VALUE;
  return h(
    "button.rank",
    { onclick: () => showConcept(entry.id), "data-key": `rank ${entry.id}` },
    h("span.name", {}, getConceptName(entry.id)),
    h(
      isSignificant ? "span.number" : "span.number.quiet",
      {},
      !isSignificant && "≈ ",
      formatEntry(entry),
    ),
    renderPatchStrip(entry.id, 6),
  );
}

/** Render the heatmap at page width, so that the errors in the last columns stay visible. @param {ImageMatrix} matrix @param {ConceptEntry[]} entries @param {number | undefined} selectedImage */
function renderImageMatrix({ photos: images, values }, entries, selectedImage) {
  const z = entries.map((entry) => values[entry.id]);
  const magnitudes = z
    .flat()
    .map(Math.abs)
    .sort((a, b) => a - b);
  const limit = magnitudes[Math.floor(0.98 * (magnitudes.length - 1))] || 1;
  const stops = Array.from({ length: 21 }, (_, index) => [
    index / 20,
    getDivergingColour(index / 10 - 1),
  ]);
  const cells = {
    type: "heatmap",
    z,
    zmin: -limit,
    zmax: limit,
    colorscale: stops,
    showscale: false,
    ygap: 4,
    customdata: z.map((row, rowIndex) => row.map((_, columnIndex) => [rowIndex, columnIndex])),
  };
  const selectImage = (/** @type {GalleryImage} */ image) =>
    navigate({ photo: image.number, versus: null });
  const selectedColumn = images.findIndex((image) => image.number === selectedImage);
  const highlight = {
    type: "rect",
    x0: selectedColumn - 0.5,
    x1: selectedColumn + 0.5,
    yref: "paper",
    y0: 0,
    y1: 1,
  };
  const layout = {
    height: Math.max(ROW_HEIGHT * entries.length, 10),
    margin: { l: 0, r: 0, t: 0, b: 0 },
    xaxis: { ...AXIS_DEFAULTS, visible: false, range: [-0.5, images.length - 0.5] },
    yaxis: { ...AXIS_DEFAULTS, visible: false, range: [entries.length - 0.5, -0.5] },
    shapes: selectedColumn < 0 ? [] : [{ ...highlight, line: { color: TEXT_COLOUR, width: 1.5 } }],
  };
  const renderImageTooltip = (/** @type {GalleryImage} */ image) => [
    renderThumbnail(image.number),
    h("p", {}, formatOutcome(image)),
  ];
  const columnHeaders = images.map((image, index) =>
    h(isMisclassified(image) ? "button.wrong" : "button", {
      "aria-label": `${image.file}: ${formatOutcome(image)}`,
      "aria-pressed": index === selectedColumn,
      "data-key": `photo ${image.number}`,
      onclick: () => selectImage(image),
      ...createTooltipHandlers(() => renderImageTooltip(image)),
    }),
  );
  const chart = renderPlot(
    `The ${getImageMeasureKey()} of each concept in each photo`,
    [cells],
    layout,
    {
      click: (/** @type {number[]} */ [, column]) => selectImage(images[column]),
      tooltip: ([row, column]) => [
        renderImageTooltip(images[column]),
        h("b", {}, `${getConceptName(entries[row].id)}: ${formatSigned(z[row][column])}`),
      ],
    },
  );
  const errorCount = images.filter(isMisclassified).length;
  const legend = h(
    "div.legend.hint",
    {},
    isRegression()
      ? [images[0], images[images.length - 1]].map((image) => h("span", {}, formatOutcome(image)))
      : h("span", {}, `✓ ${images.length - errorCount} right, surest first`),
    errorCount > 0 && h("span.mistake", {}, `✗ ${errorCount} wrong`),
  );
  return h(
    "div.matrix",
    {},
    legend,
    addArrowNavigation(
      "Photos",
      h(images.length > MAX_SEPARATED_COLUMNS ? "div.heads.dense" : "div.heads", {}, columnHeaders),
    ),
    chart,
  );
}
