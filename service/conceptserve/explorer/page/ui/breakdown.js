// Ranked lists, and the breakdown of a logit into its concepts.

import { formatCount, formatPercent, formatSigned, h, isNonZero } from "./dom.js";
import { renderConceptLink } from "./parts.js";
import { renderTerm } from "./terms.js";

/**
 * Render a lollipop chart with one row per value, anchored at `centre`.
 * A `neutral` row is grey, because its value neither supports nor opposes a class.
 * @param {{name: Child, value: number, text?: string, remark?: Child, neutral?: boolean}[]} rows
 */
export function renderLollipopChart(rows, centre = 0) {
  const values = rows.map((row) => row.value);
  const low = Math.min(centre, ...values);
  const span = Math.max(centre, ...values) - low || 1;
  /** @param {number} value */
  const toPercent = (value) => (100 * (value - low)) / span;
  const items = rows.map(({ name, value, text, remark, neutral }) => {
    const colourName = neutral ? "plain" : value < centre ? "against" : "for";
    const style = `--from:${toPercent(centre)}%;--to:${toPercent(value)}%;color:var(--${colourName})`;
    const valueLabel = h("span.number", {}, text ?? formatSigned(value));
    const label = h(
      "span.row-name",
      {},
      h("span.name", {}, name),
      remark && h("span.hint", {}, remark),
    );
    return h("li", {}, label, h("span.stick", { style }, h("i")), valueLabel);
  });
  return h("ul.lollipops", {}, items);
}

/**
 * Return the rows that complete the first `listedCount` concepts to the total.
 * @param {Breakdown} breakdown @param {number} listedCount
 */
export function getRemainderRows(breakdown, listedCount) {
  const otherConcepts = breakdown.concepts.slice(listedCount);
  return [
    {
      name: formatCount(otherConcepts.length, listedCount ? "other concept" : "concept"),
      value: otherConcepts.reduce((sum, [, value]) => sum + value, 0),
    },
    { name: renderTerm("unexplained"), value: breakdown.unexplained },
    { name: renderTerm("baseline"), value: breakdown.baseline },
  ]
    .filter(({ value }) => isNonZero(value))
    .map(({ name, value }) => ({ name: h("span.quiet", {}, name), value, neutral: true }));
}

/**
 * Render the top `limit` concepts by magnitude, plus remainder rows that sum to the total.
 * @param {Breakdown | {concepts: ConceptValue[]}} breakdown @param {number} limit
 * @param {Record<string, number>} [unseen] the confidence of each concept that is not seen
 */
export function renderBreakdown(breakdown, limit, unseen = {}) {
  const topConcepts = breakdown.concepts.slice(0, limit).filter(([, value]) => isNonZero(value));
  const rows = topConcepts.map(([id, value]) => ({
    name: renderConceptLink(id),
    remark: id in unseen && `${formatPercent(unseen[id])} sure`,
    value,
  }));
  rows.sort((a, b) => b.value - a.value);
  if (!("total" in breakdown)) return renderLollipopChart(rows);
  return [
    breakdown.reason === null && h("p.verdict", {}, "No concept explains this."),
    renderLollipopChart([...rows, ...getRemainderRows(breakdown, rows.length)]),
  ];
}

/** Render the breakdown of a logit difference between two classes. @param {Contrast} contrast */
export function renderContrast(contrast) {
  const mean = contrast.photos > 1 ? `, as a mean over all ${contrast.photos} photos` : "";
  const source =
    contrast.from_thumbnails && ` It is measured on ${mean ? "thumbnails" : "a thumbnail"}.`;
  const marginText = `${contrast.total < 0 ? "trails" : "leads"} by ${Math.abs(contrast.total).toFixed(2)}`;
  return [
    h(
      "p.hint",
      {},
      ["Its ", renderTerm("logit"), ` ${marginText}${mean}.`, source],
      contrast.reason && [
        " These are the ",
        renderTerm("contribution", "contributions"),
        " to it.",
      ],
    ),
    renderBreakdown(contrast, 6),
  ];
}
