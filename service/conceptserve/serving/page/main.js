// Entry point of the demo page: API key form, model selection and image explainer.

import { describeModel, explainImage, fetchPreview, listModels, setApiKey } from "./service.js";
import { getElement } from "./shared/dom.js";
import { ImageExplainer } from "./shared/photo-explainer.js";
import { HttpError } from "./shared/request.js";

const EXAMPLE_COUNT = 3;

const modelSelect = /** @type {HTMLSelectElement} */ (getElement("model"));
const keyInput = /** @type {HTMLInputElement} */ (getElement("key"));
/** @type {string[]} */
let labels = [];
let hasExamples = false;

const explainer = new ImageExplainer({
  labels: () => labels,
  explain: (file, options, signal) =>
    explainImage(
      file,
      { ...options, model: modelSelect.value, examples: String(hasExamples ? EXAMPLE_COUNT : 0) },
      signal,
    ).catch((error) => {
      if (isUnauthenticated(error)) showError(error);
      throw error;
    }),
  preview: (file, signal) => fetchPreview(file, modelSelect.value, signal),
});

/** @param {unknown} error */
const isUnauthenticated = (error) => error instanceof HttpError && error.code === "unauthenticated";

/** Replace the explainer with the error message or the API key form. @param {Error} error */
function showError(error) {
  const invalidKeyMessage = keyInput.value && "The server does not accept that key.";
  const message = isUnauthenticated(error) ? invalidKeyMessage : error.message;
  Object.assign(getElement("error"), { textContent: message, hidden: !message });
  getElement("explainer").hidden = true;
  getElement("key-form").hidden = !isUnauthenticated(error);
  keyInput.ariaInvalid = invalidKeyMessage ? "true" : null;
  keyInput.focus();
  keyInput.select();
}

async function loadModel() {
  const metadata = await describeModel(modelSelect.value);
  [labels, hasExamples] = [metadata.labels, metadata.examples];
  getElement("about").textContent = `${metadata.model.name} · ${metadata.model.precision}`;
  getElement("key-form").hidden = getElement("error").hidden = true;
  getElement("explainer").hidden = false;
  explainer.restart();
}

async function initPage() {
  const names = await listModels();
  modelSelect.replaceChildren(...names.map((name) => new Option(name)));
  modelSelect.hidden = names.length < 2;
  await loadModel();
}

getElement("explainer").append(explainer.element);
explainer.enableImageDrop();
modelSelect.onchange = () => loadModel().catch(showError);
getElement("key-form").onsubmit = (event) => {
  event.preventDefault();
  getElement("error").hidden = true;
  setApiKey(keyInput.value);
  initPage().catch(showError);
};
initPage().catch(showError);
