// Polls the server's latest job, which keeps running after a dialog close or a page reload.

import { fetchJson, postJson } from "../api.js";
import { getErrorMessage, h } from "../ui/dom.js";

const POLL_MS = 300;
const RETRY_MS = 2000;

/** @type {Job | null} */
export let job = null;
/** Dispatches "change" whenever `job` changes. */
export const jobEvents = new EventTarget();

let [timer, latestRequestId] = [0, 0];

/** Update `job` from `response`, discarding stale responses. @param {Promise<Job | null>} response */
async function trackJob(response) {
  const requestId = ++latestRequestId;
  clearTimeout(timer);
  let [latestJob, delayMs] = [job, POLL_MS];
  try {
    latestJob = await response;
  } catch (error) {
    [latestJob, delayMs] = [
      job?.state === "running" ? { ...job, connectionError: getErrorMessage(error) } : job,
      RETRY_MS,
    ];
  }
  if (requestId !== latestRequestId) return;
  if (latestJob?.state === "running") timer = setTimeout(refreshJob, delayMs);
  if (JSON.stringify(latestJob) === JSON.stringify(job)) return;
  job = latestJob;
  jobEvents.dispatchEvent(new Event("change"));
}

export const refreshJob = () => trackJob(fetchJson("job"));

/** Start a job. Throws if the server rejects `values`. @param {JobKind} kind @param {object} values @returns {Promise<Job>} */
export async function startJob(kind, values) {
  const startedJob = await postJson(`job/${kind}`, values);
  trackJob(Promise.resolve(startedJob));
  return startedJob;
}

export const cancelJob = () => fetchJson("job", { method: "DELETE" }).then(refreshJob);
export const dismissJob = () => fetchJson("job/report", { method: "DELETE" }).then(refreshJob);

export const getPagePath = () => decodeURI(location.pathname);

/** Return whether `job` was started from the open bundle. @param {Job} job */
export const isFromCurrentBundle = (job) => job.source === getPagePath();

const JOB_DISPLAY_NAMES = {
  bake: "The bake",
  publish: "Publishing",
  test: "The test",
  audit: "The audit",
  labels: "The label check",
  repair: "The repair",
  teach: "Teaching",
};

/** Render the job's status message. @param {Job} job @returns {Child} */
export function renderJobStatus(job) {
  const { kind, state, title, cancelling, done, total, error, out: outputPath } = job;
  const name = JOB_DISPLAY_NAMES[kind];
  if (job.connectionError)
    return h("p.error", {}, `${name} was interrupted. ${job.connectionError}`);
  if (state === "failed") return h("p.error", {}, `${name} failed. ${error}`);
  if (state === "cancelled")
    return h(
      "p",
      {},
      `${name} was cancelled`,
      outputPath ? ` after it wrote ${outputPath}.` : ". Nothing was written.",
    );
  if (state === "done" && kind === "repair" && !outputPath)
    return h("p", {}, "The repair wrote nothing.");
  if (state === "done")
    return h("p", {}, `${name} is done`, outputPath && `, and wrote ${outputPath}`, ".");
  return [
    h(
      "p",
      {},
      cancelling ? "Cancelling…" : `${name} is running: ${title}`,
      total > 0 && ` (${done} of ${total})`,
    ),
    h("progress", { "aria-label": "Progress", ...(total ? { max: total, value: done } : {}) }),
  ];
}

/** @param {Job} job */
export function renderNewBundleLink({ kind, address: url }) {
  if (!url || url === getPagePath()) return null;
  const href = kind === "repair" ? `${url}#tab=comparison` : url;
  const text = kind === "test" ? "Show the held-out photos" : "Open the new bundle";
  return h("a", { href, "data-key": "new bundle" }, text);
}

/** Render the list of what a derived bundle lacks. @param {string[]} descriptions */
export const renderNotCarriedOver = (descriptions) =>
  descriptions.length > 0 &&
  h(
    "div.error.not-carried-over",
    {},
    h("b", {}, "Not carried over to the new bundle"),
    h(
      "ul.changes",
      { tabindex: 0, "aria-label": "Not carried over" },
      descriptions.map((text) => h("li", {}, text)),
    ),
  );

/** Return whether a running job will produce this page's audit. */
export const isAuditRunning = () =>
  job?.state === "running" &&
  !job.connectionError &&
  (job.address === getPagePath() || (job.kind === "audit" && isFromCurrentBundle(job)));
