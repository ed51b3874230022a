// The dialog that configures and starts a bake.

import { fetchJson } from "../api.js";
import { getEdits, renderPendingEditsNotice } from "../edits.js";
import { groups, model } from "../model.js";
import { h } from "../ui/dom.js";
import { AXIS_DEFAULTS, renderPlot } from "../ui/plot.js";
import { createJobForm, openDialog, renderInputField } from "./jobs.js";

/** @param {string} label @param {string} name @param {unknown} value @param {string[]} options */
const renderSelectField = (label, name, value, options) =>
  h(
    "label",
    {},
    h("span", {}, label),
    h(
      "select",
      { name },
      options.map((option) => h("option", { selected: option === value }, option)),
    ),
  );

/** @param {string} label @param {string} name @param {string[]} values */
const renderTextareaField = (label, name, values) =>
  h("label", {}, h("span", {}, label), h("textarea", { name, rows: 2 }, values.join("\n")));

/** @param {string} title @param {Child[]} fields */
const renderFieldset = (title, ...fields) => h("fieldset", {}, h("legend", {}, title), fields);

export async function openBakeDialog() {
  /** @type {Settings} */
  const settings = await fetchJson("settings");
  const { discovery, tcav } = settings;
  const positiveIntegerAttributes = { type: "number", min: 1, required: true };
  const clusterCountField = renderInputField("Clusters", "discovery.groups", discovery.groups, {
    type: "number",
    min: 2,
    placeholder: "the best silhouette",
  });
  const content = h(
    "div.fieldsets",
    {},
    renderFieldset(
      "Model",
      renderInputField("Name", "model", settings.model, { required: true }),
      renderInputField("Weights file", "weights", "", { placeholder: "the same as now" }),
      renderInputField("Layer", "layer", settings.layer, { placeholder: "the last" }),
    ),
    renderFieldset(
      "Data",
      renderTextareaField("Class folders or tables", "classes", settings.classes),
      renderInputField("A table's photos", "images", settings.images, {
        placeholder: "beside the table",
      }),
      renderTextareaField("Concept data sets", "concepts", settings.concepts),
      renderTextareaField("Files of words, or everyday", "words", settings.words),
      renderInputField("Ordinary photos", "reference", settings.reference, {
        placeholder: "the bake's own",
      }),
      settings.drift_reference.length > 0 &&
        renderTextareaField("Drift reference", "drift_reference", settings.drift_reference),
      renderSelectField("Store thumbnails", "gallery", settings.gallery ? "yes" : "no", [
        "yes",
        "no",
      ]),
    ),
    renderFieldset(
      "Discovery",
      renderSelectField(
        "Method",
        "discovery.method",
        settings.discover ? discovery.method : "off",
        ["off", "dictionary", "crops"],
      ),
      renderSelectField("Name them in words", "discovery.names", discovery.names ? "yes" : "no", [
        "yes",
        "no",
      ]),
      renderInputField(
        "Photos a class",
        "discovery.photos",
        discovery.photos,
        positiveIntegerAttributes,
      ),
      renderInputField(
        "Concepts a class",
        "discovery.concepts",
        discovery.concepts,
        positiveIntegerAttributes,
      ),
      renderInputField(
        "Segments a photo",
        "discovery.scales",
        String(discovery.scales).replaceAll(",", ", "),
        {
          required: true,
        },
      ),
    ),
    renderFieldset(
      "TCAV",
      renderSelectField("Vectors from", "tcav.method", tcav.method, ["means", "classifiers"]),
      renderInputField(
        "Classifiers",
        "tcav.classifiers",
        tcav.classifiers,
        positiveIntegerAttributes,
      ),
      renderInputField("Random concepts", "tcav.draws", tcav.draws, {
        type: "number",
        min: 1000,
        placeholder: "80 a concept",
      }),
      renderInputField("Largest q-value", "discovery.max_q_value", discovery.max_q_value, {
        type: "number",
        step: "any",
        required: true,
      }),
    ),
    renderFieldset(
      "Clustering",
      renderSelectField("Clustered by", "discovery.grouping", discovery.grouping, [
        "agglomerative",
        "kmeans",
      ]),
      clusterCountField,
    ),
    renderSilhouetteChart(/** @type {HTMLInputElement} */ (clusterCountField.lastElementChild)),
  );
  const splitLines = (/** @type {string} */ text) => text.split("\n").filter((line) => line.trim());
  /** @param {Record<string, string>} values */
  const buildRequest = (values) => ({
    model: values.model,
    weights: values.weights,
    layer: values.layer,
    images: values.images,
    reference: values.reference,
    out: values.out,
    classes: splitLines(values.classes),
    concepts: splitLines(values.concepts),
    words: splitLines(values.words),
    drift_reference: splitLines(values.drift_reference ?? ""),
    gallery: values.gallery === "yes",
    discover: values["discovery.method"] !== "off",
    discovery: {
      ...discovery,
      method: values["discovery.method"] === "off" ? discovery.method : values["discovery.method"],
      names: values["discovery.names"] === "yes",
      photos: values["discovery.photos"],
      concepts: values["discovery.concepts"],
      scales: values["discovery.scales"].split(/[\s,;]+/).filter(Boolean),
      max_q_value: values["discovery.max_q_value"],
      grouping: values["discovery.grouping"],
      groups: values["discovery.groups"] || null,
    },
    tcav: {
      ...tcav,
      method: values["tcav.method"],
      classifiers: values["tcav.classifiers"],
      draws: values["tcav.draws"] || null,
    },
  });
  const outputField = renderInputField("New bundle", "out", settings.out, { required: true });
  const hint =
    "It makes a new bundle; this one stays as it is. Names and notes carry over where a concept is the same.";
  openDialog(
    "Bake again",
    hint,
    createJobForm(
      "bake",
      "Bake",
      [content, renderPendingEditsNotice((await getEdits()).edits), outputField],
      buildRequest,
    ),
  );
}

/** @param {HTMLInputElement} input */
function renderSilhouetteChart(input) {
  const clusterCounts = Object.keys(model.silhouettes).map(Number);
  const bars = {
    type: "bar",
    x: clusterCounts,
    y: clusterCounts.map((clusterCount) => model.silhouettes[clusterCount]),
    customdata: clusterCounts,
    marker: {
      color: clusterCounts.map((clusterCount) =>
        clusterCount === groups.size ? "#1b1f24" : "#b4bdc7",
      ),
    },
  };
  const layout = {
    height: 84,
    margin: { l: 34, r: 4, t: 4, b: 18 },
    xaxis: { ...AXIS_DEFAULTS },
    yaxis: { ...AXIS_DEFAULTS, nticks: 3 },
  };
  const caption = h(
    "p.hint",
    {},
    "A higher bar means better separated clusters. Press one to choose it.",
  );
  const chart = renderPlot("The silhouette of each number of clusters", [bars], layout, {
    click(/** @type {number} */ clusterCount) {
      input.value = String(clusterCount);
      input.dispatchEvent(new Event("input", { bubbles: true }));
    },
    tooltip(clusterCount) {
      caption.textContent = `${clusterCount} clusters: silhouette ${model.silhouettes[clusterCount]}`;
      return null;
    },
  });
  return renderFieldset(
    "Silhouette by number of clusters, in this bundle",
    clusterCounts.length > 0 && [chart, caption],
  );
}
