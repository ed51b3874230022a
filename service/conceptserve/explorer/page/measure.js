// Class-level concept measures (contribution, influence, TCAV score) and their colour scales.

import { getImageNoun, getNoun, isRegression, model } from "./model.js";
import { getParam, navigate } from "./state.js";
import { formatSigned, h, isNonZero } from "./ui/dom.js";
import { renderTerm } from "./ui/terms.js";

// Blue and orange are distinguishable with colour blindness. Keep in sync with frame.css.
const [BLUE, ORANGE, CRIMSON, NEUTRAL] = [
  [11, 108, 176],
  [190, 75, 8],
  [176, 30, 94],
  [240, 241, 243],
];

/** @param {number[]} targetRgb @param {number} fraction */
function interpolateColour(targetRgb, fraction) {
  const amount = Math.min(1, fraction) ** 0.7;
  return `rgb(${NEUTRAL.map((neutral, channel) => Math.round(neutral + amount * (targetRgb[channel] - neutral)))})`;
}

/** @param {number} strength from −1 (opposes the class) to 1 (supports it) */
export const getDivergingColour = (strength) =>
  interpolateColour(strength < 0 ? ORANGE : BLUE, Math.abs(strength));

/** @param {number} errorRate the fraction of a class's images that are misclassified */
export const getErrorColour = (errorRate) => interpolateColour(CRIMSON, errorRate);

/** The absolute strength above which text must be white for contrast. */
export const WHITE_TEXT_THRESHOLD = 0.8;

/** The significance threshold for the test against random concepts. */
export const MAX_Q_VALUE = 0.05;

const describeOutput = () =>
  isRegression() ? "the predicted value" : [`the ${getNoun()}'s `, renderTerm("logit")];
const describeImages = () =>
  isRegression() ? "training images" : `the ${getNoun()}'s training photos`;

/** @type {Record<MeasureKey, {name: string, renderDescription: () => Child}>} */
const MEASURES = {
  contribution: {
    name: "Contribution",
    renderDescription: () => [
      ["A ", renderTerm("contribution"), " is what a concept adds to ", describeOutput()],
      `, here the mean over ${isRegression() ? "all" : `the ${getNoun()}'s`} ${getImageNoun()}s.`,
    ],
  },
  influence: {
    name: "Influence",
    renderDescription: () => [
      ["An ", renderTerm("influence"), " is how far a concept would move ", describeOutput()],
      " on its own. It is measured on the training set.",
    ],
  },
  score: {
    name: "TCAV score",
    renderDescription: () => [
      ["A ", renderTerm("TCAV score"), ` is the share of ${describeImages()} in which more of a`],
      [" concept would raise ", describeOutput(), "."],
    ],
  },
};

const getAvailableMeasures = () =>
  /** @type {MeasureKey[]} */ (Object.keys(MEASURES)).slice(model.has_contributions ? 0 : 1);

/** @type {Partial<Record<MeasureKey, number>>} */
const scales = { score: 0.5 };

/** Return the magnitude that saturates the colour scale: the 95th percentile. @param {MeasureKey} key */
function getColourScale(key) {
  if (!scales[key]) {
    const magnitudes = model.concepts.map((concept) => Math.abs(concept.main_entry?.[key] ?? 0));
    scales[key] = magnitudes.sort((a, b) => a - b)[Math.floor(0.95 * (magnitudes.length - 1))] || 1;
  }
  return scales[key];
}

/** Return the selected measure and its accessors. */
export function getMeasure() {
  const key =
    getAvailableMeasures().find((candidate) => candidate === getParam("measure")) ??
    getAvailableMeasures()[0];
  const centre = key === "score" ? 0.5 : 0;
  /** @param {ConceptEntry | null} entry */
  const getValue = (entry) => entry?.[key] ?? centre;
  /** @param {ConceptEntry | null} entry */
  const getStrength = (entry) => (getValue(entry) - centre) / getColourScale(key);
  return {
    ...MEASURES[key],
    key,
    centre,
    getValue,
    getStrength,
    /** @param {ConceptEntry | null} entry */
    getColour: (entry) => getDivergingColour(getStrength(entry)),
    /** @param {ConceptEntry} entry */
    formatEntry: (entry) => (centre ? entry.score.toFixed(2) : formatSigned(entry[key])),
    /** Return false for zero contributions, which are the majority. @param {ConceptEntry} entry */
    isRelevant: (entry) => key !== "contribution" || isNonZero(entry.contribution),
    /** Return a padded axis range that includes `centre` and `values`. @param {number[]} values */
    getAxisRange(values) {
      const [low, high] = centre ? [0, 1] : [Math.min(0, ...values), Math.max(0, ...values)];
      const margin = 0.09 * (high - low) || 1;
      return [low - margin, high + margin];
    },
  };
}

export function renderMeasureSwitch() {
  const buttons = getAvailableMeasures().map((key) =>
    h(
      "button",
      {
        "aria-pressed": key === getMeasure().key,
        "data-key": `measure ${key}`,
        onclick: () => navigate({ measure: key }),
      },
      MEASURES[key].name,
    ),
  );
  return h("div.switch", { role: "group", "aria-label": "Measure" }, buttons);
}

/** Render the legend of the diverging colour scale. @param {string} [targetName] */
export const renderColourLegend = (targetName = `the ${getNoun()}`) =>
  isRegression()
    ? h("span.key", {}, "Lowers", h("i.ramp"), `raises ${targetName}`)
    : h("span.key", {}, "Against", h("i.ramp"), `for ${targetName}`);

/** Return the key of the per-image measure. Format 1 galleries store influences. */
export const getImageMeasureKey = () => (model.has_contributions ? "contribution" : "influence");
