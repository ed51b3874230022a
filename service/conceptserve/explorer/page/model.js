// Bundle metadata, with user-assigned names applied.

import { clearCache, fetchJson, postJson } from "./api.js";
import { countDecimals } from "./shared/numbers.js";
import { getIntegerListParam, getIntegerParam, getParam } from "./state.js";
import { setMaxValueDecimals } from "./ui/dom.js";

export const MAX_SELECTED_CLASSES = 12;
const DEFAULT_COMPARED_COUNT = 5;
const SERVER_DECIMALS = 4;
/** @type {Record<Task, [singular: string, plural: string]>} */
const OUTPUT_NOUNS = {
  single_label: ["class", "classes"],
  multi_label: ["label", "labels"],
  regression: ["output", "outputs"],
};

/** @type {Model} */
export let model;
/** @type {Notes} */
let notes;
/** @type {Map<string, Concept>} */
export let concepts;
/** @type {Map<number, Class>} */
export let classes;
/** @type {Map<number, Concept[]>} */
export let groups;
/** @type {Class[]} */
export let classesByAccuracy;

export async function loadModel() {
  [model, notes] = await Promise.all([fetchJson("model"), fetchJson("notes")]);
  concepts = new Map(model.concepts.map((concept) => [concept.id, concept]));
  classes = new Map(model.classes.map((classInfo) => [classInfo.label, classInfo]));
  const getWeight = (/** @type {Concept} */ { main_entry: entry, samples }) =>
    entry ? entry[model.has_contributions ? "contribution" : "influence"] : samples;
  if (isRegression()) {
    const spans = model.classes.map(({ range: [low, high] = [0, 0] }) => high - low);
    setMaxValueDecimals(Math.min(SERVER_DECIMALS, Math.max(0, ...spans.map(countDecimals))));
  }
  const rankedConcepts = model.concepts.toSorted(
    (a, b) => Number(a.unnamed) - Number(b.unnamed) || getWeight(b) - getWeight(a),
  );
  groups = Map.groupBy(rankedConcepts, (concept) => concept.group);
  classesByAccuracy = model.classes.toSorted(
    (a, b) =>
      (model.is_held_out
        ? (a.accuracy ?? 0) - (b.accuracy ?? 0)
        : (b.wrong ?? 0) - (a.wrong ?? 0)) ||
      getClassName(a.label).localeCompare(getClassName(b.label)),
  );
}

export const isRegression = () => model.task === "regression";
export const isMultiLabel = () => model.task === "multi_label";

/** Return what the page calls one image of the set that it shows. */
export const getImageNoun = () =>
  `${model.is_held_out ? "held-out" : "training"} ${isRegression() ? "image" : "photo"}`;

/** Return the display noun for a model output. */
export const getNoun = () => OUTPUT_NOUNS[model.task][0];
export const getPluralNoun = () => OUTPUT_NOUNS[model.task][1];

/** Return the capitalized plural noun. */
export const getPluralTitle = () => getPluralNoun().replace(/^./, (first) => first.toUpperCase());

/** @param {Notes} newNotes */
function setNotes(newNotes) {
  if (JSON.stringify(newNotes) === JSON.stringify(notes)) return;
  notes = newNotes;
  clearCache();
  dispatchEvent(new Event("noteschange"));
  dispatchEvent(new Event("redraw"));
}

export const refreshNotes = async () => setNotes(await fetchJson("notes"));

/** @type {(kind: NoteKind, key: string | number) => Note} */
export const getNote = (kind, key) =>
  notes[kind][key] ?? { name: "", text: "", hidden: false, merged_into: "" };

/**
 * @param {NoteKind} kind @param {string | number} key @param {keyof Note} field
 * @param {string | boolean} value @param {string | boolean} previousValue
 */
export async function saveNote(kind, key, field, value, previousValue = getNote(kind, key)[field]) {
  setNotes(await postJson(`notes/${kind}/${key}`, { field, value, was: previousValue }));
}

/** @param {string} id */
export const getConceptName = (id) =>
  getNote("concepts", id).name || (concepts.get(id)?.name ?? id);

/** Return "model-labelled" unless a user assigned the concept's name. @param {string} id */
export function getNameOrigin(id) {
  return concepts.get(id)?.model_labelled && !getNote("concepts", id).name ? "model-labelled" : "";
}

/** Return a cluster's default name, built from its top concepts. @param {number} group */
export function getGroupSummary(group) {
  const names = (groups.get(group) ?? [])
    .filter(({ id }) => isConceptVisible(id))
    .slice(0, 3)
    .map(({ id }) => getConceptName(id));
  return `${names.slice(0, 2).join(", ")}${names.length > 2 ? "…" : ""}` || "hidden concepts";
}

/** @param {number} group */
export const getGroupName = (group) => getNote("groups", group).name || getGroupSummary(group);

/** @param {number} label */
export const getClassName = (label) => model.labels[label] ?? String(label);

/** @param {string} id */
export const isConceptVisible = (id) =>
  !getNote("concepts", id).merged_into && !getNote("concepts", id).hidden;

export const getSelectedClasses = () =>
  getIntegerListParam("classes")
    .filter((label) => classes.has(label))
    .slice(0, MAX_SELECTED_CLASSES);

/** Return the class last opened or selected, else the least accurate. @returns {number | undefined} */
export const getFocusedClass = () =>
  [getIntegerParam("class"), getSelectedClasses().at(-1), classesByAccuracy[0]?.label].find(
    (label) => classes.has(label ?? -1),
  );

/** Return the selected classes, or the least accurate ones if the selection is empty. */
export function getComparedClasses() {
  const selected = getSelectedClasses();
  return selected.length
    ? selected
    : classesByAccuracy.slice(0, DEFAULT_COMPARED_COUNT).map(({ label }) => label);
}

export const getSelectedConcept = () => concepts.get(getParam("concept"));

export function getSelectedGroup() {
  const group = getSelectedConcept()?.group ?? getIntegerParam("group");
  return groups.has(group ?? -1) ? group : undefined;
}
