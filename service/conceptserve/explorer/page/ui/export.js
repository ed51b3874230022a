// Saving a group of images as a CSV file.

import { sendApiRequest } from "../api.js";
import { formatCount, h } from "./dom.js";

/** @param {number[]} imageIndices @param {string} title */
async function downloadCsv(imageIndices, title) {
  const body = JSON.stringify({ images: imageIndices });
  const blob = await (await sendApiRequest("csv", { method: "POST", body })).blob();
  const stem =
    title
      .match(/[\p{L}\p{N}]+/gu)
      ?.join("-")
      .slice(0, 80) ?? "photos";
  const href = URL.createObjectURL(blob);
  h("a", { href, download: `${stem}.csv` }).click();
  URL.revokeObjectURL(href);
}

/** @param {number[]} imageIndices gallery indices @param {string} title names the file */
export const renderExportLink = (imageIndices, title) =>
  imageIndices.length > 0 &&
  h(
    "button.link.export",
    {
      "aria-label": `Save as CSV: ${title}`,
      title: `A row for each of ${formatCount(new Set(imageIndices).size, "photo")}`,
      onclick: () => downloadCsv(imageIndices, title),
    },
    "Save as CSV",
  );
