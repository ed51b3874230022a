// Gallery images: their outcomes, and grids of thumbnails.

import { getImage } from "../api.js";
import { getImageMeasureKey } from "../measure.js";
import { getClassName } from "../model.js";
import { formatValue } from "../shared/numbers.js";
import { renderBreakdown } from "./breakdown.js";
import { formatPercent, h } from "./dom.js";
import { renderExportLink } from "./export.js";
import { addArrowNavigation } from "./keyboard.js";
import { renderThumbnail, showImage } from "./parts.js";
import { renderTerm } from "./terms.js";
import { createTooltipHandlers } from "./tip.js";

/** @param {GalleryImage} image */
export function formatOutcome(image) {
  if (image.outcome === null)
    return `${getClassName(image.label)} ${formatValue(image.value ?? 0)}`;
  const predicted = `${getClassName(image.predicted)} (${formatPercent(image.predicted_probability ?? 0)})`;
  return {
    correct: `✓ ${predicted}`,
    confused: `✗ ${getClassName(image.label)}, taken for ${predicted}`,
    false_negative: `✗ ${predicted} is missed`,
    false_positive: `✗ ${predicted} is a false positive`,
  }[image.outcome];
}

/** @param {GalleryImage} image */
export const isMisclassified = ({ outcome }) => outcome !== null && outcome !== "correct";

/** @param {ClassBreakdown} breakdown */
export const renderBreakdownTitle = ({ label }) => [
  getImageMeasureKey() === "contribution"
    ? [renderTerm("contribution", "Contributions"), " to "]
    : [renderTerm("influence", "Influences"), " on "],
  getClassName(label),
];

/**
 * Render thumbnails with contribution tooltips. A click opens the image.
 * @param {GalleryImage[]} images @param {string} title names the CSV file, which has all `images`
 */
export function renderImageGrid(images, title, limit = images.length) {
  const buttons = images.slice(0, limit).map((image) => {
    const renderTooltip = async () => [
      h("b", {}, formatOutcome(image)),
      h("p.quiet", {}, image.file),
      await getImage(image.number).then(({ sides, unseen }) =>
        sides.map((breakdown) => [
          h("h3", {}, renderBreakdownTitle(breakdown)),
          renderBreakdown({ concepts: breakdown.concepts }, 4, unseen),
        ]),
      ),
    ];
    const attributes = { "aria-label": image.file, onclick: () => showImage(image.number) };
    return h(
      "button.picture",
      { ...attributes, ...createTooltipHandlers(renderTooltip) },
      renderThumbnail(image.number),
    );
  });
  return [
    addArrowNavigation("Photos", h("div.pictures", {}, buttons)),
    renderExportLink(
      images.map((image) => image.number),
      title,
    ),
  ];
}
