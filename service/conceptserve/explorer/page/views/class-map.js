// The class map, on which distance reflects similarity in the model's representation.

import {
  getClassName,
  getSelectedClasses,
  isMultiLabel,
  MAX_SELECTED_CLASSES,
  model,
} from "../model.js";
import { formatCount, formatPercent, h, renderEmptyState, renderHeading } from "../ui/dom.js";
import { addArrowNavigation } from "../ui/keyboard.js";
import { renderMissingGalleryNotice, renderThumbnail, showView } from "../ui/parts.js";
import { createTooltipHandlers } from "../ui/tip.js";
import { getClassesInAccuracyRange, renderAccuracyChart } from "./accuracy.js";
import { selectClasses } from "./class-list.js";

const MAX_TOOLTIP_CLASSES = 8;

/** @type {View} */
export const classMapView = {
  stateKeys: ["accuracy", "classes"],
  render() {
    if (!model.classes.length)
      return [renderHeading("Class map"), renderMissingGalleryNotice("classes to show")];
    const cliques = [
      ...Map.groupBy(getClassesInAccuracyRange(), (classInfo) => String(classInfo.cell)).values(),
    ];
    cliques.sort(([a], [b]) => a.cell[1] - b.cell[1] || a.cell[0] - b.cell[0]);
    const hint = [
      "Classes that look alike to the model lie together. Press one to tick it.",
      model.is_held_out && [" A ring shows the share of ", h("span.mistake", {}, "mistakes"), "."],
      cliques.some((clique) => clique.length > 1) &&
        model.is_held_out &&
        " A group bears the name of its least accurate class.",
    ];
    const navigationButtons = [
      ["confusions", "Their confusions"],
      ["shared", "Their shared concepts"],
    ]
      .filter(([tab]) => tab !== "confusions" || !isMultiLabel())
      .map(([tab, title]) => h("button", { onclick: () => showView({ tab }) }, title));
    return [
      renderHeading(
        "Which classes are alike?",
        hint,
        getSelectedClasses().length > 0 && navigationButtons,
      ),
      cliques.length
        ? addArrowNavigation(
            "A map of the classes",
            h("div.class-map", {}, cliques.map(renderClique)),
          )
        : renderEmptyState("No class is in the range of accuracy that is chosen below."),
      model.is_held_out && renderAccuracyChart(),
    ];
  },
};

/** @param {Class[]} clique sorted by ascending accuracy */
function renderClique(clique) {
  const [{ cell, cover, label }] = clique;
  const [selected, labels] = [getSelectedClasses(), clique.map((classInfo) => classInfo.label)];
  const otherLabels = selected.filter((selectedLabel) => !labels.includes(selectedLabel));
  const isSelected = otherLabels.length < selected.length;
  const errorRate =
    1 - clique.reduce((sum, classInfo) => sum + (classInfo.accuracy ?? 1), 0) / clique.length;
  const attributes = {
    style: `grid-area:${cell[1] + 1}/${cell[0] + 1};--wrong-share:${model.is_held_out ? 100 * errorRate : 0}%`,
    "aria-pressed": isSelected,
    "data-key": `clique ${cell}`,
    onclick: () =>
      selectClasses(
        isSelected ? otherLabels : [...otherLabels, ...labels.slice(0, MAX_SELECTED_CLASSES)],
      ),
    ...createTooltipHandlers(() => renderCliqueTooltip(clique)),
  };
  return h(
    "button.clique",
    attributes,
    cover !== undefined && renderThumbnail(cover),
    h("span.name", {}, getClassName(label)),
    clique.length > 1
      ? h("span.quiet", {}, `and ${clique.length - 1} more`)
      : model.is_held_out && h("span.quiet", {}, `${formatPercent(1 - errorRate)} right`),
  );
}

/** @param {Class[]} clique */
function renderCliqueTooltip(clique) {
  const rows = clique
    .slice(0, MAX_TOOLTIP_CLASSES)
    .map(({ label, cover, accuracy }) =>
      h(
        "div.member",
        {},
        cover !== undefined && renderThumbnail(cover),
        h("span.name", {}, getClassName(label)),
        model.is_held_out &&
          accuracy !== undefined &&
          h("span.number", {}, `${formatPercent(accuracy)} right`),
      ),
    );
  const omittedCount = clique.length - MAX_TOOLTIP_CLASSES;
  return [rows, omittedCount > 0 && h("p.quiet", {}, `and ${formatCount(omittedCount, "other")}`)];
}
