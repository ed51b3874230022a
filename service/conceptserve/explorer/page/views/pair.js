// Comparison of two classes: distinguishing concepts and explanations of their confusions.

import { getContrast, getDistinguishingConcepts, getImages } from "../api.js";
import { classes, getClassName, getImageNoun } from "../model.js";
import { navigate } from "../state.js";
import { renderContrast } from "../ui/breakdown.js";
import {
  formatCount,
  formatPercent,
  h,
  renderDeferred,
  renderEmptyState,
  renderHeading,
} from "../ui/dom.js";
import { renderImageGrid } from "../ui/images.js";
import { renderClassSelect, renderConceptLink, renderPatchStrip } from "../ui/parts.js";

/**
 * @param {number} label @param {number} contrastClass may have no images in the bundle
 * @param {number[]} confusedClasses the incorrect predictions for `label`
 */
export async function renderClassPair(label, contrastClass, confusedClasses) {
  const contrastClasses = [
    ...new Set([contrastClass, ...confusedClasses, ...classes.keys()]),
  ].filter((candidate) => candidate !== label);
  const menu = renderClassSelect("Rival class", contrastClasses, contrastClass, (selected) =>
    navigate({ class: label, other: selected }),
  );
  const header = renderHeading(
    `${getClassName(label)} or ${getClassName(contrastClass)}?`,
    !classes.has(contrastClass) &&
      `There are no ${getImageNoun()}s of ${getClassName(contrastClass)}.`,
    h("label.quiet", {}, "Against ", menu),
  );
  if (!classes.has(contrastClass)) {
    return [
      header,
      h("div.columns", {}, (await renderDirectedErrors(label, contrastClass)).map(renderArticle)),
    ];
  }
  const [comparison, ...sections] = await Promise.all([
    renderDistinguishingConcepts(label, contrastClass),
    renderDirectedErrors(label, contrastClass),
    renderDirectedErrors(contrastClass, label),
  ]);
  return [header, h("div.columns", {}, sections.map(renderArticle)), comparison];
}

/** @param {Child} content */
const renderArticle = (content) => h("article", {}, content);

/** Render and explain images of `label` predicted as `contrastClass`. @param {number} label @param {number} contrastClass */
async function renderDirectedErrors(label, contrastClass) {
  const images = await getImages(label);
  const errors = images.filter(({ predicted }) => predicted === contrastClass).reverse();
  const [labelName, contrastName] = [getClassName(label), getClassName(contrastClass)];
  if (errors.length) {
    return [
      [
        h(
          "h3",
          {},
          `${formatCount(errors.length, "photo")} of ${labelName} taken for ${contrastName}`,
        ),
        h("p.hint", {}, "Surest first. A very sure one may be mislabelled."),
        renderImageGrid(errors, `${labelName} taken for ${contrastName}`),
      ],
      [
        h("h3", {}, `Why ${contrastName} wins`),
        renderDeferred(getContrast("class", label, contrastClass, label).then(renderContrast)),
      ],
    ];
  }
  return [
    h("h3", {}, `No photo of ${labelName} is taken for ${contrastName}`),
    images.some(({ predicted }) => predicted === label) && [
      h("h3", {}, `Why ${labelName} wins in the photos that it gets right`),
      renderDeferred(getContrast("class", label, label, contrastClass).then(renderContrast)),
    ],
  ];
}

/** @param {number} label @param {number} contrastClass */
async function renderDistinguishingConcepts(label, contrastClass) {
  const concepts = await getDistinguishingConcepts(label, contrastClass);
  const renderFrequencyCell = (/** @type {number} */ value) =>
    h(
      "td",
      {},
      h("span.share", { style: `--share:${100 * value}%` }),
      h("span.number", {}, formatPercent(value)),
    );
  const rows = concepts.map(({ id, seen: frequencies }) =>
    h(
      "tr",
      {},
      h("td", {}, renderPatchStrip(id, 3)),
      h("th", { scope: "row" }, renderConceptLink(id)),
      frequencies.map(renderFrequencyCell),
    ),
  );
  const headers = [label, contrastClass].map((columnLabel) =>
    h("th", { scope: "col" }, getClassName(columnLabel)),
  );
  return [
    renderHeading(
      "What tells them apart?",
      `The share of each class's ${getImageNoun()}s in which a concept is seen.`,
    ),
    rows.length
      ? h("table.apart", {}, h("tr", {}, h("td"), h("td"), headers), rows)
      : renderEmptyState("Every concept is about as common in both."),
  ];
}
