// Initializes the header controls that start jobs and report their status.

import { initBundleStatus } from "../edits.js";
import { navigate } from "../state.js";
import { getElement } from "../ui/dom.js";
import { enableImageDrop } from "../views/new-photo.js";
import { openBakeDialog } from "./bake.js";
import { initImageSetSwitch, openHeldOutDialog } from "./held-out.js";
import { initJobBar } from "./job-bar.js";
import { openPublishDialog } from "./publish.js";
import { reopenRepairDialog } from "./repair.js";

export function initJobControls() {
  getElement("open-bake").onclick = openBakeDialog;
  getElement("open-publish").onclick = openPublishDialog;
  initBundleStatus(openPublishDialog);
  initJobBar({
    bake: openBakeDialog,
    publish: openPublishDialog,
    test: openHeldOutDialog,
    repair: reopenRepairDialog,
    audit: () => navigate({ tab: "audit" }),
    labels: () => navigate({ tab: "audit" }),
  });
  initImageSetSwitch();
  enableImageDrop();
}
