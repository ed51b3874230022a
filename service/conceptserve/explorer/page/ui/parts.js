// Shared components and navigation between views.

import { getConcept, getImage } from "../api.js";
import { getMeasure } from "../measure.js";
import {
  classes,
  concepts,
  getClassName,
  getConceptName,
  getSelectedClasses,
  isMultiLabel,
  isRegression,
  model,
} from "../model.js";
import { navigate } from "../state.js";
import { getInputValue, h, renderEmptyState } from "./dom.js";
import { focusRegion } from "./keyboard.js";
import { createTooltipHandlers } from "./tip.js";

/** @type {Element | null} */
let opener = null;

/** Open the side panel. @param {{concept: string | null, group: number | null}} params */
function openPanel(params) {
  if (!document.activeElement?.closest("#panel")) opener = document.activeElement;
  navigate(params);
  focusRegion("panel");
}

export function closePanel() {
  navigate({ concept: null, group: null });
  if (opener?.isConnected && opener instanceof HTMLElement && opener !== document.body) {
    opener.focus();
  } else focusRegion("centre");
}

/** @param {string} id */
export const showConcept = (id) => openPanel({ concept: id, group: null });

/** @param {number} group */
export const showCluster = (group) => openPanel({ concept: null, group });

/** Open a view in the centre region. @param {Parameters<typeof navigate>[0]} state */
export function showView(state) {
  navigate({ photo: null, versus: null, other: null, ...state });
  focusRegion("centre");
}

/** @param {number} label */
export const showClass = (label) => showView({ tab: "class", class: label });

/** @param {number} label @param {number} predicted */
export function showConfusion(label, predicted) {
  const pair = [label, predicted].filter((candidate) => classes.has(candidate));
  const selectedClasses = getSelectedClasses().includes(label) ? getSelectedClasses() : pair;
  showView({ tab: "confusions", classes: selectedClasses, class: label, other: predicted });
}

/** @param {number} imageIndex */
export async function showImage(imageIndex) {
  showView({ tab: "class", class: (await getImage(imageIndex)).label, photo: imageIndex });
}

/** @param {Partial<Patch>} patch */
export function renderPatchImage({ id, place: index, photo: imageIndex, box = [] }) {
  const path = id
    ? `patch/${id}/${index}`
    : `box/${imageIndex}/${box.map((coordinate) => coordinate.toFixed(4)).join("/")}`;
  return h("img.patch", { src: `api/${path}`, alt: "", fetchpriority: "low" });
}

/** @param {string} id @param {number} limit */
export function renderPatchStrip(id, limit) {
  const length = Math.min(limit, concepts.get(id)?.patches ?? 0);
  return h(
    "span.strip",
    {},
    Array.from({ length }, (_, index) => renderPatchImage({ id, place: index })),
  );
}

/** @param {string} id @param {ConceptEntry | null} [entry] */
export function renderConceptTooltip(id, entry) {
  const { name, formatEntry } = getMeasure();
  return [
    h("b", {}, getConceptName(id)),
    entry && h("p", {}, `${name}, for ${getClassName(entry.label)}: ${formatEntry(entry)}`),
    renderPatchStrip(id, 5),
  ];
}

/** Render the concept's tooltip with the entry for its main class. @param {Concept} concept */
export const renderMainClassTooltip = async ({ id }) =>
  renderConceptTooltip(id, (await getConcept(id)).main_entry);

/** @param {string} id */
export const renderConceptLink = (id) =>
  h(
    "button.link",
    {
      "data-concept": id,
      "data-key": `concept ${id}`,
      onclick: () => showConcept(id),
      ...createTooltipHandlers(() => renderConceptTooltip(id)),
    },
    getConceptName(id),
  );

/** @param {number} label */
export const renderClassLink = (label) =>
  h("button.link", { onclick: () => showClass(label) }, getClassName(label));

/** @param {number} imageIndex */
export const renderThumbnail = (imageIndex) =>
  h("img.thumbnail", { src: `api/thumbnail/${imageIndex}`, alt: "", loading: "lazy" });

/**
 * @param {string} label @param {number[]} labels @param {number | undefined} selected
 * @param {(label: number) => void} onSelect
 */
export function renderClassSelect(label, labels, selected, onSelect) {
  const sorted = labels.toSorted((a, b) => getClassName(a).localeCompare(getClassName(b)));
  const onchange = (/** @type {Event} */ event) => onSelect(Number(getInputValue(event)));
  return h(
    "select",
    { "aria-label": label, "data-key": label, onchange },
    selected === undefined && h("option", { value: "", disabled: true, selected: true }, "choose…"),
    sorted.map((value) =>
      h("option", { value, selected: value === selected }, getClassName(value)),
    ),
  );
}

/** Return a hint if the compared classes are the default selection. */
export const describeComparedClasses = () =>
  getSelectedClasses().length || model.classes.length < 6
    ? ""
    : ` These ${model.is_held_out ? "are the weakest classes" : "have the most mistakes"}. Tick others on the left.`;

/** Render the notice for a view that does not support the model's task. @param {string} title */
export const renderUnavailableNotice = (title) =>
  renderEmptyState(
    isMultiLabel()
      ? `${title} compares classes that exclude each other, but ${model.name} is a multi-label model. Each label's errors are under “One label”.`
      : `${title} needs classes, but ${model.name} is a regression model.`,
  );

/** Render the notice for a bundle without class images. @param {string} subject */
export function renderMissingGalleryNotice(subject) {
  return renderEmptyState(
    `This bundle has no ${isRegression() ? "gallery" : "class photos"}, so it has no ${subject}. To add them:`,
    h("code", {}, model.command),
  );
}
