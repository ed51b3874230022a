// The prediction, contribution and report lists of an explanation.

import { h } from "./dom.js";
import {
  countContributionDecimals,
  formatPercent,
  formatSigned,
  formatValue,
  isNonZeroWhenRounded,
  isUnexplained,
} from "./numbers.js";

/**
 * Render a row's label, its bar from zero to `value` within `range`, and its formatted value.
 * @param {Child} name @param {string} hint @param {number} value @param {string} text
 * @param {number[]} range
 */
function renderBarCells(name, hint, value, text, [low, high]) {
  const toPercent = (/** @type {number} */ length) => `${(100 * length) / (high - low || 1)}%`;
  const bar = h("span.row-bar");
  bar.style.left = toPercent(Math.min(value, 0) - low);
  bar.style.width = toPercent(Math.abs(value));
  return [
    h("span.row-label", {}, h("span.name", {}, name), hint && h("span.hint", {}, ` ${hint}`)),
    h("span.row-track", {}, bar),
    h("span.number", {}, text),
  ];
}

/** @param {Result} result @param {(classReference: ClassReference) => void} onSelect */
export function renderPredictionList(
  { predictions, predicted_labels: predicted, target },
  onSelect,
) {
  // Both lists are in descending order, so the longer one contains the other.
  const entries = predicted.length > predictions.length ? predicted : predictions;
  const rows = entries.map(({ label, index, probability, value }, rank) =>
    h(
      "button.bar-row",
      {
        "aria-pressed": index === target?.index,
        "data-key": `prediction ${index}`,
        title: label,
        onclick: () => onSelect({ label, index }),
      },
      probability === null
        ? [
            h("span.row-label.name", {}, label),
            h("span"),
            h("span.number", {}, formatValue(value ?? 0)),
          ]
        : renderBarCells(
            label,
            rank < predicted.length ? "predicted" : "",
            probability,
            formatPercent(probability),
            [0, 1],
          ),
    ),
  );
  return h("div.prediction-list", {}, rows);
}

/**
 * Render the concepts' contributions to the target logit, and the remainder.
 * @param {Result} result @param {Target} target
 * @param {(concept?: DetectedConcept) => void} highlightConcept @param {(id: string) => void} [openConcept]
 */
export function renderContributionList(result, target, highlightConcept, openConcept) {
  const { concepts, task } = result;
  const [isRegression, decimals] = [task === "regression", countContributionDecimals(result)];
  const visibleConcepts = concepts.filter((concept) =>
    isNonZeroWhenRounded(concept.contribution, decimals),
  );
  const negligibleConcepts = concepts.filter((concept) => !visibleConcepts.includes(concept));
  const otherContribution = negligibleConcepts.reduce(
    (sum, concept) => sum + concept.contribution,
    target.omitted,
  );
  const values = visibleConcepts.map((concept) => concept.contribution);
  const rangeValues = [0, otherContribution, target.unexplained, ...values];
  const range = [Math.min(...rangeValues), Math.max(...rangeValues)];

  const rows = visibleConcepts.map((concept) => {
    const { id, name, description, category, confidence, contribution } = concept;
    const hasDuplicateName = concepts.some((other) => other !== concept && other.name === name);
    const hint = [
      description && name,
      hasDuplicateName && category,
      `${formatPercent(confidence)} sure`,
    ]
      .filter(Boolean)
      .join(", ");
    const [highlight, resetHighlight] = [() => highlightConcept(concept), () => highlightConcept()];
    return h(
      `button.bar-row.${contribution < 0 ? "against" : "for"}`,
      {
        "data-key": `contribution ${id}`,
        title: `${name}: ${formatPercent(confidence)} sure that it is in the photo`,
        onpointerenter: highlight,
        onfocus: highlight,
        onpointerleave: resetHighlight,
        onblur: resetHighlight,
        onclick: openConcept ? () => openConcept(id) : highlight,
      },
      renderBarCells(
        description ?? (concept.model_labelled ? [name, "*"] : name),
        hint,
        contribution,
        formatSigned(contribution, decimals),
        range,
      ),
      renderPatches(result.examples?.concepts.find((entry) => entry.id === id)?.patches),
    );
  });
  /** @param {string} name @param {number} value */
  const renderRemainderRow = (name, value) =>
    h(
      "div.bar-row.rest",
      {},
      renderBarCells(name, "", value, formatSigned(value, decimals), range),
    );

  const { label, versus: contrastClass, baseline, logit } = target;
  const output = isRegression ? label : `the logit of ${label}`;
  const targetText = contrastClass ? `the lead of ${label} over ${contrastClass.label}` : output;
  return [
    h("h3", {}, "Contributions ", h("span.hint", {}, `What each concept adds to ${targetText}.`)),
    isUnexplained([...values, otherContribution], logit - baseline, decimals) &&
      h("p.notice.no-reason", {}, "No known concept explains this."),
    h(
      "div.contribution-list",
      {},
      rows,
      isNonZeroWhenRounded(otherContribution, decimals) &&
        renderRemainderRow("other concepts", otherContribution),
      renderRemainderRow("unexplained", target.unexplained),
    ),
    h(
      "p.hint",
      {},
      `With the baseline of ${formatSigned(baseline, decimals)} that any ordinary photo gets, these make ${formatSigned(logit, decimals)}. `,
      !isRegression && "A logit is the model's raw score for a class.",
      visibleConcepts.some((concept) => concept.model_labelled && !concept.description) &&
        " * marks a name from an image-text model, which no person has checked.",
    ),
  ];
}

/** @param {ExampleImage[]} [patches] */
const renderPatches = (patches = []) =>
  patches.length > 0 &&
  h(
    "span.row-patches",
    {},
    patches.map(({ image }) => h("img", { src: image, alt: "" })),
  );

/** @param {Result} result */
export function renderSimilarImages({ examples }) {
  const figures = (examples?.similar ?? []).map(({ image, label }) =>
    h("div", {}, h("img", { src: image, alt: "" }), h("p.hint", {}, label)),
  );
  return (
    figures.length > 0 && [
      h("h3", {}, "Similar training photos"),
      h("div.similar-images", {}, figures),
    ]
  );
}

/** @param {Result} result */
export function renderNoveltyNote({ novelty }) {
  if (!novelty) return null;
  const kind = novelty.unfamiliar ? "Unfamiliar" : "Familiar";
  const rank = `more unusual than ${formatPercent(novelty.score)} of the photos that the bundle knows`;
  return h("p.hint.novelty", {}, `${kind}: it is ${rank}.`);
}

/** @param {string} title @param {string} hint @param {string[]} columns @param {string[][]} rows */
function renderCollapsibleTable(title, hint, columns, rows) {
  const renderRow = (/** @type {string} */ tag, /** @type {string[]} */ texts) =>
    h(
      "tr",
      {},
      texts.map((text) => h(tag, {}, text)),
    );
  const table = h(
    "table",
    {},
    renderRow("th", columns),
    rows.map((row) => renderRow("td", row)),
  );
  return rows.length > 0 && h("details", {}, h("summary", {}, title), h("p.hint", {}, hint), table);
}

/** @param {number | null} value */
const formatDecimal = (value) => value?.toFixed(3) ?? "–";

/** Render the filter and TCAV reports, which are not additive. @param {Result} result */
export const renderSupplementaryReports = (result) => [
  renderCollapsibleTable(
    "Filter report",
    "The layer's most active filters each vote for the concepts that they respond to.",
    ["Concept", "Votes", "Filters"],
    result.filter_report.map((entry) => [
      entry.name,
      formatPercent(entry.confidence),
      entry.filters.join(" "),
    ]),
  ),
  renderCollapsibleTable(
    "TCAV",
    "Influence is how much the output responds to a concept, times how much of it there is. It is " +
      "not a contribution, and does not add up. A q above 0.05 means that random concepts do as well.",
    [
      "Concept",
      "Influence here",
      result.task === "regression" ? "On all images" : "On the class",
      "TCAV score",
      "q",
    ],
    result.tcav.map(({ name, image_influence, influence, score, q_value }) => [
      name,
      ...[image_influence, influence, score, q_value].map(formatDecimal),
    ]),
  ),
];
