// Tables of two models' accuracies on the same groups of images.

import { formatSigned } from "../shared/numbers.js";
import { formatPercent, h } from "./dom.js";

/** Format a difference of fractions in percentage points. @param {number} change */
const formatPoints = (change) => (Math.abs(change) < 0.005 ? "0" : formatSigned(100 * change, 0));

/** @param {number} accuracy */
const renderAccuracyCell = (accuracy) =>
  h(
    "td",
    {},
    h("span.share", { style: `--share:${100 * accuracy}%` }),
    h("span.number", {}, formatPercent(accuracy)),
  );

/** Render a row for each of `groups`. A change is coloured if its interval excludes zero. @param {AccuracyChange[]} groups */
export function renderAccuracyChanges(groups) {
  const titles = ["Photos", "Before", "After", "Change, in points"];
  const rows = groups.map(({ name, images, before, after, interval }) => {
    const [low, high] = interval;
    return h(
      "tr",
      {},
      h("th", { scope: "row" }, name),
      h("td.number", {}, images.toLocaleString("en")),
      [before, after].map(renderAccuracyCell),
      h(
        "td",
        {},
        h(
          low > 0 ? "b.improved" : high < 0 ? "b.mistake" : "span",
          {},
          formatPoints(after - before),
        ),
        h("span.hint", {}, ` (${interval.map(formatPoints).join(" to ")})`),
      ),
    );
  });
  return h(
    "table.accuracy-changes",
    {},
    h(
      "tr",
      {},
      h("td"),
      titles.map((title) => h("th", { scope: "col" }, title)),
    ),
    rows,
  );
}

/** @param {RepairReport} report */
export function renderRepairReport({
  summary,
  reasons,
  limits,
  overall,
  classes = [],
  groups = [],
}) {
  const rows = (overall ? [overall, ...classes, ...groups] : []).map(
    ({ before, after, change_interval: interval, ...group }) => ({
      ...group,
      before: before.accuracy,
      after: after.accuracy,
      interval,
    }),
  );
  return h(
    "div.repair-report",
    {},
    h("h3", {}, summary),
    h("p.lead", {}, reasons.join(" ")),
    rows.length > 0 && renderAccuracyChanges(rows),
    limits.map((text) => h("p.hint", {}, text)),
  );
}
