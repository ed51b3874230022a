// A concept's filters (CAF), and a filter's concepts (FAC) with its top examples.

import { getConcept, getFilter } from "../../api.js";
import { getConceptName, getSelectedConcept, isConceptVisible, model } from "../../model.js";
import { getIntegerParam, navigate } from "../../state.js";
import { renderLollipopChart } from "../../ui/breakdown.js";
import { getInputValue, h, renderEmptyState, renderHeading } from "../../ui/dom.js";
import { renderExportLink } from "../../ui/export.js";
import { addArrowNavigation } from "../../ui/keyboard.js";
import { renderConceptLink, renderThumbnail, showImage } from "../../ui/parts.js";
import { renderTerm } from "../../ui/terms.js";

/** @type {View} */
export const filtersView = {
  stateKeys: ["concept", "filter"],
  async render() {
    const concept = getSelectedConcept();
    const conceptFilters = concept ? (await getConcept(concept.id)).filters : [];
    const selectedFilter = Math.min(
      getIntegerParam("filter") ?? conceptFilters[0]?.[0] ?? 0,
      model.filters - 1,
    );
    const { concepts, examples } = await getFilter(selectedFilter);
    const renderFilterLink = (/** @type {number} */ filter) =>
      h(
        "button.link",
        {
          "aria-pressed": filter === selectedFilter,
          "data-key": `filter ${filter}`,
          onclick: () => navigate({ filter }),
        },
        `Filter ${filter}`,
      );
    /** @param {string} label @param {[Child, number][]} pairs */
    const renderRanking = (label, pairs) =>
      addArrowNavigation(
        label,
        h(
          "div",
          {},
          renderLollipopChart(
            pairs.map(([name, value]) => ({ name, value, text: value.toFixed(2), neutral: true })),
          ),
        ),
      );
    const exampleButtons = examples.map(([imageIndex, [x, y]]) =>
      h(
        "button.picture",
        {
          "aria-label": `A top example of filter ${selectedFilter}`,
          onclick: () => showImage(imageIndex),
        },
        renderThumbnail(imageIndex),
        h("span.peak", { style: `left:${100 * x}%;top:${100 * y}%` }),
      ),
    );
    const filterInput = h("input.bound", {
      type: "number",
      min: 0,
      max: model.filters - 1,
      value: selectedFilter,
      "data-key": "filter",
      onchange: (/** @type {Event} */ event) => navigate({ filter: getInputValue(event) }),
    });
    const hint = [
      [`The layer ${model.layer} has ${model.filters} `, renderTerm("filter", "filters")],
      ". Each number is a filter's mean response to a concept's examples.",
    ];
    return [
      renderHeading(
        "Which filters carry a concept?",
        hint,
        h("label.quiet", {}, "Filter ", filterInput),
      ),
      exampleButtons.length > 0 &&
        h(
          "div.heading",
          {},
          h("h3", {}, `The rings mark where filter ${selectedFilter} responds most`),
          renderExportLink(
            examples.map(([imageIndex]) => imageIndex),
            `filter ${selectedFilter}`,
          ),
        ),
      exampleButtons.length > 0 &&
        addArrowNavigation("Photos", h("div.pictures.large", {}, exampleButtons)),
      h(
        "div.columns",
        {},
        h(
          "article",
          {},
          h("h3", {}, `The filters of ${concept ? getConceptName(concept.id) : "a concept"}`),
          concept
            ? renderRanking(
                "Filters",
                conceptFilters.map(([index, value]) => [renderFilterLink(index), value]),
              )
            : renderEmptyState("Press a concept, or search for one."),
        ),
        h(
          "article",
          {},
          h("h3", {}, `The concepts of filter ${selectedFilter}`),
          renderRanking(
            "Concepts",
            concepts
              .filter(([id]) => isConceptVisible(id))
              .map(([id, value]) => [renderConceptLink(id), value]),
          ),
        ),
      ),
    ];
  },
};
