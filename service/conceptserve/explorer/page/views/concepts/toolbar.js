// The actions on the open concept: pin, hide, merge and repair.

import { openRepairDialog } from "../../jobs/repair.js";
import {
  concepts,
  getConceptName,
  getNote,
  groups,
  isConceptVisible,
  isRegression,
  saveNote,
} from "../../model.js";
import { getListParam, navigate, toggleItem } from "../../state.js";
import { getInputValue, h, showToast } from "../../ui/dom.js";
import { renderConceptLink, showView } from "../../ui/parts.js";

export const MAX_PINS = 4;

export const getPinnedIds = () =>
  getListParam("pins")
    .filter((id) => concepts.has(id))
    .slice(-MAX_PINS);

/** @param {Concept} concept */
export function renderToolbar({ id, group }) {
  const { hidden, merged_into: mergeTargetId } = getNote("concepts", id);
  const mergeInto = (/** @type {string} */ otherId) =>
    saveNote("concepts", id, "merged_into", otherId);
  if (mergeTargetId) {
    const unmergeButton = h("button", { onclick: () => mergeInto("") }, "Unmerge");
    return h(
      "div.tools",
      {},
      h("span", {}, "Merged into ", renderConceptLink(mergeTargetId)),
      unmergeButton,
    );
  }
  const pins = getPinnedIds();
  const relatedIds = new Set([...pins, ...(groups.get(group) ?? []).map((concept) => concept.id)]);
  const mergeCandidates = [...relatedIds].filter(
    (otherId) => otherId !== id && concepts.has(otherId) && isConceptVisible(otherId),
  );
  function togglePin() {
    if (pins.length < MAX_PINS || pins.includes(id)) navigate({ pins: toggleItem(pins, id) });
    else showToast(`${MAX_PINS} concepts are pinned already. Unpin one under Pinned first.`);
  }
  const toggleHidden = () => saveNote("concepts", id, "hidden", !hidden);
  const mergeSelect = h(
    "select",
    {
      "aria-label": "Merge into",
      title: "Into a concept of its cluster, or one that is pinned",
      onchange(/** @type {Event} */ event) {
        const selected = getInputValue(event);
        mergeButton.hidden = !selected;
        mergeButton.onclick = () => mergeInto(selected);
      },
    },
    h("option", { value: "" }, "Merge into…"),
    mergeCandidates.map((value) => h("option", { value }, getConceptName(value))),
  );
  const mergeButton = h("button.primary", { hidden: true }, "Merge");
  return h(
    "div.tools",
    {},
    h(
      "button",
      { onclick: togglePin, "data-key": "pin", title: "Compare it with others, under Pinned" },
      pins.includes(id) ? "Unpin" : "Pin",
    ),
    h(
      "button",
      { onclick: () => showView({ tab: "filters", filter: null }), "data-key": "caf" },
      "Filters",
    ),
    h("button", { onclick: toggleHidden, "data-key": "hide" }, hidden ? "Unhide" : "Hide"),
    !isRegression() &&
      h(
        "button",
        {
          onclick: () => openRepairDialog([id], pins),
          "data-key": "repair",
          title: "Make the model ignore it",
        },
        "Repair…",
      ),
    mergeSelect,
    mergeButton,
  );
}
