// The comparison of a repaired or rebaked model with its parent, on the same held-out images.

import { fetchJson, getEntries } from "../../api.js";
import { getPagePath, job } from "../../jobs/job-state.js";
import { model } from "../../model.js";
import { renderAccuracyChanges, renderRepairReport } from "../../ui/accuracy-table.js";
import { formatCount, h, renderEmptyState, renderHeading } from "../../ui/dom.js";
import { renderImageGrid } from "../../ui/images.js";

const MAX_LISTED_IMAGES = 32;

/** @param {string} title @param {string} hint @param {number[]} imageIndices */
async function renderChangedImages(title, hint, imageIndices) {
  const images = imageIndices.length ? await getEntries(imageIndices) : [];
  return h(
    "article",
    {},
    h("h3", {}, `${title}: ${formatCount(images.length, "photo")}`),
    h("p.hint", {}, hint),
    renderImageGrid(images, title, MAX_LISTED_IMAGES),
  );
}

/** @type {View} */
export const comparisonView = {
  stateKeys: [],
  async render() {
    const repairs = model.repairs.map((summary) => h("p.lead", {}, summary));
    /** @type {Comparison | null} */
    const comparison = await fetchJson("comparison");
    if (!comparison) {
      const message =
        "To compare two models photo by photo, load held-out photos, and then repair or bake again.";
      return [
        renderHeading("What changed?"),
        repairs,
        job?.report && job.address === getPagePath()
          ? renderRepairReport(job.report)
          : renderEmptyState(message),
      ];
    }
    const { parent, groups, fixed, broken } = comparison;
    const worse = groups.filter((group) => group.is_worse).map(({ name }) => name);
    const hint = `Accuracy on the same held-out photos, before (${parent}) and after. The ranges are 95% intervals.`;
    const changedImages = await Promise.all([
      renderChangedImages("Fixed", "Only the new model is right.", fixed),
      renderChangedImages("Broken", "Only the old model was right.", broken),
    ]);
    return [
      renderHeading("What changed?", hint),
      repairs,
      worse.length
        ? h("p.error", {}, `Significantly worse than before: ${worse.join(", ")}.`)
        : h("p.verdict", {}, "No class is significantly worse on these photos."),
      renderAccuracyChanges(groups),
      h("div.columns", {}, changedImages),
    ];
  },
};
