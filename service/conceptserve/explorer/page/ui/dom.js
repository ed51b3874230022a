// DOM and formatting helpers for the explorer's views.

import { getElement, h, toNodes } from "../shared/dom.js";
import {
  countDecimals,
  formatPercent as formatBoundedPercent,
  formatSigned as formatSignedFixed,
  isNonZeroWhenRounded,
} from "../shared/numbers.js";

export { getElement, h, toNodes };

/** @param {Event} event */
export const getInputValue = (event) => /** @type {HTMLInputElement} */ (event.target).value;

/** @param {string} title @param {Child} [hint] @param {Child[]} controls */
export const renderHeading = (title, hint, ...controls) => [
  h("div.heading", {}, h("h2", {}, title), controls),
  hint ? h("p.hint", {}, hint) : null,
];

/** @param {Child[]} children */
export const renderEmptyState = (...children) => h("p.empty", {}, children);

/** @param {unknown} error */
export const getErrorMessage = (error) => (error instanceof Error ? error.message : String(error));

let toastTimer = 0;

/** @param {string} message */
export function showToast(message) {
  Object.assign(getElement("toast"), { textContent: message, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => {
    getElement("toast").hidden = true;
  }, 8000);
}

/** Render a placeholder that is replaced when `content` settles. @param {Promise<Child>} content */
export function renderDeferred(content) {
  const container = h("div", { "aria-busy": true }, renderEmptyState("Running the model…"));
  content
    .catch((error) => h("p.error", {}, getErrorMessage(error)))
    .then((child) => {
      container.replaceChildren(...toNodes(child));
      container.removeAttribute("aria-busy");
    });
  return container;
}

/** Format `fraction`. Only exactly 1 is "100%" and exactly 0 is "0%". @param {number} fraction */
export const formatPercent = (fraction) =>
  Number.isInteger(fraction) ? `${100 * fraction}%` : formatBoundedPercent(fraction);

const LOGIT_DECIMALS = 2;
/** The maximum decimals for regression contributions. @type {number | undefined} */
let maxValueDecimals;

/** Switch `formatSigned` to regression values, whose scale is arbitrary. @param {number} count */
export function setMaxValueDecimals(count) {
  maxValueDecimals = count;
}

/** @param {number} value */
const getDecimals = (value) =>
  maxValueDecimals === undefined
    ? LOGIT_DECIMALS
    : Math.min(maxValueDecimals, countDecimals(value));

/** @param {number} value */
export const formatSigned = (value) => formatSignedFixed(value, getDecimals(value));

/** Return whether `formatSigned` renders `value` as non-zero. @param {number} value */
export const isNonZero = (value) => isNonZeroWhenRounded(value, getDecimals(value));

/** @param {number} count @param {string} singular @param {string} [plural] */
export const formatCount = (count, singular, plural = `${singular}s`) =>
  `${count.toLocaleString("en")} ${count === 1 ? singular : plural}`;

/** Force a region to re-render without a URL change. @param {string} id */
export const invalidateRegion = (id) => dispatchEvent(new CustomEvent("redraw", { detail: id }));
