// The image card: concept outlines and contributions for one gallery image.

import { getContrast, getImage } from "../api.js";
import { classes, getClassName, isRegression, model } from "../model.js";
import { getIntegerParam, getParam, navigate } from "../state.js";
import { renderBreakdown, renderContrast } from "../ui/breakdown.js";
import { formatSigned, h, renderDeferred } from "../ui/dom.js";
import { formatOutcome, isMisclassified, renderBreakdownTitle } from "../ui/images.js";
import { focusRegion } from "../ui/keyboard.js";
import {
  renderClassSelect,
  renderConceptTooltip,
  renderThumbnail,
  showConcept,
} from "../ui/parts.js";
import { renderTerm } from "../ui/terms.js";
import { createTooltipHandlers } from "../ui/tip.js";

/** @param {number[]} labels */
const formatLabels = (labels) => labels.map(getClassName).join(", ") || "none";

/** @param {number} imageIndex */
export async function renderImageCard(imageIndex) {
  const image = await getImage(imageIndex);
  const supportsContrast = model.task === "single_label";
  const versus = getIntegerParam("versus");
  const contrastClass = supportsContrast && versus !== image.predicted ? versus : undefined;
  const contrastClasses = [...classes.keys()].filter(
    (label) => supportsContrast && label !== image.predicted,
  );
  const menu = renderClassSelect("Rival class", contrastClasses, contrastClass, (label) =>
    navigate({ versus: label }),
  );
  function onclick() {
    navigate({ photo: null });
    focusRegion("centre");
  }
  const closeButton = h("button.icon", { "aria-label": "Close the photo", onclick }, "✕");
  const title = h(isMisclassified(image) ? "b.mistake" : "b", {}, formatOutcome(image));
  const sections = image.sides.map((breakdown) =>
    h(
      "section",
      {},
      h(
        "h3",
        {},
        renderBreakdownTitle(breakdown),
        "total" in breakdown &&
          !isRegression() &&
          h("span.quiet", {}, " · ", renderTerm("logit"), ` ${formatSigned(breakdown.total)}`),
      ),
      renderBreakdown(breakdown, image.sides.length > 1 ? 4 : 6, image.unseen),
    ),
  );
  const details = h(
    "div",
    {},
    h("div.heading", {}, title, closeButton),
    h("p.hint", {}, image.file),
    image.labels &&
      image.predicted_labels &&
      h(
        "p",
        {},
        `Labelled: ${formatLabels(image.labels)}. Predicted: ${formatLabels(image.predicted_labels)}.`,
      ),
    h("div.sides", {}, sections),
    contrastClasses.length > 0 &&
      h("h3", {}, `Why ${getClassName(image.predicted)} and not `, menu),
    contrastClass !== undefined &&
      renderDeferred(
        getContrast("photo", imageIndex, image.predicted, contrastClass).then(renderContrast),
      ),
  );
  return h("article.stored-photo", {}, renderOutlinedImage(image, details), details);
}

/**
 * Render the image with outlines for the concepts in `list`. Hovering over either highlights both.
 * @param {ImageDetail} image @param {HTMLElement} list
 */
function renderOutlinedImage(image, list) {
  const getConceptId = (/** @type {Element | null} */ node) => node?.getAttribute("data-concept");
  const listedIds = [...list.querySelectorAll("[data-concept]")].map(getConceptId);
  const paths = Object.entries(image.outlines)
    .filter(([id]) => listedIds.includes(id))
    .map(([id, d]) =>
      h("path", {
        d,
        tabindex: -1,
        "data-concept": id,
        onclick: () => showConcept(id),
        ...createTooltipHandlers(() => renderConceptTooltip(id)),
      }),
    );
  const svgAttributes = {
    viewBox: "0 0 100 100",
    preserveAspectRatio: "none",
    "aria-hidden": true,
  };
  const overlay = h("svg.outlines", svgAttributes, paths);

  /** @param {string | null | undefined} id */
  function highlightConcept(id) {
    if (!id) return;
    for (const node of [...paths, ...list.querySelectorAll("[data-concept]")]) {
      node.classList.toggle(
        "lit",
        getConceptId(node) === id && paths.some((path) => getConceptId(path) === id),
      );
    }
  }
  const highlightTarget = (/** @type {Event} */ { target }) =>
    highlightConcept(getConceptId(/** @type {Element} */ (target)));
  overlay.addEventListener("mouseover", highlightTarget);
  list.addEventListener("mouseover", highlightTarget);
  list.addEventListener("focusin", highlightTarget);
  highlightConcept(
    [getParam("concept"), ...listedIds].find((id) =>
      paths.some((path) => getConceptId(path) === id),
    ),
  );

  overlay.classList.toggle("off", getParam("outlines") === "off");
  const toggle = h("input", {
    type: "checkbox",
    checked: getParam("outlines") !== "off",
    "data-key": "outlines",
    onchange: () => navigate({ outlines: getParam("outlines") === "off" ? null : "off" }),
  });
  return h(
    "div",
    {},
    h("div.framed", {}, renderThumbnail(image.number), overlay),
    h("label.hint", {}, toggle, " Outline the concepts that are seen"),
  );
}
