// REST client for the demo page.

import { HttpError, sendRequest } from "./shared/request.js";

let apiKey = "";

/** @param {string} value */
export function setApiKey(value) {
  apiKey = value.trim();
}

/** @param {string} path @param {RequestInit} [options] */
async function sendAuthorizedRequest(path, options) {
  // Valid keys are printable ASCII, and `fetch` throws on some other header characters.
  if (/[^ -~]/.test(apiKey)) throw new HttpError({ code: "unauthenticated" }, 401);
  return sendRequest(path, {
    ...options,
    headers: apiKey ? { Authorization: `Bearer ${apiKey}` } : {},
  });
}

/** @returns {Promise<string[]>} */
export const listModels = async () =>
  (await (await sendAuthorizedRequest("v1/models")).json()).models;

/** @type {(name: string) => Promise<{model: {name: string, precision: string}, labels: string[], examples: boolean}>} */
export const describeModel = async (name) =>
  (await sendAuthorizedRequest(`v1/models/${encodeURIComponent(name)}`)).json();

/** @param {string} route @param {File} file @param {Record<string, string>} options @param {AbortSignal} signal */
const postFile = (route, file, options, signal) =>
  sendAuthorizedRequest(`${route}?${new URLSearchParams(options)}`, {
    method: "POST",
    body: file,
    signal,
  });

/** @type {(file: File, options: Record<string, string>, signal: AbortSignal) => Promise<Result>} */
export const explainImage = async (file, options, signal) =>
  (
    await postFile("v1/explain", file, { ...options, heatmaps: "true", explain: "true" }, signal)
  ).json();

/**
 * Fetch the server-decoded image. Browsers cannot decode some formats and misorient others.
 * @param {File} file @param {string} model @param {AbortSignal} signal
 */
export const fetchPreview = async (file, model, signal) =>
  (await postFile("page/preview", file, { model }, signal)).blob();
