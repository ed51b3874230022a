// The overview: shortcuts and slices, least accurate classes, top confusions and most influential concepts.

import { getAudit, getOverview } from "../api.js";
import { getImageMeasureKey } from "../measure.js";
import {
  getClassName,
  getConceptName,
  getNoun,
  isMultiLabel,
  isRegression,
  model,
} from "../model.js";
import { formatCount, formatPercent, formatSigned, h } from "../ui/dom.js";
import {
  renderPatchStrip,
  renderThumbnail,
  showClass,
  showConfusion,
  showView,
} from "../ui/parts.js";
import { renderTerm } from "../ui/terms.js";
import { renderHeldOutPrompt, renderMainFindings } from "./audit/findings.js";
import { describeErrors } from "./label-errors.js";
import { renderIntro } from "./overview-intro.js";

const PATCH_COUNT = 3;
const CONFIDENCE_THRESHOLD = 0.95;

/** @param {Child} text */
const renderBold = (text) => h("b", {}, text);

/** @param {number[]} imageIndices */
const renderThumbnailStrip = (imageIndices) =>
  h("span.strip", {}, imageIndices.map(renderThumbnail));

/** Render a finding as a button that opens its evidence. @param {Child} thumbnails @param {Child} title @param {Child} detail @param {() => void} onclick */
const renderFinding = (thumbnails, title, detail, onclick) =>
  h(
    "button.finding",
    { onclick },
    thumbnails,
    h("span.words", {}, h("span", {}, title), h("span.hint", {}, detail)),
  );

/** @param {string} id @param {string} title @param {Child} summary @param {Child} findings */
const renderColumn = (id, title, summary, findings) =>
  h(
    "section",
    { id },
    h("h3", {}, title),
    h("p.summary", {}, summary),
    h("div.finding-list", {}, findings),
  );

/** @type {View} */
export const overviewView = {
  stateKeys: [],
  async render() {
    const [overview, audit] = await Promise.all([
      getOverview(),
      model.is_held_out ? getAudit() : null,
    ]);
    const hasClasses = model.has_gallery && !isRegression();
    const columns = [
      hasClasses &&
        model.is_held_out && [
          renderWeakClasses(overview),
          (isMultiLabel() ? renderLabelErrorSummary : renderConfusions)(overview),
        ],
      (hasClasses || overview.reliance.length > 0) && renderReliance(overview),
    ];
    return h(
      "div.overview",
      {},
      renderIntro(),
      !isRegression() && (model.is_held_out ? renderMainFindings(audit) : renderHeldOutPrompt()),
      h("div.answers", {}, columns),
    );
  },
};

/** @param {Overview} overview */
function renderWeakClasses({ weak: weakClasses }) {
  const [weakestClass] = weakClasses;
  const summary = weakestClass.wrong
    ? [
        renderBold(getClassName(weakestClass.label)),
        ` is the weakest ${getNoun()}, with ${formatAccuracy(weakestClass)} right.`,
      ]
    : [
        `No ${getNoun()} is, on these photos.`,
        weakestClass.probability < CONFIDENCE_THRESHOLD && [
          " It is least sure of ",
          renderBold(getClassName(weakestClass.label)),
          ".",
        ],
      ];
  const findings = weakClasses.map((weakClass) =>
    renderFinding(
      renderThumbnailStrip(weakClass.pictures),
      [renderBold(getClassName(weakClass.label)), h("br"), `${formatAccuracy(weakClass)} right`],
      weakClass.wrong
        ? h(
            "span.mistake",
            {},
            describeErrors(weakClass) ||
              `${weakClass.wrong} of ${formatCount(weakClass.photos, "photo")} wrong`,
          )
        : `${formatPercent(weakClass.probability)} sure on average`,
      () => showClass(weakClass.label),
    ),
  );
  return renderColumn("weak", "What is weak?", summary, findings);
}

/** @param {{photos: number, wrong: number}} counts */
const formatAccuracy = ({ photos: imageCount, wrong: errorCount }) =>
  formatPercent(1 - errorCount / imageCount);

/** @param {Overview} overview */
function renderConfusions({ confusions }) {
  const title = "What is confused with what?";
  if (!confusions.length) return renderNoErrors(title);
  const describeConfusion = (
    /** @type {Overview["confusions"][0]} */ confusion,
    verb = " taken for ",
  ) => [
    renderBold(getClassName(confusion.label)),
    verb,
    renderBold(getClassName(confusion.predicted)),
  ];
  const findings = confusions.map((confusion) =>
    renderFinding(
      renderThumbnailStrip(confusion.pictures),
      describeConfusion(confusion),
      [h("span.mistake", {}, formatCount(confusion.wrong, "photo")), formatReason(confusion.why)],
      () => showConfusion(confusion.label, confusion.predicted),
    ),
  );
  const summary = ["Most often, ", describeConfusion(confusions[0], " is taken for "), "."];
  return renderColumn("confused", title, summary, findings);
}

/** @param {Overview} overview */
function renderLabelErrorSummary({ label_errors: errors }) {
  const title = "What is missed or wrongly predicted?";
  if (!errors.length) return renderNoErrors(title);
  const describeError = (/** @type {Overview["label_errors"][0]} */ { label, outcome }) => [
    renderBold(getClassName(label)),
    outcome === "false_negative" ? " is missed" : " is wrongly predicted",
  ];
  const findings = errors.map((error) =>
    renderFinding(
      renderThumbnailStrip(error.pictures),
      describeError(error),
      [h("span.mistake", {}, formatCount(error.wrong, "photo")), formatReason(error.why)],
      () => showClass(error.label),
    ),
  );
  return renderColumn("confused", title, ["Most often, ", describeError(errors[0]), "."], findings);
}

/** @param {string} title */
const renderNoErrors = (title) =>
  renderColumn("confused", title, "Nothing is, on these photos.", null);

/** @param {Breakdown | null} breakdown */
function formatReason(breakdown) {
  if (!breakdown) return null;
  return breakdown.reason
    ? `. Main reason: ${getConceptName(breakdown.reason)}`
    : ". No concept explains it.";
}

/** @param {Overview} overview */
function renderReliance({ reliance: entries }) {
  const title = "What does the model rely on?";
  const key = getImageMeasureKey();
  if (!entries.length) {
    const summary = [
      "No ",
      renderTerm("concept"),
      " matters more than ",
      renderTerm("random concepts"),
      " do.",
    ];
    return renderColumn("reliance", title, summary, null);
  }
  const findings = entries.map((entry) =>
    renderFinding(
      renderPatchStrip(entry.id, PATCH_COUNT),
      [`For ${getClassName(entry.label)}:`, h("br"), renderConceptName(entry)],
      [
        "mean ",
        key,
        " ",
        h(entry[key] < 0 ? "span.against" : "span.for", {}, formatSigned(entry[key])),
      ],
      () => showView({ tab: "class", class: entry.label, concept: entry.id, group: null }),
    ),
  );
  const summary = [
    ["Most on ", renderConceptName(entries[0]), `, for ${getClassName(entries[0].label)}. These `],
    [renderTerm("concept", "concepts"), " have the largest ", renderTerm(key, `${key}s`), "."],
  ];
  return renderColumn("reliance", title, summary, findings);
}

/** Render the concept's name, disambiguated if it equals the class name. @param {ConceptEntry} entry */
function renderConceptName({ id, label }) {
  const name = getConceptName(id);
  return name === getClassName(label) ? ["the ", renderBold(name), " itself"] : renderBold(name);
}
