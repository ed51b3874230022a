// The dialog that repairs a shortcut.

import { fetchJson } from "../api.js";
import { getEdits, renderPendingEditsNotice } from "../edits.js";
import { getConceptName, model } from "../model.js";
import { h } from "../ui/dom.js";
import { renderPatchStrip } from "../ui/parts.js";
import { createJobForm, openDialog, renderInputField } from "./jobs.js";

const STORAGE_KEY = `${location.pathname} repaired concepts`;

export const reopenRepairDialog = () =>
  openRepairDialog(JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "[]"));

/** @param {string[]} selectedIds the concepts to ignore @param {string[]} [otherIds] further choices */
export async function openRepairDialog(selectedIds, otherIds = []) {
  /** @type {Settings} */
  const settings = await fetchJson("settings");
  const checkboxes = [...new Set([...selectedIds, ...otherIds])].map(
    (id) =>
      /** @type {HTMLInputElement} */ (
        h("input", { type: "checkbox", value: id, checked: selectedIds.includes(id) })
      ),
  );
  const choices = checkboxes.map((checkbox) =>
    h(
      "label.choice",
      {},
      checkbox,
      renderPatchStrip(checkbox.value, 2),
      getConceptName(checkbox.value),
    ),
  );
  const content = [
    choices.length > 0 && h("fieldset.choices", {}, h("legend", {}, "Concepts to ignore"), choices),
    h(
      "p.hint",
      {},
      `${choices.length ? "With none ticked, it" : "It"} ignores the shortcuts that an audit of these photos confirms.`,
    ),
    renderInputField(
      "Photos to fit on",
      "path",
      settings.classes.length === 1 ? settings.classes[0] : "",
      {
        required: true,
        placeholder: "labelled photos, such as the training set",
      },
    ),
    renderInputField("A table's photos", "images", settings.images, {
      placeholder: "beside the table",
    }),
    renderPendingEditsNotice((await getEdits()).edits),
    renderInputField("New bundle", "out", settings.out, { required: true }),
    h(
      "p.hint",
      {},
      model.held_out
        ? `The two models are then compared on the held-out photos in ${model.held_out.path}, unless you fit on those.`
        : "It is scored on folds that the fit does not see. Load held-out photos first for a comparison photo by photo.",
    ),
  ];
  /** @param {Record<string, string>} values */
  function buildRequest(values) {
    const ignore = checkboxes.filter(({ checked }) => checked).map(({ value }) => value);
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(ignore));
    return { ...values, ignore };
  }
  const hint =
    "Refits the model's last layer so that it no longer follows these concepts, and writes a new bundle if that helps.";
  openDialog("Repair the model", hint, createJobForm("repair", "Repair", content, buildRequest));
}
