// Glossary terms, which display their definition on hover or focus.

import { model } from "../model.js";
import { h } from "./dom.js";
import { createTooltipHandlers } from "./tip.js";

const TERMS = {
  concept:
    "Something that recurs in photos and that the model responds to, such as stripes or a snout.",
  contribution:
    "What a concept adds to a class's logit in one photo. Contributions do not overlap, so they add up. The service returns the same number.",
  influence:
    "How far a concept would move a class's logit on its own. Similar concepts each get the whole effect, so influences are larger than contributions and do not add up.",
  "TCAV score":
    "The share of a class's photos in which more of the concept would raise the class's logit. 0.5 is no effect.",
  logit: "The model's raw score for a class, before it becomes a probability. The largest wins.",
  baseline: "The part of the logit that the model gives to any ordinary photo.",
  unexplained: "The part that none of the bundle's concepts accounts for, or only hidden ones.",
  accuracy: "The share of a class's photos that the model predicts right.",
  cluster: "A group of concepts that look alike to the model.",
  patch: "A part of a photo in which a concept is found.",
  filter: "One channel of the explained layer. Each responds to a pattern of its own.",
  bundle: "The folder that holds a model's concepts. A bake writes it, and the service reads it.",
  discovered: "The bake found this concept in the class photos by itself.",
  labeller: "A large model that knows which words fit each part of a photo. It is never served.",
  "model-labelled":
    "The labeller chose this name, and no person has checked it. Type to rename it.",
  "detector AUC":
    "How well the concept is recognised in photos that it was not learnt from. 1 is perfect, and 0.5 is chance.",
  "random concepts":
    "Concepts made of random photos. If they move a class as much as a real one does (q above 0.05), its effect may be chance.",
};

/** The definitions that differ by task. @type {Partial<Record<Task, Partial<typeof TERMS>>>} */
const TASK_TERMS = {
  multi_label: {
    logit: "The model's raw score for a label. The label is predicted if its logit is above zero.",
    accuracy: "Of the images that have a label or are given it, the share where both are true.",
  },
  regression: {
    contribution:
      "What a concept adds to the predicted value in one image, in that value's unit. Contributions add up. The service returns the same number.",
    influence:
      "How far a concept would move the value on its own. Similar concepts each get the whole effect, so influences do not add up.",
    "TCAV score":
      "The share of images in which more of the concept would raise the value. 0.5 is no effect.",
    baseline: "The mean predicted value of the reference images.",
    discovered: "The bake found this concept in the images by itself.",
    "random concepts":
      "Concepts made of random images. If they move the value as much as a real one does (q above 0.05), its effect may be chance.",
  },
};

/** @param {keyof typeof TERMS} term */
const getDefinition = (term) => TASK_TERMS[model.task]?.[term] ?? TERMS[term];

/** @param {keyof typeof TERMS} term @param {string} [text] the display text */
export const renderTerm = (term, text = term) =>
  h(
    "span.term",
    {
      role: "button",
      tabindex: 0,
      "aria-description": getDefinition(term),
      "data-key": `term ${text}`,
      ...createTooltipHandlers(() =>
        h("p.meaning", {}, h("b", {}, `${term}. `), getDefinition(term)),
      ),
    },
    text,
  );
