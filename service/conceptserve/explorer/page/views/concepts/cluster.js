// The cluster view: ranked concepts, name and note.

import { getCluster } from "../../api.js";
import { getMeasure } from "../../measure.js";
import {
  getGroupSummary,
  getNoun,
  getPluralNoun,
  getSelectedConcept,
  getSelectedGroup,
  groups,
  isConceptVisible,
} from "../../model.js";
import { getNoteField } from "../../notes.js";
import { renderLollipopChart } from "../../ui/breakdown.js";
import { formatCount, h, renderEmptyState } from "../../ui/dom.js";
import { addArrowNavigation } from "../../ui/keyboard.js";
import { renderConceptLink } from "../../ui/parts.js";
import { renderTerm } from "../../ui/terms.js";
import { renderCloseButton } from "./concept.js";

const INITIAL_CONCEPT_COUNT = 12;

/** @type {View} */
export const clusterView = {
  stateKeys: ["group", "concept", "measure"],
  async render() {
    const group = getSelectedGroup();
    if (group === undefined)
      return renderEmptyState(`Press a concept to see its patches and its ${getPluralNoun()}.`);
    const { key, getValue, formatEntry, centre } = getMeasure();
    const entries = (await getCluster(group)).toSorted((a, b) => getValue(b) - getValue(a));
    const tested = new Set(entries.map(({ id }) => id));
    const untested = (groups.get(group) ?? []).filter(
      ({ id }) => isConceptVisible(id) && !tested.has(id),
    );
    const count = entries.length + untested.length;

    /** @param {number} limit */
    function renderMembers(limit) {
      const rows = entries.slice(0, limit).map((entry) => ({
        name: renderConceptLink(entry.id),
        value: getValue(entry),
        text: formatEntry(entry),
      }));
      const links = untested.slice(0, limit - rows.length).map(({ id }) => renderConceptLink(id));
      const list = h("div", {}, renderLollipopChart(rows, centre), h("p.links", {}, links));
      return addArrowNavigation("The cluster's concepts", list);
    }
    const initialList = renderMembers(INITIAL_CONCEPT_COUNT);
    function onclick() {
      const fullList = renderMembers(count);
      initialList.replaceWith(fullList);
      fullList.querySelectorAll("button")[INITIAL_CONCEPT_COUNT].focus();
      expandButton.remove();
    }
    const expandButton = h("button.link", { onclick }, `All ${formatCount(count, "concept")}`);
    const title = getNoteField(
      "groups",
      group,
      "name",
      "The cluster's name",
      getGroupSummary(group),
    );
    const measureName = key === "score" ? renderTerm("TCAV score") : ["mean ", renderTerm(key)];
    return [
      h("p.kind", {}, renderTerm("cluster", getSelectedConcept() ? "Its cluster" : "Cluster")),
      h("div.heading", {}, title, !getSelectedConcept() && renderCloseButton()),
      h(
        "p.hint",
        {},
        formatCount(count, "similar concept"),
        entries.length > 0 && [", each with its ", measureName, ` for its main ${getNoun()}`],
      ),
      initialList,
      count > INITIAL_CONCEPT_COUNT && expandButton,
      getNoteField("groups", group, "text", "A note on the cluster", "A note on this cluster…"),
    ];
  },
};
