// The class list in the left panel. Selecting a class also focuses it.

import {
  getClassName,
  getFocusedClass,
  getPluralTitle,
  getSelectedClasses,
  isRegression,
  MAX_SELECTED_CLASSES,
  model,
} from "../model.js";
import { getParam, navigate, toggleItem } from "../state.js";
import {
  formatPercent,
  getElement,
  h,
  renderEmptyState,
  renderHeading,
  showToast,
} from "../ui/dom.js";
import { addArrowNavigation } from "../ui/keyboard.js";
import { renderTerm } from "../ui/terms.js";
import { getClassesInAccuracyRange } from "./accuracy.js";

/** @param {number[]} labels the last label becomes the focused class */
export function selectClasses(labels) {
  if (labels.length > MAX_SELECTED_CLASSES)
    showToast(`At most ${MAX_SELECTED_CLASSES} classes can be compared at once.`);
  const classes = labels.slice(-MAX_SELECTED_CLASSES);
  navigate({ classes, class: null, other: null, photo: null, versus: null });
}

const isSingleClassTab = () => ["class", "confusions"].includes(getParam("tab"));

/** Focus a class without selecting it, in single-class tabs. @param {Event} event @param {number} label */
function focusClass(event, label) {
  if (!isSingleClassTab()) return;
  event.preventDefault();
  navigate({ class: label, other: null, photo: null, versus: null });
}

/** @type {Element | null} */
let lastFocusedRow = null;
const countLabel = h("span.hint");
const clearButton = h("button.link", { onclick: () => selectClasses([]) }, "Clear");

/** @type {View} */
export const classListView = {
  stateKeys: ["accuracy"],
  render() {
    const rows = getClassesInAccuracyRange().map(({ label, accuracy, wrong }) =>
      h(
        "label.member",
        { title: getClassName(label) },
        h("input", {
          type: "checkbox",
          value: label,
          "data-key": `class ${label}`,
          onchange: () => selectClasses(toggleItem(getSelectedClasses(), label)),
          onkeydown: (/** @type {KeyboardEvent} */ event) =>
            event.key === "Enter" && focusClass(event, label),
        }),
        h(
          "span.name",
          { onclick: (/** @type {Event} */ event) => focusClass(event, label) },
          getClassName(label),
        ),
        accuracy !== undefined &&
          h(
            "span.number",
            {},
            model.is_held_out ? formatPercent(accuracy) : wrong ? `${wrong} wrong` : "",
          ),
      ),
    );
    const showAllButton = h(
      "button.link",
      { onclick: () => navigate({ accuracy: null }) },
      "Show all",
    );
    const orderHint =
      model.has_gallery &&
      !isRegression() &&
      (model.is_held_out ? ["Lowest ", renderTerm("accuracy"), " first."] : "Most mistakes first.");
    const list = h("div.scrolls", { "data-key": "classes" }, rows);
    return [
      renderHeading(
        getPluralTitle(),
        model.is_held_out && getParam("accuracy")
          ? [`${rows.length} are in the range. `, showAllButton]
          : orderHint,
      ),
      !isRegression() && h("div.heading", {}, countLabel, clearButton),
      rows.length
        ? addArrowNavigation(getPluralTitle(), list)
        : renderEmptyState("None is in this range."),
    ];
  },
  updateSelection() {
    const selected = getSelectedClasses();
    const focusedLabel = isSingleClassTab() ? getFocusedClass() : undefined;
    for (const checkbox of getElement("class-list").querySelectorAll("input")) {
      checkbox.checked = selected.includes(Number(checkbox.value));
      checkbox.parentElement?.classList.toggle("shown", Number(checkbox.value) === focusedLabel);
    }
    const row = getElement("class-list").querySelector(".shown");
    if (row !== lastFocusedRow) row?.scrollIntoView({ block: "nearest" });
    lastFocusedRow = row;
    countLabel.textContent = selected.length
      ? `${selected.length} ticked`
      : "Tick some to compare them.";
    clearButton.hidden = !selected.length;
  },
};
