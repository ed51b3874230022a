// Loading held-out images, and switching between them and the bundle's own gallery.

import { isRegression, model } from "../model.js";
import { getElement, h, toNodes } from "../ui/dom.js";
import { getPagePath, isFromCurrentBundle, job, jobEvents } from "./job-state.js";
import { createJobForm, openDialog, renderInputField } from "./jobs.js";

const FOLLOWED_JOB_KEY = "followed job";

/** The id of the last job that this page saw running. */
let runningJobId = "";

// Show the images as soon as they are loaded, but only once, so that the user can go back.
jobEvents.addEventListener("change", () => {
  if (job?.kind !== "test") return;
  if (job.state === "running") runningJobId = job.id;
  if (!job.address || sessionStorage.getItem(FOLLOWED_JOB_KEY) === job.id) return;
  sessionStorage.setItem(FOLLOWED_JOB_KEY, job.id);
  if (runningJobId !== job.id || !isFromCurrentBundle(job)) return;
  if (job.address === getPagePath()) location.reload();
  else location.assign(getImageSetUrl(job.address));
});

/** Return the URL of the current view for the set at `path`, where image indices differ. @param {string} path */
function getImageSetUrl(path) {
  const params = new URLSearchParams(location.hash.slice(1));
  for (const key of ["photo", "versus"]) params.delete(key);
  if (params.get("tab") === "comparison") params.delete("tab");
  return params.size ? `${path}#${params}` : path;
}

export function createHeldOutForm() {
  const fields = [
    renderInputField("Held-out photos", "path", model.held_out_form?.path, {
      required: true,
      placeholder: isRegression()
        ? "a folder"
        : "a folder with one subfolder per class, or a CSV table",
    }),
    renderInputField("A table's photos", "images", model.held_out_form?.images, {
      placeholder: "their folder, if they are not beside the table",
    }),
  ];
  return createJobForm("test", "Load", fields, (values) => values);
}

export const openHeldOutDialog = () =>
  openDialog(
    "Load held-out photos",
    "Photos that the model was not trained on. Every view then shows them.",
    createHeldOutForm(),
  );

/** Render the control that shows, and switches, the set of images. */
export function initImageSetSwitch() {
  const noun = isRegression() ? "images" : "photos";
  const sets = [
    { ...model.training, title: `Training ${noun}`, source: "that the bundle was baked from" },
    { ...model.held_out, title: `Held-out ${noun}`, source: `in ${model.held_out?.path}` },
  ];
  const buttons = sets.map(({ url, images, title, source }) =>
    url && images
      ? h(
          "button",
          {
            "aria-pressed": url === getPagePath(),
            title: `The ${images.total.toLocaleString("en")} ${noun} ${source}`,
            onclick: () => url !== getPagePath() && location.assign(getImageSetUrl(url)),
          },
          title,
        )
      : null,
  );
  const loadTitle = `Load ${model.held_out ? "others" : `held-out ${noun}`}…`;
  getElement("image-sets").append(
    ...toNodes(
      buttons.some(Boolean) &&
        h("div.switch", { role: "group", "aria-label": "Shown set" }, buttons),
    ),
    h("button.link", { onclick: openHeldOutDialog }, loadTitle),
  );
}
