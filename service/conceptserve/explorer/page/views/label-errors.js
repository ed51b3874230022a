// A multi-label model's false negatives and false positives, by label.

import { getClassName, getImageNoun } from "../model.js";
import { formatCount, h } from "../ui/dom.js";
import { renderImageGrid } from "../ui/images.js";

const MAX_LISTED_ERRORS = 10;

/** @param {{missed?: number, false_positives?: number}} counts */
export const describeErrors = ({ missed = 0, false_positives: falsePositives = 0 }) =>
  [missed && `${missed} missed`, falsePositives && formatCount(falsePositives, "false positive")]
    .filter(Boolean)
    .join(", ");

/** Render one label's errors by descending confidence. @param {GalleryImage[]} images */
export function renderLabelErrors(images) {
  const byOutcome = Map.groupBy(images.toReversed(), ({ outcome }) => outcome);
  const [correct, missed, falsePositives] = /** @type {const} */ ([
    "correct",
    "false_negative",
    "false_positive",
  ]).map((outcome) => byOutcome.get(outcome) ?? []);
  const name = getClassName(images[0].label);
  const total = formatCount(correct.length + missed.length, getImageNoun());
  const recall = missed.length
    ? `The model misses ${name} in ${missed.length} of its ${total}.`
    : `The model finds ${name} in all of its ${total}.`;
  const precision = falsePositives.length
    ? `It predicts ${name} for ${formatCount(falsePositives.length, "image")} without that label.`
    : "It has no false positives.";
  return h(
    "div.mistakes",
    {},
    h("p.lead", {}, recall),
    missed.length > 0 && renderImageGrid(missed, `missed ${name}`, MAX_LISTED_ERRORS),
    h("p.lead", {}, precision),
    falsePositives.length > 0 &&
      renderImageGrid(falsePositives, `false positives of ${name}`, MAX_LISTED_ERRORS),
  );
}
