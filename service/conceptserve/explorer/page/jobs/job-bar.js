// The status bar for the latest job, visible until dismissed.

import { model } from "../model.js";
import { renderRepairReport } from "../ui/accuracy-table.js";
import { formatCount, getElement, h, toNodes } from "../ui/dom.js";
import {
  cancelJob,
  dismissJob,
  isFromCurrentBundle,
  job,
  jobEvents,
  refreshJob,
  renderJobStatus,
  renderNewBundleLink,
  renderNotCarriedOver,
} from "./job-state.js";
import { openDialog } from "./jobs.js";

/** @param {Partial<Record<JobKind, () => void>>} formOpeners callbacks by job kind */
export function initJobBar(formOpeners) {
  const status = h("div.job-status", { role: "status" });
  const actions = h("div.job-actions");
  getElement("job-bar").append(status, actions);
  let renderedKey = "";
  jobEvents.addEventListener("change", () => {
    const isShownByViews = job?.kind === "test" && job.state === "done" && Boolean(model.held_out);
    getElement("job-bar").hidden = !job || isShownByViews;
    status.replaceChildren(...toNodes(job && renderJobStatus(job)));
    // Rebuild the buttons only on a state change, so that progress updates do not drop a click.
    const stateKey = `${job?.id} ${job?.state} ${job?.address} ${job?.connectionError}`;
    if (stateKey !== renderedKey)
      actions.replaceChildren(...toNodes(job && renderJobButtons(job, formOpeners[job.kind])));
    renderedKey = stateKey;
  });
  addEventListener("focus", refreshJob);
  refreshJob();
}

/** @param {Job} job @param {(() => void) | undefined} openForm */
function renderJobButtons(job, openForm) {
  if (job.connectionError) return null;
  if (job.state === "running")
    return [renderNewBundleLink(job), h("button", { onclick: cancelJob }, "Cancel")];
  const { kind, state, messages, not_carried_over: omissions, report } = job;
  const showDetails = () =>
    openDialog(kind === "repair" ? "The repair's result" : "Messages", "", [
      report && renderRepairReport(report),
      renderNotCarriedOver(omissions),
      messages.map((text) => h("p.job-message", {}, text)),
    ]);
  const isAudit = kind === "audit" || kind === "labels";
  const reopenLabel = isAudit ? "Show the findings" : state !== "done" && "Change the settings";
  const reopenForm = isFromCurrentBundle(job) && openForm;
  const detailsLabel = report
    ? "Show the result"
    : messages.length > 0 && formatCount(messages.length, "message");
  return [
    renderNewBundleLink(job),
    reopenForm && reopenLabel && h("button", { onclick: reopenForm }, reopenLabel),
    omissions.length > 0 &&
      h("button.warning", { onclick: showDetails }, `${omissions.length} not carried over`),
    detailsLabel && h("button", { onclick: showDetails }, detailsLabel),
    h("button", { onclick: dismissJob }, "Dismiss"),
  ];
}
