// The overview's headline, which says what set of images the page shows.

import {
  classes,
  getClassName,
  getImageNoun,
  getNoun,
  getPluralNoun,
  isMultiLabel,
  isRegression,
  model,
} from "../model.js";
import { formatValue } from "../shared/numbers.js";
import { formatCount, formatPercent, h, renderEmptyState } from "../ui/dom.js";
import { renderMissingGalleryNotice, showView } from "../ui/parts.js";
import { renderTerm } from "../ui/terms.js";

/** @param {string} tab @param {string} title */
const renderViewLink = (tab, title) =>
  h("button.link", { onclick: () => showView({ tab }) }, title);

export const renderIntro = () => [
  isRegression()
    ? renderRegressionIntro()
    : !model.images
      ? renderNoGalleryIntro()
      : (model.is_held_out ? renderHeldOutIntro : renderTrainingIntro)(model.images),
  model.repairs.map((summary) => h("p.lead.repaired", {}, summary)),
];

/** @param {ImageCounts} imageCounts */
function renderHeldOutIntro({ total, correct }) {
  const correctText = correct === total ? "all" : `${correct.toLocaleString("en")} of`;
  const count = `${correctText} ${formatCount(total, getImageNoun())}`;
  const { path, shared = 0, skipped = [] } = model.held_out ?? {};
  return [
    h(
      "h2",
      {},
      isMultiLabel()
        ? `${model.name} gets every label right in ${count}`
        : `${model.name} gets ${count} right`,
      ` (${formatPercent(correct / total)})`,
    ),
    h(
      "p.lead",
      {},
      `They are the photos of ${formatCount(classes.size, getNoun(), getPluralNoun())} in ${path}. `,
      isMultiLabel() && "Those with no true and no predicted label are not counted. ",
      skipped.length > 0 &&
        renderViewLink("audit", `${formatCount(skipped.length, "file")} could not be read.`),
    ),
    shared > 0 &&
      h(
        "p.error.shared-images",
        {},
        `At least ${shared.toLocaleString("en")} of them ${shared === 1 ? "is" : "are"} among the photos that the bundle was baked from. If the model was trained on those, these figures are too high.`,
      ),
  ];
}

/** @param {ImageCounts} imageCounts */
const renderTrainingIntro = ({ total }) => [
  h("h2", {}, `What ${model.name} has learnt from its training photos`),
  h(
    "p.lead",
    {},
    `These are ${formatCount(total, "photo")} of ${formatCount(classes.size, getNoun(), getPluralNoun())} that this `,
    renderTerm("bundle"),
    " was baked from.",
  ),
  !model.has_contributions &&
    renderEmptyState(
      [
        "An earlier release baked this bundle, so its photos show ",
        renderTerm("influence", "influences"),
      ],
      [
        ". Bake again to see the ",
        renderTerm("contribution", "contributions"),
        " that the service returns.",
      ],
    ),
];

function renderRegressionIntro() {
  const ranges = model.classes.map(
    ({ label, range }) =>
      range &&
      ` The predicted ${getClassName(label)} runs from ${range.map(formatValue).join(" to ")}.`,
  );
  return [
    h("h2", {}, `${model.name} predicts ${model.labels.join(", ")}`),
    h(
      "p.lead",
      {},
      "It is a regression model. Accuracy, confusions and audits need classes, so there are none.",
      model.images && [
        ` The views show ${formatCount(model.images.total, getImageNoun())}.`,
        ranges,
      ],
    ),
    !model.images && renderMissingGalleryNotice("images to show"),
  ];
}

function renderNoGalleryIntro() {
  return [
    h("h2", {}, `${formatCount(model.concepts.length, "concept")} can explain ${model.name}`),
    h(
      "p.lead",
      {},
      ["A ", renderTerm("concept"), " is something that the model responds to. Browse them in "],
      [renderViewLink("concepts", "the concept map"), ", or "],
      [renderViewLink("photo", "explain a photo of your own"), "."],
    ),
    renderMissingGalleryNotice("training photos to show"),
  ];
}
