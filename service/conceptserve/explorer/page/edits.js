// The open bundle's name and its unpublished edits.

import { fetchJson, postJson } from "./api.js";
import { job, jobEvents, renderNotCarriedOver } from "./jobs/job-state.js";
import { openDialog } from "./jobs/jobs.js";
import { getConceptName } from "./model.js";
import { countUnsavedNotes } from "./notes.js";
import { formatCount, getElement, h, toNodes } from "./ui/dom.js";

/** @returns {Promise<BundleEdits>} */
export const getEdits = () => fetchJson("edits");

/** @param {ConceptEdit} edit */
function describeEdit({ was: originalName, name, hidden, merged_into }) {
  if (merged_into) return `${name || originalName} is merged into ${getConceptName(merged_into)}`;
  return hidden ? `${name || originalName} is left out` : `${originalName} becomes ${name}`;
}

/** Describe every edit, partitioned into published and unpublished. @param {BundleEdits} state */
export function partitionEdits({ edits, published }) {
  const publishedEdits = published?.edits ?? {};
  const isPublished = (/** @type {string} */ id) =>
    JSON.stringify(edits[id]) === JSON.stringify(publishedEdits[id]);
  const revertedIds = Object.keys(publishedEdits).filter((id) => !(id in edits));
  return {
    published: Object.keys(edits)
      .filter(isPublished)
      .map((id) => describeEdit(edits[id])),
    unpublished: [
      ...Object.keys(edits)
        .filter((id) => !isPublished(id))
        .map((id) => describeEdit(edits[id])),
      ...revertedIds.map((id) => `${publishedEdits[id].was} goes back to how it was`),
    ],
  };
}

/** Render the notice that a job's output lacks `edits`. @param {BundleEdits["edits"]} edits */
export function renderPendingEditsNotice(edits) {
  const count = Object.keys(edits).length;
  return (
    count > 0 &&
    h(
      "p.empty.pending-edits",
      {},
      `The new bundle will not serve your ${formatCount(count, "edit")} of names, merges and hides until you open it and press Publish.`,
    )
  );
}

/** @param {string[]} paths the bundles that are related to the open one */
function openBundleDialog(paths) {
  const openBundle = async (/** @type {string} */ path) =>
    location.assign(await postJson("open", { path }));
  const items = paths.map((path) =>
    h("li", {}, h("button.link", { onclick: () => openBundle(path) }, path)),
  );
  openDialog(
    "Open another bundle",
    "The one that this was made from, and those that were made here.",
    h("ul.changes", {}, items),
  );
}

/** Render the bundle status in the header and keep it updated. @param {() => void} openPublishDialog */
export function initBundleStatus(openPublishDialog) {
  const name = h("b.name");
  const switchButton = h("button.icon.menu", {
    hidden: true,
    "aria-label": "Open another bundle",
    title: "Open another bundle",
  });
  const unpublishedChip = h("button.chip", { hidden: true, onclick: openPublishDialog });
  const unmatchedChip = h("button.chip.warning", { hidden: true });
  const unsavedStatus = h("span", { role: "status" });
  getElement("open-bundle").append(
    name,
    switchButton,
    unpublishedChip,
    unmatchedChip,
    unsavedStatus,
  );

  let latestRequestId = 0;
  async function updateStatus() {
    const requestId = ++latestRequestId;
    // Ignore network errors: the next user-initiated request reports them.
    const state = await getEdits().catch(() => null);
    if (!state || requestId !== latestRequestId) return;
    const { related, unmatched } = state;
    const count = partitionEdits(state).unpublished.length;
    Object.assign(name, { textContent: state.name, title: `The open bundle: ${state.path}` });
    Object.assign(switchButton, {
      hidden: !related.length,
      onclick: () => openBundleDialog(related),
    });
    Object.assign(unpublishedChip, {
      textContent: count ? formatCount(count, "unpublished edit") : "",
      hidden: !count,
    });
    Object.assign(unmatchedChip, {
      textContent: unmatched.length
        ? `${formatCount(unmatched.length, "note")} not carried over`
        : "",
      hidden: !unmatched.length,
      onclick: () =>
        openDialog(
          "Notes from the earlier bundle",
          "They match nothing in this one.",
          renderNotCarriedOver(unmatched),
        ),
    });
  }

  addEventListener("noteschange", updateStatus);
  jobEvents.addEventListener("change", () => job?.state === "done" && updateStatus());
  addEventListener("unsavedchange", () => {
    const count = countUnsavedNotes();
    const chip = count > 0 && h("span.chip.unsaved", {}, `${formatCount(count, "note")} not saved`);
    unsavedStatus.replaceChildren(...toNodes(chip));
  });
  updateStatus();
}
