// The audit view: every finding on the held-out images, with its evidence.

import { getAudit, getEntries } from "../../api.js";
import { isAuditRunning, job, jobEvents, startJob } from "../../jobs/job-state.js";
import { model } from "../../model.js";
import { getParam } from "../../state.js";
import {
  formatCount,
  formatPercent,
  h,
  invalidateRegion,
  renderHeading,
  toNodes,
} from "../../ui/dom.js";
import { renderExportLink } from "../../ui/export.js";
import { renderImageGrid } from "../../ui/images.js";
import {
  getFindingTitle,
  renderAuditStatus,
  renderEvidence,
  renderFindingActions,
  renderHeldOutPrompt,
  renderSkippedFiles,
} from "./findings.js";

/** The audit state that the views last rendered. */
let renderedState = "";

jobEvents.addEventListener("change", () => {
  const state = `${isAuditRunning()} ${job?.state === "done" && job.id}`;
  const isVisible = ["", "overview", "audit"].includes(getParam("tab"));
  if (state !== renderedState && model.is_held_out && isVisible) invalidateRegion("centre");
  renderedState = state;
});

/** @type {View} */
export const auditView = {
  stateKeys: [],
  async render() {
    const hint =
      "Shortcuts, weak slices, confusions and likely wrong labels, in photos that the model was not trained on.";
    const heading = renderHeading("Audit the model", hint);
    if (!model.is_held_out) return [heading, renderHeldOutPrompt()];
    const audit = await getAudit();
    return [
      heading,
      h(
        "div.audit-report",
        {},
        renderAuditStatus(audit),
        audit && renderReport(audit),
        renderSkippedFiles(),
      ),
    ];
  },
};

/** @param {Audit} audit */
function renderReport(audit) {
  const sections = /** @type {FindingKind[]} */ (Object.keys(audit.kinds)).map((kind) => {
    const findings = audit.findings.filter((finding) => finding.kind === kind);
    const { title, definition } = audit.kinds[kind];
    if (kind === "label" && !audit.has_label_check) {
      const button = h("button", { onclick: () => startJob("labels", {}) }, "Check the labels");
      const hint =
        "They are not checked yet. The labeller reads every photo, which may take minutes, and its first use downloads it.";
      return [renderHeading(title, hint), button];
    }
    if (kind === "suspect" && !findings.length) return null;
    const cause = audit.untested[kind];
    const hint = [
      findings.length ? definition : !cause && "None was found.",
      cause && ` Not tested: ${cause}`,
    ];
    const isLabel = kind === "label";
    return [
      renderHeading(
        title,
        hint,
        isLabel &&
          renderExportLink(
            findings.flatMap(({ images }) => images),
            title,
          ),
      ),
      h(
        "div.findings",
        { "data-kind": kind },
        findings.map((finding) => renderFinding(finding, isLabel)),
      ),
    ];
  });
  return [
    audit.per_label.length > 0 && renderLabelTable(audit.per_label),
    audit.outdated
      ? h("details", {}, h("summary", {}, "The earlier findings"), sections)
      : sections,
  ];
}

/** @param {Audit["per_label"]} labels */
function renderLabelTable(labels) {
  const columns = ["Label", "Images", "Missed", "False positives", "Precision", "Recall"];
  const rows = labels.map(({ label, precision, recall, ...counts }) => {
    const rates = [precision, recall].map((rate) => (rate === null ? "–" : formatPercent(rate)));
    const cells = [counts.positives, counts.false_negatives, counts.false_positives, ...rates];
    return h(
      "tr",
      {},
      h("th", { scope: "row" }, label),
      cells.map((cell) => h("td.number", {}, cell)),
    );
  });
  const header = h(
    "tr",
    {},
    columns.map((title) => h("th", { scope: "col" }, title)),
  );
  return h("table.per-label", {}, header, rows);
}

/** @param {Finding} finding @param {boolean} isSingleImage */
function renderFinding(finding, isSingleImage) {
  const { summary, effect, interval, measure, evidence } = finding;
  const effectText = `Effect ${effect.toFixed(2)} (${interval.map((bound) => bound.toFixed(2)).join(" to ")})`;
  const grid = h("div");
  async function showImages(/** @type {Event} */ { target }) {
    grid.replaceChildren(
      ...toNodes(renderImageGrid(await getEntries(finding.images), getFindingTitle(finding))[0]),
    );
    grid.querySelector("button")?.focus();
    /** @type {Element} */ (target).remove();
  }
  const expandButton =
    finding.images.length > 0 &&
    h(
      "button.link",
      { onclick: showImages },
      `Show ${formatCount(finding.images.length, "photo")}`,
    );
  return h(
    "article",
    {},
    h("p", {}, summary),
    !isSingleImage && h("p.hint", {}, `${effectText}: ${measure}.`),
    renderEvidence(evidence),
    !isSingleImage && [renderFindingActions(finding, expandButton), grid],
  );
}
