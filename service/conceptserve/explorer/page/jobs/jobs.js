// Job submission forms and their modal dialog.

import { flushNotes } from "../notes.js";
import { renderRepairReport } from "../ui/accuracy-table.js";
import { getElement, getErrorMessage, h, toNodes } from "../ui/dom.js";
import {
  cancelJob,
  getPagePath,
  isFromCurrentBundle,
  job,
  jobEvents,
  renderJobStatus,
  renderNewBundleLink,
  renderNotCarriedOver,
  startJob,
} from "./job-state.js";

/**
 * @param {string} label @param {string} name the request key, such as "discovery.groups"
 * @param {unknown} value @param {Record<string, unknown>} [attributes]
 */
export const renderInputField = (label, name, value, attributes = {}) =>
  h("label", {}, h("span", {}, label), h("input", { name, value: value ?? "", ...attributes }));

/** Return the sessionStorage key of a form's draft. @param {JobKind} kind @param {string} [pagePath] */
const getDraftKey = (kind, pagePath = getPagePath()) => `${pagePath} ${kind} form`;

/**
 * Return the draft by field name: the entered `value` and the default (`offered`) it replaced.
 * @param {string} key @returns {Record<string, {value: string, offered: string}>}
 */
const readDraft = (key) => JSON.parse(sessionStorage.getItem(key) ?? "{}");

jobEvents.addEventListener("change", () => {
  if (job?.state !== "done") return;
  // The output directory now exists, so drop `out` from the draft to restore the default.
  const key = getDraftKey(job.kind, job.source);
  if (sessionStorage.getItem(`${key} job`) !== job.id) return;
  sessionStorage.removeItem(`${key} job`);
  sessionStorage.setItem(key, JSON.stringify({ ...readDraft(key), out: undefined }));
});

/**
 * Create a form that starts a job. In a dialog, which hides the job bar, it also renders progress.
 * @param {JobKind} kind @param {string} submitLabel @param {Child} content
 * @param {(values: Record<string, string>) => object} buildRequest
 */
export function createJobForm(kind, submitLabel, content, buildRequest) {
  const key = getDraftKey(kind);
  const status = h("div.status", { role: "status" });
  const [outcome, link] = [h("div"), h("div.result-link")];
  const submitButton = h(
    "button.primary",
    { type: "submit", "data-key": `start ${kind}` },
    submitLabel,
  );
  const cancelButton = h("button", { hidden: true, onclick: cancelJob }, "Cancel");
  const resetButton = h("button", { type: "reset" }, "Reset the form");
  const form = /** @type {HTMLFormElement} */ (
    h(
      "form.job-form",
      {},
      content,
      outcome,
      h("div.actions", {}, status, link, resetButton, cancelButton, submitButton),
    )
  );
  const controls = /** @type {HTMLInputElement[]} */ ([...form.querySelectorAll("[name]")]);
  const defaultValues = new Map(controls.map(({ name, value }) => [name, value]));
  const draft = readDraft(key);
  for (const control of controls) {
    // Restore a draft value only if the field's default is unchanged.
    const draftEntry = draft[control.name];
    if (draftEntry?.offered === control.value) control.value = draftEntry.value;
    control.dataset.key = `${kind} ${control.name}`;
  }
  resetButton.hidden = controls.every(({ name, value }) => value === defaultValues.get(name));

  /** The id of the job whose status this form renders. Earlier successful jobs are ignored. */
  let trackedJobId = job?.state === "done" ? undefined : job?.id;

  function updateStatus() {
    const trackedJob =
      job && job.id === trackedJobId && job.kind === kind && isFromCurrentBundle(job) ? job : null;
    if (!form.closest("dialog")) return;
    const running = trackedJob?.state === "running" && !trackedJob.connectionError;
    const hadFocus = [submitButton, cancelButton].includes(
      /** @type {HTMLElement} */ (document.activeElement),
    );
    [submitButton.hidden, cancelButton.hidden] = [running, !running];
    if (hadFocus) (running ? cancelButton : submitButton).focus();
    if (!trackedJob) return;
    const messages = trackedJob.messages.map((text) => h("p.hint", {}, text));
    status.replaceChildren(...toNodes([messages, renderJobStatus(trackedJob)]));
    // Rebuild the link only when it changes, so that progress updates do not drop a click.
    if (link.dataset.address !== String(trackedJob.address))
      link.replaceChildren(...toNodes(renderNewBundleLink(trackedJob)));
    link.dataset.address = String(trackedJob.address);
    status.scrollTop = status.scrollHeight;
    const { report, not_carried_over: omissions } = trackedJob;
    const outcomeKey = `${trackedJob.id} ${Boolean(report)} ${omissions.length}`;
    if (outcome.dataset.state === outcomeKey) return;
    outcome.dataset.state = outcomeKey;
    outcome.replaceChildren(
      ...toNodes([report && renderRepairReport(report), renderNotCarriedOver(omissions)]),
    );
    outcome.firstElementChild?.scrollIntoView();
  }

  /** Display `message`, replacing its field key with the field's label. @param {string} message */
  function showValidationError(message) {
    const control = controls.find(({ name }) => message.startsWith(`${name}: `));
    const label = control?.labels?.[0].firstElementChild?.textContent;
    const text = control ? `${label}${message.slice(control.name.length)}` : message;
    status.replaceChildren(h("p.error", {}, text));
    control?.setAttribute("aria-invalid", "true");
    control?.focus();
  }

  form.oninput = ({ target }) => {
    const { name, value } = /** @type {HTMLInputElement} */ (target);
    sessionStorage.setItem(
      key,
      JSON.stringify({ ...readDraft(key), [name]: { value, offered: defaultValues.get(name) } }),
    );
    resetButton.hidden = false;
  };
  form.onreset = () => sessionStorage.removeItem(key);
  form.onsubmit = async (event) => {
    event.preventDefault();
    status.replaceChildren();
    for (const control of controls) control.ariaInvalid = null;
    try {
      await flushNotes();
      const values = Object.fromEntries(controls.map(({ name, value }) => [name, value]));
      trackedJobId = (await startJob(kind, buildRequest(values))).id;
      sessionStorage.setItem(`${key} job`, trackedJobId);
      updateStatus();
    } catch (error) {
      showValidationError(getErrorMessage(error));
    }
  };
  form.addEventListener("jobchange", updateStatus);
  return form;
}

const updateDialog = () =>
  getElement("dialog").querySelector("form")?.dispatchEvent(new Event("jobchange"));

jobEvents.addEventListener("change", updateDialog);

/** @param {string} title @param {string} hint @param {Child} content */
export function openDialog(title, hint, content) {
  const dialog = /** @type {HTMLDialogElement} */ (getElement("dialog"));
  const closeButton = h(
    "button.icon",
    { "aria-label": "Close", onclick: () => dialog.close() },
    "✕",
  );
  const header = h("div.heading", {}, h("h2", { id: "dialog-title" }, title), closeButton);
  dialog.replaceChildren(header, h("p.hint", {}, hint), ...toNodes(content));
  dialog.showModal();
  updateDialog();
}
