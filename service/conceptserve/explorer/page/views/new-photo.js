// The view that explains an uploaded image. The image is not stored.

import { model } from "../model.js";
import { ImageExplainer } from "../shared/photo-explainer.js";
import { sendRequest } from "../shared/request.js";
import { navigate } from "../state.js";
import { renderHeading } from "../ui/dom.js";
import { showConcept } from "../ui/parts.js";

/** @param {string} path @param {File} file @param {AbortSignal} signal */
const postFile = (path, file, signal) =>
  sendRequest(`api/${path}`, { method: "POST", body: file, signal });

const explainer = new ImageExplainer({
  labels: () => model.labels,
  explain: async (file, options, signal) =>
    (await postFile(`explain?${new URLSearchParams(options)}`, file, signal)).json(),
  preview: async (file, signal) => (await postFile("preview", file, signal)).blob(),
  openConcept: (id) => showConcept(id),
});

/** Whether the notes have changed since the last explanation. */
let outdated = false;

addEventListener("noteschange", () => {
  outdated = true;
});

export const enableImageDrop = () => explainer.enableImageDrop(() => navigate({ tab: "photo" }));

/** @type {View} */
export const newImageView = {
  stateKeys: [],
  render() {
    if (outdated) explainer.refresh();
    outdated = false;
    const hint =
      "The answer is what this bundle serves once your edits are published. The photo is not saved.";
    return [renderHeading("Explain a new photo", hint), explainer.element];
  },
};
