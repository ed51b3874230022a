// The dialog that publishes concept edits as a new bundle.

import { fetchJson } from "../api.js";
import { getEdits, partitionEdits } from "../edits.js";
import { refreshNotes } from "../model.js";
import { flushNotes } from "../notes.js";
import { h, renderEmptyState, toNodes } from "../ui/dom.js";
import { job, jobEvents } from "./job-state.js";
import { createJobForm, openDialog, renderInputField } from "./jobs.js";

const changesContainer = h("div");

jobEvents.addEventListener("change", async () => {
  if (job?.state === "done" && changesContainer.closest("dialog[open]"))
    showChanges(await getEdits());
});

export async function openPublishDialog() {
  await flushNotes();
  const [{ out: outputPath }, state] = await Promise.all([
    fetchJson("settings"),
    getEdits(),
    refreshNotes(),
  ]);
  showChanges(state);
  const content = [
    changesContainer,
    renderInputField("New bundle", "out", outputPath, { required: true }),
  ];
  const hint = `Writes a copy of ${state.path} whose reports use your edits. Notes stay private.`;
  openDialog(
    "Publish",
    hint,
    createJobForm("publish", "Publish", content, (values) => values),
  );
}

/** @param {BundleEdits} state */
function showChanges(state) {
  const { published, unpublished } = partitionEdits(state);
  const lists = toNodes([
    renderEditList("Edits to publish", unpublished),
    renderEditList(`Already published in ${state.published?.path}`, published),
  ]);
  changesContainer.replaceChildren(
    ...(lists.length
      ? lists
      : [renderEmptyState("Nothing has been renamed, hidden or merged yet.")]),
  );
}

/** @param {string} title @param {string[]} lines */
const renderEditList = (title, lines) =>
  lines.length > 0 && [
    h("h3", {}, title),
    h(
      "ul.changes",
      { tabindex: 0, "aria-label": title },
      lines.map((text) => h("li", {}, text)),
    ),
  ];
