// The parts of an audit that the overview and the audit view share.

import { createHeldOutForm } from "../../jobs/held-out.js";
import { isAuditRunning, startJob } from "../../jobs/job-state.js";
import { openRepairDialog } from "../../jobs/repair.js";
import { concepts, model } from "../../model.js";
import { formatCount, h, renderEmptyState } from "../../ui/dom.js";
import { renderExportLink } from "../../ui/export.js";
import { renderConceptLink, showView } from "../../ui/parts.js";

const MAX_MAIN_FINDINGS = 4;
const MAX_LINKED_CONCEPTS = 5;
const MAX_EXPANDED_SKIPS = 5;

/** Reused across renders to preserve user input. @type {HTMLElement | undefined} */
let heldOutForm;

/** Render the request for held-out images, or a link to those that are loaded. */
export function renderHeldOutPrompt() {
  heldOutForm ??= createHeldOutForm();
  const { held_out: heldOut } = model;
  return h(
    "section.held-out-prompt",
    {},
    h("h3", {}, "How good is it? Test it on held-out photos"),
    h(
      "p.lead",
      {},
      "Only photos that the model was not trained on show its accuracy, its shortcuts and its weak slices.",
    ),
    heldOut
      ? h("a", { href: `${heldOut.url}${location.hash}` }, `Show the photos in ${heldOut.path}`)
      : heldOutForm,
  );
}

/** Render why there are no current findings, if that is so. @param {Audit | null} audit */
export function renderAuditStatus(audit) {
  if (isAuditRunning())
    return h("p.empty", { role: "status" }, "Looking for shortcuts and weak slices…");
  if (audit && !audit.outdated) return null;
  const text = audit
    ? "You have merged or hidden concepts since the audit, which changes its findings. "
    : "These photos have not been audited. ";
  return renderEmptyState(
    text,
    h("button", { onclick: () => startJob("audit", {}) }, audit ? "Audit again" : "Audit them"),
  );
}

export function renderSkippedFiles() {
  const files = model.held_out?.skipped ?? [];
  return (
    files.length > 0 &&
    h(
      "details.skipped",
      { open: files.length <= MAX_EXPANDED_SKIPS },
      h("summary", {}, `${formatCount(files.length, "photo was", "photos were")} skipped`),
      h(
        "ul",
        {},
        files.map(({ file, error }) => h("li", {}, `${file}: ${error}`)),
      ),
    )
  );
}

/** @param {Finding["evidence"]} evidence */
export const renderEvidence = (evidence, hasCaptions = true) =>
  h(
    "div.evidence",
    {},
    evidence.map(({ picture: imageUrl, caption, file }) =>
      h(
        "figure",
        { title: `${file}: ${caption}` },
        h("img", { src: imageUrl, alt: hasCaptions ? "" : caption }),
        hasCaptions && h("figcaption.hint", {}, caption),
      ),
    ),
  );

/** @param {Finding} finding */
export const getFindingTitle = (finding) => `${finding.kind} ${finding.class}`;

/** @param {Finding} finding @param {Child} [extraLink] */
export function renderFindingActions(finding, extraLink) {
  const ids = finding.concepts.flatMap(({ id }) => (id && concepts.has(id) ? id : []));
  const isRepairable = finding.kind === "shortcut" || finding.kind === "suspect";
  const onclick = () => openRepairDialog(ids);
  return h(
    "div.finding-actions",
    {},
    isRepairable &&
      h(finding.kind === "shortcut" ? "button.primary" : "button", { onclick }, "Repair…"),
    ids.slice(0, MAX_LINKED_CONCEPTS).map(renderConceptLink),
    h("span.spacer"),
    extraLink,
    renderExportLink(finding.images, getFindingTitle(finding)),
  );
}

/** Render the shortcuts and slices that the overview leads with. @param {Audit | null} audit */
export function renderMainFindings(audit) {
  const status = renderAuditStatus(audit);
  if (status || !audit) return status;
  /** @type {FindingKind[]} */
  const kinds = ["shortcut", "slice", "suspect"];
  const byKind = kinds.map((kind) => audit.findings.filter((finding) => finding.kind === kind));
  const sentences = kinds.map((kind, index) => {
    const [{ noun }, { length }, cause] = [audit.kinds[kind], byKind[index], audit.untested[kind]];
    if (length) return `${formatCount(length, noun)}. `;
    if (kind === "suspect") return null;
    return cause ? `Not tested for a ${noun}: ${cause} ` : `No ${noun} was found. `;
  });
  const cards = byKind
    .flat()
    .slice(0, MAX_MAIN_FINDINGS)
    .map((finding) =>
      h(
        "article",
        { "data-kind": finding.kind },
        h("p.kind", {}, audit.kinds[finding.kind].noun),
        h("p.statement", {}, finding.summary),
        renderEvidence(finding.evidence, false),
        renderFindingActions(finding),
      ),
    );
  const auditLink = h(
    "button.link",
    { onclick: () => showView({ tab: "audit" }) },
    "The whole audit",
  );
  return h(
    "section",
    { id: "main-findings" },
    h("h3", {}, "Shortcuts and weak slices"),
    h("p.summary", {}, sentences, auditLink),
    h("div.finding-cards", {}, cards),
  );
}
