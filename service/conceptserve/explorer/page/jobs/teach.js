// Patch selection, and the dialog that teaches a concept from the selected patches.

import { fetchJson } from "../api.js";
import { getEdits, renderPendingEditsNotice } from "../edits.js";
import { getConceptName } from "../model.js";
import { flushNotes } from "../notes.js";
import { formatCount, h, invalidateRegion } from "../ui/dom.js";
import { addArrowNavigation } from "../ui/keyboard.js";
import { renderPatchImage, showImage } from "../ui/parts.js";
import { createJobForm, openDialog, renderInputField } from "./jobs.js";

export const MIN_TEACH_IMAGES = 10;
const MAX_PREVIEW_PATCHES = 30;
const STORAGE_KEY = `${location.pathname} picks`;

/**
 * A phrase search supplies `name` and `without`, the indices of negative images.
 * @typedef {{patches: Patch[], name: string, without: number[]}} PatchSelection
 */

/** Persisted in sessionStorage across reloads. @type {PatchSelection | null} */
let selection = JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "null");

/** @param {PatchSelection | null} newSelection */
function setSelection(newSelection) {
  selection = newSelection;
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify(selection));
}

export const isSelectingPatches = () => selection !== null;

export const getSelectedPatches = () => selection?.patches ?? [];

/** @param {PatchSelection} initialSelection */
export function startPatchSelection(initialSelection = { patches: [], name: "", without: [] }) {
  setSelection(initialSelection);
  dispatchEvent(new Event("redraw"));
}

function stopPatchSelection() {
  setSelection(null);
  dispatchEvent(new Event("redraw"));
}

/** @param {Patch} patch */
const getPatchKey = ({ photo: imageIndex, box }) => `${imageIndex} ${box}`;

/** @param {Patch} patch */
export const isPatchSelected = (patch) =>
  selection?.patches.some((candidate) => getPatchKey(candidate) === getPatchKey(patch));

/** @param {Patch} patch @param {number} index */
function renderPatchButton(patch, index) {
  function onclick() {
    if (!selection) return showImage(patch.photo);
    const otherPatches = selection.patches.filter(
      (candidate) => getPatchKey(candidate) !== getPatchKey(patch),
    );
    setSelection({
      ...selection,
      patches: isPatchSelected(patch) ? otherPatches : [...otherPatches, patch],
    });
    button.ariaPressed = String(isPatchSelected(patch));
    invalidateRegion("selection");
  }
  const attributes = {
    "aria-label": `Patch ${index + 1}${patch.id ? ` of ${getConceptName(patch.id)}` : ""}`,
    "aria-pressed": isPatchSelected(patch),
    "data-key": `patch ${getPatchKey(patch)}`,
    onclick,
  };
  const button = h("button.picture", attributes, renderPatchImage(patch));
  return button;
}

/** Render patch buttons. A click opens the image or, in selection mode, toggles the patch. @param {Patch[]} patches */
export const renderPatchGrid = (patches) =>
  addArrowNavigation("Patches", h("div.pictures.patches", {}, patches.map(renderPatchButton)));

/** @type {View} */
export const selectionView = {
  stateKeys: [],
  render() {
    if (!selection) return null;
    const imageCount = new Set(selection.patches.map((patch) => patch.photo)).size;
    const text =
      imageCount < MIN_TEACH_IMAGES
        ? `Press patches of any concepts: ${imageCount} of the ${MIN_TEACH_IMAGES} photos needed.`
        : `Patches from ${formatCount(imageCount, "photo")} are picked.`;
    return [
      h("span", { role: "status" }, text),
      h("button", { onclick: stopPatchSelection }, "Stop picking"),
      h(
        "button.primary",
        { disabled: imageCount < MIN_TEACH_IMAGES, onclick: openTeachDialog },
        "Teach…",
      ),
    ];
  },
};

export async function openTeachDialog() {
  await flushNotes();
  const [{ out: outputPath }, { edits }] = await Promise.all([fetchJson("settings"), getEdits()]);
  if (!selection) return;
  const { patches, name, without: negativeImages } = selection;
  const omittedCount = patches.length - MAX_PREVIEW_PATCHES;
  const content = [
    h("p.strip.wraps", {}, patches.slice(0, MAX_PREVIEW_PATCHES).map(renderPatchImage)),
    h(
      "p.hint",
      {},
      omittedCount > 0 && `There are ${omittedCount} more. `,
      "To leave a patch out, close this form and press it.",
    ),
    renderPendingEditsNotice(edits),
    renderInputField("Name", "name", name, { required: true, maxlength: 100, autofocus: true }),
    renderInputField("Category", "category", "concept", { required: true, maxlength: 100 }),
    renderInputField("New bundle", "out", outputPath, { required: true }),
  ];
  const boxes = patches.map(({ photo: image, box }) => ({ photo: image, box }));
  const form = createJobForm("teach", "Teach", content, (values) => ({
    ...values,
    patches: boxes,
    without: negativeImages,
  }));
  // The restored draft may contain a previous concept's name, so `name` takes precedence.
  const input = /** @type {HTMLInputElement} */ (form.querySelector("[name=name]"));
  input.value = name || input.value;
  input.addEventListener(
    "input",
    () => selection && setSelection({ ...selection, name: input.value }),
  );
  const hint =
    "Writes a new bundle with one more concept, unless the model's layer cannot tell it.";
  openDialog("Teach a concept", hint, form);
}
